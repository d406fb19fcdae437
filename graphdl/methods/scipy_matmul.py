"""Makes `scipy_matrix @ tensor` reach the tensor, by a trick, since SciPy offers no supported way.

A sparse matrix heeds neither `__array_ufunc__` nor `__array_priority__` in `@`. It converts the other operand with
NumPy, and steps aside only if that gives a 0-d array of objects. So a tensor looks like one to that caller alone.

Should SciPy rename the caller, no result goes wrong: the conversion refuses a traced tensor or one with a gradient, and
`gd.matmul(matrix, x)` still works. tests/methods/test_scipy_matmul.py then fails.
"""

import sys
from typing import Any

import numpy as np

from ..core import Tensor

_OPAQUE = np.empty((), object)


def _array_interface(x: Tensor) -> dict[str, Any]:
    caller = sys._getframe(1)
    if "matmul" in caller.f_code.co_name and caller.f_globals.get("__name__", "").startswith("scipy.sparse"):
        return _OPAQUE.__array_interface__
    raise AttributeError("__array_interface__")  # so that NumPy goes on to `__array__`


MEMBERS = {"__array_interface__": property(_array_interface)}
