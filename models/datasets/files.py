"""Where the files of a data set come from: the folder in GRAPHDL_DATA, or a checked download."""

import os
from pathlib import Path

import numpy as np

FOLDER_VARIABLE = "GRAPHDL_DATA"

Split = tuple[np.ndarray, np.ndarray]
"""Rows and their targets."""


def local_file(name: str) -> Path | None:
    """The user's own copy of `name` (such as "mnist/t10k-labels-idx1-ubyte.gz"), if there is one."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return path if folder and (path := Path(folder).expanduser() / name).is_file() else None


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
