"""Statistics of columns, and the Scaler that brings them to a common scale. Dense and sparse rows give the same."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd
from graphdl import nn

from .validation import Rows

_BLOCK_VALUES = 1 << 17
_FLOAT64_NOISE, _FLOAT32_NOISE = 1e-13, 1e-6
_MOST_FLOAT32_NOISE = 0.01  # large whole numbers fit float32 too, and they are exact
_RARE, _ALWAYS_THERE = 0.02, 0.98  # densities
_FEWEST_TERMS, _MOST_TERM_SPREAD = 300, 4


def rounding_noise(mean: Any, is_float32: Any = False) -> Any:
    """The standard deviation that rounding alone can give to values near `mean`."""
    narrow = np.minimum(_FLOAT32_NOISE * np.abs(mean), _MOST_FLOAT32_NOISE)
    return np.maximum(_FLOAT64_NOISE * np.abs(mean), narrow * is_float32)


def column_range(X: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each column, as float64."""
    low, high = (np.array(x.toarray() if sparse.issparse(x) else x, np.float64).ravel() for x in (X.min(0), X.max(0)))
    return low, high


class Statistics(NamedTuple):
    """The weighted moments of each column. Those of the parts of a table merge into those of the whole."""

    weight: float
    mean: np.ndarray
    variance: np.ndarray
    density: np.ndarray
    """The share of values that are not 0."""
    is_float32: np.ndarray
    """Whether a nearly constant column holds only what float32 can hold, whatever its dtype is now."""

    @classmethod
    def of(cls, X: Rows, rows: np.ndarray | None = None, weights: np.ndarray | None = None) -> Statistics:
        """The statistics of `X[rows]`, a block at a time. `weights` has one entry for each of those rows."""
        rows = np.arange(X.shape[0]) if rows is None else rows
        weights = np.ones(len(rows)) if weights is None else weights
        if not weights.any():
            zeros = np.zeros(X.shape[1])
            return cls(0.0, zeros, zeros, zeros, zeros == 0)
        shares = weights / weights.mean()
        # Sums about a typical value keep their digits, and are exactly 0 for a constant column.
        typical = X[rows[[shares.argmax()]]]
        origin = (typical.toarray() if sparse.issparse(X) else typical)[0].astype(np.float64)
        sums, width = (_sparse_sums, X.nnz // X.shape[0] + 1) if sparse.issparse(X) else (_dense_sums, X.shape[1])
        size = max(_BLOCK_VALUES, X.shape[1]) // width
        blocks = [slice(start, start + size) for start in range(0, len(rows), size)]
        with np.errstate(over="ignore", invalid="ignore"):
            totals: Any = sum(sums(X[rows[block]], origin, shares[block]) for block in blocks)
            shift, squares, density = totals / len(rows)
            mean, variance = origin + shift, np.maximum(squares - shift**2, 0)
            is_float32 = np.sqrt(variance) < rounding_noise(mean, is_float32=True)
            suspects = np.flatnonzero(is_float32)
            for block in blocks if suspects.size else ():
                values = X[rows[block]][:, suspects]
                values = values.toarray() if sparse.issparse(values) else values
                is_float32[suspects] &= (values.astype(np.float32) == values).all(0)
        return cls(float(weights.sum()), mean, variance, density, is_float32)._checked()

    def merge(self, other: Statistics) -> Statistics:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        with np.errstate(over="ignore", invalid="ignore"):
            variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        density = self.density + share * (other.density - self.density)
        is_float32 = self.is_float32 & other.is_float32
        return Statistics(weight, self.mean + share * gap, variance, density, is_float32)._checked()

    def _checked(self) -> Statistics:
        if not (finite := np.isfinite(self.variance)).all():
            raise ValueError(f"the values in column {finite.argmin()} are too large; rescale them")
        return self

    def factor(self, damp_rare: bool = True) -> np.ndarray:
        """1 / standard deviation, and 0 for a column that is constant, or constant but for rounding.

        With `damp_rare` it is multiplied by the root of the density. A rare word or a corner pixel then comes out near
        1 when it does occur, where plain standardisation would make it huge.
        """
        deviation = np.sqrt(self.variance)
        varies = deviation > rounding_noise(self.mean, self.is_float32)
        damping = np.sqrt(self.density) * self._term_weights() if damp_rare else 1
        return np.divide(damping, deviation, np.zeros_like(deviation), where=varies)

    def _term_weights(self) -> Any:
        """Many rare columns of like size are terms in one unit, such as TF-IDF. Those given less weight keep less."""
        rare = (self.density > 0) & (self.density < _RARE)
        if rare.sum() < _FEWEST_TERMS:
            return 1
        sizes = np.hypot(np.sqrt(self.variance), self.mean) / np.sqrt(np.where(self.density > 0, self.density, 1))
        usual, large = np.percentile(sizes[rare], [50, 90])
        if large > _MOST_TERM_SPREAD * usual:
            return 1
        return np.where(self.density < _ALWAYS_THERE, np.minimum(sizes / large, 1), 1)


class Scaler(nn.Module):
    """(x - mean) * factor, with the `Statistics` of all rows so far. Before any it changes nothing.

    With `keep_zeros` a column that is mostly 0 is not centred, so that sparse rows stay sparse.
    """

    def __init__(self, columns: int, damp_rare: bool = True, keep_zeros: bool = False) -> None:
        self.damp_rare, self.keep_zeros = damp_rare, keep_zeros
        self.count = gd.Variable(0, trainable=False)
        self.mean = gd.Variable(np.zeros(columns), trainable=False)
        self.variance = gd.Variable(np.zeros(columns), trainable=False)
        self.density = gd.Variable(np.zeros(columns), trainable=False)
        self.factor = gd.Variable(np.ones(columns), trainable=False)

    def update(self, X: Rows, rows: np.ndarray | None = None, weights: np.ndarray | None = None) -> None:
        """Add `X[rows]` to the statistics. `weights[rows]` count relative to their mean."""
        rows = np.arange(X.shape[0]) if rows is None else rows
        self._add(Statistics.of(X, rows, None if weights is None else weights[rows]), len(rows))

    def observe(self, data: Any, targets: bool = False) -> None:
        """`update` with the rows, or their `targets`, of a Table or of Blocks."""
        self._add(data.total(lambda table: table.statistics(targets), Statistics.merge), len(data))

    def _add(self, new: Statistics, rows: int) -> None:
        seen, was_constant = self.count.item(), self.factor.numpy() == 0
        before = Statistics(seen, self.mean.numpy(), self.variance.numpy(), self.density.numpy(), was_constant)
        now = before.merge(new._replace(weight=rows))
        self.count.assign(now.weight)
        self.mean.assign(now.mean)
        self.variance.assign(now.variance)
        self.density.assign(now.density)
        self.factor.assign(now.factor(self.damp_rare))

    def centre(self) -> gd.Tensor:
        """What is taken off each column. It changes smoothly with the density, as a stream needs."""
        return self.mean * gd.maximum(2 * self.density - 1, 0) if self.keep_zeros else self.mean

    def forward(self, x: Any) -> gd.Tensor:
        """Dense rows as float32. The mean comes off in float64, so that a column of timestamps keeps its digits."""
        return gd.astype((x - self.centre()) * self.factor, gd.float32)

    def inverse(self, z: Any) -> gd.Tensor:
        """Scaled rows in their original units, as float64."""
        return gd.where(self.factor > 0, z / self.factor, 0) + self.centre()

    def product(self, x: Any, weight: gd.Tensor) -> gd.Tensor:
        """`self(x) @ weight`. Sparse `x` stays sparse: the mean comes off after the product, in float64."""
        if not isinstance(x, gd.SparseMatrix):
            return self(x) @ weight
        values = x.values * gd.take(self.factor, x.columns)
        offset, wide = self.centre() * self.factor, gd.astype(weight, gd.float64)
        return gd.astype(gd.SparseMatrix(values, x.rows, x.columns, x.shape) @ wide - offset @ wide, weight.dtype)

    def fold(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The float64 layer that does to raw rows what this one does to scaled rows."""
        weights = self.factor.numpy()[:, None] * weights
        return weights, bias - self.centre().numpy() @ weights

    def fold_inverse(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The float64 layer that gives in the original units what this one gives scaled."""
        factor = self.factor.numpy()
        width = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
        return weights * width, bias * width + self.centre().numpy()


def _dense_sums(block: np.ndarray, origin: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each column: the sum of x - origin, the sum of its squares, and how many x are not 0."""
    shifted = block - origin
    if (shares != 1).any():
        return np.array([shares @ shifted, shares @ shifted**2, shares @ (block != 0)])
    return np.array([shifted.sum(0), np.einsum("ij,ij->j", shifted, shifted), (block != 0).sum(0, dtype=np.int32)])


def _sparse_sums(block: Rows, origin: np.ndarray, shares: np.ndarray) -> np.ndarray:
    shifted, each = block.data - origin[block.indices], np.repeat(shares, np.diff(block.indptr))
    stored, total, squares, filled = (
        np.bincount(block.indices, each * values, len(origin)) for values in (1, shifted, shifted**2, block.data != 0)
    )
    absent = np.where(np.bincount(block.indices, None, len(origin)) < len(shares), shares.sum() - stored, 0)
    return np.array([total - absent * origin, squares + absent * origin**2, filled])
