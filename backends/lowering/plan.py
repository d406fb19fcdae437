"""Plan: a graph as steps over buffers, with the temporaries placed in one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from graphdl.backend import Graph, Storage

from .expansions import expanded
from .fusion import fuse
from .kernel import Parts, Repetition, Step
from .parts import in_parts
from .schedule import schedule
from .statements import Translation
from .unrolling import unroll_tiny_kernels
from .views import Buffer, View, padded_row_length

ALIGNMENT = 64
_LARGE = 256 * 1024  # from this size on, a temporary takes a larger free place rather than a new one


@dataclass
class Plan:
    graph: Graph  # after the expansions, so it holds the nodes that the steps name
    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    variables: dict[Storage, Buffer]
    offsets: dict[Buffer, int]  # of the temporaries, in bytes
    arena_size: int


def lower(graph: Graph, for_caches: bool = True) -> Plan:
    """`for_caches` allows the padding, copies, merged passes and parts that pay on a CPU."""
    graph = expanded(graph)
    inputs, outputs = ([Buffer(*x.type, temporary=False) for x in values] for values in (graph.inputs, graph.outputs))
    variables = {w: Buffer(w.shape, w.dtype, temporary=False) for w in graph.variables}
    for buffer in variables.values() if for_caches else ():
        buffer.row_length = padded_row_length(buffer.shape, buffer.dtype)

    def steps_of(
        graph: Graph, inputs: list[View], outputs: list[Buffer], state: list[Buffer], is_scratch: bool = False
    ) -> list[Step]:
        """The graph's outputs go to `outputs`, and those after them replace `state`."""
        new_state = graph.outputs[len(outputs) :]
        translation = Translation(graph, inputs, variables, dict(zip(new_state, state)), steps_of, for_caches)
        updates = {buffer: translation.result(value, buffer) for buffer, value in zip(state, new_state)}
        for buffer, value in zip(outputs, graph.outputs):
            translation.result(value, buffer).alias = buffer
        steps = schedule(fuse(translation.statements, translation.kept, for_caches), updates, is_scratch)
        return unroll_tiny_kernels(steps, state) if is_scratch and for_caches else steps

    results = Graph(graph.inputs, [*graph.outputs, *graph.updates.values()], checks=graph.checks)
    steps = steps_of(results, [x.view() for x in inputs], outputs, [variables[w] for w in graph.updates])
    steps = in_parts(steps) if for_caches else steps
    arena = _Arena()
    arena.place(steps)
    return Plan(graph, steps, inputs, outputs, variables, arena.offsets, arena.size)


def all_steps(steps: list[Step]) -> Iterator[Step]:
    """The steps, and those inside their loops."""
    for step in steps:
        yield step
        if isinstance(step, Repetition):
            yield from all_steps(step.body)


class _Arena:
    """Hands a temporary's place to the next one of its size class, most recently used first, as caches like it."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        self._rooms: dict[int, int] = {}  # the size of the place at each offset

    def place(self, steps: list[Step]) -> None:
        touched = [[b.storage for b in (*step.reads, *step.writes) if b.storage.temporary] for step in steps]
        last_use = {buffer: i for i, buffers in enumerate(touched) for buffer in buffers if buffer not in self.offsets}
        for i, (step, buffers) in enumerate(zip(steps, touched)):
            for buffer in buffers:
                if buffer not in self.offsets:
                    self.offsets[buffer] = self._take(_size_class(buffer))
            if isinstance(step, Parts):
                own = _Arena()
                own.place(step.body)
                step.offsets, step.arena_size = own.offsets, own.size
            elif isinstance(step, Repetition):
                self.place(step.body)
            for buffer in buffers:
                if last_use.get(buffer) == i:
                    del last_use[buffer]
                    self._free[self._rooms[self.offsets[buffer]]].append(self.offsets[buffer])

    def _take(self, size: int) -> int:
        size = max(size, ALIGNMENT)  # so that no two places start at one offset
        larger = (room for room, free in self._free.items() if free and _LARGE <= size < room <= 4 * size)
        room = size if self._free.get(size) else min(larger, default=0)
        if room:
            return self._free[room].pop()
        self._rooms[self.size] = size
        self.size += size
        return self.size - size


def _size_class(buffer: Buffer) -> int:
    """The size, rounded up by at most an eighth."""
    unit = max(ALIGNMENT, 1 << max(buffer.nbytes.bit_length() - 4, 0))
    return -(-buffer.nbytes // unit) * unit
