"""Each element-wise primitive on registers, with NumPy's answers at the edges."""

from collections.abc import Callable

import numpy as np

from graphdl.backend import dtypes

from ..numpy.kernels import GOLDEN, SCRAMBLE
from . import bfloat16, functions
from .registers import Register


def astype(x: Register, dtype: np.dtype) -> Register:
    source = x.dtype
    if source == dtype:
        return x
    if dtype == dtypes.bool_:
        return x.ne(0)
    if source.kind == "f" and dtype.kind == "f":
        return x.convert("fpext" if dtype.itemsize == 8 else "fptrunc", dtype)
    if source.kind == "f":
        # Through the signed type that C compilers use, so that values out of range come out as in NumPy.
        result = astype(
            _frozen(x.convert("fptosi", dtypes.int32 if dtype.itemsize < 4 or dtype == dtypes.int32 else dtypes.int64)),
            dtype,
        )
        return (x >= 2.0**63).select(_frozen(x.convert("fptoui", dtype)), result) if dtype == dtypes.uint64 else result
    if dtype.kind == "f":
        return x.convert("sitofp" if source.kind == "i" else "uitofp", dtype)
    if source == dtypes.bool_ or source.itemsize < dtype.itemsize:
        return x.convert("sext" if source.kind == "i" else "zext", dtype)
    return x.convert("trunc" if source.itemsize > dtype.itemsize else "bitcast", dtype)


def _frozen(x: Register) -> Register:
    return x.function.value(f"freeze {x}", x.dtype, x.lanes)


def add(a: Register, b: Register) -> Register:
    return a | b if a.dtype == dtypes.bool_ else a + b


def maximum(a: Register, b: Register) -> Register:
    return ((a > b) | a.ne(a) if a.dtype.kind == "f" else a > b).select(a, b)


def minimum(a: Register, b: Register) -> Register:
    return ((a < b) | a.ne(a) if a.dtype.kind == "f" else a < b).select(a, b)


def _comparison(relation: str) -> Callable[[Register, Register], Register]:
    def compare(a: Register, b: Register) -> Register:
        if a.dtype == b.dtype:
            return a.compare(relation, b)
        # int64 against uint64: a negative number is below every unsigned one.
        signed = a if a.dtype.kind == "i" else b
        answer = relation != "eq" and signed is a
        return (signed < 0).select(answer, a.view(dtypes.uint64).compare(relation, b.view(dtypes.uint64)))

    return compare


def _divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient rounded down, and the remainder with the sign of the divisor."""
    if a.dtype.kind != "f":
        # The processor traps on these divisors.
        by_zero, by_minus_one = b.eq(0), b.eq(-1) if a.dtype.kind == "i" else b.eq(0)
        safe = (by_zero | by_minus_one).select(1, b)
        quotient, rest = by_zero.select(0, by_minus_one.select(-a, a / safe)), a % safe
        wrong_side = rest.ne(0) & ((rest < 0) ^ (b < 0))
        return wrong_side.select(quotient - 1, quotient), wrong_side.select(rest + b, rest)
    rest = functions.from_c("fmod", a, b)
    wrong_side = rest.ne(0) & ((rest < 0) ^ (b < 0))
    near = (a - rest) / b
    near = wrong_side.select(near - 1, near)
    whole = near.intrinsic("floor")
    whole = near.eq(0).select(a.like(0).intrinsic("copysign", a / b), (near - whole > 0.5).select(whole + 1, whole))
    rest = rest.eq(0).select(a.like(0).intrinsic("copysign", b), wrong_side.select(rest + b, rest))
    return b.eq(0).select(a / b, whole), rest


def _is_a_shift(count: Register) -> Register:
    """Processors differ over any other count. In NumPy it shifts all bits out."""
    return count.view(f"u{count.dtype.itemsize}") < 8 * count.dtype.itemsize


def _right_shift(a: Register, count: Register) -> Register:
    return _is_a_shift(count).select(a >> count, a >> (8 * a.dtype.itemsize - 1) if a.dtype.kind == "i" else 0)


def _scramble(bits: Register) -> Register:
    for shift, factor in SCRAMBLE:
        bits = (bits ^ (bits >> shift)) * factor
    return bits


def uniform(key: Register, position: Register, dtype: np.dtype) -> Register:
    precision = np.finfo(dtype).nmant + 1
    top = _scramble(position * GOLDEN + key) >> (64 - precision)
    return astype(astype(top, dtypes.int32 if precision < 32 else dtypes.int64), dtype) * 2.0**-precision


ELEMENTWISE: dict[str, Callable[..., Register]] = {
    "copy": lambda x: x,
    "add": add,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "pow": lambda a, b: functions.from_c("pow", a, b),
    "chain": lambda g, derivative: g.eq(0).select(0, g * derivative),
    "maximum": maximum,
    "minimum": minimum,
    "logaddexp": functions.logaddexp,
    "equal": _comparison("eq"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "bitwise_invert": lambda x: ~x,
    "bitwise_left_shift": lambda a, b: _is_a_shift(b).select(a << b, 0),
    "bitwise_right_shift": _right_shift,
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "nextafter": lambda a, b: functions.from_c("nextafter", a, b),
    "atan2": functions.atan2,
    "where": lambda condition, a, b: condition.select(a, b),
    "negative": lambda x: -x,
    "abs": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x.eq(0).select(0, x))),
    "floor": lambda x: x.intrinsic("floor") if x.dtype.kind == "f" else x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": functions.exp,
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "log2": functions.log2,
    "log10": lambda x: functions.from_c("log10", x),
    "lgamma": lambda x: functions.from_c("lgamma", x),
    "sin": lambda x: functions.sine(x, 0),
    "cos": lambda x: functions.sine(x, 1),
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "round_to_bfloat16": bfloat16.round_to_bfloat16,
    "pair_as_bfloat16": bfloat16.pair,
    "scramble": _scramble,
}
