"""CudaProgram: launches a plan's kernels in order, and waits for the GPU only to hear the answer of a range check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import cupy
import numpy as np

from graphdl.backend import Graph, Program, clock, report_progress, uninterrupted

from ..lowering import Buffer, HostCall, Launch, Repetition, View, While, lower
from ..numpy.program import evaluate
from .commands import Commands, Layout, Product, Repeat, Run, functions_for, is_dense

Array = Any

_STEPS_A_STRETCH = 32  # a scan hears of failed checks and Ctrl-C, and lets other threads in, this often


class CudaProgram(Program):
    """Calls take turns under `clock.lock`. Their kernels queue on one stream, so one arena serves them all."""

    def __init__(self, graph: Graph, kernels: Mapping[str, Callable[..., Any]], keeps_arena: bool = True) -> None:
        super().__init__(graph)
        self.plan = plan = lower(graph, for_caches=False)
        self._kernels, self._keeps_arena = kernels, keeps_arena
        self._layout = layout = Layout(plan.variables.values())
        for buffer in (*plan.inputs, *plan.outputs, *plan.variables.values(), layout.status, layout.scratch):
            layout.slot(buffer)
        self._commands = Commands(plan.steps, layout)
        self._functions = functions_for(layout.sources)
        # For each slot, an address and the array that it lies in.
        self._addresses = np.zeros(len(layout.slots), np.int64)
        self._owners: list[Array] = [None] * len(layout.slots)
        for buffer in layout.slots:
            if buffer.data is not None:
                self._place(buffer, _on_device(buffer.data))
        if layout.checks:
            self._place(layout.status, cupy.zeros(layout.status.shape, layout.status.dtype))
        self._lasting = list(self._owners)
        self._epoch = -1
        self._hear_interrupt: Callable[[], None] = lambda: None  # for loops, which come before any update
        self._step = 0  # of a scan
        self._unanswered: list[tuple[Launch, int]] = []  # the checks under way, and their steps; tickets count from 1

    def run(self, inputs: list[Array]) -> list[Array]:
        outputs = [cupy.empty(value.shape, value.dtype) for value in self.graph.outputs]
        arrays = [*map(_on_device, inputs), *outputs]
        # Ctrl-C must leave neither half of the updates nor a failed check unheard.
        must_finish = self.graph.updates or self._layout.checks
        with clock.lock, uninterrupted() if must_finish else nullcontext(lambda: None) as self._hear_interrupt:
            self._steps(arrays, None, range(1))
        return outputs

    def scan(self, inputs: list[Array], stepped: Sequence[bool], steps: int) -> list[Array]:
        done = 0
        try:
            outputs = self.stacked_outputs(steps)
            arrays = [*map(_on_device, inputs), *outputs]
            moving = [*stepped, *[True] * len(outputs)]
            strides = np.array([x.nbytes // steps * moves for x, moves in zip(arrays, moving)], np.int64)
            while done < steps:
                with clock.lock, uninterrupted() as self._hear_interrupt:
                    try:
                        self._steps(arrays, strides, range(done, min(done + _STEPS_A_STRETCH, steps)))
                    finally:
                        done = self._step
        except BaseException as error:
            report_progress(error, done, steps)
            raise
        return outputs

    def stacked_outputs(self, steps: int) -> list[Array]:
        return [cupy.empty((steps, *value.shape), value.dtype) for value in self.graph.outputs]

    def _steps(self, arrays: list[Array], strides: np.ndarray | None, steps: range) -> None:
        """Run `steps`. Whether or not it raises, `_step` is then the first that has not been applied."""
        self._step, count = steps.start, len(arrays)
        try:
            self._bind()
            self._owners[:count] = arrays
            self._addresses[:count] = [x.data.ptr for x in arrays]
            if strides is not None:
                self._addresses[:count] += steps.start * strides
            for _ in steps:
                self._execute(self._commands)
                self._step += 1
                if strides is not None:
                    self._addresses[:count] += strides
        finally:
            try:
                self._hear_checks()
            finally:
                self._owners[:] = self._lasting

    def _place(self, buffer: Buffer, owner: Array, offset: int = 0) -> None:
        slot = self._layout.slots[buffer]
        self._owners[slot], self._addresses[slot] = owner, owner.data.ptr + offset

    def _bind(self) -> None:
        plan, layout = self.plan, self._layout
        if self._epoch != clock.epoch and plan.variables:
            for variable, buffer in plan.variables.items():
                self._place(buffer, variable.buffer(variable in self.graph.updates, device="cuda"))
            self._lasting, self._epoch = list(self._owners), clock.epoch
        if self._owners[layout.slots[layout.scratch]] is None and plan.arena_size + layout.scratch_size:
            arena = cupy.empty((plan.arena_size + layout.scratch_size,), np.uint8)
            for buffer, offset in (*plan.offsets.items(), (layout.scratch, plan.arena_size)):
                self._place(buffer, arena, offset)
            if self._keeps_arena:
                self._lasting = list(self._owners)

    def _execute(self, commands: Commands) -> None:
        commands.point_at(self._addresses)
        for command in commands.items:
            if type(command) is Run:
                if command.check:
                    self._unanswered.append((command.check, self._step))
                    commands.words[command.ticket] = len(self._unanswered)
                self._functions[command.name](command.grid, command.block, command.arguments)
            elif type(command) is Product:
                a, b, out = map(self._array, command)
                if out.ndim == 2:
                    a.dot(b, out=out)  # matmul spends longer in Python
                else:
                    cupy.matmul(a, b, out=out)
            elif type(command) is Repeat:
                self._loop(*command)
            else:
                assert isinstance(command, HostCall)
                self._hear_checks()  # after a failed check, the operands would be whatever the arena held
                results = evaluate(command.node, [self._array(x) for x in command.operands], self._kernels)
                for buffer, result in zip(command.writes, results):
                    self._array(buffer.view())[...] = result

    def _loop(self, loop: Repetition, body: Commands) -> None:
        if loop.length.buffer.data is not None:
            length = int(loop.length.buffer.data.flat[loop.length.offset])
        else:
            self._hear_checks()
            length = int(self._array(loop.length).get())
        slot = self._layout.slot
        targets, sources = [slot(buffer) for buffer, _ in loop.moving], [slot(x.buffer) for _, x in loop.moving]
        for target, source in zip(targets, sources):
            self._owners[target] = self._owners[source]
        offsets = np.array([x.offset * x.buffer.dtype.itemsize for _, x in loop.moving], np.int64)
        strides = np.array([x.strides[0] * x.buffer.dtype.itemsize for _, x in loop.moving], np.int64)
        places, starts = np.array(targets, np.int64), self._addresses[sources] + offsets
        for i in reversed(range(length)) if loop.reverse else range(length):
            if not loop.is_branch:
                self._hear_interrupt()
            if isinstance(loop, While):
                self._hear_checks()
                if not self._array(loop.going).get():
                    break
            self._addresses[places] = starts + i * strides
            self._execute(body)
            if len(self._unanswered) > 4096:
                self._hear_checks()

    def _array(self, view: View) -> Array:
        dtype = view.buffer.dtype
        if not view.size:
            return cupy.empty(view.shape, dtype)
        slot = self._layout.slots[view.buffer.storage]
        memory = self._owners[slot].data
        memory = memory + (int(self._addresses[slot]) - memory.ptr + view.offset * dtype.itemsize)
        # cuBLAS is told the stride of an axis of size 1 too, and refuses one that no dense matrix has.
        strides = tuple([stride * dtype.itemsize for stride in view.strides])
        return cupy.ndarray(view.shape, dtype, memory, None if is_dense(view) else strides)

    def _hear_checks(self) -> None:
        """Wait for the checks under way, and raise for the first that failed."""
        checks, self._unanswered = self._unanswered, []
        if not checks:
            return
        status = self._owners[self._layout.slots[self._layout.status]]
        ticket, high, low = status.get().tolist()
        if ticket:
            status.fill(0)
            launch, self._step = checks[ticket - 1]
            raise launch.failure(high << 32 | low & 0xFFFFFFFF)


def _on_device(x: Array) -> Array:
    if isinstance(x, cupy.ndarray):
        return x if x.flags.c_contiguous else x.copy()
    return cupy.asarray(np.asarray(x, order="C"))
