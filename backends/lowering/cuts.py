"""How one launch is cut into equal parts along its first axis, and into how many it can be without loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from .costs import cycles
from .kernel import Access, Instruction, Kernel, Launch
from .statements import INDEX
from .views import Buffer, contiguous_strides

PART_COUNTS = (2, 4, 8, 16, 32, 64)
_MOST_CYCLES = 1_000_000  # for a part of one kernel; a larger one is shared out well enough by itself
_FEWEST_TERMS = 8
_ROWS_OF_A_HALF, _ROWS_OF_A_PART = 6, 96  # the fewest for a product
# Each part reads all of a product's right operand, which must be small for the rows that use it.
_BYTES_A_ROW, _ROWS_FOR_ANY_SIZE = 4096, 192
_BYTES_IN_A_LOOP = 1 << 20  # there it stays in the cache from step to step

Span = int | None
"""The elements of a buffer that the first axis covers, if each of its positions keeps to its own share of them."""


def spans(launch: Launch) -> Iterator[tuple[Buffer, Span]]:
    kernel = launch.kernel
    rows, *sizes = kernel.shape + kernel.reduced
    indexed = {x.attr[0] for x in kernel.prologue + kernel.body if x.op == "gather"}
    if kernel.root == "matmul" and len(kernel.reduced) == 2:
        indexed.add(0)
    for i, (operand, (_, (stride, *inner))) in enumerate(zip(launch.operands, kernel.accesses)):
        if operand:
            reach = [(size - 1) * step for size, step in zip(sizes, inner)]
            first, last = (operand[1] + sum(extreme(x, 0) for x in reach) for extreme in (min, max))
            yield operand[0].storage, rows * stride if first >= 0 and last < stride and i not in indexed else None


def counts_for(launch: Launch, in_loop: bool = False) -> set[int]:
    """The numbers of parts that suit it."""
    kernel = launch.kernel
    if launch.may_fail or kernel.ordered or not kernel.shape:
        return set()
    counts = _dividing(kernel.shape[0], kernel)
    if kernel.root != "matmul" or len(kernel.shape) > 2:
        return counts
    rows, columns = kernel.shape
    right_bytes = columns * math.prod(kernel.reduced) * kernel.accesses[1].dtype.itemsize
    fewest = 0 if in_loop and right_bytes <= _BYTES_IN_A_LOOP else min(right_bytes // _BYTES_A_ROW, _ROWS_FOR_ANY_SIZE)
    return {n for n in counts if rows // n >= max(fewest, _ROWS_OF_A_HALF if n == 2 else _ROWS_OF_A_PART)}


def _dividing(size: int, kernel: Kernel) -> set[int]:
    return {n for n in PART_COUNTS if size % n == 0 and cycles(kernel) <= n * _MOST_CYCLES}


def one_part(launch: Launch, count: int, buffer_for: Callable[[Buffer, int], Buffer]) -> Launch:
    """`buffer_for(buffer, distance)` stands for a buffer in which the parts start so many elements apart."""
    kernel, rows = launch.kernel, launch.kernel.shape[0] // count
    places = [operand or (INDEX, 0) for operand in launch.operands]
    own = [(buffer_for(buffer, rows * x.strides[0]), offset) for (buffer, offset), x in zip(places, kernel.accesses)]
    if rows == 1:
        accesses = tuple(Access(dtype, strides[1:]) for dtype, strides in kernel.accesses)
        kernel = kernel._replace(shape=kernel.shape[1:], accesses=accesses)
    else:
        kernel = kernel._replace(shape=(rows, *kernel.shape[1:]))
    written = {buffer.storage for buffer in launch.writes}
    writes = [new for (old, _), (new, _) in zip(places, own) if old.storage in written]
    return Launch(kernel, list(own), launch.nodes, reads=[buffer for buffer, _ in own], writes=writes)


def counts_for_halves(launch: Launch) -> set[int]:
    """The counts that suit `halves`: the results of all parts together are no larger than an operand."""
    kernel = launch.kernel
    if launch.may_fail or kernel.root not in ("sum", "matmul") or not kernel.reduced:
        return set()
    terms, results = kernel.reduced[0], math.prod(kernel.shape)
    largest = terms * max(abs(access.strides[len(kernel.shape)]) for access in kernel.accesses)
    return {n for n in _dividing(terms, kernel) if terms >= n * _FEWEST_TERMS and n * results <= largest}


def halves(launch: Launch, count: int) -> tuple[Launch, Launch]:
    """A sum or a product as `count` shorter ones along a new first axis, and then their sum followed by the body."""
    kernel, rank = launch.kernel, len(launch.kernel.shape)
    dtype = next(x.dtype for x in kernel.body if x.op == "root")
    totals, slot, terms = Buffer((count, *kernel.shape), dtype), len(kernel.accesses), kernel.reduced[0] // count
    distance, *layout = contiguous_strides(totals.shape)

    accesses = [Access(x.dtype, (terms * x.strides[rank], *x.strides)) for x in kernel.accesses]
    accesses.append(Access(dtype, (distance, *layout, *[0] * len(kernel.reduced))))
    keep = Instruction("root", dtype), Instruction("store", dtype, (0,), (slot, False, 0))
    first = Kernel(totals.shape, tuple(accesses), keep, kernel.root, (terms, *kernel.reduced[1:]), kernel.prologue)

    accesses = [Access(x.dtype, (*x.strides[:rank], 0)) for x in kernel.accesses]
    accesses.append(Access(dtype, (*layout, distance)))
    fetch = Instruction("load", dtype, (), slot), Instruction("copy", dtype, (0,))
    second = Kernel(kernel.shape, tuple(accesses), kernel.body, "sum", (count,), fetch)

    operands = [*launch.operands, (totals, 0)]
    return _launch(first, operands, launch), _launch(second, operands, launch)


def _launch(kernel: Kernel, operands: list[tuple[Buffer, int] | None], source: Launch) -> Launch:
    """With only those of `operands` that the kernel uses."""
    code = kernel.prologue + kernel.body
    read = {x.attr if x.op in ("load", "index") else x.attr[0] for x in code if x.op in ("load", "index", "gather")}
    read |= set(range(2 * len(kernel.reduced))) if kernel.root == "matmul" else set()
    written = {x.attr[0] for x in code if x.op == "store"}
    used = [x if i in read | written else None for i, x in enumerate(operands)]
    idle = [x if i in read | written else Access(x.dtype, (0,) * len(x.strides)) for i, x in enumerate(kernel.accesses)]
    reads, writes = ([x[0] for i, x in enumerate(used) if x and i in chosen] for chosen in (read, written))
    return Launch(kernel._replace(accesses=tuple(idle)), used, source.nodes, reads=reads, writes=writes)
