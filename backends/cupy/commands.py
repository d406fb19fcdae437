"""The steps of a plan as commands for the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphdl.backend import dtypes

from ..lowering import Access, Buffer, HostCall, Instruction, Kernel, Launch, Plan, Repetition, Step, View
from ..lowering.views import contiguous_strides, merge_axes
from .source import Code, generate
from .table import FIRST_CHECK, GUARDED, UNGUARDED
from .writer import SCRATCH

_LARGE_PRODUCT = 2**29  # multiplications, from which on cuBLAS is quicker


class Run(NamedTuple):
    """All passes of one kernel."""

    code: Code
    operands: dict[int, tuple[Buffer, int]]  # for each word that takes a place, a buffer and an offset in elements
    check: int
    reads: list[Buffer]
    writes: list[Buffer]


class Product(NamedTuple):
    """A call of cuBLAS."""

    a: View
    b: View
    out: View


class Repeat(NamedTuple):
    loop: Repetition
    body: list[Command]


Command = Run | Product | Repeat | HostCall


class Script:
    """A plan's commands, with the code, the checks and the spare memory that they need."""

    def __init__(self, plan: Plan) -> None:
        self.sources: dict[str, str] = {}
        self.checks: list[Launch] = []
        self.scratch: list[Buffer] = []
        self._variables = set(plan.variables.values())
        self.commands = self._commands(plan.steps)

    def _commands(self, steps: list[Step]) -> list[Command]:
        commands: list[Command] = []
        for step in steps:
            if isinstance(step, Repetition):
                self._variables |= {item for item, stack in step.moving if stack.buffer.storage in self._variables}
                commands.append(Repeat(step, self._commands(step.body)))
            elif isinstance(step, HostCall):
                commands.append(step)
            else:
                assert isinstance(step, Launch)
                is_large = step.kernel.root == "matmul" and _multiplications(step.kernel) >= _LARGE_PRODUCT
                commands += self._large_product(step) if is_large else [self._run(step, step.kernel, step.operands)]
        return commands

    def _large_product(self, step: Launch) -> list[Command]:
        """cuBLAS writes to spare memory, and the body reads that as it would any operand."""
        kernel, rank = step.kernel, len(step.kernel.shape) - 2
        views = [
            View(place[0], kernel.shape + kernel.reduced, access.strides, place[1]) if place else None
            for place, access in zip(step.operands, kernel.accesses)
        ]
        left, right = views[:2]
        assert left and right
        a, b = left.permuted([*range(rank), rank, rank + 2]), right.permuted([*range(rank), rank + 2, rank + 1])
        if [instruction.op for instruction in kernel.body] == ["root", "store"]:
            access, adds, _ = kernel.body[1].attr
            target = views[access].permuted(range(rank + 2))  # type: ignore[union-attr, arg-type]
            # A failed check does not stop cuBLAS, so it may not write to a Variable.
            if is_dense(target) and not adds and target.buffer.storage not in self._variables:
                return [Product(a, b, target)]

        out = Buffer(kernel.shape, a.buffer.dtype)
        self.scratch.append(out)
        accesses = [*kernel.accesses, Access(out.dtype, out.view().strides)]
        walks = [(0,) * (rank + 2)] * 2 + [access.strides[: rank + 2] for access in accesses[2:]]
        shape, walks = merge_axes(kernel.shape, walks)
        load = Instruction("load", out.dtype, (), len(kernel.accesses))
        body = tuple(load if instruction.op == "root" else instruction for instruction in kernel.body)
        epilogue = Kernel(shape, tuple(Access(x.dtype, walk) for x, walk in zip(accesses, walks)), body)
        return [Product(a, b, out.view()), self._run(step, epilogue, [*step.operands, (out, 0)])]

    def _run(self, step: Launch, kernel: Kernel, places: list) -> Run:
        code = generate(kernel)
        self.sources[code.name] = code.text
        operands, writes = {word: places[access] for access, word in code.pointers.items()}, step.writes
        if code.scratch_size:
            self.scratch.append(spare := Buffer((code.scratch_size,), dtypes.uint8))
            operands[SCRATCH], writes = (spare, 0), [*writes, spare]
        if step.may_fail:
            check = FIRST_CHECK + len(self.checks)
            self.checks.append(step)
        else:
            check = GUARDED if self._could_do_harm(step) else UNGUARDED
        return Run(code, operands, check, [buffer for buffer, _ in operands.values()], writes)

    def _could_do_harm(self, step: Launch) -> bool:
        """Whether it must not run after a failed check, when its operands may be whatever the arena held."""
        kernel = step.kernel
        takes_indices = kernel.ordered or any(x.op == "gather" for x in kernel.prologue + kernel.body)
        return takes_indices or any(buffer.storage in self._variables for buffer in step.writes)


def _multiplications(kernel: Kernel) -> int:
    return math.prod(kernel.shape + kernel.reduced)


def has_checks(command: Command) -> bool:
    if type(command) is Repeat:
        return any(map(has_checks, command.body))
    return type(command) is Run and command.check >= FIRST_CHECK


def is_dense(view: View) -> bool:
    """Whether it is in C order, with no gaps."""
    view = view.squeezed()
    return view.strides == contiguous_strides(view.shape)
