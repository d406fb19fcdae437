"""Each primitive as a function of NumPy arrays. None of them writes to an operand."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdl.backend import dtypes, out_of_range

from . import library

Array = Any  # an array, a NumPy scalar or, for element-wise kernels, a Python number

GOLDEN = 0x9E3779B97F4A7C15
SCRAMBLE = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""SplitMix64's output function, as rounds of (xor with a right shift, multiply)."""

LONG_SUM = 256
"""The most terms that a float32 accumulator takes in sequence."""

PRODUCT_BLOCK = 4096
_SLABS = 64
_SCALARS = (np.float32, np.float64)


def _floating(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """NumPy would give float16 for one-byte operands."""
    return lambda x: function(np.float32(x) if np.result_type(x).itemsize == 1 else x)


def _widening(ufunc: np.ufunc) -> Callable[[Array, Array], Array]:
    """For ufuncs that would give float16 or int8."""

    def kernel(a: Array, b: Array) -> Array:
        result = ufunc(a, b)
        return result if result.dtype in dtypes.SUPPORTED else ufunc(a, b, dtype=dtypes.supported(result.dtype))

    return kernel


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-np.asarray(x, None if np.result_type(x).kind == "f" else float)))


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


def _lgamma(x: Array) -> Array:
    from scipy.special import gammaln

    return gammaln(np.where(x == -np.inf, -x, x) if np.result_type(x).kind == "f" else x)  # SciPy keeps that sign


_power = _widening(np.power)


def _pow(x: Array, p: Array) -> Array:
    if getattr(p, "size", 0) == 1 and p.ndim <= np.ndim(x):
        p = p.reshape(())  # NumPy takes a root for a scalar 0.5 alone, and that differs at -inf
    return np.square(x) if type(p) is int and p == 2 and np.result_type(x).kind == "f" else _power(x, p)


def _chain(g: Array, derivative: Array) -> Array:
    product = np.multiply(g, derivative)
    if type(derivative) in (int, float) and math.isfinite(derivative):
        return product
    total = product
    if product.ndim:
        flat = product.ravel("K")
        total = flat.dot(flat)  # the quickest test for a NaN
    return product if total == total else np.where(g == 0, product.dtype.type(0), product)


def _where(condition: Array, a: Array, b: Array) -> Array:
    result: Array = np.where(condition, a, b)
    if result.dtype.kind in "iu":  # np.where would wrap a Python integer that does not fit
        np.asarray([x for x in (a, b) if type(x) is int], result.dtype)
    return result


def _check(condition: Array, message: str, error: type[Exception] = ValueError) -> Array:
    passed = condition.astype(bool, copy=False)
    if not passed.all():
        raise error(message)
    return passed


def _check_range(indices: Array, size: int, wrap: bool, what: str) -> Array:
    if indices.dtype.kind not in "iu":
        raise TypeError("needs integers")
    if not indices.size:
        return indices.astype(np.int64)
    if indices.dtype == np.int64 and np.maximum.reduce(indices.view(np.uint64), None) < size:
        return indices  # the common case, in one pass
    lowest = -size if wrap else 0
    least = int(indices.min())
    if least < lowest or int(indices.max()) >= size:
        bad = next(index for index in np.ravel(indices).tolist() if not lowest <= index < size)
        raise IndexError(out_of_range(bad, size, what))
    indices = indices.astype(np.int64, copy=False)
    return np.where(indices < 0, indices + size, indices) if least < 0 else indices


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    is_contiguous = x.flags.c_contiguous
    if not is_contiguous and x.strides[-1] == x.itemsize and all(x.strides):
        x, is_contiguous = np.ascontiguousarray(x), True  # padded rows must not change the order of the additions
    if x.size > LONG_SUM and x.dtype == np.float32 and math.prod([x.shape[axis] for axis in axes]) > LONG_SUM:
        if is_contiguous and axes == tuple(range(len(axes))) and len(axes) < x.ndim:
            return _sum_of_rows(x, len(axes))
        # NumPy sums in pairs only along a contiguous last axis.
        if not (is_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))):
            return np.add.reduce(x, axes, np.float64, keepdims=True).astype(np.float32)
    return np.add.reduce(x, axes, x.dtype, keepdims=True)


def _sum_of_rows(x: Array, leading: int) -> Array:
    """A long float32 sum over leading axes. It first adds a few long slabs, which is quick however short a row is."""
    rows = x.reshape(math.prod(x.shape[:leading]), -1)
    whole = len(rows) - len(rows) % _SLABS
    partial = np.add.reduce(rows[:whole].reshape(_SLABS, -1), 0).reshape(-1, rows.shape[1])
    total = np.add.reduce(partial, 0, np.float64) + np.add.reduce(rows[whole:], 0)
    return total.astype(np.float32).reshape((1,) * leading + x.shape[leading:])


def _broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    if type(x) in _SCALARS or (type(x) is np.ndarray and x.ndim == len(shape) and x.flags.c_contiguous and x.size):
        x = np.asarray(x)
        if not x.ndim or all(old in (1, new) for old, new in zip(x.shape, shape)):
            strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)] or [0] * len(shape)
            return np.ndarray(shape, x.dtype, x, 0, strides)  # np.broadcast_to takes five times as long
    return np.broadcast_to(x, shape)


def _cumulative_sum(x: Array, axis: int) -> Array:
    return np.cumsum(x, axis, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype, copy=False)


@functools.lru_cache(maxsize=1024)
def slices_of(window: tuple[range, ...]) -> tuple[Any, ...]:
    return (*[slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in window], ...)


