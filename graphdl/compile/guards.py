"""Guards: the Python values that a trace may have read, to be compared before its program is used again.

Starting from the function, we follow the globals and cells that its bytecode names, the items of containers, and,
on every object reached, the attributes whose names occur in the user's code reached so far.
"""

from __future__ import annotations

import functools
import inspect
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..ops.sparse import is_sparse
from ..state import Watched, clock
from ..tensor import Tensor
from .bytecode import names_in

_MISSING = object()
_ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# Methods that Python or the engine calls without the user's code naming them.
_IMPLICIT = {"__call__", "__enter__", "__getattr__", "__getitem__", "__iter__", "__len__", "__matmul__", "__mul__"}


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, np.ndarray):
        return _same_content(now, then)
    return isinstance(now, _ATOMS) and repr(now) == repr(then)


def _same_content(now: np.ndarray, then: np.ndarray) -> bool:
    if now.shape != then.shape or now.dtype != then.dtype:
        return False
    if now.size < 4096 or now.dtype.kind not in "fiub" or now.itemsize > 8:
        return now.tobytes() == then.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), then.view(f"u{now.itemsize}"))


def _same_items(now: Any, then: Any) -> bool:
    return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_same, now, then)))


class Guard:
    """Holds while `fetch()` gives what it gave at first."""

    __slots__ = ("compare", "expected", "fetch", "keep", "path")

    def __init__(
        self, path: str, fetch: Callable[[], Any], compare: Callable[[Any, Any], bool] = _same, keep: Any = None
    ) -> None:
        self.path, self.fetch, self.compare, self.keep = path, fetch, compare, keep
        self.refresh()

    def refresh(self) -> None:
        self.expected = self.keep(self.fetch()) if self.keep else self.fetch()

    def holds(self) -> bool:
        return self.compare(self.fetch(), self.expected)


