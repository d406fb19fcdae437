"""Variant: one trace of a compiled function, with what it takes to run its program in place of the Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..base import tree
from ..base.blocks import collector_paused
from ..base.errors import TraceError, located
from ..core import (
    Tensor,
    Trace,
    Variable,
    asarray,
    is_placed,
    modes,
    program_result,
    value_of,
)
from ..core.tensor import escaped
from ..devices.arrays import device_of, for_program
from ..devices.claims import backend_for, claim
from ..devices.discovery import DEVICES, accelerators, get_backend, optimized
from ..devices.interface import Program
from ..guards.guard import Guard, first_failure
from ..guards.watch import Abandoned, Doubt, Watch
from ..ir.graph import Graph
from ..node import VARIABLE
from ..transforms.subgraph import Subgraph
from ..turns import claim_on, in_turn, joined
from .arguments import Arguments, Key, StandIns, unchanged_containers
from .pending import PendingGradients

_AFTER_UPDATE = (
    "this result comes from a compiled call that updated weights, so it has no gradient any more; "
    "call backward() inside that function, or .detach() the result"
)
_AFTER_SCAN = "the results of step.scan have no gradient; gd.scan is the differentiable loop"
_LARGE = 2**20  # elements


class Outdated(Exception):
    """Another thread has changed a `.grad` since the variant was chosen."""


class Uncompilable(Exception):
    """The trace came to nothing, and has had no effect, so the function can run define-by-run in its place."""

    def __init__(self, doubt: Doubt) -> None:
        self.doubt = doubt


class Variant:
    """Its graph takes the call's arrays, then pending gradients, and gives the results, then the gradients left."""

    program: Program  # once it is built

    @collector_paused()
    def __init__(self, function: Callable[..., Any], key: Key, backend: str | None) -> None:
        self.is_built = self.runs_directly = False
        self.last_use = 0
        trace, stand_ins = Trace(compiling=True), StandIns([], [], set())
        (names, *_), *parts = key
        values = [stand_ins.build(part) for part in parts]
        positional = len(values) - len(names)
        for device in stand_ins.devices:
            trace.claim(device, "an argument")

        watch = Watch(function, stand_ins.plain, may_abandon=True)
        with trace.active():
            with unchanged_containers(values):
                result = _watched(
                    watch, partial(function, *values[:positional], **dict(zip(names, values[positional:])))
                )
            results = self._split_result(result)
            self._pending = pending = PendingGradients(trace, stand_ins.parameters)
            outputs = [value_of(x) for x in results + pending.outputs]
        # With either of these, the graph is good for this call only.
        self.unguarded, self.changed = watch.unguarded, watch.changed()
        if trace.unrepeatable and not self.changed:
            self.changed = Doubt(*trace.unrepeatable, "do that outside")

        pending.settle([*outputs, *trace.assigned.values(), *trace.checks])
        parameters = stand_ins.parameters + pending.inputs
        graph = Graph([x._value for x in parameters], outputs, trace.assigned, trace.checks)
        if graph.nodes and graph.nodes[0].serial < trace.floor:
            raise escaped(graph.nodes[0].source)
        self.graph, self.assigns = optimized(graph), bool(trace.assigned)
        self.backend = backend_for(trace.devices, backend, modes.device)
        self.device, self._devices = get_backend(self.backend).device, trace.devices
        if self.unguarded and not backend:
            self.backend = DEVICES[self.device].eager  # machine code would not pay for one call

        used = tuple({*trace.initial, *trace.assigned})
        reached = tuple({*used, *watch.variables})
        self.guards = watch.guards(
            [
                *pending.guards,
                Guard("which weights are frozen or sparse", partial(_settings, reached), operator.eq),
                Guard("the device of a Variable", partial(_have_left, used, self.device)),
            ]
        )

        self._carries = [x.requires_grad for x in results]
        self._variables = list(trace.initial)
        self._claim = claim_on(used, [*trace.assigned, *pending.named])
        self._subgraph = None
        if any(self._carries) and not any(w.trainable for w in trace.assigned):
            self._subgraph = Subgraph([*parameters, *trace.initial.values()], results, trace.floor, True, self.backend)
        # The tape would hold the whole table, which its next update would then have to copy. Eager lookups do not.
        self.is_slower_than_eager = bool(self._subgraph) and _only_looks_up_a_large_table(self.graph)
        self._uses_tape = bool(self._subgraph or pending)
        self._may_cut_a_gradient = self.assigns and any(x.requires_grad for x in parameters)

    @collector_paused()
    def build(self) -> None:
        self.program = get_backend(self.backend).compile(self.graph)
        self.is_built = True
        self.runs_directly = self.device == "cpu" and not (self._uses_tape or self._may_cut_a_gradient)

    @property
    def is_reusable(self) -> bool:
        return not (self.unguarded or self.changed)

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

    @property
    def loops_natively(self) -> bool:
        return self.is_reusable and not self._pending

    def check_devices(self, call: Arguments) -> None:
        """The key does not tell a tensor on the CPU from an array, which may travel."""
        if call.on_cpu and self.device != "cpu":
            claim({self.device: self._devices.get(self.device, "gd.device")}, "cpu", "an argument")

    def run(self, call: Arguments) -> Any:
        self.check_devices(call)
        if not self._uses_tape:
            return self.result(self.program.run(call.arrays))
        return self._run_on_tape(call)

    def scan(self, call: Arguments, stepped: Sequence[bool], steps: int) -> Any:
        if not steps:
            return self.result(self.program.stacked_outputs(0)[: len(self._carries)], _AFTER_SCAN)
        return self.result(self.program.scan(call.arrays, stepped, steps), _AFTER_SCAN)

    def _run_on_tape(self, call: Arguments) -> Any:
        tracked = {position: x for x, position in call.tracked.items()}
        holders = self._pending.holders(tracked)
        needed = joined(self._claim, claim_on((), holders)) if tracked and holders else self._claim
        return in_turn(needed, self._run_in_turn, call, tracked, holders)

    def _run_in_turn(self, call: Arguments, tracked: dict[int, Tensor], holders: list[Tensor]) -> Any:
        if self.is_reusable and first_failure(self._pending.guards):
            raise Outdated
        arrays = call.arrays + [for_program(x._value, self.device) for x in self._pending.collect(tracked)]
        saved = [w._read() for w in self._variables] if self._subgraph else []
        outputs = self.program.run(arrays)
        results = outputs[: len(self._carries)]
        self._pending.hand_out(holders, outputs[len(self._carries) :])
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


