"""Finds runs of steps in which each block of rows needs no other, and makes each run one step of independent parts.

A core then takes its rows through all those kernels, or through a whole loop, and waits for nobody in between. What
only the run uses shrinks to one block, which stays in that core's cache. The number of parts depends on shapes alone.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from graphdl.backend import dtypes

from .costs import CYCLES_WORTH_SHARING, cycles
from .cuts import PART_COUNTS, Span, counts_for, counts_for_halves, halves, one_part, spans
from .kernel import Launch, Loop, Parts, Repetition, Step
from .views import Buffer, View

_CYCLES_TO_START = 4000  # for the first kernel of a run, or for each step of a loop
_CYCLES_A_PART = 100_000
_MOST_LOOP_CYCLES = 200_000_000  # Ctrl-C has to wait for a loop that runs in parts
_MOST_PASSED_OVER = 32  # steps in a row
_MOST_WAITING_BYTES = 1 << 22  # that steps which are put off keep alive
_MOST_EARLY_BYTES = 1 << 23  # that steps which are brought forward write
_MOST_TOTALS_BYTES = 1 << 21  # that all parts together hand on to be added up
_MOST_BYTES_A_PART = 1 << 23  # that it writes, since every thread has room for them
_FAILURE = Buffer((), dtypes.bool_)  # a step that can fail writes this, and one that changes state reads it


def in_parts(steps: list[Step], outer: Iterable[Buffer] = ()) -> list[Step]:
    """`steps` are in their final order. An enclosing loop uses the buffers `outer`."""
    uses = Counter([*outer, *(buffer for step in steps for buffer in _touched(step))])
    pending, done = deque(steps), list[Step]()
    while pending:
        search = _Search(pending)
        if search.is_worthwhile():
            for _ in range(search.length):
                pending.popleft()
            parts, later = search.finish(uses)
            pending.extendleft(reversed(later))
            done += [*search.earlier, parts]
        else:
            done.append(pending.popleft())
    return [_loop_in_parts(step) if isinstance(step, Repetition) and type(step) is not Parts else step for step in done]


def _touched(step: Step) -> set[Buffer]:
    return {buffer.storage for buffer in (*step.reads, *step.writes)}


def _temporary_bytes(buffers: set[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers if buffer.temporary)


class _Effects:
    """What some steps read and write."""

    def __init__(self, *steps: Step) -> None:
        self.reads: set[Buffer] = set()
        self.writes: set[Buffer] = set()
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.reads.update(buffer.storage for buffer in step.reads)
        self.writes.update(buffer.storage for buffer in step.writes)
        if step.may_fail:
            self.writes.add(_FAILURE)
        if not all(buffer.storage.temporary for buffer in step.writes):
            self.reads.add(_FAILURE)

    def must_precede(self, step: Step) -> bool:
        later = _Effects(step)
        return bool(self.writes & later.reads or self.writes & later.writes or self.reads & later.writes)


class _Run:
    """Launches that can all be cut along their first axes, into any of `counts` parts."""

    def __init__(self) -> None:
        self.counts, self.cycles, self.effects = set(PART_COUNTS), 0.0, _Effects()
        self.totals_bytes = 0  # of the sums over rows, which each part hands on
        self._written_bytes = 0
        self._spans: dict[Buffer, set[Span]] = {}

    def shares_rows_with(self, launch: Launch) -> bool:
        return any(span and span in self._spans.get(buffer, ()) for buffer, span in spans(launch))

    def add(self, launch: Launch, counts: set[int]) -> bool:
        """Add it if all parts would still keep to their own rows of whatever is written."""
        written_bytes = self._written_bytes + sum(buffer.nbytes for buffer in launch.writes)
        counts = {n for n in self.counts & counts if written_bytes <= n * _MOST_BYTES_A_PART}
        if not counts:
            return False
        merged: dict[Buffer, set[Span]] = {}
        for buffer, span in spans(launch):
            merged.setdefault(buffer, set(self._spans.get(buffer, ()))).add(span)
        written = self.effects.writes | _Effects(launch).writes
        if any(len(ways) > 1 or not all(ways) for buffer, ways in merged.items() if buffer in written):
            return False
        self._spans.update(merged)
        self.counts, self._written_bytes = counts, written_bytes
        self.cycles += cycles(launch.kernel)
        self.effects.add(launch)
        return True

    def best_count(self) -> int:
        most = min(self.cycles / _CYCLES_A_PART, _MOST_TOTALS_BYTES / max(self.totals_bytes, 1))
        return max((n for n in self.counts if n <= most), default=min(self.counts))


class _Search:
    """Sorts the first `length` steps into those `earlier` than a run, its members, and those that are put off."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.earlier: list[Step] = []
        self.length = 0
        self._run, self._waiting = _Run(), _Effects()
        self._members: list[Launch] = []
        self._halved: set[Step] = set()
        self._later: list[Step] = []
        passed_over = waiting_bytes = early_bytes = 0
        for step in steps:
            self.length += 1
            if isinstance(step, Launch) and self._joins(step):
                self._members.append(step)
                passed_over = 0
                continue
            is_too_early = early_bytes > _MOST_EARLY_BYTES  # or rematerialized values would pile up
            if is_too_early or self._run.effects.must_precede(step) or self._waiting.must_precede(step):
                self._later.append(step)
                self._waiting.add(step)
                waiting_bytes += _temporary_bytes(_touched(step))
            else:
                self.earlier.append(step)
                early_bytes += _temporary_bytes(_Effects(step).writes)
            passed_over += 1
            if not self._members or passed_over > _MOST_PASSED_OVER or waiting_bytes > _MOST_WAITING_BYTES:
                break

    def _joins(self, launch: Launch) -> bool:
        def fits(launch: Launch, counts: set[int]) -> bool:
            belongs = self._run.shares_rows_with(launch) or not self._members
            return belongs and not self._waiting.must_precede(launch) and self._run.add(launch, counts)

        if not self._members and cycles(launch.kernel) < _CYCLES_TO_START:
            return False
        if (counts := counts_for(launch)) and fits(launch, counts):
            return True
        # A sum over the rows: each part adds up its own, and the rest is put off.
        has_room = self._run.totals_bytes * min(self._run.counts) < _MOST_TOTALS_BYTES
        if not self._members or not has_room or not (counts := counts_for_halves(launch)):
            return False
        first, second = halves(launch, max(counts))
        if not fits(first, counts):
            return False
        self._run.totals_bytes += first.writes[-1].nbytes // max(counts)
        self._halved.add(launch)
        self._later.append(launch)
        self._waiting.add(second)
        return True

    def is_worthwhile(self) -> bool:
        return len(self._members) > 1 and self._run.cycles > CYCLES_WORTH_SHARING

    def finish(self, uses: Counter[Buffer]) -> tuple[Parts, list[Step]]:
        """The run as one step, and the steps after it. `uses` counts the steps that touch each buffer."""
        count = self._run.best_count()
        pairs: dict[Step, tuple[Launch, Launch]] = {x: halves(x, count) for x in self._members if x in self._halved}
        for whole, pair in pairs.items():
            uses.subtract(_touched(whole))
            uses.update(buffer for half in pair for buffer in _touched(half))
        members = [pairs[x][0] if x in pairs else x for x in self._members]
        inside = Counter(buffer for member in members for buffer in _touched(member))
        part = _Part(count, {buffer for buffer, n in inside.items() if buffer.temporary and n == uses[buffer]})
        body: list[Step] = [one_part(member, count, part.buffer_for) for member in members]
        for buffer, n in inside.items():
            uses[buffer] -= n - 1
        later = [pairs[x][1] if x in pairs else x for x in self._later]
        return part.repeated(body, _Effects(*members).writes, self._run.cycles), later


