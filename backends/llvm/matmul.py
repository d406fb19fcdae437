"""Matrix products, in tiles that fit the vector registers, each followed at once by the kernel's body.

A unit of work is a block of rows times a panel of columns. The order of each sum depends on the shapes and the data
alone, so the result does not depend on how the units are shared out.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import NamedTuple

from graphdl.backend import dtypes

from ..lowering import cycles_of
from . import bfloat16, zeros
from .emitter import Emitter, Lanes, Work, lanes_for
from .ir import Index
from .registers import Register
from .sizes import derived, is_fixed
from .tiles import PANEL_BYTES, Packing, Tile

_DEPTH_BYTES = 4096  # the most of a row of A that one pass takes; longer sums go in blocks
_BLOCK_BYTES = 512 * 1024  # a block of A's rows should stay in the second-level cache
_ROWS_WORTH_PACKING = 48
_MOST_POINTERS = 9  # to rows, in general registers
_TILES_A_PANEL = 8  # so many rows of tiles ask for the next panel between them
_FEW_RESULTS = 7000  # so few, and what the body reads with them, are near at hand
_FAR_BYTES = 512  # processors do not foresee strides this long, so we prefetch


def emit_matmul(emitter: Emitter) -> Work:
    return _Product(emitter).emit()


def _vectors(rows: int, needed: int, registers: int) -> int:
    """The width of a tile."""
    return min(max(registers // 8, 8 // rows), needed)


def _ways(sums: int, depth: int) -> int:
    """With few sums each addition would wait for the last, so neighbouring steps get sums of their own."""
    return max(8 // sums, 1) if depth >= 32 else 1


def _blocks(rows: int, most_rows: int, other_units: int, cycles: float) -> int:
    """Enough units to share out, but not so many that packing is repeated often."""
    blocks = -(-rows // most_rows)
    return max(blocks, min(rows // 32, -(-4 // other_units))) if cycles > 4e4 else blocks


def _packs(rows: int, tile_rows: int, panels: int, b_is_far: bool) -> bool:
    return panels > 1 and rows >= (2 * tile_rows + 1 if b_is_far else _ROWS_WORTH_PACKING)


class _Sums(NamedTuple):
    """Where a panel's sums lie if `found` is true, since `zeros.SparseRows` has then made them."""

    found: Register
    start: str


