"""Functions that pick elements by their values: the largest, the distinct and the nonzero ones."""

import operator
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray
from ..ir.batching import along_later_axes
from ..node import Type, primitive
from .arranging import ravel
from .checks import stored_as
from .creation import arange
from .elementwise import corrected, isnan, maximum, where
from .indexing import fitted_to, take_along_axis
from .reductions import sum as sum_of
from .shapes import Axes, moveaxis, normalize_axes, reshape
from .sorting import argsort
from .windows import gather, scatter


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


# The first `k` indices of `argsort` along the last axis, without sorting the rest.
_TOPK = primitive("topk", lambda x, k, largest: Type((*x.shape[:-1], k), dtypes.int64), batch=along_later_axes)


def topk_indices(x: Operand, k: int, axis: int, largest: bool) -> Tensor:
    x, k = asarray(x), operator.index(k)
    (axis,) = normalize_axes(axis, x.ndim, "topk")
    if not 0 <= k <= x.shape[axis]:
        raise located(ValueError, f"topk: axis {axis} of shape {x.shape} does not have {k} entries")
    return moveaxis(apply(_TOPK, moveaxis(x, axis, -1), k=k, largest=bool(largest)), -1, axis)


def topk(x: Operand, k: int, /, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest values along `axis` and their indices, best first. If `largest` is false, the smallest."""
    indices = topk_indices(x, k, axis, largest)
    return TopK(take_along_axis(x, indices, axis), indices)


def extreme_at(x: Operand, index: Any, values: Operand, largest: bool) -> Tensor:
    """x.at[index].max(values), or x.at[index].min(values)."""
    x, caller = asarray(x), "at[].max" if largest else "at[].min"
    if x.dtype.kind != "f" and asarray(values).dtype.kind == "f":
        raise located(TypeError, f"{caller}: dtype {x.dtype} cannot hold floats; convert with gd.astype")
    places = reshape(arange(x.size), x.shape)[index]
    values = fitted_to(stored_as(values, x.dtype, caller), places.shape)
    turned = operator.neg if x.dtype.kind == "f" else operator.invert  # either reverses the order
    if largest:
        return reshape(_largest_at(ravel(x), ravel(places), ravel(values)), x.shape)
    return reshape(turned(_largest_at(turned(ravel(x)), ravel(places), turned(ravel(values)))), x.shape)


def _largest_at(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    order = argsort(values)  # the last write wins, and NaN sorts last
    peaks = maximum(x, scatter(x, gather(places, order), gather(values, order), add=False))
    if not peaks.requires_grad:
        return peaks
    # The gradient is that of the mean of the values that tie.
    stays, wins = (x == peaks) | isnan(x), (values == gather(peaks, places)) | isnan(values)
    ties = scatter(asarray(stays, x.dtype), places, asarray(wins, x.dtype), add=True)
    return corrected(scatter(where(stays, x, 0), places, where(wins, values, 0), add=True) / ties, True, peaks)


def count_nonzero(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum_of(asarray(asarray(x), bool), axis, keepdims=keepdims)


def _data_for_a_shape(x: Tensor, caller: str) -> np.ndarray:
    return x._data(caller, "its shape depends on the data, so call it outside, or work with a mask and gd.where")


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """The indices of the elements that are not zero, as one tensor an axis. It cannot be traced."""
    x = asarray(x)
    if not x.ndim:
        raise located(ValueError, "nonzero: a 0-d tensor has no indices; reshape it to (1,)")
    return tuple(asarray(indices, device=x.device) for indices in np.nonzero(_data_for_a_shape(x, "nonzero")))


def _unique(x: Operand, caller: str) -> UniqueAll:
    x = asarray(x)
    first, inverse, counts = (asarray(y, device=x.device) for y in np.unique_all(_data_for_a_shape(x, caller))[1:])
    return UniqueAll(gather(ravel(x), first), first, reshape(inverse, x.shape), counts)


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct values in order, where each first stands, each element's place among them, and their counts.

    Every NaN is distinct. A value's gradient goes to its first occurrence. It cannot be traced.
    """
    return _unique(x, "unique_all")


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The values and the counts of `unique_all`."""
    found = _unique(x, "unique_counts")
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The values and the inverse indices of `unique_all`."""
    found = _unique(x, "unique_inverse")
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """The values of `unique_all`."""
    return _unique(x, "unique_values").values
