"""Rewrites of `scan` nodes.

A scan's inputs are its length, carries, xs and captured values; its body takes all but the length. Its outputs, like
its body's, are the carries and then the ys.
"""

from collections import Counter
from collections.abc import Sequence

from ..graph import Graph
from ..node import Node, Value, ancestors, make, make_node


def _rebuilt(node: Node, kept_inputs: Sequence[int], outputs: Sequence[Value]) -> Node:
    """`node` with some of its body's inputs and new outputs of its body."""
    body, carries, xs = node.attrs["body"], node.attrs["carries"], node.attrs["xs"]
    attrs = {
        **node.attrs,
        "body": Graph.of_values([body.inputs[i] for i in kept_inputs], outputs, checks=body.checks),
        "carries": sum(i < carries for i in kept_inputs),
        "xs": sum(carries <= i < carries + xs for i in kept_inputs),
    }
    return make_node("scan", node.inputs[0], *(node.inputs[1 + i] for i in kept_inputs), source=node.source, **attrs)


def _needed(node: Node, used: set[Value]) -> tuple[list[int], list[int]]:
    """The positions of the body's inputs and outputs that the used outputs of the scan depend on."""
    body, carries = node.attrs["body"], node.attrs["carries"]
    outputs = {value.position for value in node.outputs if value in used}
    while True:
        reached = set(ancestors([*body.checks, *(body.outputs[i] for i in outputs)]))
        inputs = [i for i, x in enumerate(body.inputs) if x.node in reached or (i < carries and i in outputs)]
        feeding = {i for i in inputs if i < carries}
        if feeding <= outputs:
            return inputs, sorted(outputs)
        outputs |= feeding


def prune_loops(graph: Graph) -> Graph:
    """Drop the carries and ys that nothing uses, such as the history kept for a gradient that nobody took."""
    used = {*graph.outputs, *graph.updates.values(), *graph.checks}
    needed: dict[Node, tuple[list[int], list[int]]] = {}
    for node in reversed(graph.nodes):
        if not used.isdisjoint(node.outputs):
            if node.op.name == "scan":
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
    return Graph.of_values(graph.inputs, [new[x] for x in graph.outputs], updates, [new[x] for x in graph.checks])


def hoist_summed_products(node: Node) -> Sequence[Value] | None:
    """A carry that only adds up a @ b over the steps, as a weight's gradient does, becomes one product afterwards."""
    if node.op.name != "scan" or node.attrs["capacity"] is None:
        return None
    body, steps = node.attrs["body"], node.attrs["capacity"]
    uses = Counter([*body.outputs, *(value for inner in body.nodes for value in inner.inputs)])
    for i, (total, new_total) in enumerate(zip(body.inputs[: node.attrs["carries"]], body.outputs)):
        terms = new_total.node.inputs
        if new_total.node.op.name != "add" or terms[0] != total or uses[total] + uses[new_total] > 2:
            continue
        if terms[1].node.op.name != "matmul" or len(total.shape) != 2:
            continue
        a, b = terms[1].node.inputs
        (rows, inner), columns = a.shape, b.shape[1]
        # Stacking the factors must not cost much more memory than the history that the loop reads already.
        if inner * (rows + columns) > 8 * rows * columns:
            continue
        outputs = [*body.outputs[:i], *body.outputs[i + 1 :], make("permute_dims", a, axes=(1, 0)), b]
        loop = _rebuilt(node, [j for j in range(len(body.inputs)) if j != i], outputs)
        loop.attrs["optimized"] = False
        *others, lefts, rights = loop.outputs
        left = make("permute_dims", make("reshape", lefts, shape=(steps * inner, rows)), axes=(1, 0))
        product = make("matmul", left, make("reshape", rights, shape=(steps * inner, columns)))
        return [*others[:i], make("add", node.inputs[1 + i], product), *others[i:]]
    return None
