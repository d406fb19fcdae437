"""Finds what a function can reach, and puts a guard on each part of it.

Starting from the function, we follow the globals and cells that its bytecode names, the items of containers, and,
on every object reached, the attributes whose names occur in the user's code reached so far.
"""

from __future__ import annotations

import array
import copy
import functools
import importlib.util
import inspect
import operator
import pickle
import random
import re
import sys
import sysconfig
import threading
import types
import weakref
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..core import Tensor, Variable
from ..ops.sparse import is_sparse
from ..state import Watched
from .bytecode import names_in
from .guards import ATOMS, Guard, Guards, same_content, same_items

_MISSING = object()
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_DICT_VIEWS: Any = type({}.keys()) | type({}.values()) | type({}.items())
_READS_EVERY_ATTRIBUTE = {"vars", "__dict__", "asdict", "astuple"}
# Python calls these methods without the code naming them. Those left out read every attribute, for no arithmetic.
_SPECIAL_METHOD = re.compile(
    r"__(?!(init|new|repr|str|eq|hash|[gs]etstate|reduce|reduce_ex|setattr|delattr|annotate\w*)__)\w+__"
)


def find_guards(function: Callable[..., Any], arguments: Collection[Any]) -> Guards:
    search = _Search(function, arguments, set())
    # What the code only counts or logs in cannot reach the graph. That is known once all the code has been read.
    tallies = search.tallied - search.names
    return _Search(function, arguments, tallies).guards if tallies else search.guards


class _Owner(NamedTuple):
    """An object, class or module with attributes."""

    value: Any
    path: str
    tried: set[str]
    absent: set[str]  # names that it lacks, and that would change the trace if it gained them


