"""Times each kernel of a program where it runs, between its neighbours, on copies of the Variables."""

from __future__ import annotations

import math
import time

import numpy as np

from graphdl.backend import KernelTime, Profile, aligned_copy

from ..lowering import HostCall, Launch, Parts, Repetition, Step, all_steps
from .commands import CLOCK
from .program import NativeProgram
from .workspace import Workspace

_MOVES = ("load", "store", "constant", "index", "root", "copy", "gather")


class Profiler(NativeProgram):
    """The same program, with a command after each step that adds the clock's advance to that step's count."""

    def _commands(self, steps: list[Step]) -> int:
        if steps is self.plan.steps:
            self._rows = {step: i for i, step in enumerate(all_steps(steps), start=1)}
            self._counts = np.zeros((len(self._rows) + 1, 16), np.int64)  # ticks and runs, in a cache line each
        return super()._commands(steps)

    def _listed(self, steps: list[Step]) -> list[tuple[Step | None, list[int]]]:
        def stamp(row: int) -> tuple[Step | None, list[int]]:
            return None, [self._runtime.stamp, self._stored([self._counts[row].ctypes.data]), 1, 1]

        listed = [stamp(0)]
        for step, entry in zip(steps, super()._listed(steps)):
            listed += [entry, stamp(self._rows[step])]
        return listed

    def _bind(self, workspace: Workspace) -> None:
        for variable, buffer in self.plan.variables.items():
            if buffer not in workspace.bound:
                copy = workspace.bound[buffer] = aligned_copy(variable.snapshot(), buffer.row_length)
                workspace.table[self.slots[buffer]] = copy.ctypes.data

    def measure(self, inputs: list[np.ndarray], seconds: float) -> Profile:
        """The median of each kernel over the calls that fit in `seconds`."""
        self.run(inputs)
        clock = self._idle[-1].table[CLOCK : CLOCK + 1]
        first_tick, began, samples = clock[0], time.perf_counter(), list[np.ndarray]()
        while len(samples) < 3 or (time.perf_counter() - began < seconds and len(samples) < 5000):
            self._counts[:] = 0
            self.run(inputs)
            samples.append(self._counts[:, :2].copy())
        tick = (time.perf_counter() - began) / (clock[0] - first_tick)
        ticks, runs = np.median(samples, axis=0).T
        for step, row in self._rows.items():
            if isinstance(step, Parts):  # its kernels ran side by side, so they share the time that it took
                inner = [self._rows[x] for x in all_steps(step.body)]
                ticks[inner] *= ticks[row] / max(ticks[inner].sum(), 1)
        steps = [(step, row) for step, row in self._rows.items() if not isinstance(step, Repetition)]
        return Profile(_described(step, ticks[row] * tick, runs[row]) for step, row in steps)


def _described(step: Step, seconds: float, runs: float) -> KernelTime:
    if isinstance(step, HostCall):
        moved = sum(buffer.nbytes for buffer in step.reads + step.writes)
        return KernelTime(f"{step.node.op} in NumPy", seconds, 0, runs * moved, (step.node.source,))
    assert isinstance(step, Launch)
    kernel, space = step.kernel, step.kernel.shape + step.kernel.reduced
    before, after = ([i.op for i in code if i.op not in _MOVES] for code in (kernel.prologue, kernel.body))
    root = {None: 0, "matmul": 2}.get(kernel.root, 1)
    flops = math.prod(space) * (root + len(before)) + math.prod(kernel.shape) * len(after)
    moved = sum(
        a.dtype.itemsize * math.prod(n for n, stride in zip(space, a.strides) if stride) for a in kernel.accesses
    )
    names = list(dict.fromkeys([*before, *([kernel.root] if kernel.root else []), *after])) or ["copy"]
    description = f"{list(space)} {' '.join(names[:6])}{' ...' * (len(names) > 6)}"
    sources = tuple(dict.fromkeys(node.source for node in step.nodes))
    return KernelTime(description, seconds, runs * flops, runs * moved, sources)
