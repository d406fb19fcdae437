"""A function traced together with the Variables that it uses, and the running of graphs that are made from one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..base import tree
from ..base.errors import GradientError, located
from ..core import Tensor, Trace, Variable, asarray, assignments_set_aside, is_placed, is_symbolic, modes, parameter
from ..devices.arrays import device_of, for_program
from ..devices.claims import claim
from ..devices.discovery import DEVICES, get_backend, optimized
from ..ir.graph import Graph
from ..node import Type, Value, ancestors, is_placeholder
from ..ops.checks import keep_check
from .assignments import assigned_from
from .subgraph import Subgraph


class Closure(NamedTuple):
    """The body's parameters are the arguments and then the Variables `read`.

    Its results are the function's own, and then the new values of the Variables `written`.
    """

    body: Subgraph
    trace: Trace
    structure: tree.Structure  # of the function's result
    read: list[Variable]
    written: list[Variable]
    is_symbolic: bool  # whether it is part of a larger graph, as against being run at once


def trace_closure(
    function: Callable[[list[Tensor]], Any], arguments: Sequence[Tensor], types: Sequence[Type], caller: str
) -> Closure:
    """Trace `function` on stand-ins for `arguments` that have these types."""
    in_a_graph = bool(modes.trace) or any(map(is_symbolic, arguments))
    closure = _traced(function, arguments, types, caller, in_a_graph)
    if not in_a_graph and any(map(is_placeholder, ancestors([*closure.body.values, *closure.trace.checks]))):
        return _traced(function, arguments, types, caller, in_a_graph=True)
    return closure


def _traced(
    function: Callable[..., Any], arguments: Sequence[Tensor], types: Sequence[Type], caller: str, in_a_graph: bool
) -> Closure:
    trace = Trace(compiling=None if in_a_graph else True)
    with trace.active(), assignments_set_aside() as cut:
        parameters = [parameter(kind, x.requires_grad) for x, kind in zip(arguments, types)]
        leaves, structure = tree.flatten(function(list(parameters)))
        results = [_result(x, caller) for x in leaves]
    results += [assigned_from(cut.get(w), value) for w, value in trace.assigned.items()]
    for x, gradient in trace.grads.items():
        is_local = is_symbolic(x) and x._value.node.serial > trace.floor and x not in set(parameters)
        if not is_local and (gradient is not trace.initial_grads[x] or (gradient is not None and not trace.parent)):
            raise located(GradientError, f"{caller}: the function cannot use .grad or backward(); use gd.grad in it")
    body = Subgraph([*parameters, *trace.initial.values()], results, trace.floor, trace.compiling)
    return Closure(body, trace, structure, list(trace.initial), list(trace.assigned), in_a_graph)


def _result(x: Any, caller: str) -> Tensor:
    if isinstance(x, str | bytes) or callable(x):
        raise located(TypeError, f"{caller}: the function must return tensors, not a {type(x).__name__}")
    return asarray(x)


def keep_checks(checks: Sequence[Value]) -> None:
    """Have the enclosing graph run these, whether or not it uses them."""
    for value in checks:
        if modes.trace:
            modes.trace.note(value.node)
        else:
            keep_check(value)


def evaluate(
    inputs: Sequence[Value], operands: Sequence[Tensor], outputs: list[Value], checks: Sequence[Value], trace: Trace
) -> list[Any]:
    """The arrays of `outputs`, from the data of `operands`. They run op by op, so nothing is compiled."""
    devices = dict(trace.devices)
    for x in filter(is_placed, operands):
        claim(devices, device_of(x._value), "an argument")
    device = next(iter(devices), modes.device)
    used = set(ancestors([*outputs, *checks]))
    given = {value: x for value, x in zip(inputs, operands) if value.node in used}
    program = get_backend(DEVICES[device].eager).compile(optimized(Graph(list(given), outputs, checks=checks)))
    # As one kernel, whose results `stop_at_non_finite` can look at.
    arrays = [for_program(x._value, device) for x in given.values()]
    return modes.run_kernel(lambda *operands: program.run(list(operands)), *arrays)
