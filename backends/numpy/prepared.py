"""Kernels made ready for operands of known shapes and dtypes. They give the same bits, and decide nothing at a call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .kernels import PRODUCT_BLOCK, Array, joining_axis, slices_of

Prepared = Callable[..., Array] | None


def _ufunc(ufunc: np.ufunc) -> Callable[[Array], Prepared]:
    return lambda x: ufunc if np.result_type(x).kind == "f" else None


def _chain(g: Array, derivative: Array) -> Prepared:
    return np.multiply if type(derivative) in (int, float) and math.isfinite(derivative) else None


def _assemble(*parts: Array, windows: Any, shape: tuple[int, ...], overlap: bool) -> Prepared:
    axis = joining_axis(windows, shape)
    return None if axis is None else lambda *parts: np.concatenate(parts, axis, out=np.empty(shape, parts[0].dtype))


def _matmul(a: Array, b: Array, precision: str | None = None) -> Prepared:
    return np.matmul if 1 < a.shape[-1] <= 2 * PRODUCT_BLOCK else None


_PREPARERS: dict[str, Callable[..., Prepared]] = {
    **{name: _ufunc(getattr(np, name)) for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    "chain": _chain,
    "where": lambda condition, a, b: np.where if np.result_type(a, b).kind == "f" else None,
    "astype": lambda x, dtype: operator.methodcaller("astype", dtype),
    "reshape": lambda x, shape: operator.methodcaller("reshape", shape),
    "permute_dims": lambda x, axes: operator.methodcaller("transpose", axes),
    "slice": lambda x, window: operator.itemgetter(slices_of(window)),
    "assemble": _assemble,
    "matmul": _matmul,
}


def prepare(name: str, operands: tuple[Array, ...], attrs: dict[str, Any]) -> Prepared:
    return _PREPARERS[name](*operands, **attrs) if name in _PREPARERS else None
