"""An element-wise graph as one loop over arrays of any length, for code that runs define-by-run."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdl.backend import Graph, dtypes

from ..lowering import Instruction, Kernel, cycles_of, flat_kernel
from . import runtime, threads
from .commands import ARRAY_COUNT, COMMANDS, HEADER, MAX_CHUNKS, STRIDES
from .emitter import Emitter, Lanes
from .engine import Engine
from .ir import Function, Index, Module
from .object_layout import ARRAY_DATA, TUPLE_ITEMS, check_object_layout
from .target import Target

_CYCLES_WORTH_SHARING = 500_000  # more than a program asks, since the other core may be busy with NumPy's products
_CYCLES_A_CHUNK = 60_000
_BYTES_A_CYCLE = 24  # of arrays that are too long for the nearest caches
_ROWS_AHEAD = 6

_holding_the_gil = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)


class FlatFunction:
    """The kernel's units of work are single elements, so nothing but its bounds depends on the length."""

    def __init__(self, graph: Graph, target: Target) -> None:
        check_object_layout()
        kernel = flat_kernel(graph)
        self._engine = Engine(source(kernel, target), target)
        self._run_alone = _holding_the_gil(self._engine.address("entry"))
        self._dtypes = [value.dtype for value in graph.outputs]
        self._has_numbers = any(not value.shape for value in graph.inputs)
        self._leader = next(i for i, value in enumerate(graph.inputs) if value.shape)
        moved = sum(access.dtype.itemsize for access in kernel.accesses if access.strides[0])
        self._cycles = max(cycles_of(_repeated(kernel)), moved / _BYTES_A_CYCLE)
        self._longest_alone = int(_CYCLES_WORTH_SHARING / self._cycles)
        self._operands = np.array([(HEADER + i, 0) for i in range(len(kernel.accesses))], np.int64)

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        leader = inputs[self._leader]
        shape, length = leader.shape, leader.size
        outputs = [np.empty(shape, dtype) for dtype in self._dtypes]
        arrays = (*map(np.asarray, inputs), *outputs) if self._has_numbers or not shape else (*inputs, *outputs)
        if length > self._longest_alone:
            operator.call(*self.call_for(arrays, length))
        elif length:
            self._run_alone(arrays, length)
        return outputs

    def call_for(self, arrays: tuple[np.ndarray, ...], length: int) -> tuple[Any, ...]:
        """A native function and its arguments, which compute the last `arrays` from the first."""
        if length <= self._longest_alone:
            return self._run_alone, arrays, length
        native = runtime.runtime()
        native.ready_workers()
        chunks = min(MAX_CHUNKS, int(length * self._cycles / _CYCLES_A_CHUNK))
        commands = (ctypes.c_int64 * 5)(self._engine.address("kernel"), self._operands.ctypes.data, length, chunks, 0)
        strides, table = (ctypes.c_int64 * len(arrays))(), (ctypes.c_int64 * (HEADER + len(arrays)))()
        table[COMMANDS], table[STRIDES] = ctypes.addressof(commands), ctypes.addressof(strides)
        table[ARRAY_COUNT] = len(arrays)
        return native.run_once, table, (*arrays, commands, strides)  # the last two are there only to stay alive


def on_rows(graph: Graph, target: Target) -> Callable[[tuple[np.ndarray, ...], int], tuple[Any, ...]]:
    """`Backend.elementwise_into`, by rows. Its time goes to waiting for memory, so one thread does it."""
    check_object_layout()
    engine = Engine(source(flat_kernel(graph), target, by_rows=True), target)
    run = _holding_the_gil(engine.address("entry"))
    run.engine = engine  # type: ignore[attr-defined]  # which must live as long
    return lambda arrays, count: (run, arrays, count)


def _repeated(kernel: Kernel) -> list[Instruction]:
    """The instructions that run for each element, as against once ahead of the loop."""
    moving: dict[int, Instruction] = {}
    for i, instruction in enumerate(kernel.body):
        is_an_array = instruction.op == "load" and kernel.accesses[instruction.attr].strides[0]
        if is_an_array or instruction.op == "store" or any(arg in moving for arg in instruction.args):
            moving[i] = instruction
    return list(moving.values())


def _emit_range(emitter: Emitter, begin: Index, end: Index, ahead: Sequence[tuple[str, np.dtype]] = ()) -> None:
    """`ahead` are arrays whose same positions will be needed soon."""
    f = emitter.function

    def visit(i: Index, lanes: Lanes) -> None:
        for pointer, dtype in ahead:
            f.prefetch(f.offset(pointer, dtype, i))
        emitter.run(emitter.kernel.body, [i], lanes)

    emitter.in_vectors(0, begin, end, emitter.target.vector_bits // 32, visit)


def _emit_rows(emitter: Emitter, count: Index) -> None:
    f, word, accesses, starts = emitter.function, dtypes.int64, emitter.kernel.accesses, list(emitter.pointers)
    rows, width_at = (f.assign(f"load ptr, ptr {f.offset('%table', word, len(accesses) + i)}") for i in range(2))
    width = f.load(width_at, word)
    compact, *tables = [i for i, access in enumerate(accesses) if access.strides[0]]
    read = {instruction.attr for instruction in emitter.kernel.body if instruction.op == "load"}

    def start_of(access: int, row: Index) -> str:
        return f.offset(starts[access], accesses[access].dtype, width * row)

    def visit_row(i: Index) -> None:
        row, later = (f.load(f.offset(rows, word, at), word) for at in (i, f.least(i + _ROWS_AHEAD, count - 1)))
        for access in compact, *tables:
            emitter.pointers[access] = start_of(access, i if access == compact else row)
        _emit_range(emitter, 0, width, [(start_of(j, later), accesses[j].dtype) for j in tables if j in read])

    f.loop(0, count, 1, visit_row, may_be_empty=True)


def source(kernel: Kernel, target: Target, by_rows: bool = False) -> str:
    """The kernel, and an entry that runs it on a tuple of arrays without the runtime, which is slow to build."""
    module = Module()
    emitter = Emitter(module, "kernel", kernel, target)
    begin, end = map(emitter.function.argument, ("begin", "end"))
    if by_rows:
        _emit_rows(emitter, end)
    else:
        _emit_range(emitter, begin, end)

    f, word = Function(module, "entry", "ptr %tuple, i64 %length"), dtypes.int64
    count = len(kernel.accesses) + 2 * by_rows
    table = f.assign(f"alloca [{count} x ptr]")
    for i in range(count):
        array = f.assign(f"load ptr, ptr {f.offset('%tuple', dtypes.uint8, TUPLE_ITEMS + 8 * i)}")
        f.store(f.offset(table, word, i), f.load(f.offset(array, dtypes.uint8, ARRAY_DATA), word))
    mode = f.assign("call i64 @flush_subnormals()")
    f.call("kernel", [f"ptr {table}", "ptr @operands", "i64 0", "i64 %length", "ptr null"])
    f.emit(f"call void @set_float_mode(i64 {mode})")
    operands = ", ".join(f"i64 {i}, i64 0" for i in range(count))
    float_mode = threads.X86_FLOAT_MODE if target.is_x86 else threads.AARCH64_FLOAT_MODE
    return f"@operands = internal constant [{2 * count} x i64] [{operands}]\n{float_mode}\n{module}"
