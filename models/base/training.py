"""The loop over epochs: progress, history, early stopping, divergence and Ctrl-C."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

import graphdl as gd
from graphdl import optim
from graphdl.optim import lr_scheduler

from . import rules


class DivergenceError(FloatingPointError, ValueError):
    """Training reached NaN or infinity. The estimator is as it was before the call."""


class Snapshot:
    """A copy of the values of some Variables."""

    def __init__(self, variables: Iterable[gd.Variable]) -> None:
        self._values = [(w, w.numpy()) for w in variables]

    def restore(self) -> None:
        for w, value in self._values:
            w.assign(value)


_SCHEDULES: dict[str, Callable[[optim.Optimizer, int], lr_scheduler.LRScheduler]] = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, total: lr_scheduler.LinearLR(optimizer, 1, 0, total),
    "inverse": lr_scheduler.InverseTimeLR,
    "constant": lambda optimizer, total: lr_scheduler.ExponentialLR(optimizer, 1),
}


def pace(schedule: str, done: float, total: int) -> float:
    """The share of the full rate after `done` of `total` epochs or steps. "inverse" is down to a half by then."""
    return _schedule(schedule, total).factor(done)


@functools.lru_cache
def _schedule(name: str, total: int) -> lr_scheduler.LRScheduler:
    """Only its curve is read. Rates reach a step as arguments, since replicas and trials do not go through in order."""
    return _SCHEDULES[name](optim.SGD([gd.Variable(0.0, device="cpu")]), total)


class Patience:
    """Follows a loss, and is exhausted once that has not fallen by more than `tol` for `patience` turns.

    Without a `tol` the losses may be anything that has an order, such as tuples.
    """

    def __init__(self, patience: int, tol: float = 0.0) -> None:
        self.patience, self.tol = patience, tol
        self._lowest: Any = None
        self._last_gain: Any = None
        self._waited = 0

    def is_best(self, loss: Any) -> bool:
        """Take note of the next loss, and say whether it is the lowest so far."""
        first = self._lowest is None
        self._waited += 1
        if first or loss < (self._last_gain - self.tol if self.tol else self._last_gain):
            self._last_gain, self._waited = loss, 0
        if best := first or loss < self._lowest:
            self._lowest = loss
        return bool(best)

    @property
    def exhausted(self) -> bool:
        return self._waited >= self.patience


class EarlyStopping(Patience):
    """Patience with the loss `validate()` after each epoch of `train`, which then goes back to the best weights.

    With `only_watch` the loss is recorded, and nothing else.
    """

    def __init__(self, validate: Callable[[], float], patience: int, tol: float = 0, only_watch: bool = False) -> None:
        super().__init__(patience, tol)
        self.validate, self.only_watch = validate, only_watch
        self.best: Snapshot | None = None


def train(
    run_epoch: Callable[[int], Iterable[tuple[int, float]]],
    variables: Iterable[gd.Variable],
    history: list[dict[str, Any]],
    *,
    epochs: int,
    rows: int,
    stopping: EarlyStopping | None = None,
    verbose: bool | int = False,
    name: str = "training",
    stage: str | None = None,
    cure: str = "lower learning_rate",
) -> None:
    """Run `run_epoch(0)`, `run_epoch(1)` ..., and add a record of each to `history`.

    An epoch trains as it is iterated, and yields the number of rows and their mean loss after each stretch of work;
    `rows` is their total. One that yields nothing ends the training. `variables` are watched for NaN, and put back to
    their best values by early stopping.
    """
    variables, name, epoch = list(variables), f"{name} ({stage})" if stage else name, 0

    def require(finite: bool) -> None:
        if not finite:
            raise DivergenceError(f"{name} diverged in epoch {epoch + 1}: the loss or weights are not finite; {cure}")

    try:
        with tqdm(total=epochs * rows, desc=name, unit=" rows", unit_scale=True, disable=not verbose) as bar:
            for epoch in range(epochs):
                total, seen = 0.0, 0
                for count, loss in run_epoch(epoch):
                    require(math.isfinite(loss))
                    total, seen = total + count * loss, seen + count
                    bar.update(count)
                if not seen:
                    break
                losses = {"loss": total / seen} | ({"validation_loss": float(stopping.validate())} if stopping else {})
                require(all(map(math.isfinite, losses.values())))
                number = history[-1]["epoch"] + 1 if history and history[-1].get("stage") == stage else 1
                history.append(({"stage": stage} if stage else {}) | {"epoch": number} | losses)
                bar.set_postfix({"epoch": number} | losses, refresh=False)
                if stopping and not stopping.only_watch and stopping.is_best(losses["validation_loss"]):
                    stopping.best = Snapshot(variables)
                if stopping and stopping.exhausted:
                    break
            # Reading the weights costs a small model more than an epoch, and a NaN in them shows in the next loss.
            require(are_finite(variables))
    finally:
        if stopping and stopping.best:
            stopping.best.restore()


def are_finite(variables: Iterable[gd.Variable]) -> bool:
    return all(np.isfinite(w.numpy()).all() for w in variables if w.dtype.kind == "f")


def make_generator(random_state: Any) -> gd.random.Generator:
    """A model's own stream of draws. As in scikit-learn, None takes the seed from NumPy's global generator."""
    if isinstance(rules.check("random_state", random_state, rules.COMMON["random_state"]), int | np.integer):
        return gd.random.Generator(int(random_state))
    return gd.random.Generator(int.from_bytes((random_state or np.random).bytes(8), "little"))


def host_generator(generator: gd.random.Generator) -> np.random.Generator:
    """A NumPy generator for shuffling, seeded by one draw, so that a model has only one random state to store."""
    return np.random.default_rng(int(generator.uniform(dtype=gd.float64).item() * 2**53))


def hold_out(
    rows: np.ndarray, fraction: float, generator: gd.random.Generator, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`rows` split at random into training and validation rows, each in its first order.

    With `groups` (a class for each of `rows`), each is split in proportion and keeps at least one training row.
    """
    order = host_generator(generator).permutation(len(rows))
    groups = np.zeros(len(rows), np.int64) if groups is None else groups
    order = order[np.argsort(groups[order], kind="stable")]
    candidates = order[1:][groups[order[1:]] == groups[order[:-1]]]
    if not len(candidates):
        raise too_few_to_hold_out(len(rows))
    count = min(max(1, round(fraction * len(rows))), len(candidates))
    held = np.zeros(len(rows), bool)
    held[candidates[(2 * np.arange(count) + 1) * len(candidates) // (2 * count)]] = True
    return rows[~held], rows[held]


def too_few_to_hold_out(rows: int) -> ValueError:
    return ValueError(f"{rows} samples are too few to hold some out for validation; turn early_stopping off")
