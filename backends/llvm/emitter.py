"""Emitter: what the code of every kind of kernel shares.

A kernel is `void(table, operands, begin, end, scratch)` and does the units of work in [begin, end). Operand i starts at
`table[operands[2i]] + operands[2i + 1]`, so the same code serves any buffers. The words after those are the sizes that
general code needs. Kernels allocate nothing: `scratch` is memory that the running thread has to itself until the
kernel returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphdl.backend import dtypes

from ..lowering import Instruction, Kernel
from . import avx512
from .commands import BAD_VALUE, FAILED
from .elementwise import ELEMENTWISE, add, astype, uniform
from .functions import any_lane
from .ir import Function, Index, Module
from .registers import Register
from .sizes import constant_value, derived, is_fixed
from .target import Target

_PARAMETERS = "ptr %table, ptr %operands, i64 %begin, i64 %end, ptr noalias %scratch"
_ENOUGH_UNITS = 64
_VARYING = ("gather", "root", "store", "check_range")


class Work(NamedTuple):
    """How a kernel may be shared out."""

    units: int
    cycles: float  # a rough estimate for all of them


class Lanes(NamedTuple):
    """A vector of `width` neighbouring positions along `axis`, of which the first `active` exist."""

    axis: int
    width: int
    active: Index


SCALAR = Lanes(0, 1, 1)


def lanes_for(size: int, most: int) -> int:
    """General code takes whole vectors. Lanes that stay empty change no result."""
    return min(most, 1 << (size - 1).bit_length()) if is_fixed(size) else most


class Emitter:
    def __init__(self, module: Module, name: str, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.function = f = Function(module, name, _PARAMETERS)
        f.first_size = 2 * len(kernel.accesses)
        self._elementwise = ELEMENTWISE | (avx512.OVERRIDES if target.vector_bits == 512 else {})
        self.pointers = []
        for i in range(len(kernel.accesses)):
            slot, offset = (f.load(f.offset("%operands", dtypes.int64, 2 * i + j), dtypes.int64) for j in range(2))
            start = f.assign(f"load ptr, ptr {f.offset('%table', dtypes.int64, slot)}")
            self.pointers.append(f.assign(f"getelementptr i8, ptr {start}, {offset}"))
        self._invariants = {id(code): self._hoist(code) for code in (kernel.prologue, kernel.body)}

    def _hoist(self, code: tuple[Instruction, ...]) -> dict[int, Register]:
        """Compute, ahead of the loops, what is the same at every position."""
        known: dict[int, Register] = {}
        for i, instruction in enumerate(code):
            moves = instruction.op in ("load", "index") and any(self.kernel.accesses[instruction.attr].strides)
            if not moves and instruction.op not in _VARYING and all(arg in known for arg in instruction.args):
                known[i] = self._instruction(instruction, [known[arg] for arg in instruction.args], [], SCALAR)
        return known

    def for_each_unit(self, sizes: Sequence[int], visit: Callable[..., None]) -> int:
        """Loop over this call's units, as positions in a grid of `sizes`. Gives the number of units."""

        def decode(unit: Index) -> None:
            position: list[Index] = []
            for axis in reversed(range(len(sizes))):
                if is_fixed(sizes[axis], 1):
                    position.append(0)
                elif is_fixed(math.prod(sizes[:axis]), 1):
                    position.append(unit)
                else:
                    unsigned = self.function.index(unit).view("u8")
                    position.append((unsigned % sizes[axis]).view(dtypes.int64))
                    unit = (unsigned / sizes[axis]).view(dtypes.int64)
            visit(*reversed(position))

        f = self.function
        if is_fixed(math.prod(sizes), 1):
            decode(0)
        else:
            f.loop(f.argument("begin"), f.argument("end"), 1, decode)
        return math.prod(sizes)

    def _for_each_position(self, sizes: Sequence[int], visit: Callable[..., None]) -> int:
        """Like `for_each_unit`, but a unit loops over the last axes if the others make enough, to spare divisions."""
        outer = len(sizes)
        while outer > 1 and is_fixed(units := math.prod(sizes[: outer - 1])) and units >= _ENOUGH_UNITS:
            outer -= 1

        def descend(*position: Index) -> None:
            if len(position) == len(sizes):
                visit(*position)
            else:
                self.function.loop(0, sizes[len(position)], 1, lambda i: descend(*position, i))

        return self.for_each_unit(sizes[:outer], descend)

    def sweep(self, lanes: int, block: int, visit: Callable[[list[Index], Lanes], None]) -> int:
        """Visit `kernel.shape` a vector at a time. A unit is `block` positions of the last axis."""
        f, shape = self.function, self.kernel.shape
        if not shape:
            visit([], SCALAR)
            return 1
        size, axis = shape[-1], len(shape) - 1
        whole, blocks = size - size % lanes, derived(max, size // block, 1)
        if axis and block > lanes and blocks == 1:
            blocks = 1  # which spares each short row a division

        def unit(*position: Index) -> None:
            *outer, part = position
            # The last block takes what is left over.
            is_last = None if is_fixed(blocks, 1) else f.index(part).eq(blocks - 1)
            start = part * block
            if not is_fixed(size):
                stop = size if is_last is None else is_last.select(size, start + block)
                self.in_vectors(axis, start, stop, lanes, lambda i, lanes: visit([*outer, i], lanes))
                return
            stop = whole if is_last is None else is_last.select(whole, start + block)
            f.loop(start, stop, lanes, lambda i: visit([*outer, i], Lanes(axis, lanes, lanes)))
            if whole < size:
                with f.when(is_last or f.constant(True, np.dtype(bool))):
                    visit([*outer, whole], Lanes(axis, lanes, size - whole))

        return self._for_each_position([*shape[:-1], blocks], unit)

    def in_vectors(
        self,
        axis: int,
        start: Index,
        stop: Index,
        width: int,
        visit: Callable[..., Any],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """`carried = visit(i, lanes, *carried)` for each vector of the positions from `start` to `stop`."""
        f = self.function

        def whole(i: Index, *carried: Register) -> Any:
            return visit(i, Lanes(axis, width, width), *carried)

        def masked(i: Index, *carried: Register) -> Any:
            return visit(i, Lanes(axis, width, f.least(stop - i, width)), *carried)

        if width == 1:
            return f.loop(start, stop, 1, whole, carried)
        length = stop - start
        if (
            not isinstance(length, int) and self.target.vector_bits == 512
        ):  # masks are free, and one copy compiles sooner
            return f.loop(start, stop, width, masked, carried)
        last = stop - length % width
        carried = f.loop(start, last, width, whole, carried, may_be_empty=True)
        return f.loop(last, stop, width, masked, carried, may_be_empty=True)

    def offset(self, access: int, position: Sequence[Index]) -> Index:
        terms = [
            i * stride if stride != 1 else i
            for i, stride in zip(position, self.kernel.accesses[access].strides)
            if stride
        ]
        known = sum(term for term in terms if not isinstance(term, Register))
        registers = [term for term in terms if isinstance(term, Register)]
        return sum(registers[1:] + [known] * (not is_fixed(known, 0)), registers[0]) if registers else known

    def address(self, access: int, position: Sequence[Index]) -> str:
        return self.function.offset(
            self.pointers[access], self.kernel.accesses[access].dtype, self.offset(access, position)
        )

    def _locate(
        self, access: int, position: Sequence[Index], lanes: Lanes, shift: Register | None
    ) -> tuple[str, int, Register | None]:
        """The first element's address, how many distinct lanes there are, and their offsets unless consecutive."""
        dtype, strides = self.kernel.accesses[access]
        pointer, stride = self.address(access, position), strides[lanes.axis] if lanes.width > 1 else 0
        if shift is not None and shift.lanes > 1:
            return pointer, lanes.width, shift + self.function.steps(lanes.width, stride)
        if shift is not None:
            pointer = self.function.offset(pointer, dtype, shift)
        if not stride:
            return pointer, 1, None
        return pointer, lanes.width, None if stride == 1 else self.function.steps(lanes.width, stride)

    def load(self, access: int, position: Sequence[Index], lanes: Lanes, shift: Register | None = None) -> Register:
        pointer, count, at = self._locate(access, position, lanes, shift)
        dtype, strides = self.kernel.accesses[access]
        if at is not None and shift is None and is_fixed(stride := strides[lanes.axis]) and 1 < stride <= 4:
            # Quicker than a gather: load all that lies between the lanes too, and pick them out.
            span = lanes.active * stride - (stride - 1)
            block = self.function.load(pointer, dtype, lanes_for(count * stride, 4 * count), span)
            return block.shuffle(block, range(0, count * stride, stride))
        return self.function.load(pointer, dtype, count, lanes.active, at)

    def store(
        self, access: int, x: Register, position: Sequence[Index], lanes: Lanes, shift: Register | None = None
    ) -> None:
        pointer, count, at = self._locate(access, position, lanes, shift)
        self.function.store(pointer, x.splat(count), lanes.active, at)

    def run(
        self, code: tuple[Instruction, ...], position: Sequence[Index], lanes: Lanes, root: Register | None = None
    ) -> Register:
        """Emit `code` for one vector of positions, and give its last value."""
        values = dict(self._invariants[id(code)])
        for i, instruction in enumerate(code):
            if root is not None and instruction.op == "root":
                values[i] = root
            elif i not in values:
                values[i] = self._instruction(instruction, [values[arg] for arg in instruction.args], position, lanes)
        return values[len(code) - 1]

    def _instruction(
        self, instruction: Instruction, args: list[Register], position: Sequence[Index], lanes: Lanes
    ) -> Register:
        f, (op, dtype, _, attr) = self.function, instruction
        if op == "constant":
            if is_fixed(attr):
                return f.constant(constant_value(attr, dtype), dtype)
            return astype(f.index(attr), np.dtype(f"u{dtype.itemsize}")).view(dtype)
        if op == "load":
            return self.load(attr, position, lanes)
        if op == "index":
            first = f.value(f"ptrtoint ptr {self.address(attr, position)} to i64", dtypes.int64) >> 3
            stride = self.kernel.accesses[attr].strides[lanes.axis] if lanes.width > 1 else 0
            return (first + f.steps(lanes.width, stride) if stride else first).view(dtype)
        if op == "gather":
            return self.load(attr[0], position, lanes, args[0] * attr[1])
        if op == "store":
            access, adds, row_stride = attr
            shift = args[1] * row_stride if args[1:] else None
            value = add(self.load(access, position, lanes, shift), args[0]) if adds else args[0]
            self.store(access, value, position, lanes, shift)
            return value
        if op == "check_range":
            return self._check_range(args[0], attr[0], attr[1], lanes)
        if op == "astype":
            return astype(args[0], dtype)
        return uniform(args[0], args[1], dtype) if op == "uniform" else self._elementwise[op](*args)

    def _check_range(self, given: Register, size: int, wrap: bool, lanes: Lanes) -> Register:
        f, wrap, given = self.function, wrap and given.dtype.kind == "i", astype(given, dtypes.int64)
        x = (given < 0).select(given + size, given) if wrap else given
        bad = x.view("u8") >= size
        if bad.lanes > 1 and not is_fixed(lanes.active, bad.lanes):
            bad &= f.steps(bad.lanes, 1) < lanes.active
        with f.when(any_lane(bad)):
            first = given.lane(0)
            for lane in reversed(range(bad.lanes if bad.lanes > 1 else 0)):
                first = bad.lane(lane).select(given.lane(lane), first)
            failed = f.offset("%table", dtypes.int64, FAILED)
            with f.when(f.load(failed, dtypes.int64).eq(0)):
                f.store(f.offset("%table", dtypes.int64, BAD_VALUE), first)
                f.store(failed, f.constant(1))
        return x
