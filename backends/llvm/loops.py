"""Element-wise and reduction kernels."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphdl.backend import dtypes

from ..lowering import Kernel, cycles_of
from ..numpy.kernels import LONG_SUM
from .elementwise import add, astype, maximum, minimum
from .emitter import SCALAR, Emitter, Lanes, Work, lanes_for
from .ir import Index
from .registers import Register
from .sizes import is_fixed

_BLOCK = 1024
_STRIPE = 64
_MOST_UNROLLED = 40  # instructions, as of a pooling window
_COMBINE = {"sum": add, "cumulative_sum": add, "max": maximum, "min": minimum}


def emit_elementwise(emitter: Emitter) -> Work:
    kernel = emitter.kernel
    lanes = lanes_for(kernel.shape[-1], emitter.target.vector_bits // 32) if kernel.shape else 1
    if kernel.ordered and kernel.shape and not kernel.accesses[kernel.body[-1].attr[0]].strides[-1]:
        lanes = 1  # neighbouring positions may write to the same element

    def visit(position: list[Index], lanes: Lanes) -> None:
        emitter.run(kernel.body, position, lanes)

    if _scatters_long_rows(kernel):
        return _emit_scatter_by_columns(emitter, lanes)
    units = emitter.sweep(lanes, _BLOCK, visit)
    return Work(units, 0 if kernel.ordered else math.prod(kernel.shape) * cycles_of(kernel.body))


def _scatters_long_rows(kernel: Kernel) -> bool:
    if not kernel.ordered or len(kernel.shape) != 2:
        return False
    target = kernel.accesses[kernel.body[-1].attr[0]]
    # Threads that shared a cache line would be slower than one alone.
    return target.strides == (0, 1) and bool((kernel.shape[1] >= 2 * _STRIPE) & (kernel.shape[1] % _STRIPE == 0))


def _emit_scatter_by_columns(emitter: Emitter, lanes: int) -> Work:
    """Only the writes to one column must keep their order, so threads can take stripes of columns."""
    f, kernel = emitter.function, emitter.kernel
    rows, columns = kernel.shape
    start, stop = f.argument("begin") * _STRIPE, f.argument("end") * _STRIPE

    def one_row(i: Index) -> None:
        def one_stripe(left: Index) -> None:
            for j in range(0, _STRIPE, lanes):
                emitter.run(kernel.body, [i, left + j], Lanes(1, lanes, lanes))

        f.loop(start, stop, _STRIPE, one_stripe)

    f.loop(0, rows, 1, one_row)
    return Work(columns // _STRIPE, rows * columns * cycles_of(kernel.body))


def emit_reduction(emitter: Emitter) -> Work:
    reduction = _Reduction(emitter)
    kernel, width = emitter.kernel, emitter.target.vector_bits // 32
    size = kernel.shape[-1] if kernel.shape else 1
    if reduction.runs_along_rows():
        lanes = lanes_for(size, width)
        visit = reduction.along_rows
    else:
        # Several vectors at once hide the latency of adding, and use more of each page.
        wide = len(kernel.prologue) + len(kernel.body) <= 8 and size >= 4 * width
        strided = (
            kernel.root == "cumulative_sum" and size > 1 and kernel.accesses[0].strides[len(kernel.shape) - 1] != 1
        )
        lanes = 1 if strided else lanes_for(size, 4 * width if wide else width)
        visit = reduction.across_rows
    units = emitter.sweep(lanes, lanes, visit)
    each = math.prod(kernel.reduced) * (cycles_of(kernel.prologue) + 0.1) + cycles_of(kernel.body)
    return Work(units, math.prod(kernel.shape) * each)


class _Reduction:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.kernel, self.function = emitter, emitter.kernel, emitter.function
        self.dtype = self.kernel.prologue[-1].dtype
        self.combine = _COMBINE[self.kernel.root or ""]

    def runs_along_rows(self) -> bool:
        """Whether vectors are better laid along the last reduced axis than along the last kept one."""
        kernel = self.kernel
        if not kernel.reduced or kernel.root == "cumulative_sum":
            return False
        if not kernel.shape:
            return True
        used = {i.attr if i.op == "load" else i.attr[0] for i in kernel.prologue if i.op in ("load", "store", "gather")}

        def strided(axis: int) -> int:
            return sum(kernel.accesses[access].strides[axis] not in (0, 1) for access in used)

        along, across = strided(-1), strided(len(kernel.shape) - 1)
        if along != across:
            return along < across and kernel.reduced[-1] > 2
        return kernel.reduced[-1] > 4 * kernel.shape[-1]

    def _start(self, lanes: int, terms_a_lane: int) -> Register:
        dtype = self.dtype
        if self.combine is add:
            long = dtype == dtypes.float32 and (self.kernel.root == "cumulative_sum" or terms_a_lane > LONG_SUM)
            return self.function.constant(0, dtypes.float64 if long else dtype).splat(lanes)
        limits = (
            (-np.inf, np.inf)
            if dtype.kind == "f"
            else (0, 1)
            if dtype.kind == "b"
            else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return self.function.constant(limits[self.combine is minimum], dtype).splat(lanes)

    def _over(
        self,
        sizes: Sequence[int],
        position: list[Index],
        total: Register,
        visit: Callable[[list[Index], Register], Register],
    ) -> Register:
        if not sizes:
            return visit(position, total)
        if is_fixed(terms := math.prod(sizes)) and terms * len(self.kernel.prologue) <= _MOST_UNROLLED:
            for i in range(sizes[0]):
                total = self._over(sizes[1:], [*position, i], total, visit)
            return total
        loop = self.function.loop
        return loop(0, sizes[0], 1, lambda i, total: [self._over(sizes[1:], [*position, i], total, visit)], [total])[0]

    def _accumulate(self, position: list[Index], lanes: Lanes, total: Register) -> Register:
        return self.combine(total, astype(self.emitter.run(self.kernel.prologue, position, lanes), total.dtype))

    def across_rows(self, position: list[Index], lanes: Lanes) -> None:
        """Each lane has a result of its own."""

        def visit(position: list[Index], total: Register) -> Register:
            total = self._accumulate(position, lanes, total)
            if self.kernel.root == "cumulative_sum":
                self.emitter.store(0, astype(total, self.dtype), position, lanes)
            return total

        start = self._start(lanes.width, math.prod(self.kernel.reduced))
        total = self._over(self.kernel.reduced, position, start, visit)
        if self.kernel.body:
            self.emitter.run(self.kernel.body, position, lanes, astype(total, self.dtype))

    def along_rows(self, position: list[Index], lanes: Lanes) -> None:
        """One row after another is reduced to a number, and then the body runs on a vector of them."""
        f = self.function
        if lanes.width == 1:
            self.emitter.run(self.kernel.body, position, SCALAR, self._row(position))
            return
        results = f.scratch(self.dtype, lanes.width)

        def one_row(lane: Index) -> None:
            f.store(f.offset(results, self.dtype, lane), self._row([*position[:-1], position[-1] + lane]))

        f.loop(0, lanes.active, 1, one_row)
        self.emitter.run(self.kernel.body, position, lanes, f.load(results, self.dtype, lanes.width, lanes.active))

    def _row(self, position: list[Index]) -> Register:
        f, (*outer, size) = self.function, self.kernel.reduced
        width = self.emitter.target.vector_bits // 32
        count = lanes_for(size, 4 * width if len(self.kernel.prologue) <= 8 and size >= 32 * width else width)

        def visit(position: list[Index], total: Register) -> Register:
            def one_vector(i: Index, lanes: Lanes, total: Register) -> list[Register]:
                more = self._accumulate([*position, i], lanes, total)
                return [
                    more if is_fixed(lanes.active, count) else (f.steps(count, 1) < lanes.active).select(more, total)
                ]

            return self.emitter.in_vectors(len(position), 0, size, count, one_vector, [total])[0]

        total = self._over(outer, position, self._start(count, math.prod(outer) * -(-size // count)), visit)
        while total.lanes > 2:
            half = total.lanes // 2
            total = self.combine(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        return astype(self.combine(total.lane(0), total.lane(1)), self.dtype)
