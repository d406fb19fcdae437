"""`gd.scan`: a loop that is plain Python when eager, and one differentiable node when traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..autodiff.tensors import outside_gradient
from ..autodiff.walk import Tape
from ..base import tree
from ..base.errors import GradientError, TraceError, located
from ..base.source import phase
from ..core import (
    Operand,
    Tensor,
    Trace,
    Variable,
    asarray,
    get_grad,
    is_symbolic,
    modes,
    parameter,
    record,
    symbolic,
    value_of,
)
from ..ir.graph import Graph
from ..node import CONSTANT, INPUT, Op, Type, Value, ancestors, leaf, make_node, substitute
from ..ops.checks import check_range
from ..ops.creation import zeros, zeros_like
from ..ops.joining import pad, stack
from .subgraph import Subgraph

Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""One step on flat lists: (carries, xs) -> (carries, ys)."""


def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: Operand | None = None,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = cell(carry, x)` for each `x` along the leading axis of `xs`; give the last carry and the ys.

    All three may be tuples, lists or dicts of tensors, or None. `length`, which may be traced, stops the loop early
    and leaves the rest of the ys zero. With `reverse` the steps run from `length - 1` down to 0.
    """
    carries, carry_structure = tree.flatten(carry)
    items, item_structure = tree.flatten(xs)
    carries, items = [asarray(x) for x in carries], [asarray(x) for x in items]
    capacity = _capacity(items, length)
    steps = asarray(capacity if length is None else length)
    if steps.ndim:
        raise located(ValueError, f"scan: the length must be one integer, not of shape {steps.shape}")
    steps = check_range(steps, 2**62 if capacity is None else capacity + 1, what="scan length")
    layouts: list[Any] = []

    def step(carries: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = cell(tree.unflatten(carry_structure, carries), tree.unflatten(item_structure, items))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise located(TypeError, "scan: the cell must return (carry, y); y may be None")
        (new, structure), (ys, y_structure) = tree.flatten(result[0]), tree.flatten(result[1])
        new = [asarray(x) for x in new]
        before, after = ([str(Type(x.shape, x.dtype)) for x in group] for group in (carries, new))
        if structure != carry_structure or before != after:
            raise located(
                TypeError,
                f"scan: the carry must keep its structure, shapes and dtypes, but went from {before} to {after}; "
                "give the first carry the type that the cell returns",
            )
        layouts[:] = [y_structure]
        return new, [asarray(y) for y in ys]

    if modes.trace or any(is_symbolic(x) for x in (steps, *carries, *items)):
        carries, ys = _traced(step, carries, items, steps, capacity, reverse)
    else:
        carries, ys = _eager(step, carries, items, int(steps), capacity, reverse)
    return tree.unflatten(carry_structure, carries), tree.unflatten(layouts[0], ys)


def _capacity(items: list[Tensor], length: Operand | None) -> int | None:
    """The most steps that the loop can take, if that is known before it runs."""
    if items:
        if len({x.shape[:1] for x in items}) != 1 or not items[0].ndim:
            raise located(ValueError, f"scan: the xs must share a leading axis, not {[x.shape for x in items]}")
        return len(items[0])
    if length is None:
        raise located(ValueError, "scan: pass xs, or a length")
    length = asarray(length)
    return None if is_symbolic(length) or length.ndim else max(int(length), 0)


def _eager(
    step: Step, carries: list[Tensor], items: list[Tensor], steps: int, capacity: int | None, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    spare = (capacity or 0) - steps
    if not steps:
        return _no_steps(step, carries, items, spare)
    rows: list[list[Tensor]] = []
    for i in reversed(range(steps)) if reverse else range(steps):
        carries, ys = step(carries, [x[i] for x in items])
        rows += [ys] if ys else []
    stacks = [stack(column[::-1] if reverse else column) for column in zip(*rows)]
    return carries, [pad(y, [(0, spare)] + [(0, 0)] * (y.ndim - 1)) for y in stacks]


def _no_steps(step: Step, carries: list[Tensor], items: list[Tensor], spare: int) -> tuple[list[Tensor], list[Tensor]]:
    """The cell is traced, to learn the types of the ys and what gets a gradient of zero, as it would when compiled."""
    trace = Trace(compiling=True)
    with trace.active():
        carried, sliced = [_carry_parameter(x) for x in carries], [_item_parameter(x) for x in items]
        new, ys = step(list(carried), list(sliced))
    reached = [Tape([x], trace.floor).leaves for x in new + ys]
    sources: dict[Any, Tensor] = dict(zip(carried + sliced, carries + items))
    for key, x in itertools.chain(*(found.items() for found in reached)):
        if isinstance(key, Variable) or not is_symbolic(x):
            sources.setdefault(key, key._read() if isinstance(key, Variable) else x)
    results = carries + [zeros((spare, *y.shape), y.dtype) for y in ys]
    if any(x.requires_grad for x in sources.values()):
        attrs = {"reached": [{i for i, key in enumerate(sources) if key in found} for found in reached]}
        results = record(_NO_STEPS, list(sources.values()), {**attrs, "carries": len(new)}, [x._value for x in results])
    return results[: len(carries)], results[len(carries) :]


def _no_steps_rule(gs: list, outs: list, inputs: list, wanted: Any, reached: list[set[int]], carries: int) -> list:
    fed = {i for g, found in zip(gs, reached) if g is not None for i in found}
    for _ in range(carries):
        fed = fed.union(*(reached[i] for i in fed if i < carries))
    passed = {i: g for i, g in enumerate(gs[:carries]) if g is not None}
    return [passed[i] if i in passed else zeros_like(x) if i in fed else None for i, x in enumerate(inputs)]


def _carry_parameter(x: Tensor) -> Tensor:
    # Any float carry may come to depend on something trainable after the first step.
    return parameter(x, x.dtype.kind == "f" and modes.recording)


def _item_parameter(x: Tensor) -> Tensor:
    return parameter(Type(x.shape[1:], x.dtype), x.requires_grad)


def _traced(
    step: Step, carries: list[Tensor], items: list[Tensor], steps: Tensor, capacity: int | None, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    trace = Trace()
    with trace.active():
        carried = [_carry_parameter(x) for x in carries]
        sliced = [_item_parameter(x) for x in items]
        new, ys = step(list(carried), list(sliced))
        # Variables that the body assigns, the random counter among them, are carried too.
        written = list(trace.assigned)
        carried += [trace.start_of(w) for w in written]
        new += [symbolic(value) for value in trace.assigned.values()]
        new_values = [value_of(x) for x in new + ys]
    if ys and capacity is None:
        raise located(TraceError, "scan: ys need a fixed size; with a traced length pass xs, such as gd.arange(most)")
    _refuse_escaping_gradients(trace, carries + items, carried[: len(carries)] + sliced, new[: len(carries)])

    fixed = [w for w in trace.initial if w not in trace.assigned]
    body = Subgraph([*carried, *sliced, *(trace.initial[w] for w in fixed)], new + ys, trace.floor, trace.compiling)
    operands = [*carries, *(w._read() for w in written), *items, *(w._read() for w in fixed)]
    differentiable = modes.recording and any(x.requires_grad for x in operands + body.captured)
    history = [x._value for x in carried] if differentiable and capacity is not None else []

    moving = len(carried) + len(sliced)
    values = [value_of(x) for x in operands]
    graph, captured = _closed(
        [x._value for x in body.parameters[:moving]],
        new_values + history,
        trace.checks,
        {x._value: value for x, value in zip(body.parameters[moving:], values[moving:])},
        trace.floor,
    )
    layout: dict[str, Any] = {"carries": len(carried), "xs": len(sliced), "capacity": capacity, "reverse": reverse}
    node = make_node(
        "scan",
        value_of(steps),
        *values[:moving],
        *captured,
        body=graph,
        backward=phase.backward and bool(items),
        **layout,
    )
    if modes.trace:
        modes.trace.note(node)

    carries_gradient = body.carries_gradient + body.carries_gradient[: len(history)]
    for i, x in enumerate(carries):  # an initial carry reaches the history, and the result of a loop of no steps
        for position in (i, len(body.results) + i)[: 1 + bool(history)]:
            carries_gradient[position] |= x.requires_grad
    attrs = {"body": body, "steps": steps, "trains": any(w.trainable for w in written), **layout}
    outputs = record(_LOOP, operands + body.captured, attrs, node.outputs, carries_gradient)
    for w, value in zip(written, outputs[len(carries) :]):
        w.assign(value)
    return outputs[: len(carries)], outputs[len(carried) : len(carried) + len(ys)]


def _refuse_escaping_gradients(trace: Trace, outer: list[Tensor], inner: list[Tensor], new: list[Tensor]) -> None:
    """`backward` in a loop's body is fine as long as the same step uses up its gradients."""
    for i, (x, stand_in) in enumerate(zip(outer, inner)):
        if trace.grads.get(stand_in) is not None and (x.requires_grad or (i < len(new) and new[i].requires_grad)):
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


def _loop_rule(
    gs: list[Any],
    outs: list[Tensor],
    inputs: list[Tensor],
    wanted: Sequence[Any],
    body: Subgraph,
    steps: Tensor,
    trains: bool,
    carries: int,
    xs: int,
    capacity: int | None,
    reverse: bool,
) -> list[Tensor | None]:
    """A scan in the other direction, which recomputes each step from the history of the carries."""
    if trains or capacity is None:
        reason = "updates weights" if trains else "has a traced length and no xs to bound it; pass xs=gd.arange(most)"
        raise located(GradientError, f"no gradient passes through a scan that {reason}")
    results, moving = len(body.results), carries + xs
    history, history_gs = outs[results:], gs[results:]
    y_gs = [g for g in gs[carries:results] if g is not None]

    # The carries that have a cotangent at some step: those that start with one, and those that these feed back to.
    asked = [x.requires_grad for x in body.parameters[:carries]] + list(wanted[carries:])
    live = {i for i in range(carries) if gs[i] is not None or history_gs[i] is not None}
    while True:
        given = [i in live for i in range(carries)] + [g is not None for g in gs[carries:results]]
        pullback, reached = body.pullback(given, asked)
        if live >= (fed := {i for i in reached if i < carries}):
            break
        live |= fed
    order = sorted(live)
    per_step, summed = [i for i in reached if carries <= i < moving], [i for i in reached if i >= moving]
    direct = [i for i in order if history_gs[i] is not None]

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        arguments = [*items[:moving], *inputs[moving : len(body.parameters)], *state[: len(order)]]
        found = dict(zip(reached, pullback(arguments + items[moving : moving + len(y_gs)])))
        for i, g in zip(direct, items[moving + len(y_gs) :]):
            found[i] = found[i] + g if i in found else g
        backward = [found[i] if i in found else zeros_like(inputs[i]) for i in order]
        totals = [total + found[i] for total, i in zip(state[len(order) :], summed)]
        return backward + totals, [found[i] for i in per_step]

    state = [zeros_like(inputs[i]) if i >= moving or gs[i] is None else gs[i] for i in order + summed]
    items = [*history, *inputs[carries:moving], *y_gs, *(history_gs[i] for i in direct)]
    state, ys = _traced(step, state, items, steps, capacity, not reverse)
    found = dict(zip(order + summed + per_step, state + ys))
    return [found.get(i) for i in range(len(inputs))]


_NO_STEPS = Op("no steps", joint_rule=_no_steps_rule)
_LOOP = Op("loop", joint_rule=_loop_rule)
