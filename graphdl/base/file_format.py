"""One format for all that graphdl stores.

A file is safetensors. Its metadata entry "graphdl" is JSON with the format version, the kind of content, a checksum
of each array, a header that belongs to the kind, and a checksum of all that.
"""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import located
from .files import write_atomically

VERSION = 2
"""The newest format that this release reads, and the one that it writes."""

Path = str | os.PathLike[str]


def write(path: Path, kind: str, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Store a JSON header and numeric arrays. Whenever this stops, `path` holds the old file or the new one, whole."""
    from safetensors.numpy import save as serialize

    plain = {name: np.asarray(x, np.asarray(x).dtype.newbyteorder("<"), order="C") for name, x in arrays.items()}
    for name, x in plain.items():
        if x.dtype.kind not in "biuf" or x.itemsize > 8:
            raise located(TypeError, f"a file holds arrays of booleans and real numbers, and {name!r} is {x.dtype}")
    envelope = {"version": VERSION, "kind": kind, "header": header, "crc32": _checksums(plain)}
    envelope = json.loads(json.dumps(envelope, default=_as_json))  # as a reader will find it
    envelope["checksum"] = _overall_checksum(envelope, plain)
    write_atomically(path, serialize(plain, {"graphdl": json.dumps(envelope)}))


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays that `write` stored as `kind`, or a ValueError that says what the file is. Runs no code."""
    from safetensors import SafetensorError, safe_open

    path = os.fspath(path)
    open(path, "rb").close()  # for Python's own errors about a missing file, a folder or permissions
    try:
        with safe_open(path, "np") as file:
            envelope = _envelope(path, (file.metadata() or {}).get("graphdl"))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise located(ValueError, f"{path} is truncated, or is not a graphdl file ({error})") from None
    if _checksums(arrays) != envelope["crc32"]:
        raise located(ValueError, f"{path} is damaged: its arrays are not the ones that were written")
    stored = envelope.pop("checksum", None)
    if (stored, envelope["version"]) != (None, 1) and stored != _overall_checksum(envelope, arrays):
        raise located(ValueError, f"{path} is damaged: its header is not the one that was written")
    if envelope["kind"] != kind:
        raise located(
            ValueError,
            f"{path} is of kind {envelope['kind']!r}, not {kind!r}; gd.restore reads what gd.save wrote, "
            "and graphdl.models.load what an estimator's save wrote",
        )
    return envelope["header"], arrays


def _envelope(path: str, text: str | None) -> dict[str, Any]:
    if text is None:
        raise located(ValueError, f"{path} is a safetensors file, but not a graphdl file")
    try:
        envelope = json.loads(text)
        version = envelope["version"]
        newer = version > VERSION
        whole = newer or (isinstance(envelope["header"], dict) and {"kind", "crc32"} <= envelope.keys())
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise located(ValueError, f"{path} is damaged: its header cannot be read")
    if newer:
        raise located(ValueError, f"{path} has format version {version}, newer than {VERSION}; upgrade graphdl")
    return envelope


def _checksums(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(x.reshape(-1).view(np.uint8).data) for name, x in arrays.items()}


def _overall_checksum(envelope: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    types = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    return zlib.crc32(json.dumps([envelope, types]).encode())


def _as_json(x: Any) -> Any:
    if isinstance(x, np.generic | np.ndarray) and x.dtype.kind in "biufU":
        return x.tolist()
    raise located(TypeError, f"a file's header holds numbers, text, lists and dicts, not a {type(x).__name__}")