class Guards:
    """The guards of one trace. Made before it, so that a function that changes what it reads is traced anew."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self.every_call: list[Guard] = []
        self.every_epoch: list[Guard] = []  # these cannot fail unless the clock has moved
        self._epoch = -1
        self._tallies = _Search(self, function, arguments).tallies

    def after_tracing(self) -> None:
        """Accept what the function did to names that it only counts or logs in: they cannot reach the graph."""
        for guard in self.every_call + self.every_epoch:
            if guard.path.rpartition(".")[2].partition("[")[0] in self._tallies:
                guard.refresh()

    def failed(self) -> str | None:
        """The path of a guard that no longer holds, if there is one."""
        for guard in self.every_call:
            now = guard.fetch()
            if now is not guard.expected and not guard.compare(now, guard.expected):
                return guard.path
        epoch = clock.epoch
        if epoch != self._epoch:
            for guard in self.every_epoch:
                if not guard.holds():
                    return guard.path
            self._epoch = epoch
        return None


class _Search:
    def __init__(self, guards: Guards, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self._guards = guards
        self._names, self._tallied = set(_IMPLICIT), set[str]()
        self._packages = {_package(inspect.unwrap(function))}
        self._seen: dict[int, Any] = {}
        self._owners: list[tuple[Any, str, set[str]]] = []  # objects with attributes, and the names tried on each
        self._queue = deque([(function, "function"), *((x, type(x).__name__) for x in arguments)])
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for owner, path, tried in self._owners:
                for name in sorted((self._names | self._tallied) - tried):
                    tried.add(name)
                    self._visit_attribute(owner, name, f"{path}.{name}")
        self.tallies = self._tallied - self._names

    def _watch(self, path: str, fetch: Callable[[], Any], by_epoch: bool = False) -> None:
        guard = Guard(path, fetch)
        (self._guards.every_epoch if by_epoch else self._guards.every_call).append(guard)
        self._queue.append((guard.expected, path))

    def _visit(self, x: Any, path: str) -> None:
        if isinstance(x, (*_ATOMS, Tensor)) or x is _MISSING or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        fast = self._guards.every_call
        if isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif _is_engines(type(x)) and hasattr(x, "__wrapped__"):
            self._queue.append((x.__wrapped__, path))  # a compiled function, whose cache is no concern of ours
        elif isinstance(x, types.MethodType):
            self._queue += [(x.__self__, "self"), (x.__func__, path)]
        elif isinstance(x, property | functools.partial | staticmethod | classmethod | functools.cached_property):
            parts = [getattr(x, name, None) for name in ("fget", "func", "args", "keywords", "__func__")]
            self._queue += [(part, path) for part in parts]
        elif isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
            fast.append(Guard(path, lambda: pickle.dumps(x)))
        elif hasattr(type(x), "__array__") and not is_sparse(x):
            fast.append(Guard(path, lambda: np.asarray(x), _same_content, np.array))
        elif isinstance(x, set | bytearray):
            fast.append(Guard(path, lambda: x, operator.eq, type(x)))
        else:
            self._visit_container(x, path)
            self._visit_object(x, path)

    def _visit_container(self, x: Any, path: str) -> None:
        fast = self._guards.every_call
        if isinstance(x, dict | types.MappingProxyType):
            fast += [Guard(path, view, _same_items, tuple) for view in (x.keys, x.values)]
            self._queue += [(item, f"{path}[{key!r}]".replace(".", ",")) for key, item in x.items()]
        elif isinstance(x, list | tuple | deque):
            if not isinstance(x, tuple):
                fast.append(Guard(path, lambda: x, _same_items, tuple))
            self._queue += [(item, f"{path}[{i}]") for i, item in enumerate(x) if not isinstance(item, _ATOMS)]

    def _visit_object(self, x: Any, path: str) -> None:
        if type(x) in (dict, list, tuple) or (isinstance(x, types.ModuleType | type) and not self._is_users(x)):
            return
        tried: set[str] = set()
        if isinstance(x, Watched):
            self._packages.add(_package(type(x)))
            self._guards.every_epoch.append(Guard(path, vars(x).__len__))
            # The engine calls the methods that its base classes declare.
            self._names.update(name for base in type(x).__mro__ if not self._is_users(base) for name in vars(base))
            self._names -= {"__init__", "__repr__"}
        if isinstance(x, type):
            self._queue.append((getattr(x, "__init__", None), path))
        elif (
            isinstance(x, Watched)
            or hasattr(type(x), "tocoo")
            or hasattr(type(x), "__getattr__")
            or _is_engines(type(x))
        ):
            # Code that we do not read may use any attribute of these.
            tried = set(getattr(x, "__dict__", ()))
            for name in sorted(tried):
                self._visit_attribute(x, name, f"{path}.{name}")
        self._queue.append((inspect.getattr_static(x, "__wrapped__", None), path))
        self._owners.append((x, path, tried))

    def _visit_attribute(self, owner: Any, name: str, path: str) -> None:
        own = getattr(owner, "__dict__", {})
        if name in own:
            self._watch(path, functools.partial(own.get, name, _MISSING), by_epoch=isinstance(owner, Watched))
            return
        kind = owner if isinstance(owner, type) else type(owner)
        base = next((base for base in kind.__mro__ if name in vars(base)), None)
        if base is None:
            return
        if isinstance(vars(base)[name], types.MemberDescriptorType):
            self._watch(path, lambda: getattr(owner, name, _MISSING))
        elif self._is_users(base):
            inherited = vars(base)
            is_method = isinstance(owner, Watched) and callable(inherited[name])
            self._watch(path, lambda: own.get(name, vars(kind).get(name, inherited.get(name))), by_epoch=is_method)

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if not self._is_users(function):
            # A library's wrapper, such as the result of `grad`, may hold the user's function.
            contents = [_contents(cell) for cell in cells.values()]
            self._queue += [(x, "function") for x in (*contents, getattr(function, "__wrapped__", None)) if callable(x)]
            return
        found = names_in(function.__code__)
        self._names |= found.used
        self._tallied |= found.tallied
        for name in found.globals:
            if name in function.__globals__:
                self._watch(name, functools.partial(function.__globals__.get, name, _MISSING))
        for name, cell in cells.items():
            self._watch(name, functools.partial(_contents, cell))
        self._queue += [(sys.modules.get(name), name) for name in found.imported]
        self._queue += [(function.__defaults__, "default"), (function.__kwdefaults__, "default")]
        if set(vars(function)) - {"__wrapped__"}:
            self._owners.append((function, function.__name__, set()))

    def _is_users(self, x: Any) -> bool:
        """Whether a function, class or module is the user's, as against the engine's, Python's or a library's."""
        if _is_engines(x):
            return False
        file = getattr(sys.modules.get(_module_name(x)), "__file__", None)
        if _package(x) in sys.stdlib_module_names:
            return bool(file and not file.startswith(_LIBRARY_FOLDERS))
        installed = file and (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file)
        return not installed or _package(x) in self._packages


def _module_name(x: Any) -> str:
    return (x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)) or ""


def _package(x: Any) -> str:
    return _module_name(x).partition(".")[0]


def _is_engines(x: Any) -> bool:
    return _package(x) == "graphdl" and not _module_name(x).startswith("graphdl.models")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
