"""NativeProgram: a plan as a list of commands, run by one native call."""

from __future__ import annotations

import ctypes
import dataclasses
import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from graphdl.backend import Graph, Program, clock, get_num_threads, report_progress

from ..lowering import Buffer, HostCall, Launch, Repetition, Step, View, While, all_steps, lower
from ..numpy.program import evaluate
from .jit import could_be_faster, machine_code
from .runtime import (
    BAD_VALUE,
    ERROR,
    FAILED,
    HEADER,
    MAX_CHUNKS,
    STEP,
    STOP,
    raise_fetched,
    runtime,
)
from .target import Target
from .workspace import Workspace

_CYCLES_WORTH_SHARING = 45_000  # less work than this does not repay moving its data to another core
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
        self.scratch_size = max((call.scratch_size for call in self._calls.values()), default=0)
        self.slots: dict[Buffer, int] = {}
        for buffer in (*plan.inputs, *plan.outputs, *plan.variables.values()):
            self._slot(buffer)
        self._words: list[np.ndarray] = []  # what the commands point to
        self._step_at: dict[int, Step] = {}
        self._host_calls: list[HostCall] = []
        turn = weakref.WeakMethod(self._pythons_turn)  # no cycle, so that a dropped program frees its memory at once
        self._callback = lambda workspace, which: turn()(workspace, which)  # type: ignore[misc]
        self._threaded = False
        self.commands = self._commands(plan.steps)
        # Hundreds of programs may be cached, so each lets go of its steps, and keeps the code that they point to.
        self.code = {call.code for call in self._calls.values()}
        self.plan, self._calls = dataclasses.replace(plan, steps=[]), {}
        self._output_types = [value.type for value in graph.outputs]
        self._idle: list[Workspace] = []
        self.borrows_memory = False

    def borrow_memory(self) -> None:
        self.borrows_memory = True

    @property
    def nbytes(self) -> int:
        # General code is shared between sizes, so no program is charged for it.
        own_code = sum(code.nbytes for code in self.code if None not in code.pattern)
        scratch = self.scratch_size * (get_num_threads() if self._threaded else 1)
        return super().nbytes + self.plan.arena_size + scratch + own_code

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
            units, cycles = call.work
            chunks = min(units, MAX_CHUNKS, int(cycles // _CYCLES_A_CHUNK)) if cycles > _CYCLES_WORTH_SHARING else 1
            self._threaded |= chunks > 1
            operands = [word for operand in step.operands for word in (self._place(*operand) if operand else (0, 0))]
            return call.code.address, operands + call.sizes, units, chunks
        if isinstance(step, Repetition):
            operands = [*self._place(step.length.buffer, step.length.offset), step.reverse, self._commands(step.body)]
            operands += [0 if step.is_branch else self._cycles(step.body), id(self._callback), _NO_HOST_CALL]
            operands.append(self._slot(step.going.buffer) if isinstance(step, While) else 0)
            for buffer, view in step.moving:
                operands += [
                    self._slot(buffer),
                    *self._place(view.buffer, view.offset),
                    view.strides[0] * buffer.dtype.itemsize,
                ]
            return self._runtime.loop, [*operands, 0], 1, 1
        assert isinstance(step, HostCall)
        for buffer in step.reads + step.writes:
            self._slot(buffer)
        self._host_calls.append(step)
        return self._runtime.call_python, [id(self._callback), len(self._host_calls) - 1], 1, 1

    def _cycles(self, body: list[Step]) -> int:
        """About how long one step of a loop takes. Inner loops count for themselves, but branches do not."""
        work = sum(self._calls[step.kernel].work[1] for step in body if isinstance(step, Launch))
        work += sum(self._cycles(step.body) for step in body if isinstance(step, Repetition) and step.is_branch)
        return int(work) + _CYCLES_A_COMMAND * (1 + len(body))

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = [np.empty(shape, dtype) for shape, dtype in self._output_types]
        workspace = self._workspace()
        if self.plan.variables:
            with clock.lock:
                if workspace.epoch != clock.epoch:
                    self._bind(workspace)
                failed = self._runtime.run_once(workspace.address, (*inputs, *outputs))
        else:
            failed = self._runtime.run_once(workspace.address, (*inputs, *outputs))
        if failed:
            self._raise(workspace)
        if self.borrows_memory:
            workspace.give_memory_back()
        self._idle.append(workspace)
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
                with clock.lock if self.plan.variables else nullcontext():
                    if workspace.epoch != clock.epoch:
                        self._bind(workspace)
                    if self._runtime.run_steps(workspace.address, arrays):
                        self._raise(workspace)
                stretch = min(
                    16 * stretch, int(stretch * _SECONDS_A_STRETCH / (time.perf_counter() - began + 1e-9)) + 1
                )
        except BaseException as error:
            report_progress(error, int(table[STEP]), steps)
            raise
        self._idle.append(workspace)
        return outputs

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
        for variable, buffer in self.plan.variables.items():
            array = variable.buffer(variable in self.graph.updates, buffer.row_length)
            if workspace.bound.get(buffer) is not array:
                workspace.bound[buffer] = array
                workspace.table[self.slots[buffer]] = array.ctypes.data
        workspace.epoch = clock.epoch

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
