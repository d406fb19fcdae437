"""Transposing in registers, for a copy whose source and target are contiguous along different axes."""

import math

from ..lowering import Kernel
from .emitter import Emitter, Work
from .ir import Index, Register
from .target import Target

_BLOCK = 128  # the side of a unit of work, so that it uses several lines of each page that it touches


def transposed(rows: list[Register]) -> list[Register]:
    """Interleaving the two halves of a square block, log2(size) times, transposes it."""
    size, half = len(rows), len(rows) // 2
    low = [i // 2 + size * (i % 2) for i in range(size)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].shuffle(rows[i + half], [j + shift for j in low]) for i in range(half) for shift in (0, half)]
    return rows


def is_transpose(kernel: Kernel, target: Target) -> bool:
    if kernel.root or [instruction.op for instruction in kernel.body] != ["load", "store"] or len(kernel.shape) < 2:
        return False
    source, destination = kernel.accesses
    crossed = source.strides[-2] == destination.strides[-1] == 1 and abs(source.strides[-1]) > 1
    fits = source.dtype.itemsize >= 4 and min(kernel.shape[-2:]) >= target.vector_bits // 32
    return crossed and fits and not kernel.body[1].attr[1]


def emit_transpose(emitter: Emitter) -> Work:
    f, dtype = emitter.function, emitter.kernel.accesses[0].dtype
    *outer, height, width = emitter.kernel.shape
    lanes = emitter.target.vector_bits // (8 * dtype.itemsize)

    def square(position: list[Index], top: Index, left: Index) -> None:
        # The last square of a row or column overlaps the one before it, and so needs no tail.
        top, left = f.least(top, height - lanes), f.least(left, width - lanes)
        columns = [f.load(emitter.address(0, [*position, top, left + j]), dtype, lanes) for j in range(lanes)]
        for i, row in enumerate(transposed(columns)):
            f.store(emitter.address(1, [*position, top + i, left]), row)

    def unit(*place: Index) -> None:
        *position, down, across = place
        rows = down * _BLOCK, f.least(down * _BLOCK + _BLOCK, height)
        columns = across * _BLOCK, f.least(across * _BLOCK + _BLOCK, width)
        f.loop(*columns, lanes, lambda left: f.loop(*rows, lanes, lambda top: square(position, top, left)))

    units = emitter.for_each_unit([*outer, -(-height // _BLOCK), -(-width // _BLOCK)], unit)
    return Work(units, math.prod(emitter.kernel.shape) * dtype.itemsize / 6)