class _Search:
    def __init__(self, function: Callable[..., Any], arguments: Collection[Any], tallies: set[str]) -> None:
        self.guards = Guards()
        self.names: set[str] = set()
        self.tallied: set[str] = set()
        self._tallies = tallies
        self._strings: set[str] = set()
        self._packages = {_package(inspect.unwrap(function))}
        self._seen: dict[int, Any] = {}
        self._watched_globals: set[tuple[int, str]] = set()
        self._owners: dict[int, _Owner] = {}
        self._queue = deque([(function, "function"), *((x, type(x).__name__) for x in arguments)])
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            wanted = self.names | self.tallied | (self._strings if "getattr" in self.names else set())
            for owner in self._owners.values():
                for name in sorted(self._attributes_to_follow(owner.value, wanted) - owner.tried):
                    owner.tried.add(name)
                    self._visit_attribute(owner, name)

    def _watch(self, path: str, fetch: Callable[[], Any], name: str = "", by_epoch: bool = False) -> None:
        guard = Guard(path, fetch)
        if name not in self._tallies or not _is_tally(guard.expected):
            (self.guards.every_epoch if by_epoch else self.guards.every_call).append(guard)
            self._queue.append((guard.expected, path))

    def _visit(self, x: Any, path: str) -> None:
        if isinstance(x, str):
            self._strings.add(x)
        if isinstance(x, (*ATOMS, Tensor, types.CodeType)) or x is _MISSING or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif _is_engines(type(x)) and hasattr(x, "__wrapped__"):
            self._queue.append((x.__wrapped__, path))  # a compiled function, whose cache is no concern of ours
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            self._queue += [(x.__self__, "self"), (getattr(x, "__func__", None), path)]
        elif isinstance(x, property | functools.partial | staticmethod | classmethod | functools.cached_property):
            self._queue += [(getattr(x, name, None), path) for name in ("fget", "func", "args", "keywords", "__func__")]
        elif isinstance(x, np.vectorize):
            self._queue.append((x.pyfunc, path))
        elif isinstance(x, weakref.ref):
            self._watch(path, x)
        elif isinstance(x, operator.attrgetter | operator.methodcaller):
            self.names.update(re.findall(r"\w+", repr(x)))
        elif isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
            with suppress(NotImplementedError):  # SystemRandom has no state
                self.guards.while_tracing.append(Guard(path, lambda: pickle.dumps(x), operator.eq))
        elif hasattr(type(x), "__array__") and not is_sparse(x) and not self._is_users(type(x)):
            self._visit_array(x, path)
        else:
            self._visit_contents(x, path)
            self._visit_object(x, path)

    def _visit_array(self, x: Any, path: str) -> None:
        # What cannot become an array cannot become a tensor.
        with suppress(TypeError, ValueError, RuntimeError):
            self.guards.contents.append(Guard(path, functools.partial(np.asarray, x), same_content, np.array))
        if isinstance(x, np.ndarray) and x.dtype == object:
            self._queue += [(item, path) for item in x.flat]
        if hasattr(type(x), "columns"):
            self.guards.contents.append(Guard(path, lambda: tuple(x.columns)))
        if hasattr(type(x), "index"):  # pandas never edits one in place
            self.guards.contents.append(Guard(path, lambda: x.index))
        if isinstance(x, np.ma.MaskedArray):
            self.guards.contents.append(Guard(path, lambda: np.ma.getmaskarray(x), same_content, np.array))

    def _visit_contents(self, x: Any, path: str) -> None:
        guards = self.guards.contents
        if isinstance(x, dict | types.MappingProxyType | UserDict | ChainMap):
            guards += [Guard(path, view, same_items, tuple) for view in (x.keys, x.values)]
            self._queue += [(part, f"{path}[{key!r}]") for key, item in x.items() for part in (key, item)]
        elif isinstance(x, list | tuple | deque | set | frozenset | _DICT_VIEWS):
            if not isinstance(x, tuple | frozenset):
                guards.append(Guard(path, lambda: x, same_items, tuple))
            self._queue += [(item, f"{path}[{i}]") for i, item in enumerate(x) if not isinstance(item, int | float)]
        elif isinstance(x, bytearray | array.array):
            guards.append(Guard(path, lambda: x, operator.eq, copy.copy))
        elif isinstance(x, np.ndarray):
            self._visit_array(x, path)

    def _visit_object(self, x: Any, path: str) -> None:
        if isinstance(x, types.ModuleType | type) and not self._is_users(x):
            return
        if isinstance(x, Watched):
            self._packages.add(_package(type(x)))
            # The engine calls the methods that its base classes declare.
            declared = (name for base in type(x).__mro__ if _is_engines(base) for name in vars(base))
            self.names.update(name for name in declared if not name.startswith("__"))
        if isinstance(x, type):
            self.names.update(getattr(x, "__match_args__", ()))  # `case Point(x, y)` reads these without naming them
            self._queue.append((getattr(x, "__init__", None), path))
        else:
            self._add_owner(x, path)
            self._queue.append((_namespace(x).get("__wrapped__"), path))
        for base in (x if isinstance(x, type) else type(x)).__mro__:
            if self._is_users(base):
                self._add_owner(base, base.__name__)

    def _add_owner(self, x: Any, path: str) -> None:
        if id(x) in self._owners or not (_has_namespace(x) or hasattr(type(x), "__slots__")):
            return
        owner = self._owners[id(x)] = _Owner(x, path, set(), set())
        own = _namespace(x)
        if isinstance(x, Watched):
            self.guards.every_epoch.append(Guard(path, own.keys, operator.eq, frozenset))
        elif _has_namespace(x):
            # Python makes each larger integer anew, so that identity would never hold.
            guards = self.guards.every_call if len(own) <= 256 else self.guards.contents
            guards = self.guards.every_epoch if _is_our_code(x) else guards
            guards.append(Guard(path, own.__len__, functools.partial(_may_grow, owner, self.names)))

    def _attributes_to_follow(self, x: Any, wanted: set[str]) -> set[str]:
        own = _namespace(x)
        if isinstance(x, type):
            return wanted | {name for name in own if _SPECIAL_METHOD.fullmatch(name) and callable(own[name])}
        if isinstance(x, Watched):
            return set(own) | (wanted if hasattr(type(x), "__slots__") else set())
        return wanted | set(own) | set(getattr(type(x), "__slots__", ())) if _reads_all(x, self.names) else wanted

    def _visit_attribute(self, owner: _Owner, name: str) -> None:
        x, own, path = owner.value, _namespace(owner.value), f"{owner.path}.{name}"
        tally = "" if _is_engines(type(x)) else name  # the engine's own code may read it
        if name == "__dict__" or name == "__class__":
            return
        if name in own:
            self._watch(
                path, functools.partial(own.get, name, _MISSING), tally, isinstance(x, Watched) or _is_our_code(x)
            )
        elif not isinstance(x, type) and isinstance(getattr(type(x), name, None), types.MemberDescriptorType):
            self._watch(path, functools.partial(getattr, x, name, _MISSING), tally)
        else:
            owner.absent.add(name)

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if not self._is_users(function):
            # A library's wrapper, such as the result of `grad`, may hold the user's function.
            contents = [_contents(cell) for cell in cells.values()]
            self._queue += [(x, "function") for x in (*contents, getattr(function, "__wrapped__", None)) if callable(x)]
            self._queue.append((getattr(function, "registry", None), "function"))  # of functools.singledispatch
            return
        found, space = names_in(function.__code__), function.__globals__
        self.names |= found.used
        self.tallied |= found.tallied
        # A notebook's autoreload swaps the code of a function in place.
        self._watch(function.__name__, functools.partial(getattr, function, "__code__"), "", _is_our_code(function))
        for name in sorted(found.globals):
            if (id(space), name) not in self._watched_globals:
                self._watched_globals.add((id(space), name))
                self._watch(name, functools.partial(space.get, name, _MISSING), name, _is_our_code(function))
        for name, cell in cells.items():
            self._watch(name, functools.partial(_contents, cell), name)
        for name in sorted(found.imported):
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, space.get("__package__"))
                for module in {name, name.partition(".")[0]}:
                    self._watch(module, functools.partial(sys.modules.get, module))
        self._queue += [(function.__defaults__, "default"), (function.__kwdefaults__, "default")]
        if set(vars(function)) - {"__wrapped__"}:
            self._add_owner(function, function.__name__)

    def _is_users(self, x: Any) -> bool:
        """Whether a function, class or module is the user's, as against the engine's, Python's or a library's."""
        if _is_engines(x):
            return False
        file = getattr(sys.modules.get(_module_name(x)), "__file__", None)
        if _package(x) in sys.stdlib_module_names:
            return bool(file and not file.startswith(_LIBRARY_FOLDERS))
        installed = file and (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file)
        return not installed or _package(x) in self._packages


