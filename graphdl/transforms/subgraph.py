"""Subgraph: a traced function that can be applied again, and differentiated, without running its Python."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from ..autodiff.walk import Tape
from ..base import dtypes
from ..base.errors import GradientError, located
from ..core import (
    Tensor,
    Trace,
    asarray,
    is_leaf,
    is_symbolic,
    modes,
    parameter,
    record,
    slot,
    using,
    value_of,
)
from ..devices.arrays import for_program
from ..devices.discovery import get_backend, optimized
from ..devices.interface import Program
from ..ir.graph import Graph
from ..node import Op, Type, substitute
from ..ops.cotangents import Cotangent, dense, flagged, is_present, presence


class Certainty(IntEnum):
    """At which calls a cotangent exists."""

    NEVER, SOMETIMES, ALWAYS = range(3)


def certainty(g: Cotangent | None) -> Certainty:
    flag = presence(g)
    return Certainty.ALWAYS if flag is True else Certainty.NEVER if flag is False else Certainty.SOMETIMES


class Backward(NamedTuple):
    """A backward pass. It takes the parameters, the seeds that exist, and then a flag for each that only may.

    It gives cotangents and flags in the same way, with `certainties` for the parameters and the captured tensors.
    """

    subgraph: Subgraph
    certainties: list[Certainty]


def packed(gs: Sequence[Cotangent | None]) -> list[Tensor]:
    """Cotangents as a `Backward` takes and gives them."""
    flags = [asarray(is_present(g)) for g in gs if certainty(g) is Certainty.SOMETIMES]
    return [dense(g) for g in gs if g is not None] + flags


def unpacked(tensors: Sequence[Tensor], certainties: Sequence[Certainty]) -> dict[int, Cotangent]:
    positions = [i for i, kind in enumerate(certainties) if kind]
    flags = iter(tensors[len(positions) :])
    found = {i: flagged(certainties[i] is Certainty.ALWAYS or next(flags), g) for i, g in zip(positions, tensors)}
    return {i: g for i, g in found.items() if g is not None}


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
        self._backwards: dict[Any, Backward] = {}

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
            # Work that is shared with an earlier call would count as done before the branch that this call is in.
            return self.on_tape(arguments, substitute(self.values, bound, self.floor, afresh=True))
        device = get_backend(self.backend).device
        return self.on_tape(arguments, self._program.run([for_program(x._value, device) for x in arguments]))

    def on_tape(self, arguments: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
        """`values`, the results for `arguments`, as the outputs of one tape record."""
        return record(_CALL, [*arguments, *self.captured], {"subgraph": self}, values, self.carries_gradient)

    def backward(self, seeded: Sequence[Certainty], wanted: Sequence[Any]) -> Backward:
        """The backward pass for such cotangents of the results. `wanted` covers the parameters and the captured."""
        key = tuple(seeded), tuple(map(bool, wanted))
        if key not in self._backwards:
            sources = [slot(x) if want else None for x, want in zip(self.parameters + self.captured, wanted)]
            seeds = [parameter(x, requires_grad=True) for x, kind in zip(self.results, seeded) if kind]
            seeds += [parameter(Type((), dtypes.bool_)) for kind in seeded if kind is Certainty.SOMETIMES]
            trace = Trace(self.compiling)
            with trace.active(), using(recording=True):
                pairs = [(self.results[i], g) for i, g in unpacked(seeds, seeded).items()]
                totals = self._tape.pull_back(pairs, set(sources) - {None})
                found = [totals.get(source) for source in sources]
                results = packed(found)
            if trace.initial or trace.assigned:
                raise located(GradientError, "a custom gradient in compiled code may use its arguments, not Variables")
            subgraph = Subgraph(self.parameters + seeds, results, self.floor, self.compiling, self.backend)
            self._backwards[key] = Backward(subgraph, [certainty(g) for g in found])
        return self._backwards[key]

    def pull_back(
        self, arguments: Sequence[Tensor], gs: Sequence[Cotangent | None], wanted: Sequence[Any]
    ) -> dict[int, Cotangent]:
        """The cotangents that those of the results give, by position among the parameters and the captured."""
        subgraph, certainties = self.backward([certainty(g) for g in gs], wanted)
        return unpacked(subgraph([*arguments, *packed(gs)]), certainties)


def _call_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: list[Any], subgraph: Subgraph) -> list:
    found = subgraph.pull_back(inputs[: len(subgraph.parameters)], gs, wanted)
    return [found.get(i) for i in range(len(inputs))]


_CALL = Op("call", joint_rule=_call_rule, takes_flags=True)
