"""Rough measures of time, which say what is worth sharing between cores."""

import math
from collections.abc import Sequence

from .kernel import Instruction, Kernel

CYCLES_WORTH_SHARING = 45_000  # less work than this does not repay moving its data to another core

_LIBRARY_CALL = 400  # the C library takes one element after another
_COSTS = {"divide": 8, "sqrt": 12, "uniform": 16, "gather": 8, "load": 2, "store": 3, "exp": 12, "sigmoid": 20}
_COSTS |= dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "logaddexp"), 24)
_COSTS |= dict.fromkeys(("pow", "remainder", "floor_divide", "lgamma", "log10", "nextafter"), _LIBRARY_CALL)
_FLOAT64_COSTS = _COSTS | dict.fromkeys(("erf", "sin", "cos"), _LIBRARY_CALL)


def cycles_of(code: Sequence[Instruction]) -> float:
    """About how long one position takes."""
    return sum((_FLOAT64_COSTS if x.dtype.itemsize == 8 else _COSTS).get(x.op, 0.5) for x in code) / 16


def cycles(kernel: Kernel) -> float:
    term = kernel.accesses[0].dtype.itemsize / 128 if kernel.root == "matmul" else cycles_of(kernel.prologue)
    return math.prod(kernel.shape) * (math.prod(kernel.reduced) * term + cycles_of(kernel.body))
