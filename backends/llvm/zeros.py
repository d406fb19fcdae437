"""A product that passes over the zeros of its left operand, which ReLU, dropout, bits and pixels are full of.

A row of A picks the rows of B that it needs by the bits of a mask. That takes a load for each multiplication, where a
tile shares its loads, so it pays only below a certain density, which is judged from the data at every call.
"""

from typing import NamedTuple

import numpy as np

from graphdl.backend import dtypes

from .functions import any_lane
from .ir import Function, Index
from .registers import Register
from .sizes import derived
from .tiles import Packing

VECTORS = 8  # enough sums to hide the latency of an addition
STEPS = 64  # the bits of a mask; so many rows of B stay in the first-level cache
_MOST_DENSITY = 0.55
_SAMPLED_ROWS = 8


def _nonzero_bits(f: Function, a: str, dtype: np.dtype) -> Register:
    return f.value(f"bitcast {f.load(a, dtype, STEPS).ne(0)} to i64", dtypes.int64)


def is_mostly_zero(f: Function, a: str, dtype: np.dtype, rows: Register, depth: int, a_row: int) -> Register:
    """Whether a sample of a[:rows, :depth] has few enough values to make `SparseRows` the faster way."""
    whole = depth - depth % STEPS

    def count_row(i: Index, count: Register) -> list[Register]:
        row = f.offset(a, dtype, rows * i / _SAMPLED_ROWS * a_row)
        return f.loop(
            0,
            whole,
            STEPS,
            lambda k, n: [n + _nonzero_bits(f, f.offset(row, dtype, k), dtype).intrinsic("ctpop")],
            [count],
        )

    return f.loop(0, _SAMPLED_ROWS, 1, count_row, [f.constant(0)])[0] < derived(
        int, _MOST_DENSITY * _SAMPLED_ROWS * whole
    )


class SparseRows(NamedTuple):
    """sums[:rows] = a[:rows, :depth] @ b[:depth, :VECTORS * lanes]. `packed` has room for STEPS such rows."""

    dtype: np.dtype
    lanes: int
    depth: int  # at least STEPS
    a_row: int  # strides, in elements
    b_column: int
    b_step: int

    def parameters(self) -> str:
        return "ptr %a, ptr %b, ptr %packed, ptr %sums, i64 %rows"

    def define(self, f: Function) -> None:
        dtype, lanes, rows = self.dtype, self.lanes, f.argument("rows")
        width, zero = VECTORS * lanes, f.constant(0, dtype).splat(lanes)
        packing = Packing(dtype, lanes, width, STEPS, self.b_column, self.b_step, width, 1)

        def places(start: str, row: Index) -> list[str]:
            first = f.offset(start, dtype, row * width)
            return [f.offset(first, dtype, j) for j in range(0, width, lanes)]

        def add_row(factor: Register, k: Index, sums: tuple[Register, ...]) -> list[Register]:
            right = [f.load(place, dtype, lanes) for place in places("%packed", k)]
            return [factor.intrinsic("fmuladd", vector, total) for vector, total in zip(right, sums)]

        def some_steps(first: Index) -> None:
            # The last steps overlap those before, whose bits are left out, and so need no tail.
            k = f.least(first, self.depth - STEPS)
            fresh = f.constant(-1) << (first - k)
            f.call_routine(packing, [f"ptr {f.offset('%b', dtype, k * self.b_step)}", "ptr %packed"])
            # A zero times NaN or infinity is NaN, so against those no step may be passed over.
            tests = f.loop(0, STEPS, 1, lambda j, *sums: add_row(zero, j, sums), [zero] * VECTORS)
            needed = any_lane(sum(tests[1:], tests[0]).ne(0)).convert("sext", dtypes.int64)

            def one_row(i: Index) -> None:
                a = f.offset("%a", dtype, i * self.a_row + k)
                mask = (_nonzero_bits(f, a, dtype) | needed) & fresh

                def step(_: Index, mask: Register, *sums: Register) -> list[Register]:
                    j = f.call("llvm.cttz.i64", [mask, "i1 true"], dtypes.int64)
                    return [mask & (mask - 1), *add_row(f.load(f.offset(a, dtype, j), dtype).splat(lanes), j, sums)]

                with f.when(mask.ne(0)):
                    _, *sums = f.loop(0, mask.intrinsic("ctpop"), 1, step, [mask, *[zero] * VECTORS])
                    for place, total in zip(places("%sums", i), sums):
                        f.store(place, total + f.load(place, dtype, lanes))

            f.loop(0, rows, 1, one_row)

        f.loop(0, rows * width, lanes, lambda i: f.store(f.offset("%sums", dtype, i), zero))
        f.loop(0, self.depth, STEPS, some_steps)
