"""Shards in temporary files, for Dask collections when there is no cluster. One chunk is in memory at a time."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from .shards import MovableShards, add_up


class _Folder:
    """A temporary folder that only this user can read, and that lasts as long as this object."""

    def __init__(self, parent: str | None) -> None:
        if parent:
            os.makedirs(parent, exist_ok=True)
        self.name = tempfile.mkdtemp(prefix="graphdl-", dir=parent)
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


class Stored:
    """A value in a file, which lasts as long as this object."""

    def __init__(self, folder: _Folder, value: Any) -> None:
        descriptor, self._path = tempfile.mkstemp(dir=folder.name)
        self._folder = folder
        weakref.finalize(self, Path(self._path).unlink, missing_ok=True)
        try:
            with open(descriptor, "wb") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            error.add_note(f"The rows are copied to {folder.name}; Dask's setting temporary_directory moves them")
            raise

    def load(self) -> Any:
        with open(self._path, "rb") as file:
            return pickle.load(file)


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Stored) else value


class Disk(MovableShards):
    """Chunks in files under `parent`, or where the system keeps temporary ones."""

    def __init__(self, parent: str | None) -> None:
        super().__init__(())
        self._folder = _Folder(parent)

    def store(self, value: Any) -> Stored:
        return Stored(self._folder, value)

    def update(self, function: Callable[..., Any], *each: Sequence[Any]) -> Self:
        for i, arguments in enumerate(zip(self.chunks, *each)):
            self.chunks[i] = self.store(function(*map(loaded, arguments)))
        return self

    def collect(self, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        return list(map(function, map(loaded, self.chunks), *each))

    def total(self, function: Callable[..., Any]) -> Any:
        return add_up(function(loaded(chunk)) for chunk in self.chunks)

    def split(self, function: Callable[..., Any], chunk: Any, count: int) -> list[Any]:
        return list(map(self.store, function(chunk.load())))

    def join(self, function: Callable[..., Any], chunks: Sequence[Any], seat: int) -> Any:
        return self.store(function(*map(loaded, chunks)))

    def bundled(self, groups: Sequence[list[Any]], seats: Sequence[int]) -> Self:
        return self.of(groups)
