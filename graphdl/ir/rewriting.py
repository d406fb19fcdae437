"""Applies rules to a graph until none fits, and merges common subexpressions on the way."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..node import CONSTANT, INPUT, Node, Op, Value, ancestors
from .graph import Graph

Replacement = Callable[[Node], Value | Sequence[Value] | None]
"""Gives what to use in place of a node's outputs, or None to leave it."""


class Rule(NamedTuple):
    """A replacement, and the ops whose nodes it is tried on."""

    fits: Callable[[Op], bool]
    replace: Replacement


def matches(*names: str, where: Callable[[Op], bool] | None = None) -> Callable[[Replacement], Rule]:
    """Make a function a rule for the ops with these names, or for those `where` holds."""
    return functools.partial(Rule, where or (lambda op: op.name in names))


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """`graph` with the rules applied to each node, and to the nodes that they make, until none applies."""
    known: dict[Hashable, Sequence[Value]] = {}

    @functools.cache
    def replacements_for(op: Op) -> list[Replacement]:
        return [rule.replace for rule in rules if rule.fits(op)]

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
        for replace in replacements_for(node.op):
            if (found := replace(node)) is not None:
                values = [found] if isinstance(found, Value) else found
                new = add(ancestors(values, node.serial), {}, node.source)
                return [new.get(value, value) for value in values]
        return node.outputs

    inputs = {x: Value(Node(INPUT, (), {}, [x.type], x.node.source)) for x in graph.inputs}
    new = add(graph.nodes, inputs.copy())
    updates = {w: new[value] for w, value in graph.updates.items() if new[value].node.attrs.get("variable") is not w}
    checks = [new[value] for check in graph.checks for value in check.node.outputs]
    return Graph(list(inputs.values()), [new[value] for value in graph.outputs], updates, checks)


def _identity(node: Node, inputs: list[Value]) -> Hashable:
    if node.op is CONSTANT:
        data = node.attrs["value"]
        return node.types, data.tobytes() if data.size <= 1024 else data.ctypes.data
    return node.op, tuple(inputs), tuple(node.attrs.items())
