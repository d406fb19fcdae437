"""The element-wise primitives, as ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..ir.rewrites import scalar_of
from .writer import Versions, Writer

Converter = Callable[..., str]
"""(writer, versions, *operand names) -> the result's name."""


def _plain(kind: str, for_bool: str | None = None) -> Converter:
    return lambda w, versions, *x: w.op(for_bool if for_bool and _is_bool(versions) else kind, *x)


def _is_bool(versions: Versions) -> bool:
    return versions[0].inputs[-1].dtype.kind == "b"


def _number(w: Writer, versions: Versions, value: float) -> str:
    return w.constant(value, versions[0].types[0].dtype)


def _in_float32(kind: str) -> Converter:
    def convert(w: Writer, versions: Versions, x: str) -> str:
        if versions[0].types[0].dtype != np.float32:
            raise ValueError("can be exported in float32 only")
        return w.op(kind, x)

    return convert


def _cos(w: Writer, versions: Versions, x: str) -> str:
    """Older runtimes have only the sine in float64. The quotient keeps the digits of results near zero."""
    if versions[0].types[0].dtype == np.float32:
        return w.op("Cos", x)
    two, half = w.constant(2.0), w.op("Sin", w.op("Mul", x, w.constant(0.5)))
    plain = w.op("Sub", w.constant(1.0), w.op("Mul", two, w.op("Mul", half, half)))
    quotient = w.op("Div", w.op("Sin", w.op("Add", x, x)), w.op("Mul", two, w.op("Sin", x)))
    return w.op("Where", w.op("IsNaN", quotient), plain, quotient)


def _log1p(w: Writer, versions: Versions, x: str) -> str:
    one = _number(w, versions, 1)
    grown = w.op("Add", x, one)
    corrected = w.op("Mul", w.op("Log", grown), w.op("Div", x, w.op("Sub", grown, one)))
    return w.op(
        "Where", w.op("Equal", grown, one), x, w.op("Where", w.op("Equal", grown, x), w.op("Log", x), corrected)
    )


def _expm1(w: Writer, versions: Versions, x: str) -> str:
    # tanh(x / 2) * (exp(x) + 1) does not cancel near 0.
    half = w.op("Tanh", w.op("Mul", x, _number(w, versions, 0.5)))
    return w.op("Mul", half, w.op("Add", w.op("Exp", x), _number(w, versions, 1)))


def _sigmoid(w: Writer, versions: Versions, x: str) -> str:
    # ONNX Runtime's own Sigmoid is an approximation that loses small probabilities.
    return w.op("Reciprocal", w.op("Add", w.op("Exp", w.op("Neg", x)), _number(w, versions, 1)))


def _logaddexp(w: Writer, versions: Versions, a: str, b: str) -> str:
    gap = w.op("Where", w.op("Equal", a, b), _number(w, versions, 0), w.op("Abs", w.op("Sub", a, b)))
    return w.op("Add", w.op("Max", a, b), _log1p(w, versions, w.op("Exp", w.op("Neg", gap))))


def _chain(w: Writer, versions: Versions, g: str, derivative: str) -> str:
    return w.op("Where", w.op("Equal", g, _number(w, versions, 0)), g, w.op("Mul", g, derivative))


def _pow(w: Writer, versions: Versions, x: str, exponent: str) -> str:
    """Runtimes raise integers to a power in floating point, which neither wraps around nor keeps all digits."""
    kind, powers = versions[0].types[0].dtype.kind, {scalar_of(node.inputs[1]) for node in versions}
    power = powers.pop() if len(powers) == 1 else None
    if kind == "f" or power is None or power < 1:
        if kind == "u" and power is None:
            raise ValueError("of unsigned integers needs a fixed exponent; convert with gd.astype")
        return w.op("Pow", x, exponent)
    result = x
    for bit in f"{power:b}"[1:]:
        result = w.op("Mul", result, result)
        result = w.op("Mul", result, x) if bit == "1" else result
    return result


def _unless_unsigned(kind: str, otherwise: Callable[[Writer, str], str]) -> Converter:
    return lambda w, versions, x: otherwise(w, x) if versions[0].inputs[0].dtype.kind == "u" else w.op(kind, x)


