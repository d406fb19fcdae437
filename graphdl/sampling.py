"""How uniform draws become whole numbers and gamma variates. `random.py` holds the streams and checks the arguments."""

import math
from collections.abc import Callable

import numpy as np

from .base import dtypes
from .core import Tensor, asarray
from .ops.creation import zeros_like
from .ops.elementwise import cos, exp, expm1, log, log1p, sqrt, where
from .ops.promotion import with_slopes
from .ops.reductions import sum as sum_of
from .ops.special import digamma
from .transforms.loop import scan

Source = Callable[[], Tensor]
"""Gives fresh float64 draws from [0, 1), in the shape of the result."""

_LOW_HALF = 2**32 - 1
_ROUNDS = 8  # each is refused at most one time in 20, so all of them less than once in 10**10


def up_to(most: Tensor, unit: Source) -> Tensor:
    """Whole numbers from 0 to the uint64 `most`: a fraction of 96 random bits times most + 1, in digits of 32 bits."""
    upper, lower, carry = most >> 32, (most & _LOW_HALF) + 1, asarray(0, dtypes.uint64)
    for _ in range(3):
        digit = asarray(unit() * 2.0**32, dtypes.uint64)
        carry = digit * upper + (carry >> 32) + ((digit * lower + (carry & _LOW_HALF)) >> 32)
    return carry


def log_of_gamma(concentration: Tensor, unit: Source) -> Tensor:
    """The logarithms of gamma variates, which stay in range where a small concentration's variates do not."""
    is_small = concentration < 1
    raised = where(is_small, concentration + 1, concentration)
    draws = _following(raised, _by_rejection(raised.detach(), unit))
    return where(is_small, draws + log1p(-unit()) / concentration, draws)


def _by_rejection(concentration: Tensor, unit: Source) -> Tensor:
    """Marsaglia and Tsang's method, for concentrations from 1 on. The number of draws does not depend on the data."""
    centre = concentration - 1 / 3

    def try_again(kept: Tensor, _: None) -> tuple[Tensor, None]:
        normal = sqrt(-2 * log1p(-unit())) * cos(2 * math.pi * unit())
        step = normal / sqrt(9 * centre)
        log_ratio = 3 * log1p(where(step > -1, step, 0))
        accepted = (step > -1) & (log1p(-unit()) < normal**2 / 2 + centre * (log_ratio - expm1(log_ratio)))
        return where(accepted, log_ratio, kept), None

    return log(centre) + scan(try_again, zeros_like(centre), length=_ROUNDS)[0]


def _slope_at_a_fixed_quantile(y: Tensor, concentration: Tensor, _: Tensor) -> Tensor:
    """How the logarithm `y` of a variate moves with the concentration.

    That is the integral of |t - mean| times the density, from `y` away from the mean, over the density at `y`.
    """
    step = 0.125
    grid = np.arange(-3.25, 3.9, step)
    nodes = np.exp(grid - np.exp(-grid))  # a double-exponential rule for integrands that decay exponentially
    weights = step * nodes * (1 + np.exp(-grid))
    x, a, offset = (value[..., None] for value in (exp(y), concentration, y - digamma(concentration)))
    width = (1 / (abs(a - x) + sqrt(x))).detach()
    distance = where(offset < 0, -width, width) * nodes
    return sum_of(abs(offset + distance) * exp(a * distance - x * expm1(distance)) * (width * weights), -1)


@with_slopes(_slope_at_a_fixed_quantile, lambda y, concentration, draws: 0)
def _following(concentration: Tensor, draws: Tensor) -> Tensor:
    """`draws`, with the gradient that keeps each at its quantile as the concentration changes."""
    return draws
