"""Scatters, and so sparse products, as CUDA C.

The entries are sorted by row and then by position, and one thread serves each element of the target. So the last write
wins and sums repeat from run to run, as they would not with atomic operations.
"""

from __future__ import annotations

import math

from ..lowering import Kernel
from .expressions import C_TYPES
from .writer import MERGE, PARTS, STAGE, Pass, Writer, combined, one_thread_each, power_of_two

_KEYS = MERGE + 1  # the stage that makes the keys. Each later one is a round of the sort
_FAN_BITS = 4  # a round merges 16 sorted runs into one
_LEAST_CHUNK = 16

SORTING = f"""
// One round of a merge sort of distinct keys: the place of a key is the number of smaller ones in the runs that merge.
__device__ inline void merge_runs(const u64* from, u64* to, i64 me, i64 count, i64 run) {{
    const i64 span = run << {_FAN_BITS}, first = me & -span;
    const u64 key = from[me];
    i64 place = first;
    for (i64 start = first; start < count && start < first + span; start += run) {{
        i64 low = start, high = start + run < count ? start + run : count;
        while (low < high) {{
            const i64 middle = (low + high) >> 1;
            if (from[middle] < key) low = middle + 1; else high = middle;
        }}
        place += low - start;
    }}
    to[place] = key;
}}
"""


def _entry_rank(kernel: Kernel) -> int:
    """How many leading axes count entries. The others run along a row of the target."""
    return kernel.accesses[kernel.body[-1].attr[0]].strides.count(0)


def has_many_entries(kernel: Kernel) -> bool:
    return _entry_rank(kernel) > 0


def scatter(writer: Writer) -> list[Pass]:
    kernel, rank = writer.kernel, _entry_rank(writer.kernel)
    entries, width = math.prod(kernel.shape[:rank]), math.prod(kernel.shape[rank:])
    writer.number_threads()
    passes = _sort(writer, entries)
    size = writer.word(width)
    writer.add(f"const i64 item = position / {size}, column = position - item * {size};")
    writer.locate("column", writer.kept[rank:])
    if kernel.body[-1].attr[1]:
        passes += _add(writer, entries, width)
    else:
        _write_the_last(writer)
    return [*passes, one_thread_each(entries * width)]


def _sort(writer: Writer, entries: int) -> list[Pass]:
    """Later stages find `sorted`, whose keys hold a row above `shift` bits of entry."""
    body, shift = writer.kernel.body, (entries - 1).bit_length()
    rounds, row = -(-shift // _FAN_BITS), body[-1].args[1]
    for_row = {row}
    for i in reversed(range(len(body))):
        if i in for_row:
            for_row.update(body[i].args)
    writer.add(
        f"const i64 entries = {writer.word(entries)}, shift = {writer.word(shift)}, stage = w.at[{STAGE}];",
        f"u64* const keys = {writer.scratch('u64')};",
        f"if (stage >= {_KEYS} && position >= entries) return;",
        f"if (stage > {_KEYS}) {{",
        f"const i64 turn = stage - {_KEYS + 1}, half = (turn & 1) * entries;",
        f"return merge_runs(keys + half, keys + entries - half, position, entries, 1ll << {_FAN_BITS} * turn);",
        "}",
        f"if (stage == {_KEYS}) {{",
    )
    writer.locate("position", writer.kept[: _entry_rank(writer.kernel)])
    writer.run(body, sorted(for_row))
    writer.add(
        f"keys[position] = (u64)v{row} << shift | position;",
        "return;",
        "}",
        f"const u64* const sorted = keys + {writer.word(rounds % 2 * entries)};",
    )
    writer.scratch_size = 2 * 8 * entries
    return [one_thread_each(entries, _KEYS + i) for i in range(1 + rounds)]


def _find_row(writer: Writer, first: str) -> str:
    """Start at the key `first`. Gives the thread's element of the target."""
    writer.add(
        f"i64 at = {first};",
        "if (at >= entries) return;",
        "const i64 row = sorted[at] >> shift;",
        "const auto in_row = [&](i64 i) { return i >= 0 && i < entries && (i64)(sorted[i] >> shift) == row; };",
    )
    access, _, row_stride = writer.kernel.body[-1].attr
    return writer.element(access, f" + row * {writer.word(row_stride)}")


def _take_entry(writer: Writer) -> str:
    """Run all but the scatter's own store for the key at `at`. Gives the name of the value."""
    body = writer.kernel.body
    writer.add("const i64 entry = sorted[at] & ((1ull << shift) - 1);")
    writer.locate("entry", writer.kept[: _entry_rank(writer.kernel)])
    writer.run(body, range(len(body) - 1))
    return f"v{body[-1].args[0]}"


def _write_the_last(writer: Writer) -> None:
    place = _find_row(writer, "item")
    value = _take_entry(writer)
    writer.add(f"if (!in_row(at + 1)) {place} = {value};")


def _add(writer: Writer, entries: int, width: int) -> list[Pass]:
    """The thread of a row's first entry adds them all up. A pass before it adds up the chunks that lie in one row.

    Without that pass a very common row, such as the padding of a sparse matrix, would keep all others waiting.
    """
    dtype = writer.kernel.body[-1].dtype
    kind, chunk = C_TYPES[dtype], max(_LEAST_CHUNK, power_of_two(math.sqrt(entries) / 4))
    writer.add(
        f"const bool is_part = stage == {PARTS};",
        f"const i64 chunk = {writer.word(chunk)}, width = {writer.word(width)};",
        f"{kind}* const parts = ({kind}*)(keys + 2 * entries) + column;",
    )
    place = _find_row(writer, "is_part ? item * chunk : item")
    writer.add(
        "if (is_part ? !in_row(at + chunk - 1) : in_row(at - 1)) return;",
        f"{kind} total = is_part ? 0 : {place};",
        "for (const i64 stop = is_part ? at + chunk : entries; at < stop && in_row(at); ++at) {",
        "if (!is_part && !(at & (chunk - 1)) && in_row(at + chunk - 1)) {",
        f"const {kind} part = parts[at / chunk * width];",
        f"total = {combined('add', dtype, 'total', 'part')};",
        "at += chunk - 1;",
        "continue;",
        "}",
    )
    value = _take_entry(writer)
    writer.add(f"total = {combined('add', dtype, 'total', value)};", "}")
    writer.add(f"(is_part ? parts[item * width] : {place}) = total;")
    chunks = entries // chunk
    writer.scratch_size += chunks * width * dtype.itemsize
    return [one_thread_each(chunks * width, PARTS)] if chunks else []
