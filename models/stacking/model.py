"""One module of a deep stacking network (Deng and Yu, 2011).

    H = sigmoid([X, outputs below, 1] W)      Y = [H, 1] U      loss = |Y - T|^2 / rows + alpha |U without its bias|^2

For a given W the best U is a ridge regression, which needs only sums over rows. So does the gradient for W.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import graphdl as gd

from ..base import DivergenceError

_STRIP = 256
_SAFE_MARGIN = 100
_CAUTION = 1.4  # plain generalised cross-validation now and then picks far too small a penalty


class Coding(NamedTuple):
    """How columns and targets are brought to scale: (value - mean) * factor. Classes become one-hot rows first."""

    mean: Any
    factor: Any
    target_mean: Any
    target_factor: Any


class Block(NamedTuple):
    """Some rows of a chunk. Any that only fill it up have a weight of 0."""

    x: Any
    lower: tuple[Any, ...]
    y: Any
    weights: Any


class Moments(NamedTuple):
    """Weighted sums over rows, in float64, of the targets T and of H, the hidden values less a shift."""

    weight: Any
    hidden: Any
    targets: Any
    squares: Any
    cross: Any
    """H'T."""
    gram: tuple[Any, ...]
    """H'H from the diagonal rightwards, in strips of rows."""


class Solution(NamedTuple):
    upper: np.ndarray
    """A row for each hidden unit, then the bias."""
    loss: float
    """The mean squared error with its penalty."""
    alpha: float
    """The penalty that was used."""


def hidden(x: Any, lower: tuple[Any, ...], coding: Coding, w: gd.Tensor) -> gd.Tensor:
    """sigmoid([x, lower outputs, 1] @ w)."""
    columns = x.shape[1]
    if not isinstance(x, gd.SparseMatrix):
        return gd.sigmoid(gd.concat([_scaled(x, coding, w.dtype), *lower, gd.ones((len(x), 1), w.dtype)], 1) @ w)
    # The mean comes off after the product, which therefore keeps the digits of x.
    wide = gd.astype(w[:columns], np.result_type(x.dtype, w.dtype))
    values = gd.astype(x.values * gd.take(coding.factor, x.columns), wide.dtype)
    offset = gd.astype(coding.mean * coding.factor, wide.dtype)
    own = gd.SparseMatrix(values, x.rows, x.columns, x.shape) @ wide - offset @ wide
    return gd.sigmoid(gd.astype(own, w.dtype) + gd.concat([*lower, gd.ones((x.shape[0], 1), w.dtype)], 1) @ w[columns:])


def output(x: Any, lower: tuple[Any, ...], coding: Coding, w: gd.Tensor, u: gd.Tensor) -> gd.Tensor:
    """[H, 1] @ u."""
    return hidden(x, lower, coding, w) @ u[:-1] + u[-1]


def targets(y: gd.Tensor, coding: Coding) -> gd.Tensor:
    """The rows that outputs should match, as float64."""
    values = y if y.ndim == 2 else gd.astype(y[:, None] == gd.arange(len(coding.target_mean)), gd.float64)
    return (values - coding.target_mean) * coding.target_factor


def unscaled(outputs: Any, coding: Coding) -> Any:
    """Outputs in the units of y."""
    return outputs / coding.target_factor + coding.target_mean


def _scaled(x: gd.Tensor, coding: Coding, dtype: Any) -> gd.Tensor:
    return gd.astype((x - coding.mean) * coding.factor, dtype)


def _widened(block: Block, coding: Coding, gamma: float | None, dtype: Any) -> gd.Tensor:
    """The reconstruction term is the same least-squares problem with sqrt(gamma) x as further targets."""
    t = gd.astype(targets(block.y, coding), dtype)
    return t if gamma is None else gd.concat([t, gamma**0.5 * _scaled(block.x, coding, dtype)], 1)


def no_moments(width: int, outputs: int) -> Moments:
    strips = tuple(np.zeros((min(_STRIP, width - start), width - start)) for start in range(0, width, _STRIP))
    return Moments(np.zeros(()), np.zeros(width), np.zeros(outputs), np.zeros(()), np.zeros((width, outputs)), strips)


