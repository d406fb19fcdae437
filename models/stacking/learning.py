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
_MOST_JOINT_PENALTY = 0.01  # the penalties of the two layers multiply, and alpha is chosen before the decay has acted
AUTO_PRIORS = (2.0, 0.2, 0.0)
"""Weight decays to try, times the number of rows."""

# Outputs below look more exact on the training rows than they will on new ones, so leaning on them costs more.
_OUTPUT_DECAY = 25
_HISTORY = 10
_FIRST_GAIN, _LARGEST_FIRST_MOVE = 0.2, 0.5
_STEPS_WITHOUT_GAIN = 5

Module = tuple[np.ndarray, np.ndarray]
"""Lower and upper weights."""


class Recipe(NamedTuple):
    modules: int
    steps: int
    alpha: float | None  # None is chosen at the first module's start
    decays: tuple[float, ...]  # the first module chooses among them; the strongest is first
    gamma: float
    stacked: int  # how many of the latest outputs a module sees; 0 for all
    patience: int | None  # None keeps every step and module
    verbose: bool | int


class Point(NamedTuple):
    lower: np.ndarray
    solution: Solution


class Objective:
    """The loss as a function of the lower weights alone. It remembers its latest point."""

    def __init__(self, shards: Shards, coding: Coding, alpha: float | None, gamma: float, decay: float = 0.0) -> None:
        self.shards, self.coding, self.alpha, self.gamma, self.decay = shards, coding, alpha, gamma, decay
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
            rows = self.shards.total(count)
            allowed = max(1, np.count_nonzero(_AUTO_ALPHAS * self.decay * rows <= _MOST_JOINT_PENALTY))
            self.alpha = best_alpha(sums, rows, _AUTO_ALPHAS[:allowed])
        solution = solve(sums, shift, self.alpha)
        solution = solution._replace(loss=solution.loss + float((self._decayed(w) * w).sum()))
        self._point, self._gradient, self._weight = Point(w, solution), None, float(sums.weight)
        return self._point

    def gradient(self, w: np.ndarray) -> np.ndarray:
        u = self.at(w).solution.upper.astype(w.dtype)
        if self._gradient is None:
            total = self.shards.total(partial(passes.gradient, coding=self.coding, w=w, u=u, gamma=self.gamma))
            self._gradient = total / self._weight + 2 * self._decayed(w)
        return self._gradient

    def _decayed(self, w: np.ndarray) -> np.ndarray:
        columns = len(self.coding.mean)
        return self.decay * np.repeat([1.0, _OUTPUT_DECAY, 0.0], [columns, len(w) - columns - 1, 1])[:, None] * w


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
            shown = {}
            if held and (recipe.patience or recipe.verbose):
                weight, squared, _ = held.total(partial(_errors_after, coding, lower, upper))
                shown["validation_loss"] = squared / weight
            if not recipe.patience or patience.is_best(shown["validation_loss"]):
                best, record = (lower, upper), shown | {"losses": list(losses), "alpha": solution.alpha}
            bar.set_postfix(shown, objective=solution.loss, refresh=False)
            bar.update(step > 0)
            if patience.exhausted:
                break
    return best, record | {"weight_decay": objective.decay, "evaluations": objective.evaluations}


def tune_best(
    rows: Shards, held: Shards | None, coding: Coding, start: np.ndarray, recipe: Recipe, name: str
) -> tuple[Module, Any]:
    """`tune` under ever weaker decays, while each lowers the summed squared error of `held` by more than 1."""
    best: Any = None
    for decay in recipe.decays:
        module, record = tune(Objective(rows, coding, recipe.alpha, recipe.gamma, decay), held, start, recipe, name)
        if best and held and record["validation_loss"] > best[1]["validation_loss"] - 1 / held.total(count):
            break
        best = module, record
    return best


def grow(
    rows: Shards,
    held: Shards | None,
    coding: Coding,
    recipe: Recipe,
    start: Callable[[list[Module]], np.ndarray],
    errors: Callable[[Shards, Coding], tuple[float, float]],
    history: list[dict[str, Any]],
) -> Iterator[tuple[list[Module], list[Shards]]]:
    """Add modules until the development error has turned. Yields each best stack so far, with its outputs."""
    stack: list[Module] = []
    patience = Patience(recipe.patience or 1)
    while len(stack) < recipe.modules and not patience.exhausted:
        (w, u), record = tune_best(rows, held, coding, start(stack), recipe, f"module {len(stack) + 1}")
        alpha = record["alpha"] if recipe.alpha is None else recipe.alpha
        stack, recipe = [*stack, (w, u)], recipe._replace(alpha=alpha, decays=(record["weight_decay"],))
        for prefix, shards in ("", rows), ("validation_", held):
            if shards:
                shards.update(partial(passes.advance, coding=coding, w=w, u=u, keep=recipe.stacked))
                record[f"{prefix}loss"], record[f"{prefix}error"] = errors(shards, coding)
        history.append({"module": len(stack)} | record)
        if not recipe.patience or patience.is_best((record["validation_error"], record["validation_loss"])):
            yield stack, [shards.copy().update(_latest_outputs) for shards in (rows, held) if shards]


def _latest_outputs(chunk: Chunk) -> Chunk:
    return chunk._replace(X=None, lower=chunk.lower[-1:])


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