def joining_axis(windows: tuple[tuple[range, ...], ...], shape: tuple[int, ...]) -> int | None:
    """The axis along which the windows lie end to end and fill `shape`, if they do."""
    for axis, size in enumerate(shape):
        edges = [0, *itertools.accumulate(len(window[axis]) for window in windows)]
        whole = tuple(map(range, shape))
        spans = [(*whole[:axis], range(*span), *whole[axis + 1 :]) for span in itertools.pairwise(edges)]
        if edges[-1] == size and tuple(spans) == windows:
            return axis
    return None


def _assemble(*parts: Array, windows: tuple[tuple[range, ...], ...], shape: tuple[int, ...], overlap: bool) -> Array:
    result = np.zeros(shape, parts[0].dtype)
    for part, window in zip(parts, windows):
        if overlap:
            result[slices_of(window)] += part
        else:
            result[slices_of(window)] = part
    return result


def _scatter(x: Array, rows: Array, values: Array, add: bool) -> Array:
    if add:
        sums = np.array(x, dtypes.scatter_accumulator(x.dtype, len(rows), len(x)), order="C")
        values = values.astype(sums.dtype, copy=False)
        if values.size > 32 * (rows.size + 32) and np.unique(rows).size == rows.size:
            sums[rows] += values  # the same bits, where `add.at` would go through long rows number by number
        else:
            np.add.at(sums, rows, values)
        return sums.astype(x.dtype, copy=False)
    result = np.array(x, order="C")
    # Contiguous operands, because NumPy may walk a reversed view backwards and the last write must win.
    result[np.ascontiguousarray(rows)] = np.ascontiguousarray(values)
    return result


def _round_to_bfloat16(x: Array) -> Array:
    """To the nearest float32 whose low half is zero, and of two to the one whose high half is even."""
    bits = x.view(np.uint32)
    rounded = np.asarray(bits >> 16)
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded &= 0xFFFF0000
    result = rounded.view(np.float32)
    np.copyto(result, np.nan, where=x != x)  # the carry could have made a number of it
    return result


def _matmul(a: Array, b: Array, precision: str | None = None) -> Array:
    depth = a.shape[-1]
    if depth == 1 and a.dtype.kind == "f":
        return a * b  # which BLAS is slow at
    if depth <= 2 * PRODUCT_BLOCK or a.dtype != np.float32:
        return a @ b
    # BLAS may add all the terms in sequence, above all for a vector.
    blocks = (slice(k, k + PRODUCT_BLOCK) for k in range(0, depth, PRODUCT_BLOCK))
    parts = ((a[..., block] @ b[..., block, :]).astype(np.float64) for block in blocks)
    return functools.reduce(np.add, parts).astype(np.float32)


def _sparse_matmul(values: Array, rows: Array, columns: Array, x: Array, height: int) -> Array:
    from scipy.sparse import coo_array

    stored = values != 0
    entries = values[stored].astype(dtypes.scatter_accumulator(x.dtype, len(rows), height), copy=False)
    product = coo_array((entries, (rows[stored], columns[stored])), shape=(height, len(x))) @ x
    return product.astype(x.dtype, copy=False)


def _scramble(bits: np.ndarray) -> np.ndarray:
    for shift, factor in SCRAMBLE:
        bits ^= bits >> np.uint64(shift)
        if factor != 1:
            bits *= np.uint64(factor)
    return bits


def _uniform(counter: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    bits = np.arange(math.prod(shape[np.ndim(counter) :]), dtype=np.uint64)
    bits *= np.uint64(GOLDEN)
    bits = bits + _scramble(np.array(counter).reshape(-1, 1))
    precision = np.finfo(dtype).nmant + 1
    top = (_scramble(bits) >> np.uint64(64 - precision)).view(np.int64)
    return (top.astype(dtype) * 2.0**-precision).reshape(shape)


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("negative", "abs", "sign", "floor", "equal", "less", "less_equal")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert")},
    **{name: _floating(getattr(np, name)) for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{name: _widening(getattr(np, name)) for name in ("floor_divide", "remainder", "logaddexp")},
    **{name: _floating(getattr(np, name)) for name in ("log2", "log10")},
    **{name: _widening(getattr(np, name)) for name in ("atan2", "copysign", "nextafter")},
    **{name: _widening(getattr(np, name)) for name in ("bitwise_left_shift", "bitwise_right_shift")},
    "lgamma": _floating(_lgamma),
    "sigmoid": _floating(_sigmoid),
    "erf": _floating(_erf),
    "pow": _pow,
    "chain": _chain,
    "where": _where,
    "astype": lambda x, dtype: x.astype(dtype),
    "check": _check,
    "check_range": _check_range,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute_dims": lambda x, axes: x.transpose(axes),
    "broadcast_to": _broadcast_to,
    "slice": lambda x, window: x[slices_of(window)],
    "assemble": _assemble,
    "gather": lambda x, rows: x.take(rows, 0) if x.flags.c_contiguous else x[rows],  # `take` is faster, or copies all
    "scatter": _scatter,
    "sum": _sum,
    "max": lambda x, axes: np.maximum.reduce(x, axes, keepdims=True),
    "min": lambda x, axes: np.minimum.reduce(x, axes, keepdims=True),
    "argmax": lambda x, axes: np.argmax(x, axes[0], keepdims=True),
    "argmin": lambda x, axes: np.argmin(x, axes[0], keepdims=True),
    "cumulative_sum": _cumulative_sum,
    "round_to_bfloat16": _round_to_bfloat16,
    "matmul": _matmul,
    "sparse_matmul": _sparse_matmul,
    "uniform": _uniform,
    **library.KERNELS,
}
