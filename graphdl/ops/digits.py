"""Element-wise functions of a number's sign, digits and parts."""

import operator

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, asarray, frozen
from .creation import zeros_like
from .elementwise import binary, chain, floor, sign, where
from .promotion import as_floats

copysign = binary(
    "copysign",
    "The size of x1 with the sign of x2.",
    np.copysign,
    lambda g, out, a, b: chain(g, sign(a) * sign(out)),
    None,
)
nextafter = binary("nextafter", "The float next to x1, towards x2.", np.nextafter, lambda g, out, a, b: g, None)
bitwise_left_shift = binary("bitwise_left_shift", "The bits moved left, `x1 << x2`.", np.left_shift)
bitwise_right_shift = binary("bitwise_right_shift", "The bits moved right, `x1 >> x2`.", np.right_shift)


def signbit(x: Operand, /) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return copysign(1, x) < 0


def trunc(x: Operand, /) -> Tensor:
    """The nearest whole number towards zero."""
    x = asarray(x)
    return where(x < 0, -floor(-x), floor(x)) if x.dtype.kind == "f" else x


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """The nearest number with so many decimals. A tie goes to the even one."""
    x, decimals = frozen(asarray(x)), operator.index(decimals)
    if x.dtype.kind != "f":
        return x if decimals >= 0 else asarray(round(x / 1, decimals), x.dtype)
    if decimals:
        scale = 10.0 ** abs(decimals)
        return round(x * scale) / scale if decimals > 0 else round(x / scale) * scale
    whole = 2.0 ** np.finfo(x.dtype).nmant  # from here on floats have no fraction, so adding it rounds
    return where(abs(x) < whole, copysign((abs(x) + whole) - whole, x), x)


def positive(x: Operand, /) -> Tensor:
    """The numbers as they are, `+x`."""
    x = asarray(x)
    if x.dtype.kind == "b":
        raise located(TypeError, "positive: needs numbers, not booleans; convert with gd.astype")
    return x


def reciprocal(x: Operand, /) -> Tensor:
    """1 / x, which is a float for integers too."""
    return 1 / as_floats(x)[0]


def real(x: Operand, /) -> Tensor:
    """`x` itself, since tensors are real."""
    return asarray(x)


def conj(x: Operand, /) -> Tensor:
    """`x` itself, since tensors are real."""
    return asarray(x)


def imag(x: Operand, /) -> Tensor:
    """Zeros, since tensors are real."""
    return zeros_like(x)
