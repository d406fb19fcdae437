"""Dask collections as shards, and lazy predictions for them. Imported only once one has been passed in."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.distributed import futures_of
from scipy import sparse

from .shards import Folder, Shards, concatenate, is_dask, length, loaded, local_memory
from .validation import as_labels, first_look, first_row
from .workers import Cluster, Sealed, active_client, sealed_with_device


def worker_memory() -> float:
    """The bytes that one thread of the smallest worker has."""
    if (client := active_client()) is None:
        return local_memory()
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return min(((w["memory_limit"] or math.inf) / w["nthreads"] for w in workers), default=math.inf)


def open_rows(prepare: Callable[..., Any], X: Any, **columns: Any) -> Shards:
    """`prepare(rows, *their parts of columns)` for each chunk of `X`. The columns may be cut otherwise, or be local."""
    given = {"X": X} | {name: column for name, column in columns.items() if is_dask(column)}
    pieces = {name: _pieces(column) for name, column in given.items()}
    by_row = [x for x in (X, *columns.values()) if is_dask(x) or sparse.issparse(x) or np.ndim(x)]
    if len(by_row) > 1 and not all(is_dask(x) and hasattr(x, "index") for x in by_row):  # else the index tells
        for name, column in pieces.items():
            _require_one_order(column, name)
    everything = _computed([piece for column in pieces.values() for piece in column])
    held = {name: [everything.chunks.pop(0) for _ in column] for name, column in pieces.items()}
    outlines = {name: everything.of(column).collect(_outline) for name, column in held.items()}
    edges = {name: np.cumsum([0, *(rows for rows, *_ in outline)]).tolist() for name, outline in outlines.items()}
    rows = edges["X"][-1]
    if not rows:
        raise ValueError("X has no rows")
    kept = {i: span for i, span in enumerate(itertools.pairwise(edges["X"])) if span[0] < span[1]}

    def parts(name: str, column: Any) -> list[Any]:
        """For each chunk of X, the (piece, start, stop) that make up its rows of this column."""
        if name not in held and not sparse.issparse(column) and np.ndim(column) == 0:
            return [Sealed(column)] * len(kept)
        if (size := edges[name][-1] if name in held else length(column)) != rows:
            raise ValueError(f"inconsistent numbers of samples: X has {rows} rows, but {name} has {size}")
        if name not in held:
            return [Sealed(_slice(column, *span)) for span in kept.values()]
        if any(a[:2] == b[:2] and a[2] != b[2] for a, b in zip(outlines["X"], outlines[name])):
            raise ValueError(f"X and {name} hold their rows in different orders; persist the DataFrame, then split it")
        spans = list(zip(held[name], itertools.pairwise(edges[name])))
        return [
            [[piece, max(start - a, 0), stop - a] for piece, (a, b) in spans if max(a, start) < min(b, stop)]
            for start, stop in kept.values()
        ]

    def assemble(X: Any, start: int, *columns: Any) -> Any:
        return _in_chunk(prepare, start, X, *map(_join, columns))

    each = [start for start, _ in kept.values()], *itertools.starmap(parts, columns.items())
    shards = everything.of([held["X"][i] for i in kept])
    del held["X"]  # so that each piece is freed once it has been replaced
    if futures_of(X) or not isinstance(shards, Cluster):
        return shards.update(assemble, *each)
    # Rows that were not persisted have no home yet, and Dask may have loaded them all on one worker.
    return shards.update_on(shards.even_places([stop - start for start, stop in kept.values()]), assemble, *each)


def map_lazily(function: Callable[[Any], np.ndarray], X: Any) -> Any:
    """`function` of each chunk of `X`, as a Dask array that is computed when asked for."""
    with warnings.catch_warnings(action="ignore"):  # they would be about a row that the user never gave
        example, pieces = function(first_look(X)), _pieces(X)
    _require_one_order(pieces, "X")
    if not isinstance(example, np.ndarray):
        raise TypeError("the result for a Dask collection is one Dask array; turn off set_output and further results")
    lengths = [math.nan] if hasattr(X, "columns") else X.chunks[0]
    if math.isnan(sum(lengths)):
        lengths = dask.compute(*map(dask.delayed(length), pieces))
    sent, parts = dask.delayed(sealed_with_device(function), traverse=False), []
    for piece, start, size in zip(pieces, itertools.accumulate(lengths, initial=0), lengths):
        if size:
            results = dask.delayed(_in_chunk)(sent.value, start, piece)
            parts.append(da.from_delayed(results, (size, *example.shape[1:]), meta=example[:0]))
    if not parts:
        raise ValueError("X has no rows")
    return da.concatenate(parts)


def fetch(*columns: Any) -> list[Any]:
    """The columns on this machine. They come from one computation, and so share one order of rows."""
    computed = dask.compute(*(_pieces(column) if is_dask(column) else [] for column in columns))
    return [concatenate(pieces) if pieces else column for pieces, column in zip(computed, columns)]


def _computed(pieces: list[Any]) -> Shards:
    """The pieces on the cluster, or without one in files. They come from one computation, so their rows match."""
    if (client := active_client()) is not None:
        return Cluster.computed(client, pieces)
    disk = Shards([], Folder(dask.config.get("temporary_directory", None)))
    store = dask.delayed(disk.store, pure=False)
    return disk.of(dask.compute(*map(store, pieces), scheduler="synchronous"))


def _pieces(x: Any) -> list[Any]:
    """Whole rows, as one delayed value a chunk.

    Optimised, X and y would each get their own copy of a sort or a join, and those need not order rows alike.
    """
    if isinstance(x, da.Array) and math.prod(x.numblocks[1:]) > 1:
        x = x.rechunk(dict.fromkeys(range(1, x.ndim), -1))
    pieces = x.to_delayed(optimize_graph=False)
    return pieces.ravel().tolist() if isinstance(x, da.Array) else pieces


def _require_one_order(pieces: list[Any], name: str) -> None:
    """Without a cluster, Dask shuffles through files (partd), and the rows come out in another order each time."""
    if pieces and any("zpartd-" in str(key) for key in pieces[0].__dask_graph__()):
        raise ValueError(
            f"{name} comes from a sort, merge or shuffle that orders its rows anew at each computation, so they cannot "
            "be matched with others; persist the DataFrame or write it to Parquet, then split it"
        )


def _outline(piece: Any) -> tuple[int, int, int]:
    """The number of rows; for a pandas object also a hash of its index as a set, and one of it as a sequence."""
    if not hasattr(piece, "iloc"):
        return length(piece), -1, -1
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(piece.index).to_numpy()
    return len(piece), int(hashes.sum()), int(hashes.cumsum().sum())


def _slice(column: Any, start: int, stop: int) -> Any:
    return getattr(column, "iloc", column)[start:stop]


def _join(parts: Any) -> Any:
    if isinstance(parts, Sealed):
        return parts.value
    slices = [_slice(loaded(piece), start, stop) for piece, start, stop in parts]
    return concatenate([x if sparse.issparse(x) else as_labels(x) for x in slices])


def _in_chunk(function: Callable[..., Any], start: int, *arguments: Any) -> Any:
    """A row that an error names is counted from the first row of all."""
    token = first_row.set(start)
    try:
        return function(*arguments)
    finally:
        first_row.reset(token)
