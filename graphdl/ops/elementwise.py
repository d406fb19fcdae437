"""Element-wise functions. Operands broadcast and promote as in NumPy 2."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..core import Operand, Tensor, apply, asarray, is_number
from ..node import Op, Type, batch_elements, primitive

Signature = Callable[..., Sequence[np.dtype]]
Unary = Callable[[Operand], Tensor]


def _like(ufunc: np.ufunc) -> Signature:
    """The dtypes that NumPy picks for `ufunc`, with those that the engine lacks widened."""

    @functools.lru_cache(maxsize=None, typed=True)  # typed, since the weak `float` equals float64
    def signature(*kinds: Any) -> tuple[np.dtype, ...]:
        return tuple(dtypes.supported(dtype) for dtype in ufunc.resolve_dtypes((*kinds, None)))

    return signature


def declare_elementwise(name: str, signature: Signature, *rules: Callable[..., Any] | None, **fields: Any) -> Op:
    def infer(*types: Type, **attrs: Any) -> Type:
        return Type(types[0].shape, signature(*(t.dtype for t in types), **attrs)[-1])

    return primitive(name, infer, *rules, signature=signature, batch=batch_elements, **fields)


def unary(name: str, doc: str, ufunc: np.ufunc, *rules: Callable[..., Any]) -> Unary:
    op = declare_elementwise(name, _like(ufunc), *rules)

    def function(x: Operand, /) -> Tensor:
        return apply(op, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def binary(
    name: str, doc: str, ufunc: np.ufunc, *rules: Callable[..., Any] | None
) -> Callable[[Operand, Operand], Tensor]:
    op = declare_elementwise(name, _like(ufunc), *rules)

    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(op, x1, x2)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def slope(derivative: Callable[[Tensor, Tensor], Operand]) -> Callable[..., Tensor]:
    """The rule of a unary op whose derivative is `derivative(out, x)`."""
    return lambda g, out, x: chain(g, derivative(out, x))


def _pow_base(g: Tensor, out: Tensor, x: Operand, p: Operand) -> Tensor:
    if not isinstance(p, Tensor):
        return chain(g, 0 if p == 0 else p * x if p == 2 else p * x ** (p - 1))
    p = asarray(p, out.dtype)
    return chain(g, p * x ** where((p == 0) & (x == 0), 0, p - 1))


def _pow_exponent(g: Tensor, out: Tensor, x: Operand, p: Operand) -> Tensor:
    x = asarray(x, out.dtype)
    return chain(g, out * log(where(x == 0, 1, x)))


def _share(g: Tensor, beaten: Tensor, tied: Tensor) -> Tensor:
    return where(beaten, 0, where(tied, 0.5 * g, g))


def _softmax_share(g: Tensor, out: Tensor, a: Operand, b: Operand) -> Tensor:
    a, b = asarray(a, out.dtype), asarray(b, out.dtype)
    return chain(g, sigmoid(where(isinf(a) & (a == b), 0, a - b)))


def _chain_derivative(h: Tensor, out: Tensor, g: Operand, d: Operand) -> Tensor:
    # Where g is zero, d had no effect, even if a later link of the chain makes h NaN.
    return chain(where(equal(g, 0) & ~isfinite(h), 0, h), g)


# `chain(g, d)` is g * d, but zero wherever g is. Its own derivative is a product's, so higher orders stay right.
_CHAIN = declare_elementwise("chain", _like(np.multiply), lambda h, out, g, d: chain(h, d), _chain_derivative)


def chain(g: Operand, derivative: Operand) -> Tensor:
    """A cotangent times a local derivative: zero where the cotangent is zero, even against NaN or infinity."""
    return apply(_CHAIN, g, derivative)


add = binary("add", "The sum, `x1 + x2`.", np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
subtract = binary(
    "subtract", "The difference, `x1 - x2`.", np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g
)
multiply = binary(
    "multiply",
    "The element-wise product, `x1 * x2`.",
    np.multiply,
    lambda g, out, a, b: chain(g, b),
    lambda g, out, a, b: chain(g, a),
)
divide = binary(
    "divide",
    "The quotient, `x1 / x2`, which is a float for integers too.",
    np.divide,
    lambda g, out, a, b: chain(g, 1 / asarray(b, out.dtype)),
    lambda g, out, a, b: chain(g, -out / b),
)
floor_divide = binary("floor_divide", "The quotient rounded down, `x1 // x2`.", np.floor_divide)
remainder = binary(
    "remainder",
    "What `floor_divide` leaves, `x1 % x2`.",
    np.remainder,
    lambda g, out, a, b: g,
    lambda g, out, a, b: -chain(g, floor_divide(a, b)),
)
pow = binary("pow", "The power, `x1 ** x2`.", np.power, _pow_base, _pow_exponent)
maximum = binary(
    "maximum",
    "The larger of two values, or NaN if either is. A tie shares the gradient.",
    np.maximum,
    lambda g, out, a, b: _share(g, a < b, a == b),
    lambda g, out, a, b: _share(g, b < a, a == b),
)
minimum = binary(
    "minimum",
    "The smaller of two values, or NaN if either is. A tie shares the gradient.",
    np.minimum,
    lambda g, out, a, b: _share(g, a > b, a == b),
    lambda g, out, a, b: _share(g, b > a, a == b),
)
logaddexp = binary(
    "logaddexp",
    "log(exp(x1) + exp(x2)), without overflow.",
    np.logaddexp,
    _softmax_share,
    lambda g, out, a, b: _softmax_share(g, out, b, a),
)
bitwise_and = binary("bitwise_and", "The bits set in both, `x1 & x2`.", np.bitwise_and)
bitwise_or = binary("bitwise_or", "The bits set in either, `x1 | x2`.", np.bitwise_or)
bitwise_xor = binary("bitwise_xor", "The bits set in exactly one, `x1 ^ x2`.", np.bitwise_xor)
bitwise_invert = unary("bitwise_invert", "Every bit flipped, `~x`.", np.invert)

negative = unary("negative", "The opposite, `-x`.", np.negative, lambda g, out, x: -g)
abs = unary("abs", "The absolute value. Its slope at 0 is 0.", np.absolute, slope(lambda y, x: sign(x)))
sign: Unary = unary("sign", "The sign, as -1, 0 or 1.", np.sign)
floor = unary("floor", "The largest whole number not above x.", np.floor)
sqrt = unary("sqrt", "The square root.", np.sqrt, slope(lambda y, x: 0.5 / y))
exp = unary("exp", "e to the power x.", np.exp, slope(lambda y, x: y))
expm1 = unary("expm1", "exp(x) - 1, accurate near 0.", np.expm1, slope(lambda y, x: exp(x)))
log = unary("log", "The natural logarithm.", np.log, slope(lambda y, x: 1 / x))
log1p = unary("log1p", "log(1 + x), accurate near 0.", np.log1p, slope(lambda y, x: 1 / (1 + x)))
sin = unary("sin", "The sine.", np.sin, slope(lambda y, x: cos(x)))
cos: Unary = unary("cos", "The cosine.", np.cos, slope(lambda y, x: -sin(x)))
tanh = unary("tanh", "The hyperbolic tangent.", np.tanh, slope(lambda y, x: 1 - y * y))
sigmoid = unary(
    "sigmoid", "The logistic function, 1 / (1 + exp(-x)), without overflow.", np.exp, slope(lambda y, x: y * (1 - y))
)
erf = unary("erf", "The error function.", np.exp, slope(lambda y, x: 2 / math.sqrt(math.pi) * exp(-x * x)))

_EQUAL = declare_elementwise("equal", _like(np.equal))
_LESS = declare_elementwise("less", _like(np.less))
_LESS_EQUAL = declare_elementwise("less_equal", _like(np.less_equal))


def _where_signature(condition: Any, *kinds: Any) -> list[np.dtype]:
    common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
    return [dtypes.bool_, common, common, common]


_WHERE = declare_elementwise(
    "where", _where_signature, None, lambda g, out, c, a, b: where(c, g, 0), lambda g, out, c, a, b: where(c, 0, g)
)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where the condition holds, else `x2`. The other branch adds nothing to the gradient, even if it is NaN."""
    return apply(_WHERE, condition, x1, x2)


