"""Rewrites that keep every result, NaN and infinity included. `RULES` lists them in the order tried.

Dead code needs no rule, since a Graph holds only what its results depend on; `rewrite` merges common subexpressions.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..backend import eager_backend
from ..graph import Graph
from ..node import CONSTANT, INPUT, Node, Value, ancestors, broadcast, constant, make
from ..state import modes
from .loop_rewrites import hoist_summed_products, prune_loops

Rule = Callable[[Node], Value | Sequence[Value] | None]
"""Gives what to use in place of a node's outputs, or None to leave it."""


def optimize(graph: Graph) -> Graph:
    return rewrite(prune_loops(graph), RULES)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """`graph` with the rules applied to each node, and to the nodes that they make, until none applies."""
    known: dict[Hashable, Sequence[Value]] = {}

    def add(nodes: Sequence[Node], new: dict[Value, Value], source: str | None = None) -> dict[Value, Value]:
        for old in nodes:
            if Value(old) not in new:
                inputs = [new.get(value, value) for value in old.inputs]
                key = _identity(old, inputs)
                if key not in known:
                    known[key] = simplest(Node(old.op, inputs, old.attrs, old.types, source or old.source))
                new.update(zip(old.outputs, known[key]))
        return new

    def simplest(node: Node) -> Sequence[Value]:
        for rule in rules:
            if (found := rule(node)) is not None:
                values = [found] if isinstance(found, Value) else found
                new = add(ancestors(values, node.serial), {}, node.source)
                return [new.get(value, value) for value in values]
        return node.outputs

    inputs = {x: Value(Node(INPUT, (), {}, [x.type], x.node.source)) for x in graph.inputs}
    new = add(graph.nodes, inputs.copy())
    updates = {w: new[value] for w, value in graph.updates.items() if new[value].node.attrs.get("variable") is not w}
    checks = [new[value] for check in graph.checks for value in check.node.outputs]
    return Graph.of_values(list(inputs.values()), [new[value] for value in graph.outputs], updates, checks)


def _identity(node: Node, inputs: list[Value]) -> Hashable:
    if node.op is CONSTANT:
        data = node.attrs["value"]
        return node.types, data.tobytes() if data.size <= 1024 else data.ctypes.data
    return node.op, tuple(inputs), tuple(node.attrs.items())


def _unbroadcast(value: Value) -> Value:
    return value.node.inputs[0] if value.node.op.name == "broadcast_to" else value


def scalar_of(value: Value) -> Any:
    """The number that fills `value`, if it is such a constant; else None."""
    node = _unbroadcast(value).node
    return node.attrs["value"].item() if node.op is CONSTANT and node.attrs["value"].size == 1 else None


def fold_constants(node: Node) -> Sequence[Value] | None:
    """Compute now what depends on constants alone, unless the result would be much larger than they are."""
    if (
        not node.inputs
        or node.op.name in ("broadcast_to", "scan")
        or any(x.node.op is not CONSTANT for x in node.inputs)
    ):
        return None
    arrays = [x.node.attrs["value"] for x in node.inputs]
    if math.prod(node.types[0].shape) > max(1024, *(x.size for x in arrays)):
        return None
    try:
        result = modes.quiet.run(eager_backend("cpu").kernels[node.op.name], *arrays, **node.attrs)
    except (IndexError, ValueError):
        return None  # the error belongs to the call
    return [constant(x) for x in (result if isinstance(result, list) else [result])]


def drop_no_ops(node: Node) -> Value | None:
    """Casts, views and reductions that change nothing."""
    name = node.op.name
    if name in ("astype", "reshape", "broadcast_to", "sum", "max", "min") and node.inputs[0].type == node.types[0]:
        return node.inputs[0]
    if name == "permute_dims" and list(node.attrs["axes"]) == sorted(node.attrs["axes"]):
        return node.inputs[0]
    if name in ("negative", "bitwise_invert") and node.inputs[0].node.op is node.op:
        return node.inputs[0].node.inputs[0]
    return None