def add_moments(
    sums: Moments, block: Block, coding: Coding, w: gd.Tensor, shift: gd.Tensor, gamma: float | None
) -> Moments:
    root = gd.sqrt(block.weights)[:, None]
    h = (hidden(block.x, block.lower, coding, w) - shift) * gd.astype(root, w.dtype)
    t = _widened(block, coding, gamma, w.dtype) * gd.astype(root, w.dtype)
    strips = (h[:, start : start + _STRIP].T @ h[:, start:] for start in range(0, h.shape[1], _STRIP))
    return Moments(
        sums.weight + gd.sum(block.weights),
        sums.hidden + gd.sum(root * h, 0),
        sums.targets + gd.sum(root * t, 0),
        sums.squares + gd.sum(gd.astype(t, gd.float64) ** 2),
        sums.cross + (t.T @ h).T,  # transposing h would copy it
        tuple(old + new for old, new in zip(sums.gram, strips)),
    )


def add_gradient(
    total: gd.Tensor, block: Block, coding: Coding, w: gd.Tensor, u: gd.Tensor, gamma: float | None
) -> gd.Tensor:
    """The gradient of the summed squared error for fixed `u`. At the best `u`, its change with `w` adds nothing."""
    t, weights = _widened(block, coding, gamma, w.dtype), gd.astype(block.weights, w.dtype)[:, None]
    return total + gd.grad(lambda w: gd.sum(weights * (output(block.x, block.lower, coding, w, u) - t) ** 2))(w)


def solve(sums: Moments, shift: np.ndarray, alpha: float) -> Solution:
    """Ridge regression with a free bias. `shift` is what the hidden values were lessened by, in their own dtype.

    The covariance is known only to the rounding of that dtype. A penalty below that noise would let the noise decide
    the weights, so it is raised to there; with `alpha` 0 that gives the least-squares solution of smallest norm.
    """
    covariance, cross, variance, size = _centred(sums)
    epsilon = float(np.finfo(shift.dtype).eps)
    noise = epsilon * (size + epsilon)
    alpha, identity = max(alpha, noise), gd.eye(len(shift), dtype=gd.bool)
    # If half the penalty makes the matrix positive definite, no eigenvalue with all of it is below the other half.
    while alpha < _SAFE_MARGIN * noise and not _is_definite(gd.where(identity, covariance + alpha / 2, covariance)):
        alpha *= 4
    upper = gd.linalg.solve(gd.where(identity, covariance + alpha, covariance), cross)
    mean, loss = sums.hidden / sums.weight + shift, variance - gd.sum(upper * cross).item()
    return Solution(gd.concat([upper, (sums.targets / sums.weight - mean @ upper)[None]]).numpy(), loss, alpha)


def best_alpha(sums: Moments, rows: float, choices: np.ndarray) -> float:
    """The penalty that should do best on new rows, by generalised cross-validation."""
    covariance, cross, variance, _ = _centred(sums)
    values, vectors = np.linalg.eigh(covariance.numpy())
    values, power = np.maximum(values, 0), ((vectors.T @ cross.numpy()) ** 2).sum(1)
    shrunk = values + choices[:, None]
    residual, freedom = variance - (power * (2 * shrunk - values) / shrunk**2).sum(1), 1 + (values / shrunk).sum(1)
    unused_share = np.maximum(1 - _CAUTION * freedom / rows, 1e-9)
    return float(choices[np.argmin(np.maximum(residual, 1e-12) / unused_share**2)])


def _centred(sums: Moments) -> tuple[gd.Tensor, gd.Tensor, float, float]:
    """The covariance of H with itself and with T, the total variance of T, and the size of H's second moments."""
    weight = float(sums.weight)
    second, hidden, means = _symmetric(sums.gram) / weight, gd.tensor(sums.hidden) / weight, sums.targets / weight
    size = gd.linalg.vector_norm(second).item()
    if not np.isfinite(size + sums.squares):
        raise DivergenceError("the sums over the rows are not finite; rescale X, y or sample_weight, or set scale=True")
    cross = gd.tensor(sums.cross) / weight - hidden[:, None] * means
    return second - hidden[:, None] * hidden, cross, float(sums.squares / weight - means @ means), size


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
