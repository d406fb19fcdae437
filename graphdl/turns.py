"""Turns: threads use Variables at the same time, unless one writes to a Variable that another uses.

Whatever touches Variables first claims all that it needs, and waits for the earlier turns whose claims conflict. So
turns are served in order, and none waits for a later one.

Other threads and signal handlers run only at calls and at the ends of loops (see `base/blocks.py`). The ways into and
out of a turn rely on that.
"""

from __future__ import annotations

import io
import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import RLock, get_ident
from typing import Any, TypeVar

from .base.blocks import new_lock

Result = TypeVar("Result")

Claim = tuple[Set[int], Set[int]]
"""The ids of all that is used, and of what is written."""

_ANY = 0  # every claim uses this, so one that writes it excludes all others
EVERYTHING: Claim = {_ANY}, {_ANY}
_NOTHING = frozenset[int]()

_SECONDS_ASLEEP = 0.5  # Ctrl-C can keep a thread from waking the others

running: dict[int, Claim] = {}
"""The claim of each thread that has a turn."""

_waiting: list[Turn] = []

bookkeeping = new_lock()
"""For short changes to the engine's own tables. Whoever holds it must not wait for a turn."""


def claim_on(read: Iterable[object], written: Iterable[object]) -> Claim:
    writes = {*map(id, written)}
    return {_ANY, *map(id, read), *writes}, writes


def reading(variable: object) -> Claim:
    return {_ANY, id(variable)}, _NOTHING


def writing(variable: object) -> Claim:
    key = id(variable)
    return {_ANY, key}, {key}


def joined(a: Claim, b: Claim) -> Claim:
    return a[0] | b[0], a[1] | b[1]


def in_turn(claim: Claim, action: Callable[..., Result], *args: Any) -> Result:
    """`action(*args)`, while no other thread has a turn that conflicts with `claim`.

    Parameters
    ----------
    claim : Claim
        What the action reads and writes. A backend passes `Program.claim`.
    action : callable
        It may use those Variables, and their buffers.
    """
    me = get_ident()
    if not running and not _waiting:  # the usual case, which needs no lock
        running[me] = claim
        try:
            return action(*args)
        finally:
            del running[me]
            if _waiting:
                deque(_wakings(), 0)
    if me in running and _covers(running[me], claim):
        return action(*args)
    with Turn(claim):
        return action(*args)


def _covers(outer: Claim, inner: Claim) -> bool:
    return _ANY in outer[1] or (inner[0] <= outer[0] and inner[1] <= outer[1])


def _conflict(a: Claim, b: Claim) -> bool:
    return not (a[1].isdisjoint(b[0]) and b[1].isdisjoint(a[0]))


def _wakings() -> Iterator[None]:
    """Going through this wakes all who are waiting by then, and runs no Python."""
    return map(operator.methodcaller("wake"), _waiting)


class Turn(io.IOBase):
    """`in_turn` as a block, for one use. Like `blocks.Changed`, it ends by a `close` that runs no Python."""

    closed = True

    def __init__(self, claim: Claim) -> None:
        self._thread, self._claim = get_ident(), claim
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self.wake = partial(self._alarm.put, None)

    def __enter__(self) -> Any:
        me = self._thread
        if outer := running.get(me):
            self._claim = joined(outer, self._claim)
        leave = partial(running.__setitem__, me, outer) if outer else partial(running.pop, me, None)
        self.close = partial(deque, itertools.chain(map(operator.call, [leave]), _wakings()), 0)  # type: ignore[method-assign, assignment]
        try:
            _waiting.append(self)
            while not self._starts():
                with suppress(Empty):
                    self._alarm.get(timeout=_SECONDS_ASLEEP)
        except BaseException:
            if self in _waiting:
                _waiting.remove(self)
            self.close()
            raise

    def _starts(self) -> bool:
        with bookkeeping:
            if any(_conflict(self._claim, theirs) for theirs in self._claims_ahead()):
                return False
            running[self._thread] = self._claim
            _waiting.remove(self)
            return True

    def _claims_ahead(self) -> list[Claim]:
        under_way, queue = running.copy(), _waiting.copy()
        earlier = queue[: queue.index(self)]
        if self._thread in under_way or any(turn._thread == self._thread for turn in earlier):
            # A turn inside another, as in a signal handler, passes every thread that waits, perhaps for the outer one.
            asleep = {turn._thread for turn in queue}
            return [claim for thread, claim in under_way.items() if thread not in asleep]
        return [*under_way.values(), *(turn._claim for turn in earlier)]


_inner_locks = [bookkeeping]
_forks: list[ExitStack] = []


def inner_lock() -> RLock:
    """A lock that a fork never finds held. Its holder may take those made before it, and must not wait for a turn."""
    _inner_locks.append(lock := new_lock())
    return lock


def _before_fork() -> None:
    """The child must find no Variable half written, and no turn of a thread that it lacks."""
    held = ExitStack()
    held.enter_context(Turn(EVERYTHING))
    for lock in _inner_locks[::-1]:
        held.enter_context(lock)
    _forks.append(held)


def _after_fork() -> None:
    _forks.pop().close()


def _in_child() -> None:
    _waiting.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
