"""How a stack is trained: L-BFGS on each module's lower weights, with the upper ones solved anew at every point."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

import graphdl as gd
from graphdl import optim

from ..base import Patience
from ..base.shards import Shards, local_memory
from . import passes
from .data import Chunk, count
from .metrics import error_sums
from .model import Coding, Solution, best_alpha, solve

LEAST_AUTO_ALPHA = 1e-4
_AUTO_ALPHAS = np.geomspace(LEAST_AUTO_ALPHA, 100, 25)
_HISTORY = 10
_FIRST_GAIN, _LARGEST_FIRST_MOVE = 0.2, 0.5
_STEPS_WITHOUT_GAIN = 5

Module = tuple[np.ndarray, np.ndarray]
"""Lower and upper weights."""


class Recipe(NamedTuple):
    modules: int
    steps: int
    alpha: float | None  # None is chosen at the first module's start
    gamma: float
    stacked: int  # how many of the latest outputs a module sees; 0 for all
    patience: int | None  # None keeps every step and module
    verbose: bool | int


class Point(NamedTuple):
    lower: np.ndarray
    solution: Solution


class Objective:
    """The loss as a function of the lower weights alone. It remembers its latest point."""

    def __init__(self, shards: Shards, coding: Coding, alpha: float | None, gamma: float) -> None:
        self.shards, self.coding, self.alpha, self.gamma = shards, coding, alpha, gamma
        self.evaluations = 0
        self._point: Point | None = None
        self._gradient: np.ndarray | None = None

    def at(self, w: np.ndarray) -> Point:
        if self._point is not None and np.array_equal(self._point.lower, w):
            return self._point
        self.evaluations += 1
        # Sums about a value near the mean keep the digits that the covariance needs.
        if self._point is None:
            rows, total = self.shards.total(partial(passes.typical_hidden, coding=self.coding, w=w))
        shift = (total / rows if self._point is None else self._point.solution.mean).astype(w.dtype)
        sums = self.shards.total(partial(passes.moments, coding=self.coding, w=w, shift=shift, gamma=self.gamma))
        if self.alpha is None:
            self.alpha = best_alpha(sums, self.shards.total(count), _AUTO_ALPHAS)
        self._point, self._gradient, self._weight = Point(w, solve(sums, shift, self.alpha)), None, float(sums.weight)
        return self._point

    def gradient(self, w: np.ndarray) -> np.ndarray:
        u = self.at(w).solution.upper.astype(w.dtype)
        if self._gradient is None:
            total = self.shards.total(partial(passes.gradient, coding=self.coding, w=w, u=u, gamma=self.gamma))
            self._gradient = total / self._weight
        return self._gradient


def descend(objective: Objective, start: np.ndarray, steps: int) -> Iterator[Point]:
    """The starting point, then the point after each step, until a step no longer lowers the loss."""
    point = objective.at(start)
    yield point
    if not steps or point.solution.loss <= 0 or not (slopes := abs(gd.tensor(objective.gradient(start)))).any():
        return
    w = gd.Variable(start)
    optimizer = optim.LBFGS(
        [w], max_iter=1, history_size=min(steps, _HISTORY), tolerance_grad=0, line_search_fn="strong_wolfe"
    )

    def closure() -> gd.Tensor:
        w.grad = objective.gradient(w.numpy())
        return gd.tensor(objective.at(w.numpy()).solution.loss)

    # A probe costs two passes over the rows, so the first aims at a share of the loss, not at LBFGS's cautious length.
    length = min(
        _FIRST_GAIN * point.solution.loss / (slopes**2).sum().item(), _LARGEST_FIRST_MOVE / slopes.max().item()
    )
    optimizer.lr = length * max(slopes.sum().item(), 1)
    for _ in range(steps):
        optimizer.step(closure)
        optimizer.lr = 1.0
        if np.array_equal(w.numpy(), point.lower):
            return
        point = objective.at(w.numpy())
        yield point


def tune(objective: Objective, held: Shards | None, start: np.ndarray, recipe: Recipe, name: str) -> tuple[Module, Any]:
    """A module at its last step, or with early stopping its best; and its record for the history."""
    coding, losses, patience = objective.coding, [], Patience(_STEPS_WITHOUT_GAIN)
    with tqdm(total=recipe.steps, desc=name, unit=" steps", disable=not recipe.verbose) as bar:
        for step, (lower, solution) in enumerate(descend(objective, start, recipe.steps)):
            upper = solution.upper[:, : len(coding.target_mean)].astype(lower.dtype)  # the rest is the decoder
            losses.append(solution.loss)
            shown = {"objective": solution.loss}
            if held and (recipe.patience or recipe.verbose):
                weight, squared, _ = held.total(partial(_errors_after, coding, lower, upper))
                shown["validation_loss"] = squared / weight
            if not recipe.patience or patience.is_best(shown["validation_loss"]):
                best, record = (lower, upper), {"losses": list(losses), "alpha": solution.alpha}
            bar.set_postfix(shown, refresh=False)
            bar.update(step > 0)
            if patience.exhausted:
                break
    return best, record | {"evaluations": objective.evaluations}


def grow(
    rows: Shards,
    held: Shards | None,
    coding: Coding,
    recipe: Recipe,
    start: Callable[[list[Module]], np.ndarray],
    errors: Callable[[Shards, Coding], tuple[float, float]],
    history: list[dict[str, Any]],
) -> Iterator[tuple[list[Module], Shards]]:
    """Add modules until the development error has turned. Yields each best stack so far, with its outputs."""
    stack: list[Module] = []
    alpha, patience = recipe.alpha, Patience(recipe.patience or 1)
    while len(stack) < recipe.modules and not patience.exhausted:
        objective = Objective(rows, coding, alpha, recipe.gamma)
        (w, u), record = tune(objective, held, start(stack), recipe, f"module {len(stack) + 1}")
        stack, alpha = [*stack, (w, u)], objective.alpha
        for prefix, shards in ("", rows), ("validation_", held):
            if shards:
                shards.update(partial(passes.advance, coding=coding, w=w, u=u, keep=recipe.stacked))
                record[f"{prefix}loss"], record[f"{prefix}error"] = errors(shards, coding)
        history.append({"module": len(stack)} | record)
        if not recipe.patience or patience.is_best((record["validation_error"], record["validation_loss"])):
            yield stack, (held or rows).copy().update(lambda chunk: chunk._replace(X=None, lower=chunk.lower[-1:]))


def _errors_after(coding: Coding, w: np.ndarray, u: np.ndarray, chunk: Chunk) -> np.ndarray:
    return error_sums(passes.advance(chunk, coding, w, u, keep=1), coding)


def require_memory(width: int, connections: int, steps: int, on_cluster: bool) -> None:
    """Refuse a module whose sums, with the copies that a solve and the optimiser make, cannot fit."""
    gram, weights = 8 * width**2, 8 * width * connections
    needs = {"this machine": (5 * gram + (3 * min(steps, _HISTORY) + 8) * weights, local_memory())}
    if on_cluster:
        from ..base.cluster import worker_memory

        needs["a thread of the smallest worker"] = (2 * gram + 4 * weights, worker_memory())
    for place, (needed, memory) in needs.items():
        if needed > memory:
            cause, cure = ("Gram matrix", "") if gram > weights else ("weights", ", or select fewer columns")
            raise MemoryError(
                f"n_components={width} needs about {needed / 1e9:,.1f} GB, mostly for the {cause}, and {place} "
                f"has {memory / 1e9:,.1f} GB; lower n_components{cure}"
            )
