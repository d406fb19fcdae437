"""The dtypes that the engine computes in, and how other data is brought to them."""

import datetime
from typing import Any

import numpy as np

from .errors import located

bool_ = np.dtype("bool")
uint8, uint32, uint64 = np.dtype("uint8"), np.dtype("uint32"), np.dtype("uint64")
int32, int64 = np.dtype("int32"), np.dtype("int64")
float32, float64 = np.dtype("float32"), np.dtype("float64")

SUPPORTED = frozenset({bool_, uint8, uint32, uint64, int32, int64, float32, float64})
_WIDENED = {"float16": float32, "int8": int32, "int16": int32, "uint16": int32}
_TIMES = (np.datetime64, np.timedelta64, datetime.date, datetime.timedelta)


def supported(dtype: Any) -> np.dtype:
    """The engine's dtype for `dtype`: itself in native byte order, or the next wider one."""
    dtype = np.dtype(dtype)
    if dtype in SUPPORTED:
        return dtype
    native = _WIDENED.get(dtype.name) or dtype.newbyteorder("=")
    if native not in SUPPORTED:
        raise located(TypeError, f"tensors hold booleans, integers, float32 or float64, not {dtype}; convert the data")
    return native


def scatter_accumulator(dtype: np.dtype, terms: int, rows: int) -> np.dtype:
    """The dtype in which to add `terms` entries into `rows` places.

    Only shapes may decide. float32 serves while the average sum is short, and all terms in one place would still be
    right to a few parts in 10,000.
    """
    return float64 if terms > min(2**15, 1024 * rows) and dtype == float32 else dtype


def to_array(data: Any, dtype: Any = None, copy: bool | None = True) -> np.ndarray:
    """Host data as a C-ordered array of a supported dtype."""
    if type(data) not in (bool, int, float):
        data = _plain_numbers(data, is_cast=dtype is not None)
    array = np.array(data, dtype=None if dtype is None else supported(dtype), order="C", copy=copy)
    return array if array.dtype in SUPPORTED else array.astype(supported(array.dtype))


def _plain_numbers(data: Any, is_cast: bool) -> Any:
    """`data`, unless NumPy would make numbers of what are none."""
    if _has_masked_entries(data):
        raise located(TypeError, "tensors have no mask; pass data.filled(value) instead of a masked array")
    if hasattr(data, "tocoo"):
        raise located(TypeError, "a sparse matrix can only be an operand of @; use .toarray() for anything else")
    if not is_cast:
        return data  # it keeps its dtype, which `supported` judges
    array = np.asarray(data)
    if array.dtype.kind in "mM" or (array.dtype.kind == "O" and any(isinstance(x, _TIMES) for x in array.flat)):
        raise located(
            TypeError,
            "dates, durations and NaT are not numbers; choose a unit, as in (times - start) / np.timedelta64(1, 's')",
        )
    if array.dtype.kind == "c":
        raise located(TypeError, "tensors hold no complex numbers; pass data.real, data.imag or abs(data)")
    return data if isinstance(data, list | tuple) else array  # NumPy checks that Python's integers fit


def _has_masked_entries(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return not {bool, int, float}.issuperset(map(type, data)) and any(map(_has_masked_entries, data))
    return type(data) is not np.ndarray and isinstance(data, np.ma.MaskedArray) and bool(np.ma.is_masked(data))
