"""Transposing in registers, for a copy whose source and target are contiguous along different axes."""

import math
from typing import NamedTuple

import numpy as np

from ..lowering import Kernel
from .emitter import Emitter, Work
from .ir import Function, Index
from .sizes import derived
from .target import Target

_BLOCK = 128  # the side of a unit of work, so that it uses several lines of each page that it touches


class Square(NamedTuple):
    """target[:width, :lanes] = source[:height, :width].T, with any values beyond `height`.

    Its shuffles are slow to compile, so strides are arguments and one routine serves a whole module. If `width` is
    known only at run time, `lanes` rows of the target are written.
    """

    dtype: np.dtype
    lanes: int
    height: Index
    width: Index

    def call(self, f: Function, source: str, source_row: Index, target: str, target_row: int) -> None:
        f.call_routine(self, [f"ptr {source}", f.index(source_row), f"ptr {target}", f.index(target_row)])

    def parameters(self) -> str:
        return "ptr %source, i64 %source_row, ptr %target, i64 %target_row"

    def define(self, f: Function) -> None:
        dtype, lanes, half = self.dtype, self.lanes, self.lanes // 2
        source_row, target_row = f.argument("source_row"), f.argument("target_row")
        picked = [f.least(self.height - 1, i) for i in range(self.height if isinstance(self.height, int) else lanes)]
        rows = [f.load(f.offset("%source", dtype, source_row * i), dtype, lanes, self.width) for i in picked]
        rows += [f.constant(0, dtype).splat(lanes)] * (lanes - len(rows))
        # Interleaving the two halves of a square, log2(lanes) times, transposes it.
        low = [i // 2 + lanes * (i % 2) for i in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            rows = [rows[i].shuffle(rows[i + half], [j + by for j in low]) for i in range(half) for by in (0, half)]
        for i, row in enumerate(rows[: self.width] if isinstance(self.width, int) else rows):
            f.store(f.offset("%target", dtype, target_row * i), row)


def is_transpose(kernel: Kernel, target: Target) -> bool:
    if kernel.root or [instruction.op for instruction in kernel.body] != ["load", "store"] or len(kernel.shape) < 2:
        return False
    source, destination = kernel.accesses
    crossed = source.strides[-2] == destination.strides[-1] == 1 and abs(source.strides[-1]) > 1
    fits = source.dtype.itemsize >= 4 and derived(min, *kernel.shape[-2:]) >= target.vector_bits // 32
    return crossed and fits and not kernel.body[1].attr[1]


def emit_transpose(emitter: Emitter) -> Work:
    reads, writes = emitter.kernel.accesses
    f, dtype = emitter.function, reads.dtype
    *outer, height, width = emitter.kernel.shape
    lanes = emitter.target.vector_bits // (8 * dtype.itemsize)

    def square(position: list[Index], top: Index, left: Index) -> None:
        # The last square of a row or column overlaps the one before it, and so needs no tail.
        top, left = f.least(top, height - lanes), f.least(left, width - lanes)
        source, target = (emitter.address(i, [*position, top, left]) for i in (0, 1))
        Square(dtype, lanes, lanes, lanes).call(f, source, reads.strides[-1], target, writes.strides[-2])

    def unit(*place: Index) -> None:
        *position, down, across = place
        rows = down * _BLOCK, f.least(down * _BLOCK + _BLOCK, height)
        columns = across * _BLOCK, f.least(across * _BLOCK + _BLOCK, width)
        f.loop(*columns, lanes, lambda left: f.loop(*rows, lanes, lambda top: square(position, top, left)))

    units = emitter.for_each_unit([*outer, -(-height // _BLOCK), -(-width // _BLOCK)], unit)
    return Work(units, math.prod(emitter.kernel.shape) * dtype.itemsize / 6)
