"""Probabilities from least-squares outputs: a softmax over one rising curve, so the order of the classes is kept.

Where classes overlap, outputs are near probabilities already, and the curve should be a logarithm. Where they do not,
it should be a steep line. So it is a positive blend of asinh(y / knee) for several knees, fitted by log loss.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls

import graphdl as gd

from ..base.shards import Shards, add_up
from .data import Chunk, count
from .model import Coding, targets, unscaled

KNEES = (0.003, 0.1, 3.0)
"""Stored blends refer to these, so they must never change."""

_FIRST_GUESS, _LEAST = (0.2, 0.7, 3.0), (0.0, 0.0, 0.01)
_MOST_PASSES, _TOLERANCE = 40, 1e-7
_ENOUGH_ROWS = 5000
_CLEAR_GAP = 2  # nats, summed over the rows


def probabilities(outputs: gd.Tensor, blend: np.ndarray) -> gd.Tensor:
    return gd.softmax(gd.sum(_curves(outputs) * blend, 2), 1)


def _curves(outputs: gd.Tensor) -> gd.Tensor:
    size = abs(outputs)[:, :, None] / gd.tensor(KNEES, gd.float64)
    return gd.sign(outputs)[:, :, None] * gd.log(size + gd.sqrt(size**2 + 1))


def as_two_classes(rates: gd.Tensor) -> gd.Tensor:
    return gd.concat([1 - rates, rates], 1)


def calibrate(parts: Sequence[Shards], coding: Coding) -> np.ndarray:
    """The blend for the latest outputs of the training rows and any development rows, which are the last of `parts`.

    A few development rows give a rough blend, and training rows alone one that is too sure. So all rows are pooled,
    unless the development rows are many, or clearly fit their own blend better.
    """
    own = _best_blend(parts[-1:], coding)
    if len(parts) == 1 or parts[-1].total(count) >= _ENOUGH_ROWS:
        return own
    pooled = _best_blend(parts, coding)
    gap = _mean_loss(parts[-1:], coding, pooled, 0)[0] - _mean_loss(parts[-1:], coding, own, 0)[0]
    return pooled if gap * parts[-1].total(count) < _CLEAR_GAP else own


def _mean_loss(parts: Sequence[Shards], coding: Coding, blend: np.ndarray, doubt: float) -> list[Any]:
    weight, *sums = add_up(part.total(partial(_log_loss, coding=coding, blend=blend, doubt=doubt)) for part in parts)
    return [total / weight for total in sums]


def _best_blend(parts: Sequence[Shards], coding: Coding) -> np.ndarray:
    """The loss is convex in the blend, so Newton's method needs few passes."""
    doubt = 1 / (sum(part.total(count) for part in parts) + 2)  # as in Platt's scaling: no probability becomes 0
    best = trial = np.array(_FIRST_GUESS)
    lowest = np.inf
    for _ in range(_MOST_PASSES):
        loss, gradient, hessian = _mean_loss(parts, coding, trial, doubt)
        if loss > lowest:
            trial = (best + trial) / 2
            continue
        best, lowest = trial, loss
        # The least of the quadratic model over the allowed blends is a non-negative least-squares problem.
        root = np.linalg.cholesky(hessian + _TOLERANCE * np.eye(len(KNEES)))
        trial = _LEAST + nnls(root.T, root.T @ (best - _LEAST) - np.linalg.solve(root, gradient))[0]
        if gradient @ (best - trial) < _TOLERANCE:
            break
    return best


def _log_loss(chunk: Chunk, coding: Coding, blend: np.ndarray, doubt: float) -> tuple[np.ndarray, ...]:
    """The total weight, and the summed loss with its gradient and Hessian."""

    def sums(outputs: gd.Tensor, y: gd.Tensor, weights: gd.Tensor) -> tuple[np.ndarray, ...]:
        if y.ndim == 1:
            truth = targets(y, coding)
        else:  # click rates
            outputs, truth = as_two_classes(unscaled(outputs, coding)), as_two_classes(y)
        truth = weights[:, None] * ((1 - doubt) * truth + doubt * (1 - truth) / (truth.shape[1] - 1))
        curves = _curves(outputs)
        logs = gd.log_softmax(gd.sum(curves * blend, 2), 1)
        centred = (curves - gd.sum(gd.exp(logs)[:, :, None] * curves, 1, keepdims=True)).reshape(-1, len(KNEES))
        hessian = centred.T @ ((weights[:, None] * gd.exp(logs)).reshape(-1, 1) * centred)
        return tuple(x.numpy() for x in (weights.sum(), -gd.sum(truth * logs), -truth.reshape(-1) @ centred, hessian))

    return add_up([(0.0,) * 4, *(sums(*block) for block in chunk.scored())])
