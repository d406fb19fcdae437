"""One call of a batched cell as programs on arrays, which serve any number of calls at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.walk import Tape
from ..core import slot
from ..devices.discovery import DEVICES, get_backend, optimized
from ..devices.interface import Program
from ..ir.batching import Batch
from ..ir.graph import Graph
from ..ir.rewrites import scalar_of
from ..node import CONSTANT, INPUT, Value, ancestors, leaf
from .closure import Closure
from .subgraph import Certainty

_WIDTHS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)  # a program serves one of these numbers of calls
_WORTH_KEEPING = ("matmul", "gather", "scan", "solve", "cholesky")  # the backward pass works all else out again
_NATIVE_ELEMENTS = 8192  # in a smaller cell, machine code would not repay the time to compile

Arrays = dict[Value, Any]


class Stage:
    """Works out `outputs` for many calls, from the values `given` for each and the values `fixed` for all."""

    def __init__(
        self, given: Sequence[Value], fixed: Sequence[Value], outputs: Sequence[Value], checks: Sequence[Value], on: str
    ) -> None:
        needed = _needed([*outputs, *checks], given)
        # A weight's transpose is laid out once for all steps, and the rest is cheap or fuses.
        self._transposed = [x for x in needed if _is_transpose(x) and x.node.inputs[0] in fixed]
        used = set(_needed([*outputs, *checks], [*given, *self._transposed]))
        self._given, self._fixed = ([x for x in values if x in used] for values in (given, [*fixed, *self._transposed]))
        self.outputs, self._checks, self._backend = outputs, checks, on
        self._programs: dict[int, Program] = {}

    def __call__(self, count: int, given: Arrays, fixed: Arrays) -> Arrays:
        for x in self._transposed:
            if x not in fixed:
                fixed[x] = np.ascontiguousarray(fixed[x.node.inputs[0]].T)
        shared, chunks = [fixed[x] for x in self._fixed], []
        for start in range(0, count, _WIDTHS[-1]):
            size = min(count - start, _WIDTHS[-1])
            width = next(width for width in _WIDTHS if width >= size)
            arrays = [given[x][start : start + size] for x in self._given]
            if width > size:  # the last call is repeated, so the padding raises nothing new
                rows = np.minimum(np.arange(width), size - 1)
                arrays = [x.take(rows, 0) for x in arrays]
            chunks.append([x[:size] for x in self._program(width).run(arrays + shared)])
        return dict(zip(self.outputs, chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks))))

    def _program(self, width: int) -> Program:
        if width not in self._programs:
            batch, inputs = _batch_of(width, self._given, self._fixed, [*self.outputs, *self._checks])
            graph = Graph(inputs, list(map(batch.each, self.outputs)), checks=batch.checks(self._checks))
            self._programs[width] = get_backend(self._backend).compile(optimized(graph))
        return self._programs[width]


class Backward(NamedTuple):
    """The backward pass for cotangents of some results. Each of its dicts goes by the position of an input."""

    stage: Stage
    seeds: list[Value]
    own: dict[int, Value]  # the cotangents that each call has for itself
    lookups: dict[int, tuple[Value, Value]]  # those that are some rows of a table, and their values
    summed: dict[int, Value]  # those that are added up over the calls,
    factors: list[Value]  # and what that needs of each call


class Stages:
    """The passes of a cell whose parameters have a value for each call if they are `mapped`, else one for all."""

    def __init__(self, closure: Closure, mapped: Sequence[bool]) -> None:
        self._body, self._checks, self._mapped = closure.body, closure.trace.checks, mapped
        self.parameters = [x._value for x in self._body.parameters]
        self._own = [x for x, is_mapped in zip(self.parameters, mapped) if is_mapped]
        self._fixed = [x for x, is_mapped in zip(self.parameters, mapped) if not is_mapped]
        self._outputs = self._body.values[: len(self._body.results) - len(closure.written)]
        nodes = ancestors(self._outputs)
        # A cell that closes over tensors with a gradient is traced again at every step.
        is_large = sum(math.prod(x.shape) for node in nodes for x in node.outputs) >= _NATIVE_ELEMENTS
        self._backend = DEVICES["cpu"].compiled if is_large and not self._body.captured else DEVICES["cpu"].eager
        batch, _ = _batch_of(2, self._own, self._fixed, self._outputs)
        costly = [x for node in nodes if node.op.name in _WORTH_KEEPING for x in node.outputs if batch.is_mapped(x)]
        self._kept = [x for x in costly if x not in self._outputs] if any(self._body.carries_gradient) else []
        self._backward: dict[tuple[bool, ...], Backward] = {}

    @cached_property
    def forward(self) -> Stage:
        return Stage(self._own, self._fixed, self._outputs + self._kept, self._checks, self._backend)

    @cached_property
    def reaches(self) -> np.ndarray:
        """(parameters, results): whether a cotangent of the result leads to the parameter."""
        body = self._body
        leaves = [Tape([x], body.floor).leaves for x in body.results[: len(self._outputs)]]
        return np.array([[slot(x) in found for found in leaves] for x in body.parameters])

    def backward(self, given: tuple[bool, ...]) -> Backward:
        if given not in self._backward:
            self._backward[given] = self._split(given)
        return self._backward[given]

    def _split(self, given: tuple[bool, ...]) -> Backward:
        body = self._body
        given += (False,) * (len(body.results) - len(given))  # the counters of draws
        seeded = [Certainty.ALWAYS if has else Certainty.NEVER for has in given]
        pullback, certainties = body.backward(seeded, [x.requires_grad for x in body.parameters + body.captured])
        reached = [i for i, kind in enumerate(certainties) if kind]
        seeds = [x._value for x in pullback.parameters[len(self.parameters) :]]
        batch, _ = _batch_of(2, self._own + seeds, self._fixed, pullback.values)
        own, lookups, summed = {}, {}, {}
        for i, g in zip(reached, pullback.values):
            if i < len(self._mapped) and self._mapped[i]:
                own[i] = g
            elif g.node.op.name == "scatter" and g.node.attrs["add"] and scalar_of(g.node.inputs[0]) == 0:
                lookups[i] = g.node.inputs[1], g.node.inputs[2]
            else:
                summed[i] = g
        factors = batch.terms(list(summed.values()))
        outputs = list(dict.fromkeys([*own.values(), *(x for pair in lookups.values() for x in pair), *factors]))
        kept = [x for x in self._outputs + self._kept if x.node.op not in (INPUT, CONSTANT)]
        stage = Stage(list(dict.fromkeys(self._own + kept + seeds)), self._fixed, outputs, (), self._backend)
        return Backward(stage, seeds, own, lookups, summed, factors)

    def totals(self, backward: Backward, count: int, factors: Arrays, fixed: Arrays) -> list[Any]:
        """The cotangents that are `summed`, from the factors of all calls: one product for each weight."""
        outputs = list(backward.summed.values())
        shared = [x for x in _needed(outputs, backward.factors) if x in self._fixed]
        batch, inputs = _batch_of(count, backward.factors, shared, outputs)
        program = get_backend(DEVICES["cpu"].eager).compile(Graph(inputs, batch.totals(outputs)))
        return program.run([factors[x] for x in backward.factors] + [fixed[x] for x in shared])


def _batch_of(
    size: int, given: Sequence[Value], fixed: Sequence[Value], outputs: Sequence[Value]
) -> tuple[Batch, list[Value]]:
    batch = Batch(size)
    inputs = [leaf(INPUT, (size, *x.shape), x.dtype) for x in given] + [leaf(INPUT, *x.type) for x in fixed]
    for position, (example, value) in enumerate(zip([*given, *fixed], inputs)):
        batch.bind(example, value, position < len(given))
    batch.extend(outputs)
    return batch, inputs


def _needed(outputs: Sequence[Value], known: Sequence[Value]) -> list[Value]:
    """The values that `outputs` need, if those `known` need not be computed."""
    nodes = ancestors(outputs, known=set(known))
    return list(dict.fromkeys([*outputs, *(x for node in nodes for x in node.inputs)]))


def _is_transpose(x: Value) -> bool:
    return x.node.op.name == "permute_dims" and x.node.attrs["axes"] == (1, 0)
