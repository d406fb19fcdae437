"""Values in temporary files, for the chunks of Dask collections when there is no cluster."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any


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
