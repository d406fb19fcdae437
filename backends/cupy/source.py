"""A kernel of `lowering` as CUDA C.

A kernel takes one argument, a struct of 64-bit words. Addresses, sizes, strides and constants are all words, so one
compiled function serves every shape. No result depends on the order in which threads run.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphdl.backend import dtypes

from ..lowering import Instruction, Kernel
from .expressions import C_TYPES, expression, from_bits

STATUS, TICKET, SCRATCH, STAGE = range(4)
"""The first words: where failed checks are noted, this launch's number if it checks, spare memory, and the pass."""

_WHOLE, _PARTS, _MERGE = range(3)
_BLOCK, _WARP = 256, 32
_BLOCKS_TO_FILL = 1024  # about as many as a large GPU runs at once
_COMBINE = {"sum": "add", "cumulative_sum": "add", "max": "maximum", "min": "minimum"}


class Pass(NamedTuple):
    """One launch of a kernel."""

    grid: tuple[int, ...]
    block: tuple[int]
    stage: int = _WHOLE


class Code(NamedTuple):
    name: str
    text: str
    words: list[int]
    pointers: dict[int, int]  # for each access, the word that takes its address
    passes: list[Pass]
    scratch_size: int  # in bytes


def generate(kernel: Kernel, in_place: bool = False) -> Code:
    """`kernel`, which is no matrix product. `in_place` says that it overwrites something that it reads."""
    writer = _Writer(kernel)
    if kernel.root == "cumulative_sum":
        passes = _running_totals(writer)
    elif kernel.root:
        passes = _reduction(writer)
    else:
        passes = _scatter(writer, in_place) if kernel.ordered else _elementwise(writer)
    # After a failed check every kernel returns at once, so the host need not wait for the check's answer.
    body = f"""(const Words<{len(writer.words)}> w) {{
u64* const status = (u64*)w.at[{STATUS}];
const u64 ticket = w.at[{TICKET}], failed = status ? *status : 0;
if (failed && failed != ticket) return;
{chr(10).join(writer.lines)}
}}
"""
    name = "kernel_" + hashlib.sha256(body.encode()).hexdigest()[:24]
    text = f'extern "C" __global__ void __launch_bounds__({_BLOCK}) {name}{body}'
    return Code(name, text, writer.words, writer.pointers, passes, writer.scratch_size)


