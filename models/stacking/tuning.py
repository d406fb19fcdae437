"""Fine-tuning of one module: L-BFGS on the lower weights, with the upper ones solved anew at every point."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import graphdl as gd
from graphdl import optim

from . import blocks
from .shards import Shards
from .solve import Solution, solve

HISTORY = 10
_FIRST_GAIN, _LARGEST_FIRST_MOVE = 0.2, 0.5


class Point(NamedTuple):
    lower: np.ndarray
    solution: Solution


class Objective:
    """The loss as a function of the lower weights alone. It remembers its latest point."""

    def __init__(self, shards: Shards, coding: blocks.Coding, alpha: float, gamma: float) -> None:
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
            rows, total = self.shards.total(partial(blocks.typical_hidden, coding=self.coding, w=w))
        shift = (total / rows if self._point is None else self._point.solution.mean).astype(w.dtype)
        sums = self.shards.total(partial(blocks.moments, coding=self.coding, w=w, shift=shift, gamma=self.gamma))
        self._point, self._gradient, self._weight = Point(w, solve(sums, shift, self.alpha)), None, float(sums.weight)
        return self._point

    def gradient(self, w: np.ndarray) -> np.ndarray:
        """The loss is at its least in the upper weights, so their change with `w` adds nothing."""
        u = self.at(w).solution.upper.astype(w.dtype)
        if self._gradient is None:
            total = self.shards.total(partial(blocks.gradient, coding=self.coding, w=w, u=u, gamma=self.gamma))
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
        [w], max_iter=1, history_size=min(steps, HISTORY), tolerance_grad=0, line_search_fn="strong_wolfe"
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
