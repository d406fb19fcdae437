"""Guards: the Python values that a trace may have read, to be compared before its program is used again."""

from __future__ import annotations

import datetime
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..core import Tensor, is_symbolic
from ..state import clock

ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice, datetime.date)
"""The types whose objects count as the same when they print the same."""


def same(now: Any, then: Any) -> bool:
    """Whether a trace that read `then` would have gone the same way with `now`."""
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, np.ndarray):
        return same_content(now, then)
    if type(now) is tuple:
        return same_items(now, then)
    if type(now) is Tensor:
        return is_symbolic(now) and is_symbolic(then)  # both were left behind by traces, and using either raises
    return isinstance(now, ATOMS) and repr(now) == repr(then)


def same_content(now: np.ndarray, then: np.ndarray) -> bool:
    if now.shape != then.shape or now.dtype != then.dtype:
        return False
    if now.dtype.kind in "OT":
        return same_items(tuple(now.flat), tuple(then.flat))
    if now.size < 4096 or now.dtype.kind not in "fiub" or now.itemsize > 8:
        return now.tobytes() == then.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), then.view(f"u{now.itemsize}"))


def same_items(now: Collection[Any], then: tuple[Any, ...]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then)) or all(map(same, now, then))


class Guard:
    """Holds while `fetch()` gives what it gave at first. `keep` copies that, if it can be edited in place."""

    __slots__ = ("compare", "expected", "fetch", "path")

    def __init__(
        self, path: str, fetch: Callable[[], Any], compare: Callable[[Any, Any], bool] = same, keep: Any = None
    ) -> None:
        self.path, self.fetch, self.compare = path, fetch, compare
        self.expected = keep(fetch()) if keep else fetch()


def first_failure(guards: list[Guard]) -> str | None:
    for guard in guards:
        now = guard.fetch()
        if now is not guard.expected and not guard.compare(now, guard.expected):
            return guard.path
    return None


class Guards:
    """The guards of one trace. They are made before it, and so also tell whether the function changed what it reads."""

    def __init__(self) -> None:
        self.every_call: list[Guard] = []
        self.contents: list[Guard] = []  # also for every call: those that keep a copy, so that identity is no help
        self.every_epoch: list[Guard] = []  # these cannot fail unless the clock has moved
        self.while_tracing: list[Guard] = []  # on generators, whose state matters only if the function draws
        self._epoch = -1

    @functools.cached_property
    def _identities(self) -> tuple[list[Callable[[], Any]], list[Any]]:
        return [guard.fetch for guard in self.every_call], [guard.expected for guard in self.every_call]

    def changed_by_tracing(self) -> str | None:
        """The path of something that the function has changed, so that its Python must run again."""
        generators, self.while_tracing = self.while_tracing, []
        return first_failure(generators + self.every_call + self.contents + self.every_epoch)

    def failed(self) -> str | None:
        """The path of a guard that no longer holds, if there is one."""
        epoch = clock.epoch
        if epoch != self._epoch:
            if path := first_failure(self.every_epoch):
                return path
            self._epoch = epoch
        fetches, expected = self._identities
        if not all(map(operator.is_, map(operator.call, fetches), expected)):
            return first_failure(self.every_call + self.contents)
        return first_failure(self.contents) if self.contents else None
