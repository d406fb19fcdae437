"""The native code that all programs share: it runs a list of commands, loops, and shares kernels out to threads.

A command is four words: a function, its operands, its units of work, and the number of chunks to split them into. A
null function ends the list. The table holds the header words below and then the address of every buffer.

Thread i has SCRATCH_SIZE bytes of its own at SCRATCH + i * SCRATCH_SIZE. The caller is thread 0. Every running call has
its own table, and so its own scratch.
"""

from __future__ import annotations

import ctypes
import os

from graphdl.backend import get_num_threads, new_lock, uninterrupted, usable_cores

from . import threads
from .engine import Engine
from .object_layout import ARRAY_DATA, TUPLE_ITEMS, check_object_layout
from .target import Target, host_target

FAILED, BAD_VALUE, COMMANDS, ARRAY_COUNT, STRIDES, STEP, STOP, SCRATCH, SCRATCH_SIZE = range(9)
WORKSPACE = 9  # the Python object that owns the table
CYCLES_LEFT = 10  # the work that loops may still do before Python gets a turn
ERROR = 11  # three words: the type, value and traceback of what Python raised
HEADER = 14
MAX_CHUNKS = 64
_CYCLES_BETWEEN_TURNS = 50_000_000  # about 15 ms, or ten times that where every load misses the caches
_SPINS = 4000  # about 0.1 ms

