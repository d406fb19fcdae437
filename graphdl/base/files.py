"""The one way in which checkpoints, exports and pictures reach the disk."""

import contextlib
import os
import shutil

from .errors import located


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Whenever this stops, `path` holds the old file or the new one, whole."""
    target = os.path.realpath(path)  # a link keeps pointing at the file
    folder = os.path.dirname(target)
    _check_replaceable(os.fspath(path), folder)
    temporary = os.path.join(folder, f".graphdl-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
    if os.name == "posix":  # the new name is on disk only once the folder is
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_replaceable(path: str, folder: str) -> None:
    """Renaming would go ahead where opening for writing would not, and would do away with a pipe or a device."""
    if not os.path.exists(path):
        if not os.path.isdir(folder):
            raise located(FileNotFoundError, f"cannot write {path}: the folder {folder} does not exist")
    elif os.path.isdir(path):
        raise located(IsADirectoryError, f"cannot write {path}: it is a folder; name a file in it")
    elif not os.path.isfile(path):
        raise located(OSError, f"cannot write {path}: it is a pipe, socket or device; name an ordinary file")
    elif not os.access(path, os.W_OK):
        raise located(PermissionError, f"cannot write {path}: it is read-only")
