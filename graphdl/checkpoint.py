"""`gd.save` and `gd.restore`. As `gd.checkpoint` it also offers the file format that they use."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .base.errors import TraceError, located
from .base.file_format import VERSION, Path, read, write
from .core import AllOrNothing, Variable, modes
from .nn.module import Module, Parts, is_parameter, parts_of, walk
from .optim.lbfgs import LBFGS
from .optim.lr_scheduler import Schedule
from .optim.optimizer import Optimizer, ParamGroup
from .random import Generator, default_generator
from .state import Watched, clock

__all__ = ["VERSION", "read", "restore", "save", "variables", "write"]

_KIND = "checkpoint"
_RANDOM = "random"  # the default generator's array; those of the caller's objects all begin with _STATE
_STATE = "state"
_HOLDERS = (Variable, Module, Optimizer, ParamGroup, Schedule, Generator)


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
        params, frozen = [names.get(id(w)) for w in x.params], [w.frozen for w in x.params]
        return {"options": x.options, "params": params, "frozen": frozen}
    if isinstance(x, Schedule):
        options = {name: getattr(x, name) for name in x._settings}
        return {"type": type(x).__name__, "options": options, "rates": x.get_last_lr()}
    if is_parameter(x):
        return {"frozen": x.frozen}
    return {"type": type(x).__name__} if isinstance(x, Optimizer) else None


def _is_plain(x: Any) -> bool:
    if isinstance(x, dict):
        return all(isinstance(key, str) and _is_plain(value) for key, value in x.items())
    if isinstance(x, list | tuple):
        return all(map(_is_plain, x))
    return x is None or isinstance(x, str | int | float | np.bool_ | np.integer | np.floating)


def _is_odd_item(key: Any, value: Any) -> bool:
    """Whether a plain value stands under a key that would come back as another."""
    return not isinstance(key, str) and not any(x is None or isinstance(x, _HOLDERS) for _, x in walk(value))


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
            odd_keys = [k for k, value in x.items() if _is_odd_item(k, value)] if isinstance(x, dict) else []
            if odd_keys:
                raise located(
                    TypeError,
                    f"{caller}: cannot store the key {odd_keys[0]!r} of {name!r}, since a file's keys are text; "
                    "convert the keys with str(), or store list(d.items())",
                )
            if not isinstance(x, (*_HOLDERS, dict, list, tuple)) and x is not None:
                raise located(
                    TypeError,
                    f"{caller}: cannot store the {type(x).__name__} at {name!r}; an entry holds modules, optimisers, "
                    "schedules, generators and Variables, or else numbers and text, in lists and dicts with text keys",
                )
        holders[key] = _holders(entry, f"{_STATE}.{key}")
    return holders, values


def save(objects: Any, path: Path) -> None:
    """Write the state of a training run to one file, atomically. `restore` reads it back.

    Parameters
    ----------
    objects : dict, or a single object
        Modules, optimisers, schedules, generators and Variables by name, also in lists and dicts. Other entries may be
        plain values, such as the number of the epoch. The state of `gd.random` is always stored too.
    path : str or path
        The file, which is in the safetensors format.

    Examples
    --------
    >>> net = nn.Linear(4, 2)
    >>> gd.save({"net": net, "epoch": 7}, "run.safetensors")
    >>> gd.restore({"net": net}, "run.safetensors")
    {'epoch': 7}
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
    """Put what `save` stored back into objects that are built the same way. If anything does not fit, nothing changes.

    Parameters
    ----------
    objects : dict, or a single object
        What to fill, by the names that `save` was given. Entries may be left out. `gd.random` is always restored.
    path : str or path
        The file.

    Returns
    -------
    dict
        The plain values that were stored.
    """
    entries, _ = _entries(objects, "restore")
    header, arrays = read(path, _KIND)
    holders = {name: x for entry in entries.values() for name, x in entry.items()}
    settings = header["settings"]
    for key in entries:
        if key not in header["entries"]:
            saved = "one object, not a dict" if header["entries"] == [""] else f"the entries {header['entries']}"
            raise _misfit(f"it holds {saved}, and {f'{key!r}' if key else 'one object'} was asked for")
    for name, x in holders.items():
        if isinstance(x, ParamGroup) and "params" in settings.get(name, {}):
            _match_parameters(name, holders, settings[name]["params"], arrays)
    changes = [_assignment(default_generator.state, arrays[_RANDOM], _RANDOM)]
    for key, entry in entries.items():
        changes += _changes(entry, settings, arrays, f"{_STATE}.{key}")
    rates, frozen = _rates(holders, settings, arrays), _frozen(holders, settings)
    changes += [partial(w.assign, rate) for w, rate in rates.items()]
    changes += [partial(w.requires_grad_, not is_frozen) for w, is_frozen in frozen.items()]

    changing = [default_generator.state, *rates, *frozen, *(x for x in holders.values() if isinstance(x, Variable))]
    watched = [x for x in holders.values() if isinstance(x, Watched)]
    with clock.lock, AllOrNothing(changing, gradients=frozen, attributes=watched):
        for change in changes:
            change()
    return header["values"]