def _signs(w: Writer, versions: Versions, x: str) -> str:
    """-1 where the sign bit is set, as it is in -0.0, and otherwise 1."""
    zero = _number(w, versions, 0)
    is_set = w.op("Or", w.op("Less", x, zero), w.op("Less", w.op("Reciprocal", x), zero))
    return w.op("Where", is_set, _number(w, versions, -1), _number(w, versions, 1))


def _copysign(w: Writer, versions: Versions, x: str, sign: str) -> str:
    return w.op("Mul", w.op("Abs", x), _signs(w, versions, sign))


def _atan2(w: Writer, versions: Versions, y: str, x: str) -> str:
    rise, run = w.op("Abs", y), w.op("Abs", x)
    slope = w.op("Where", w.op("Equal", rise, run), w.op("Sign", rise), w.op("Div", rise, run))
    angle = _in_float32("Atan")(w, versions, slope)
    is_left = w.op("Less", _signs(w, versions, x), _number(w, versions, 0))
    return _copysign(w, versions, w.op("Where", is_left, w.op("Sub", _number(w, versions, math.pi), angle), angle), y)


def _logarithm(base: float) -> Converter:
    def convert(w: Writer, versions: Versions, x: str) -> str:
        x = w.cast(x, np.float64)
        near = w.op("Div", w.op("Log", x), w.constant(math.log(base)))
        whole = w.op("Round", near)
        is_power = w.op("Equal", w.op("Pow", w.constant(base), whole), x)
        return w.cast(w.op("Where", is_power, whole, near), versions[0].types[0].dtype)

    return convert


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_STIRLING_FROM = 10


def _lgamma(w: Writer, versions: Versions, given: str) -> str:
    """Stirling's series some steps further on, and the reflection formula below zero."""
    x, one, pi = w.cast(given, np.float64), w.constant(1.0), w.constant(math.pi)
    is_negative = w.op("Less", x, w.constant(0.0))
    far = w.op("Where", is_negative, w.op("Sub", one, x), x)
    total = w.constant(math.log(2 * math.pi) / 2)
    for _ in range(_STIRLING_FROM):
        total, far = w.op("Sub", total, w.op("Log", far)), w.op("Add", far, one)
    for i, factor in enumerate(_STIRLING):
        total = w.op("Add", total, w.op("Mul", w.constant(factor), w.op("Pow", far, w.constant(-1.0 - 2 * i))))
    leading = w.op("Sub", w.op("Mul", w.op("Sub", far, w.constant(0.5)), w.op("Log", far)), far)
    total = w.op("Add", total, leading)
    sine = w.op("Abs", w.op("Sin", w.op("Mul", pi, w.op("Sub", x, w.op("Round", x)))))
    reflected = w.op("Sub", w.op("Sub", w.constant(math.log(math.pi)), w.op("Log", sine)), total)
    total, size = w.op("Where", is_negative, reflected, total), w.op("Abs", x)
    is_root = w.op("Or", w.op("Equal", x, one), w.op("Equal", x, w.constant(2.0)))
    total = w.op("Where", is_root, w.constant(0.0), total)
    return w.cast(w.op("Where", w.op("Equal", size, w.constant(math.inf)), size, total), versions[0].types[0].dtype)


def _divmod(w: Writer, versions: Versions, a: str, b: str) -> tuple[str, str]:
    """NumPy's quotient and remainder, from those that round towards zero."""
    dtype = versions[0].types[0].dtype if versions[0].types[0].dtype.kind in "if" else np.dtype(np.int64)
    a, b, zero = w.cast(a, dtype), w.cast(b, dtype), w.constant(0, dtype)
    if dtype.kind == "f":
        rest = w.op("Mod", a, b, fmod=1)
        quotient = w.op("Round", w.op("Div", w.op("Sub", a, rest), b))
        quotient = w.op("Where", w.op("Equal", b, zero), w.op("Div", a, b), quotient)
    else:
        # Dividing by 0, or the least integer by -1, would end the runtime's process. A product gives those quotients.
        is_trap = w.op("Or", w.op("Equal", b, zero), w.op("Equal", b, w.constant(-1, dtype)))
        divisor = w.op("Where", is_trap, w.constant(1, dtype), b)
        quotient = w.op("Div", a, divisor)
        rest = w.op("Sub", a, w.op("Mul", quotient, divisor))
        quotient = w.op("Where", is_trap, w.op("Mul", a, b), quotient)
    signs_differ = w.op("Xor", w.op("Less", rest, zero), w.op("Less", b, zero))
    is_off = w.op("And", signs_differ, w.op("Not", w.op("Equal", rest, zero)))
    return w.op("Sub", quotient, w.cast(is_off, dtype)), w.op("Where", is_off, w.op("Add", rest, b), rest)


