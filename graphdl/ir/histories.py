"""What a loop stacks, and what its backward loop then need not compute at every step."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ..node import CONSTANT, INPUT, Node, Type, Value, broadcast, constant, leaf, make, substitute
from .graph import Graph
from .rewriting import matches, rewrite

_ROOM_IN_CARRIES = 4  # what a loop keeps to save time takes at most so many times the memory of its carries


def with_histories(graph: Graph) -> Graph:
    """`graph` with each backward loop reading the products of its forward loop, where it would compute them again."""
    backward = [node for node in graph.nodes if node.op.name == "scan" and node.attrs["backward"]]
    return rewrite(_with_products_kept(graph, backward), [sum_afterwards, stack_once]) if backward else graph


def _with_products_kept(graph: Graph, backward: list[Node]) -> Graph:
    bodies = Counter(node.attrs["body"] for node in backward)
    wanted: dict[Graph, list[Value]] = defaultdict(list)  # by a forward body: its values that become further ys
    taken: dict[Graph, tuple[int, dict[Value, int]]] = {}  # by a backward body: an operand, and positions beside it
    for node in backward:
        history = _history_operand(node)
        if history is None or bodies[node.attrs["body"]] > 1:
            continue
        forward = node.inputs[history].node
        kept, found = wanted[forward.attrs["body"]], _repeated_products(node, forward)
        taken[node.attrs["body"]] = history, {x: len(forward.types) + len(kept) + i for i, x in enumerate(found)}
        kept += found.values()

    @matches("scan")
    def stack_and_read(node: Node) -> Sequence[Value] | None:
        body, operands = node.attrs["body"], list(node.inputs)
        history, positions = taken.get(body, (0, {}))
        if not positions and not wanted.get(body):
            return None
        end = node.attrs["carries"] + node.attrs["xs"]
        operands[1 + end : 1 + end] = [Value(operands[history].node, i) for i in positions.values()]
        new = {x: leaf(INPUT, *x.type) for x in positions}
        inputs = [*body.inputs[:end], *new.values(), *body.inputs[end:]]
        outputs = substitute([*body.outputs, *wanted.get(body, ()), *body.checks], new)
        loop = _scan(node, operands, inputs, outputs, xs=node.attrs["xs"] + len(positions))
        return loop.outputs[: len(node.types)]

    return rewrite(graph, [stack_and_read])


def _scan(like: Node, operands: Sequence[Value], inputs: Sequence[Value], results: list[Value], **attrs: int) -> Node:
    """`results` are the body's outputs and then its checks."""
    count, carries = len(results) - len(like.attrs["body"].checks), like.attrs["carries"]
    body = Graph(inputs, results[:count], checks=results[count:])
    stacks = [Type((like.attrs["capacity"], *y.shape), y.dtype) for y in body.outputs[carries:]]
    types = [x.type for x in body.outputs[:carries]] + stacks
    return Node(like.op, operands, {**like.attrs, "body": body, **attrs}, types, like.source)


def _history_operand(node: Node) -> int | None:
    """The position of its first xs, if a loop that takes the same steps has stacked that."""
    if not node.attrs["xs"] or node.attrs["capacity"] < 2:
        return None
    position = 1 + node.attrs["carries"]
    source, output = node.inputs[position]
    is_stacked = source.op is node.op and output >= source.attrs["carries"]
    return position if is_stacked and source.inputs[0] == node.inputs[0] else None


def _twins(backward: Node, forward: Node) -> dict[Value, Value]:
    """The values of the backward body that the forward body has too, at the same step."""

    def key(node: Node, inputs: Sequence[Value | None]) -> Hashable:
        attrs = node.attrs["value"].tobytes() if node.op is CONSTANT else tuple(node.attrs.items())
        return node.op, node.types, tuple(inputs), attrs

    def by_role(loop: Node) -> list[dict[Value, Value]]:
        pairs, start = list(zip(loop.attrs["body"].inputs, loop.inputs[1:])), loop.attrs["carries"]
        return [dict(pairs[start : start + loop.attrs["xs"]]), dict(pairs[start + loop.attrs["xs"] :])]

    body, carries = forward.attrs["body"], forward.attrs["carries"]
    moving, fixed = ({outer: inner for inner, outer in role.items()} for role in by_role(forward))
    moving.update(zip(forward.outputs[carries:], body.outputs[carries:]))
    roles = zip(by_role(backward), (moving, fixed))
    twins = {inner: known[outer] for own, known in roles for inner, outer in own.items() if outer in known}
    computed = {key(node, node.inputs): node for node in body.nodes if node.op is not INPUT}
    for node in backward.attrs["body"].nodes:
        if twin := computed.get(key(node, [twins.get(x) for x in node.inputs])):
            twins.update(zip(node.outputs, twin.outputs))
    return twins