class _Part:
    """The buffers as one part sees them. It has memory of its own for those that are `private`."""

    def __init__(self, count: int, private: set[Buffer]) -> None:
        self._count, self._private = count, private
        self.buffers: dict[tuple[Buffer, int], Buffer] = {}

    def buffer_for(self, whole: Buffer, distance: int) -> Buffer:
        """What stands for `whole`, in which each part starts `distance` elements after the one before."""
        key = whole.storage, distance
        if key not in self.buffers:
            self.buffers[key] = Buffer((distance,), whole.dtype, temporary=whole.storage in self._private)
        return self.buffers[key]

    def repeated(self, body: list[Step], written: set[Buffer], work: float) -> Parts:
        shared = {key: own for key, own in self.buffers.items() if not own.temporary}
        moving = [(own, View(whole, (self._count,), (distance,))) for (whole, distance), own in shared.items()]
        length = Buffer((), dtypes.int64, temporary=False, data=np.array(self._count)).view()
        used = [whole for whole, _ in shared]
        return Parts(body, length, False, moving, False, work, reads=used, writes=[x for x in used if x in written])


def _loop_in_parts(loop: Repetition) -> Step:
    """All of the loop in parts if that can be done, and otherwise what can of its body."""
    run, launches = _Run(), [step for step in loop.body if isinstance(step, Launch)]
    is_plain = type(loop) is Loop and not loop.is_branch and launches and launches == loop.body
    is_divisible = is_plain and all(run.add(x, counts_for(x, in_loop=True)) for x in launches)
    work = _most_steps(loop) * run.cycles
    if is_divisible and run.cycles >= _CYCLES_TO_START and CYCLES_WORTH_SHARING < work < _MOST_LOOP_CYCLES:
        return _each_part_loops(loop, launches, run.best_count(), work)
    return dataclasses.replace(loop, body=in_parts(loop.body, _touched(loop)))


def _most_steps(loop: Repetition) -> float:
    known = loop.length.buffer.data
    return int(known.max()) if known is not None else min((x.shape[0] for _, x in loop.moving), default=np.inf)


def _each_part_loops(loop: Repetition, launches: list[Launch], count: int, work: float) -> Parts:
    part = _Part(count, {x for launch in launches for x in _touched(launch) if x.temporary} - _touched(loop))
    body: list[Step] = [one_part(launch, count, part.buffer_for) for launch in launches]
    stacks, moving = dict(loop.moving), []
    for item, distance in [key for key in part.buffers if key[0] in stacks]:
        stack = stacks[item]._replace(buffer=part.buffer_for(stacks[item].buffer, distance))
        moving.append((part.buffers.pop((item, distance)), stack))
    length = loop.length._replace(buffer=part.buffer_for(loop.length.buffer, 0))
    own = Loop(body, length, loop.reverse, moving, False, reads=[], writes=[])
    return part.repeated([own], _Effects(loop).writes, work)