# The same primitive with another gradient rule.
_CORRECTED = dataclasses.replace(_WHERE, rules=(None, None, lambda g, out, c, value, x: g))


def corrected(x: Tensor, condition: Operand, value: Operand) -> Tensor:
    """`x` with `value` where the condition holds, but with the gradient of `x` everywhere."""
    return apply(_CORRECTED, condition, value, x)


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` converted to `dtype`. Tensors are immutable, so `copy` makes no difference."""
    result = asarray(asarray(x), dtype)
    return result if device is None else result.to(device)


def _beyond(number: Operand, x: Operand) -> bool:
    """Whether `number` is a Python integer that the integer dtype of `x` cannot hold."""
    if type(number) is not int or getattr(x, "dtype", dtypes.bool_).kind not in "iu":
        return False
    limits = np.iinfo(x.dtype)
    return not limits.min <= number <= limits.max


def _is_integral(x: Operand) -> bool:
    return isinstance(x, int) or getattr(x, "dtype", dtypes.float64).kind in "biu"


def _compare(op: Op, a: Operand, b: Operand) -> Tensor:
    if _is_integral(a) and _is_integral(b):  # a stand-in for a Python int need not fit the other dtype: it stays int64
        a, b = (asarray(x) if isinstance(x, Tensor) else x for x in (a, b))
    # NumPy compares an integer array with any Python integer. One out of range acts as an infinity.
    if _beyond(a, b):
        a = math.copysign(math.inf, a)
    elif _beyond(b, a):
        b = math.copysign(math.inf, b)
    return apply(op, a, b)


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether the elements are equal, `x1 == x2`."""
    return _compare(_EQUAL, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether the elements differ, `x1 != x2`."""
    return ~equal(x1, x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether `x1 < x2`, for each element."""
    return _compare(_LESS, x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether `x1 <= x2`, for each element."""
    return _compare(_LESS_EQUAL, x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether `x1 > x2`, for each element."""
    return _compare(_LESS, x2, x1)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether `x1 >= x2`, for each element."""
    return _compare(_LESS_EQUAL, x2, x1)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are nonzero."""
    return astype(x1, bool) & astype(x2, bool)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is nonzero."""
    return astype(x1, bool) | astype(x2, bool)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is nonzero."""
    return astype(x1, bool) ^ astype(x2, bool)


def logical_not(x: Operand, /) -> Tensor:
    """Whether x is zero."""
    return ~astype(x, bool)


def isnan(x: Operand, /) -> Tensor:
    """Whether x is NaN."""
    return not_equal(x, x)


def isinf(x: Operand, /) -> Tensor:
    """Whether x is an infinity."""
    return abs(x) == math.inf


def isfinite(x: Operand, /) -> Tensor:
    """Whether x is neither NaN nor an infinity."""
    return abs(x) < math.inf


def square(x: Operand, /) -> Tensor:
    """The square, `x * x`."""
    x = asarray(x)
    return x**2 if x.dtype.kind != "b" else astype(x, dtypes.int32)


def ceil(x: Operand, /) -> Tensor:
    """The smallest whole number not below x."""
    x = asarray(x)
    return -floor(-x) if x.dtype.kind == "f" else x


def softplus(x: Operand, /) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return logaddexp(x, 0)


def log_sigmoid(x: Operand, /) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-floating(x))


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to [min, max]. Its slope is 1 at both ends."""
    x = asarray(x)
    if x.dtype.kind != "f":
        # Arrays settle the dtype before a Python float can widen it.
        strong = [getattr(b, "dtype", x.dtype) for b in (min, max) if not is_number(b)]
        x = asarray(x, np.result_type(x.dtype, *strong))
    for bound, outside, side in ((min, less, -1), (max, greater, 1)):
        if bound is None or (_beyond(bound, x) and side * bound > 0):
            continue
        replace = outside(x, bound)
        if not isinstance(bound, int | float) or math.isnan(bound):
            replace = replace | isnan(bound)
        x = where(replace, bound, x)
    return x


def floating(x: Operand) -> Tensor:
    """`x` as it is if it holds floats, else as float64."""
    x = asarray(x)
    return x if x.dtype.kind == "f" else asarray(x, dtypes.float64)
