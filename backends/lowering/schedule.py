"""Orders steps so that updates can be written in place.

A new value may go straight into its Variable once every reader of the old value, and every step that can fail, has
run. Where waiting for them would deadlock, it goes to a temporary and is copied at the end.
"""

import heapq
from collections import defaultdict

from .kernel import Launch, Step
from .launches import launch_of
from .statements import Statement
from .views import Buffer


def schedule(steps: list[Step], updates: dict[Buffer, Buffer]) -> list[Step]:
    """`steps` come in a valid order. `updates` maps each state buffer to the buffer of its new value."""
    followers: dict[int, list[int]] = defaultdict(list)
    missing = [0] * len(steps)
    first_writer: dict[Buffer, int] = {}
    last_writer: dict[Buffer, int] = {}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for i, step in enumerate(steps):
        for earlier in {last_writer[buffer] for buffer in (*step.reads, *step.writes) if buffer in last_writer}:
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
        if writer is not None and (writer not in readers[state] or (state, new) in steps[writer].in_place):
            in_place[writer].append(state)
            readers[state].discard(writer)
    failing = sum(step.may_fail for step in steps)

    order: list[Step] = []
    ready = [i for i, count in enumerate(missing) if not count]
    waiting: set[int] = set()
    cheapest: list[tuple[int, int]] = []  # the waiting steps, by how much they would have to copy
    while ready or waiting:
        if ready:
            i = heapq.heappop(ready)
            if in_place[i] and (failing or any(readers[state] for state in in_place[i])):
                waiting.add(i)
                heapq.heappush(cheapest, (sum(state.nbytes for state in in_place[i]), i))
                continue
        else:
            i = heapq.heappop(cheapest)[1]
            if i not in waiting:
                continue
            waiting.remove(i)
            in_place[i] = [state for state in in_place[i] if not failing and not readers[state]]
        for state in in_place[i]:
            updates[state].alias = state
        order.append(steps[i])
        woken = set()
        for buffer in steps[i].reads:
            readers[buffer].discard(i)
            if not readers[buffer] and buffer in updates:
                woken.add(first_writer.get(updates[buffer], -1))
        failing -= steps[i].may_fail
        for j in set(waiting) if steps[i].may_fail and not failing else woken & waiting:
            waiting.remove(j)
            heapq.heappush(ready, j)
        for j in followers[i]:
            missing[j] -= 1
            if not missing[j]:
                heapq.heappush(ready, j)

    late = [_copy(new, state) for state, new in updates.items() if new.alias is not state and state.nbytes]
    return [step for step in order if not _copies_onto_itself(step)] + late


def _copy(source: Buffer, target: Buffer) -> Step:
    view = source.view()._replace(shape=target.shape, strides=target.view().strides)
    return launch_of([], None, [Statement("copy", target.view(), (view,), None)], {target})


def _copies_onto_itself(step: Step) -> bool:
    if not isinstance(step, Launch) or [instruction.op for instruction in step.kernel.body] != ["load", "store"]:
        return False
    return step.writes[0].alias is step.reads[0] and (step.reads[0], step.writes[0]) in step.in_place
