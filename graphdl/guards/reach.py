"""Finds what the code that runs can read, and puts a guard on each part of it.

Just before a piece of code first runs, we follow the globals and cells that it names, the items of containers, and,
on every object reached so far, the attributes that it names. So each guard holds the value from before the trace.
"""

from __future__ import annotations

import functools
import gc
import io
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core import Tensor, Variable
from ..state import Watched, namespace_of
from . import contents, trust
from .bytecode import Names, names_in
from .guard import MISSING, Guard

GIVEN, UNNAMED = "<given>", "<unnamed>"
"""Stand for the name of what was passed in, and of what only trusted code can get at."""


class Opaque(NamedTuple):
    """An object whose state no guard can see. It matters if the code reads `name`."""

    value: Any
    path: str
    name: str


@dataclass
class _Owner:
    """An object, class or module with attributes."""

    value: Any
    path: str
    tried: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)  # names that it lacks, and that would matter if it gained them
    is_read_whole: bool = False

    def gained_nothing(self, size: int, old_size: int) -> bool:
        """Whether no code reads any attribute that it has gained."""
        return size == old_size or (not self.is_read_whole and self.absent.isdisjoint(_namespace(self.value)))


class Reach:
    def __init__(self, roots: Iterable[tuple[Any, str]]) -> None:
        self.every_call: list[Guard] = []
        self.every_epoch: list[Guard] = []  # on what cannot change unless the clock moves
        self.on_draws: list[Guard] = []  # these matter only during the trace, like the next
        self.on_cache_misses: list[Guard] = []
        self.opaque: list[Opaque] = []
        self.variables: list[Variable] = []
        self.reads_unnamed = False  # whether some code may read attributes that it does not name

        self._read, self._written, self._strings = {GIVEN}, set[str](), set[str]()
        self._seen: dict[int, tuple[Any, set[str]]] = {}  # each object, with the names by which it was reached
        self._owners: dict[int, _Owner] = {}
        self._guarded_globals: set[tuple[int, str]] = set()
        self._waiting: dict[int, list[tuple[types.FunctionType, str]]] = defaultdict(list)  # by code, until it runs
        self._known: set[int] = set()  # the code whose cells can be found, or are made during the trace
        self._running: set[int] = set()
        self._queue = deque((x, path, GIVEN) for x, path in roots)
        self._follow()

    def knows(self, code: types.CodeType) -> bool:
        return id(code) in self._known

    def enter(self, code: types.CodeType, space: dict[str, Any], vouched: bool) -> Names:
        """Guard what `code` can read. If the user has `vouched` for it, that is its arguments and any modules."""
        names = names_in(code)
        self._read.update(names.read)
        self._written |= names.written
        self._note_strings(names.strings)
        self.reads_unnamed |= names.reads_unnamed
        self._known.update(id(x) for x in code.co_consts if isinstance(x, types.CodeType))

        for name in sorted(names.globals):
            is_wanted = not vouched or isinstance(space.get(name), Watched)
            if is_wanted and (id(space), name) not in self._guarded_globals:
                self._guarded_globals.add((id(space), name))
                self._guard(name, functools.partial(space.get, name, MISSING), name, _is_settled(space))
        for name in () if vouched else _modules_imported(names, space):
            self._guard(name, functools.partial(sys.modules.get, name), UNNAMED)
        if not vouched:
            self._running.add(id(code))
        for function, method_name in self._waiting[id(code)]:
            self._enter_function(function, method_name, vouched)
        self._follow()
        return names

    def read_every_attribute(self) -> None:
        if not self.reads_unnamed:
            self.reads_unnamed = True
            self._follow()

    def matters(self, guard: Guard) -> bool:
        """False for what the code only counts or logs in, which cannot reach the graph."""
        only_written = self._written - self._read
        if self.reads_unnamed or not guard.names or not only_written.issuperset(guard.names):
            return True
        values = guard.expected if guard.is_copy else [guard.expected]
        return not all(_is_tally(x) for x in values)

    def _guard(self, path: str, fetch: Callable[[], Any], name: str, by_epoch: bool = False) -> None:
        guard = Guard(path, fetch, names=[name])
        (self.every_epoch if by_epoch else self.every_call).append(guard)
        self._queue.append((guard.expected, path, name))

    def _note_strings(self, strings: Iterable[str]) -> None:
        for text in strings:
            self._strings.add(text)
            for fields in re.findall(r"\{\w*((?:\.\w+|\[\w+\])+)", text):  # as in "{0.rate}".format(settings)
                self._strings.update(re.findall(r"\w+", fields))

    def _follow(self) -> None:
        while True:
            while self._queue:
                self._visit(*self._queue.popleft())
            named = self._read | self._written | self._strings
            for owner in self._owners.values():
                owner.is_read_whole = self._reads_all(owner.value)
                for name in sorted(self._attributes_to_follow(owner, named) - owner.tried):
                    owner.tried.add(name)
                    self._visit_attribute(owner, name)
            if not self._queue:
                return

    def _visit(self, x: Any, path: str, name: str) -> None:
        kind = type(x)
        if kind is str and len(x) < 200:
            self._note_strings([x])
        if kind is Variable:
            self.variables.append(x)
        if issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self._guard(f"{path}.level", x.getEffectiveLevel, UNNAMED)
            return
        if x is MISSING or _is_inert(x):
            return
        if id(x) in self._seen:
            self._seen[id(x)][1].add(name)
            return
        names = {name}
        self._seen[id(x)] = x, names

        if kind is types.FunctionType:
            self._visit_function(x, path)
        elif issubclass(kind, type | types.ModuleType) or x is sys.modules:
            self._visit_namespace(x, path)
        elif kind is types.BuiltinFunctionType:  # its calls are watched
            self._queue.append((x.__self__ if not isinstance(x.__self__, types.ModuleType) else None, path, name))
        elif issubclass(kind, trust.HOLDERS):
            self._visit_holder(x, path, name)
        elif issubclass(kind, weakref.ref):
            self._guard(path, x, name)
        elif kind is contents.CACHED_FUNCTION:
            self.on_cache_misses.append(Guard(path, lambda: x.cache_info().misses, operator.eq, names=names))
            self._add(contents.of_cache(x, path), name)
        elif issubclass(kind, contents.GENERATORS):
            self.on_draws.append(contents.on_draws(x, path, names))
        elif trust.is_engines(kind.__module__) and "__wrapped__" in _namespace(x):
            self._queue.append((x.__wrapped__, path, name))  # a compiled function, whose cache is no concern of ours
        elif _is_array(kind):
            self._visit_array(x, path, name)
        elif trust.has_hidden_state(kind):
            self._visit_opaque(x, path, name)
        else:
            self._add(contents.of_container(x, path, names), name)
            self._add_owner(x, path)
            self._queue.append((kind, kind.__name__, UNNAMED))

    def _add(self, found: contents.Contents, name: str) -> None:
        self.every_call += found.guards
        self._queue += [(item, path, name) for item, path in found.items]

    def _visit_opaque(self, x: Any, path: str, name: str) -> None:
        del self._seen[id(x)]  # each name for it counts
        if not trust.is_trusted(type(x).__module__) or isinstance(x, Iterator):
            self.opaque.append(Opaque(x, path, name))

    def _visit_array(self, x: Any, path: str, name: str) -> None:
        try:
            self._add(contents.of_array(x, path), name)
        except (TypeError, ValueError, RuntimeError):
            self._visit_opaque(x, path, name)
        if not type(x).__module__.startswith(("numpy", "pandas")):
            self._add_owner(x, path)

    def _visit_holder(self, x: Any, path: str, name: str) -> None:
        if isinstance(x, operator.attrgetter | operator.methodcaller):
            self._note_strings(re.findall(r"\w+", repr(x)))
        for part in gc.get_referents(x):
            # A native function that native code calls goes unwatched.
            if isinstance(part, types.BuiltinFunctionType) and not trust.is_harmless_call(part):
                self.opaque.append(Opaque(part, path, name))
            self._queue.append((part, "self" if part is getattr(x, "__self__", MISSING) else path, name))

    def _visit_namespace(self, x: Any, path: str) -> None:
        """A module or a class."""
        if not isinstance(x, type):
            if not trust.is_trusted_native(getattr(x, "__name__", None)):
                self._add_owner(x, path)
            return
        self._queue += [(base, base.__name__, UNNAMED) for base in (*x.__mro__[1:], type(x))]
        if trust.is_engines(x.__module__):
            self._read.update(_attributes_read_by(x))
        elif not trust.is_trusted_native(x.__module__):
            self._add_owner(x, x.__name__)
            self._note_strings(getattr(x, "__match_args__", ()))  # `case Point(x, y)` reads these unnamed
            for method_name, member in vars(x).items():
                for function in _functions_in(member):
                    self._await(function, method_name)

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        if vars(function):
            self._add_owner(function, path)
            self._queue.append((vars(function).get("__wrapped__"), path, UNNAMED))
        if not trust.is_trusted(function.__globals__.get("__name__")):
            self._await(function, "")
            return
        # A wrapper, such as the result of `grad`, may hold the user's function.
        held = [*map(_cell_contents, function.__closure__ or ()), vars(function).get("registry")]
        self._queue += [(x, path, UNNAMED) for x in held if callable(x) or isinstance(x, types.MappingProxyType)]

    def _await(self, function: types.FunctionType, method_name: str) -> None:
        """Nothing of a function is guarded until it runs."""
        code = id(function.__code__)
        self._known.add(code)
        if (function, method_name) not in self._waiting[code]:
            self._waiting[code].append((function, method_name))
            if code in self._running:
                self._enter_function(function, method_name, vouched=False)

    def _enter_function(self, function: types.FunctionType, method_name: str, vouched: bool) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if not vouched or isinstance(_cell_contents(cell), Watched):
                self._guard(name, functools.partial(_cell_contents, cell), name)
        if not vouched:
            self._read.add(method_name)  # Python and the engine call methods that no code names
            # A notebook's autoreload swaps the code of a function in place.
            fetch = functools.partial(getattr, function, "__code__")
            self._guard(function.__name__, fetch, UNNAMED, _is_settled(function.__globals__))
            self._queue += [(x, "a default", GIVEN) for x in (function.__defaults__, function.__kwdefaults__)]

    def _add_owner(self, x: Any, path: str) -> None:
        if id(x) in self._owners or not (_has_namespace(x) or hasattr(type(x), "__slots__")):
            return
        owner = self._owners[id(x)] = _Owner(x, path)
        own = _namespace(x)
        if isinstance(x, Watched):
            self.every_epoch.append(Guard(path, own.keys, operator.eq, frozenset))
        elif _has_namespace(x):
            guards = self.every_epoch if _is_settled(x) else self.every_call
            guards.append(Guard(path, own.__len__, owner.gained_nothing))
            if not isinstance(x, type | types.ModuleType | threading.local) and x is not sys.modules:
                guards.append(Guard(path, functools.partial(vars, x)))

    def _reads_all(self, x: Any) -> bool:
        if isinstance(x, type | types.ModuleType | types.FunctionType) or x is sys.modules:
            return False
        return self.reads_unnamed or any(
            trust.is_trusted(base.__module__) for base in type(x).__mro__ if _has_code(base)
        )

    def _attributes_to_follow(self, owner: _Owner, named: set[str]) -> set[str]:
        x, own = owner.value, _namespace(owner.value)
        if x is sys.modules:
            return self._strings
        if owner.is_read_whole:
            return {name for name in (*own, *_slots(type(x))) if isinstance(name, str)}
        if self.reads_unnamed:  # a class or a module, of which settings are worth guarding
            return named | {name for name, value in own.items() if type(value) in trust.VALUES and name[:2] != "__"}
        return named

    def _visit_attribute(self, owner: _Owner, name: str) -> None:
        x, own, path = owner.value, _namespace(owner.value), f"{owner.path}.{name}"
        if name in ("__dict__", "__class__", "__weakref__", "__builtins__"):
            return
        if trust.is_trusted(type(x).__module__):
            self._read.add(name)
        if isinstance(x, threading.local) or name in _slots(type(x)):
            self._guard(path, functools.partial(_slot_contents, x, name), name)
        elif name in own:
            by_epoch = isinstance(x, Watched) or _is_settled(x)
            self._guard(path, functools.partial(own.get, name, MISSING), name, by_epoch)
        else:
            owner.absent.add(name)


