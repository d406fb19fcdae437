"""The steps of a plan as commands for the GPU, with everything but their addresses worked out in advance."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphdl.backend import clock, dtypes

from ..lowering import Access, Buffer, HostCall, Instruction, Kernel, Launch, Repetition, Step, View
from ..lowering.views import contiguous_strides, merge_axes
from .expressions import PRELUDE
from .source import SCRATCH, STAGE, STATUS, TICKET, Code, generate

# Eager ops round after every product, so compiled ones do.
OPTIONS = ("--std=c++17", "--fmad=false")

_KEPT_FUNCTIONS = 4096
_functions: OrderedDict[str, Any] = OrderedDict()


class Run(NamedTuple):
    """One launch. `arguments` is a view of its words, which CuPy passes by value."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int]
    arguments: tuple[np.ndarray]
    check: Launch | None  # if it can fail
    ticket: int  # the position of that word among the words of its list


class Product(NamedTuple):
    a: View
    b: View
    out: View


class Repeat(NamedTuple):
    loop: Repetition
    body: Commands


Command = Run | Product | Repeat | HostCall


class Layout:
    """What all commands of a program share: a slot for the address of each buffer, and the code of the kernels."""

    def __init__(self, variables: Iterable[Buffer]) -> None:
        self.status = Buffer((3,), dtypes.uint64, temporary=False)
        self.scratch = Buffer((), dtypes.uint8, temporary=False)
        self.scratch_size = 0
        self.checks = False
        self.variables = set(variables)
        self.slots: dict[Buffer, int] = {}
        self.sources: dict[str, str] = {}

    def slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer.storage, len(self.slots))

    def scratch_for(self, shape: tuple[int, ...], dtype: np.dtype) -> View:
        self.scratch_size = max(self.scratch_size, math.prod(shape) * dtype.itemsize)
        return Buffer(shape, dtype, alias=self.scratch).view()


class Commands:
    """A list of steps. The words of all its launches lie in one array, so one operation fills in every address."""

    def __init__(self, steps: list[Step], layout: Layout) -> None:
        self._layout = layout
        self._words: list[int] = []
        self._addresses: list[tuple[int, int, int]] = []  # word, slot, offset in bytes
        drafts = [command for step in steps for command in self._commands(step)]
        self.words = np.array(self._words, np.int64)
        self._places, self._slots, self._offsets = np.array(self._addresses, np.int64).reshape(-1, 3).T.copy()
        self.items = [self._finished(x) if type(x) is Run else x for x in drafts]

    def point_at(self, addresses: np.ndarray) -> None:
        self.words[self._places] = addresses[self._slots] + self._offsets

    def _finished(self, run: Run) -> Run:
        start = run.ticket - TICKET
        words = self.words[start : start + len(run.arguments[0])]
        return run._replace(arguments=(words.view(f"V{words.nbytes}"),))

    def _commands(self, step: Step) -> list[Command]:
        for buffer in step.reads + step.writes:
            self._layout.slot(buffer)
        if isinstance(step, Repetition):
            for buffer, _ in step.moving:
                self._layout.slot(buffer)
            return [Repeat(step, Commands(step.body, self._layout))]
        if isinstance(step, HostCall):
            return [step]
        assert isinstance(step, Launch)
        if step.kernel.root == "matmul":
            return self._product(step)
        in_place = any(read.storage is written.storage for read, written in step.in_place)
        return self._runs(generate(step.kernel, in_place), step, step.operands)

    def _product(self, step: Launch) -> list[Command]:
        """cuBLAS writes to the scratch, and the body reads that as it would any operand."""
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
            if is_dense(target) and not adds and target.buffer.storage not in self._layout.variables:
                return [Product(a, b, target)]

        out = self._layout.scratch_for(kernel.shape, a.buffer.dtype)
        accesses = [*kernel.accesses, Access(out.buffer.dtype, out.strides)]
        walks = [(0,) * (rank + 2)] * 2 + [access.strides[: rank + 2] for access in accesses[2:]]
        shape, walks = merge_axes(kernel.shape, walks)
        load = Instruction("load", out.buffer.dtype, (), len(kernel.accesses))
        body = tuple(load if instruction.op == "root" else instruction for instruction in kernel.body)
        epilogue = Kernel(shape, tuple(Access(x.dtype, walk) for x, walk in zip(accesses, walks)), body)
        return [Product(a, b, out), *self._runs(generate(epilogue), step, [*step.operands, (out.buffer, 0)])]

    def _runs(self, code: Code, step: Launch, operands: list[Any]) -> list[Command]:
        layout = self._layout
        layout.sources[code.name] = code.text
        layout.scratch_size = max(layout.scratch_size, code.scratch_size)
        layout.checks |= step.may_fail
        places = {STATUS: (layout.status, 0), SCRATCH: (layout.scratch, 0)}
        places |= {word: operands[access] for access, word in code.pointers.items()}
        runs: list[Command] = []
        for grid, block, stage in code.passes:
            start = len(self._words)
            self._words += code.words
            self._words[start + STAGE] = stage
            for word, (buffer, offset) in places.items():
                self._addresses.append((start + word, layout.slot(buffer), offset * buffer.dtype.itemsize))
            check = step if step.may_fail else None
            runs.append(Run(code.name, grid, block, (np.array(code.words),), check, start + TICKET))
        return runs


def is_dense(view: View) -> bool:
    """Whether it is in C order, with no gaps."""
    view = view.squeezed()
    return view.strides == contiguous_strides(view.shape)


def functions_for(sources: dict[str, str]) -> dict[str, Any]:
    """The compiled kernels by name. Those that no earlier program has left are compiled together."""
    with clock.lock:
        if missing := {name: text for name, text in sources.items() if name not in _functions}:
            module = cupy.RawModule(code=PRELUDE + "".join(missing.values()), options=OPTIONS)
            _functions.update({name: module.get_function(name) for name in missing})
        for name in sources:
            _functions.move_to_end(name)
        found = {name: _functions[name] for name in sources}
        while len(_functions) > _KEPT_FUNCTIONS:
            _functions.popitem(last=False)
        return found
