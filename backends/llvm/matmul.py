"""Matrix products, in tiles that fit the vector registers, each followed at once by the kernel's body.

A unit of work is a block of rows times a panel of columns. Every element is summed in one fixed order, so the result
does not depend on how the units are shared out.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .emitter import Emitter, Lanes, Work, cycles_of, lanes_for
from .ir import Function, Index, Module, Register
from .transpose import transposed

_DEPTH_BYTES = 4096  # the most of a row of A that one pass takes; longer sums go in blocks
_BLOCK_BYTES = 512 * 1024  # a block of A's rows should stay in the second-level cache
_ROWS_WORTH_PACKING = 48
_FAR_BYTES = 512  # processors do not foresee strides this long, so we prefetch
_STEPS_AHEAD = 16


def emit_matmul(emitter: Emitter) -> Work:
    return _Product(emitter).emit()


class _Product:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.function, kernel = emitter, emitter.function, emitter.kernel
        *self.batch, self.rows, self.columns = kernel.shape
        (self.depth,), self.dtype = kernel.reduced, kernel.accesses[0].dtype
        self.a_row, _, self.a_step = kernel.accesses[0].strides[-3:]
        _, self.b_column, self.b_step = kernel.accesses[1].strides[-3:]
        registers, itemsize = emitter.target.registers, self.dtype.itemsize

        self.lanes = lanes_for(self.columns, emitter.target.vector_bits // (8 * itemsize))
        vectors = min(max(registers // 8, 8 // self.rows), -(-self.columns // self.lanes))
        self.panel = vectors * self.lanes
        self.tile_rows = min(self.rows, 8, (registers - vectors - 1) // vectors or 1)
        self.passes = -(-self.depth * itemsize // _DEPTH_BYTES)
        self.pass_depth = self.depth if self.passes == 1 else -(-self.depth // (16 * self.passes)) * 16
        b_is_far = abs(self.b_step) * itemsize >= max(_FAR_BYTES, _BLOCK_BYTES // (2 * self.depth))
        reused = self.rows >= (_ROWS_WORTH_PACKING if not b_is_far else 2 * self.tile_rows + 1)
        self.packs = self.b_column != 1 or (reused and self.columns > self.panel)
        self.prefetches = b_is_far and not self.packs

        self.panels = -(-self.columns // self.panel)
        padded = math.prod(self.batch) * self.rows * max(self.columns, 64 // itemsize)
        self.cycles = padded * (self.depth * itemsize / 128 + cycles_of(kernel.body))
        most_rows = min(_BLOCK_BYTES // (self.pass_depth * itemsize), 1024 if self.passes == 1 else 256)
        blocks = -(-self.rows // most_rows)
        if self.cycles > 4e4:  # enough units to share out, but not so many that packing is repeated often
            blocks = max(blocks, min(self.rows // 32, -(-4 // (self.panels * math.prod(self.batch)))))
        self.block_rows = -(-self.rows // (blocks * self.tile_rows)) * self.tile_rows

        f = self.function
        self.sums = f.scratch(self.dtype, (self.tile_rows if self.passes == 1 else self.block_rows) * self.panel)
        self.packed = f.scratch(self.dtype, self.pass_depth * self.panel) if self.packs else ""

    def emit(self) -> Work:
        f, last_width = self.function, self.columns - (self.panels - 1) * self.panel

        def unit(*position: Index) -> None:
            *batch, block, panel = position
            start = block * self.block_rows
            stop = f.least(start + self.block_rows, self.rows)
            if last_width == self.panel or self.panels == 1:
                self._panel(batch, start, stop, panel * self.panel, last_width)
                return
            is_last = f.index(panel).eq(self.panels - 1)
            with f.when(~is_last):
                self._panel(batch, start, stop, panel * self.panel, self.panel)
            with f.when(is_last):
                self._panel(batch, start, stop, self.columns - last_width, last_width)

        units = self.emitter.for_each_unit([*self.batch, -(-self.rows // self.block_rows), self.panels], unit)
        return Work(units, self.cycles)

    def _panel(self, batch: list[Index], start: Index, stop: Index, column: Index, width: int) -> None:
        f, dtype = self.function, self.dtype

        def one_pass(k: Index) -> None:
            depth = f.least(self.depth - k, self.pass_depth)
            b, b_step, loaded = self.emitter.address(1, [*batch, 0, column, k]), self.b_step, width
            if self.packs:
                name = _packer(f.module, dtype, self.lanes, width, self.panel, self.b_column, self.b_step)
                f.call(name, [f"ptr {b}", f.index(depth), f"ptr {self.packed}"])
                b, b_step, loaded = self.packed, self.panel, -(-width // self.lanes) * self.lanes

            def one_tile(row: Index) -> None:
                count = f.least(stop - row, self.tile_rows) if self.rows % self.tile_rows else self.tile_rows
                sums = f.offset(self.sums, dtype, 0 if self.passes == 1 else (row - start) * self.panel)
                a = self.emitter.address(0, [*batch, row, 0, k])
                strides = [f.constant(stride) for stride in (self.a_row, self.a_step, b_step)]
                for rows in {self.tile_rows, self.rows % self.tile_rows} - {0}:
                    name = _tile(
                        f.module, dtype, self.lanes, rows, loaded, self.panel, self.passes > 1, self.prefetches
                    )
                    with f.when(f.index(count).eq(rows)):
                        f.call(name, [f"ptr {a}", f"ptr {b}", f"ptr {sums}", *strides, f.index(depth), f.index(k)])
                with f.when(f.index(k + depth).eq(self.depth)):
                    f.loop(
                        0,
                        count,
                        1,
                        lambda i: self._finish_row(
                            [*batch, row + i], column, width, f.offset(sums, dtype, i * self.panel)
                        ),
                    )

            f.loop(start, stop, self.tile_rows, one_tile)

        f.loop(0, self.depth, self.pass_depth, one_pass)

    def _finish_row(self, position: list[Index], column: Index, width: int, sums: str) -> None:
        f, whole = self.function, width - width % self.lanes

        def visit(j: Index, active: int = self.lanes) -> None:
            product = f.load(f.offset(sums, self.dtype, j), self.dtype, self.lanes)
            lanes = Lanes(len(position), self.lanes, active)
            self.emitter.run(self.emitter.kernel.body, [*position, column + j], lanes, product)

        f.loop(0, whole, self.lanes, visit)
        if whole < width:
            visit(whole, width - whole)


def _helper(module: Module, name: str, parameters: str, fill: Callable[[Function], None]) -> str:
    """A function that the products of one module share."""
    name = name.replace("-", "_")
    if name not in module.functions:
        fill(Function(module, name, parameters, "noinline"))
    return name


def _tile(
    module: Module, dtype: np.dtype, lanes: int, rows: int, width: int, panel: int, continues: bool, prefetches: bool
) -> str:
    """sums[:rows, :width] = a[:rows, :depth] @ b[:depth, :width], plus what is there if the sum is under way."""

    def fill(f: Function) -> None:
        a_row, a_step, b_step = (f.argument(name) for name in ("a_row", "a_step", "b_step"))
        columns = range(0, width, lanes)
        a_rows = [f.offset("%a", dtype, a_row * i) for i in range(rows)]

        def step(k: Register, *sums: Register) -> list[Register]:
            b, along = f.offset("%b", dtype, k * b_step), k * a_step
            right = [f.load(f.offset(b, dtype, j), dtype, lanes, min(lanes, width - j)) for j in columns]
            for j in range(0, width if prefetches else 0, 64 // dtype.itemsize):
                f.prefetch(f.offset(f.offset(b, dtype, b_step * _STEPS_AHEAD), dtype, j))
            totals, results = iter(sums), []
            for row in a_rows:
                left = f.load(f.offset(row, dtype, along), dtype).splat(lanes)
                results += [left.intrinsic("fmuladd", vector, next(totals)) for vector in right]
            return results

        sums = f.loop(0, f.argument("depth"), 1, step, [f.constant(0, dtype).splat(lanes)] * (rows * len(columns)))
        for total, offset in zip(sums, (i * panel + j for i in range(rows) for j in columns)):
            place = f.offset("%sums", dtype, offset)
            if continues:
                total = f.argument("done").eq(0).select(total, total + f.load(place, dtype, lanes))
            f.store(place, total)

    parameters = "ptr %a, ptr %b, ptr %sums, i64 %a_row, i64 %a_step, i64 %b_step, i64 %depth, i64 %done"
    return _helper(module, f"tile_{dtype}_{lanes}_{rows}_{width}_{panel}_{continues}_{prefetches}", parameters, fill)


def _packer(module: Module, dtype: np.dtype, lanes: int, width: int, panel: int, column: int, step: int) -> str:
    """Copy b[:depth, :width] to consecutive rows of `panel` elements, padded with zeros to whole vectors."""

    def fill(f: Function) -> None:
        depth = f.argument("depth")

        def copy_row(k: Register) -> None:
            for j in range(0, width, lanes):
                at = None if column == 1 else f.steps(lanes, column)
                vector = f.load(f.offset("%b", dtype, k * step + j * column), dtype, lanes, min(lanes, width - j), at)
                f.store(f.offset("%packed", dtype, k * panel + j), vector)
                if column == 1:
                    f.prefetch(f.offset("%b", dtype, (k + _STEPS_AHEAD) * step + j))

        def transpose(j: Index, count: int, k: Register) -> None:
            first, zero = f.offset("%b", dtype, k + j * column), f.constant(0, dtype).splat(lanes)
            block = [
                f.load(f.offset(first, dtype, i * column), dtype, lanes) if i < count else zero for i in range(lanes)
            ]
            target = f.offset("%packed", dtype, k * panel + j)
            for i, vector in enumerate(transposed(block)):
                f.store(f.offset(target, dtype, i * panel), vector)

        done = f.constant(0)
        if step == 1 and column != 1:
            done, whole = depth & -lanes, width - width % lanes
            with f.when(done > 0):
                f.loop(0, whole, lanes, lambda j: f.loop(0, done, lanes, lambda k: transpose(j, lanes, k)))
                if whole < width:
                    f.loop(0, done, lanes, lambda k: transpose(whole, width - whole, k))
        with f.when(done < depth):
            f.loop(done, depth, 1, copy_row)

    return _helper(
        module, f"pack_{dtype}_{lanes}_{width}_{panel}_{column}_{step}", "ptr %b, i64 %depth, ptr %packed", fill
    )
