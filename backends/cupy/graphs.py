"""Launches as one CUDA graph, in which those that do not depend on each other run at the same time."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cupy

from graphdl.backend import new_lock, uninterrupted

MOST_LAUNCHES = 1024  # in one graph, since working out their order takes quadratic time
_LANES = 8

recording = new_lock()


class Work(NamedTuple):
    """One launch, and the places that it uses."""

    launch: Callable[[], None]
    reads: list[Hashable]
    writes: list[Hashable]


class _Assignment(NamedTuple):
    lane: int
    after: list[int]  # the work on other lanes that it waits for


def as_one_call(works: Sequence[Work]) -> Callable[[], None]:
    """A function that has the effect of all the launches in order, on the current stream."""
    if len(works) == 1:
        return works[0].launch
    assignments = _assign_lanes(works)
    with recording, uninterrupted():
        origin, *_ = streams = _streams()[: 1 + max(lane for lane, _ in assignments)]
        origin.begin_capture()
        try:
            _record(works, assignments, streams)
            return origin.end_capture().launch
        except BaseException:
            _streams.cache_clear()  # these may be of no more use
            with suppress(RuntimeError):
                origin.end_capture()
            raise


def _record(works: Sequence[Work], assignments: list[_Assignment], streams: list[Any]) -> None:
    """The streams only spell out the edges. The driver decides what runs where."""
    origin, *others = streams
    start, done = origin.record(), list[Any]()
    for stream in others:
        stream.wait_event(start)
    for work, (lane, after) in zip(works, assignments):
        with streams[lane] as stream:
            for earlier in after:
                stream.wait_event(done[earlier])
            work.launch()
            done.append(stream.record())
    for stream in others:
        origin.wait_event(stream.record())


@functools.cache
def _streams() -> list[Any]:
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(_LANES)]


def _needs(works: Sequence[Work]) -> list[set[int]]:
    """For each, the earlier ones that write what it uses or read what it writes."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    found = []
    for i, work in enumerate(works):
        needs = {writer[place] for place in work.reads + work.writes if place in writer}
        for place in work.writes:
            needs.update(readers.pop(place, ()))
            writer[place] = i
        for place in work.reads:
            readers[place].append(i)
        found.append(needs)
    return found


def _assign_lanes(works: Sequence[Work]) -> list[_Assignment]:
    """Each goes behind something that it must wait for anyway, else on a new lane, else on the one that ends first."""
    assignments: list[_Assignment] = []
    ancestors: list[int] = []  # as sets of bits
    depths: list[int] = []
    tails: list[int] = []  # the last work on each lane
    for i, needs in enumerate(_needs(works)):
        before = _union(ancestors[j] | 1 << j for j in needs)
        if free := [tail for tail in tails if before >> tail & 1]:
            tail = max(free)
        else:
            tail = i if len(tails) < _LANES else min(tails, key=depths.__getitem__)
        if tail == i:
            tails.append(i)
        else:
            needs.add(tail)
        lane = tails.index(tail)
        tails[lane] = i
        implied = _union(ancestors[j] for j in needs)
        assignments.append(_Assignment(lane, [j for j in sorted(needs) if j != tail and not implied >> j & 1]))
        ancestors.append(implied | _union(1 << j for j in needs))
        depths.append(1 + max((depths[j] for j in needs), default=0))
    return assignments


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