def _reads_all(x: Any, names: set[str]) -> bool:
    """Whether code that does not name them may use the attributes of `x`."""
    if isinstance(x, type | types.ModuleType):
        return False
    kind = type(x)
    unread = _is_engines(kind) or hasattr(kind, "tocoo") or hasattr(kind, "__getattr__")
    return unread or not _READS_EVERY_ATTRIBUTE.isdisjoint(names)


def _may_grow(owner: _Owner, names: set[str], size: int, old_size: int) -> bool:
    """Whether no code reads any attribute that `owner` has gained."""
    return size == old_size or not (_reads_all(owner.value, names) or owner.absent & _namespace(owner.value).keys())


def _is_tally(x: Any) -> bool:
    if isinstance(x, list | deque | dict):
        return not any(isinstance(item, Variable) for item in (x.values() if isinstance(x, dict) else x))
    return isinstance(x, int | float)


def _has_namespace(x: Any) -> bool:
    return type(x).__dictoffset__ != 0  # hasattr would run a user's __getattr__


def _namespace(x: Any) -> Mapping[str, Any]:
    return vars(x) if _has_namespace(x) or isinstance(x, threading.local) else {}


def _module_name(x: Any) -> str:
    if isinstance(x, types.FunctionType):
        return x.__globals__.get("__name__") or ""  # functools.wraps overwrites __module__
    return (x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)) or ""


def _package(x: Any) -> str:
    return _module_name(x).partition(".")[0]


def _is_engines(x: Any) -> bool:
    return _package(x) == "graphdl" and not _module_name(x).startswith("graphdl.models")


def _is_our_code(x: Any) -> bool:
    """Whether `x` is a function, class or module of graphdl.models, which nobody edits while it runs."""
    return isinstance(x, types.FunctionType | type | types.ModuleType) and _package(x) == "graphdl"


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
