"""Variant: one trace of a compiled function, with what it takes to run its program in place of the Python."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from .. import tree
from ..autodiff import outside_gradient, refusing
from ..backend import Program
from ..errors import TraceError, located
from ..graph import Graph
from ..ops.windows import dense
from ..state import clock
from ..tensor import GRAD, SYMBOLIC, Record, Tensor, Variable, asarray, read, set_grad, value_of
from .arguments import Arguments, StandIns
from .guards import Guard, Guards
from .rewrites import optimize
from .subgraph import Subgraph
from .trace import Trace


def refused(reason: str) -> Record:
    """The origin of results through which no gradient can pass."""
    return Record(refusing(reason), (), {}, [np.float64(0)])


_AFTER_UPDATE = refused(
    "this result comes from a compiled call that updated weights, so it has no gradient any more; "
    "call backward() inside that function, or .detach() the result"
)
_AFTER_SCAN = refused("the results of step.scan have no gradient; gd.scan is the differentiable loop")


class Variant:
    """Its graph takes the call's arrays, then pending gradients, and gives the results, then the gradients left."""

    def __init__(self, function: Callable[..., Any], key: tuple[Any, ...], backend: str) -> None:
        self.program: Program | None = None
        self.last_use = 0
        trace, stand_ins = Trace(), StandIns([], [])
        _, names, *parts = key
        values = [stand_ins.build(part) for part in parts]
        positional = len(values) - len(names)

        self.guards = Guards(function, stand_ins.plain)
        host_random = _host_random_state()
        with trace.active():
            results = self._split_result(function(*values[:positional], **dict(zip(names, values[positional:]))))
            pending, left = self._find_gradients(trace, stand_ins.parameters)
            outputs = [value_of(x) for x in results + left]
        self.guards.after_tracing()
        if _host_random_state() != host_random:
            trace.note_unrepeatable("it draws from Python's or NumPy's global generator, not from gd.random")
        self.unrepeatable = trace.unrepeatable

        parameters = stand_ins.parameters + pending
        graph = Graph.of_values([x._value for x in parameters], outputs, trace.assigned, trace.checks)
        if graph.nodes and graph.nodes[0].serial < trace.floor:
            raise located(TraceError, f"a traced value from {graph.nodes[0].source} outlived its call; use a Variable")
        self.graph = optimize(graph)

        self._carries = [x.requires_grad for x in results]
        self._variables = list(trace.initial)
        self._subgraph = None
        if any(self._carries) and not any(w.trainable for w in trace.assigned):
            self._subgraph = Subgraph([*parameters, *trace.initial.values()], results, trace.floor, backend)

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
        pending, left = [], []
        for x, before in trace.initial_grads.items():
            if x._flags & SYMBOLIC and x not in positions:
                continue
            holder, after = positions.get(x, x), trace.grads[x]
            if x not in positions:
                self.guards.every_epoch.append(Guard("the presence of a .grad", lambda x=x: x._grad is None))  # type: ignore[misc]
            if before is not None:
                self._grads_read.append(holder)
                pending.append(before)
            if after is not before or x in positions:
                self._grads_written.append((holder, after is not None))
                left += [] if after is None else [dense(after)]
        return pending, left

    @property
    def loops_natively(self) -> bool:
        return not (self.unrepeatable or self._grads_read or self._grads_written)

    def run(self, call: Arguments) -> Any:
        assert self.program is not None
        if self._subgraph or self._grads_read or self._grads_written:
            return self._run_on_tape(self.program, call)
        return self._result(self.program.run(call.arrays), _AFTER_UPDATE)

    def scan(self, call: Arguments, stepped: Sequence[bool], steps: int) -> Any:
        assert self.program is not None
        if not steps:
            return self._result(self.program.stacked_outputs(0)[: len(self._carries)], _AFTER_SCAN)
        return self._result(self.program.scan(call.arrays, stepped, steps), _AFTER_SCAN)

    def _run_on_tape(self, program: Program, call: Arguments) -> Any:
        tracked = {position: x for x, position in call.tracked.items()}

        def holder_of(holder: Tensor | int) -> Tensor:
            x = tracked[holder] if isinstance(holder, int) else holder
            if type(x._origin) is Record:
                raise outside_gradient()
            return x._origin if isinstance(x._origin, Variable) else x

        written = [(holder_of(holder), is_set) for holder, is_set in self._grads_written]
        arrays = call.arrays + [np.asarray(dense(holder_of(x)._grad)._value, order="C") for x in self._grads_read]
        with clock.lock if self._variables else nullcontext():
            saved = [read(w) for w in self._variables] if self._subgraph else []
            outputs = program.run(arrays)
        results, left = outputs[: len(self._carries)], iter(outputs[len(self._carries) :])
        for x, is_set in written:
            set_grad(x, Tensor(next(left)) if is_set else None)
        if not self._subgraph:
            return self._result(results, _AFTER_UPDATE)
        # The backward pass reads the arguments again, by when the caller may have edited an array.
        arguments = [tracked[i] if i in tracked else Tensor(x.copy()) for i, x in enumerate(arrays)]
        return self._nested(self._subgraph.on_tape(arguments + saved, results))

    def _result(self, arrays: Sequence[np.ndarray], origin: Record) -> Any:
        if self._structure is tree.LEAF and not self._plain:
            return Tensor(arrays[0], GRAD, origin) if self._carries[0] else Tensor(arrays[0])
        return self._nested([Tensor(x, GRAD, origin) if g else Tensor(x) for x, g in zip(arrays, self._carries)])

    def _nested(self, tensors: list[Any]) -> Any:
        for position, value in self._plain.items():
            tensors.insert(position, value)
        return tree.unflatten(self._structure, tensors)


def _host_random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
