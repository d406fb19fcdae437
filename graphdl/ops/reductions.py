"""Sums, extremes and what is built on them."""

import builtins
import functools
import math
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import GradientError, located
from ..core import Operand, Tensor, apply, asarray
from ..ir.batching import along_later_axes
from ..node import Op, Shape, Type, broadcasts_to, primitive
from .creation import full, ones, zeros
from .elementwise import clip, corrected, exp, floating, floor, isfinite, isnan, log, sqrt, where
from .joining import concat, flip
from .shapes import RESHAPE, Axes, broadcast_to, moveaxis, normalize_axes, reshape
from .windows import along, assemble


def _collapsed(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _extreme_type(dtype: np.dtype | None) -> Callable[..., Type]:
    def infer(x: Type, axes: tuple[int, ...]) -> Type:
        if builtins.any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"shape {x.shape} has no elements along axes {axes} to choose from")
        return Type(_collapsed(x.shape, axes), dtype or x.dtype)

    return infer


def _extreme_rule(g: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    chosen = (x == out) | isnan(x)
    return where(chosen, g / sum(asarray(chosen, x.dtype), axes, keepdims=True), 0)


# The primitives keep their axes, with size 1.
_SUM = primitive(
    "sum",
    lambda x, axes: Type(_collapsed(x.shape, axes), x.dtype),
    lambda g, out, x, axes: broadcast_to(g, x.shape),
    batch=along_later_axes,
)
_MAX = primitive("max", _extreme_type(None), _extreme_rule, batch=along_later_axes)
_MIN = primitive("min", _extreme_type(None), _extreme_rule, batch=along_later_axes)
_ARGMAX = primitive("argmax", _extreme_type(dtypes.int64), batch=along_later_axes)
_ARGMIN = primitive("argmin", _extreme_type(dtypes.int64), batch=along_later_axes)
_CUMULATIVE_SUM = primitive(
    "cumulative_sum",
    lambda x, axis: x,
    lambda g, out, x, axis: flip(cumulative_sum(flip(g, axis), axis), axis),
    batch=along_later_axes,
)


def _reduce(op: Op, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    axes = tuple(sorted(normalize_axes(axis, x.ndim, op.name)))
    return _finish(apply(op, x, axes=axes), axes, keepdims)


def _finish(kept: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return kept if keepdims else reshape(kept, [size for axis, size in enumerate(kept.shape) if axis not in axes])


def _accumulated(x: Operand, dtype: Any) -> Tensor:
    """`x` in the dtype that NumPy adds it up in."""
    x = asarray(x, dtype)
    if dtype is not None and x.dtype.kind == "b":
        raise located(TypeError, "cannot add up in dtype bool; use gd.any or gd.all")
    if dtype is not None or x.dtype.kind == "f":
        return x
    return asarray(x, dtypes.uint64 if x.dtype.kind == "u" else dtypes.int64)


def _count(x: Tensor, axis: Axes | None, caller: str) -> int:
    return math.prod(x.shape[i] for i in normalize_axes(axis, x.ndim, caller))


def sum(x: Operand, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, or of all elements. Long float32 sums are accumulated in blocks or in float64."""
    return _reduce(_SUM, _accumulated(x, dtype), axis, keepdims)


def sum_to_shape(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    return apply(RESHAPE, apply(_SUM, x, axes=_broadcast_axes(shape, x.shape)), shape=shape)


@functools.lru_cache(maxsize=256)
def _broadcast_axes(small: Shape, large: Shape) -> tuple[int, ...]:
    if not broadcasts_to(small, large):
        raise located(GradientError, f"a gradient of shape {large} does not fit an input of shape {small}")
    padded = (1,) * (len(large) - len(small)) + small
    return tuple(axis for axis, size in enumerate(padded) if size != large[axis])


def mean(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The arithmetic mean along `axis`, or of all elements."""
    x = floating(x)
    return sum(x, axis, keepdims=keepdims) / _count(x, axis, "mean")


def var(x: Operand, /, axis: Axes | None = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance along `axis`, or of all elements. Its divisor is their number less `correction`."""
    x = floating(x)
    deviation = x - mean(x, axis, keepdims=True)
    return sum(deviation**2, axis, keepdims=keepdims) / builtins.max(_count(x, axis, "var") - correction, 0)


def std(x: Operand, /, axis: Axes | None = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the root of `var`. Its gradient is zero where there is no spread."""
    variance = var(x, axis, correction=correction, keepdims=keepdims)
    return where(variance == 0, 0, sqrt(variance))


def prod(x: Operand, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product, taken in pairs, so that its derivatives need no division and are right at zeros."""
    x = _accumulated(x, dtype)
    axes = normalize_axes(axis, x.ndim, "prod")
    kept, count = _collapsed(x.shape, axes), _count(x, axes, "prod")
    rows = reshape(moveaxis(x, axes, tuple(range(len(axes)))), (count, math.prod(kept)))
    while len(rows) > 1:
        pairs = rows[:-1:2] * rows[1::2]
        rows = concat([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    product = reshape(rows, kept) if count else ones(kept, x.dtype)
    if x.dtype.kind == "f" and count > 2:  # a zero must outweigh the other pairs, even where they overflow
        is_zero = any(x == 0, axes, keepdims=True) & all(isfinite(x), axes, keepdims=True)
        product = corrected(product, is_zero & isnan(product), 0)
    return _finish(product, axes, keepdims)


def max(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest value, or NaN if there is one. Ties share the gradient."""
    return _reduce(_MAX, asarray(x), axis, keepdims)


def min(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value, or NaN if there is one. Ties share the gradient."""
    return _reduce(_MIN, asarray(x), axis, keepdims)


def _position(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(_reduce(op, reshape(x, -1), 0, False), (1,) * x.ndim if keepdims else ())
    if not isinstance(axis, int | np.integer):
        raise located(TypeError, f"{op.name}: axis must be one integer or None, not {axis!r}")
    return _reduce(op, x, axis, keepdims)


def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest value."""
    return _position(_ARGMAX, asarray(x), axis, keepdims)


def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value."""
    return _position(_ARGMIN, asarray(x), axis, keepdims)


def any(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is nonzero."""
    x = asarray(asarray(x), bool)
    return max(x, axis, keepdims=keepdims) if x.size else sum(x, axis, keepdims=keepdims) > 0


def all(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    return ~any(~asarray(asarray(x), bool), axis, keepdims=keepdims)


def _running(x: Operand, axis: int | None, dtype: Any, caller: str) -> tuple[Tensor, int]:
    x = _accumulated(x, dtype)
    x = x if x.ndim else reshape(x, 1)
    if axis is None and x.ndim > 1:
        raise located(ValueError, f"{caller}: name the axis of shape {x.shape} to run along")
    return x, normalize_axes(axis, x.ndim, caller)[0]


def cumulative_sum(
    x: Operand, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Running sums along `axis`, which a 1-d tensor need not name."""
    x, axis = _running(x, axis, dtype, "cumulative_sum")
    sums = apply(_CUMULATIVE_SUM, x, axis=axis)
    return concat([zeros(_collapsed(x.shape, (axis,)), x.dtype), sums], axis) if include_initial else sums


def cumulative_prod(
    x: Operand, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Running products along `axis`. They are taken in pairs, so that their derivatives are right at zeros."""
    x, axis = _running(x, axis, dtype, "cumulative_prod")
    multiply = _running_float_products if x.dtype.kind == "f" else _running_products
    products = moveaxis(asarray(multiply(moveaxis(x, axis, 0)), x.dtype), 0, axis)
    return concat([ones(_collapsed(x.shape, (axis,)), x.dtype), products], axis) if include_initial else products


def _running_float_products(rows: Tensor) -> Tensor:
    """A pair may overflow or vanish where no running product does, so powers of two are taken out and put back."""
    rows = asarray(rows, dtypes.float64)
    bits = log(abs(rows.detach())) / math.log(2)
    exponents = floor(cumulative_sum(where(isfinite(bits), bits, 0), 0, include_initial=True))
    near_one = _times_power_of_two(rows.detach(), exponents[:-1] - exponents[1:])
    exact = _times_power_of_two(_running_products(near_one), exponents[1:])
    return corrected(_running_products(rows), True, exact) if rows.requires_grad else exact


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """In two steps, since the power itself may be out of range."""
    exponent = clip(exponent, -2000, 2000)
    half = floor(exponent / 2)
    return x * 2**half * 2 ** (exponent - half)


def _running_products(rows: Tensor) -> Tensor:
    if (count := len(rows)) < 2:
        return rows
    at_odd = _running_products(rows[:-1:2] * rows[1::2])
    at_even = at_odd[: (count - 1) // 2] * rows[2::2]
    windows = [along(rows.shape, 0, places) for places in (range(1), range(1, count, 2), range(2, count, 2))]
    return assemble([rows[:1], at_odd, at_even], windows, rows.shape, overlap=False)


def _peak(x: Tensor, axis: Axes | None) -> Tensor:
    """What to subtract before `exp`. It cancels out, so it needs no gradient."""
    if not x.size:
        return full((), 0, x.dtype)
    peak = max(x.detach(), axis, keepdims=True)
    return where(isfinite(peak), peak, 0)


def logsumexp(x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. Equal infinities share the gradient."""
    x = floating(x)
    axes = normalize_axes(axis, x.ndim, "logsumexp")
    peak = max(x.detach(), axes, keepdims=True) if x.size else 0
    shifted = corrected(x - peak, x == peak, 0)  # not NaN, where the peak is infinite
    return _finish(log(sum(exp(shifted), axes, keepdims=True)) + peak, axes, keepdims)


def _named_axis(x: Tensor, axis: Axes | EllipsisType | None, caller: str) -> Axes | None:
    if not isinstance(axis, EllipsisType):
        return axis
    if x.ndim > 1:
        raise located(
            ValueError, f"{caller}: name the axis of shape {x.shape}: axis=-1 for each row, or axis=None for all as one"
        )
    return None


def softmax(x: Operand, /, axis: Axes | EllipsisType | None = ...) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`, which only a 1-d tensor need not name. None is all axes together."""
    x = floating(x)
    axis = _named_axis(x, axis, "softmax")
    weights = exp(x - max(x.detach(), axis, keepdims=True) if x.size else x)
    return weights / sum(weights, axis, keepdims=True)


def log_softmax(x: Operand, /, axis: Axes | EllipsisType | None = ...) -> Tensor:
    """log(softmax(x, axis)), without underflow."""
    x = floating(x)
    axis = _named_axis(x, axis, "log_softmax")
    shifted = x - _peak(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))