def _repeated_products(backward: Node, forward: Node) -> dict[Value, Value]:
    """Each with the element-wise ops that alone use it, as long as they fit in memory."""
    twins, body = _twins(backward, forward), backward.attrs["body"]
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in body.nodes:
        for x in node.inputs:
            users[x].append(node)
    # A carry that the backward loop does not read, such as a running total, is not stacked and so earns no room.
    stacks = set(forward.outputs[forward.attrs["carries"] :]).intersection(backward.inputs)
    room, found = _ROOM_IN_CARRIES * sum(map(_bytes, stacks)) // forward.attrs["capacity"], {}
    for x in (Value(node) for node in body.nodes if node.op.name == "matmul" and Value(node) in twins):
        while len(users[x]) == 1 and users[x][0].op.signature and Value(users[x][0]) in twins:
            x = Value(users[x][0])
        if x not in found and _bytes(x) <= room:
            found[x], room = twins[x], room - _bytes(x)
    return found


def _bytes(x: Value) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


@matches("scan")
def stack_once(node: Node) -> Sequence[Value] | None:
    """Ys that are one value of the body."""
    body, carries = node.attrs["body"], node.attrs["carries"]
    ys = list(dict.fromkeys(body.outputs[carries:]))
    if carries + len(ys) == len(body.outputs):
        return None
    loop = _scan(node, node.inputs, body.inputs, [*body.outputs[:carries], *ys, *body.checks])
    return [*loop.outputs[:carries], *(Value(loop, carries + ys.index(y)) for y in body.outputs[carries:])]


@matches("scan")
def sum_afterwards(node: Node) -> Sequence[Value] | None:
    """A backward loop's carry that only adds up sums over the batch, as for a bias, keeps the batch until the end.

    Then no row of the batch needs another within the loop. Far larger terms stay as they are, and never reach memory.
    """
    body = node.attrs["body"]
    uses = Counter([*body.outputs, *(x for inner in body.nodes for x in inner.inputs)])
    for i, (total, new) in enumerate(zip(body.inputs[: node.attrs["carries"]], body.outputs)):
        if new.node.op.name != "add" or new.node.inputs[0] != total or uses[total] + uses[new] != 2:
            continue
        term = new.node.inputs[1].node
        term = term.inputs[0].node if term.op.name == "reshape" else term
        sums_rows = term.op.name == "sum" and term.attrs["axes"] == (0,) and term.inputs[0].shape[1:] == total.shape
        if not sums_rows or not node.attrs["backward"] or not _has_rows_like(node, term.inputs[0]):
            continue
        (rows,), operands, inputs, outputs = term.inputs, list(node.inputs), list(body.inputs), list(body.outputs)
        operands[1 + i], inputs[i] = broadcast(constant(0, rows.dtype), rows.shape), leaf(INPUT, *rows.type)
        outputs[i] = make("add", inputs[i], rows)
        results = _scan(node, operands, inputs, [*outputs, *body.checks]).outputs
        summed = make("reshape", make("sum", results[i], axes=(0,)), shape=total.shape)
        results[i] = make("add", node.inputs[1 + i], summed)
        return results
    return None


def _has_rows_like(loop: Node, rows: Value) -> bool:
    """Whether another carry has these rows too, and is not much narrower."""
    widest = max((_bytes(x) for x in loop.outputs[: loop.attrs["carries"]] if x.shape[:1] == rows.shape[:1]), default=0)
    return _bytes(rows) <= _ROOM_IN_CARRIES * widest
