"""The programs of one compiled function, and the warnings for a function that gains nothing from them."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from typing import Any

from ..base.errors import warn
from ..guards.guard import Guard
from ..guards.watch import Doubt
from ..turns import bookkeeping
from .arguments import Key, differences
from .variant import Variant

CACHE_BYTES = 256 * 2**20
"""About the most memory that the programs of one compiled function hold, unless a handful need more."""

CACHE_SIZE = 512
"""The most programs that it keeps, since what their keys and guards hold on to cannot be weighed."""

_ALWAYS_KEPT = 8
_MOST_FOR_ONE_KEY = 64  # a call may have to try the guards of each
_RETRACES_BEFORE_WARNING = 8
_SHAPES_BEFORE_WARNING = 32
_CHANGES_BEFORE_GIVING_UP = 3  # a function may change what it reads once or twice, as when it fills a cache
_uses = itertools.count()


class RetraceWarning(UserWarning):
    """A function gains nothing from `gd.compile`: it keeps being traced again, or has to run define-by-run."""


class Cache:
    def __init__(self, name: str) -> None:
        self._name = name
        self._variants: dict[Key, list[Variant]] = {}
        self._sizes: dict[Variant, int] = {}
        self._total_size = 0
        self._by_age: list[tuple[int, int, Key, Variant]] = []  # a heap by a past `last_use`, which `find` leaves stale
        self._has_overflowed = self._programs_borrow = False
        self._doubts: dict[Key, Doubt] = {}  # the kinds of call that run define-by-run
        self._changes: Counter[Key] = Counter()
        self._retraces: Counter[str] = Counter()
        self._warned: set[Doubt] = set()
        self._last_key: Key | None = None
        self._last_failure: Guard | None = None

    def find(self, key: Key) -> Variant | None:
        """A variant whose guards hold."""
        failure = None
        for variant in self._variants.get(key, ()):
            guard = variant.guards.failed()
            if guard is None:
                if failure:  # try it first from now on
                    self._put_first(key, variant)
                variant.last_use = next(_uses)
                return variant
            failure = failure or guard
        self._last_failure = failure
        return None

    def doubt_about(self, key: Key) -> Doubt | None:
        """Why such calls run define-by-run, if they do."""
        return self._doubts.get(key)

    def keep(self, key: Key, variant: Variant) -> None:
        with bookkeeping:
            variant.last_use = next(_uses)
            self._sizes[variant] = 0
            heapq.heappush(self._by_age, (variant.last_use, next(_uses), key, variant))
            self._put_first(key, variant)
            if len(siblings := self._variants[key]) > _MOST_FOR_ONE_KEY:
                self._drop(key, siblings[-1])
                self._by_age = sorted(entry for entry in self._by_age if entry[-1] in self._sizes)
            self.weigh(variant)

    def weigh(self, variant: Variant) -> None:
        """Take note of the memory that a variant holds now, and make room by dropping those unused for longest."""
        with bookkeeping:
            self._note_size(variant)
            if self._total_size > CACHE_BYTES and len(self._sizes) > _ALWAYS_KEPT and not self._programs_borrow:
                self._programs_borrow = True  # which costs far less than tracing them again
                for other in self._sizes:
                    self._note_size(other)
            while len(self._sizes) > (_ALWAYS_KEPT if self._total_size > CACHE_BYTES else CACHE_SIZE):
                last_use, serial, key, oldest = heapq.heappop(self._by_age)
                if last_use == oldest.last_use:
                    self._drop(key, oldest)
                else:
                    heapq.heappush(self._by_age, (oldest.last_use, serial, key, oldest))

    def _note_size(self, variant: Variant) -> None:
        if variant.is_built and variant in self._sizes:
            if self._programs_borrow:
                variant.program.borrow_memory()
            size = variant.program.nbytes
            self._total_size += size - self._sizes[variant]
            self._sizes[variant] = size

    def _put_first(self, key: Key, variant: Variant) -> None:
        # A key's list is replaced, never changed, so that other threads can read it without a lock.
        with bookkeeping:
            if variant in self._sizes:
                self._variants[key] = [variant, *(x for x in self._variants.get(key, ()) if x is not variant)]

    def _drop(self, key: Key, variant: Variant) -> None:
        self._has_overflowed = True
        self._total_size -= self._sizes.pop(variant)
        if others := [x for x in self._variants[key] if x is not variant]:
            self._variants[key] = others
        else:
            del self._variants[key]

    def add(self, key: Key, variant: Variant) -> None:
        """Take note of a new trace. It is kept only if it stands for later calls too."""
        if variant.unguarded:
            self.give_up(key, variant.unguarded)
        elif variant.changed and key in self._variants:
            self._count_retrace(key)  # it has settled before, as a function that calls net.eval() does
        elif variant.changed:
            self._changes[key] += 1
            if self._changes[key] >= _CHANGES_BEFORE_GIVING_UP:
                self.give_up(key, variant.changed)
            _trim(self._changes)
        else:
            self._changes.pop(key, None)
            self._count_retrace(key)
            self.keep(key, variant)

    def give_up(self, key: Key, doubt: Doubt) -> None:
        self._doubts[key] = doubt
        _trim(self._doubts)
        if doubt not in self._warned:
            self._warned.add(doubt)
            advice = f"To compile it, {doubt.cure}\n  at {doubt.source}"
            warn(f"{self._name} runs define-by-run, because it {doubt.cause}. {advice}", RetraceWarning)

    def _count_retrace(self, key: Key) -> None:
        last_key, self._last_key = self._last_key, key
        difference = next(differences(last_key[1:], key[1:]), None) if last_key else None
        if self._last_failure:
            reason, limit = f"`{self._last_failure.path}` keeps changing", _RETRACES_BEFORE_WARNING
        elif difference and (difference[1] or self._has_overflowed):  # new shapes are cheap while they all stay
            position, is_plain = difference
            reason = f"the {'value' if is_plain else 'shape or dtype'} of argument {position} keeps changing"
            limit = _RETRACES_BEFORE_WARNING if is_plain else _SHAPES_BEFORE_WARNING
        else:
            return
        self._retraces[reason] += 1
        if self._retraces[reason] == limit:
            advice = "keep changing numbers in a Variable or pass them as floats or arrays, and pad to few shapes"
            warn(f"{self._name} was traced {limit} more times: {reason}; {advice}", RetraceWarning)


def _trim(by_key: dict[Key, Any]) -> None:
    """Keys hold the objects that were passed in, so old ones must go."""
    for key in list(by_key)[:-CACHE_SIZE]:
        by_key.pop(key, None)
