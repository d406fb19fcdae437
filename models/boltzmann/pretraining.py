"""Layer-wise training of a stack. Greedy training takes one layer at a time, simultaneous training all at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn

from ..base import Rows, map_rows, spaced_rows
from .inputs import column_means
from .learning import Learner, Settings
from .stack import Stack
from .units import Labelled

_ROWS_FOR_MEAN = 1024


class Data(NamedTuple):
    """Rows, their targets, and 1 or 0 for whether each target is known."""

    X: Rows
    y: np.ndarray
    known: np.ndarray

    @classmethod
    def of(cls, X: Rows, y: np.ndarray | None = None) -> Data:
        rows = X.shape[0]
        return cls(X, np.zeros(rows, np.int64) if y is None else y, np.full(rows, y is not None, np.float32))


class Pretraining(nn.Module):
    """Learners for the layers of `stack` from number `first` on. The layers below only pass the data up."""

    def __init__(self, stack: Stack, first: int, learners: Sequence[Learner], by_samples: bool = False) -> None:
        self.stack, self.first, self.learners, self.by_samples = stack, first, tuple(learners), by_samples

    def step(
        self, x: Any, y: gd.Tensor, known: gd.Tensor, share: gd.Tensor, most_share: float, settings: Sequence[Settings]
    ) -> gd.Tensor:
        """One update of each layer from the bottom up, and their summed loss."""
        v, loss, depth = self.stack.scale(x), gd.zeros((), gd.float32), 0
        for layer, (learner, setting) in enumerate(zip(self.learners, settings), self.first):
            with gd.no_grad():
                for below in self.stack.machines[depth:layer]:
                    a = below.up(v)
                    v = below.hidden.sample(a, learner.generator) if self.by_samples else below.hidden.mean(a)
            depth, units = layer, learner.machine.visible
            shown = units.attach(v, y) if isinstance(units, Labelled) else v
            # The few rows of an epoch's last batch count for no more than any others.
            losses = learner.step(shown, gd.minimum(share, most_share), setting, (y, known))
            loss = loss + gd.sum(share * losses)
        return loss


def center(stack: Stack, layer: int, data: Data) -> None:
    """Start the visible biases of a layer from the mean of what it will see."""
    X, y, _ = data
    machine, rows = stack.machines[layer], spaced_rows(np.arange(X.shape[0]), _ROWS_FOR_MEAN)
    with gd.no_grad():
        if layer:
            mean = gd.mean(map_rows(gd.compile(lambda x: stack.means(x, layer)), X, rows=rows), 0)
        else:
            mean = stack.scale(column_means(X))
        if isinstance(machine.visible, Labelled):
            mean = gd.concat([mean, (np.bincount(y, minlength=machine.visible.classes) / len(y)).astype(np.float32)])
        machine.center_on(mean, len(rows) if layer else X.shape[0])
