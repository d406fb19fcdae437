"""How all the code that has run so far uses names. That decides which attributes need a guard."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from . import objects, trust
from .bytecode import Names
from .guard import Guard

GIVEN, UNNAMED = "<given>", "<unnamed>"
"""Stand for the name of what was passed in, and of what only trusted code can get at."""


class Usage:
    """Names are pooled: one that any code reads counts as read on every object."""

    def __init__(self) -> None:
        self.read, self.written, self.called, self.strings = {GIVEN}, set[str](), set[str](), set[str]()
        self.read_by_engine: set[str] = set()  # on its own kinds of object, in methods that run unwatched
        self.attributes: set[str] = set()  # the names under which objects, classes or modules hold something
        self.opened: dict[int, Any] = {}  # the objects of which code may read attributes that it does not name
        self.reads_unnamed = False  # whether some code may do so to any object
        self.looks_up_modules = False  # whether the user's own code may read `sys.modules`

    @property
    def size(self) -> int:
        """It grows whenever there are new names to follow."""
        return sum(map(len, (self.read, self.called, self.written, self.strings, self.read_by_engine)))

    def note(self, names: Names) -> None:
        self.read.update(names.read.keys() - names.called)
        self.called |= names.called
        self.written |= names.written
        self.note_strings(names.strings)
        self.reads_unnamed |= names.reads_unnamed

    def note_strings(self, strings: Iterable[str]) -> None:
        for text in strings:
            self.strings.add(text)
            for fields in re.findall(r"\{\w*((?:\.\w+|\[\w+\])+)", text):  # as in "{0.rate}".format(settings)
                self.strings.update(re.findall(r"\w+", fields))

    def matters(self, guard: Guard) -> bool:
        """False for what the code only counts or logs in, which cannot reach the graph."""
        only_written = self.written - self.read - self.called - self.read_by_engine
        if not guard.names or not only_written.issuperset(guard.names):
            return True
        if self.reads_unnamed and not self.attributes.isdisjoint(guard.names):
            return True
        values = guard.expected if guard.is_copy else [guard.expected]
        return not all(objects.is_tally(x) for x in values)

    def reads_all(self, x: Any) -> bool:
        if isinstance(x, type | types.ModuleType | types.FunctionType) or x is sys.modules:
            return False
        if self.reads_unnamed or id(x) in self.opened:
            return not objects.is_compiled(x)
        bases = [base for base in type(x).__mro__ if objects.has_code(base)]
        return any(trust.is_trusted(base.__module__) for base in bases) and not objects.is_compiled(x)

    def attributes_to_follow(self, x: Any, named: set[str]) -> set[str]:
        """Those of `x` that code may read. `named` has all that is read, written or spelled out in a string."""
        own = objects.namespace(x)
        if x is sys.modules:
            return {name for name in self.strings if self.looks_up_modules or not objects.is_library(x.get(name))}
        if self.reads_all(x):
            return {name for name in (*own, *objects.slots(type(x))) if isinstance(name, str)}
        # `opt.step()` does not make every counter that is called `step` matter.
        names = named | {name for name in self.called if type(own.get(name)) not in (int, float)}
        if isinstance(x, type) or any(trust.is_engines(base.__module__) for base in type(x).__mro__):
            names |= self.read_by_engine
        if objects.is_compiled(x):
            return {name for name in names if not name.startswith("_")} - {"compilations"}
        if id(x) in self.opened:  # a class or a module
            return names | {name for name, value in own.items() if name[:2] != "__" and objects.is_data(value)}
        if self.reads_unnamed:
            return names | {name for name, value in own.items() if name[:2] != "__" and objects.is_setting(value, x)}
        return names