def merge_views(node: Node) -> Value | None:
    """Two views of a kind as one, and any view of a single number as a broadcast."""
    name = node.op.name
    if name not in ("reshape", "broadcast_to", "permute_dims", "slice"):
        return None
    inner, shape = node.inputs[0].node, node.types[0].shape
    if inner.op is node.op and name in ("reshape", "broadcast_to"):
        return make(name, inner.inputs[0], shape=shape)
    if inner.op is node.op and name == "permute_dims":
        return make(name, inner.inputs[0], axes=tuple(inner.attrs["axes"][axis] for axis in node.attrs["axes"]))
    if inner.op.name == "broadcast_to" and math.prod(inner.inputs[0].shape) == 1:
        return broadcast(make("reshape", inner.inputs[0], shape=()), shape)
    return None


def compute_before_broadcast(node: Node) -> Value | None:
    """An element-wise op on operands that are all broadcast works on the smaller shape."""
    shape = node.types[0].shape
    if not node.op.signature or not math.prod(shape):
        return None
    cores = [_unbroadcast(x) for x in node.inputs]
    if any(core.shape == shape for core in cores):
        return None
    small = np.broadcast_shapes(*(core.shape for core in cores))
    if math.prod(small) == math.prod(shape):
        return None
    return broadcast(make(node.op.name, *(broadcast(core, small) for core in cores), **node.attrs), shape)


def drop_neutral_operands(node: Node) -> Value | None:
    """x * 1, x / 1, x - 0 and a constant condition. Not x * 0 (think of NaN), nor float x + 0 (of -0.0)."""
    name = node.op.name
    if name == "where" and (condition := scalar_of(node.inputs[0])) is not None:
        return node.inputs[1 if condition else 2]
    if name not in ("multiply", "divide", "add", "subtract", "pow"):
        return None
    for x, other in (node.inputs, node.inputs[::-1])[: 2 if name in ("multiply", "add") else 1]:
        number = scalar_of(other)
        if name in ("add", "subtract"):
            if number == 0 and (x.dtype.kind != "f" or (math.copysign(1, number) < 0) == (name == "add")):
                return x
        elif number == 1:
            return x
    return None


def plain_products(node: Node) -> Value | None:
    """`chain` as a product where one side is a constant that makes them equal, and x ** 2 as x * x."""
    if node.op.name == "chain":
        g, derivative = map(scalar_of, node.inputs)
        if g or (derivative is not None and 0 < derivative < math.inf):
            return make("multiply", *node.inputs)
    if node.op.name == "pow" and scalar_of(node.inputs[1]) == 2:
        return make("multiply", node.inputs[0], node.inputs[0])
    return None


def transpose_operands_of_products(node: Node) -> Value | None:
    """(a @ b).T as b.T @ a.T, so that the gradient of a transposed weight has the weight's layout."""
    if node.op.name != "permute_dims" or node.attrs["axes"] != (1, 0) or node.inputs[0].node.op.name != "matmul":
        return None
    a, b = node.inputs[0].node.inputs
    if a.node.op is not node.op:
        return None  # not a weight gradient, so the product is probably needed as it is too
    return make("matmul", make("permute_dims", b, axes=(1, 0)), make("permute_dims", a, axes=(1, 0)))


def scatter_onto_the_sum(node: Node) -> Value | None:
    """x + (zeros with some rows added) as x with those rows added, which a loop can do in place."""
    if node.op.name != "add":
        return None
    x, rows = node.inputs[0], node.inputs[1].node
    if rows.op.name != "scatter" or not rows.attrs["add"] or scalar_of(rows.inputs[0]) != 0 or x.node.op is not INPUT:
        return None
    return make("scatter", x, *rows.inputs[1:], add=True)


def optimize_loop_bodies(node: Node) -> Sequence[Value] | None:
    if node.op.name != "scan" or node.attrs.get("optimized"):
        return None
    attrs = {**node.attrs, "body": optimize(node.attrs["body"]), "optimized": True}
    return Node(node.op, node.inputs, attrs, node.types, node.source).outputs


RULES: list[Rule] = [
    drop_no_ops,
    fold_constants,
    merge_views,
    compute_before_broadcast,
    drop_neutral_operands,
    plain_products,
    transpose_operands_of_products,
    scatter_onto_the_sum,
    optimize_loop_bodies,
    hoist_summed_products,
]
