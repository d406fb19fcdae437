"""Shards: chunks of rows wherever they are, and the three things that training does with them."""

from __future__ import annotations

import copy
import functools
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Shards(ABC):
    """In `update` and `collect`, each sequence in `each` gives one further argument for each chunk."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self.chunks = list(chunks)

    def copy(self) -> Self:
        """The same chunks, which updates of these shards leave alone."""
        return self.of(self.chunks)

    def of(self, chunks: Iterable[Any]) -> Self:
        """Other chunks that are kept in the same way."""
        twin = copy.copy(self)
        twin.chunks = list(chunks)
        return twin

    @abstractmethod
    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """Replace each chunk, where it is, by the function's result."""

    @abstractmethod
    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        """A small result from each chunk, in order."""

    @abstractmethod
    def total(self, function: Callable[..., Any]) -> Any:
        """The sum of the results of all chunks, as `add` defines it."""


class MovableShards(Shards):
    """Shards whose rows can go from chunk to chunk. A `seat` is any number: equal ones mean the same worker."""

    @abstractmethod
    def split(self, function: Callable[..., Any], chunk: Any, count: int) -> list[Any]:
        """A new chunk for each of the `count` items of the function's result."""

    @abstractmethod
    def join(self, function: Callable[..., Any], chunks: Sequence[Any], seat: int) -> Any:
        """`function(*chunks)` as a new chunk."""

    @abstractmethod
    def bundled(self, groups: Sequence[list[Any]], seats: Sequence[int]) -> Self:
        """Shards in which each chunk is a list of chunks, to be read with `disk.loaded`."""


class Local(Shards):
    """Chunks in this process."""

    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        self.chunks = self.collect(function, *each)
        return self

    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        return list(map(function, self.chunks, *each))

    def total(self, function: Callable[..., Any]) -> Any:
        return add_up(map(function, self.chunks))


def add(a: Any, b: Any) -> Any:
    """Tuples add item by item. Anything else adds with `+`, so lists are joined."""
    return getattr(type(a), "_make", tuple)(map(add, a, b)) if isinstance(a, tuple) else a + b


def add_up(parts: Iterable[Any]) -> Any:
    return functools.reduce(add, parts)


def concatenate(parts: Sequence[Any]) -> Any:
    """The rows of arrays or sparse matrices; sparse if any of them is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), format="csr")
    return np.concatenate(parts)


def length(rows: Any, *_: Any) -> int:
    """The number of rows of a table or list, or of the first of several."""
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def is_dask(x: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(x)


def local_memory() -> float:
    """The bytes that this machine, or its container, has in all. Infinite where the system does not say."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min(physical, int(limit) if limit.isdigit() else math.inf)
