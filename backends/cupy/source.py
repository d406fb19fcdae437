"""A kernel of `lowering` as CUDA C, with the launches that run it."""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

from ..lowering import Kernel
from .products import as_sum, is_tiny, tiled_product
from .reductions import reduction, running_totals
from .scatters import has_many_entries, scatter
from .writer import BLOCK, CHECK, TABLE, Pass, Writer, one_thread_each


class Code(NamedTuple):
    name: str
    text: str
    words: list[int]
    pointers: dict[int, int]  # for each access, the word that takes its place
    passes: list[Pass]
    scratch_size: int  # in bytes


def generate(kernel: Kernel) -> Code:
    if kernel.root == "matmul" and is_tiny(kernel):
        kernel = as_sum(kernel)
    writer = Writer(kernel)
    if kernel.root == "matmul":
        passes = tiled_product(writer)
    elif kernel.root == "cumulative_sum":
        passes = running_totals(writer)
    elif kernel.root:
        passes = reduction(writer)
    else:
        passes = scatter(writer) if kernel.ordered and has_many_entries(kernel) else _elementwise(writer)
    lines = "\n".join(writer.declarations + writer.lines)
    body = f"""(const Words<{len(writer.words)}> w) {{
u64* const table = (u64*)w.at[{TABLE}];
const u64 ticket = ticket_of(table, w.at[{CHECK}]);
if (must_stop(table, w.at[{CHECK}], ticket)) return;
{lines}
}}
"""
    name = "kernel_" + hashlib.sha256(body.encode()).hexdigest()[:24]
    text = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {name}{body}'
    return Code(name, text, writer.words, writer.pointers, passes, writer.scratch_size)


def _elementwise(writer: Writer) -> list[Pass]:
    count = math.prod(writer.kernel.shape)
    writer.number_threads()
    writer.add(f"if (position >= {writer.word(count)}) return;")
    writer.locate("position", writer.kept)
    writer.run(writer.kernel.body)
    return [one_thread_each(count)]
