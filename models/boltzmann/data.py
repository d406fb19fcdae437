"""From the columns that users hold to the values of visible units, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import Rows, Scaler, spaced_rows
from .units import UNITS, Binary, Gaussian

_ROUNDING = 1e-6
_ROWS_FOR_CONTRAST = 1024
_LEAST_CONTRAST = 0.4  # bits have 1, MNIST 0.8, and values spread evenly over [0, 1] a third


class Data(NamedTuple):
    """Rows, their targets, and 1 or 0 for whether each target is known."""

    X: Rows
    y: np.ndarray
    known: np.ndarray

    @classmethod
    def of(cls, X: Rows, y: np.ndarray | None = None) -> Data:
        rows = X.shape[0]
        return cls(X, np.zeros(rows, np.int64) if y is None else y, np.full(rows, y is not None, np.float32))


def dense(x: Any) -> gd.Tensor:
    """A batch as a tensor. A reconstruction is dense anyway, so this costs no more than a step does."""
    if not isinstance(x, gd.SparseMatrix):
        return gd.asarray(x)
    return gd.zeros(x.shape, x.dtype).at[x.rows, x.columns].add(x.values)


def suitable_units(X: Rows) -> str:
    """Binary units for grey levels and for a table of just two values, such as 0 and 255; else Gaussian ones."""
    return "binary" if _are_grey_levels(X) or _has_two_values(X) else "gaussian"


class InputScale(Scaler):
    """(x - mean) * factor, chosen for the type of the visible units. No factor is 0, so densities carry over.

    Only for Gaussian units is `mean` the mean, and only their statistics run on over several calls of `learn`. They
    have variance 1, so columns are stretched until that is the share `noise` of their own.
    """

    def __init__(self, columns: int, units: str, noise: float = 1.0) -> None:
        super().__init__(columns)
        self.units, self.noise = UNITS[units], noise

    def learn(self, X: Rows) -> None:
        if self.units is Gaussian:
            self.update(X)
            factor = self.factor.numpy()
            self._set_widths(np.divide(self.noise**0.5, factor, out=np.zeros_like(factor), where=factor > 0))
        elif not self.count.item():
            self.count.assign(X.shape[0])
            low, high = _column(X.min(0)), _column(X.max(0))
            if self.units.support != (0, 1):
                self._set_widths(np.maximum(column_means(X), high / 20))  # a rare value must not come out huge
            elif (low.min(), high.max()) != (0, 1) and _has_two_values(X):
                self.mean.assign(np.full_like(low, low.min()))
                self._set_widths(np.full_like(low, high.max() - low.min()))
            elif not _is_unit_range(low.min(), high.max()):
                self.mean.assign(low)
                self._set_widths(high - low)

    def _set_widths(self, widths: np.ndarray) -> None:
        """A constant column gets the largest width, so that other values in it will count for little."""
        self.factor.assign(1 / np.where(widths > 0, widths, widths.max() if widths.max() > 0 else 1))

    def forward(self, x: Any) -> gd.Tensor:
        return super().forward(dense(x))

    def log_jacobian(self) -> gd.Tensor:
        """What turns the log density of scaled rows into that of the rows as given. Probabilities need nothing."""
        return gd.sum(gd.log(self.factor)) * (self.units is not Binary)

    def is_supported(self, x: Any) -> gd.Tensor:
        """Whether the units can take each row."""
        v, (low, high) = self(x), self.units.support
        return gd.all((v >= low - _ROUNDING) & (v <= high + _ROUNDING), 1)

    def complaint(self, X: Rows) -> str | None:
        """A description of the first column of `X` that leaves the range of the units."""
        if self.units is Gaussian:
            return None
        origin, factor = self.mean.numpy(), self.factor.numpy()
        low, high = (origin + end / factor for end in self.units.support)
        for values in _column(X.min(0)), _column(X.max(0)):
            if (wrong := np.flatnonzero(np.abs(values - values.clip(low, high)) * factor > _ROUNDING)).size:
                i = wrong[0]
                return (
                    f"column {i} of X holds {values[i]:g}, and the {self.units.name} visible units take values "
                    f"from {low[i]:g} to {high[i]:g} there"
                )
        return None


def column_means(X: Rows) -> np.ndarray:
    return _column(X.astype(np.float64).mean(0) if sparse.issparse(X) else X.mean(0, np.float64))


def _column(values: Any) -> np.ndarray:
    return np.array(values.toarray() if sparse.issparse(values) else values, np.float64).ravel()


def _is_unit_range(low: float, high: float) -> bool:
    return low >= -_ROUNDING and high <= 1 + _ROUNDING


def _are_grey_levels(X: Rows) -> bool:
    """Whether `X` is in [0, 1] and varies much as bits would. Less drowns in the noise of binary units."""
    if not _is_unit_range(float(X.min()), float(X.max())):
        return False
    rows = spaced_rows(X, _ROWS_FOR_CONTRAST).astype(np.float64)
    mean, squares = column_means(rows), column_means(rows.power(2) if sparse.issparse(rows) else rows**2)
    variance_of_bits = mean @ (1 - mean) * (1 - 1 / rows.shape[0])  # a lone row is no evidence against them
    return bool(np.sum(squares - mean**2) >= _LEAST_CONTRAST * variance_of_bits)


def _has_two_values(X: Rows) -> bool:
    low, high = _column(X.min(0)), _column(X.max(0))
    if not (low < high).any() or len(np.unique([low, high])) > 2:
        return False
    values = X.data if sparse.issparse(X) else X
    has_zeros = sparse.issparse(X) and X.nnz < X.shape[0] * X.shape[1]
    ends = low.min(), high.max()
    return bool(((values == ends[0]) | (values == ends[1])).all()) and (0 in ends or not has_zeros)
