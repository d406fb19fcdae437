"""The `scan` and `while` ops, and their rewrites.

A scan's inputs are its length, carries, xs and captured values; its body takes all but the length. Its outputs, like
its body's, are the carries and then the ys.

A `while` is a scan whose first carry is one boolean, and which also ends before any step that would find it false. It
has a name of its own so that no backend can overlook that. A branch is a scan with a capacity of one step.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..node import Node, Type, Value, ancestors, make, make_node, primitive
from .graph import Graph
from .loop_batching import batch_loop
from .rewriting import matches


def _scan_types(steps: Type, *operands: Type, body: Graph, carries: int, capacity: int, **attrs: Any) -> list[Type]:
    return [*operands[:carries], *(Type((capacity, *y.shape), y.dtype) for y in body.outputs[carries:])]


LOOPS = ("scan", "while")
for _name in LOOPS:
    # A while counts as able to fail because it may never end, so it must stay where it was written.
    primitive(_name, _scan_types, batch=batch_loop, has_plain_rules=False, may_fail=_name == "while")


def _rebuilt(node: Node, kept_inputs: Sequence[int], outputs: Sequence[Value]) -> Node:
    """`node` with some of its body's inputs and new outputs of its body."""
    body, carries, xs = node.attrs["body"], node.attrs["carries"], node.attrs["xs"]
    attrs = {
        **node.attrs,
        "body": Graph([body.inputs[i] for i in kept_inputs], outputs, checks=body.checks),
        "carries": sum(i < carries for i in kept_inputs),
        "xs": sum(carries <= i < carries + xs for i in kept_inputs),
    }
    operands = [node.inputs[1 + i] for i in kept_inputs]
    return make_node(node.op.name, node.inputs[0], *operands, source=node.source, **attrs)


def _needed(node: Node, used: set[Value]) -> tuple[list[int], list[int]]:
    """The positions of the body's inputs and outputs that the used outputs of the scan depend on."""
    body, carries = node.attrs["body"], node.attrs["carries"]
    outputs = {value.position for value in node.outputs if value in used}
    if node.op.name == "while":
        outputs.add(0)
    while True:
        reached = set(ancestors([*body.checks, *(body.outputs[i] for i in outputs)]))
        inputs = [i for i, x in enumerate(body.inputs) if x.node in reached or (i < carries and i in outputs)]
        feeding = {i for i in inputs if i < carries}
        if feeding <= outputs:
            return inputs, sorted(outputs)
        outputs |= feeding


def prune_loops(graph: Graph) -> Graph:
    """Drop the carries and ys that nothing uses, such as the history kept for a gradient that nobody took."""
    if all(node.op.name not in LOOPS for node in graph.nodes):
        return graph
    used = {*graph.outputs, *graph.updates.values(), *graph.checks}
    needed: dict[Node, tuple[list[int], list[int]]] = {}
    for node in reversed(graph.nodes):
        if not used.isdisjoint(node.outputs):
            if node.op.name in LOOPS:
                needed[node] = _needed(node, used)
                used.update([node.inputs[0], *(node.inputs[1 + i] for i in needed[node][0])])
            else:
                used.update(node.inputs)
    if not needed:
        return graph
    new = {value: value for value in graph.inputs}
    for node in graph.nodes:
        if Value(node) in new or used.isdisjoint(node.outputs):
            continue
        copy = node.with_inputs([new.get(value, value) for value in node.inputs])
        if node in needed:
            inputs, outputs = needed[node]
            copy = _rebuilt(copy, inputs, [node.attrs["body"].outputs[i] for i in outputs])
            new.update(zip((Value(node, i) for i in outputs), copy.outputs))
        else:
            new.update(zip(node.outputs, copy.outputs))
    updates = {w: new[value] for w, value in graph.updates.items()}
    return Graph(graph.inputs, [new[x] for x in graph.outputs], updates, [new[x] for x in graph.checks])


@matches("scan")
def hoist_summed_products(node: Node) -> Sequence[Value] | None:
    """In a backward loop, a carry that only adds up a @ b, as a weight's gradient does, becomes one product afterwards.

    The factors are stacked. Such a loop reads a history of that order already; any other would grow with its steps.
    """
    if not node.attrs["backward"]:
        return None
    body, steps = node.attrs["body"], node.attrs["capacity"]
    uses = Counter([*body.outputs, *(value for inner in body.nodes for value in inner.inputs)])
    factors: dict[int, tuple[Value, ...]] = {}
    for i, (total, new_total) in enumerate(zip(body.inputs[: node.attrs["carries"]], body.outputs)):
        terms = new_total.node.inputs
        only_adds = new_total.node.op.name == "add" and terms[0] == total and uses[total] + uses[new_total] == 2
        if only_adds and terms[1].node.op.name == "matmul" and len(total.shape) == 2:
            a, b = terms[1].node.inputs
            if b.shape[0] * sum(total.shape) <= 8 * math.prod(total.shape):  # else a step's product is large enough
                factors[i] = make("permute_dims", a, axes=(1, 0)), b
    if not factors:
        return None
    kept = [x for i, x in enumerate(body.outputs) if i not in factors]
    loop = _rebuilt(
        node,
        [i for i in range(len(body.inputs)) if i not in factors],
        kept + [x for pair in factors.values() for x in pair],
    )
    loop.attrs["optimized"] = False
    results, stacks = loop.outputs[: len(kept)], iter(loop.outputs[len(kept) :])
    for i in factors:
        left, right = (make("reshape", x, shape=(steps * x.shape[1], x.shape[2])) for x in (next(stacks), next(stacks)))
        product = make(
            "matmul", make("permute_dims", left, axes=(1, 0)), right, **body.outputs[i].node.inputs[1].node.attrs
        )
        results.insert(i, make("add", node.inputs[1 + i], product))
    return results
