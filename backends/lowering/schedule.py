"""Orders steps so that updates can be written in place.

A new value may go straight into its Variable once every reader of the old value, and every step that can fail, has
run. Where waiting for them would deadlock, it goes to a temporary and is copied at the end. A branch that can fail
need not wait for itself, since its own steps are ordered in the same way.
"""

import heapq
import math
from collections import defaultdict

from .kernel import Launch, Repetition, Step
from .launches import launch_of
from .statements import Statement
from .views import Buffer


def schedule(steps: list[Step], updates: dict[Buffer, Buffer], is_scratch: bool = False) -> list[Step]:
    """`steps` come in a valid order. `updates` maps each state buffer to the buffer of its new value.

    State that `is_scratch`, as the carries of a loop are, may be left half written by a failure.
    """
    followers: dict[int, list[int]] = defaultdict(list)
    missing = [0] * len(steps)
    first_writer: dict[Buffer, int] = {}
    last_writer: dict[Buffer, int] = {}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    handed_on = _hand_on_buffers(steps, set(updates.values()))
    for i, step in enumerate(steps):
        needs = {last_writer[buffer] for buffer in (*step.reads, *step.writes) if buffer in last_writer}
        if i in handed_on:  # whatever writes the new buffer overwrites the old
            needs |= readers[step.reads[0]]
            first_writer[step.writes[0]] = first_writer[step.reads[0]]
        for earlier in needs:
            followers[earlier].append(i)
            missing[i] += 1
        for buffer in step.reads:
            readers[buffer].add(i)
        for buffer in step.writes:
            first_writer.setdefault(buffer, i)
            last_writer[buffer] = i

    in_place: dict[int, list[Buffer]] = defaultdict(list)  # the state that each step hopes to overwrite
    for state, new in updates.items():
        writer = first_writer.get(new)
        if writer is not None and (writer not in readers[state] or _overwrites(steps[writer], state, new)):
            in_place[writer].append(state)
            readers[state].discard(writer)
    can_fail = [step.may_fail and not is_scratch for step in steps]
    failing = sum(can_fail)
    # For each step, how many that can fail may still be ahead when it runs in place.
    allowed = {i: int(_only_feeds_a_failing_branch(i, steps, followers, states)) for i, states in in_place.items()}

    order: list[Step] = []
    ready = [i for i, count in enumerate(missing) if not count]
    waiting: set[int] = set()
    cheapest: list[tuple[int, int]] = []  # the waiting steps, by how much they would have to copy
    while ready or waiting:
        if ready:
            i = heapq.heappop(ready)
            if in_place[i] and (failing > allowed[i] or any(readers[state] for state in in_place[i])):
                waiting.add(i)
                heapq.heappush(cheapest, (sum(state.nbytes for state in in_place[i]), i))
                continue
        else:
            i = heapq.heappop(cheapest)[1]
            if i not in waiting:
                continue
            waiting.remove(i)
            in_place[i] = [state for state in in_place[i] if failing <= allowed[i] and not readers[state]]
        for state in in_place[i]:
            updates[state].alias = state
        order.append(steps[i])
        woken = set()
        for buffer in steps[i].reads:
            readers[buffer].discard(i)
            if not readers[buffer] and buffer in updates:
                woken.add(first_writer.get(updates[buffer], -1))
        failing -= can_fail[i]
        for j in set(waiting) if can_fail[i] and failing <= 1 else woken & waiting:
            waiting.remove(j)
            heapq.heappush(ready, j)
        for j in followers[i]:
            missing[j] -= 1
            if not missing[j]:
                heapq.heappush(ready, j)

    late = [_copy(new, state) for state, new in updates.items() if new.alias is not state and state.nbytes]
    return [step for step in order if not _copies_onto_itself(step)] + late


def _hand_on_buffers(steps: list[Step], kept: set[Buffer]) -> set[int]:
    """Let each temporary whose last use is to be copied live in its copy. Gives the positions of those copies."""
    last_use = {buffer: i for i, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
    written: set[Buffer] = set()
    found = set()
    for i, step in enumerate(steps):
        if _is_whole_copy(step):
            source, target = step.reads[0], step.writes[0]
            is_spare = source in written and last_use[source] == i and not source.alias and source not in kept
            if is_spare and target not in written:
                source.alias = target
                found.add(i)
        written.update(step.writes)
    return found


def _overwrites(step: Step, state: Buffer, new: Buffer) -> bool:
    """Whether each position of `step` reads only that part of `state` which it would write as `new`."""
    return any(read is state and written.storage is new for read, written in step.in_place)


def _only_feeds_a_failing_branch(
    i: int, steps: list[Step], followers: dict[int, list[int]], states: list[Buffer]
) -> bool:
    """Whether step `i` would change nothing in place, and the next to write its result is a branch that can fail."""
    if not _is_whole_copy(steps[i]) or steps[i].reads != states or not followers[i]:
        return False
    after = steps[followers[i][0]]
    return isinstance(after, Repetition) and after.is_branch and after.may_fail and steps[i].writes[0] in after.writes


def _copy(source: Buffer, target: Buffer) -> Step:
    view = source.view()._replace(shape=target.shape, strides=target.view().strides)
    return launch_of([], None, [Statement("copy", target.view(), (view,), None)], {target})


def _is_whole_copy(step: Step) -> bool:
    """Whether it copies all of one buffer to another of the same layout."""
    if not isinstance(step, Launch) or step.kernel.root or [x.op for x in step.kernel.body] != ["load", "store"]:
        return False
    source, target, adds = step.reads[0], step.writes[0], step.kernel.body[1].attr[1]
    is_whole = source.nbytes == target.nbytes and math.prod(step.kernel.shape) == math.prod(target.shape)
    return is_whole and not adds and (source, target) in step.in_place


def _copies_onto_itself(step: Step) -> bool:
    return (
        len(step.reads) == 1 == len(step.writes)
        and step.reads[0].storage is step.writes[0].storage
        and _is_whole_copy(step)
    )
