"""A traced loop: one `scan` node in the graph, and one record on the tape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..autodiff.tensors import outside_gradient
from ..base.errors import GradientError, TraceError, located
from ..base.source import phase
from ..core import Tensor, Trace, asarray, is_symbolic, modes, note_assignment, record, symbolic, value_of
from ..ir.graph import Graph
from ..node import CONSTANT, INPUT, Node, Op, Value, ancestors, leaf, make_node, substitute
from .assignments import lost_gradients
from .cell import Step, TracedStep, trace_step
from .subgraph import Subgraph


class Extent(NamedTuple):
    """Which steps a loop takes."""

    steps: Tensor  # an int64 that has been checked against the capacity
    capacity: int | None  # the rows of the xs and ys; None if nothing bounds a traced number of steps
    reverse: bool = False
    # "scan", "cond", "gradient", or "while_loop", whose first two carries say whether to go on and count the steps.
    caller: str = "scan"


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


def trace_loop(step: Step, first: list[Tensor], xs: list[Tensor], extent: Extent) -> TracedStep:
    traced = trace_step(step, first, xs)
    lost = lost_gradients(traced, xs) if traced.cut and extent.capacity != 1 else {}
    if lost:  # later steps read what earlier ones assigned
        for w, x in lost.items():
            note_assignment(w, x)
        traced = trace_step(step, first, xs)
    if traced.ys and extent.capacity is None:
        raise located(TraceError, "scan: ys need a fixed size; with a traced length pass xs, such as gd.arange(most)")
    _refuse_escaping_gradients(traced, xs, extent.caller)
    return traced


def add_loop(op: Op, traced: TracedStep, xs: list[Tensor], extent: Extent) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the ys of a traced loop, which goes on the tape as `op`."""
    trace, first = traced.trace, [asarray(x) for x in traced.first]
    stops, lost = extent.caller == "while_loop", lost_gradients(traced, xs)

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
    only_first = values[: len(carried)] if extent.capacity == 1 else None
    graph, captured = _closed([x._value for x in moving], result_values + history, trace, outside, only_first)
    node = make_node(
        "while" if stops else "scan",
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

    if stops:
        extent = extent._replace(steps=symbolic(node.outputs[1]))
    loop = Loop(body, extent, len(carried), len(xs), trains=any(w.trainable for w in written))
    carries_gradient = _carrying_gradients(body, first, len(history))
    outputs = record(op, operands + body.captured, {"loop": loop}, node.outputs, carries_gradient)
    for w, value in zip(written, outputs[len(first) :]):
        w.assign(value)
    for w, x in lost.items():
        note_assignment(w, x)
    return outputs[: len(first)], outputs[len(carried) : len(results)]


def _carrying_gradients(body: Subgraph, first: list[Tensor], histories: int) -> list[bool]:
    """For each result of the loop's record, whether it carries a gradient."""
    results = list(body.carries_gradient)
    for i, x in enumerate(first):  # a first carry reaches the history, and the result of a loop of no steps
        results[i] |= x.requires_grad
    return results + results[:histories]


def _refuse_escaping_gradients(traced: TracedStep, xs: list[Tensor], caller: str) -> None:
    """`backward` in a loop's body is fine as long as the same step uses up its gradients."""
    trace = traced.trace
    passed_on = [first.requires_grad or new.requires_grad for first, new in zip(traced.first, traced.new)]
    for stand_in, escapes in zip(traced.carries + traced.xs, passed_on + [x.requires_grad for x in xs]):
        if escapes and stand_in.requires_grad and trace.grads.get(stand_in) is not None:
            raise outside_gradient()
    if changed_gradients(trace):
        raise located(GradientError, f"{caller}: a .grad cannot pass from one step to the next; carry it, or use it up")


def changed_gradients(trace: Trace) -> dict[Tensor, Any]:
    """The `.grad`s that a step or a branch has changed, of the leaves from outside it."""
    outside = [x for x in trace.grads if not is_symbolic(x) or x._value.node.serial < trace.floor]
    changed = {x: trace.grads[x] for x in outside if trace.grads[x] is not trace.initial_grads[x]}
    if changed and not trace.parent:
        raise located(GradientError, "backward needs data; on placeholders use gd.gradients(cost, variables)")
    return changed


def _closed(
    parameters: list[Value], outputs: list[Value], trace: Trace, fixed: dict[Value, Value], first: list[Value] | None
) -> tuple[Graph, list[Value]]:
    """The body as a graph of its own, and the outer values that it takes. `fixed` has those of the Variables it reads.

    What no step changes is computed outside, unless there is one step at most. Then `first` has the first carries,
    which the step reads as carries however it came by them, so that it can write them in place.
    """
    roots, is_branch = outputs + trace.checks, first is not None
    roots = roots if is_branch else substitute(roots, fixed, trace.floor)
    inside = {value.node for value in parameters}
    nodes = ancestors(roots, trace.floor)
    for node in nodes:
        # What can fail stays inside, since a loop of no steps must not raise.
        if is_branch or node.may_fail or any(value.node in inside for value in node.inputs):
            inside.add(node)
    inputs, captured = [leaf(INPUT, *value.type) for value in parameters], []
    new = {value: x for value, x in zip(first or (), inputs) if not _is_free(value.node)}
    new.update(zip(parameters, inputs))

    def inner(value: Value) -> Value:
        value = fixed.get(value, value)
        if value not in new:
            if _is_free(node := value.node):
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


def _is_free(node: Node) -> bool:
    """Whether it costs nothing to repeat."""
    return node.op is CONSTANT or node.op.name == "broadcast_to"