_COMMANDS = """
define internal void @invoke(ptr %table, ptr %command, i64 %begin, i64 %end, i64 %thread) {{
  %function = load ptr, ptr %command
  %operands.at = getelementptr ptr, ptr %command, i64 1
  %operands = load ptr, ptr %operands.at
  %first.at = getelementptr ptr, ptr %table, i64 {scratch}
  %first = load ptr, ptr %first.at
  %size.at = getelementptr i64, ptr %table, i64 {scratch_size}
  %size = load i64, ptr %size.at
  %distance = mul i64 %thread, %size
  %scratch = getelementptr i8, ptr %first, i64 %distance
  call void %function(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %scratch)
  ret void
}}

; Gives the command that failed, or 0. A kernel reports failure by writing 1.
define internal i64 @run(ptr %table, ptr %commands) {{
entry:
  br label %next
next:
  %command = phi ptr [%commands, %entry], [%following, %check]
  %function = load ptr, ptr %command
  %ended = icmp eq ptr %function, null
  br i1 %ended, label %done, label %choose
choose:
  %units.at = getelementptr i64, ptr %command, i64 2
  %units = load i64, ptr %units.at
  %chunks.at = getelementptr i64, ptr %command, i64 3
  %chunks = load i64, ptr %chunks.at
  %large = icmp ugt i64 %chunks, 1
  br i1 %large, label %ask, label %alone
ask:
  %was = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %together, label %alone
together:
  call void @share_out(ptr %table, ptr %command, i64 %chunks)
  store atomic i64 0, ptr @busy release, align 8
  br label %check
alone:
  call void @invoke(ptr %table, ptr %command, i64 0, i64 %units, i64 0)
  br label %check
check:
  %status = load i64, ptr %table
  %following = getelementptr i64, ptr %command, i64 4
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %next, label %failed
failed:
  %here = ptrtoint ptr %command to i64
  %new = icmp eq i64 %status, 1
  %culprit = select i1 %new, i64 %here, i64 %status
  store i64 %culprit, ptr %table
  ret i64 %culprit
done:
  ret i64 0
}}

@two_arguments = internal constant [3 x i8] c"OL\\00"

; Operands: a Python function, and a number to pass it after the workspace. An exception is kept, and is a failure.
define void @call_python(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %scratch) {{
entry:
  %function = load ptr, ptr %operands
  %which.at = getelementptr i64, ptr %operands, i64 1
  %which = load i64, ptr %which.at
  %workspace.at = getelementptr ptr, ptr %table, i64 {workspace}
  %workspace = load ptr, ptr %workspace.at
  %gil = call i32 {take_gil}()
  %result = call ptr (ptr, ptr, ...) {call}(ptr %function, ptr @two_arguments, ptr %workspace, i64 %which)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %keep, label %done
keep:
  %type = getelementptr ptr, ptr %table, i64 {error}
  %value = getelementptr ptr, ptr %type, i64 1
  %traceback = getelementptr ptr, ptr %type, i64 2
  call void {fetch_error}(ptr %type, ptr %value, ptr %traceback)
  store i64 1, ptr %table
  br label %done
done:
  call void {drop}(ptr %result)
  call void {give_gil}(i32 %gil)
  ret void
}}

; For profiling. Operands: the address of a count of ticks and runs, and that of the last reading of the clock.
define void @stamp(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %scratch) {{
  %count.at = load ptr, ptr %operands
  %second = getelementptr ptr, ptr %operands, i64 1
  %last.at = load ptr, ptr %second
  %now = call i64 @now()
  %last = load i64, ptr %last.at
  store i64 %now, ptr %last.at
  %ticks = sub i64 %now, %last
  %more = insertelement <2 x i64> <i64 0, i64 1>, i64 %ticks, i64 0
  %count = load <2 x i64>, ptr %count.at, align 8
  %sum = add <2 x i64> %count, %more
  store <2 x i64> %sum, ptr %count.at, align 8
  ret void
}}

; Operands: the length's slot and offset, whether to go backwards, the body, the cycles that a step takes, and two for
; @call_python. Then the slot of a flag that must be true before each step, or zero. Then for each moving buffer its
; slot and the slot, offset and stride of its source, and last a zero.
; Python gets a turn now and then, since only there can a signal be heard.
define void @loop(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %scratch) {{
entry:
  %head = load <4 x i64>, ptr %operands, align 8
  %length.slot = extractelement <4 x i64> %head, i64 0
  %length.offset = extractelement <4 x i64> %head, i64 1
  %reverse = extractelement <4 x i64> %head, i64 2
  %body.word = extractelement <4 x i64> %head, i64 3
  %body = inttoptr i64 %body.word to ptr
  %backwards = icmp ne i64 %reverse, 0
  %length.entry = getelementptr ptr, ptr %table, i64 %length.slot
  %length.base = load ptr, ptr %length.entry
  %length.at = getelementptr i8, ptr %length.base, i64 %length.offset
  %length = load i64, ptr %length.at
  %cycles.at = getelementptr i64, ptr %operands, i64 4
  %cycles = load i64, ptr %cycles.at
  %turn = getelementptr i64, ptr %operands, i64 5
  %flag.slot.at = getelementptr i64, ptr %operands, i64 7
  %flag.slot = load i64, ptr %flag.slot.at
  %flagless = icmp eq i64 %flag.slot, 0
  %moves = getelementptr i64, ptr %operands, i64 8
  %left.at = getelementptr i64, ptr %table, i64 {cycles_left}
  br label %next
next:
  %count = phi i64 [0, %entry], [%counted, %charge], [%counted, %pause]
  %counted = add i64 %count, 1
  %mirrored = sub i64 %length, %counted
  %i = select i1 %backwards, i64 %mirrored, i64 %count
  %more = icmp slt i64 %count, %length
  br i1 %more, label %within, label %done
within:
  br i1 %flagless, label %look, label %test
test:
  %flag.entry = getelementptr ptr, ptr %table, i64 %flag.slot
  %flag.at = load ptr, ptr %flag.entry
  %flag = load i8, ptr %flag.at
  %going = icmp ne i8 %flag, 0
  br i1 %going, label %look, label %done
look:
  %move = phi ptr [%moves, %within], [%moves, %test], [%move.next, %point]
  %slot = load i64, ptr %move
  %moved = icmp eq i64 %slot, 0
  br i1 %moved, label %step, label %point
point:
  %words = load <4 x i64>, ptr %move, align 8
  %source = extractelement <4 x i64> %words, i64 1
  %offset = extractelement <4 x i64> %words, i64 2
  %stride = extractelement <4 x i64> %words, i64 3
  %source.at = getelementptr i64, ptr %table, i64 %source
  %base = load i64, ptr %source.at
  %distance = mul i64 %i, %stride
  %start = add i64 %base, %offset
  %address = add i64 %start, %distance
  %slot.at = getelementptr i64, ptr %table, i64 %slot
  store i64 %address, ptr %slot.at
  %move.next = getelementptr i64, ptr %move, i64 4
  br label %look
step:
  %status = call i64 @run(ptr %table, ptr %body)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %charge, label %done
charge:
  %had = load i64, ptr %left.at
  %left = sub i64 %had, %cycles
  store i64 %left, ptr %left.at
  %spent = icmp slt i64 %left, 0
  br i1 %spent, label %pause, label %next
pause:
  store i64 {cycles_between_turns}, ptr %left.at
  call void @call_python(ptr %table, ptr %turn, i64 0, i64 1, ptr %scratch)
  %answer = load i64, ptr %table
  %go.on = icmp eq i64 %answer, 0
  br i1 %go.on, label %next, label %done
done:
  ret void
}}

; Steps STEP to STOP of the program. It reads the addresses out of the tuple of arrays: see object_layout.py.
define i64 @run_steps(ptr %table, ptr %tuple) {{
entry:
  %mode = call i64 @flush_subnormals()
  store i64 0, ptr %table
  %left.at = getelementptr i64, ptr %table, i64 {cycles_left}
  store i64 {cycles_between_turns}, ptr %left.at
  %commands.at = getelementptr ptr, ptr %table, i64 {commands}
  %count.at = getelementptr i64, ptr %table, i64 {array_count}
  %strides.at = getelementptr ptr, ptr %table, i64 {strides}
  %step.at = getelementptr i64, ptr %table, i64 {step}
  %stop.at = getelementptr i64, ptr %table, i64 {stop}
  %slots = getelementptr ptr, ptr %table, i64 {header}
  %arrays = getelementptr i8, ptr %tuple, i64 {tuple_items}
  %commands = load ptr, ptr %commands.at
  %count = load i64, ptr %count.at
  %strides = load ptr, ptr %strides.at
  %stop = load i64, ptr %stop.at
  br label %next
next:
  %step = load i64, ptr %step.at
  br label %look
look:
  %i = phi i64 [0, %next], [%j, %point]
  %bound = icmp eq i64 %i, %count
  br i1 %bound, label %go, label %point
point:
  %array.at = getelementptr ptr, ptr %arrays, i64 %i
  %array = load ptr, ptr %array.at
  %data.at = getelementptr i8, ptr %array, i64 {array_data}
  %data = load ptr, ptr %data.at
  %stride.at = getelementptr i64, ptr %strides, i64 %i
  %stride = load i64, ptr %stride.at
  %distance = mul i64 %step, %stride
  %address = getelementptr i8, ptr %data, i64 %distance
  %slot = getelementptr ptr, ptr %slots, i64 %i
  store ptr %address, ptr %slot
  %j = add i64 %i, 1
  br label %look
go:
  %status = call i64 @run(ptr %table, ptr %commands)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %advance, label %done
advance:
  %later = add i64 %step, 1
  store i64 %later, ptr %step.at
  %more = icmp slt i64 %later, %stop
  br i1 %more, label %next, label %done
done:
  call void @set_float_mode(i64 %mode)
  ret i64 %status
}}

define i64 @run_once(ptr %table, ptr %tuple) {{
  %steps = getelementptr i64, ptr %table, i64 {step}
  store <2 x i64> <i64 0, i64 1>, ptr %steps, align 8
  %status = call i64 @run_steps(ptr %table, ptr %tuple)
  ret i64 %status
}}
"""


