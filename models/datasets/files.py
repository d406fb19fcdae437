"""Where files come from: the folder in GRAPHDL_DATA, or a checked download; and how they are read."""

import csv
import gzip
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

FOLDER_VARIABLE = "GRAPHDL_DATA"

_DAMAGE = (
    ValueError,
    IndexError,
    OSError,
    EOFError,
    csv.Error,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)

Split = tuple[np.ndarray, np.ndarray]
"""Rows and their targets."""


def local_file(name: str) -> Path | None:
    """The user's own copy of `name` (such as "abalone/abalone.csv"), gzipped or not, if there is one."""
    folder = os.environ.get(FOLDER_VARIABLE)
    paths = [Path(folder, name + ending).expanduser() for ending in (".gz", "")] if folder else []
    return next(filter(Path.is_file, paths), None)


def fetch(name: str, url: str, checksum: str) -> Path:
    """The user's own copy of `name`, else the file at `url`, downloaded once into the user's cache.

    `checksum` ("sha256:..." or "md5:...") applies to the download. An own copy may be packed differently.
    """
    if path := local_file(name):
        return path
    folder = os.environ.get(FOLDER_VARIABLE)
    place = Path(folder, name) if folder else f"FOLDER/{name}, with the environment variable {FOLDER_VARIABLE}=FOLDER"
    by_hand = f"get {url} by other means and save it as {place}"
    try:
        import pooch
    except ImportError:
        raise ImportError(f"downloading {name} needs pooch: pip install 'graphdl[data]', or {by_hand}") from None
    cached = Path(pooch.os_cache("graphdl"), name)
    try:
        return Path(pooch.retrieve(url, checksum, fname=cached.name, path=cached.parent, progressbar=True))
    except OSError as error:
        raise OSError(f"could not download {name} ({error}); {by_hand}") from None
    except ValueError as error:
        raise OSError(f"the download of {name} is not the expected file ({error}); {by_hand}") from None


@contextmanager
def expecting(path: Path, what: str) -> Iterator[None]:
    """Whatever goes wrong in reading `path` becomes one error, which names the file and `what` it should be."""
    try:
        yield
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged, or is not {what} ({error}); replace it") from None


def read_text(path: Path, member: str = "") -> str:
    """A UTF-8 file that may be gzipped, or that `member` of a zip file."""
    if path.suffix == ".zip":
        return zipfile.Path(path, member).read_text("utf-8-sig")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return file.read()


def read_table(
    path: Path, columns: Sequence[str], readers: dict[str, Callable[[str], Any]], header: bool = True
) -> Any:
    """Comma-separated `columns` as finite float64. A header that has these names may have them in any order."""
    lines = csv.reader(read_text(path).split("\n"), skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in lines if "".join(row).strip())
    names = [name.lower() for name in next(rows, [])] if header else []
    names = names if set(columns) <= set(names) else list(columns)
    places, table = [names.index(name) for name in columns], []
    for row in rows:
        try:
            table.append([readers.get(name, float)(row[place]) for name, place in zip(columns, places)])
            if len(row) != len(names) or not np.isfinite(sum(table[-1])):
                raise ValueError
        except (ValueError, IndexError):
            raise ValueError(
                f"line {lines.line_num} should hold {','.join(columns)}, not {','.join(row):.80}"
            ) from None
    return np.array(table, np.float64).reshape(-1, len(columns))
