"""Shards: chunks of rows wherever they are, and what training does with them."""

from __future__ import annotations

import copy
import functools
import math
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Shards:
    """In `update` and `collect`, each sequence in `each` gives one further argument for each chunk.

    A `seat` is any number: on a cluster, equal ones mean the same worker. With a `folder` the chunks are in files
    there, and one is in memory at a time.
    """

    def __init__(self, chunks: Iterable[Any], folder: Folder | None = None) -> None:
        self.chunks, self.folder = list(chunks), folder

    def copy(self) -> Self:
        """The same chunks, which updates of these shards leave alone."""
        return self.of(self.chunks)

    def of(self, chunks: Iterable[Any]) -> Self:
        """Other chunks that are kept in the same way."""
        twin = copy.copy(self)
        twin.chunks = list(chunks)
        return twin

    def store(self, value: Any) -> Any:
        """A chunk that holds `value`."""
        return value if self.folder is None else Stored(self.folder, value)

    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        """Replace each chunk, where it is, by the function's result."""
        for i, arguments in enumerate(zip(self.chunks, *each)):
            self.chunks[i] = self.store(function(*map(loaded, arguments)))
        return self

    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        """A small result from each chunk, in order."""
        return list(map(function, map(loaded, self.chunks), *each))

    def total(self, function: Callable[..., Any]) -> Any:
        """The sum of the results of all chunks, as `add` defines it."""
        return add_up(function(loaded(chunk)) for chunk in self.chunks)

    def split(self, function: Callable[..., Any], chunk: Any, count: int) -> list[Any]:
        """A new chunk for each of the `count` items of the function's result."""
        return list(map(self.store, function(loaded(chunk))))

    def join(self, function: Callable[..., Any], chunks: Sequence[Any], seat: int) -> Any:
        """`function(*chunks)` as a new chunk."""
        return self.store(function(*map(loaded, chunks)))

    def bundled(self, groups: Sequence[list[Any]]) -> Self:
        """Shards in which each chunk is a list of chunks, to be read with `loaded`. Its number is its seat."""
        return self.of(groups)


class Local(Shards):
    """Chunks in the memory of this process."""


class Folder:
    """A temporary folder that only this user can read, and that lasts as long as this object."""

    def __init__(self, parent: str | None) -> None:
        if parent:
            os.makedirs(parent, exist_ok=True)
        self.name = tempfile.mkdtemp(prefix="graphdl-", dir=parent)
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


class Stored:
    """A value in a file, which lasts as long as this object."""

    def __init__(self, folder: Folder, value: Any) -> None:
        descriptor, self.path = tempfile.mkstemp(dir=folder.name)
        self._folder = folder
        weakref.finalize(self, Path(self.path).unlink, missing_ok=True)
        try:
            with open(descriptor, "wb") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            error.add_note(f"The rows are copied to {folder.name}; Dask's setting temporary_directory moves them")
            raise


def loaded(chunk: Any) -> Any:
    if not isinstance(chunk, Stored):
        return chunk
    with open(chunk.path, "rb") as file:
        return pickle.load(file)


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