def source(target: Target) -> str:
    def python_function(name: str) -> str:
        return f"inttoptr (i64 {ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value} to ptr)"

    processor = threads.X86 + threads.X86_FLOAT_MODE if target.is_x86 else threads.AARCH64 + threads.AARCH64_FLOAT_MODE
    return processor + (threads.POOL + _COMMANDS).format(
        acquire=python_function("PyThread_acquire_lock_timed"),
        release=python_function("PyThread_release_lock"),
        take_gil=python_function("PyGILState_Ensure"),
        give_gil=python_function("PyGILState_Release"),
        call=python_function("PyObject_CallFunction"),
        fetch_error=python_function("PyErr_Fetch"),
        drop=python_function("Py_DecRef"),
        spins=_SPINS,
        cycles_between_turns=_CYCLES_BETWEEN_TURNS,
        workspace=WORKSPACE,
        cycles_left=CYCLES_LEFT,
        error=ERROR,
        commands=COMMANDS,
        array_count=ARRAY_COUNT,
        strides=STRIDES,
        step=STEP,
        stop=STOP,
        scratch=SCRATCH,
        scratch_size=SCRATCH_SIZE,
        header=HEADER,
        tuple_items=TUPLE_ITEMS,
        array_data=ARRAY_DATA,
    )


raise_fetched = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
"""Raises the exception that three ERROR words hold, and takes over their references."""


class Runtime:
    def __init__(self) -> None:
        check_object_layout()
        self._engine = engine = Engine(source(host_target()), host_target())
        entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)  # which releases the GIL
        self.run_once, self.run_steps = entry(engine.address("run_once")), entry(engine.address("run_steps"))
        self.loop, self.call_python, self.stamp = map(engine.address, ("loop", "call_python", "stamp"))
        self.pool_size = min(MAX_CHUNKS, usable_cores())  # the most threads that scratch must serve
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _words(self, name: str, count: int = 1) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * count).from_address(self._engine.address(name))

    def _forget_workers(self) -> None:
        """Until `ready_workers`, the pool looks busy, so every kernel runs on its caller."""
        self.threads, self._started = 0, 0
        self._words("busy")[0], self._words("unclaimed")[0] = 1, 0
        self._words("sleeping", MAX_CHUNKS)[:] = [0] * MAX_CHUNKS

    def ready_workers(self) -> None:
        """Share kernels out to as many threads as are asked for, the caller included. Any others go to sleep."""
        count = get_num_threads()
        if count == self.threads:
            return
        word, api = ctypes.c_ssize_t, ctypes.pythonapi
        allocate = ctypes.PYFUNCTYPE(word)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(word, word, word)(("PyThread_start_new_thread", api))
        with _lock, uninterrupted():
            locks, started, active = self._words("locks", MAX_CHUNKS), self._started, min(count, self.pool_size)
            for i in range(started, active):
                locks[i] = allocate()
                acquire(locks[i], 0)
                if i:
                    start(self._engine.address("worker"), i)
            self._words("threads")[0] = active
            self.threads, self._started = count, max(started, active)
            if started <= 1 < active:
                self._words("busy")[0] = 0


_lock = new_lock()
_runtime: Runtime | None = None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def runtime() -> Runtime:
    global _runtime
    with _lock:
        _runtime = _runtime or Runtime()
        return _runtime
