"""From the columns that users hold to the values of visible units, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import Rows, Scaler
from ..base.blocks import Data
from ..base.scaling import column_range
from .units import ON, UNITS, Gaussian, Mixed

_ROUNDING, _FLOAT64_ROUNDING = 1e-6, 1e-13


def dense(x: Any) -> gd.Tensor:
    """A batch as a tensor. A reconstruction is dense anyway, so this costs no more than a step does."""
    if not isinstance(x, gd.SparseMatrix):
        return gd.asarray(x)
    return gd.zeros(x.shape, x.dtype).at[x.rows, x.columns].add(x.values)


class InputScale(Scaler):
    """(x - mean) * factor, chosen for the type of the visible units. No factor is 0, so densities carry over.

    Only for Gaussian units is `mean` the mean, and only their statistics run on over several calls of `learn`. They
    have variance 1, so columns are stretched until that is the share `noise` of their own. Mixed units have `bits`.
    """

    def __init__(self, columns: int, units: str, noise: float = 1.0, bits: np.ndarray | None = None) -> None:
        super().__init__(columns)
        self.units, self.noise = (UNITS | {"mixed": Mixed})[units], noise
        self.bits = np.full(columns, units == "binary") if bits is None else bits
        if self.units is Mixed:
            self.factor.assign(np.where(self.bits, ON, 1.0))

    def learn(self, data: Data) -> None:
        is_first, (low, high) = not self.count.item(), column_range(X := data.with_extremes)
        if issubclass(self.units, Gaussian):
            origin, stretch = self.mean.numpy(), self.factor.numpy()
            if is_first:  # a constant bit keeps 0 and 1
                origin, stretch = np.where(low < high, low, 0), ON / np.where(low < high, high - low, 1)
            self.observe(data)
            factor = self.factor.numpy()
            self._set_widths(np.divide(self.noise**0.5, factor, out=np.zeros_like(factor), where=factor > 0))
            self.mean.assign(np.where(self.bits, origin, self.mean.numpy()))
            self.factor.assign(np.where(self.bits, stretch, self.factor.numpy()))
        elif is_first:
            self.count.assign(X.shape[0])
            if self.units.support != (0, 1):
                self._set_widths(np.maximum(column_means(X), high / 20))  # a rare value must not come out huge
            elif has_two_values(X):
                self.mean.assign(np.full_like(low, low.min()))
                self._set_widths(np.full_like(low, high.max() - low.min()))
            elif not is_unit_range(low, high):
                self.mean.assign(low)
                self._set_widths(high - low)

    def _set_widths(self, widths: np.ndarray) -> None:
        """A constant column gets the largest width, so that other values in it will count for little."""
        self.factor.assign(1 / np.where(widths > 0, widths, widths.max() if widths.max() > 0 else 1))

    def forward(self, x: Any) -> gd.Tensor:
        return super().forward(dense(x))

    def states(self, x: Any) -> gd.Tensor:
        """The scaled rows, where a column that seemed to be binary among mixed ones stays between its two values."""
        v = self(x)
        return gd.where(self.bits, gd.clip(v, 0, ON), v) if self.units is Mixed else v

    def as_data(self, v: gd.Tensor) -> gd.Tensor:
        """Drawn or guessed rows in the units of the data. A constant column gets its value, without noise."""
        if not issubclass(self.units, Gaussian):
            return self.inverse(v)
        is_constant = (self.count > 0) & (gd.sqrt(self.variance) <= _FLOAT64_ROUNDING * abs(self.mean)) & ~self.bits
        return self.inverse(gd.where(is_constant, 0, v))

    def log_jacobian(self) -> gd.Tensor:
        """What turns the log density of scaled rows into that of the rows as given. Probabilities need nothing."""
        return gd.sum(gd.where(self.bits, 0, gd.log(self.factor)))

    def is_supported(self, x: Any) -> gd.Tensor:
        """Whether the units can take each row."""
        v, (low, high) = self(x), self.units.support
        return gd.all((v >= low - _ROUNDING) & (v <= high + _ROUNDING), 1)

    def complaint(self, X: Rows) -> str | None:
        """A description of the first column of `X` that leaves the range of the units."""
        if self.units is Gaussian:
            return None
        origin, factor = self.mean.numpy(), self.factor.numpy()
        ends = [np.where(self.bits, 0, -np.inf), np.where(self.bits, ON, np.inf)]
        low, high = (origin + end / factor for end in (ends if self.units is Mixed else self.units.support))
        for values in column_range(X):
            if (wrong := np.flatnonzero(np.abs(values - values.clip(low, high)) * factor > _ROUNDING)).size:
                i = wrong[0]
                return (
                    f"column {i} of X holds {values[i]:g}, and the {self.units.name} visible units take values "
                    f"from {low[i]:g} to {high[i]:g} there"
                )
        return None


def column_means(X: Rows) -> np.ndarray:
    return np.ravel(X.astype(np.float64).mean(0) if sparse.issparse(X) else X.mean(0, np.float64))


def is_unit_range(low: np.ndarray, high: np.ndarray) -> bool:
    return bool(low.min() >= -_ROUNDING and high.max() <= 1 + _ROUNDING)


def has_two_values(X: Rows) -> bool:
    """Whether all of `X` is made of the same two values."""
    low, high = column_range(X)
    has_two_ends = (low < high).any() and len(np.unique([low, high])) == 2
    return bool(has_two_ends and two_valued_columns(X)[2][low < high].all())


def two_valued_columns(X: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ends of each column's range, and how often the rarer one occurs if there is no third value; else 0."""
    low, high = column_range(X)

    def count(value: np.ndarray) -> np.ndarray:
        if not sparse.issparse(X):
            return (value == X).sum(0)
        absent = X.shape[0] - np.bincount(X.indices, None, len(value))
        return np.bincount(X.indices, X.data == value[X.indices], len(value)) + absent * (value == 0)

    lows, highs = count(low), count(high)
    return low, high, np.where(lows + highs == X.shape[0], np.minimum(lows, highs), 0)
