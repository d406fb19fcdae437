"""Shards on a dask.distributed cluster. Imported only once a Dask collection has been passed in."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from dask.distributed import futures_of, get_client, wait

import graphdl as gd

from .shards import Shards, add_up, is_dask
from .validation import as_labels

_FAN_IN = 4
_NO_WARNING_FOR_WEIGHTS = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


@dataclass
class _Sealed:
    """A value that Dask passes on without looking for tasks inside."""

    value: Any


class Cluster(Shards):
    """Chunks as futures. Nothing is scattered, so the scheduler can make again whatever a lost worker held."""

    def __init__(self, client: Any, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        self.client = client

    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """Here the items of `each` may hold futures."""
        return self.update_on(self._holders(), function, *each)

    def update_on(self, places: list[Any], function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """`update`, with each chunk on the worker named for it."""
        sent, groups = self._send(function), self._groups(places)
        # Dask lets idle workers steal from a queue, rows and all. So no worker gets more tasks than it has threads.
        for wave in itertools.zip_longest(*([(worker, i) for i in group] for worker, group in groups)):
            tasks = {
                i: self._submit(worker, _apply, sent, self.chunks[i], *(items[i] for items in each))
                for worker, i in filter(None, wave)
            }
            _finish(list(tasks.values()))
            for i, task in tasks.items():
                self.chunks[i] = task
        return self

    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        sent, groups, tasks = self._send(function), self._groups(self._holders()), []
        for worker, group in groups:
            arguments = _Sealed([[items[i] for i in group] for items in each])
            tasks.append(self._submit(worker, _collect, sent, arguments, *(self.chunks[i] for i in group)))
        results = dict(zip((i for _, group in groups for i in group), itertools.chain(*self.client.gather(tasks))))
        return [results[i] for i in range(len(self.chunks))]

    def total(self, function: Callable[..., Any]) -> Any:
        sent, groups = self._send(function), self._groups(self._holders())
        sums = [self._submit(worker, _total, sent, *(self.chunks[i] for i in group)) for worker, group in groups]
        while len(sums) > _FAN_IN:
            sums = [self._submit(None, _add, *sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return add_up(self.client.gather(sums))

    def even_places(self, sizes: list[int]) -> list[Any]:
        """A worker for each chunk, so that all threads have about as many rows: its holder, while that has room."""
        threads, places, loads = self.client.nthreads(), self._holders(), Counter[Any]()
        share, homeless = sum(sizes) / max(sum(threads.values()), 1), []
        for i, size in sorted(enumerate(sizes), key=lambda item: -item[1]):
            if loads[places[i]] + size / 2 <= share * threads.get(places[i], 0):
                loads[places[i]] += size
            else:
                homeless.append(i)
        for i in homeless:
            places[i] = min(threads, key=lambda worker: loads[worker] / threads[worker], default=None)
            loads[places[i]] += sizes[i]
        return places

    def _holders(self) -> list[Any]:
        """The worker that has each chunk, or None while a lost one is being made again."""
        holders = self.client.who_has(self.chunks)
        return [min(holders.get(chunk.key, ()), default=None) for chunk in self.chunks]

    def _groups(self, places: list[Any]) -> list[tuple[str | None, list[int]]]:
        """The chunks of each worker, dealt out to its threads."""
        threads, held = self.client.nthreads(), defaultdict(list)
        for i, worker in enumerate(places):
            held[worker].append(i)
        counts = {worker: min(threads.get(worker, 1), len(chunks)) for worker, chunks in held.items()}
        return [(worker, held[worker][i::count]) for worker, count in counts.items() for i in range(count)]

    def _send(self, function: Callable[..., Any]) -> Any:
        """The function with its weights, sent once; workers fetch it from each other."""
        with dask.config.set(_NO_WARNING_FOR_WEIGHTS):
            return self._submit(None, _unseal, _sealed_with_device(function))

    def _submit(self, worker: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        return self.client.submit(function, *arguments, pure=False, **place)


def active_client() -> Any:
    try:
        return get_client()
    except ValueError:
        raise ValueError(
            "X is a Dask collection, but no cluster is active; create a dask.distributed.Client, or pass X.compute()"
        ) from None


def worker_memory() -> float:
    """The bytes that one thread of the smallest worker has."""
    workers = active_client().scheduler_info(n_workers=-1)["workers"].values()
    return min(((w["memory_limit"] or math.inf) / w["nthreads"] for w in workers), default=math.inf)


def blank_row(X: Any) -> Any:
    """One row of zeros with the columns of `X`, by which an estimator can record or check them."""
    if X.ndim != 2:
        raise ValueError(f"X must have rows and columns, but has {X.ndim} axes; reshape it")
    if hasattr(X, "columns"):
        import pandas

        return pandas.DataFrame(np.zeros((1, len(X.columns))), columns=X.columns)
    if math.isnan(X.shape[1]):
        raise ValueError("the number of columns of X is not known; call X.compute_chunk_sizes() first")
    return np.zeros((1, X.shape[1]))


def open_rows(prepare: Callable[..., Any], X: Any, **columns: Any) -> Cluster:
    """`prepare(rows, *their parts of columns)` for each chunk of `X`. The columns may be cut otherwise, or be local."""
    client = active_client()
    given = {"X": X} | {name: column for name, column in columns.items() if is_dask(column)}
    pieces = {name: _pieces(column) for name, column in given.items()}
    futures = iter(client.compute([piece for column in pieces.values() for piece in column]))
    held = {name: [next(futures) for _ in column] for name, column in pieces.items()}
    _finish([future for column in held.values() for future in column])
    outlines = {name: Cluster(client, column).collect(_outline) for name, column in held.items()}
    edges = {name: np.cumsum([0, *(rows for rows, *_ in outline)]).tolist() for name, outline in outlines.items()}
    rows = edges["X"][-1]
    if not rows:
        raise ValueError("X has no rows")
    kept = {i: span for i, span in enumerate(itertools.pairwise(edges["X"])) if span[0] < span[1]}

    def parts(name: str, column: Any) -> list[Any]:
        """For each chunk of X, the (piece, start, stop) that make up its rows of this column."""
        if name not in held and np.ndim(column) == 0:
            return [_Sealed(column)] * len(kept)
        if (length := edges[name][-1] if name in held else len(column)) != rows:
            raise ValueError(f"inconsistent numbers of samples: X has {rows} rows, but {name} has {length}")
        if name not in held:
            return [_Sealed(_slice(column, *span)) for span in kept.values()]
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
    shards = Cluster(client, [held["X"][i] for i in kept])
    if futures_of(X):
        return shards.update(assemble, *each)
    # Rows that were not persisted have no home yet, and Dask may have loaded them all on one worker.
    return shards.update_on(shards.even_places([stop - start for start, stop in kept.values()]), assemble, *each)


def map_lazily(function: Callable[[Any], np.ndarray], X: Any) -> Any:
    """`function` of each chunk of `X`, as a Dask array that is computed when asked for."""
    example, pieces = function(blank_row(X)), _pieces(X)
    lengths = [math.nan] if hasattr(X, "columns") else X.chunks[0]
    if math.isnan(sum(lengths)):
        lengths = dask.compute(*map(dask.delayed(_length), pieces))
    sent, parts = dask.delayed(_sealed_with_device(function), traverse=False), []
    for piece, start, length in zip(pieces, itertools.accumulate(lengths, initial=0), lengths):
        if length:
            results = dask.delayed(_predict)(sent, start, piece)
            parts.append(da.from_delayed(results, (length, *example.shape[1:]), meta=example[:0]))
    if not parts:
        raise ValueError("X has no rows")
    return da.concatenate(parts)


def fetch(*columns: Any) -> list[Any]:
    """The columns on this machine. They come from one computation, and so share one order of rows."""
    computed = dask.compute(*(_pieces(column) if is_dask(column) else [] for column in columns))
    return [np.concatenate(pieces) if pieces else column for pieces, column in zip(computed, columns)]


def _pieces(x: Any) -> list[Any]:
    """Whole rows, as one delayed value a chunk.

    Optimised, X and y would each get their own copy of a sort or a join, and those need not order rows alike.
    """
    if isinstance(x, da.Array) and x.ndim == 2 and x.numblocks[1] > 1:
        x = x.rechunk({1: -1})
    pieces = x.to_delayed(optimize_graph=False)
    return pieces.ravel().tolist() if isinstance(x, da.Array) else pieces


def _finish(tasks: list[Any]) -> None:
    """Wait for the tasks, and raise the error of the first that failed."""
    wait(tasks)
    for task in tasks:
        if task.status == "error":
            task.result()


def _length(piece: Any) -> int:
    return piece.shape[0]


def _outline(piece: Any) -> tuple[int, int, int]:
    """The number of rows; for a pandas object also a hash of its index as a set, and one of it as a sequence."""
    if not hasattr(piece, "iloc"):
        return _length(piece), -1, -1
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(piece.index).to_numpy()
    return len(piece), int(hashes.sum()), int(hashes.cumsum().sum())


def _slice(column: Any, start: int, stop: int) -> Any:
    return getattr(column, "iloc", column)[start:stop]


def _join(parts: Any) -> Any:
    if isinstance(parts, _Sealed):
        return parts.value
    return np.concatenate([as_labels(_slice(*part)) for part in parts])


def _in_chunk(function: Callable[..., Any], start: int, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise ValueError(f"in the chunk that begins at row {start}, counting from there: {error}") from None


def _sealed_with_device(function: Callable[..., Any]) -> _Sealed:
    return _Sealed(partial(_on_device, gd.default_device(), function))


def _on_device(device: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with gd.device(device):
        return function(*arguments)


def _predict(function: _Sealed, start: int, piece: Any) -> np.ndarray:
    return _in_chunk(function.value, start, piece)


def _unseal(sealed: _Sealed) -> Any:
    return sealed.value


def _apply(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _collect(function: Callable[..., Any], each: _Sealed, *chunks: Any) -> list[Any]:
    return list(map(function, chunks, *each.value))


def _total(function: Callable[..., Any], *chunks: Any) -> Any:
    return add_up(map(function, chunks))


def _add(*sums: Any) -> Any:
    return add_up(sums)
