"""NativeProgram: a plan as a list of commands, run by one native call."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from graphdl.backend import Graph, Program, clock, get_num_threads, in_turn, report_progress

from ..lowering import (
    CYCLES_WORTH_SHARING,
    INDEX,
    Buffer,
    HostCall,
    Launch,
    Parts,
    Repetition,
    Step,
    View,
    While,
    all_steps,
    lower,
)
from ..numpy.program import evaluate
from .commands import BAD_VALUE, ERROR, FAILED, HEADER, MAX_CHUNKS, SCRATCH, STEP, STOP
from .jit import could_be_faster, machine_code
from .runtime import raise_fetched, runtime
from .target import Target
from .workspace import Workspace

_CYCLES_A_CHUNK = 12_000
_CYCLES_A_COMMAND = 20  # on top of its kernel's work
_NO_HOST_CALL = -1
_SECONDS_A_STRETCH = 0.05  # a scan returns to Python about this often, to hear Ctrl-C


class NativeProgram(Program):
    def __init__(self, graph: Graph, target: Target, exact: bool = False) -> None:
        super().__init__(graph)
        self.target = target
        self.plan = plan = lower(graph)
        self._runtime = runtime()
        kernels = [step.kernel for step in all_steps(plan.steps) if isinstance(step, Launch)]
        self._calls = machine_code(kernels, target, exact)
        self.general_kernels = sum(could_be_faster(kernel, call.code) for kernel, call in self._calls.items())
        # A thread runs one kernel at a time, so all the kernels can use the same scratch.
        self.scratch_size = self._kernels_scratch = max((x.scratch_size for x in self._calls.values()), default=0)
        self.slots: dict[Buffer, int] = {}
        for buffer in (*plan.inputs, *plan.outputs, *plan.variables.values()):
            self._slot(buffer)
        self._words: list[np.ndarray] = []  # what the commands point to
        self._step_at: dict[int, Step] = {}
        self._host_calls: list[HostCall] = []
        turn = weakref.WeakMethod(self._pythons_turn)  # no cycle, so that a dropped program frees its memory at once
        self._callback = lambda workspace, which: turn()(workspace, which)  # type: ignore[misc]
        self._threaded = self._in_part = False
        self._most_chunks = MAX_CHUNKS
        self.commands = self._commands(plan.steps)
        # Hundreds of programs may be cached, so each lets go of its steps, and keeps the code that they point to.
        self.code = {call.code for call in self._calls.values()}
        self.plan, self._calls = dataclasses.replace(plan, steps=[]), {}
        self._output_types = [value.type for value in graph.outputs]
        self._idle: list[Workspace] = []
        self.borrows_memory = False

    def borrow_memory(self) -> None:
        self.borrows_memory, self._idle = True, []

    @property
    def nbytes(self) -> int:
        # General code is shared between sizes, so no program is charged for it.
        own_code = sum(code.nbytes for code in self.code if None not in code.pattern)
        scratch = self.scratch_size * (get_num_threads() if self._threaded else 1)
        return super().nbytes + own_code + (0 if self.borrows_memory else self.plan.arena_size + scratch)

    def _slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer.storage, HEADER + len(self.slots))

    def _place(self, buffer: Buffer, offset: int) -> list[int]:
        return [self._slot(buffer), offset * buffer.dtype.itemsize]

    def _stored(self, words: Sequence[int]) -> int:
        self._words.append(np.array(words, np.int64))
        return self._words[-1].ctypes.data

    def _commands(self, steps: list[Step]) -> int:
        listed = self._listed(steps)
        address = self._stored([*(word for _, command in listed for word in command), 0])
        self._step_at.update({address + 32 * i: step for i, (step, _) in enumerate(listed) if step and step.may_fail})
        return address

    def _listed(self, steps: list[Step]) -> list[tuple[Step | None, list[int]]]:
        commands = zip(steps, map(self._command, steps))
        return [(step, [function, self._stored(operands), *split]) for step, (function, operands, *split) in commands]

    def _command(self, step: Step) -> tuple[int, list[int], int, int]:
        if isinstance(step, Launch):
            call = self._calls[step.kernel]
            operands = [word for operand in step.operands for word in self._place(*operand or (INDEX, 0))]
            return call.code.address, operands + call.sizes, call.work.units, self._chunks(step)
        if isinstance(step, Parts):
            return self._parts(step)
        if isinstance(step, Repetition):
            operands = [*self._place(step.length.buffer, step.length.offset), step.reverse, self._commands(step.body)]
            operands += [0 if step.is_branch or self._in_part else self._cycles(step.body)]
            operands += [id(self._callback), _NO_HOST_CALL]
            operands.append(self._slot(step.going.buffer) if isinstance(step, While) else 0)
            slots = [self._slot(buffer) for buffer, _ in step.moving]
            return self._runtime.loop, operands + self._moves(slots, step), 1, 1
        assert isinstance(step, HostCall)
        for buffer in step.reads + step.writes:
            self._slot(buffer)
        self._host_calls.append(step)
        return self._runtime.call_python, [id(self._callback), len(self._host_calls) - 1], 1, 1

    def _chunks(self, step: Launch) -> int:
        units, cycles = self._calls[step.kernel].work
        chunks = min(units, self._most_chunks, int(cycles // _CYCLES_A_CHUNK)) if cycles > CYCLES_WORTH_SHARING else 1
        self._threaded |= chunks > 1
        return chunks

    def _moves(self, slots: list[int], step: Repetition) -> list[int]:
        moves = [
            (slot, *self._place(view.buffer, view.offset), view.strides[0] * buffer.dtype.itemsize)
            for slot, (buffer, view) in zip(slots, step.moving)
        ]
        return [*itertools.chain(*moves), 0]

    def _parts(self, step: Parts) -> tuple[int, list[int], int, int]:
        """Threads take whole parts, unless those are too few for them. Then they share out each part's kernels."""
        widest = max(self._chunks(inner) for inner in all_steps(step.body) if isinstance(inner, Launch))
        chunks = step.count if 2 * step.count >= min(widest, get_num_threads()) else 1
        outer = self.slots
        self.slots, self._in_part, self._most_chunks = {}, True, 1 if chunks > 1 else MAX_CHUNKS
        body, slots = self._commands(step.body), [self._slot(buffer) for buffer, _ in step.moving]
        private = [(self._slot(buffer), SCRATCH, at - step.arena_size, 0) for buffer, at in step.offsets.items()]
        taken = -(-(HEADER + len(self.slots)) // 8) * 64 + step.arena_size
        self.slots, self._in_part, self._most_chunks = outer, False, MAX_CHUNKS
        self.scratch_size, self._threaded = max(self.scratch_size, taken + self._kernels_scratch), True
        operands = [body, taken, self._stored([*itertools.chain(*private), 0]), *self._moves(slots, step)]
        return self._runtime.parts, operands, step.count, chunks

    def _cycles(self, body: list[Step]) -> int:
        """About how long one step of a loop takes. Inner loops count for themselves, but branches and parts do not."""
        work = float(_CYCLES_A_COMMAND * (1 + len(body)))
        for step in body:
            if isinstance(step, Launch):
                work += self._calls[step.kernel].work.cycles
            elif isinstance(step, Parts):
                work += step.cycles
            elif isinstance(step, Repetition) and step.is_branch:
                work += self._cycles(step.body)
        return int(work)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = [np.empty(shape, dtype) for shape, dtype in self._output_types]
        workspace = self._workspace()
        if self.plan.variables:
            failed = in_turn(self.claim, self._start, self._runtime.run_once, workspace, (*inputs, *outputs))
        else:
            failed = self._runtime.run_once(workspace.address, (*inputs, *outputs))
        if failed:
            self._raise(workspace)
        self._put_away(workspace)
        return outputs

    def scan(self, inputs: list[np.ndarray], stepped: Sequence[bool], steps: int) -> list[np.ndarray]:
        outputs = self.stacked_outputs(steps)
        arrays, workspace = (*inputs, *outputs), self._workspace()
        workspace.strides[:] = [
            x.nbytes // steps * moves for x, moves in zip(arrays, [*stepped, *[True] * len(outputs)])
        ]
        table, stretch = workspace.table, 1
        table[STEP] = 0
        try:
            while table[STEP] < steps:
                table[STOP] = min(steps, table[STEP] + stretch)
                began = time.perf_counter()
                if in_turn(self.claim, self._start, self._runtime.run_steps, workspace, arrays):
                    self._raise(workspace)
                stretch = min(
                    16 * stretch, int(stretch * _SECONDS_A_STRETCH / (time.perf_counter() - began + 1e-9)) + 1
                )
        except BaseException as error:
            report_progress(error, int(table[STEP]), steps)
            raise
        self._put_away(workspace)
        return outputs

    def _put_away(self, workspace: Workspace) -> None:
        if self.borrows_memory:
            workspace.give_memory_back()
        self._idle.append(workspace)

    def _start(self, entry: Callable[..., int], workspace: Workspace, arrays: tuple[np.ndarray, ...]) -> int:
        if workspace.epoch != clock.epoch:
            self._bind(workspace)
        return entry(workspace.address, arrays)

    def _workspace(self) -> Workspace:
        """One that no other thread is using."""
        if self._threaded:
            self._runtime.ready_workers()
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.new_workspace()
        if workspace.memory is None:
            workspace.take_memory(self.borrows_memory)
        return workspace

    def new_workspace(self) -> Workspace:
        threads = self._runtime.pool_size if self._threaded else 1
        return Workspace(self.plan, self.slots, self.commands, self.scratch_size, threads)

    def _bind(self, workspace: Workspace) -> None:
        epoch = clock.epoch  # read first, since another call that only reads a Variable may move it meanwhile
        for variable, buffer in self.plan.variables.items():
            array = variable.buffer(variable in self.graph.updates, buffer.row_length)
            if workspace.bound.get(buffer) is not array:
                workspace.bound[buffer] = array
                workspace.table[self.slots[buffer]] = array.ctypes.data
        workspace.epoch = epoch

    def _raise(self, workspace: Workspace) -> None:
        step = self._step_at[int(workspace.table[FAILED])]
        if isinstance(step, Launch):
            raise step.failure(int(workspace.table[BAD_VALUE]))
        raise_fetched(*workspace.table[ERROR : ERROR + 3].tolist())

    def _pythons_turn(self, workspace: Workspace, which: int) -> None:
        """Native code calls this for an op that it leaves to NumPy, or only so that signal handlers run."""
        if which != _NO_HOST_CALL:
            step, table = self._host_calls[which], workspace.table
            with np.errstate(all="ignore"):
                results = evaluate(step.node, [self._as_array(table, view) for view in step.operands])
            for buffer, result in zip(step.writes, results):
                self._as_array(table, buffer.view())[...] = result
        if workspace.epoch != clock.epoch:  # a handler may have taken a Variable's value, which must then stay as it is
            self._bind(workspace)

    def _as_array(self, table: np.ndarray, view: View) -> np.ndarray:
        dtype = view.buffer.dtype
        if not view.size:
            return np.empty(view.shape, dtype)
        first = (ctypes.c_byte * dtype.itemsize).from_address(
            int(table[self._slot(view.buffer)]) + view.offset * dtype.itemsize
        )
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(np.frombuffer(memoryview(first), dtype), view.shape, strides)
