"""Sums, extremes and running totals as CUDA C. No result depends on the order in which threads run."""

from __future__ import annotations

import math

import numpy as np

from graphdl.backend import dtypes

from ..lowering import Kernel
from .expressions import C_TYPES, from_bits
from .writer import BLOCK, BLOCKS_TO_FILL, MERGE, PARTS, STAGE, WARP, WHOLE, Pass, Writer, combined, power_of_two

_COMBINE = {"sum": "add", "cumulative_sum": "add", "max": "maximum", "min": "minimum"}
_SECTOR = 8  # so many float32 neighbours are read at once in any case
_MOST_TERMS_A_LANE = 32  # beyond this, a second pass costs less than waiting for one load after another


class _Teams:
    """Gives each result a team of `lanes` threads in one block, `step` apart. Each thread starts a `total`."""

    def __init__(self, writer: Writer, side_by_side: bool) -> None:
        kernel = writer.kernel
        self.count, self.terms = math.prod(kernel.shape), math.prod(kernel.reduced)
        self.op, dtype = _COMBINE[kernel.root or ""], kernel.prologue[-1].dtype
        self.dtype = dtypes.float64 if self.op == "add" and dtype.kind == "f" else dtype
        self.type = C_TYPES[self.dtype]
        abreast = WARP if self.count >= BLOCKS_TO_FILL * _SECTOR else min(_SECTOR, power_of_two(self.count))
        room = BLOCK if side_by_side else BLOCK // abreast
        self.lanes = min(room, power_of_two(self.terms / 4))
        teams = min(BLOCK // self.lanes, power_of_two(self.count))
        self.blocks, self.block = -(-self.count // teams), (teams * self.lanes,)
        self.parts = max(1, min(BLOCKS_TO_FILL // self.blocks, self.terms // (_MOST_TERMS_A_LANE * self.lanes)))
        writer.scratch_size = self.parts * self.count * self.dtype.itemsize if self.parts > 1 else 0
        writer.add(
            f"__shared__ {self.type} totals[{BLOCK}];",
            f"{self.type}* const parts = {writer.scratch(self.type)};",
            f"const i32 me = threadIdx.x, lanes = (i32){writer.word(self.lanes)}, teams = blockDim.x / lanes;",
            f"const i32 step = (i32){writer.word(1 if side_by_side else teams)}, lane = me / step % lanes;",
            "const i64 position = (i64)blockIdx.x * teams + (step == 1 ? me / lanes : me % teams);",
            f"const i64 count = {writer.word(self.count)}, terms = {writer.word(self.terms)};",
            f"{self.type} total = ({self.type})({from_bits(writer.word(self._neutral_bits()), self.dtype)});",
        )
        writer.locate("position", writer.kept)

    def passes(self, last_grid: tuple[int, ...]) -> list[Pass]:
        first = [Pass((self.blocks, self.parts), self.block, PARTS)] if self.parts > 1 else []
        return [*first, Pass(last_grid, self.block, MERGE if first else WHOLE)]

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


def reduction(writer: Writer) -> list[Pass]:
    """Where few results have many terms, a first pass leaves parts of each in the scratch and a second merges them."""
    kernel, teams = writer.kernel, _Teams(writer, _reads_along_rows(writer.kernel))
    writer.add(
        f"if (position < count && w.at[{STAGE}] == {MERGE})",
        f"for (i64 r = lane; r < {writer.word(teams.parts)}; r += lanes) {teams.take('parts[r * count + position]')}",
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
        f"if (w.at[{STAGE}] == {PARTS}) {{ parts[blockIdx.y * count + position] = total; return; }}",
    )
    writer.run(kernel.body)
    return teams.passes(last_grid=(teams.blocks,))


def running_totals(writer: Writer) -> list[Pass]:
    """Each lane adds up a stretch, and then goes through it again on top of the totals of the lanes before it.

    Where several blocks share the terms, a first pass leaves each one's total in the scratch. The three levels are
    always added in the same way, so that the totals of non-negative terms never fall between stretches.
    """
    code, teams = writer.kernel.prologue, _Teams(writer, _reads_along_rows(writer.kernel))
    writer.add(
        f"const i64 stretch = {writer.word(-(-teams.terms // (teams.parts * teams.lanes)))};",
        "const i64 first = ((i64)blockIdx.y * lanes + lane) * stretch;",
        "const i64 stop = position >= count ? 0 : first + stretch < terms ? first + stretch : terms;",
        "for (i64 r = first; r < stop; ++r) {",
    )
    writer.locate("r", writer.reduced)
    writer.add(
        teams.take(writer.run(code, [i for i, instruction in enumerate(code) if instruction.op != "store"])),
        "}",
        "totals[me] = total;",
        "__syncthreads();",
        "if (position >= count) return;",
        "total = 0;",
        f"for (i32 back = lane; back; --back) {teams.take('totals[me - back * step]')}",
        f"const {teams.type} before = total;",
        f"if (w.at[{STAGE}] == {PARTS}) {{",
        teams.take("totals[me]"),
        "if (lane == lanes - 1) parts[blockIdx.y * count + position] = total;",
        "return;",
        "}",
        "total = 0;",
        f"for (i64 part = 0; part < blockIdx.y; ++part) {teams.take('parts[part * count + position]')}",
        f"const {teams.type} base = total;",
        "total = 0;",
        "for (i64 r = first; r < stop; ++r) {",
    )
    writer.locate("r", writer.reduced)
    writer.add(teams.take(writer.run(code)))
    writer.add(f"const {teams.type} in_block = {combined('add', teams.dtype, 'before', 'total')};")
    result = combined("add", teams.dtype, "base", "in_block")
    writer.add(f"{writer.element(0)} = ({C_TYPES[code[-1].dtype]}){result};", "}")
    return teams.passes(last_grid=(teams.blocks, teams.parts))
