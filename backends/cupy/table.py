"""Table: a program's addresses and its first failed check, in the GPU's memory.

Kernels look their operands up there. So their arguments never change, and a CUDA graph of them is recorded only once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

_FAILED, _HIGH, _LOW, _SERIAL, _ADDRESSES = range(5)
"""Its words: a failed check's ticket, the halves of the bad index, a count of `point` calls, and then the slots."""

UNGUARDED, GUARDED, FIRST_CHECK = range(3)
"""A launch's number. Launches that could do harm after a failed check are guarded, and each check has a number."""

_CHECK_BITS, _OFFSET_BITS = 24, 40
_NO_OFFSET = 2 ** (_OFFSET_BITS - 1)  # offsets into a flipped item of a loop are negative
_ROOM = 60  # for addresses in one launch
_PATIENCE = 20_000  # looks at the mailbox, which take a millisecond or two

LOOKING_UP = f"""
template <class T> __device__ inline T* look_up(const u64* table, u64 place) {{
    const u64 offset = (place & {2**_OFFSET_BITS - 1}ull) - {_NO_OFFSET}ull;
    T* const pointer = (T*)(table[{_ADDRESSES} + (place >> {_OFFSET_BITS})] + offset);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}}

// After a failed check, guarded kernels return at once. So the host need not wait before it launches them.
__device__ inline u64 ticket_of(const u64* table, u64 check) {{
    return check == {UNGUARDED} ? 0 : table[{_SERIAL}] << {_CHECK_BITS} | check;
}}
__device__ inline bool must_stop(const u64* table, u64 check, u64 ticket) {{
    const u64 failed = check == {UNGUARDED} ? 0 : table[{_FAILED}];
    return failed && failed != ticket;
}}

// Each half of the index stands behind its position, so that the first bad index wins in both.
__device__ inline i64 check_range(i64 index, i64 size, bool wrap, u64 position, u64* table, u64 ticket) {{
    const i64 wrapped = wrap && index < 0 ? index + size : index;
    if ((u64)wrapped < (u64)size) return wrapped;
    atomicMax(table + {_HIGH}, ~position << 32 | (u64)index >> 32);
    atomicMax(table + {_LOW}, ~position << 32 | (u32)index);
    table[{_FAILED}] = ticket;
    return 0;
}}
"""

POINT, REPORT = "kernel_point", "kernel_report"
SOURCES = {
    POINT: f"""extern "C" __global__ void {POINT}(const Words<{4 + _ROOM}> w) {{
    u64* const table = (u64*)w.at[0];
    if (threadIdx.x == 0) table[{_SERIAL}] = w.at[1];
    if (threadIdx.x < w.at[3]) table[{_ADDRESSES} + w.at[2] + threadIdx.x] = w.at[4 + threadIdx.x];
}}
""",
    REPORT: f"""extern "C" __global__ void {REPORT}(const Words<2> w) {{
    const u64* const table = (u64*)w.at[0];
    *(volatile u64*)w.at[1] = 2 * table[{_SERIAL}] + (table[{_FAILED}] != 0);
    __threadfence_system();
}}
""",
}


class Place(NamedTuple):
    slot: int
    offset: int  # in bytes

    def as_word(self, further: int = 0) -> int:
        return (self.slot << _OFFSET_BITS) + _NO_OFFSET + self.offset + further


class Failure(NamedTuple):
    serial: int
    check: int  # counted from 0
    bits: int  # of the index


class Table:
    def __init__(self, slots: int, functions: Mapping[str, Any]) -> None:
        self.addresses = [0] * slots
        self.serial = 0
        self._memory = cupy.zeros((_ADDRESSES + slots,), np.uint64)
        self.address = self._memory.data.ptr
        self._point, self._words = functions[POINT], np.full(4 + _ROOM, self.address, np.int64)
        self._arguments = (by_value(self._words),)
        self._mailbox: Any = None

    def point(self, first: int, addresses: Sequence[int]) -> None:
        """Fill the slots from `first` on, for the launches that come after this."""
        self.serial += 1
        self.addresses[first : first + len(addresses)] = addresses
        for start in range(0, len(addresses) or 1, _ROOM):
            part = addresses[start : start + _ROOM]
            self._words[1 : 4 + len(part)] = self.serial, first + start, len(part), *part
            self._point((1,), (_ROOM,), self._arguments)

    def open_mailbox(self) -> int:
        """The address of a word of the host's memory, to which the kernel REPORT writes."""
        pinned = cupyx.zeros_pinned((1,), np.int64)
        self._mailbox = memoryview(pinned)
        return pinned.ctypes.data

    def has_passed(self, serial: int) -> bool:
        """Whether a report soon says that all checks up to `serial` are passed. Later kernels go on meanwhile."""
        mailbox = self._mailbox
        for _ in range(_PATIENCE):
            if (report := mailbox[0]) >= 2 * serial:
                return not report & 1
        return False

    def take_failure(self) -> Failure | None:
        """Wait for all launches. If a check has failed, make ready for the next call."""
        ticket, high, low = self._memory[:_SERIAL].get().tolist()
        if not ticket:
            return None
        self._memory[:_SERIAL].fill(0)
        serial, check = divmod(ticket, 1 << _CHECK_BITS)
        return Failure(serial, check - FIRST_CHECK, high << 32 | low & 0xFFFFFFFF)


def by_value(words: np.ndarray) -> np.ndarray:
    """A view that CuPy passes as one struct."""
    return words.view(f"V{words.nbytes}")
