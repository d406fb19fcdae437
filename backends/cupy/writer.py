"""Writer: the lines of one kernel's CUDA C, and the words of its one argument.

Places, sizes, strides and constants are all 64-bit words, so one compiled function serves every shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..lowering import Instruction, Kernel
from .expressions import C_TYPES, expression, from_bits

TABLE, CHECK, SCRATCH, STAGE = range(4)
"""The first words: the program's table, the launch's number among its checks, spare memory, and the pass."""

WHOLE, PARTS, MERGE = range(3)
"""The stages. Where a first pass leaves parts of each result in the scratch, a second one merges them."""

BLOCK, WARP = 256, 32
BLOCKS_TO_FILL = 1024  # about as many as a large GPU runs at once


class Pass(NamedTuple):
    """One launch of a kernel."""

    grid: tuple[int, ...]
    block: tuple[int]
    stage: int = WHOLE


class Writer:
    """Collects the lines and the words of one kernel. The index along axis n is called `i<n>`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self.words = [0] * (STAGE + 1)
        self.pointers: dict[int, int] = {}  # for each access, the word that takes its place
        self.scratch_size = 0  # in bytes
        self._strides: dict[tuple[int, tuple[int, ...]], str] = {}
        self._sizes = kernel.shape + kernel.reduced
        self.kept, self.reduced = range(len(kernel.shape)), range(len(kernel.shape), len(self._sizes))

    def add(self, *lines: str) -> None:
        self.lines += lines

    def word(self, value: int) -> str:
        self.words.append(value - (1 << 64) if value >= 1 << 63 else value)
        return f"w.at[{len(self.words) - 1}]"

    def locate(self, flat: str, axes: range) -> None:
        """Define the indices along `axes` from their flat position."""
        for axis in reversed(axes[1:]):
            size = self.word(self._sizes[axis])
            self.add(f"const u64 q{axis} = (u64){flat} / (u64){size};")
            self.add(f"const i64 i{axis} = {flat} - q{axis} * {size};")
            flat = f"q{axis}"
        if axes:
            self.add(f"const i64 i{axes[0]} = {flat};")

    def _offset(self, access: int) -> str:
        strides, terms = self.kernel.accesses[access].strides, []
        for axis, stride in enumerate(strides):
            if stride not in (0, 1) and (axis, strides) not in self._strides:
                self._strides[axis, strides] = self.word(stride)
            if stride:
                terms.append(f"i{axis}" if stride == 1 else f"i{axis} * {self._strides[axis, strides]}")
        return " + ".join(terms) or "0"

    def number_threads(self) -> None:
        self.add("const i64 position = (i64)blockIdx.x * blockDim.x + threadIdx.x;")

    def pointer(self, access: int) -> str:
        """The name of an operand's first element."""
        if access not in self.pointers:
            self.pointers[access] = len(self.words)
            kind = C_TYPES[self.kernel.accesses[access].dtype]
            self.declarations.append(f"{kind}* const p{access} = look_up<{kind}>(table, {self.word(0)});")
        return f"p{access}"

    def element(self, access: int, shift: str = "") -> str:
        return f"{self.pointer(access)}[{self._offset(access)}{shift}]"

    def scratch(self, kind: str) -> str:
        return f"look_up<{kind}>(table, w.at[{SCRATCH}])"

    def run(self, code: tuple[Instruction, ...], only: Iterable[int] | None = None) -> str:
        """Write `code`, or `only` some of it, for one position. Gives the name of its last value.

        The lines before must have defined the indices, the flat `position` for a check, and `total` for a root.
        """
        for i in range(len(code)) if only is None else only:
            op, dtype, args, attr = code[i]
            names = [f"v{arg}" for arg in args]
            if op == "store":
                self._store(names, dtype, *attr)
            else:
                value = self._value(code[i], names, [code[arg].dtype for arg in args])
                self.add(f"const {C_TYPES[dtype]} v{i} = ({C_TYPES[dtype]})({value});")
        return f"v{len(code) - 1}"

    def _store(self, names: list[str], dtype: np.dtype, access: int, adds: bool, row_stride: int) -> None:
        place = self.element(access, f" + {names[1]} * {self.word(row_stride)}" if names[1:] else "")
        self.add(f"{place} = {combined('add', dtype, place, names[0]) if adds else names[0]};")

    def _value(self, instruction: Instruction, names: list[str], types: list[np.dtype]) -> str:
        op, dtype, _, attr = instruction
        if op == "constant":
            return from_bits(self.word(attr), dtype)
        if op == "load":
            return self.element(attr)
        if op == "index":
            return self._offset(attr)
        if op == "gather":
            return self.element(attr[0], f" + {names[0]} * {self.word(attr[1])}")
        if op == "root":
            return "total"
        if op == "check_range":
            size, wrap = self.word(attr[0]), self.word(int(attr[1] and types[0].kind == "i"))
            return f"check_range((i64){names[0]}, {size}, {wrap} != 0, position, table, ticket)"
        return expression(op, dtype, names, types)


def combined(op: str, dtype: np.dtype, a: str, b: str) -> str:
    return f"({C_TYPES[dtype]})({expression(op, dtype, [a, b], [dtype, dtype])})"


def power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def one_thread_each(count: int, stage: int = WHOLE) -> Pass:
    """A launch of at least `count` threads, which `Writer.number_threads` tells apart."""
    block = min(BLOCK, power_of_two(count))
    return Pass((-(-count // block),), (block,), stage)
