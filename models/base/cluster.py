"""Shards on a dask.distributed cluster, and Dask collections as shards. Imported only once one has been passed in."""

from __future__ import annotations

import itertools
import math
import operator
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from dask.distributed import futures_of, get_client, wait
from scipy import sparse

import graphdl as gd

from .disk import Disk, loaded
from .shards import MovableShards, add_up, concatenate, is_dask, local_memory
from .validation import as_labels

_FAN_IN = 4
_NO_WARNING_FOR_WEIGHTS = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


@dataclass
class _Sealed:
    """A value that Dask passes on without looking for tasks inside."""

    value: Any


class Cluster(MovableShards):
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
        results = dict(zip((i for _, group in groups for i in group), itertools.chain(*self._gather(tasks))))
        return [results[i] for i in range(len(self.chunks))]

    def total(self, function: Callable[..., Any]) -> Any:
        sent, groups = self._send(function), self._groups(self._holders())
        sums = [self._submit(worker, _total, sent, *(self.chunks[i] for i in group)) for worker, group in groups]
        while len(sums) > _FAN_IN:
            sums = [self._submit(None, _add, *sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return add_up(self._gather(sums))

    def split(self, function: Callable[..., Any], chunk: Any, count: int) -> list[Any]:
        pieces = self._submit(None, function, chunk)
        return [self._submit(None, operator.getitem, pieces, i) for i in range(count)]

    def join(self, function: Callable[..., Any], chunks: Sequence[Any], seat: int) -> Any:
        return self._submit(self._seated(seat), function, *chunks)

    def bundled(self, groups: Sequence[list[Any]], seats: Sequence[int]) -> Self:
        return self.of(groups).update_on(list(map(self._seated, seats)), list)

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

    @cached_property
    def _workers(self) -> list[str]:
        return sorted(self.client.nthreads())

    def _seated(self, seat: int) -> str | None:
        return self._workers[seat % len(self._workers)] if self._workers else None

    def _gather(self, tasks: list[Any]) -> list[Any]:
        with _explaining_loss():
            return self.client.gather(tasks)

    def _holders(self) -> list[Any]:
        """The worker that has each chunk, or None while a lost one is being made again."""
        with _explaining_loss():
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
        with _explaining_loss():
            return self.client.submit(function, *arguments, pure=False, **place)


def active_client() -> Any:
    """The Client in use, or None."""
    try:
        return get_client()
    except ValueError:
        return None


def worker_memory() -> float:
    """The bytes that one thread of the smallest worker has."""
    if (client := active_client()) is None:
        return local_memory()
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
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


def open_rows(prepare: Callable[..., Any], X: Any, **columns: Any) -> MovableShards:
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
            return [_Sealed(column)] * len(kept)
        if (length := edges[name][-1] if name in held else _length(column)) != rows:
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
    shards = everything.of([held["X"][i] for i in kept])
    del held["X"]  # so that each piece is freed once it has been replaced
    if futures_of(X) or not isinstance(shards, Cluster):
        return shards.update(assemble, *each)
    # Rows that were not persisted have no home yet, and Dask may have loaded them all on one worker.
    return shards.update_on(shards.even_places([stop - start for start, stop in kept.values()]), assemble, *each)


def map_lazily(function: Callable[[Any], np.ndarray], X: Any) -> Any:
    """`function` of each chunk of `X`, as a Dask array that is computed when asked for."""
    with warnings.catch_warnings(action="ignore"):  # they would be about a row that the user never gave
        example, pieces = function(blank_row(X)), _pieces(X)
    _require_one_order(pieces, "X")
    if not isinstance(example, np.ndarray):
        raise TypeError("the result for a Dask collection is one Dask array; turn off set_output and further results")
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
    return [concatenate(pieces) if pieces else column for pieces, column in zip(computed, columns)]


def _computed(pieces: list[Any]) -> MovableShards:
    """The pieces on the cluster, or without one in files. They come from one computation, so their rows match."""
    if (client := active_client()) is not None:
        with _explaining_loss():
            futures = client.compute(pieces)
        _finish(futures)
        return Cluster(client, futures)
    disk = Disk(dask.config.get("temporary_directory", None))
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


def _finish(tasks: list[Any]) -> None:
    """Wait for the tasks, and raise the error of the first that failed."""
    with _explaining_loss():
        wait(tasks)
        for task in tasks:
            if task.status != "finished":
                task.result()


@contextmanager
def _explaining_loss() -> Iterator[None]:
    try:
        yield
    except CancelledError as error:
        raise RuntimeError(
            "the cluster has lost rows that it cannot make again, as it does when a worker dies with data from "
            "client.scatter; let the workers load them (dd.read_parquet, da.from_zarr), or scatter with broadcast=True"
        ) from error


def _length(piece: Any) -> int:
    return piece.shape[0] if hasattr(piece, "shape") else len(piece)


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
    slices = [_slice(loaded(piece), start, stop) for piece, start, stop in parts]
    return concatenate([x if sparse.issparse(x) else as_labels(x) for x in slices])


def _in_chunk(function: Callable[..., Any], start: int, *arguments: Any) -> Any:
    """A row that an error names is counted from the first row of all."""
    try:
        return function(*arguments)
    except ValueError as error:
        message = re.sub(r"(?<=\bin row )\d+", lambda row: str(start + int(row[0])), str(error))
        raise ValueError(message) from None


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
