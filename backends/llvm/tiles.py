"""The two inner routines of a matrix product. Products of one module that need the same routine share it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphdl.backend import dtypes

from . import bfloat16
from .ir import Function, Index
from .registers import Register
from .sizes import is_fixed
from .transpose import Square

PANEL_BYTES = 256
"""A shorter piece of a far row of B takes as long to fetch, so narrower tiles share a panel of this width."""

_STEPS_AHEAD = 16
_SHORT_RUN = 3  # so few steps are written out


def _multiply_add(left: Register, right: Register, sums: Register) -> Register:
    return left.intrinsic("fmuladd", right, sums)


class Tile(NamedTuple):
    """sums[:rows, :width] = a[:rows, :depth] @ b[:depth, :width], held in registers while it is summed."""

    dtype: np.dtype
    lanes: int
    rows: int
    real_rows: Index  # the rows after these repeat the last one
    ways: int  # how many neighbouring steps get sums of their own
    width: int
    depth: int
    in_runs: bool  # whether two tables of offsets say where each row starts, and where in a row each run does
    runs: int  # of `depth` steps each
    a_row: int  # strides, in elements
    a_step: int
    b_step: int
    sums_row: int
    continues: bool  # whether to add to the sums if the last argument is not zero
    prefetches: bool
    stretch: int  # unless 0, it asks for another row of the next panel after so many steps
    ahead_step: int
    in_pairs: bool  # whether each word of the operands holds two bfloat16 numbers
    copies: bool = False  # whether it also writes what it reads of b to consecutive rows

    def parameters(self) -> str:
        tables, ahead = ", ptr %row_starts, ptr %run_starts" * self.in_runs, ", ptr %ahead" * bool(self.stretch)
        return f"ptr %a, ptr %b, ptr %sums, i64 %done{tables}{ahead}" + ", ptr %copy" * self.copies

    def define(self, f: Function) -> None:
        dtype, lanes, ways = self.dtype, self.lanes, self.ways
        columns = range(0, self.width, lanes)
        multiply_add = bfloat16.add_products_of_pairs if self.in_pairs else _multiply_add

        def entry(table: str, i: Index) -> Register:
            return f.load(f.offset(table, dtypes.int64, i), dtypes.int64)

        real = [f.least(self.real_rows - 1, i) for i in range(self.rows)]
        rows = [f.offset("%a", dtype, entry("%row_starts", i) if self.in_runs else i * self.a_row) for i in real]

        def step(k: Index, *sums: Register) -> list[Register]:
            return multiply(k * self.a_step, k, sums)

        def run(i: Index, *sums: Register) -> Sequence[Register]:
            start, first = entry("%run_starts", i) if self.in_runs else f.constant(0), i * self.depth

            def step(k: Index, along: Register, *sums: Register) -> list[Register]:
                return [along + self.a_step, *multiply(along, first + k, sums)]

            def stretch(k: Index, *carried: Register) -> list[Register]:
                row = f.offset("%ahead", dtype, f.index(first + k) / self.stretch * self.ahead_step)
                for j in (*range(0, PANEL_BYTES, 64), PANEL_BYTES - 1):  # the row may not start on a line
                    f.prefetch(f.offset(row, dtypes.uint8, j))
                return f.loop(0, self.stretch, 1, lambda j, *carried: step(k + j, *carried), carried)

            carried = [start, *sums]
            if self.stretch:
                return f.loop(0, self.depth, self.stretch, stretch, carried)[1:]
            if not is_fixed(self.depth) or self.depth > _SHORT_RUN:
                return f.loop(0, self.depth, 1, step, carried)[1:]
            for k in range(self.depth):
                carried = step(k, *carried)
            return carried[1:]

        def multiply(along: Index, k: Index, sums: Sequence[Register]) -> list[Register]:
            b = f.offset("%b", dtype, k * self.b_step)
            right = [f.load(f.offset(b, dtype, j), dtype, lanes, min(lanes, self.width - j)) for j in columns]
            for j, vector in zip(columns if self.copies else (), right):
                f.store(f.offset("%copy", dtype, k * self.width + j), vector)
            for j in range(0, self.width if self.prefetches else 0, 64 // dtype.itemsize):
                f.prefetch(f.offset(b, dtype, self.b_step * _STEPS_AHEAD + j))
            totals, results = iter(sums), []
            for row in rows:
                left = f.load(f.offset(row, dtype, along), dtype).splat(lanes)
                results += [multiply_add(left, vector, next(totals)) for vector in right]
            return results

        def steps(k: Index, *sums: Register) -> list[Register]:
            return [total for i in range(ways) for total in step(k + i, *sums[i * count : (i + 1) * count])]

        count, whole = self.rows * len(columns), self.depth - self.depth % ways
        sums = [f.constant(0, dtype).splat(lanes)] * (count * ways)
        if self.in_runs or self.stretch:
            sums = f.loop(0, self.runs, 1, run, sums)
        else:
            sums = f.loop(0, whole, ways, steps, sums, may_be_empty=ways > 1)
        if ways > 1:
            sums = [sum(sums[i + count :: count], sums[i]) for i in range(count)]
            sums = f.loop(whole, self.depth, 1, step, sums, may_be_empty=True)
        for total, offset in zip(sums, (i * self.sums_row + j for i in range(self.rows) for j in columns)):
            place = f.offset("%sums", dtype, offset)
            if self.continues:
                total = f.argument("done").eq(0).select(total, total + f.load(place, dtype, lanes))
            f.store(place, total)


class Packing(NamedTuple):
    """Copy b[:depth, :width] to one strip of columns after another, each in consecutive rows of whole vectors."""

    dtype: np.dtype
    lanes: int
    width: Index
    depth: int
    b_column: int  # strides, in elements
    b_step: int
    strip_width: int
    strips: int

    def parameters(self) -> str:
        return "ptr %b, ptr %packed"

    def define(self, f: Function) -> None:
        dtype, lanes = self.dtype, self.lanes

        def place(k: Index, j: Index) -> str:
            within = j % self.strip_width if self.strips > 1 else j
            strip = (j - within) * f.index(self.depth).intrinsic("smax", lanes) if self.strips > 1 else 0
            return f.offset("%packed", dtype, strip + k * self.strip_width + within)

        def copy_row(k: Index) -> None:
            for j in range(0, self.width if isinstance(self.width, int) else self.strips * self.strip_width, lanes):
                source = f.offset("%b", dtype, k * self.b_step + j * self.b_column)
                at = None if self.b_column == 1 else f.steps(lanes, self.b_column)
                vector = f.load(source, dtype, lanes, f.least(self.width - j, lanes), at)
                f.store(place(k, j), vector)
                if self.b_column == 1:
                    f.prefetch(f.offset(source, dtype, _STEPS_AHEAD * self.b_step))

        def transpose_columns(j: Index, columns: Index) -> None:
            square = Square(dtype, lanes, columns, f.least(self.depth, lanes))

            def transpose(k: Index) -> None:
                k = f.least(k, self.depth - square.width)  # the last square overlaps the one before it
                source = f.offset("%b", dtype, k + j * self.b_column)
                square.call(f, source, self.b_column, place(k, j), self.strip_width)

            f.loop(0, self.depth, lanes, transpose)

        if self.b_step != 1 or self.b_column == 1:
            f.loop(0, self.depth, 1, copy_row)
        elif is_fixed(self.width):
            whole = self.width - self.width % lanes
            f.loop(0, whole, lanes, lambda j: transpose_columns(j, lanes))
            f.loop(whole, self.width, lanes, lambda j: transpose_columns(j, self.width - j))
        else:
            f.loop(0, self.width, lanes, lambda j: transpose_columns(j, f.least(self.width - j, lanes)))
