"""Probabilities from least-squares outputs: a softmax over one rising curve, so the order of the classes is kept.

Where classes overlap, outputs are near probabilities already, and the curve should be a logarithm. Where they do not,
it should be a steep line. So it is a positive blend of asinh(y / knee) for several knees, fitted by log loss.
"""

from functools import partial
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import optim

from .blocks import Chunk, Coding, scored, targets
from .intake import count
from .shards import Shards

KNEES = (0.003, 0.1, 3.0)
FIRST_GUESS = (0.2, 0.7, 3.0)


def logits(outputs: gd.Tensor, blend: gd.Tensor | np.ndarray) -> gd.Tensor:
    """What the softmax takes."""
    size = abs(outputs)[:, :, None] / gd.tensor(KNEES, gd.float64)
    return gd.sign(outputs) * gd.sum(blend * gd.log(size + gd.sqrt(size**2 + 1)), 2)


def as_two_classes(rates: gd.Tensor) -> gd.Tensor:
    return gd.concat([1 - rates, rates], 1)


def calibrate(shards: Shards, coding: Coding) -> np.ndarray:
    """The blend for the latest outputs of the shards."""
    # As in Platt's scaling, the targets leave as much doubt as this many rows do.
    doubt, logs = 1 / (shards.total(count) + 2), gd.Variable(np.log(FIRST_GUESS))

    def closure() -> gd.Tensor:
        blend = gd.exp(logs.detach()).numpy()
        weight, loss, gradient = shards.total(partial(_log_loss, coding=coding, blend=blend, doubt=doubt))
        logs.grad = gradient * blend / weight
        return gd.tensor(loss / weight)

    optim.LBFGS([logs], max_iter=15, history_size=5, tolerance_grad=1e-5, line_search_fn="strong_wolfe").step(closure)
    return gd.exp(logs.detach()).numpy()


def _log_loss(chunk: Chunk, coding: Coding, blend: np.ndarray, doubt: float) -> tuple[Any, ...]:
    def summed(blend: gd.Tensor, outputs: gd.Tensor, y: gd.Tensor, weights: gd.Tensor) -> gd.Tensor:
        if y.ndim == 1:
            truth = targets(y, coding)
        else:  # click rates
            outputs, truth = as_two_classes(outputs / coding.target_factor + coding.target_mean), as_two_classes(y)
        truth = (1 - doubt) * truth + doubt * (1 - truth) / (truth.shape[1] - 1)
        return -gd.sum(weights[:, None] * truth * gd.log_softmax(logits(outputs, blend), 1))

    loss, gradient = 0.0, np.zeros_like(blend)
    for block in scored(chunk):
        value, slope = gd.value_and_grad(summed)(blend, *block)
        loss, gradient = loss + value.item(), gradient + slope.numpy()
    return chunk.weights.sum(), loss, gradient
