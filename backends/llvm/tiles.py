"""The two inner routines of a matrix product. Products of one module that need the same routine share it."""

from typing import NamedTuple

import numpy as np

from .ir import Function, Index, Module, Register
from .transpose import Square

_STEPS_AHEAD = 16


class Tile(NamedTuple):
    """sums[:rows, :width] = a[:rows, :depth] @ b[:depth, :width], held in registers while it is summed."""

    dtype: np.dtype
    lanes: int
    rows: int
    width: int
    depth: int
    a_row: int  # strides, in elements
    a_step: int
    b_step: int
    sums_row: int
    continues: bool  # whether to add to the sums if the last argument is not zero
    prefetches: bool

    def define(self, module: Module, name: str) -> None:
        f, dtype, lanes = (
            Function(module, name, "ptr %a, ptr %b, ptr %sums, i64 %done", "noinline"),
            self.dtype,
            self.lanes,
        )
        columns = range(0, self.width, lanes)

        def step(k: Index, *sums: Register) -> list[Register]:
            a, b = f.offset("%a", dtype, k * self.a_step), f.offset("%b", dtype, k * self.b_step)
            right = [f.load(f.offset(b, dtype, j), dtype, lanes, min(lanes, self.width - j)) for j in columns]
            for j in range(0, self.width if self.prefetches else 0, 64 // dtype.itemsize):
                f.prefetch(f.offset(b, dtype, self.b_step * _STEPS_AHEAD + j))
            totals, results = iter(sums), []
            for i in range(self.rows):
                left = f.load(f.offset(a, dtype, i * self.a_row), dtype).splat(lanes)
                results += [left.intrinsic("fmuladd", vector, next(totals)) for vector in right]
            return results

        def steps(k: Index, *sums: Register) -> list[Register]:
            return [total for i in range(ways) for total in step(k + i, *sums[i * count : (i + 1) * count])]

        # With few sums each addition would wait for the last, so neighbouring steps get sums of their own.
        count = self.rows * len(columns)
        ways = max(min(8 // count, self.depth // 8), 1)
        whole = self.depth - self.depth % ways
        parts = f.loop(0, whole, ways, steps, [f.constant(0, dtype).splat(lanes)] * (count * ways))
        sums = f.loop(whole, self.depth, 1, step, [sum(parts[i + count :: count], parts[i]) for i in range(count)])
        for total, offset in zip(sums, (i * self.sums_row + j for i in range(self.rows) for j in columns)):
            place = f.offset("%sums", dtype, offset)
            if self.continues:
                total = f.argument("done").eq(0).select(total, total + f.load(place, dtype, lanes))
            f.store(place, total)


class Packing(NamedTuple):
    """Copy b[:depth, :width] to consecutive rows, padded with zeros to whole vectors."""

    dtype: np.dtype
    lanes: int
    width: int
    depth: int
    b_column: int  # strides, in elements
    b_step: int
    packed_row: int

    def define(self, module: Module, name: str) -> None:
        f, dtype, lanes = Function(module, name, "ptr %b, ptr %packed", "noinline"), self.dtype, self.lanes

        def copy_row(k: Index) -> None:
            for j in range(0, self.width, lanes):
                source = f.offset("%b", dtype, k * self.b_step + j * self.b_column)
                at = None if self.b_column == 1 else f.steps(lanes, self.b_column)
                vector = f.load(source, dtype, lanes, min(lanes, self.width - j), at)
                f.store(f.offset("%packed", dtype, k * self.packed_row + j), vector)
                if self.b_column == 1:
                    f.prefetch(f.offset(source, dtype, _STEPS_AHEAD * self.b_step))

        def transpose_columns(j: Index, columns: int) -> None:
            square = Square(dtype, lanes, columns, min(lanes, self.depth))

            def transpose(k: Index) -> None:
                k = f.least(k, self.depth - square.width)  # the last square overlaps the one before it
                source = f.offset("%b", dtype, k + j * self.b_column)
                target = f.offset("%packed", dtype, k * self.packed_row + j)
                square.call(f, source, self.b_column, target, self.packed_row)

            f.loop(0, self.depth, lanes, transpose)

        if self.b_step == 1 and self.b_column != 1:
            f.in_vectors(self.width, lanes, transpose_columns)
        else:
            f.loop(0, self.depth, 1, copy_row)
