"""What the search asks of an object, answered without running any of its own code."""

from __future__ import annotations

import functools
import gc
import io
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core import Tensor, Variable
from ..state import Watched, namespace_of
from . import trust
from .guard import MISSING


def is_inert(x: Any) -> bool:
    kind = type(x)
    if kind is np.void:  # a view of a row
        return False
    if kind in trust.VALUES or issubclass(kind, (*trust.INERT, Tensor)):
        return True
    if issubclass(kind, io.IOBase):
        return x is sys.stdout or x is sys.stderr or x.closed or not x.readable()
    return issubclass(kind, trust.VALUES) and not kind.__dictoffset__


def is_compiled(x: Any) -> bool:
    return trust.is_engines(type(x).__module__) and "__wrapped__" in namespace(x)


def is_data(x: Any) -> bool:
    return not callable(x) and not isinstance(x, types.ModuleType)


def is_setting(x: Any, holder: Any) -> bool:
    """What is worth guarding in a class or module that some code may look into: in a library's, only plain values."""
    module = holder if isinstance(holder, types.ModuleType) else sys.modules.get(holder.__module__)
    return type(x) in trust.VALUES if is_library(module) else is_data(x)


def is_library(module: Any) -> bool:
    is_built_in = getattr(module, "__name__", None) in sys.stdlib_module_names
    return is_built_in or (getattr(module, "__file__", None) or "").startswith(trust.LIBRARY_FOLDERS)


def is_array(kind: type) -> bool:
    """Whether it is an array whose data can be compared, and whose other state cannot or need not be."""
    if not hasattr(kind, "__array__") or issubclass(kind, Iterator) or trust.is_engines(kind.__module__):
        return False
    return kind is np.void or trust.has_hidden_state(kind) or kind.__module__.startswith("pandas")


def is_tally(x: Any) -> bool:
    if isinstance(x, Tensor):
        return not isinstance(x, Variable)
    return x is MISSING or isinstance(x, (*trust.VALUES, list, deque, dict, tuple))


def moves_the_clock(x: Any) -> bool:
    """Whether every change to an attribute of `x` does. A subclass's own methods may go straight to `object`'s."""
    if not isinstance(x, Watched):
        return False
    modules = [getattr(method, "__module__", None) for method in (type(x).__setattr__, type(x).__delattr__)]
    return all(trust.is_engines(module) or trust.is_models(module) for module in modules)


def is_settled(x: Any) -> bool:
    """Whether `x` is a class or module of graphdl.models, or the globals of one."""
    if isinstance(x, type):
        return trust.is_models(x.__module__)
    space = vars(x) if isinstance(x, types.ModuleType) else x
    return type(space) is dict and trust.is_models(space.get("__name__"))


def modules_imported(name: str, space: dict[str, Any]) -> Iterator[str]:
    """All that a statement that imports `name` may mean, as a relative import too."""
    packages = (space.get("__package__") or "").split(".")
    yield from {name, name.partition(".")[0]} - {""}
    for depth in range(1, len(packages) + 1):
        if (relative := ".".join([*packages[:depth], name]).strip(".")) in sys.modules:
            yield relative


def functions_in(member: Any) -> Iterator[types.FunctionType]:
    """The functions behind a member of a class: itself, a property's, or those inside a decorator."""
    pending, seen = [member], set()
    while pending:
        x = pending.pop()
        if id(x) in seen:
            continue
        seen.add(id(x))
        if type(x) is types.FunctionType and not trust.is_trusted(x.__globals__.get("__name__")):
            yield x
        elif isinstance(x, property | staticmethod | classmethod):
            pending += gc.get_referents(x)
        elif (callable(x) or trust.is_trusted(type(x).__module__)) and not isinstance(x, type):
            pending += [namespace(x).get(name) for name in ("__wrapped__", "func")]


def has_code(kind: type) -> bool:
    """Whether `kind` is more than a marker, such as ABC or Generic."""
    return kind.__module__ not in ("abc", "typing")


@functools.cache
def attributes_read_by(kind: type) -> set[str]:
    """What the methods of one of the engine's classes name."""
    functions = [x for x in vars(kind).values() if isinstance(x, types.FunctionType)]
    return {name for function in functions for name in function.__code__.co_names}


def slots(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in classes for name, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)]


def slot_contents(x: Any, name: str) -> Any:
    try:
        return (threading.local if isinstance(x, threading.local) else object).__getattribute__(x, name)
    except AttributeError:
        return MISSING


def has_namespace(x: Any) -> bool:
    return type(x).__dictoffset__ != 0 or isinstance(x, threading.local) or x is sys.modules


def namespace(x: Any) -> Mapping[str, Any]:
    if x is sys.modules:
        return x
    if isinstance(x, Watched):
        return namespace_of(x)
    if not has_namespace(x):
        return {}
    return vars(x) if isinstance(x, type | threading.local) else object.__getattribute__(x, "__dict__")


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
