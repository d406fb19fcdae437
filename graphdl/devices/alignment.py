"""Arrays that start on a cache line, which native code reads fastest."""

import math

import numpy as np

from ..node import Shape


def aligned_copy(array: np.ndarray, row_length: int | None) -> np.ndarray:
    """With `row_length`, the rows of the copy lie that many elements apart."""
    copy = aligned_empty((len(array), row_length) if row_length else array.shape, array.dtype)
    copy = copy[:, : array.shape[1]] if row_length else copy
    copy[...] = array
    return copy


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
