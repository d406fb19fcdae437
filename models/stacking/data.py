"""From what users pass to `fit` to checked chunks of rows. No result here depends on how the rows are cut."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd
from graphdl.base import tree

from ..base import Rows, Statistics, bucket, check_rows, check_weights, encode_labels, gather
from ..base.chunked import Encoder, open_chunks
from ..base.shards import Local, Shards, concatenate
from ..base.validation import as_labels, row_name
from .model import Block

_GOLDEN = (5**0.5 - 1) / 2
_ENOUGH_HELD = 200
_BLOCK_BYTES = 32 << 20
_FEWEST_ROWS, _MOST_ROWS = 64, 2048


class Chunk(NamedTuple):
    """Rows that are kept together. The arrays after `rows` have one entry for each of `X[rows]`."""

    X: Rows
    rows: np.ndarray
    y: Any = None
    """Positions of classes, or a table of real targets."""
    weights: Any = None
    queries: Any = None
    lower: tuple[np.ndarray, ...] = ()
    """The outputs of the modules below."""

    def blocks(self, w: np.ndarray, densify: bool = False, padded: bool = False) -> Iterator[Block]:
        """The rows for a module with these lower weights. `padded` blocks have one shape, so one program serves all."""
        stays_sparse, rows = sparse.issparse(self.X) and not densify, len(self.rows)
        row_bytes = w.itemsize * (w.shape[1] if stays_sparse else max(w.shape))
        size = min(bucket(_BLOCK_BYTES // row_bytes + 1, 2 * _FEWEST_ROWS) // 2, _MOST_ROWS)
        if padded:  # the least multiple of an eighth of the size that takes no more blocks
            size = math.ceil(8 * rows / math.ceil(rows / size) / size) * size // 8
        for start in range(0, rows, size):
            plan = np.arange(start, start + size if padded else min(start + size, rows))
            real, plan = plan < rows, plan.clip(max=rows - 1)
            x = gather(self.X, np.where(real, self.rows[plan], -1))
            x = self.X[self.rows[plan]].toarray().astype(x.dtype) if sparse.issparse(self.X) and densify else x
            known = (None, None) if self.y is None else (self.y.take(plan, 0), self.weights[plan] * real)
            yield Block(x, tuple(outputs.take(plan, 0) for outputs in self.lower), *known)

    def scored(self) -> Iterator[tuple[gd.Tensor, gd.Tensor, gd.Tensor]]:
        """The latest outputs as float64, the targets and the weights, a block at a time."""
        for start in range(0, len(self.rows), _MOST_ROWS):
            part = slice(start, start + _MOST_ROWS)
            yield gd.tensor(self.lower[-1][part], gd.float64), gd.tensor(self.y[part]), gd.tensor(self.weights[part])


def open_shards(model: Any, data: tuple[Any, ...], reset: bool) -> Shards:
    """The rows, checked, less those of weight 0. With `reset` the model records the columns."""
    X, y, sample_weight, qid = data
    shards = open_chunks(model, _check, reset, X, y, sample_weight=sample_weight, qid=qid)
    check_weights(shards.collect(count), len(shards.chunks))  # some row must count
    return shards


def _check(model: Any, reset: bool, X: Any, y: Any, sample_weight: Any, qid: Any) -> Chunk:
    X = check_rows(model, X, reset=reset)
    rows = X.shape[0]
    y = model._check_y(y, rows)
    weights = check_weights(sample_weight, rows, partial=True)
    chunk = Chunk(X, np.arange(rows), y, weights, None if qid is None else check_queries(qid, rows))
    if qid is not None and (y < 0).any():
        raise ValueError(f"relevance cannot be negative, but y is {y.min():g} in {row_name(y.argmin())}")
    return _without_weightless(chunk)


def _without_weightless(chunk: Chunk) -> Chunk:
    return chunk if chunk.weights.all() else _subset(chunk, chunk.weights > 0)


def check_queries(qid: Any, rows: int) -> np.ndarray:
    qid = as_labels(qid)
    if qid.shape != (rows,):
        raise ValueError(f"qid must name the query of each of the {rows} rows, but has shape {qid.shape}")
    try:
        encode_labels(qid, np.unique(qid))
    except (TypeError, ValueError):
        raise ValueError("qid must be all numbers or all strings, with none missing") from None
    return qid


def count(chunk: Chunk) -> int:
    return len(chunk.rows)


def effective_count(shards: Shards) -> float:
    """How many rows of equal weight would give means that are as exact."""
    total, squares = shards.total(lambda chunk: (chunk.weights.sum(), chunk.weights @ chunk.weights))
    return total**2 / squares


def distinct_queries(shards: Shards) -> np.ndarray:
    """The distinct queries of each chunk, joined."""
    parts = shards.collect(lambda chunk: np.unique(chunk.queries))
    return np.concatenate(parts, dtype=None if len({part.dtype.kind for part in parts}) == 1 else object)


def encode(shards: Shards, encoder: Encoder) -> None:
    """Give the rows the targets and the weights of training, and drop those that then have no weight."""
    shards.update(lambda chunk: _without_weightless(encoder(chunk)))
    if not (largest := max(shards.collect(lambda chunk: chunk.weights.max(initial=0)))):
        raise ValueError("class_weight is zero in every row")
    if largest != 1:  # only ratios count, and float32 has a short range
        shards.update(lambda chunk: chunk._replace(weights=chunk.weights / largest))


def hold_out(shards: Shards, fraction: float | str, phase: float) -> Shards | None:
    """Take development rows out of `shards`: whole queries if there are any, else the same share of each class.

    Queries, or rows class by class, are numbered; k is held out if phase + k * golden ratio has a fractional part below
    `fraction`. That is spread evenly, follows no period in the data, and needs only counts from the chunks.
    """
    counts = shards.collect(lambda chunk: np.bincount(_strata(chunk)))
    table = np.array([np.pad(row, (0, max(map(len, counts)) - len(row))) for row in counts])
    earlier, firsts = table.cumsum(0) - table, table.sum(0).cumsum() - table.sum(0)
    fraction = np.clip(_ENOUGH_HELD / table.sum(), 0.1, 0.2) if fraction == "auto" else fraction
    split = partial(_split, float(fraction), phase, firsts, not isinstance(shards, Local))
    development = shards.copy().update(partial(split, True), list(earlier))
    shards.update(partial(split, False), list(earlier))
    return development if development.total(count) else None


def share_of(shards: Shards, fraction: float, phase: float) -> Shards | None:
    """That share of each class, whatever the queries. Phases that are `fraction` apart give different rows."""
    return hold_out(shards.copy().update(lambda chunk: chunk._replace(queries=None)), fraction, phase)


def _strata(chunk: Chunk) -> np.ndarray:
    return chunk.y if chunk.y.ndim == 1 else np.zeros(len(chunk.rows), np.int64)


def _split(
    fraction: float, phase: float, firsts: np.ndarray, copy: bool, held: bool, chunk: Chunk, earlier: np.ndarray
) -> Chunk:
    strata, ranks = _strata(chunk), chunk.queries
    if ranks is None:
        order, ranks = np.argsort(strata, kind="stable"), np.empty_like(strata)
        ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
        ranks += earlier[strata]
    # The first row of a class always trains.
    chosen = (ranks > 0) & ((phase + (ranks + firsts[strata]) * _GOLDEN) % 1 < fraction)
    part = _subset(chunk, chosen == held)
    # A worker would count rows that two chunks share twice against its memory.
    return part._replace(X=part.X[part.rows], rows=np.arange(len(part.rows))) if held and copy else part


def _subset(chunk: Chunk, chosen: np.ndarray) -> Chunk:
    return Chunk(chunk.X, *tree.map_leaves(lambda x: x if x is None else x[chosen], chunk[1:]))


def sample(shards: Shards, size: int, generator: np.random.Generator) -> Rows:
    """`size` rows, or all if there are no more, chosen by their place among all rows."""
    edges = np.cumsum([0, *shards.collect(count)])
    chosen = np.sort(generator.choice(edges[-1], min(size, edges[-1]), replace=False))
    places = [part - start for part, start in zip(np.split(chosen, np.searchsorted(chosen, edges[1:-1])), edges)]
    return concatenate(shards.collect(lambda chunk, places: chunk.X[chunk.rows[places]], places))


def column_statistics(shards: Shards) -> Statistics:
    return reduce(Statistics.merge, shards.collect(lambda chunk: Statistics.of(chunk.X, chunk.rows, chunk.weights)))


def target_statistics(shards: Shards) -> Statistics:
    return reduce(Statistics.merge, shards.collect(lambda chunk: Statistics.of(chunk.y, None, chunk.weights)))
