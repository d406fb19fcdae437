"""The memory of one running call: the table of addresses, the arena, and scratch for each thread."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphdl.backend import aligned_empty

from ..lowering import Buffer, Plan
from .commands import ARRAY_COUNT, COMMANDS, HEADER, SCRATCH, SCRATCH_SIZE, STRIDES, WORKSPACE

_CACHE_LINE = 64
_MOST_SPARE_BYTES = 1 << 26


class _Block(NamedTuple):
    array: np.ndarray
    address: int


_spare: list[_Block] = []
"""For programs that borrow: about one block for each thread, which so stays in its caches."""


class Workspace:
    def __init__(self, plan: Plan, slots: dict[Buffer, int], commands: int, scratch_size: int, threads: int) -> None:
        self.table = np.zeros(HEADER + len(slots), np.int64)
        self.address = self.table.ctypes.data
        self.strides = np.zeros(len(plan.inputs) + len(plan.outputs), np.int64)
        self.table[WORKSPACE] = id(self)
        self.table[COMMANDS] = commands
        self.table[ARRAY_COUNT] = len(self.strides)
        self.table[STRIDES] = self.strides.ctypes.data
        self.table[SCRATCH_SIZE] = scratch_size
        self.epoch = -1
        self.bound: dict[Buffer, np.ndarray] = {}

        # One block holds the arena and then the scratch.
        self._offsets = {SCRATCH: -(-plan.arena_size // _CACHE_LINE) * _CACHE_LINE}
        for buffer, slot in slots.items():
            if buffer in plan.offsets:
                self._offsets[slot] = plan.offsets[buffer]
            elif buffer.data is not None:
                self.table[slot] = buffer.data.ctypes.data
        self.scratch_bytes = scratch_size * threads
        self.memory: _Block | None = None
        self._size, self._start = self._offsets[SCRATCH] + self.scratch_bytes, 0

    def take_memory(self, borrows: bool) -> None:
        try:
            block = _spare.pop() if borrows else None
        except IndexError:
            block = None
        if block is None or block.array.size < self._size:
            array = aligned_empty((self._size,), np.dtype(np.uint8))
            block = _Block(array, array.ctypes.data)
        if block.address != self._start:
            self._start = 0  # in case of Ctrl-C in the middle
            for slot, offset in self._offsets.items():
                self.table[slot] = block.address + offset
        self.memory, self._start = block, block.address

    def give_memory_back(self) -> None:
        block, self.memory = self.memory, None
        if block and block.array.size <= _MOST_SPARE_BYTES:
            _spare.append(block)
