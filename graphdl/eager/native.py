"""Machine code for fused functions of large tensors, where NumPy would make many passes over memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..core import Tensor, Trace, parameter, traced_float, value_of
from ..devices.discovery import DEVICES, get_backend, optimized
from ..devices.interface import ANY_LENGTH
from ..ir.graph import Graph
from ..node import INPUT, Type, Value, ancestors, leaf, substitute
from .calls import Call


class Runner(NamedTuple):
    run: Callable[..., tuple[Any, Any]]  # from arrays to the result and its pullback
    reached: tuple[bool, ...]  # which inputs get a cotangent


Strategy = Callable[[Call, Sequence[Tensor], tuple[bool, ...]], Runner | None]
"""Offers native code for a call with these inputs, of which some want a cotangent."""

# Below these sizes the gain would not repay the time to compile.
_FLAT_ELEMENTS = 2048
_SHAPED_ELEMENTS = 1536
_PRODUCT_ROWS, _PRODUCT_TERMS = 16, 2**19  # from here on OpenBLAS wakes its threads

_WORTH_KEEPING = ("matmul", "sum", "max", "min", "scan")  # the backward pass works all else out again
_FLOAT = object()  # stands for a float setting, which the code reads at run time

Program = Callable[..., Sequence[np.ndarray]]


class _CanFail(Exception):
    """A flat kernel cannot raise, and this function checks something."""


class _Code(NamedTuple):
    forward: Program  # from the inputs, to the result and then what the backward pass keeps
    backward: Program | None  # from the inputs, those and the result's cotangent
    reached: tuple[bool, ...]
    reads: list[int]  # the positions of what the backward pass reads of the inputs and the forward results

    def pull_back(self, known: tuple[np.ndarray, ...], g: Any) -> Sequence[Any]:
        assert self.backward
        found = self.backward(*map(known.__getitem__, self.reads), _in_c_order(g))
        if len(found) == len(self.reached):
            return found
        remaining = iter(found)
        return [next(remaining) if has_one else None for has_one in self.reached]


_in_c_order = functools.partial(np.asarray, order="C")


def flat_kernels(call: Call, inputs: Sequence[Tensor], wanted: tuple[bool, ...]) -> Runner | None:
    """One kernel each way for every shape, where all inputs have the same shape or are plain scalars."""
    largest = max(inputs, key=lambda x: x.size)
    line_up = all(x.shape == largest.shape or not (x.ndim or want) for x, want in zip(inputs, wanted))
    if largest.size < _FLAT_ELEMENTS:
        return None
    if not line_up:
        return shaped_programs(call, inputs, wanted)
    if all(x.dtype.kind == "f" for x in inputs):  # then integers act as floats, and need no code of their own either
        call = call._replace(arguments=tuple(float(x) if type(x) is int else x for x in call.arguments))
    types = tuple(Type((ANY_LENGTH,) if x.ndim else (), x.dtype) for x in inputs)
    try:
        return _runner(call, types, wanted, is_flat=True)
    except _CanFail:
        return shaped_programs(call, inputs, wanted)


def shaped_programs(call: Call, inputs: Sequence[Tensor], wanted: tuple[bool, ...]) -> Runner | None:
    """A program each way for each shape. Their machine code is shared between sizes."""
    if max(x.size for x in inputs) < _SHAPED_ELEMENTS:
        return None
    return _runner(call, tuple(Type(x.shape, x.dtype) for x in inputs), wanted, is_flat=False)


def large_products(call: Call, inputs: Sequence[Tensor], wanted: tuple[bool, ...]) -> Runner | None:
    """`shaped_programs`, for a function of rows and a matrix. BLAS would take threads of its own, and fuse nothing."""
    x, matrix = inputs[0], inputs[min(1, len(inputs) - 1)]
    if matrix.ndim != 2 or x.size < _PRODUCT_ROWS * len(matrix) or x.size * matrix.shape[1] < _PRODUCT_TERMS:
        return None
    return shaped_programs(call, inputs, wanted)


def _runner(call: Call, types: tuple[Type, ...], wanted: tuple[bool, ...], is_flat: bool) -> Runner:
    floats = [np.array(x) for x in call.arguments if type(x) is float]
    general = call._replace(arguments=tuple(_FLOAT if type(x) is float else x for x in call.arguments))
    find_code = functools.partial(_code, general, repr(general.arguments), types, wanted, is_flat)

    code = find_code()
    lasting = code if is_flat else None  # there are programs for every shape, so only the cache may keep them

    def run(*arrays: Any) -> tuple[Any, Any]:
        code = lasting or find_code()
        inputs = (*map(_in_c_order, arrays), *floats)
        results = code.forward(*inputs)
        if code.backward is None:
            return results[0], None
        return results[0], functools.partial(code.pull_back, (*inputs, *results))

    return Runner(run, code.reached)


@functools.lru_cache(maxsize=256)
def _code(call: Call, spelling: str, types: tuple[Type, ...], wanted: tuple[bool, ...], is_flat: bool) -> _Code:
    """`spelling` tells settings apart that are equal, such as 1 and True."""
    traced = _trace(call, types, wanted)
    if is_flat and traced.checks:
        raise _CanFail
    compiled = _flat_kernel if is_flat else _program
    if not traced.cotangents:
        forward = Graph(traced.inputs, [traced.output], checks=traced.checks)
        return _Code(compiled(forward), None, traced.reached, [])

    # The backward pass is cut off from the forward one at the result, and at what is costly to compute again.
    traced = _with_loops_optimized(traced)
    costly = [x for node in ancestors([traced.output]) if node.op.name in _WORTH_KEEPING for x in node.outputs]
    stand_ins = {value: leaf(INPUT, *value.type) for value in [traced.output, *costly]}
    cotangents = substitute(traced.cotangents, stand_ins)
    used = set(ancestors(cotangents))
    results = [value for value, stand_in in stand_ins.items() if value == traced.output or stand_in.node in used]
    known = [*traced.inputs, *(stand_ins[value] for value in results)]
    reads = [i for i, value in enumerate(known) if value.node in used]
    forward = Graph(traced.inputs, results, checks=traced.checks)
    backward = Graph([*(known[i] for i in reads), *traced.seeds], cotangents)
    return _Code(compiled(forward), compiled(backward), traced.reached, reads)


class _Traced(NamedTuple):
    inputs: list[Value]  # the tensors, then the float settings
    output: Value
    checks: list[Value]
    seeds: list[Value]  # the output's cotangent, if it has one
    cotangents: list[Value]
    reached: tuple[bool, ...]


def _trace(call: Call, types: tuple[Type, ...], wanted: tuple[bool, ...]) -> _Traced:
    trace, seeds = Trace(compiling=True), []

    def make_seed(result: Tensor) -> Tensor:
        seeds.append(parameter(result))
        return seeds[0]

    with trace.active():
        tensors = [parameter(kind) for kind in types]
        floats = {
            i: traced_float(parameter(Type((), dtypes.float64))) for i, x in enumerate(call.arguments) if x is _FLOAT
        }
        with_floats = call._replace(arguments=tuple(floats.get(i, x) for i, x in enumerate(call.arguments)))
        result, found = with_floats.differentiate(tensors, wanted, make_seed)
        found = found or [None] * len(tensors)
        return _Traced(
            inputs=[x._value for x in (*tensors, *floats.values())],
            output=value_of(result),
            checks=trace.checks,
            seeds=[x._value for x in seeds],
            cotangents=[value_of(g) for g in found if g is not None],
            reached=tuple(g is not None for g in found),
        )


def _with_loops_optimized(traced: _Traced) -> _Traced:
    """What a forward loop should stack shows only while its backward loop is in the same graph."""
    graph = Graph([*traced.inputs, *traced.seeds], [traced.output, *traced.cotangents, *traced.checks])
    if all(node.op.name != "scan" for node in graph.nodes):
        return traced
    graph, count, cotangents = optimized(graph), len(traced.inputs), len(traced.cotangents)
    inputs, (output, *others) = list(graph.inputs), graph.outputs
    return _Traced(inputs[:count], output, others[cotangents:], inputs[count:], others[:cotangents], traced.reached)


def _flat_kernel(graph: Graph) -> Program:
    return get_backend(DEVICES["cpu"].compiled).elementwise(optimized(graph))


def _program(graph: Graph) -> Program:
    program = get_backend(DEVICES["cpu"].compiled).compile(optimized(graph))
    program.borrow_memory()  # hundreds of programs are kept
    return lambda *arrays: program.run(list(arrays))
