"""Where the operands of a bfloat16 product are rounded. Views move numbers about, so rounding may come before them."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..node import Node, Value, make
from .rewriting import matches

ROUND = "round_to_bfloat16"
_VIEWS = frozenset(["assemble", "broadcast_to", "permute_dims", "reshape", "slice"])


@matches(ROUND)
def round_before_views(node: Node) -> Value | None:
    """A weight and its transpose then share one rounding, and the patches of an image stay a view."""
    (x,) = node.inputs
    if x.node.op is node.op:
        return x
    views, sources = _traced_back(x)
    if not views or sum(math.prod(source.shape) for source in sources) > math.prod(x.shape):
        return None
    return _with_sources(x, lambda source: make(ROUND, source))


def unrounded(x: Value) -> Value:
    """An operand of a bfloat16 product as it was before, for a backend that rounds it on its own way."""
    return _with_sources(x, lambda source: source.node.inputs[0] if source.node.op.name == ROUND else source)


def _traced_back(x: Value) -> tuple[list[Node], set[Value]]:
    """The views that lead to `x`, in order, and the values that they show."""
    views: set[Node] = set()
    sources, pending = set(), [x]
    while pending:
        value = pending.pop()
        if value.node.op.name not in _VIEWS or value.node.attrs.get("overlap"):
            sources.add(value)
        elif value.node not in views:
            views.add(value.node)
            pending += value.node.inputs
    return sorted(views, key=lambda node: node.serial), sources


def _with_sources(x: Value, replace: Callable[[Value], Value]) -> Value:
    views, sources = _traced_back(x)
    new = {source: replace(source) for source in sorted(sources, key=lambda value: (value.node.serial, value.position))}
    for node in views:
        new[Value(node)] = Value(node.with_inputs([new[value] for value in node.inputs]))
    return new[x]
