"""Finds what the code that runs can read, and puts a guard on each part of it.

Just before a piece of code first runs, we follow the globals and cells that it names, the items of containers, and,
on every object reached so far, the attributes that it names. So each guard holds the value from before the trace.
"""

from __future__ import annotations

import builtins
import functools
import gc
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core import Tensor, Variable
from ..state import Watched
from . import contents, objects, trust
from .bytecode import Names, names_in
from .guard import MISSING, Guard
from .usage import GIVEN, UNNAMED, Usage

MOST_GUARDS = 20_000
_LONGEST_PATH = 120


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
        return size == old_size or (not self.is_read_whole and self.absent.isdisjoint(objects.namespace(self.value)))


class Reach:
    def __init__(self, roots: Iterable[tuple[Any, str]]) -> None:
        self.every_call: list[Guard] = []
        self.every_epoch: list[Guard] = []  # on what cannot change unless the clock moves
        self.on_draws: list[Guard] = []  # these matter only during the trace, like the next
        self.on_cache_misses: list[Guard] = []
        self.opaque: list[Opaque] = []
        self.variables: list[Variable] = []
        self.is_futile = False  # whether no guards can serve anyway, so that the search may stop
        self.usage = Usage()

        self._seen: dict[int, tuple[Any, set[str]]] = {}  # each object, with the names by which it was reached
        self._owners: dict[int, _Owner] = {}
        self._unfollowed: list[_Owner] = []
        self._guarded_globals: set[tuple[int, str]] = set()
        self._waiting: dict[int, list[tuple[types.FunctionType, str]]] = defaultdict(list)  # by code, until it runs
        self._known: set[int] = set()  # the code whose cells can be found, or are made during the trace
        self._running: set[int] = set()
        self._optional_imports: dict[int, list[tuple[str, str]]] = defaultdict(list)  # by code, until they have run
        self._queue = deque((x, path, GIVEN) for x, path in roots)
        self._follow()

    @property
    def is_too_large(self) -> bool:
        """Whether the search has given up, since so many guards would cost a call more than compiling saves."""
        return len(self.every_call) > MOST_GUARDS

    def knows(self, code: types.CodeType) -> bool:
        return id(code) in self._known

    def enter(self, code: types.CodeType, space: dict[str, Any], vouched: bool) -> Names:
        """Guard what `code` can read. If the user has `vouched` for it, that is its arguments and any modules."""
        names = names_in(code)
        self.usage.note(names)
        self._known.update(id(x) for x in code.co_consts if isinstance(x, types.CodeType))

        for name in sorted(names.globals):
            is_wanted = not vouched or isinstance(space.get(name), Watched)
            if is_wanted and (id(space), name) not in self._guarded_globals:
                self._guarded_globals.add((id(space), name))
                self._guard(name, functools.partial(space.get, name, MISSING), name, objects.is_settled(space))
                if name not in space and objects.is_data(getattr(builtins, name, len)):
                    self._guard(name, functools.partial(vars(builtins).get, name, MISSING), name)
        # A library names all the others that it can work with, and uses few of them. Their names would pass for ours.
        is_library = code.co_filename.startswith(trust.LIBRARY_FOLDERS)
        self.usage.looks_up_modules |= "modules" in names.read and not is_library
        for module, local in () if vouched else sorted(names.imported, key=str):
            if is_library and local and not names.written:
                self._optional_imports[id(code)].append((module, local))
            else:
                self._guard_import(module, space)
        if not vouched:
            self._running.add(id(code))
        for function, method_name in self._waiting[id(code)]:
            self._enter_function(function, method_name, vouched)
        self._follow()
        return names

    def follow_imports(self, frame: types.FrameType) -> bool:
        """Guard the optional imports that `frame` has run by now, and say whether there were any."""
        if not (waiting := self._optional_imports.get(id(frame.f_code))):
            return False
        done = [(module, local) for module, local in waiting if local in frame.f_locals]
        for module, local in done:
            waiting.remove((module, local))
            self._guard_import(module, frame.f_globals)
            self._follow()
        return bool(done)

    def _guard_import(self, module: str, space: dict[str, Any]) -> None:
        for name in objects.modules_imported(module, space):
            self._guard(name, functools.partial(sys.modules.get, name), UNNAMED)

    def open(self, x: Any) -> None:
        """Some code may read any attribute of `x`."""
        if id(x) not in self.usage.opened:
            self.usage.opened |= {id(part): part for part in (x, *(x if isinstance(x, type) else type(x)).__mro__)}
            self._follow()

    def read_every_attribute(self) -> None:
        if not self.usage.reads_unnamed:
            self.usage.reads_unnamed = True
            self._follow()

    def _guard(self, path: str, fetch: Callable[[], Any], name: str, by_epoch: bool = False) -> None:
        guard = Guard(path, fetch, names=[name])
        (self.every_epoch if by_epoch else self.every_call).append(guard)
        self._queue.append((guard.expected, path, name))

    def _follow(self) -> None:
        """Visit what is queued, and the attributes that any code names, until there is nothing new."""
        usage, followed = self.usage, None
        while not self.is_futile and followed != usage.size:
            followed, named = usage.size, usage.read | usage.written | usage.strings
            self._unfollowed = list(self._owners.values())
            while (self._queue or self._unfollowed) and not self.is_too_large:
                if self._queue:
                    x, path, name = self._queue.popleft()
                    self._visit(x, path[-_LONGEST_PATH:], name)
                else:
                    self._visit_attributes(self._unfollowed.pop(), named)

    def _visit_attributes(self, owner: _Owner, named: set[str]) -> None:
        owner.is_read_whole = self.usage.reads_all(owner.value)
        for name in sorted(self.usage.attributes_to_follow(owner.value, named) - owner.tried):
            owner.tried.add(name)
            self._visit_attribute(owner, name)

    def _visit(self, x: Any, path: str, name: str) -> None:
        kind = type(x)
        if kind is str and len(x) < 200:
            self.usage.note_strings([x])
        if issubclass(kind, Variable):
            self.variables.append(x)
        if issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self._guard(f"{path}.level", x.getEffectiveLevel, UNNAMED)
            return
        if issubclass(kind, Tensor) and kind.__dictoffset__:  # a user's subclass
            self._add_owner(x, path)
        if x is MISSING or objects.is_inert(x):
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
        elif objects.is_compiled(x):
            self._queue.append((x.__wrapped__, path, name))  # a compiled function, whose cache is no concern of ours
            self._add_owner(x, path)
        elif objects.is_array(kind):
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
            self.usage.note_strings(re.findall(r"\w+", repr(x)))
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
            self.usage.read_by_engine |= objects.attributes_read_by(x)
        elif not trust.is_trusted_native(x.__module__):
            self._add_owner(x, x.__name__)
            self.usage.note_strings(getattr(x, "__match_args__", ()))  # `case Point(x, y)` reads these unnamed
            for method_name, member in vars(x).items():
                for function in objects.functions_in(member):
                    self._await(function, method_name)

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        if vars(function):
            self._add_owner(function, path)
            self._queue.append((vars(function).get("__wrapped__"), path, UNNAMED))
        if not trust.is_trusted(function.__globals__.get("__name__")):
            self._await(function, "")
            return
        # A wrapper, such as the result of `grad`, may hold the user's function.
        held = [*map(objects.cell_contents, function.__closure__ or ()), vars(function).get("registry")]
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
            if not vouched or isinstance(objects.cell_contents(cell), Watched):
                self._guard(name, functools.partial(objects.cell_contents, cell), name)
        if not vouched:
            self.usage.called.add(method_name)  # Python and the engine call methods that no code names
            # A notebook's autoreload swaps the code of a function in place.
            fetch = functools.partial(getattr, function, "__code__")
            self._guard(function.__name__, fetch, UNNAMED, objects.is_settled(function.__globals__))
            self._queue += [
                (x, f"a default of {function.__name__}", GIVEN)
                for x in (function.__defaults__, function.__kwdefaults__)
            ]

    def _add_owner(self, x: Any, path: str) -> None:
        if id(x) in self._owners or not (objects.has_namespace(x) or hasattr(type(x), "__slots__")):
            return
        owner = self._owners[id(x)] = _Owner(x, path)
        self._unfollowed.append(owner)
        own = objects.namespace(x)
        if objects.moves_the_clock(x):
            self.every_epoch.append(Guard(path, own.keys, operator.eq, frozenset))
        elif objects.has_namespace(x):
            guards = self.every_epoch if objects.is_settled(x) else self.every_call
            guards.append(Guard(path, own.__len__, owner.gained_nothing))
            if not isinstance(x, type | types.ModuleType | threading.local | Watched) and x is not sys.modules:
                guards.append(Guard(path, functools.partial(object.__getattribute__, x, "__dict__")))

    def _visit_attribute(self, owner: _Owner, name: str) -> None:
        x, own, path = owner.value, objects.namespace(owner.value), f"{owner.path}.{name}"
        if name in ("__dict__", "__class__", "__weakref__", "__builtins__"):
            return
        if trust.is_trusted(type(x).__module__) and (name in own or name in objects.slots(type(x))):
            self.usage.read.add(name)
        if isinstance(x, threading.local) or name in objects.slots(type(x)):
            self._guard(path, functools.partial(objects.slot_contents, x, name), name)
        elif name in own:
            by_epoch = objects.moves_the_clock(x) or objects.is_settled(x)
            self._guard(path, functools.partial(own.get, name, MISSING), name, by_epoch)
        else:
            owner.absent.add(name)
            return
        self.usage.attributes.add(name)