def _watched(watch: Watch, call: Callable[[], Any]) -> Any:
    with suppress(Abandoned):
        result = watch.run(call)
    if watch.is_abandoned:
        assert watch.unguarded
        raise Uncompilable(watch.unguarded)
    if watch.misled and watch.has_had_effects():
        raise watch.misled  # running it again would repeat them
    if watch.misled:
        problem, _, source = str(watch.misled).rpartition("\n  at ")
        raise Uncompilable(
            Doubt("went on after a question that tracing cannot answer", source, f"mend this: {problem}")
        )
    return result


def _only_looks_up_a_large_table(graph: Graph) -> bool:
    """Whether there is a large sparse Variable of which `graph` reads nothing but rows."""
    tables = {
        node for node in graph.nodes if node.op is VARIABLE and (w := node.attrs["variable"]).sparse and w.size > _LARGE
    }
    return bool(tables - {value.node for node in graph.nodes if node.op.name != "gather" for value in node.inputs})


def _settings(variables: Sequence[Variable]) -> list[tuple[bool, bool]]:
    return [(w.trainable, w.sparse) for w in variables]


def _have_left(variables: Sequence[Tensor], device: str) -> bool:
    return bool(accelerators) and any(is_placed(w) and device_of(w._value) != device for w in variables)
