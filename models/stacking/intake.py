"""From what users pass to `fit` to checked shards. No result here depends on how the rows are cut into chunks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from ..base import Rows, Scaler, check_rows, check_weights, encode_labels
from .blocks import Chunk
from .shards import Local, Shards, is_dask

_GOLDEN = (5**0.5 - 1) / 2


def open_shards(model: Any, data: tuple[Any, ...], reset: bool) -> Shards:
    """The rows, checked, less those of weight 0. With `reset` the model records the columns."""
    X, y, sample_weight, qid = data
    if is_dask(X):
        from . import cluster

        check_rows(model, cluster.blank_row(X), reset=reset)
        shards: Shards = cluster.open_rows(
            partial(_check_remotely, type(model)), X, y=y, sample_weight=sample_weight, qid=qid
        )
    else:
        columns = (x.compute() if is_dask(x) else x for x in (y, sample_weight, qid))
        shards = Local([_check(model, check_rows(model, X, reset=reset), *columns)])
    if not shards.total(count):
        raise ValueError("sample_weight is zero in every row, so there is nothing to learn from")
    if sample_weight is not None:  # only ratios count, and float32 has a short range
        largest = max(shards.collect(lambda chunk: chunk.weights.max(initial=0)))
        shards.update(lambda chunk: chunk._replace(weights=chunk.weights / largest))
    return shards


def _check_remotely(kind: Any, X: Any, *columns: Any) -> Chunk:
    model = kind()
    return _check(model, check_rows(model, X, reset=True), *columns)


def _check(model: Any, X: Rows, y: Any, sample_weight: Any, qid: Any) -> Chunk:
    rows = X.shape[0]
    y = model._check_y(y, rows)
    weights = check_weights(sample_weight, rows, partial=True)
    if qid is not None:
        qid = check_queries(qid, rows)
        if (y < 0).any():
            raise ValueError(f"relevance cannot be negative, but y is {y.min():g} in row {y.argmin()}")
    chunk = Chunk(X, np.arange(rows), y, weights, qid)
    return chunk if weights.all() else _subset(chunk, weights > 0)


def check_queries(qid: Any, rows: int) -> np.ndarray:
    qid = np.asarray(qid, object if isinstance(qid, list | tuple) else None)  # or NaN among text would become "nan"
    if qid.shape != (rows,):
        raise ValueError(f"qid must name the query of each of the {rows} rows, but has shape {qid.shape}")
    try:
        encode_labels(qid, np.unique(qid))
    except (TypeError, ValueError):
        raise ValueError("qid must be all numbers or all strings, with none missing") from None
    return qid


def count(chunk: Chunk) -> int:
    return len(chunk.rows)


def distinct(shards: Shards, field: str) -> np.ndarray:
    """The distinct `y` or `queries` of each chunk, joined."""
    parts = shards.collect(lambda chunk: unique(getattr(chunk, field)))
    return np.concatenate(parts, dtype=None if len({part.dtype.kind for part in parts}) == 1 else object)


def unique(values: np.ndarray) -> np.ndarray:
    """The distinct values, also of objects that cannot be sorted."""
    return np.fromiter(dict.fromkeys(values), object) if values.dtype == object else np.unique(values)


def encode(shards: Shards, field: str, known: np.ndarray) -> Shards:
    """The shards with `y` or `queries` as positions in `known`."""
    return shards.update(partial(_encode, field, known))


def _encode(field: str, known: np.ndarray, chunk: Chunk) -> Chunk:
    codes: dict[str, Any] = {field: encode_labels(getattr(chunk, field), known)}
    return chunk._replace(**codes)


def hold_out(shards: Shards, fraction: float, phase: float) -> Shards | None:
    """Take development rows out of `shards`: whole queries if there are any, else the same share of each class.

    Queries, or rows class by class, are numbered; k is held out if phase + k * golden ratio has a fractional part below
    `fraction`. That is spread evenly, follows no period in the data, and needs only counts from the chunks.
    """
    counts = shards.collect(lambda chunk: np.bincount(_strata(chunk)))
    table = np.array([np.pad(row, (0, max(map(len, counts)) - len(row))) for row in counts])
    earlier, firsts = table.cumsum(0) - table, table.sum(0).cumsum() - table.sum(0)
    split = partial(_split, fraction, phase, firsts, not isinstance(shards, Local))
    development = shards.copy().update(partial(split, True), list(earlier))
    shards.update(partial(split, False), list(earlier))
    return development if development.total(count) else None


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
    queries = None if chunk.queries is None else chunk.queries[chosen]
    return Chunk(chunk.X, chunk.rows[chosen], chunk.y[chosen], chunk.weights[chosen], queries)


def sample(shards: Shards, size: int, generator: np.random.Generator) -> Rows:
    """`size` rows, or all if there are no more, chosen by their place among all rows."""
    edges = np.cumsum([0, *shards.collect(count)])
    chosen = np.sort(generator.choice(edges[-1], min(size, edges[-1]), replace=False))
    places = [part - start for part, start in zip(np.split(chosen, np.searchsorted(chosen, edges[1:-1])), edges)]
    parts = shards.collect(lambda chunk, places: chunk.X[chunk.rows[places]], places)
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_array(part) for part in parts], "csr")
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def column_scale(shards: Shards, scale: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean and factor of each column, as `Scaler` has them, and the root mean square length of scaled rows."""
    mean, variance, density = _statistics(shards, lambda chunk: (chunk.X, chunk.rows))
    factor = np.sqrt(np.divide(density, variance, out=np.zeros_like(mean), where=variance > 0))
    factor = factor if scale else np.ones_like(mean)
    return mean, factor, float(np.linalg.norm(np.sqrt(variance) * factor))


def target_scale(shards: Shards) -> tuple[np.ndarray, np.ndarray]:
    """The mean and 1 / standard deviation of each target, or 1 for a constant one."""
    mean, variance, _ = _statistics(shards, lambda chunk: (chunk.y, None))
    return mean, np.where(variance > 0, variance, 1) ** -0.5


def _statistics(shards: Shards, table: Callable[[Chunk], tuple[Rows, Any]]) -> tuple[np.ndarray, ...]:
    def describe(chunk: Chunk) -> tuple[Any, ...] | None:
        if not count(chunk):
            return None
        values, rows = table(chunk)
        scaler = Scaler(values.shape[1])
        scaler.update(values, rows)
        return count(chunk), scaler.mean.numpy(), scaler.variance.numpy(), scaler.density.numpy()

    counts, means, variances, densities = map(np.array, zip(*filter(None, shards.collect(describe))))
    shares, offsets = counts / counts.sum(), means - means[0]  # exactly 0 for a constant column
    centre = shares @ offsets
    return means[0] + centre, shares @ (variances + (offsets - centre) ** 2), shares @ densities
