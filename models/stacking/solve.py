"""The upper weights in closed form, from the sums over all rows."""

from typing import NamedTuple

import numpy as np

import graphdl as gd

from ..base import DivergenceError
from .blocks import Moments

_SAFE_MARGIN = 100


class Solution(NamedTuple):
    upper: np.ndarray
    """A row for each hidden unit, then the bias."""
    loss: float
    """The mean squared error with its penalty."""
    alpha: float
    """The penalty that was used."""
    mean: np.ndarray
    """Of the hidden values."""


def solve(sums: Moments, shift: np.ndarray, alpha: float) -> Solution:
    """Ridge regression with a free bias. `shift` is what the hidden values were lessened by, in their own dtype.

    The covariance is known only to the rounding of that dtype. A penalty below that noise would let the noise decide
    the weights, so it is raised to there; with `alpha` 0 that gives the least-squares solution of smallest norm.
    """
    weight, width, epsilon = float(sums.weight), len(shift), float(np.finfo(shift.dtype).eps)
    second = _symmetric(sums.gram) / weight
    hidden, targets = gd.tensor(sums.hidden) / weight, gd.tensor(sums.targets) / weight
    noise = epsilon * (gd.linalg.vector_norm(second).item() + epsilon)
    if not np.isfinite(noise + sums.squares):
        raise DivergenceError("the sums over the rows are not finite; rescale X, y or sample_weight, or set scale=True")
    covariance, cross = second - hidden[:, None] * hidden, gd.tensor(sums.cross) / weight - hidden[:, None] * targets
    del second

    alpha, identity = max(alpha, noise), gd.eye(width, dtype=gd.bool)
    # If half the penalty makes the matrix positive definite, no eigenvalue with all of it is below the other half.
    while alpha < _SAFE_MARGIN * noise and not _is_definite(gd.where(identity, covariance + alpha / 2, covariance)):
        alpha *= 4
    upper = gd.linalg.solve(gd.where(identity, covariance + alpha, covariance), cross)
    mean = hidden + shift
    loss = float(sums.squares) / weight - gd.sum(targets**2) - gd.sum(upper * cross)
    return Solution(gd.concat([upper, (targets - mean @ upper)[None]]).numpy(), loss.item(), alpha, mean.numpy())


def _symmetric(strips: tuple[np.ndarray, ...]) -> gd.Tensor:
    width = strips[0].shape[1]
    matrix = np.empty((width, width))
    for strip in strips:
        start = width - strip.shape[1]
        matrix[start : start + len(strip), start:] = strip
        matrix[start:, start : start + len(strip)] = strip.T
    return gd.tensor(matrix)


def _is_definite(matrix: gd.Tensor) -> bool:
    try:
        gd.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
