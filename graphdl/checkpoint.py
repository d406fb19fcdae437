"""Files, as `gd.checkpoint`: one format for all that graphdl stores, and `gd.save` and `gd.restore` on top of it.

A file is safetensors. Its metadata entry "graphdl" is JSON with the format version, the kind of content, a checksum
of each array, and a header that belongs to the kind.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from .base.errors import TraceError, located
from .core import Variable, modes
from .nn.module import Module, Parts, parts_of, walk
from .optim.lr_scheduler import Schedule
from .optim.optimizer import Optimizer, ParamGroup
from .random import Generator, default_generator
from .state import clock

__all__ = ["VERSION", "read", "restore", "save", "variables", "write"]

VERSION = 1
"""The newest format that this release reads, and the one that it writes."""

Path = str | os.PathLike[str]

_KIND = "checkpoint"
_RANDOM = "random"  # the default generator's array; those of the caller's objects all begin with _STATE
_STATE = "state"
_HOLDERS = (Variable, Module, Optimizer, ParamGroup, Schedule, Generator)


def write(path: Path, kind: str, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Store a JSON header and numeric arrays. Whenever this stops, `path` holds the old file or the new one, whole."""
    from safetensors.numpy import save as serialize

    plain = {name: np.asarray(x, np.asarray(x).dtype.newbyteorder("<"), order="C") for name, x in arrays.items()}
    for name, x in plain.items():
        if x.dtype.kind not in "biuf" or x.itemsize > 8:
            raise located(TypeError, f"a file holds arrays of booleans and real numbers, and {name!r} is {x.dtype}")
    envelope = {"version": VERSION, "kind": kind, "header": header, "crc32": _checksums(plain)}
    content = serialize(plain, {"graphdl": json.dumps(envelope, default=_as_json)})

    target = os.path.realpath(path)  # a link keeps pointing at the file
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise located(FileNotFoundError, f"cannot write {os.fspath(path)}: the folder {folder} does not exist")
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


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays that `write` stored as `kind`, or a ValueError that says what the file is. Runs no code."""
    from safetensors import SafetensorError, safe_open

    path = os.fspath(path)
    open(path, "rb").close()  # for Python's own errors about a missing file, a folder or permissions
    try:
        with safe_open(path, "np") as file:
            envelope = _envelope(path, (file.metadata() or {}).get("graphdl"), kind)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise located(ValueError, f"{path} is truncated, or is not a graphdl file ({error})") from None
    if _checksums(arrays) != envelope["crc32"]:
        raise located(ValueError, f"{path} is damaged: its arrays are not the ones that were written")
    return envelope["header"], arrays


def _envelope(path: str, text: str | None, kind: str) -> dict[str, Any]:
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
    if envelope["kind"] != kind:
        raise located(
            ValueError,
            f"{path} is of kind {envelope['kind']!r}, not {kind!r}; gd.restore reads what gd.save wrote, "
            "and graphdl.models.load what an estimator's save wrote",
        )
    return envelope


def _checksums(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(x.reshape(-1).view(np.uint8).data) for name, x in arrays.items()}


def _as_json(x: Any) -> Any:
    if isinstance(x, np.generic | np.ndarray) and x.dtype.kind in "biufU":
        return x.tolist()
    raise located(TypeError, f"a file's header holds numbers, text, lists and dicts, not a {type(x).__name__}")


def _parts(x: Any) -> Parts:
    if isinstance(x, Generator):
        return [("state", x.state)]
    parts = x._parts() if isinstance(x, Optimizer | ParamGroup | Schedule) else parts_of(x)
    # In a fixed order, so that what is reached twice has one name however the attributes were set.
    return sorted(parts, key=lambda part: (0, part[0], "") if type(part[0]) is int else (1, 0, str(part[0])))


def _holders(obj: Any, path: str = "") -> dict[str, Any]:
    """Everything with state inside `obj`, by name."""
    found: dict[str, Any] = {}
    for name, x in walk(obj, _parts, path):
        if isinstance(x, _HOLDERS) and found.setdefault(name, x) is not x:
            raise located(ValueError, f"two things would be stored as {name!r}; rename the key that holds a dot")
    return found


def variables(obj: Any) -> dict[str, Variable]:
    """Every Variable of a module, optimiser, schedule or generator, or of dicts and lists of them, by stored name.

    An optimiser holds its own state and not the weights, and a schedule holds nothing of its optimiser.
    """
    return {name: x for name, x in _holders(obj).items() if isinstance(x, Variable)}


def _settings(x: Any, names: dict[int, str]) -> dict[str, Any] | None:
    """The plain values that shape the future of `x`."""
    if isinstance(x, Module):
        return {"training": x.training}
    if isinstance(x, ParamGroup):
        return {"options": x.options, "params": [names.get(id(w)) for w in x.params]}
    if isinstance(x, Schedule):
        return {"type": type(x).__name__, "options": {name: getattr(x, name) for name in x._settings}}
    return {"type": type(x).__name__} if isinstance(x, Optimizer) else None


def _is_plain(x: Any) -> bool:
    if isinstance(x, dict):
        return all(isinstance(key, str) and _is_plain(value) for key, value in x.items())
    if isinstance(x, list | tuple):
        return all(map(_is_plain, x))
    return x is None or isinstance(x, str | int | float | np.bool_ | np.integer | np.floating)


def _entries(objects: Any, caller: str) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """The holders of state in each entry of `objects`, and the entries that are plain values."""
    if modes.trace:
        raise located(TraceError, f"{caller} would run only while tracing; call it outside the compiled function")
    if isinstance(objects, str | os.PathLike):
        raise located(TypeError, f"{caller} takes the objects first and then the path")
    entries = objects if isinstance(objects, dict) else {"": objects}
    holders, values = {}, {}
    for key, entry in entries.items():
        if not isinstance(key, str) or "." in key:
            raise located(
                TypeError,
                f"{caller}: the keys must be strings without a dot, not {key!r}; pass modules, not their state_dict()",
            )
        if _is_plain(entry):
            values[key] = entry
            continue
        for name, x in walk(entry, lambda x: () if isinstance(x, _HOLDERS) else parts_of(x), key):
            if not isinstance(x, (*_HOLDERS, dict, list, tuple)) and x is not None:
                raise located(
                    TypeError,
                    f"{caller}: cannot store the {type(x).__name__} at {name!r}; an entry holds modules, optimisers, "
                    "schedules, generators and Variables, or else numbers and text, in lists and dicts with text keys",
                )
        holders[key] = _holders(entry, f"{_STATE}.{key}")
    return holders, values


def save(objects: Any, path: Path) -> None:
    """Store the state of a dict of modules, optimisers, schedules, generators and Variables, and of `gd.random`.

    Other entries may be plain values, such as the number of the epoch. One object may stand in place of the dict.
    """
    entries, values = _entries(objects, "save")
    holders = {name: x for entry in entries.values() for name, x in entry.items()}
    names = {id(x): name for name, x in holders.items()}
    with clock.lock:
        arrays = {name: x.numpy() for name, x in holders.items() if isinstance(x, Variable)}
        arrays[_RANDOM] = default_generator.state.numpy()
        settings = {name: found for name, x in holders.items() if (found := _settings(x, names))}
    write(path, _KIND, {"entries": list(entries), "settings": settings, "values": values}, arrays)


def restore(objects: Any, path: Path) -> dict[str, Any]:
    """Put what `save` stored back into objects built the same way, and return the plain values that it stored.

    Entries may be left out. `gd.random` is always restored. If anything does not fit, nothing changes.
    """
    entries, _ = _entries(objects, "restore")
    header, arrays = read(path, _KIND)
    changes = [_assignment(default_generator.state, arrays[_RANDOM], _RANDOM)]
    for key, holders in entries.items():
        if key not in header["entries"]:
            saved = "one object, not a dict" if header["entries"] == [""] else f"the entries {header['entries']}"
            raise _misfit(f"it holds {saved}, and {f'{key!r}' if key else 'one object'} was asked for")
        changes += _changes(holders, header["settings"], arrays, f"{_STATE}.{key}")
    _check_order(entries, header["settings"])
    with clock.lock:
        for change in changes:
            change()
    return header["values"]


def _changes(
    holders: dict[str, Any], settings: dict[str, Any], arrays: dict[str, np.ndarray], root: str
) -> list[Callable[[], Any]]:
    """What restores one entry, as calls that cannot fail."""
    changes: list[Callable[[], Any]] = []
    training: dict[str, bool] = {}
    for name, x in holders.items():
        stored = settings.get(name, {})
        if isinstance(x, Optimizer | Schedule) and stored.get("type") != type(x).__name__:
            raise _misfit(f"{_shown(name)} is {stored.get('type', 'something else')} there and {type(x).__name__} here")
        if isinstance(x, Module):
            # A layer without weights may have been added since. It takes the mode of the module around it.
            around = name
            while around and around not in training:
                around = around.rpartition(".")[0]
            training[name] = stored.get("training", training.get(around, x.training))
            changes.append(partial(setattr, x, "training", training[name]))
        elif isinstance(x, ParamGroup):
            changes.append(partial(x.update, x.checked(stored.get("options", {}))))
        elif isinstance(x, Schedule):
            options = {key: value for key, value in stored["options"].items() if key in x._settings}
            changes += [partial(setattr, x, k, tuple(v) if isinstance(v, list) else v) for k, v in options.items()]

    here = {name: x for name, x in holders.items() if isinstance(x, Variable)}
    there = {name for name in arrays if name == root or name.startswith(root + ".")}
    for names, side in ((here.keys() - there, "it lacks"), (there - here.keys(), "they have no place for")):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise _misfit(f"{side} {_shown(min(names))}{others}")
    return changes + [_assignment(x, arrays[name], name) for name, x in here.items()]


def _check_order(entries: dict[str, dict[str, Any]], settings: dict[str, Any]) -> None:
    """An optimiser's state goes by position, so it would silently suit other weights of the same shape."""
    holders = {name: x for entry in entries.values() for name, x in entry.items()}
    for name, group in holders.items():
        if isinstance(group, ParamGroup):
            for w, stored in zip(group.params, settings[name]["params"]):
                if holders.get(stored, w) is not w:
                    raise _misfit(f"{_shown(name)} has another parameter in the place of {_shown(stored)}")


def _assignment(variable: Variable, array: np.ndarray, name: str) -> Callable[[], Any]:
    if (array.shape, array.dtype) != (variable.shape, variable.dtype):
        raise _misfit(f"{_shown(name)} is {array.dtype} {array.shape} there and {variable.dtype} {variable.shape} here")
    return partial(variable.assign, array)


def _shown(name: str) -> str:
    return repr(name.removeprefix(_STATE).lstrip(".") or "the object")


def _misfit(reason: str) -> ValueError:
    return located(ValueError, f"restore: the file does not fit these objects: {reason}; nothing was changed")
