"""Table: examples in memory. `Blocks` are many of them with the same methods, so training is written once for both."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

import graphdl as gd
from graphdl.random import Generator

from .batches import Batches, map_rows
from .scaling import Statistics
from .training import hold_out
from .validation import Rows

Epoch = Iterator[tuple[Any, float]]
"""It trains as it is iterated, and yields a number of rows and their mean loss after each stretch of work."""


class Turn(NamedTuple):
    """A turn of `objects`, such as a step, on one table. That is their part of the epoch from `start` to `stop`."""

    objects: Any
    generator: Generator
    start: float = 0
    stop: float = 1


@dataclass(frozen=True)
class Table:
    """The `rows` that count, of `X` with its targets and weights. `pack` is as in `Batches`."""

    X: Rows
    y: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    batch_size: int
    shuffle: bool = True
    pack: Any = None

    replicas: ClassVar[int] = 1

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sample(self) -> Self:
        """Rows at hand, for what a quick look can settle. Here that is all of them."""
        return self

    @property
    def with_extremes(self) -> Rows:
        """Rows at hand that span the whole range of each column."""
        return self.X

    def total(self, function: Callable[[Self], Any], combine: Any = None) -> Any:
        return function(self)

    def viewed(self, view: Callable[[Self], Self], rows: int = 0) -> Self:
        """Blocks apply a `view` only as they are read, so they must be told if it leaves another number of `rows`."""
        return view(self)

    def taking(self, rows: np.ndarray) -> Self:
        return replace(self, rows=rows)

    def compact(self) -> Self:
        """The same examples in arrays that hold no others."""
        X, y, weights = (x if len(self) == len(self.y) else x[self.rows] for x in (self.X, self.y, self.weights))
        return replace(self, X=X, y=y, weights=weights, rows=np.arange(len(self)))

    def statistics(self, of_targets: bool = False) -> Statistics:
        return Statistics.of(self.y if of_targets else self.X, self.rows, self.weights[self.rows])

    def weight(self) -> float:
        return self.weights[self.rows].sum()

    def hold_out(self, fraction: float, generator: Generator) -> tuple[Self, Self]:
        """The examples to train on, and the `fraction` of each class to validate by."""
        kept, held = hold_out(self.rows, fraction, generator, self.y[self.rows] if self.y.ndim == 1 else None)
        return self.taking(kept), self.taking(held)

    def epoch(self, work: Callable[[Turn, Self], Epoch], objects: Any, generator: Generator) -> Epoch:
        return work(Turn(objects, generator), self)

    def run(self, step: gd.Compiled, settings_at: Callable[[float], Any], generator: Generator) -> Epoch:
        """One pass of `step(x, y, share, settings)`. `settings_at` may be asked for any share of it that is done."""
        options = {"batch_size": self.batch_size, "rows": self.rows, "weights": self.weights, "pack": self.pack}
        return Batches(self.X, self.y, **options).run(step, settings_at(0), shuffle=generator if self.shuffle else None)

    def scored(self, forward: gd.Compiled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores of a network, with the target and the weight of each."""
        return map_rows(forward, self.X, rows=self.rows), self.y[self.rows], self.weights[self.rows]
