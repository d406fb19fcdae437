"""Where CPython and NumPy keep the two pointers that native code reads straight out of their objects.

A program gets its inputs and outputs as one tuple of arrays, and finds their data by itself. The supported way,
`array.ctypes.data`, takes over a microsecond for each array, which is as long as a small program runs. C extensions
make the same two reads through the macros `PyTuple_GET_ITEM` and `PyArray_DATA`, but Python has no name for their
offsets. So we infer them, and `check_object_layout` tries them before any native code relies on them.
"""

import ctypes
import sys

import numpy as np

TUPLE_ITEMS = tuple.__basicsize__  # the items follow the fixed part of a tuple
ARRAY_DATA = object.__basicsize__  # `data` is the first field after the header that every object has

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)


def check_object_layout() -> None:
    """Raise an error if native code would find the wrong addresses."""
    # Only in CPython is an object's id its address.
    if sys.implementation.name != "cpython" or not _offsets_hold():
        raise RuntimeError(
            f"the native backend does not know how {sys.implementation.name} {sys.version.split()[0]} and "
            f"NumPy {np.__version__} lay out tuples and arrays in memory; pass backend='numpy'"
        )


def _offsets_hold() -> bool:
    whole = np.zeros(4)
    arrays = (whole, whole[1:])  # a view's data does not start where its owner's does
    for i, array in enumerate(arrays):
        if _pointer_in(arrays, TUPLE_ITEMS + i * _POINTER_SIZE) != id(array):
            return False
        if _pointer_in(array, ARRAY_DATA) != array.ctypes.data:
            return False
    return True


def _pointer_in(owner: tuple[np.ndarray, ...] | np.ndarray, offset: int) -> int | None:
    """The pointer `offset` bytes into `owner`. It reads nothing outside the object, so a wrong offset cannot crash."""
    size = type(owner).__basicsize__ + len(owner) * type(owner).__itemsize__
    if not 0 <= offset <= size - _POINTER_SIZE:
        return None
    return ctypes.c_void_p.from_address(id(owner) + offset).value
