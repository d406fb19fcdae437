"""Guards: the Python values that a trace may have read, to be compared before its program is used again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ..core import Tensor, is_symbolic
from ..state import clock
from .trust import VALUES

MISSING = object()
"""What a guard fetches for a name that does not exist."""


def same(now: Any, then: Any) -> bool:
    """Whether a trace that read `then` would have gone the same way with `now`."""
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, Tensor):
        return is_symbolic(now) and is_symbolic(then)  # both were left behind by traces, and using either raises
    if isinstance(now, np.ndarray):
        return same_content(now, then)
    if type(now) is tuple:
        return same_items(now, then)
    return isinstance(now, VALUES) and repr(now) == repr(then)


def same_content(now: np.ndarray, then: np.ndarray) -> bool:
    if now.shape != then.shape or now.dtype != then.dtype:
        return False
    if now.dtype.kind in "OT":
        return same_items(tuple(now.flat), tuple(then.flat))
    if now.size < 4096 or now.dtype.kind not in "fiub" or now.itemsize > 8:
        return now.tobytes() == then.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), then.view(f"u{now.itemsize}"))


def same_items(now: Collection[Any], then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(same, now, then)))


class Guard:
    """Holds while `fetch()` gives what it gave at first. `keep` copies that, if it can be edited in place.

    `names` are those by which the code gets at the value. `path` describes it to the user.
    """

    __slots__ = ("compare", "expected", "fetch", "is_copy", "names", "path")

    def __init__(
        self,
        path: str,
        fetch: Callable[[], Any],
        compare: Callable[[Any, Any], bool] = same,
        keep: Callable[[Any], Any] | None = None,
        names: Collection[str] = (),
    ) -> None:
        self.path, self.fetch, self.compare, self.names = path, fetch, compare, names
        self.expected = keep(fetch()) if keep else fetch()
        self.is_copy = keep is not None

    def holds(self) -> bool:
        now = self.fetch()
        return now is self.expected or self.compare(now, self.expected)


def first_failure(guards: Iterable[Guard]) -> Guard | None:
    for guard in guards:
        if not guard.holds():
            return guard
    return None


class Guards:
    """The guards of one program, arranged so that a call pays as little as it can for them."""

    def __init__(self, every_call: Collection[Guard] = (), every_epoch: Collection[Guard] = ()) -> None:
        self._every_epoch = list(every_epoch)  # these cannot fail unless the clock has moved
        self._epoch = -1
        self._copies = [guard for guard in every_call if guard.is_copy]
        self._others = [guard for guard in every_call if not guard.is_copy]
        self._fetches = [guard.fetch for guard in self._others]
        self._expected = [guard.expected for guard in self._others]

    def failed(self) -> Guard | None:
        """A guard that no longer holds, if there is one."""
        epoch = clock.epoch
        if epoch != self._epoch:
            if guard := first_failure(self._every_epoch):
                return guard
            self._epoch = epoch
        identical = all(map(operator.is_, map(operator.call, self._fetches), self._expected))
        if not identical and (guard := first_failure(self._others)):
            return guard
        return first_failure(self._copies) if self._copies else None
