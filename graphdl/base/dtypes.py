"""The dtypes that the engine computes in, and how other data is brought to them."""

from typing import Any

import numpy as np

from .errors import located

bool_ = np.dtype("bool")
uint8, uint32, uint64 = np.dtype("uint8"), np.dtype("uint32"), np.dtype("uint64")
int32, int64 = np.dtype("int32"), np.dtype("int64")
float32, float64 = np.dtype("float32"), np.dtype("float64")

SUPPORTED = frozenset({bool_, uint8, uint32, uint64, int32, int64, float32, float64})
_WIDENED = {"float16": float32, "int8": int32, "int16": int32, "uint16": int32}


def supported(dtype: Any) -> np.dtype:
    """The engine's dtype for `dtype`: itself in native byte order, or the next wider one."""
    dtype = np.dtype(dtype)
    if dtype in SUPPORTED:
        return dtype
    native = _WIDENED.get(dtype.name) or dtype.newbyteorder("=")
    if native not in SUPPORTED:
        raise located(TypeError, f"tensors hold booleans, integers, float32 or float64, not {dtype}; convert the data")
    return native


def to_array(data: Any, dtype: Any = None, copy: bool | None = True) -> np.ndarray:
    """Host data as a C-ordered array of a supported dtype."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise located(TypeError, "tensors have no mask; pass data.filled(value) instead of a masked array")
    if hasattr(data, "tocoo"):
        raise located(TypeError, "a sparse matrix can only be an operand of @; use .toarray() for anything else")
    array = np.array(data, dtype=None if dtype is None else supported(dtype), order="C", copy=copy)
    return array if array.dtype in SUPPORTED else array.astype(supported(array.dtype))
