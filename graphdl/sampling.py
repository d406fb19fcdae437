"""How uniform draws become those of other distributions. `random.py` holds the streams and checks the arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .base import dtypes
from .core import Tensor, asarray
from .node import Shape
from .ops.creation import arange, zeros, zeros_like
from .ops.elementwise import cos, exp, expm1, isfinite, log, log1p, minimum, sqrt, where
from .ops.promotion import with_slopes
from .ops.reductions import cumulative_sum
from .ops.reductions import sum as sum_of
from .ops.selecting import topk
from .ops.shapes import broadcast_to, reshape
from .ops.sorting import argsort
from .ops.special import digamma
from .ops.windows import gather, scatter
from .transforms.loop import scan

Source = Callable[[], Tensor]
"""Gives fresh float64 draws from [0, 1), in the shape of the result."""

_DRAWS_A_ROUND = 32
_LOW_HALF = 2**32 - 1
_ROUNDS = 8  # each is refused at most one time in 20, so all of them less than once in 10**10


def standard_normal(first: Tensor, second: Tensor) -> Tensor:
    """Box and Muller's method, from two uniform draws."""
    return sqrt(-2 * log1p(-first)) * cos(2 * math.pi * second)


def first_arrivals(wanted: int, weights: Tensor | None, draws: Tensor) -> Tensor:
    """Distinct indices: those whose exponential waiting times, at rates `weights`, end first."""
    times = draws
    if weights is not None:
        times = where(weights > 0, log(-log1p(-draws)) - log(where(weights > 0, weights, 1)), math.inf)
    return argsort(times) if wanted == len(times) else topk(times, wanted, largest=False).indices


def counts_of_draws(n: Tensor, weights: Tensor, unit: Callable[[Shape], Tensor]) -> Tensor:
    """How often each column of `weights` comes up in `n` draws, which is a column with a number for each row."""
    rows, classes = weights.shape
    edges = cumulative_sum(weights, 1, dtype=dtypes.float64)
    n = where((edges[:, -1:] > 0) & isfinite(edges[:, -1:]), n, 0)
    first = arange(rows)[:, None] * classes

    def draw_round(carry: tuple[Tensor, Tensor], _: None) -> tuple[Any, None]:
        counts, done = carry
        chosen = _first_above(reshape(edges, -1), unit((rows, _DRAWS_A_ROUND)) * edges[:, -1:], first, classes)
        wanted = asarray(done + arange(_DRAWS_A_ROUND) < n, dtypes.int64)
        return (scatter(counts, reshape(chosen, -1), reshape(wanted, -1), add=True), done + _DRAWS_A_ROUND), None

    rounds = (n.max() + _DRAWS_A_ROUND - 1) // _DRAWS_A_ROUND
    (counts, _), _ = scan(draw_round, (zeros(rows * classes, dtypes.int64), 0), length=rounds)
    return reshape(counts, weights.shape)


def _first_above(edges: Tensor, points: Tensor, first: Tensor, length: int) -> Tensor:
    """Binary search of each row of points in its own stretch of `edges`, which begins at `first`."""
    position, last = broadcast_to(first, points.shape), first + (length - 1)
    for bit in reversed(range((length - 1).bit_length())):
        probe = minimum(position + ((1 << bit) - 1), last)
        position = where(gather(edges, probe) <= points, minimum(probe + 1, last), position)
    return position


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
        normal = standard_normal(unit(), unit())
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
