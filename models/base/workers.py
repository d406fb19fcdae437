"""Shards on a dask.distributed cluster. Imported only once a Dask collection has been passed in."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import dask
from dask.distributed import get_client, wait

import graphdl as gd

from .shards import Shards, add_up

_FAN_IN = 4
_NO_WARNING_FOR_WEIGHTS = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


@dataclass
class Sealed:
    """A value that Dask passes on without looking for tasks inside."""

    value: Any


class Cluster(Shards):
    """Chunks as futures. Nothing is scattered, so the scheduler can make again whatever a lost worker held."""

    def __init__(self, client: Any, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        self.client = client

    @classmethod
    def computed(cls, client: Any, pieces: list[Any]) -> Cluster:
        """The results of these delayed values, where the workers made them."""
        with _explaining_loss():
            futures = client.compute(pieces)
        _finish(futures)
        return cls(client, futures)

    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """Here the items of `each` may hold futures."""
        return self.update_on(self._holders(), function, *each)

    def update_on(self, places: list[Any], function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """`update`, with each chunk on the worker named for it."""
        sent, groups = self._send(function), self._groups(places)
        # Dask lets idle workers steal from a queue, rows and all. So no worker gets more tasks than it has threads.
        for wave in itertools.zip_longest(*([(worker, i) for i in group] for worker, group in groups)):
            tasks = {
                i: self._submit(worker, operator.call, sent, self.chunks[i], *(items[i] for items in each))
                for worker, i in filter(None, wave)
            }
            _finish(list(tasks.values()))
            for i, task in tasks.items():
                self.chunks[i] = task
        return self

    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        sent, groups, tasks = self._send(function), self._groups(self._holders()), []
        for worker, group in groups:
            arguments = Sealed([[items[i] for i in group] for items in each])
            tasks.append(self._submit(worker, _collect, sent, arguments, *(self.chunks[i] for i in group)))
        results = dict(zip((i for _, group in groups for i in group), itertools.chain(*self._gather(tasks))))
        return [results[i] for i in range(len(self.chunks))]

    def total(self, function: Callable[..., Any]) -> Any:
        sent, groups = self._send(function), self._groups(self._holders())
        sums = [self._submit(worker, _total, sent, *(self.chunks[i] for i in group)) for worker, group in groups]
        while len(sums) > _FAN_IN:
            sums = [self._submit(None, add_up, sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return add_up(self._gather(sums))

    def split(self, function: Callable[..., Any], chunk: Any, count: int) -> list[Any]:
        pieces = self._submit(None, function, chunk)
        return [self._submit(None, operator.getitem, pieces, i) for i in range(count)]

    def join(self, function: Callable[..., Any], chunks: Sequence[Any], seat: int) -> Any:
        return self._submit(self._seated(seat), function, *chunks)

    def bundled(self, groups: Sequence[list[Any]]) -> Self:
        return self.of(groups).update_on(list(map(self._seated, range(len(groups)))), list)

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
            return self._submit(None, operator.attrgetter("value"), sealed_with_device(function))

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


def sealed_with_device(function: Callable[..., Any]) -> Sealed:
    return Sealed(partial(_on_device, gd.default_device(), function))


def _on_device(device: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with gd.device(device):
        return function(*arguments)


def _collect(function: Callable[..., Any], each: Sealed, *chunks: Any) -> list[Any]:
    return list(map(function, chunks, *each.value))


def _total(function: Callable[..., Any], *chunks: Any) -> Any:
    return add_up(map(function, chunks))
