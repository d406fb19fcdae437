"""Scaler: brings columns to a common scale, the same for dense and sparse rows."""

from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd
from graphdl import nn

from .validation import Rows

_BLOCK_VALUES = 1 << 17


class Scaler(nn.Module):
    """(x - mean) * factor, where the factor is 1 / standard deviation, and 0 for a column that has been constant.

    With `damp_rare` the factor is multiplied by the root of the share of values that are not 0. A rare word or a
    corner pixel then comes out near 1 when it does occur, where plain standardisation would make it huge.
    """

    def __init__(self, columns: int, damp_rare: bool = True) -> None:
        self.damp_rare = damp_rare
        self.count = gd.Variable(0, trainable=False)
        self.mean = gd.Variable(np.zeros(columns), trainable=False)
        self.variance = gd.Variable(np.zeros(columns), trainable=False)
        self.density = gd.Variable(np.zeros(columns), trainable=False)
        self.factor = gd.Variable(np.ones(columns), trainable=False)

    def update(self, X: Rows, rows: np.ndarray | None = None, weights: np.ndarray | None = None) -> None:
        """Add `X[rows]` to the statistics, a block at a time. `weights` count relative to their mean."""
        rows = np.arange(X.shape[0]) if rows is None else rows
        shares = np.ones(len(rows)) if weights is None else weights[rows] / weights[rows].mean()
        seen = self.count.item()
        count = seen + len(rows)
        # Sums about a typical value keep their digits, and are exactly 0 for a constant column.
        typical = X[rows[[shares.argmax()]]]
        origin = self.mean.numpy() if seen else (typical.toarray() if sparse.issparse(X) else typical)[0]
        origin = origin.astype(np.float64)
        sums, width = (_sparse_sums, X.nnz // X.shape[0] + 1) if sparse.issparse(X) else (_dense_sums, X.shape[1])
        block = max(_BLOCK_VALUES, X.shape[1]) // width
        with np.errstate(over="ignore", invalid="ignore"):
            total, squares, filled = np.zeros((3, X.shape[1])) + sum(
                sums(X[rows[start : start + block]], origin, shares[start : start + block])
                for start in range(0, len(rows), block)
            )
            variance = np.maximum((squares + seen * self.variance.numpy()) / count - (total / count) ** 2, 0)
        if not np.isfinite(variance).all():
            raise ValueError(f"the values in column {np.isfinite(variance).argmin()} are too large; rescale them")
        density = (filled + seen * self.density.numpy()) / count
        share = density if self.damp_rare else np.ones_like(density)
        self.count.assign(count)
        self.mean.assign(origin + total / count)
        self.variance.assign(variance)
        self.density.assign(density)
        self.factor.assign(np.divide(np.sqrt(share), np.sqrt(variance), out=np.zeros_like(share), where=variance > 0))

    def forward(self, x: Any) -> gd.Tensor:
        """Dense rows as float32. The mean comes off in float64, so that a column of timestamps keeps its digits."""
        return gd.astype((x - self.mean) * self.factor, gd.float32)

    def inverse(self, z: Any) -> gd.Tensor:
        """Scaled rows in their original units, as float64."""
        return gd.where(self.factor > 0, z / self.factor, 0) + self.mean

    def product(self, x: Any, weight: gd.Tensor) -> gd.Tensor:
        """`self(x) @ weight`. Sparse `x` stays sparse: the mean comes off after the product, in float64."""
        if not isinstance(x, gd.SparseMatrix):
            return self(x) @ weight
        values = x.values * gd.take(self.factor, x.columns)
        offset, wide = self.mean * self.factor, gd.astype(weight, gd.float64)
        return gd.astype(gd.SparseMatrix(values, x.rows, x.columns, x.shape) @ wide - offset @ wide, weight.dtype)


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
