"""CudaProgram: queues a plan's work, and waits for the GPU only to learn whether a range check has failed."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import cupy
import numpy as np

from graphdl.backend import Graph, Program, clock, in_turn, new_lock, report_progress, uninterrupted

from ..lowering import HostCall, Repetition, View, While, lower
from ..numpy.program import evaluate
from .commands import Product, Repeat, Script, is_dense
from .modules import functions_for
from .places import Places
from .stretches import Binder, Stretch
from .table import SOURCES, Table

Array = Any

_STEPS_A_ROUND = 32  # a scan looks for failed checks and Ctrl-C, and lets other threads in, this often


class CudaProgram(Program):
    """Its calls share one table, so they take turns. Each takes its arena from CuPy's pool."""

    def __init__(self, graph: Graph, kernels: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(graph)
        self.plan = plan = lower(graph, for_caches=False)
        script = Script(plan)
        self._kernels, self._checks, self._places = kernels, script.checks, Places(plan, script.scratch)
        self._functions = functions_for(SOURCES | script.sources)  # a graph does not keep its kernels loaded
        self._table = Table(self._places.slots, self._functions)
        self._commands = Binder(self._table, self._places, self._functions).bound(script.commands, reports=True)
        self._output_types = [value.type for value in graph.outputs]
        self._constants = [on_device(buffer.data) for buffer in self._places.constants]
        self._lasting: list[Array] = [None] * self._places.slots
        self._owners: list[Array] = []  # for each slot, the array that its address lies in
        self._epoch = -1
        self._lock = new_lock()
        self._hear_interrupt: Callable[[], None] = lambda: None  # for loops, which come before any update
        self._first_step = self._step = 0  # of a scan
        self._serials: list[int] = []  # the table's, at the start of each step under way
        self._is_checking = False

    def run(self, inputs: list[Array]) -> list[Array]:
        outputs = [cupy.empty(*kind) for kind in self._output_types]
        arrays = [*map(on_device, inputs), *outputs]
        must_finish = self.graph.updates and len(self._commands) > 1  # Ctrl-C cannot split a single graph

        def call() -> None:
            with self._lock, uninterrupted() if must_finish else nullcontext(lambda: None) as self._hear_interrupt:
                self._steps(arrays, None, range(1))

        in_turn(self.claim, call)
        return outputs

    def scan(self, inputs: list[Array], stepped: Sequence[bool], steps: int) -> list[Array]:
        done = 0

        def take_round() -> None:
            nonlocal done
            with self._lock, uninterrupted() as self._hear_interrupt:
                try:
                    self._steps(arrays, [*strides, 0], range(done, min(done + _STEPS_A_ROUND, steps)))
                finally:
                    done = self._step

        try:
            outputs = self.stacked_outputs(steps)
            arrays = [*map(on_device, inputs), *outputs]
            moving = [*stepped, *[True] * len(outputs)]
            strides = [x.nbytes // steps * moves for x, moves in zip(arrays, moving)]
            while done < steps:
                in_turn(self.claim, take_round)
        except BaseException as error:
            report_progress(error, done, steps)
            raise
        return outputs

    def stacked_outputs(self, steps: int) -> list[Array]:
        return [cupy.empty((steps, *shape), dtype) for shape, dtype in self._output_types]

    def _steps(self, arrays: list[Array], strides: list[int] | None, steps: range) -> None:
        """Run `steps`. Whether or not it raises, `_step` is then the first that has not been applied."""
        self._first_step = self._step = steps.start
        self._serials, table = [], self._table
        if self._is_checking:  # Ctrl-C came between a check and its answer
            table.take_failure()
            self._is_checking = False
        try:
            if self._epoch != clock.epoch:
                self._bind_variables()
            arrays = [*arrays, cupy.empty((self._places.arena_size,), np.uint8)]
            self._owners = arrays + self._lasting[len(arrays) :]
            starts = [x.data.ptr for x in arrays]
            for i in steps:
                table.point(0, [start + i * stride for start, stride in zip(starts, strides)] if strides else starts)
                self._serials.append(table.serial)
                self._execute(self._commands)
                self._step += 1
            if self._is_checking and table.has_passed(self._serials[-1]):
                self._is_checking = False
        finally:
            self._owners = []
            self._wait_for_checks()

    def _bind_variables(self) -> None:
        epoch = clock.epoch  # read first, since another call that only reads a Variable may move it meanwhile
        updates, first = self.graph.updates, self._places.arena + 1
        arrays = [w.buffer(w in updates, device="cuda") for w in self.plan.variables] + self._constants
        if any(map(operator.is_not, arrays, self._lasting[first:])):
            self._table.point(first, [x.data.ptr for x in arrays])
            self._lasting[first : first + len(arrays)] = arrays
        self._epoch = epoch

    def _execute(self, commands: list[Any]) -> None:
        for command in commands:
            if type(command) is Stretch:
                self._is_checking |= command.checks
                command.launch()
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
                self._wait_for_checks()  # after a failed check, the operands would be whatever the arena held
                results = evaluate(command.node, [self._array(x) for x in command.operands], self._kernels)
                for buffer, result in zip(command.writes, results):
                    self._array(buffer.view())[...] = result

    def _loop(self, loop: Repetition, body: list[Any]) -> None:
        if loop.length.buffer.data is not None:
            length = int(loop.length.buffer.data.flat[loop.length.offset])
        else:
            self._wait_for_checks()
            length = int(self._array(loop.length).get())
        for item, stack in loop.moving:
            self._owners[self._places[item].slot] = self._owners[self._places[stack.buffer].slot]
        first = self._places[loop.moving[0][0]].slot if loop.moving else 0
        walks = [(self._address(x), x.strides[0] * x.buffer.dtype.itemsize) for _, x in loop.moving]
        for i in reversed(range(length)) if loop.reverse else range(length):
            if not loop.is_branch:
                self._hear_interrupt()
            if isinstance(loop, While):
                self._wait_for_checks()
                if not self._array(loop.going).get():
                    break
            self._table.point(first, [start + i * stride for start, stride in walks])
            self._execute(body)

    def _address(self, view: View) -> int:
        slot, offset = self._places[view.buffer]
        return self._table.addresses[slot] + offset + view.offset * view.buffer.dtype.itemsize

    def _array(self, view: View) -> Array:
        dtype = view.buffer.dtype
        if not view.size:
            return cupy.empty(view.shape, dtype)
        memory = self._owners[self._places[view.buffer].slot].data
        memory = memory + (self._address(view) - memory.ptr)
        # cuBLAS is told the stride of an axis of size 1 too, and refuses one that no dense matrix has.
        strides = tuple([stride * dtype.itemsize for stride in view.strides])
        return cupy.ndarray(view.shape, dtype, memory, None if is_dense(view) else strides)

    def _wait_for_checks(self) -> None:
        """Raise for the first check that has failed, and go back to its step."""
        failure = self._table.take_failure() if self._is_checking else None
        self._is_checking = False
        if failure:
            self._step = self._first_step + bisect.bisect(self._serials, failure.serial) - 1
            raise self._checks[failure.check].failure(failure.bits)


def on_device(x: Any) -> Array:
    """In C order."""
    if isinstance(x, cupy.ndarray):
        return x if x.flags.c_contiguous else x.copy()
    x = np.asarray(x, order="C")
    # CuPy fills a 0-d array in place of copying to it, and fills with 0.0 for -0.0.
    return cupy.asarray(x) if x.ndim else cupy.asarray(x.reshape(1)).reshape(())
