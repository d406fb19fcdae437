"""Runs of tiny kernels in a loop's body, as one kernel on single numbers.

Such kernels spend their time on being called, and on waiting for each other's results to come back from memory.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter

from .kernel import Access, Instruction, Kernel, Launch, Step
from .views import Buffer

_MOST_POSITIONS = 4  # beyond this, vectors are quicker
_MOST_INSTRUCTIONS = 1000  # the time to compile a kernel grows faster than its length
_NOT_UNROLLED = ("gather", "index", "check_range", "scramble", "uniform")

Place = tuple[Buffer, int]


def unroll_tiny_kernels(steps: list[Step], state: list[Buffer]) -> list[Step]:
    """`steps` are in their final order, and `state` outlives them."""
    runs: list[list[Step]] = []
    room = 0
    for step in steps:
        length = _unrolled_length(step)
        if length is None or length > room:
            runs.append([])
            room = _MOST_INSTRUCTIONS
        runs[-1].append(step)
        room = 0 if length is None else room - length

    uses = Counter(buffer for run in runs for buffer in _touched(run))
    needed = {buffer for buffer, count in uses.items() if count > 1 or not buffer.temporary}.union(state)
    return [run[0] if len(run) == 1 else _Unrolled(run).launch(needed) for run in runs]


def _touched(steps: list[Step]) -> set[Buffer]:
    return {buffer.storage for step in steps for buffer in (*step.reads, *step.writes)}


def _unrolled_length(step: Step) -> int | None:
    """None unless it is tiny, and element-wise or a sum of floats."""
    if not isinstance(step, Launch) or step.kernel.ordered:
        return None
    kernel = step.kernel
    instructions, positions = kernel.prologue + kernel.body, math.prod(kernel.shape + kernel.reduced)
    is_plain = not any(x.op in _NOT_UNROLLED or (x.op == "store" and x.attr[1]) for x in instructions)
    has_plain_root = not kernel.root or (kernel.root == "sum" and kernel.prologue[-1].dtype.kind == "f")
    return positions * len(instructions) if is_plain and has_plain_root and 0 < positions <= _MOST_POSITIONS else None


class _Unrolled:
    """Values are the positions of instructions."""

    def __init__(self, launches: list) -> None:
        self._nodes = [node for launch in launches for node in launch.nodes]
        self._instructions: dict[Instruction, int] = {}
        self._accesses: dict[Place, int] = {}
        self._written: dict[Place, int] = {}
        for launch in launches:
            kernel = launch.kernel
            for position in itertools.product(*map(range, kernel.shape)):
                root = self._sum(launch, position) if kernel.root else -1
                self._run(launch, kernel.body, position, root)

    def _emit(self, instruction: Instruction) -> int:
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _access(self, place: Place) -> int:
        return self._accesses.setdefault(place, len(self._accesses))

    def _sum(self, launch: Launch, position: tuple[int, ...]) -> int:
        prologue, terms = launch.kernel.prologue, itertools.product(*map(range, launch.kernel.reduced))
        total = self._emit(Instruction("constant", prologue[-1].dtype, (), 0))
        for term in terms:
            total = self._emit(
                Instruction("add", prologue[-1].dtype, (total, self._run(launch, prologue, position + term)[-1]))
            )
        return total

    def _run(
        self, launch: Launch, code: tuple[Instruction, ...], position: tuple[int, ...], root: int = -1
    ) -> list[int]:
        def place_of(access: int) -> Place:
            operand, strides = launch.operands[access], launch.kernel.accesses[access].strides
            assert operand
            return operand[0].storage, operand[1] + sum(map(operator.mul, position, strides))

        values: list[int] = []
        for op, dtype, args, attr in code:
            operands = tuple(values[i] for i in args)
            if op == "load" and place_of(attr) in self._written:
                value = self._written[place_of(attr)]
            elif op == "load":
                value = self._emit(Instruction(op, dtype, (), self._access(place_of(attr))))
            elif op == "store":
                value = self._written[place_of(attr[0])] = operands[0]
            elif op in ("root", "copy"):
                value = operands[0] if operands else root
            else:
                value = self._emit(Instruction(op, dtype, operands, attr))
            values.append(value)
        return values

    def launch(self, needed: set[Buffer]) -> Launch:
        reads = list(dict.fromkeys(buffer for buffer, _ in self._accesses))
        kept = {place: value for place, value in self._written.items() if place[0] in needed}
        stores = [
            Instruction("store", at[0].dtype, (value,), (self._access(at), False, 0)) for at, value in kept.items()
        ]
        accesses = tuple(Access(buffer.dtype, ()) for buffer, _ in self._accesses)
        kernel = Kernel((), accesses, (*self._instructions, *stores))
        writes = list(dict.fromkeys(buffer for buffer, _ in kept))
        return Launch(kernel, list(self._accesses), self._nodes, reads=reads, writes=writes)
