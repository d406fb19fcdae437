"""Variant: one trace of a compiled function, with what it takes to run its program in place of the Python."""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ..autodiff.tensors import outside_gradient
from ..base import tree
from ..base.errors import GradientError, TraceError, located
from ..core import (
    Tensor,
    Trace,
    asarray,
    is_leaf,
    is_placed,
    is_symbolic,
    modes,
    placed,
    program_result,
    set_grad,
    value_of,
)
from ..devices.arrays import device_of, for_program
from ..devices.claims import backend_for, claim
from ..devices.discovery import accelerators, get_backend, optimized
from ..devices.interface import Program
from ..ir.graph import Graph
from ..ops.cotangents import dense
from ..state import clock
from ..transforms.subgraph import Subgraph
from .arguments import Arguments, StandIns
from .guards import Guard, first_failure
from .reach import find_guards

_AFTER_UPDATE = (
    "this result comes from a compiled call that updated weights, so it has no gradient any more; "
    "call backward() inside that function, or .detach() the result"
)
_AFTER_SCAN = "the results of step.scan have no gradient; gd.scan is the differentiable loop"


class Outdated(Exception):
    """Another thread has set or cleared a `.grad` since the variant was chosen."""


class Variant:
    """Its graph takes the call's arrays, then pending gradients, and gives the results, then the gradients left."""

    def __init__(self, function: Callable[..., Any], key: tuple[Any, ...], backend: str | None) -> None:
        self.program: Program | None = None
        self.last_use = 0
        trace, stand_ins = Trace(compiling=True), StandIns([], [], set())
        _, _, names, *parts = key
        values = [stand_ins.build(part) for part in parts]
        positional = len(values) - len(names)
        for device in stand_ins.devices:
            trace.claim(device, "an argument")

        self.guards = find_guards(function, stand_ins.plain)
        host_random = _host_random_state()
        with trace.active():
            results = self._split_result(function(*values[:positional], **dict(zip(names, values[positional:]))))
            if path := self.guards.changed_by_tracing():
                trace.note_unrepeatable(f"it changes `{path}`, which it also reads")
            pending, left = self._find_gradients(trace, stand_ins.parameters)
            outputs = [value_of(x) for x in results + left]
        if _host_random_state() != host_random:
            trace.note_unrepeatable("it draws from Python's or NumPy's global generator, not from gd.random")
        self.unrepeatable = trace.unrepeatable
        used = tuple({*trace.initial, *trace.assigned})
        self.guards.every_epoch.append(
            Guard("which weights are frozen", lambda: bytes(w.frozen for w in used), operator.eq)
        )

        parameters = stand_ins.parameters + pending
        graph = Graph([x._value for x in parameters], outputs, trace.assigned, trace.checks)
        if graph.nodes and graph.nodes[0].serial < trace.floor:
            raise located(TraceError, f"a traced value from {graph.nodes[0].source} outlived its call; use a Variable")
        self.graph = optimized(graph)
        self.backend = backend_for(trace.devices, backend, modes.device)
        self.device, self._devices = get_backend(self.backend).device, trace.devices
        self.guards.every_epoch.append(Guard("the device of a Variable", partial(_have_left, used, self.device)))

        self._carries = [x.requires_grad for x in results]
        self._variables = list(trace.initial)
        self._subgraph = None
        if any(self._carries) and not any(w.trainable for w in trace.assigned):
            self._subgraph = Subgraph([*parameters, *trace.initial.values()], results, trace.floor, True, self.backend)
        self._uses_tape = self._subgraph or self._grads_read or self._grads_written
        self.runs_directly = not self._uses_tape and self.device == "cpu"

    def _split_result(self, result: Any) -> list[Tensor]:
        """The tensors in `result`. Its structure and its plain values are kept."""
        leaves, self._structure = tree.flatten(result)
        self._plain: dict[int, Any] = {}
        for i, x in enumerate(leaves):
            if isinstance(x, bool | int | float | str | bytes | np.dtype):
                self._plain[i] = x
            elif not isinstance(x, Tensor | np.ndarray | np.generic):
                raise located(
                    TraceError,
                    f"a compiled function cannot return a {type(x).__name__}; "
                    "return tensors and plain values, also in tuples, lists and dicts",
                )
        return [asarray(x) for i, x in enumerate(leaves) if i not in self._plain]

    def _find_gradients(self, trace: Trace, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The `.grad`s that the call takes in and leaves. A holder is a tensor, or the position of an argument."""
        positions = {x: i for i, x in enumerate(parameters)}
        self._grads_read: list[Tensor | int] = []
        self._grads_written: list[tuple[Tensor | int, bool]] = []
        self._presence: list[Guard] = []
        pending, left = [], []
        for x, before in trace.initial_grads.items():
            if is_symbolic(x) and x not in positions:
                continue
            holder, after = positions.get(x, x), trace.grads[x]
            if x not in positions:
                self._presence.append(Guard("the presence of a .grad", lambda x=x: x._grad is None))  # type: ignore[misc]
                self._presence[-1].expected = before is None
            if before is not None:
                self._grads_read.append(holder)
                pending.append(before)
            if after is not before or x in positions:
                self._grads_written.append((holder, after is not None))
                left += [] if after is None else [dense(after)]
        self.guards.every_epoch += self._presence
        return pending, left

    @property
    def loops_natively(self) -> bool:
        return not (self.unrepeatable or self._grads_read or self._grads_written)

    def check_devices(self, call: Arguments) -> None:
        """The key does not tell a tensor on the CPU from an array, which may travel."""
        if call.on_cpu and self.device != "cpu":
            claim({self.device: self._devices.get(self.device, "gd.device")}, "cpu", "an argument")

    def run(self, call: Arguments) -> Any:
        assert self.program is not None
        self.check_devices(call)
        if not self._uses_tape:
            return self.result(self.program.run(call.arrays))
        return self._run_on_tape(self.program, call)

    def scan(self, call: Arguments, stepped: Sequence[bool], steps: int) -> Any:
        assert self.program is not None
        if not steps:
            return self.result(self.program.stacked_outputs(0)[: len(self._carries)], _AFTER_SCAN)
        return self.result(self.program.scan(call.arrays, stepped, steps), _AFTER_SCAN)

    def _run_on_tape(self, program: Program, call: Arguments) -> Any:
        tracked = {position: x for x, position in call.tracked.items()}

        def holder_of(holder: Tensor | int) -> Tensor:
            x = tracked[holder] if isinstance(holder, int) else holder
            if not is_leaf(x):
                raise outside_gradient()
            return x

        written = [(holder_of(holder), is_set) for holder, is_set in self._grads_written]
        if len({x for x, _ in written}) < len(written):
            raise located(GradientError, "backward() reaches one leaf both as an argument and by name; use one of them")
        with clock.lock if self._variables or self._presence else nullcontext():
            if not self.unrepeatable and first_failure(self._presence):
                raise Outdated
            pending = [for_program(dense(holder_of(x)._grad)._value, self.device) for x in self._grads_read]
            arrays = call.arrays + pending
            saved = [w._read() for w in self._variables] if self._subgraph else []
            outputs = program.run(arrays)
            results, left = outputs[: len(self._carries)], iter(outputs[len(self._carries) :])
            for x, is_set in written:
                set_grad(x, placed(next(left)) if is_set else None)
        if not self._subgraph:
            return self.result(results)
        # The backward pass reads the arguments again, by when the caller may have edited an array.
        arguments = [tracked[i] if i in tracked else Tensor(x.copy()) for i, x in enumerate(arrays)]
        return self._nested(self._subgraph.on_tape(arguments + saved, results))

    def result(self, arrays: Sequence[np.ndarray], reason: str = _AFTER_UPDATE) -> Any:
        stateful = bool(self._variables)
        if self._structure is tree.LEAF and not self._plain:  # the common case
            return program_result(arrays[0], reason if self._carries[0] else None, stateful)
        reasons = [reason if carries else None for carries in self._carries]
        return self._nested([program_result(x, why, stateful) for x, why in zip(arrays, reasons)])

    def _nested(self, tensors: list[Any]) -> Any:
        for position, value in self._plain.items():
            tensors.insert(position, value)
        return tree.unflatten(self._structure, tensors)


def _have_left(variables: Sequence[Tensor], device: str) -> bool:
    return bool(accelerators) and any(is_placed(w) and device_of(w._value) != device for w in variables)


def _host_random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