class _Writer:
    """Collects the lines and the words of one kernel. The index along axis n is called `i<n>`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.words = [0] * (STAGE + 1)
        self.pointers: dict[int, int] = {}
        self.scratch_size = 0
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

    def element(self, access: int, shift: str = "") -> str:
        if access not in self.pointers:
            self.pointers[access] = len(self.words)
            self.word(0)
        pointer = f"({C_TYPES[self.kernel.accesses[access].dtype]}*)w.at[{self.pointers[access]}]"
        return f"({pointer})[{self._offset(access)}{shift}]"

    def run(self, code: tuple[Instruction, ...], only: Iterable[int] | None = None) -> str:
        """Write `code`, or `only` some of it, for one position. Gives the name of its last value."""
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
        if not adds:
            self.add(f"{place} = {names[0]};")
            return
        # The padding of a sparse matrix is zeros that all go to one row, and so to the same threads.
        condition = f"if ({names[0]} != 0) " if names[1:] else ""
        self.add(f"{condition}{place} = {combined('add', dtype, place, names[0])};")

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
            return f"check_range((i64){names[0]}, {size}, {wrap} != 0, position, status, ticket)"
        return expression(op, dtype, names, types)


def combined(op: str, dtype: np.dtype, a: str, b: str) -> str:
    return f"({C_TYPES[dtype]})({expression(op, dtype, [a, b], [dtype, dtype])})"


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _one_thread_each(writer: _Writer, count: int) -> list[Pass]:
    writer.add("const i64 position = (i64)blockIdx.x * blockDim.x + threadIdx.x;")
    writer.add(f"if (position >= {writer.word(count)}) return;")
    block = min(_BLOCK, _power_of_two(count))
    return [Pass((-(-count // block),), (block,))]


def _elementwise(writer: _Writer) -> list[Pass]:
    passes = _one_thread_each(writer, math.prod(writer.kernel.shape))
    writer.locate("position", writer.kept)
    writer.run(writer.kernel.body)
    return passes


def _scatter(writer: _Writer, in_place: bool) -> list[Pass]:
    """Each element of the target belongs to one thread, which goes through all entries in order and takes its own.

    So the last write wins and sums repeat, as they would not with atomic operations.
    """
    shape, body = writer.kernel.shape, writer.kernel.body
    store = body[-1]
    rank = writer.kernel.accesses[store.attr[0]].strides.count(0)
    entries, width = math.prod(shape[:rank]), math.prod(shape[rank:])
    # All owners compute every entry's row, which one of them could be overwriting the makings of.
    owners = 1 if in_place else _power_of_two(min(entries / 8, _BLOCKS_TO_FILL * _WARP / width))
    for_row = {store.args[1]}
    for i in reversed(range(len(body))):
        if i in for_row:
            for_row.update(body[i].args)

    passes = _one_thread_each(writer, owners * width)
    size = writer.word(width)
    writer.add(f"const i64 owner = position / {size}, column = position - owner * {size};")
    writer.locate("column", writer.kept[rank:])
    writer.add(f"for (i64 entry = 0; entry < {writer.word(entries)}; ++entry) {{")
    writer.locate("entry", writer.kept[:rank])
    writer.run(body, sorted(for_row))
    writer.add(f"if ((((u32)v{store.args[1]} * 2654435761u >> 16) & {writer.word(owners - 1)}) != owner) continue;")
    writer.run(body, [i for i in range(len(body)) if i not in for_row])
    writer.add("}")
    return passes


class _Teams:
    """Gives each result a team of `lanes` threads in one block, `step` apart. Each thread starts a `total`."""

    def __init__(self, writer: _Writer, side_by_side: bool) -> None:
        kernel = writer.kernel
        self.count, self.terms = math.prod(kernel.shape), math.prod(kernel.reduced)
        self.op, dtype = _COMBINE[kernel.root or ""], kernel.prologue[-1].dtype
        self.dtype = dtypes.float64 if self.op == "add" and dtype.kind == "f" else dtype
        self.type = C_TYPES[self.dtype]
        room = _BLOCK if side_by_side else _BLOCK // min(_WARP, _power_of_two(self.count))
        self.lanes = min(room, _power_of_two(self.terms / 4))
        teams = min(_BLOCK // self.lanes, _power_of_two(self.count))
        self.blocks, self.block = -(-self.count // teams), (teams * self.lanes,)
        writer.add(
            f"__shared__ {self.type} totals[{_BLOCK}];",
            f"const i32 me = threadIdx.x, lanes = (i32){writer.word(self.lanes)}, teams = blockDim.x / lanes;",
            f"const i32 step = (i32){writer.word(1 if side_by_side else teams)}, lane = me / step % lanes;",
            "const i64 position = (i64)blockIdx.x * teams + (step == 1 ? me / lanes : me % teams);",
            f"const i64 count = {writer.word(self.count)}, terms = {writer.word(self.terms)};",
            f"{self.type} total = ({self.type})({from_bits(writer.word(self._neutral_bits()), self.dtype)});",
        )
        writer.locate("position", writer.kept)

    def _neutral_bits(self) -> int:
        kind = self.dtype.kind
        limits = (-np.inf, np.inf) if kind == "f" else (0, 1) if kind == "b" else _integer_limits(self.dtype)
        neutral = 0 if self.op == "add" else limits[self.op == "minimum"]
        return np.array(neutral, self.dtype).view(f"u{self.dtype.itemsize}").item()

    def take(self, term: str) -> str:
        """The statement that brings `term` into the total."""
        return f"{{ const {self.type} term = {term}; total = {combined(self.op, self.dtype, 'total', 'term')}; }}"


def _integer_limits(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _reads_along_rows(kernel: Kernel) -> bool:
    """Whether neighbours in memory belong to one result, so that neighbouring threads should too."""
    if not kernel.shape or not kernel.reduced:
        return True
    read = [kernel.accesses[i.attr].strides for i in kernel.prologue if i.op == "load"]
    return sum(abs(x[-1]) > 1 for x in read) <= sum(abs(x[len(kernel.shape) - 1]) > 1 for x in read)


def _reduction(writer: _Writer) -> list[Pass]:
    """Where few results have many terms, a first pass leaves parts of each in the scratch and a second merges them."""
    kernel, teams = writer.kernel, _Teams(writer, _reads_along_rows(writer.kernel))
    parts = max(1, min(_BLOCKS_TO_FILL // teams.blocks, teams.terms // (64 * teams.lanes)))
    writer.add(
        f"{teams.type}* const parts = ({teams.type}*)w.at[{SCRATCH}];",
        f"if (position < count && w.at[{STAGE}] == {_MERGE})",
        f"for (i64 r = lane; r < {writer.word(parts)}; r += lanes) {teams.take('parts[r * count + position]')}",
        "else if (position < count)",
        "for (i64 r = (i64)blockIdx.y * lanes + lane; r < terms; r += (i64)gridDim.y * lanes) {",
    )
    writer.locate("r", writer.reduced)
    writer.add(
        teams.take(writer.run(kernel.prologue)),
        "}",
        "for (i32 apart = lanes / 2; apart; apart /= 2) {",
        "if (lane < 2 * apart) totals[me] = total;",
        "__syncthreads();",
        f"if (lane < apart) {teams.take('totals[me + apart * step]')}",
        "}",
        "if (position >= count || lane) return;",
        f"if (w.at[{STAGE}] == {_PARTS}) {{ parts[blockIdx.y * count + position] = total; return; }}",
    )
    writer.run(kernel.body)
    if parts == 1:
        return [Pass((teams.blocks,), teams.block)]
    writer.scratch_size = parts * teams.count * teams.dtype.itemsize
    return [Pass((teams.blocks, parts), teams.block, _PARTS), Pass((teams.blocks,), teams.block, _MERGE)]


def _running_totals(writer: _Writer) -> list[Pass]:
    """Each lane adds up a stretch, and then goes through it again on top of the totals of the lanes before it."""
    code, teams = writer.kernel.prologue, _Teams(writer, _reads_along_rows(writer.kernel))
    writer.add(
        "const i64 stretch = (terms + lanes - 1) / lanes, first = lane * stretch;",
        "const i64 stop = position >= count ? 0 : first + stretch < terms ? first + stretch : terms;",
        "for (i64 r = first; r < stop; ++r) {",
    )
    writer.locate("r", writer.reduced)
    writer.add(
        teams.take(writer.run(code, [i for i, instruction in enumerate(code) if instruction.op != "store"])),
        "}",
        "totals[me] = total;",
        "__syncthreads();",
        "total = 0;",
        f"for (i32 back = lane; back; --back) {teams.take('totals[me - back * step]')}",
        # Kept apart from the running sum, so that the totals of non-negative terms never fall between stretches.
        f"const {teams.type} before = total;",
        "total = 0;",
        "for (i64 r = first; r < stop; ++r) {",
    )
    writer.locate("r", writer.reduced)
    writer.add(teams.take(writer.run(code)))
    result = combined("add", teams.dtype, "before", "total")
    writer.add(f"{writer.element(0)} = ({C_TYPES[code[-1].dtype]}){result};", "}")
    return [Pass((teams.blocks,), teams.block)]
