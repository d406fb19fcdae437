"""The native code that all programs share: it runs a list of commands, loops, and shares kernels out to threads.

A command is four words: a function, its operands, its units of work, and the number of chunks to split them into. A
null function ends the list. The table holds the header words below and then the address of every buffer.

Thread i has SCRATCH_SIZE bytes of its own at SCRATCH + i * SCRATCH_SIZE. The caller is thread 0. Every running call has
its own table, and so its own scratch.
"""

import ctypes

from . import threads
from .object_layout import ARRAY_DATA, TUPLE_ITEMS
from .target import Target

FAILED, BAD_VALUE, COMMANDS, ARRAY_COUNT, STRIDES, STEP, STOP, SCRATCH, SCRATCH_SIZE = range(9)
WORKSPACE = 9  # the Python object that owns the table
CYCLES_LEFT = 10  # the work that loops may still do before Python gets a turn
ERROR = 11  # three words: the type, value and traceback of what Python raised
CLOCK = 14  # its last reading, in a profile
HEADER = 15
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

; For profiling. Operands: a count of ticks and one of runs, which threads may share.
define void @stamp(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %scratch) {{
  %ticks.at = load ptr, ptr %operands
  %runs.at = getelementptr i64, ptr %ticks.at, i64 1
  %last.at = getelementptr i64, ptr %table, i64 {clock}
  %now = call i64 @now()
  %last = load i64, ptr %last.at
  store i64 %now, ptr %last.at
  %ticks = sub i64 %now, %last
  atomicrmw add ptr %ticks.at, i64 %ticks monotonic
  atomicrmw add ptr %runs.at, i64 1 monotonic
  ret void
}}

; Points buffers at item i of their sources. A move is a slot of %to, and the slot in %from, offset and stride of the
; source. A zero ends the moves.
define internal void @point(ptr %to, ptr %from, ptr %moves, i64 %i) {{
entry:
  br label %look
look:
  %move = phi ptr [%moves, %entry], [%move.next, %point]
  %slot = load i64, ptr %move
  %moved = icmp eq i64 %slot, 0
  br i1 %moved, label %done, label %point
point:
  %words = load <4 x i64>, ptr %move, align 8
  %source = extractelement <4 x i64> %words, i64 1
  %offset = extractelement <4 x i64> %words, i64 2
  %stride = extractelement <4 x i64> %words, i64 3
  %source.at = getelementptr i64, ptr %from, i64 %source
  %base = load i64, ptr %source.at
  %distance = mul i64 %i, %stride
  %start = add i64 %base, %offset
  %address = add i64 %start, %distance
  %slot.at = getelementptr i64, ptr %to, i64 %slot
  store i64 %address, ptr %slot.at
  %move.next = getelementptr i64, ptr %move, i64 4
  br label %look
done:
  ret void
}}

; Its units are parts. The thread's scratch holds a table for them, then their arena, and then their kernels' scratch.
; Operands: the body, where the kernels' scratch starts, the moves that point into the arena, and then the others.
define void @parts(ptr %table, ptr %operands, i64 %begin, i64 %end, ptr %own) {{
entry:
  %head = load <3 x i64>, ptr %operands, align 8
  %body.word = extractelement <3 x i64> %head, i64 0
  %taken = extractelement <3 x i64> %head, i64 1
  %private.word = extractelement <3 x i64> %head, i64 2
  %body = inttoptr i64 %body.word to ptr
  %private = inttoptr i64 %private.word to ptr
  %moves = getelementptr i64, ptr %operands, i64 3
  %header = load <{header} x i64>, ptr %table, align 8
  store <{header} x i64> %header, ptr %own, align 8
  %rest = getelementptr i8, ptr %own, i64 %taken
  %scratch.at = getelementptr ptr, ptr %own, i64 {scratch}
  store ptr %rest, ptr %scratch.at
  call void @point(ptr %own, ptr %own, ptr %private, i64 0)
  br label %next
next:
  %i = phi i64 [%begin, %entry], [%j, %next]
  call void @point(ptr %own, ptr %table, ptr %moves, i64 %i)
  call i64 @run(ptr %own, ptr %body)
  %j = add i64 %i, 1
  %more = icmp slt i64 %j, %end
  br i1 %more, label %next, label %done
done:
  ret void
}}

; Operands: the length's slot and offset, whether to go backwards, the body, the cycles that a step takes, and two for
; @call_python. Then the slot of a flag that must be true before each step, or zero. Then the moves.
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
  br i1 %flagless, label %step, label %test
test:
  %flag.entry = getelementptr ptr, ptr %table, i64 %flag.slot
  %flag.at = load ptr, ptr %flag.entry
  %flag = load i8, ptr %flag.at
  %going = icmp ne i8 %flag, 0
  br i1 %going, label %step, label %done
step:
  call void @point(ptr %table, ptr %table, ptr %moves, i64 %i)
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
        clock=CLOCK,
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
