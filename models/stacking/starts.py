"""Where the lower weights of a module start. Matrices here have a row for each column of X, then the bias."""

from collections.abc import Callable
from typing import Any

import numpy as np

import graphdl as gd

from ..base import Rows, spaced_rows
from .model import Coding

STRATEGIES = ("previous", "rbm", "random")
_INPUT_SPREAD, _OUTPUT_SPREAD = 1.5, 0.1
_LEAST_SPREAD, _PROBE_ROWS = 0.5, 1000


def from_rbm(rbm: Any, rows: Rows, coding: Coding, fresh: Callable[[], gd.Tensor]) -> gd.Tensor:
    """The weights that give the RBM's hidden values from scaled columns.

    An RBM that finds no structure in its `rows` has nearly constant units, from which fine-tuning could not get away.
    Random weights are added to the degree that its units' inputs vary too little.
    """
    weights, factor = gd.tensor(rbm.components_.T, gd.float64), gd.tensor(coding.factor)[:, None]
    bias = coding.mean @ weights + rbm.intercept_hidden_
    start = gd.concat([gd.where(factor > 0, weights / factor, 0), bias[None]])
    inputs = gd.matmul(spaced_rows(rows, _PROBE_ROWS).astype(np.float64), weights)
    lack = 1 - gd.mean(gd.var(inputs, 0)).item() ** 0.5 / _LEAST_SPREAD
    return start + lack * fresh() if lack > 0 else start


def at_random(columns: int, width: int, spread: float, generator: gd.random.Generator) -> gd.Tensor:
    """Weights that reach the bends of the sigmoid, for scaled rows whose root mean square length is `spread`."""
    weights = generator.normal((columns, width), scale=_INPUT_SPREAD / (spread or 1), dtype=gd.float64)
    return gd.concat([weights, generator.normal((1, width), dtype=gd.float64)])


def mix(candidates: list[gd.Tensor], shares: Any, by: str, generator: gd.random.Generator) -> gd.Tensor:
    """A weighted blend of the candidates, or one of them drawn for the whole "module" or for each "unit"."""
    weights = gd.tensor(shares, gd.float64)[None] / float(sum(shares))
    if by != "blend":
        draws = candidates[0].shape[1] if by == "unit" else 1
        chosen = generator.categorical(gd.broadcast_to(gd.log(weights), (draws, len(candidates))))
        weights = gd.astype(chosen[:, None] == gd.arange(len(candidates)), gd.float64)
    return gd.sum(gd.stack(candidates, axis=-1) * weights, -1)


def with_outputs(weights: gd.Tensor, outputs: int, generator: gd.random.Generator) -> gd.Tensor:
    """`weights` with random rows, before the bias, for that many outputs of lower modules."""
    rows = generator.normal((outputs, weights.shape[1]), scale=_OUTPUT_SPREAD, dtype=gd.float64)
    return gd.concat([weights[:-1], rows, weights[-1:]])


def without_outputs(weights: np.ndarray, columns: int) -> gd.Tensor:
    return gd.tensor(np.concatenate([weights[:columns], weights[-1:]]), gd.float64)
