"""exp, log and their relatives as vector code, good to a few units in the last place."""

import math
from collections.abc import Sequence

import numpy as np

from .registers import Register, matched

# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LOG_2 = {4: (0.693359375, -2.12194440e-4), 8: (6.93147180369123816490e-01, 1.90821492927058770002e-10)}
# log(erfc(x)) / x from 0 to 4, fitted for the least relative error of erf, which is 5e-8.
_LOG_ERFC = (-1.1283792, -0.6366152, -0.10282844, 0.019376643, -3.032724e-4, -1.1666493e-3, 3.4565426e-4, -3.515126e-5)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """With the constant term first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def _integer(x: Register) -> str:
    return f"i{x.dtype.itemsize}"


def _at_most(x: Register, limit: float) -> Register:
    """NaN stays."""
    return (x > limit).select(limit, x)


def _at_least(x: Register, limit: float) -> Register:
    return (x < limit).select(limit, x)


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """With x = n log(2) + r: exp(r) - 1, and an integer whose low bits are the exponent field of 2**n."""
    info, (high, low) = np.finfo(x.dtype), _LOG_2[x.dtype.itemsize]
    rounder = x.like(1.5 * 2.0**info.nmant + info.maxexp - 1)  # adding it leaves a whole number in the low bits
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.intrinsic("fmuladd", -low, n.intrinsic("fmuladd", -high, x))
    terms = 7 if x.dtype.itemsize == 4 else 13
    return r * _polynomial(r, [1 / math.factorial(k) for k in range(1, terms + 1)]), shifted.view(_integer(x))


def _power_of_two(field: Register, dtype: np.dtype) -> Register:
    return (field << np.finfo(dtype).nmant).view(dtype)


def _exp_factors(x: Register) -> tuple[Register, Register, Register]:
    """exp(r) - 1 for any x, and two factors of 2**n, which alone may not be a normal number."""
    info = np.finfo(x.dtype)
    limit = (info.maxexp + info.nmant + 4) * math.log(2)
    small, field = _exp_parts(_at_least(_at_most(x, limit), -limit))
    both = field + (info.maxexp - 1)  # the sum of the two factors' fields
    return small, _power_of_two(both >> 1, x.dtype), _power_of_two(both - (both >> 1), x.dtype)


def exp(x: Register) -> Register:
    small, first, second = _exp_factors(x)
    return small.intrinsic("fmuladd", first, first) * second


def _less_one(small: Register, scale: Register) -> Register:
    """(small + 1) * scale - 1, without cancellation."""
    return small.intrinsic("fmuladd", scale, scale - 1)


def expm1(x: Register) -> Register:
    small, first, second = _exp_factors(x)
    result = (x > 50).select((small + 1) * first * second, _less_one(small, first * second))
    return result.intrinsic("copysign", x)


def _moderate_expm1(x: Register) -> Register:
    small, field = _exp_parts(x)
    return _less_one(small, _power_of_two(field, x.dtype))


def sigmoid(x: Register) -> Register:
    """The largest field is that of infinity, which gives zero where the result would be subnormal."""
    small, field = _exp_parts(_at_least(_at_most(-x, np.finfo(x.dtype).maxexp * math.log(2)), -60))
    return 1 / (small + 1).intrinsic("fmuladd", _power_of_two(field, x.dtype), 1)


def tanh(x: Register) -> Register:
    grown = _moderate_expm1(_at_most(x.intrinsic("fabs"), 20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log_parts(x: Register) -> tuple[Register, Register]:
    """With x = m 2**n: n and log(m)."""
    info, bits = np.finfo(x.dtype), x.view(_integer(x))
    exponent = (bits - x.like(math.sqrt(0.5)).view(_integer(x))) >> info.nmant
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)  # between sqrt(1/2) and sqrt(2)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(5 if x.dtype.itemsize == 4 else 11)])
    return exponent.convert("sitofp", x.dtype), series


def _with_log_edges(x: Register, result: Register) -> Register:
    result = (x < math.inf).select(result, x)
    return (x <= 0).select(x.eq(0).select(x.like(-math.inf), math.nan), result)


def log(x: Register) -> Register:
    (n, series), (high, low) = _log_parts(x), _LOG_2[x.dtype.itemsize]
    return _with_log_edges(x, n.intrinsic("fmuladd", high, n.intrinsic("fmuladd", low, series)))


def log2(x: Register) -> Register:
    n, series = _log_parts(x)
    return _with_log_edges(x, series.intrinsic("fmuladd", 1 / math.log(2), n))


def log1p(x: Register) -> Register:
    grown = x + 1
    # The quotient undoes the rounding of 1 + x.
    return (grown.eq(1) | x.eq(math.inf)).select(x, log(grown) * (x / (grown - 1)))


def logaddexp(a: Register, b: Register) -> Register:
    gap = a.eq(b).select(0, (a - b).intrinsic("fabs"))
    return (a > b).select(a, b) + log1p(exp(-gap))


def erf(x: Register) -> Register:
    if x.dtype.itemsize == 8:
        return from_c("erf", x)
    size = _at_most(x.intrinsic("fabs"), 4)
    return _moderate_expm1(size * _polynomial(size, _LOG_ERFC)).intrinsic("copysign", x)


def sine(x: Register, quarter_turns: int) -> Register:
    """sin(x + quarter_turns * pi / 2). float32 is reduced in float64; far from zero the C library takes over."""
    name = "cos" if quarter_turns else "sin"
    if x.dtype.itemsize == 8 or x.lanes == 1:
        return from_c(name, x)
    function, wide = x.function, x.convert("fpext", np.dtype(float))
    rounder = wide.like(1.5 * 2.0**52)
    shifted = wide.intrinsic("fmuladd", 2 / math.pi, rounder)
    n = shifted - rounder
    r = n.intrinsic("fmuladd", -6.07710050650619224932e-11, n.intrinsic("fmuladd", -1.57079632673412561417, wide))
    r, quadrant = r.convert("fptrunc", x.dtype), shifted.view("i8").convert("trunc", np.dtype("i4")) + quarter_turns
    odd = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    even = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    result = (quadrant & 1).ne(0).select(even, odd)
    slot = function.scratch(x.dtype, x.lanes)
    function.store(slot, (quadrant & 2).ne(0).select(-result, result))
    with function.when(any_lane(x.intrinsic("fabs") > 1e6)):
        function.store(slot, (x.intrinsic("fabs") > 1e6).select(from_c(name, x), function.load(slot, x.dtype, x.lanes)))
    return function.load(slot, x.dtype, x.lanes)


def atan2(y: Register, x: Register) -> Register:
    """The series of atan, after the angle is brought within pi / 8 of zero."""
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    slope = rise.eq(run).select(rise.eq(0).select(y.like(0), 1), slope)  # two zeros, or two infinities
    is_far = slope > math.tan(math.pi / 8)
    t = is_far.select((slope - 1) / (slope + 1), slope)
    angle = t * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9 if x.dtype.itemsize == 4 else 20)])
    angle = is_far.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.view(_integer(x)) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


def any_lane(condition: Register) -> Register:
    if condition.lanes == 1:
        return condition
    return condition.function.call(f"llvm.vector.reduce.or.v{condition.lanes}i1", [condition], condition.dtype)


def from_c(name: str, *operands: Register) -> Register:
    """A function of the C library, called for one lane after another."""
    operands = tuple(matched(*operands))
    x, function = operands[0], operands[0].function
    name += "f" * (x.dtype.itemsize == 4)
    if x.lanes == 1:
        return function.call(name, operands, x.dtype)
    slots = [function.scratch(x.dtype, x.lanes) for _ in operands]
    for slot, operand in zip(slots, operands):
        function.store(slot, operand)

    def one_lane(lane: Register) -> None:
        places = [function.offset(slot, x.dtype, lane) for slot in slots]
        function.store(places[0], function.call(name, [function.load(place, x.dtype) for place in places], x.dtype))

    function.loop(0, x.lanes, 1, one_lane)
    return function.load(slots[0], x.dtype, x.lanes)
