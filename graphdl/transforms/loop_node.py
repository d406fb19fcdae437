"""A traced loop: one `scan` node in the graph, and one record on the tape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..autodiff.tensors import outside_gradient
from ..base.errors import GradientError, TraceError, located
from ..base.source import phase
from ..core import Tensor, asarray, get_grad, is_symbolic, modes, record, symbolic, value_of
from ..ir.graph import Graph
from ..node import CONSTANT, INPUT, Op, Value, ancestors, leaf, make_node, substitute
from .cell import Step, TracedStep, trace_step
from .subgraph import Subgraph


class Extent(NamedTuple):
    """Which steps a loop takes."""

    steps: Tensor  # an int64 that has been checked against the capacity
    capacity: int | None  # the rows of the xs and ys; None if nothing bounds a traced number of steps
    reverse: bool = False


@dataclass(frozen=True)
class Loop:
    """What the tape knows of a loop.

    The record's inputs are the carries, the xs, the Variables that the body only reads, and what the body captured.
    Its results are the last carries, the ys, and the history: each carry as each step found it.
    """

    body: Subgraph
    extent: Extent
    carries: int
    xs: int
    trains: bool  # whether the body assigns a trainable Variable


def add_loop(
    op: Op, step: Step, first: list[Tensor], xs: list[Tensor], extent: Extent
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the ys of a traced loop, which goes on the tape as `op`."""
    traced = trace_step(step, first, xs)
    trace, first = traced.trace, [asarray(x) for x in traced.first]
    if traced.ys and extent.capacity is None:
        raise located(TraceError, "scan: ys need a fixed size; with a traced length pass xs, such as gd.arange(most)")
    _refuse_escaping_gradients(traced, xs)

    # Variables that the body assigns, the random counter among them, are carried too.
    written = list(trace.assigned)
    read = [w for w in trace.initial if w not in trace.assigned]
    with trace.active():
        carried = traced.carries + [trace.start_of(w) for w in written]
        results = traced.new + [symbolic(value) for value in trace.assigned.values()] + traced.ys
        result_values = [value_of(x) for x in results]
    moving = carried + traced.xs
    fixed = [trace.initial[w] for w in read]
    body = Subgraph(moving + fixed, results, trace.floor, trace.compiling)
    operands = [*first, *(w._read() for w in written), *xs, *(w._read() for w in read)]

    differentiable = modes.recording and any(x.requires_grad for x in operands + body.captured)
    history = [x._value for x in carried] if differentiable and extent.capacity is not None else []
    values = [value_of(x) for x in operands]
    outside = {x._value: value for x, value in zip(fixed, values[len(moving) :])}
    graph, captured = _closed([x._value for x in moving], result_values + history, trace.checks, outside, trace.floor)
    node = make_node(
        "scan",
        value_of(extent.steps),
        *values[: len(moving)],
        *captured,
        body=graph,
        backward=phase.backward and bool(xs),
        carries=len(carried),
        xs=len(xs),
        capacity=extent.capacity,
        reverse=extent.reverse,
    )
    if modes.trace:
        modes.trace.note(node)

    loop = Loop(body, extent, len(carried), len(xs), trains=any(w.trainable for w in written))
    carries_gradient = _carrying_gradients(body, first, len(history))
    outputs = record(op, operands + body.captured, {"loop": loop}, node.outputs, carries_gradient)
    for w, value in zip(written, outputs[len(first) :]):
        w.assign(value)
    return outputs[: len(first)], outputs[len(carried) : len(results)]


def _carrying_gradients(body: Subgraph, first: list[Tensor], histories: int) -> list[bool]:
    """For each result of the loop's record, whether it carries a gradient."""
    results = list(body.carries_gradient)
    for i, x in enumerate(first):  # a first carry reaches the history, and the result of a loop of no steps
        results[i] |= x.requires_grad
    return results + results[:histories]


def _refuse_escaping_gradients(traced: TracedStep, xs: list[Tensor]) -> None:
    """`backward` in a loop's body is fine as long as the same step uses up its gradients."""
    trace = traced.trace
    passed_on = [first.requires_grad or new.requires_grad for first, new in zip(traced.first, traced.new)]
    for stand_in, escapes in zip(traced.carries + traced.xs, passed_on + [x.requires_grad for x in xs]):
        if escapes and stand_in.requires_grad and trace.grads.get(stand_in) is not None:
            raise outside_gradient()
    for x, gradient in trace.grads.items():
        is_local = is_symbolic(x) and x._value.node.serial > trace.floor
        if not is_local and (gradient is not None or get_grad(x) is not None):
            raise located(GradientError, "scan: a .grad cannot pass from one step to the next; carry it, or use it up")


def _closed(
    parameters: list[Value], outputs: list[Value], checks: list[Value], fixed: dict[Value, Value], floor: int
) -> tuple[Graph, list[Value]]:
    """The body as a graph of its own, and the outer values that it takes. What no step changes is computed outside."""
    roots = substitute(outputs + checks, fixed, floor)
    inside = {value.node for value in parameters}
    nodes = ancestors(roots, floor)
    for node in nodes:
        # What can fail stays inside, since a loop of no steps must not raise.
        if node.may_fail or any(value.node in inside for value in node.inputs):
            inside.add(node)
    new: dict[Value, Value] = {value: leaf(INPUT, *value.type) for value in parameters}
    inputs, captured = list(new.values()), []

    def inner(value: Value) -> Value:
        if value not in new:
            node = value.node
            if node.op is CONSTANT or node.op.name == "broadcast_to":  # these cost nothing to repeat
                new[value] = Value(node.with_inputs([inner(x) for x in node.inputs]))
            else:
                new[value] = leaf(INPUT, *value.type)
                inputs.append(new[value])
                captured.append(value)
        return new[value]

    for node in nodes:
        if node in inside and node.inputs:
            new.update(zip(node.outputs, node.with_inputs([inner(x) for x in node.inputs]).outputs))
    results = [inner(value) for value in roots]
    return Graph(inputs, results[: len(outputs)], checks=results[len(outputs) :]), captured
