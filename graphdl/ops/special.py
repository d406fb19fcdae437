"""Logarithms to other bases, and the logarithm of the gamma function with its derivative."""

import math
from typing import Any

import numpy as np

from ..base import dtypes
from ..core import Operand, Tensor, asarray
from .digits import round
from .elementwise import cos, log1p, sin, slope, unary, where
from .promotion import as_floats

# Primitives, since log(1000) / log(10) is not 3.
log2 = unary("log2", "The logarithm to base 2.", np.log2, slope(lambda y, x: 1 / math.log(2) / x))
log10 = unary("log10", "The logarithm to base 10.", np.log10, slope(lambda y, x: 1 / math.log(10) / x))
lgamma = unary("lgamma", "The logarithm of the size of the gamma function.", np.exp, slope(lambda y, x: digamma(x)))

_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17  # digamma is zero at their sum
_STEPS = 10
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # Bernoulli numbers B(2k) / 2k


def _tail(x: Any) -> Any:
    """log(x) - 1 / 2x - digamma(x), for x of at least `_STEPS`."""
    inverse_square, total = (1 / x) ** 2, 0.0
    for coefficient in reversed(_SERIES):
        total = (total + coefficient) * inverse_square
    return total


def _positive_digamma(x: Tensor) -> Tensor:
    """Each term is taken less its value at the root, so that nothing cancels there."""
    gap, far, far_root = (x - _ROOT) - _ROOT_REST, x + _STEPS, _ROOT + _STEPS
    steps = sum((gap / (x + k) / (_ROOT + k) for k in range(1, _STEPS)), gap / x / _ROOT)
    return steps + gap / far / (2 * far_root) + log1p(gap / far_root) + (_tail(far_root) - _tail(far))


def digamma(x: Operand, /) -> Tensor:
    """The derivative of `lgamma`."""
    (given,) = as_floats(x)
    x = asarray(given, dtypes.float64)
    right = _positive_digamma(where(x < 0, 1 - x, x))
    angle = math.pi * where(x < 0, x - round(x), 0.5)
    reflected = where(angle == 0, math.nan, right - math.pi * cos(angle) / sin(angle))
    return asarray(where(x < 0, reflected, where(x == math.inf, math.inf, right)), given.dtype)
