"""Two kinds of step beyond plain descent: one with an L1 penalty, and one that touches only its batch's columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import Rows, Scaler, bucket, gather, spaced_rows
from ..base.descent import Descent, Knobs, Noise
from .model import Network

_SLOPE_MEMORY = 100
_FEWEST_WIDE_COLUMNS, _MOST_TOUCHED = 5000, 0.25
_SAMPLE_ROWS = 1000


class LassoDescent(Descent):
    """An L1 penalty that gives exact zeros under any optimiser.

    A proximal step needs each weight's step size, which adaptive optimisers hide, and batch noise undoes its zeros.
    Here the penalty adds its subgradient, and a weight that reaches 0 stays there while 0 is optimal: while the
    slope of the rest of the loss, averaged over recent batches, is no steeper than the penalty.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.steps = gd.Variable(0, trainable=False)
        self.slopes = tuple(gd.Variable(gd.zeros_like(w), trainable=False) for w in self.penalised)

    @gd.no_grad()
    def update(self, knobs: Knobs) -> None:
        self.steps.assign(self.steps + 1)
        rate = gd.astype(1 / gd.minimum(self.steps, _SLOPE_MEMORY), gd.float32)
        signs = [gd.sign(w) for w in self.penalised]
        for w, slope, sign in zip(self.penalised, self.slopes, signs):
            slope.assign(slope + rate * (w.grad - slope))
            w.grad = w.grad + knobs.l1 * sign
        super().update(knobs)
        for w, slope, sign in zip(self.penalised, self.slopes, signs):
            w.assign(gd.where((w * sign <= 0) & (gd.abs(slope) < knobs.l1), 0, w))


class NarrowBatch(NamedTuple):
    """Scaled rows, cut down to the `columns` in which one of them is not 0."""

    matrix: gd.SparseMatrix
    columns: Any
    stress: Any
    """For each column, the root of the factor on its penalty; and 0 for padding."""


class LazyDescent(Descent):
    """A step on a `NarrowBatch`, which reads and updates the first layer's weights for its columns alone."""

    network: Network

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.network.weights[0].sparse = True

    def forward(self, x: NarrowBatch, noise: Noise) -> tuple[gd.Tensor, Sequence[gd.Tensor]]:
        first, *upper = self.network.weights
        touched = first[x.columns]
        return self.network.above(x.matrix @ touched, noise), [x.stress[:, None] * touched, *upper]


class Narrowing:
    """Makes `NarrowBatch`es, where `gather` would make whole ones. `scaler` gives the columns' density."""

    def __init__(self, scaler: Scaler, scale: bool) -> None:
        self.factor = scaler.factor.numpy() if scale else np.ones(len(scaler.factor))
        self.offset = sparse.csr_array(scale * scaler.centre().numpy()[None] * self.factor)
        self.density = scaler.density.numpy()
        self.density[self.offset.indices] = 1  # once it is centred

    def __call__(self, X: Rows, plan: np.ndarray) -> NarrowBatch:
        real = plan >= 0
        rows, counts = self._scaled(X[plan[real]]), real.sum(1)
        ends = rows.indptr[counts.cumsum()]
        places = np.empty(X.shape[1], np.int32)
        distinct = [_renumber(entries, places) for entries in np.split(rows.indices, ends[:-1])]
        width = bucket(max(map(len, distinct)), least=256)
        columns, stress = np.zeros((len(plan), width), np.int64), np.zeros((len(plan), width), np.float32)
        for step, (found, count) in enumerate(zip(distinct, counts)):
            columns[step, : len(found)] = found
            # A column that is in one batch of ten gets ten times the penalty there, so the objective stays the same.
            stress[step, : len(found)] = (1 - (1 - self.density[found].clip(1e-12, 1)) ** count) ** -0.5
        wide = gather(rows, np.where(real, real.cumsum().reshape(plan.shape) - 1, -1))
        return NarrowBatch(
            gd.SparseMatrix(wide.values, wide.rows, wide.columns, (plan.shape[1], width)), columns, stress
        )

    def _scaled(self, X: Rows) -> sparse.csr_array:
        rows = sparse.csr_array(X if sparse.issparse(X) else X.astype(np.float64))
        rows.data = rows.data * self.factor[rows.indices]
        if self.offset.nnz:
            rows = rows - self.offset[np.zeros(X.shape[0], np.intp)]
        rows.data = rows.data.astype(np.float32)
        rows.eliminate_zeros()
        return rows


def _renumber(entries: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The distinct `entries`, which are overwritten by their places among those. A sort would take longer."""
    order = np.arange(len(entries))
    places[entries] = order
    distinct = entries[places[entries] == order]
    places[distinct] = order[: len(distinct)]
    entries[:] = places[entries]
    return distinct


def is_wide_and_sparse(X: Rows, batch_size: int) -> bool:
    """Whether a batch of these rows is 0 in most of many columns, be they stored as a dense or a sparse matrix."""
    if X.shape[1] < _FEWEST_WIDE_COLUMNS:
        return False
    density = np.asarray((spaced_rows(X, _SAMPLE_ROWS) != 0).mean(0)).clip(0, 1)
    return bool(np.mean(1 - (1 - density) ** batch_size) < _MOST_TOUCHED)
