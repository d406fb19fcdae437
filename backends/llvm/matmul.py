"""Matrix products, in tiles that fit the vector registers, each followed at once by the kernel's body.

A unit of work is a block of rows times a panel of columns. Every element is summed in one fixed order, so the result
does not depend on how the units are shared out.
"""

from __future__ import annotations

import math

from .emitter import Emitter, Lanes, Work, cycles_of, lanes_for
from .ir import Index
from .tiles import Packing, Tile

_DEPTH_BYTES = 4096  # the most of a row of A that one pass takes; longer sums go in blocks
_BLOCK_BYTES = 512 * 1024  # a block of A's rows should stay in the second-level cache
_ROWS_WORTH_PACKING = 48
_FAR_BYTES = 512  # processors do not foresee strides this long, so we prefetch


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

        def one_pass(k: Index, depth: int) -> None:
            b, b_step, loaded = self.emitter.address(1, [*batch, 0, column, k]), self.b_step, width
            if self.packs:
                packing = Packing(dtype, self.lanes, width, depth, self.b_column, self.b_step, self.panel)
                f.call(f.module.routine(packing), [f"ptr {b}", f"ptr {self.packed}"])
                b, b_step, loaded = self.packed, self.panel, -(-width // self.lanes) * self.lanes
            layout = self.a_row, self.a_step, b_step, self.panel, self.passes > 1, self.prefetches

            def one_tile(row: Index) -> None:
                count = f.least(stop - row, self.tile_rows) if self.rows % self.tile_rows else self.tile_rows
                sums = f.offset(self.sums, dtype, 0 if self.passes == 1 else (row - start) * self.panel)
                arguments = [
                    f"ptr {self.emitter.address(0, [*batch, row, 0, k])}",
                    f"ptr {b}",
                    f"ptr {sums}",
                    f.index(k),
                ]
                for rows in {self.tile_rows, self.rows % self.tile_rows} - {0}:
                    with f.when(f.index(count).eq(rows)):
                        f.call(f.module.routine(Tile(dtype, self.lanes, rows, loaded, depth, *layout)), arguments)

                def finish(i: Index) -> None:
                    self._finish_row([*batch, row + i], column, width, f.offset(sums, dtype, i * self.panel))

                if isinstance(k, int) and k + depth == self.depth:
                    f.loop(0, count, 1, finish)

            f.loop(start, stop, self.tile_rows, one_tile)

        last = (self.depth - 1) // self.pass_depth * self.pass_depth
        f.loop(0, last, self.pass_depth, lambda k: one_pass(k, self.pass_depth))
        one_pass(last, self.depth - last)

    def _finish_row(self, position: list[Index], column: Index, width: int, sums: str) -> None:
        f, body, lanes = self.function, self.emitter.kernel.body, self.lanes

        def visit(j: Index, active: int) -> None:
            product = f.load(f.offset(sums, self.dtype, j), self.dtype, lanes)
            self.emitter.run(body, [*position, column + j], Lanes(len(position), lanes, active), product)

        f.in_vectors(width, lanes, visit)