def _frozen(holders: dict[str, Any], settings: dict[str, Any]) -> dict[Variable, bool]:
    """Which weights were frozen, if a run is resumed. Weights that are loaded without an optimiser stay as they are."""
    groups = {name: x for name, x in holders.items() if isinstance(x, ParamGroup)}
    found = {x: settings[name]["frozen"] for name, x in holders.items() if is_parameter(x) and name in settings}
    for name, group in groups.items():
        if len(stored := settings[name].get("frozen", ())) == len(group.params):
            found.update(zip(group.params, stored))
    return found if groups else {}


def _rates(holders: dict[str, Any], settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[Variable, Any]:
    """The rates that schedules had reached, where their optimiser is not restored with them.

    It may have been restored before the schedule was made, which sets the rates of step 0; or not at all.
    """
    found: dict[Variable, Any] = {}
    for name, x in holders.items():
        if isinstance(x, Schedule) and x.optimizer not in [y for y in holders.values() if isinstance(y, Optimizer)]:
            groups = x.optimizer.param_groups
            rates = settings[name].get("rates") or _rates_in_version_1(name, settings, arrays)
            if len(rates) != len(groups):
                raise _misfit(f"it lacks the rates of {_shown(name)}; restore it together with its optimiser")
            found.update((group.rate, rate) for group, rate in zip(groups, rates))
    return found


def _rates_in_version_1(schedule: str, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Those of the file's only optimiser, or else the last that the schedule set."""
    groups = [name for name, stored in settings.items() if "params" in stored]
    if len({name.rpartition(".")[0] for name in groups}) == 1:
        return [arrays[f"{name}.lr"] for name in groups]
    prefix = f"{schedule}.last_lrs."
    return [arrays[f"{prefix}{i}"] for i in range(sum(name.startswith(prefix) for name in arrays))]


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


def _match_parameters(name: str, holders: dict[str, Any], stored: list[Any], arrays: dict[str, np.ndarray]) -> None:
    """Check a group's parameters: its state goes by position, so it would silently suit others of the same shape.

    The saved group may lack weights that are frozen here. Then `arrays` gains their first state.
    """
    group = holders[name]
    kept = list(group.params)
    if len(kept) != len(stored):
        named = {holders[x] for x in stored if x in holders}
        kept = [w for w in kept if not w.frozen or w in named]
    if len(kept) != len(stored):
        raise _misfit(f"{_shown(name)} has {len(stored)} parameters there and {len(group.params)} here")
    for w, other in zip(kept, stored):
        if holders.get(other, w) is not w:
            raise _misfit(f"{_shown(name)} has another parameter in the place of {_shown(other)}")
    if len(kept) < len(group.params):
        _add_first_state(name, group, {w: i for i, w in enumerate(kept)}, arrays)


def _add_first_state(name: str, group: ParamGroup, places: dict[Variable, int], arrays: dict[str, np.ndarray]) -> None:
    prefix, first = f"{name}.state.", group._rule.initial_state(group)
    old = {key.removeprefix(prefix): arrays.pop(key) for key in list(arrays) if key.startswith(prefix)}
    positions = {str(places[w]): i for i, w in enumerate(group.params) if w in places}
    for key, array in old.items():
        place, _, slot = key.partition(".")
        arrays[f"{prefix}{positions[place]}.{slot}"] = array
    for i, (w, state) in enumerate(zip(group.params, group.state)):
        for slot, x in () if w in places else vars(state).items():
            arrays[f"{prefix}{i}.{slot}"] = np.full(x.shape, first.get(slot, 0), x.dtype)
    if issubclass(group._rule, LBFGS):  # it keeps vectors that run over all the weights
        known = np.repeat([w in places for w in group.params], [w.size for w in group.params])
        for part in ("history.moves", "history.changes", "latest.move", "latest.gradient"):
            key = f"{name.removesuffix('.param_groups.0')}.{part}"
            if key in arrays and (narrow := arrays[key]).shape[-1] == known.sum():
                arrays[key] = np.zeros((*narrow.shape[:-1], len(known)), narrow.dtype)
                arrays[key][..., known] = narrow


def _assignment(variable: Variable, array: np.ndarray, name: str) -> Callable[[], Any]:
    if (array.shape, array.dtype) != (variable.shape, variable.dtype):
        raise _misfit(f"{_shown(name)} is {array.dtype} {array.shape} there and {variable.dtype} {variable.shape} here")
    return partial(variable.assign, array)


def _shown(name: str) -> str:
    return repr(name.removeprefix(_STATE).lstrip(".") or "the object")


def _misfit(reason: str) -> ValueError:
    return located(ValueError, f"restore: the file does not fit these objects: {reason}; nothing was changed")
