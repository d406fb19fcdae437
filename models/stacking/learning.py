"""How a stack is trained: L-BFGS on each module's lower weights, with the upper ones solved anew at every point.

`model` is the estimator, whose arguments the training follows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

import graphdl as gd
from graphdl import optim

from ..base import Patience
from ..base.shards import Shards, local_memory
from . import passes
from .data import Chunk, count, effective_count, share_of
from .metrics import error_sums
from .model import Coding, Solution, best_alpha, solve

_AUTO_ALPHAS = np.geomspace(1e-4, 100, 25)
_MOST_JOINT_PENALTY = 0.01  # the penalties of the two layers multiply, and alpha is chosen before the decay has acted
_AUTO_PRIORS = 2.0, 0.2, 0.0  # weight decays to try, times the number of rows
# Outputs below look more exact on the training rows than they will on new ones, so leaning on them costs more.
_OUTPUT_DECAY = 25
_LEAST_SHARE, _FEWEST_TUNING_ROWS, _ROWS_A_WEIGHT = 0.2, 15_000, 3
_HISTORY = 10
_FIRST_GAIN, _LARGEST_FIRST_MOVE = 0.2, 0.5
_STEPS_WITHOUT_GAIN = 5

Module = tuple[np.ndarray, np.ndarray]
"""Lower and upper weights."""


class Point(NamedTuple):
    lower: np.ndarray
    solution: Solution


@dataclass
class Objective:
    """The loss as a function of the lower weights alone. An `alpha` of None is chosen at the first point."""

    shards: Shards
    coding: Coding
    alpha: float | None
    gamma: float
    decay: float = 0.0
    evaluations: int = 0
    _latest: Point | None = None

    def at(self, w: np.ndarray) -> Point:
        if self._latest and np.array_equal(self._latest.lower, w):
            return self._latest
        self.evaluations += 1
        # The columns are centred, so this is near the mean. Sums about it keep the digits that the covariance needs.
        shift = gd.sigmoid(w[-1]).numpy()
        sums = self._total(passes.moments, w=w, shift=shift)
        if self.alpha is None:
            rows = self.shards.total(count)
            allowed = max(1, np.count_nonzero(_AUTO_ALPHAS * self.decay * rows <= _MOST_JOINT_PENALTY))
            self.alpha = best_alpha(sums, rows, _AUTO_ALPHAS[:allowed])
        solution = solve(sums, shift, self.alpha)
        self._latest = Point(w, solution._replace(loss=solution.loss + float((self._decayed(w) * w).sum())))
        self._gradient: np.ndarray | None = None
        self._weight = float(sums.weight)
        return self._latest

    def gradient(self, w: np.ndarray) -> np.ndarray:
        u = self.at(w).solution.upper.astype(w.dtype)
        if self._gradient is None:
            self._gradient = self._total(passes.gradient, w=w, u=u) / self._weight + 2 * self._decayed(w)
        return self._gradient

    def _total(self, function: Callable[..., Any], **arguments: Any) -> Any:
        return self.shards.total(partial(function, coding=self.coding, gamma=self.gamma or None, **arguments))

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


def tune(model: Any, objective: Objective, held: Shards | None, start: np.ndarray) -> tuple[Module, dict[str, Any]]:
    """A module at its last step, or with early stopping its best; and its record for the history."""
    coding, losses, patience = objective.coding, [], Patience(_STEPS_WITHOUT_GAIN)
    name, steps = f"module {len(model.history_) + 1}", int(model.n_steps)
    with tqdm(total=steps, desc=name, unit=" steps", disable=not model.verbose) as bar:
        for step, (w, solution) in enumerate(descend(objective, start, steps)):
            u = solution.upper[:, : model.n_outputs_].astype(w.dtype)  # the rest is the decoder
            losses.append(solution.loss)
            shown = {}
            if held and (model.early_stopping or model.verbose):
                weight, squared, _ = held.total(partial(_errors_after, coding, w, u))
                shown["validation_loss"] = squared / weight
            if not (held and model.early_stopping) or patience.is_best(shown["validation_loss"]):
                best, record = (w, u), shown | {"losses": list(losses), "alpha": solution.alpha}
            bar.set_postfix(shown, objective=solution.loss, refresh=False)
            bar.update(step > 0)
            if patience.exhausted:
                break
    return best, record | {"weight_decay": objective.decay, "evaluations": objective.evaluations}


def tune_best(model: Any, objectives: list[Objective], held: Shards | None, start: np.ndarray) -> Any:
    """`tune` on one objective after another, while each lowers the summed squared error of `held` by more than 1."""
    best: Any = None
    for objective in objectives:
        module, record = tune(model, objective, held, start)
        if best and held and record["validation_loss"] > best[1]["validation_loss"] - 1 / held.total(count):
            break
        best = module, record
    return best


def grow(
    model: Any, rows: Shards, held: Shards | None, coding: Coding, start: Callable[[list[Module]], np.ndarray]
) -> Iterator[tuple[list[Module], list[Shards]]]:
    """Add modules until the development error has turned. Yields each best stack so far, with its outputs."""
    stops, patience = bool(held and model.early_stopping), Patience(int(model.patience))
    alpha = float(model.alpha) if model.alpha != "auto" else None if stops else float(_AUTO_ALPHAS[0])
    tried = [prior / rows.total(count) for prior in _AUTO_PRIORS] if stops and model.n_steps else [0.0]
    decays = tried if model.weight_decay == "auto" else [float(model.weight_decay)]
    stack: list[Module] = []
    growth = 1
    while len(stack) < model.n_modules and not patience.exhausted:
        w = start(stack)
        share = growth * _tuning_share(effective_count(rows), w.size) if stops else 1.0
        # Each module gets other rows, so that the stack still learns from all of them.
        sample = share_of(rows, share, share * len(stack)) if share <= 0.5 else None
        objectives = [Objective(sample or rows, coding, alpha, float(model.gamma), decay) for decay in decays]
        (w, u), record = tune_best(model, objectives, held, w)
        if sample:
            u = Objective(rows, coding, record["alpha"], 0).at(w).solution.upper.astype(w.dtype)
        # The first module chooses the penalties for all.
        alpha, decays = record["alpha"] if alpha is None else alpha, [record["weight_decay"]]
        stack = [*stack, (w, u)]
        for prefix, shards in ("", rows), ("validation_", held):
            if shards:
                shards.update(partial(passes.advance, coding=coding, w=w, u=u, keep=int(model.n_stacked or 0)))
                record[f"{prefix}loss"], record[f"{prefix}error"] = model._errors(shards, coding)
        model.history_.append({"module": len(stack)} | record)
        if not stops or patience.is_best((record["validation_error"], record["validation_loss"])):
            yield stack, [shards.copy().update(_latest_outputs) for shards in (rows, held) if shards]
        else:
            growth *= 2  # the share may have been too small to show more


def _tuning_share(rows: float, weights: int) -> float:
    """The share of the rows that is enough for the steps of a module with so many lower weights."""
    return max(_LEAST_SHARE, max(_FEWEST_TUNING_ROWS, _ROWS_A_WEIGHT * weights) / rows)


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
