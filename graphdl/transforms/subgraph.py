"""Subgraph: a traced function that can be applied again, and differentiated, without running its Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ..autodiff.walk import Tape
from ..base.errors import GradientError, located
from ..core import (
    Tensor,
    Trace,
    carries_gradient,
    is_leaf,
    is_symbolic,
    modes,
    parameter,
    record,
    result_slots,
    slot,
    using,
    value_of,
)
from ..devices.arrays import for_program
from ..devices.discovery import get_backend, optimized
from ..devices.interface import Program
from ..ir.graph import Graph
from ..node import Op, substitute
from ..ops.cotangents import dense

_PASS_ON = frozenset(
    ["add", "assemble", "astype", "broadcast_to", "negative", "permute_dims", "reshape", "slice", "subtract", "where"]
)
"""Ops whose rules only move a cotangent about, so that zeros stay zeros in derivatives of any order."""


class Subgraph:
    """Symbolic `results` of symbolic `parameters`, with the tape between them, all made after serial `floor`.

    It serves as a compiled function on an eager tape and as the body of a loop. `captured` are the tensors from
    outside that its results need a gradient for. `backend` runs it eagerly, which a loop's body never is.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        results: Sequence[Tensor],
        floor: int,
        compiling: bool,
        backend: str = "",
    ) -> None:
        self.parameters, self.results, self.floor = list(parameters), list(results), floor
        self.compiling, self.backend = compiling, backend
        self._tape = Tape(results, floor)
        own = {slot(x) for x in parameters if x.requires_grad}
        self.captured = [x for key, x in self._tape.leaves.items() if key not in own and not self._is_local(x)]
        self.carries_gradient = [x.requires_grad for x in results]
        self._pullbacks: dict[Any, tuple[Subgraph, list[int]]] = {}

    def _is_local(self, x: Tensor) -> bool:
        """Whether `x` is a leaf that the traced code made for itself."""
        return is_leaf(x) and is_symbolic(x) and x._value.node.serial > self.floor

    @cached_property
    def values(self) -> list[Any]:
        with Trace(self.compiling).active():
            return [value_of(x) for x in self.results]

    @cached_property
    def _program(self) -> Program:
        graph = Graph([x._value for x in self.parameters], self.values)
        return get_backend(self.backend).compile(optimized(graph))

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        if modes.trace or any(is_symbolic(x) for x in arguments):
            bound = {x._value: value_of(argument) for x, argument in zip(self.parameters, arguments)}
            return self.on_tape(arguments, substitute(self.values, bound, self.floor))
        device = get_backend(self.backend).device
        return self.on_tape(arguments, self._program.run([for_program(x._value, device) for x in arguments]))

    def on_tape(self, arguments: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
        """`values`, the results for `arguments`, as the outputs of one tape record."""
        return record(_CALL, [*arguments, *self.captured], {"subgraph": self}, values, self.carries_gradient)

    def pullback(self, given: Sequence[bool], wanted: Sequence[Any]) -> tuple[Subgraph, list[int]]:
        """The backward pass: from the parameters and the cotangents of the `given` results, to cotangents.

        `wanted` covers the parameters and then the captured tensors; the list says which of them do get a cotangent.
        """
        key = tuple(given), tuple(map(bool, wanted))
        if key not in self._pullbacks:
            sources = {i: slot(x) for i, x in enumerate(self.parameters + self.captured) if wanted[i]}
            seeds = [(x, parameter(x, requires_grad=True)) for x, has in zip(self.results, given) if has]
            trace = Trace(self.compiling)
            with trace.active(), using(recording=True):
                found = self._tape.pull_back(seeds, set(sources.values()))
                reached = [i for i, source in sources.items() if source in found]
                results = [dense(found[sources[i]]) for i in reached]
            if trace.initial or trace.assigned:
                raise located(GradientError, "a custom gradient in compiled code may use its arguments, not Variables")
            parameters = self.parameters + [seed for _, seed in seeds]
            self._pullbacks[key] = Subgraph(parameters, results, self.floor, self.compiling, self.backend), reached
        return self._pullbacks[key]

    def ignores_zeros(self, given: Sequence[bool], idle: Iterable[int]) -> bool:
        """Whether zero cotangents for the `idle` results surely change nothing in the pullback of the `given` ones.

        That is so if they are only moved about, until they reach a leaf or are added to a real cotangent.
        """
        real = {slot(x) for x, has in zip(self.results, given) if has}
        zero = {slot(self.results[i]) for i in idle}
        for entry in reversed(self._tape.records):
            op, slots = entry.op, result_slots(entry)
            if not op.joint_rule and entry in real:
                real.update(slot(x) for x, rule in zip(entry.inputs, op.rules) if rule and carries_gradient(x))
            elif any(key in zero and key not in real for key in slots):
                if op.name not in _PASS_ON:
                    return False
                zero.update(slot(x) for x in entry.inputs if carries_gradient(x))
        return True


def _call_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: list[Any], subgraph: Subgraph) -> list:
    pullback, reached = subgraph.pullback([g is not None for g in gs], wanted)
    found = dict(zip(reached, pullback([*inputs[: len(subgraph.parameters)], *(g for g in gs if g is not None)])))
    return [found.get(i) for i in range(len(inputs))]


_CALL = Op("call", joint_rule=_call_rule)