class _Product:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.function, kernel = emitter, emitter.function, emitter.kernel
        *self.batch, self.rows, self.columns = kernel.shape
        self.in_pairs = kernel.accesses[0].dtype == bfloat16.PAIRS
        self.depth = math.prod(kernel.reduced)
        self.dtype = dtypes.float32 if self.in_pairs else kernel.accesses[0].dtype
        self.in_runs, self.run = len(kernel.reduced) == 2, kernel.reduced[-1]  # see `lowering.overlaps.in_runs`
        self.a_row, *_, self.a_step = kernel.accesses[0].strides[len(self.batch) :]
        _, self.b_column, *_, self.b_step = kernel.accesses[1].strides[len(self.batch) :]
        registers, itemsize = emitter.target.registers, self.dtype.itemsize

        self.lanes = lanes_for(self.columns, emitter.target.vector_bits // (8 * itemsize))
        needed = -(-self.columns // self.lanes)
        vectors = derived(_vectors, self.rows, needed, registers)
        # With few rows, fetching a large B takes as long as the arithmetic. Short passes each ask for the next panel.
        is_large = (self.b_column == 1) & (self.depth * self.columns * itemsize >= _BLOCK_BYTES)
        streams = bool(is_large & (self.rows >= 16) & (self.rows <= 256))
        pass_bytes = _DEPTH_BYTES // 4 if streams else _DEPTH_BYTES
        self.one_pass = bool(self.depth * itemsize <= pass_bytes)
        passes = -(-self.depth * itemsize // pass_bytes)
        grain = self.run if self.in_runs else 32 if streams else 16
        self.pass_depth = self.depth if self.one_pass else -(-self.depth // (grain * passes)) * grain
        self.ways = 1 if self.in_runs else int(derived(_ways, self.rows * vectors, self.pass_depth))
        # The shape of a tile does not touch the order of a sum, so general code may take that for many rows.
        rows = self.rows if is_fixed(self.rows) else 8
        vectors = int(derived(_vectors, rows, needed, registers))
        self.panel = vectors * self.lanes
        tallest = rows if self.in_runs and rows <= _MOST_POINTERS else 8 // self.ways
        self.tile_rows = min(rows, tallest, (registers - vectors - 1) // vectors) or 1
        self.panels = -(-self.columns // self.panel)

        b_is_far = abs(self.b_step) * itemsize >= derived(max, _FAR_BYTES, _BLOCK_BYTES // (2 * self.depth))
        must_pack = self.b_column != 1 or not is_fixed(self.columns)
        self.packs = bool(must_pack or derived(_packs, self.rows, self.tile_rows, self.panels, b_is_far))
        self.prefetches = not self.packs and bool(b_is_far)
        self.tile_width = self.panel
        wide = min(PANEL_BYTES // itemsize, zeros.VECTORS * self.lanes)
        if self.packs and self.panel < wide and (self.columns % wide == 0) & (streams | (self.columns >= 4 * wide)):
            self.panel, self.panels = wide, self.columns // wide
        self.looks_ahead = self.packs and self.ways == 1 and self.panel * itemsize == PANEL_BYTES and streams

        results = self.rows * self.columns
        self.asks_ahead = not is_fixed(results) or results >= _FEW_RESULTS

        batch = math.prod(self.batch)
        padded = batch * self.rows * derived(max, self.columns, 64 // itemsize)
        self.cycles = padded * (self.depth * itemsize / 128 + cycles_of(kernel.body))
        most_rows = derived(min, _BLOCK_BYTES // (self.pass_depth * itemsize), 1024 if self.one_pass else 256)
        blocks = derived(_blocks, self.rows, most_rows, self.panels * batch, self.cycles)
        self.block_rows = -(-self.rows // (blocks * self.tile_rows)) * self.tile_rows
        # The first row of tiles packs as it reads, which hides the wait for B. It must be a whole one in every block.
        is_whole = is_fixed(self.block_rows) and (self.rows - 1) % self.block_rows + 1 >= self.tile_rows
        self.first_tiles_pack = self.packs and is_whole and is_fixed(self.b_column, 1)

        f = self.function
        self.sums = f.scratch(self.dtype, (self.tile_rows if self.one_pass else self.block_rows) * self.panel)
        self.packed = (
            f.scratch(self.dtype, derived(max, self.pass_depth, self.lanes) * self.panel) if self.packs else ""
        )
        self.band = zeros.VECTORS * self.lanes
        large = (self.rows >= 32) & (self.columns >= self.band) & (self.depth >= zeros.STEPS) & (self.cycles > 4e4)
        self.skips_zeros = not (self.in_runs or self.in_pairs) and bool(large & (self.a_step == 1))

    def emit(self) -> Work:
        def unit(*position: Index) -> None:
            *batch, block, panel = position
            start = block * self.block_rows
            stop = self.function.least(start + self.block_rows, self.rows)
            (self._band_or_panel if self.skips_zeros else self._any_panel)(batch, start, stop, panel * self.panel)

        units = self.emitter.for_each_unit([*self.batch, -(-self.rows // self.block_rows), self.panels], unit)
        return Work(units, self.cycles)

    def _band_or_panel(self, batch: list[Index], start: Index, stop: Index, column: Index) -> None:
        """Where the rows are mostly zero, the first unit of a band of panels does the work of them all."""
        f, dtype, column = self.function, self.dtype, self.function.index(column)
        a, rows = self.emitter.address(0, [*batch, start, 0, 0]), f.index(stop - start)
        first = column - column % self.band
        sparse = zeros.is_mostly_zero(f, a, dtype, rows, self.depth, self.a_row)
        sparse &= first + self.band // 2 < self.columns
        left = f.least(first, self.columns - self.band)  # the last band overlaps the one before it
        sums = f.scratch(dtype, self.block_rows * self.band + self.lanes)
        with f.when(~sparse | column.eq(first)):
            with f.when(sparse):
                routine = zeros.SparseRows(dtype, self.lanes, self.depth, self.a_row, self.b_column, self.b_step)
                b, packed = self.emitter.address(1, [*batch, 0, left, 0]), f.scratch(dtype, zeros.STEPS * self.band)
                f.call_routine(routine, [*(f"ptr {x}" for x in (a, b, packed, sums)), rows])
            f.loop(
                column,
                sparse.select(left + self.band, column + 1),
                self.panel,
                lambda j: self._any_panel(batch, start, stop, j, _Sums(sparse, f.offset(sums, dtype, j - left))),
            )

    def _any_panel(
        self, batch: list[Index], start: Index, stop: Index, column: Index, made: _Sums | None = None
    ) -> None:
        f, last_width = self.function, self.columns - (self.panels - 1) * self.panel
        if not is_fixed(self.columns) and not is_fixed(self.rows, 1):
            self._panel(batch, start, stop, column, f.least(self.columns - column, self.panel), made)
            return
        if self.panels == 1 or last_width == self.panel:
            self._panel(batch, start, stop, column, last_width, made)
            return
        is_last = f.index(column).eq(self.columns - last_width)
        with f.when(~is_last):
            self._panel(batch, start, stop, column, self.panel, made)
        with f.when(is_last):
            self._panel(batch, start, stop, self.columns - last_width, last_width, made)

    def _panel(
        self, batch: list[Index], start: Index, stop: Index, column: Index, width: Index, made: _Sums | None
    ) -> None:
        f, dtype = self.function, self.dtype
        if isinstance(width, Register) or self.tile_width < self.panel:
            vectors = self.tile_width // self.lanes
        else:
            vectors = int(-(-width // self.lanes))
        ways = (
            int(derived(_ways, vectors, self.pass_depth)) if is_fixed(self.rows, 1) and not self.in_runs else self.ways
        )

        def multiply(routine: Packing | Tile, arguments: list[str]) -> None:
            with f.when(~made.found) if made else nullcontext():
                f.call_routine(routine, arguments)

        def one_pass(k: Index, depth: int, is_last: bool) -> None:
            along = [0, k] if self.in_runs else [k]
            source = self.emitter.address(1, [*batch, 0, column, *along])
            b, b_step = (self.packed, self.tile_width) if self.packs else (source, self.b_step)
            loaded = vectors * self.lanes if self.packs else width
            assert isinstance(loaded, int)
            first_packs = self.first_tiles_pack and is_fixed(width, self.panel)
            if self.packs and not first_packs:
                strips = self.panel // self.tile_width
                packing = Packing(dtype, self.lanes, width, depth, self.b_column, self.b_step, self.tile_width, strips)
                multiply(packing, [f"ptr {source}", f"ptr {self.packed}"])
            steps, stretch = self.run if self.in_runs else depth, _TILES_A_PANEL * self.panel // self.tile_width
            stretch *= self.looks_ahead and ways == 1 and bool(steps % stretch == 0)
            tile = Tile(
                dtype,
                self.lanes,
                rows=self.tile_rows,
                real_rows=self.tile_rows,
                ways=ways,
                width=loaded,
                depth=steps,
                in_runs=self.in_runs,
                runs=depth // self.run if self.in_runs else 1,
                a_row=self.a_row,
                a_step=self.a_step,
                b_step=b_step,
                sums_row=self.panel,
                continues=not self.one_pass,
                prefetches=self.prefetches,
                stretch=stretch,
                ahead_step=self.b_step if stretch else 0,
                in_pairs=self.in_pairs,
            )
            run = f.index(k) / self.run if self.in_runs else 0
            heights = {self.tile_rows, self.rows % self.tile_rows} - {0} if is_fixed(self.rows) else set()

            def one_tile(row: Index) -> None:
                count = f.least(stop - row, self.tile_rows) if heights != {self.tile_rows} else self.tile_rows
                sums = f.offset(self.sums, dtype, 0 if self.one_pass else (row - start) * self.panel)
                a = self.emitter.address(0, [*batch, row, 0, 0 if self.in_runs else k])
                tables = [f"ptr {self.emitter.address(i, [*batch, row, 0, run])}" for i in (2, 3) if self.in_runs]

                def across(j: Index) -> None:
                    strip = f.offset(b, dtype, j * derived(max, depth, self.lanes))
                    others = [f"ptr {f.offset(sums, dtype, j)}", str(f.index(k)), *tables]
                    if stretch:
                        turn = f.index(row - start) / self.tile_rows % _TILES_A_PANEL * self.panel + j
                        ahead = turn / self.tile_width * (depth // stretch) + (0 if is_last else k + depth)
                        place = [*batch, 0, column + self.panel * is_last, *along[:-1], ahead]
                        others.append(f"ptr {self.emitter.address(1, place)}")
                    arguments, left = [f"ptr {a}", f"ptr {strip}", *others], f.index(count)
                    if first_packs:
                        is_first = f.index(row).eq(start)
                        with f.when(is_first):
                            copying = tile._replace(b_step=self.b_step, copies=True)
                            multiply(
                                copying, [f"ptr {a}", f"ptr {f.offset(source, dtype, j)}", *others, f"ptr {strip}"]
                            )
                        left = is_first.select(0, left)
                    for rows in heights:
                        with f.when(left.eq(rows)):
                            multiply(tile._replace(rows=rows, real_rows=rows), arguments)
                    if not heights:
                        multiply(tile._replace(real_rows=count), arguments)

                if is_last and self.asks_ahead:
                    f.loop(0, count, 1, lambda i: self._ask_for_operands([*batch, row + i], column))
                f.loop(0, self.panel, self.tile_width, across)

                def finish(i: Index) -> None:
                    place = f.offset(sums, dtype, i * self.panel)
                    if made:
                        other = f.offset(made.start, dtype, (row + i - start) * self.band)
                        place = f.assign(f"select {made.found}, ptr {other}, ptr {place}")
                    self._finish_row([*batch, row + i], column, width, place)

                if is_last:
                    f.loop(0, count, 1, finish)

            f.loop(start, stop, self.tile_rows, one_tile)

        last = 0 if self.one_pass else (self.depth - 1) // self.pass_depth * self.pass_depth
        f.loop(0, last, self.pass_depth, lambda k: one_pass(k, self.pass_depth, False))
        one_pass(last, self.depth - last, True)

    def _finish_row(self, position: list[Index], column: Index, width: Index, sums: str) -> None:
        f, body = self.function, self.emitter.kernel.body

        def visit(j: Index, lanes: Lanes) -> None:
            product = f.load(f.offset(sums, self.dtype, j), self.dtype, lanes.width)
            self.emitter.run(body, [*position, column + j], lanes, product)

        self.emitter.in_vectors(len(position), 0, width, self.lanes, visit)

    def _ask_for_operands(self, position: list[Index], column: Index) -> None:
        """The body reads short pieces of many rows, which no processor foresees. They arrive while a tile is summed."""
        f, kernel = self.function, self.emitter.kernel
        for access in {instruction.attr for instruction in kernel.body if instruction.op == "load"}:
            dtype, strides = kernel.accesses[access]
            if strides[len(position) - 1] and strides[len(position)] == 1:
                for j in range(0, self.panel, 64 // dtype.itemsize):
                    f.prefetch(self.emitter.address(access, [*position, column + j]))