def _is_inert(x: Any) -> bool:
    kind = type(x)
    if kind in trust.VALUES or issubclass(kind, (*trust.INERT, Tensor)):
        return True
    if issubclass(kind, io.IOBase):
        return x is sys.stdout or x is sys.stderr or x.closed or not x.readable()
    return issubclass(kind, trust.VALUES) and not kind.__dictoffset__


def _is_array(kind: type) -> bool:
    """Whether it is an array whose data can be compared, and whose other state cannot or need not be."""
    if not hasattr(kind, "__array__") or issubclass(kind, Iterator) or trust.is_engines(kind.__module__):
        return False
    return trust.has_hidden_state(kind) or kind.__module__.startswith("pandas")


def _is_tally(x: Any) -> bool:
    if isinstance(x, Tensor):
        return not isinstance(x, Variable)
    return x is MISSING or isinstance(x, (*trust.VALUES, list, deque, dict, tuple))


def _is_settled(x: Any) -> bool:
    """Whether `x` is a class or module of graphdl.models, or the globals of one."""
    if isinstance(x, type):
        return trust.is_models(x.__module__)
    space = vars(x) if isinstance(x, types.ModuleType) else x
    return type(space) is dict and trust.is_models(space.get("__name__"))


def _modules_imported(names: Names, space: dict[str, Any]) -> Iterator[str]:
    """All that its import statements may mean, relative ones included."""
    packages = (space.get("__package__") or "").split(".")
    for name in sorted(names.imported):
        yield from {name, name.partition(".")[0]} - {""}
        for depth in range(1, len(packages) + 1):
            if (relative := ".".join([*packages[:depth], name]).strip(".")) in sys.modules:
                yield relative


def _functions_in(member: Any) -> Iterator[types.FunctionType]:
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
            pending += [_namespace(x).get(name) for name in ("__wrapped__", "func")]


def _has_code(kind: type) -> bool:
    """Whether `kind` is more than a marker, such as ABC or Generic."""
    return kind.__module__ not in ("abc", "typing")


@functools.cache
def _attributes_read_by(kind: type) -> set[str]:
    """What the methods of one of the engine's classes name."""
    functions = [x for x in vars(kind).values() if isinstance(x, types.FunctionType)]
    return {name for function in functions for name in function.__code__.co_names}


def _slots(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in classes for name, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)]


def _slot_contents(x: Any, name: str) -> Any:
    try:
        return (threading.local if isinstance(x, threading.local) else object).__getattribute__(x, name)
    except AttributeError:
        return MISSING


def _has_namespace(x: Any) -> bool:
    return type(x).__dictoffset__ != 0 or isinstance(x, threading.local) or x is sys.modules


def _namespace(x: Any) -> Mapping[str, Any]:
    if x is sys.modules:
        return x
    if isinstance(x, Watched):
        return namespace_of(x)
    return vars(x) if _has_namespace(x) else {}


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
