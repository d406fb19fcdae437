"""The circular and hyperbolic functions beyond sin, cos and tanh. All are accurate from zero to the largest float."""

import math

import numpy as np

from ..core import Operand, Tensor
from .digits import copysign
from .elementwise import binary, chain, cos, exp, expm1, isinf, log, log1p, maximum, minimum, sin, sqrt, where
from .promotion import as_floats, with_slopes

_LARGE = 2.0**28  # from here on, x * x + 1 rounds to x * x


def _share_of(side: Operand, length: Tensor) -> Tensor:
    return where(length == 0, 0, side / length)


@with_slopes(lambda out, a, b: _share_of(a, out), lambda out, a, b: _share_of(b, out))
def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """sqrt(x1**2 + x2**2), which overflows only if the result does. Its slope at the origin is 0."""
    size, limit = maximum(abs(x1), abs(x2)), np.finfo(x1.dtype).maxexp
    # A power of two brings the squares into range, and costs no digit.
    edge, factor = 2.0 ** (limit * 4 // 10), x1.dtype.type(2.0 ** (limit * 7 // 10))
    scale = where(size > edge, 1 / factor, where(size < 1 / edge, factor, 1))
    return where(isinf(x1) | isinf(x2), math.inf, sqrt((x1 * scale) ** 2 + (x2 * scale) ** 2) / scale)


def _turn(side: Operand, other: Operand) -> Tensor:
    """side / (side**2 + other**2)."""
    length = hypot(side, other)
    return where((length == 0) | isinf(length), 0, side / length / length)


atan2 = binary(
    "atan2",
    "The angle of the point (x2, x1), from -pi to pi. Its slope at the origin is 0.",
    np.arctan2,
    lambda g, out, y, x: chain(g, _turn(x, y)),
    lambda g, out, y, x: chain(g, -_turn(y, x)),
)


def _other_side(x: Tensor) -> Tensor:
    """sqrt(1 - x**2), without cancellation near 1."""
    return sqrt((1 - x) * (1 + x))


@with_slopes(lambda out, x: 1 + out * out)
def tan(x: Operand, /) -> Tensor:
    """The tangent."""
    return sin(x) / cos(x)


@with_slopes(lambda out, x: 1 / _other_side(x))
def asin(x: Operand, /) -> Tensor:
    """The inverse sine."""
    return atan2(x, _other_side(x))


@with_slopes(lambda out, x: -1 / _other_side(x))
def acos(x: Operand, /) -> Tensor:
    """The inverse cosine."""
    return atan2(_other_side(x), x)


@with_slopes(lambda out, x: 1 / (1 + x * x))
def atan(x: Operand, /) -> Tensor:
    """The inverse tangent."""
    return atan2(x, 1)


@with_slopes(lambda out, x: hypot(out, 1))
def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine."""
    grown, root = expm1(abs(x)), exp(abs(x) / 2)  # exp(x) overflows a little before its half does
    return copysign(where(abs(x) > 40, root / 2 * root, (grown + grown / (grown + 1)) / 2), x)


@with_slopes(lambda out, x: sinh(x))
def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine."""
    grown, root = exp(abs(x)), exp(abs(x) / 2)
    return where(abs(x) > 40, root / 2 * root, (grown + 1 / grown) / 2)


@with_slopes(lambda out, x: 1 / hypot(x, 1))
def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine."""
    small, large = minimum(abs(x), _LARGE), maximum(abs(x), _LARGE)
    near = log1p(small + small**2 / (1 + sqrt(1 + small**2)))
    return copysign(where(large > _LARGE, log(large) + math.log(2), near), x)


@with_slopes(lambda out, x: 1 / (sqrt(x - 1) * sqrt(x + 1)))
def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return where(x > _LARGE, log(x) + math.log(2), log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    (x,) = as_floats(x)
    return (log1p(x) - log1p(-x)) / 2
