"""Primitives that AVX-512 can do faster another way."""

import math
from collections.abc import Callable

from graphdl.backend import dtypes

from .registers import Register


def _estimate(x: Register) -> Register:
    if x.lanes == 16:
        return x.function.call("llvm.x86.avx512.rsqrt14.ps.512", [x, x, "i16 -1"], dtypes.float32, 16)
    if x.lanes < 16:
        wide = _estimate(x.shuffle(x, [i % x.lanes for i in range(16)]))
        return wide.shuffle(wide, range(x.lanes))
    low, high = (_estimate(x.shuffle(x, range(start, start + x.lanes // 2))) for start in (0, x.lanes // 2))
    return low.shuffle(high, range(x.lanes))


def sqrt(x: Register) -> Register:
    """The divider takes 19 cycles for a vector of roots, and Adam waits on it for a quotient as well.

    Refining the estimate of 1 / sqrt(x) leaves the divider free, and rounds as the instruction does
    (below 1e-30, to within one unit in the last place). Vectors of every width do alike, since
    general code may have wider ones than the code for one shape.
    """
    if x.dtype != dtypes.float32 or x.lanes == 1:
        return x.intrinsic("sqrt")
    inverse = _estimate(x)
    root, half = x * inverse, inverse * 0.5
    error = (-root).intrinsic("fma", half, 0.5)
    root, half = root.intrinsic("fma", error, root), half.intrinsic("fma", error, half)
    root = (-root).intrinsic("fma", root, x).intrinsic("fma", half, root)
    return (x.eq(0) | x.eq(math.inf)).select(x, root)


OVERRIDES: dict[str, Callable[..., Register]] = {"sqrt": sqrt}