def _shift(direction: str) -> Converter:
    """ONNX shifts only unsigned integers, by less than their width."""

    def convert(w: Writer, versions: Versions, x: str, count: str) -> str:
        dtype, zero = versions[0].types[0].dtype, w.integers(0)
        x, count = w.cast(x, np.int64), w.cast(count, np.int64)
        fits = w.op("And", w.op("GreaterOrEqual", count, zero), w.op("Less", count, w.integers(64)))
        fills = direction == "RIGHT" and dtype.kind == "i"
        fill = w.op("Neg", w.cast(w.op("Less", x, zero), np.int64)) if fills else zero
        operands = w.op("BitwiseXor", x, fill), w.op("Where", fits, count, zero)
        moved = w.cast(w.op("BitShift", *(w.cast(y, np.uint64) for y in operands), direction=direction), np.int64)
        return w.cast(w.op("BitwiseXor", w.op("Where", fits, moved, zero), fill), dtype)

    return convert


def _round_to_bfloat16(w: Writer, versions: Versions, x: str) -> str:
    from onnx import TensorProto

    return w.cast(w.op("Cast", x, to=TensorProto.BFLOAT16), np.float32)


def _check_range(w: Writer, versions: Versions, x: str) -> str:
    node = versions[0]
    size, x = w.numbers([version.attrs["size"] for version in versions]), w.cast(x, np.int64)
    if node.attrs["wrap"] and node.inputs[0].dtype.kind == "i":
        x = w.op("Where", w.op("Less", x, w.integers(0)), w.op("Add", x, size), x)
    is_valid = w.op("And", w.op("GreaterOrEqual", x, w.integers(0)), w.op("Less", x, size))
    return w.op("Add", x, w.require(is_valid, f"{node.attrs['what']} is out of range"))


def _check(w: Writer, versions: Versions, condition: str) -> str:
    return w.op("Equal", w.require(condition, versions[0].attrs["message"]), w.integers(0))


_SAME = {"subtract": "Sub", "divide": "Div", "negative": "Neg", "add": "Add", "multiply": "Mul"}
_SAME |= {"sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "tanh": "Tanh"}
_SAME |= {"equal": "Equal", "maximum": "Max", "minimum": "Min", "where": "Where"}
_SAME |= {"less": "Less", "less_equal": "LessOrEqual"}

ELEMENTWISE: dict[str, Converter] = {
    **{name: _plain(kind) for name, kind in _SAME.items()},
    "pow": _pow,
    "abs": _unless_unsigned("Abs", lambda w, x: x),
    "sign": _unless_unsigned("Sign", lambda w, x: w.cast(x, np.bool_)),
    "bitwise_and": _plain("BitwiseAnd", "And"),
    "bitwise_or": _plain("BitwiseOr", "Or"),
    "bitwise_xor": _plain("BitwiseXor", "Xor"),
    "bitwise_invert": _plain("BitwiseNot", "Not"),
    "floor": lambda w, versions, x: w.op("Floor", x) if versions[0].types[0].dtype.kind == "f" else x,
    "cos": _cos,
    "erf": _in_float32("Erf"),
    "log1p": _log1p,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "logaddexp": _logaddexp,
    "chain": _chain,
    "astype": lambda w, versions, x: w.cast(x, versions[0].types[0].dtype),
    "round_to_bfloat16": _round_to_bfloat16,
    "check": _check,
    "check_range": _check_range,
    "copysign": _copysign,
    "atan2": _atan2,
    "log2": _logarithm(2.0),
    "log10": _logarithm(10.0),
    "lgamma": _lgamma,
    "floor_divide": lambda *operands: _divmod(*operands)[0],
    "remainder": lambda *operands: _divmod(*operands)[1],
    "bitwise_left_shift": _shift("LEFT"),
    "bitwise_right_shift": _shift("RIGHT"),
}
