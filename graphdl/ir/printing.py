"""A graph as text: one line for each op that computes something."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ..node import CONSTANT, VARIABLE, Node, Value

# The types say it, or it is internal.
_NOT_SHOWN = ("body", "shape", "dtype", "optimized", "overlap", "what", "message", "error")


def describe(graph: Any) -> str:
    return "\n".join(_lines(graph, "graph", itertools.count()))


def _lines(graph: Any, title: str, numbers: Iterator[int]) -> list[str]:
    """Constants and Variables appear where they are used, and so does the operand of a broadcast, as in NumPy."""
    state = {w: f"w{i}" for i, w in enumerate(graph.variables)}
    names: dict[Value, str] = {}
    written_out = {*graph.outputs, *graph.updates.values()}
    written_out.update(value for node in graph.nodes if not node.op.signature for value in node.inputs)

    def declare(values: Iterable[Value]) -> str:
        for value in (values := list(values)):
            given = value.node.attrs.get("name")
            names[value] = given if isinstance(given, str) and given.isidentifier() else f"%{next(numbers)}"
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    lines = [f"{title}({declare(graph.inputs)}):"]
    lines += [f"  variable {name}: {w.dtype}{list(w.shape)}" for w, name in state.items()]
    for node in graph.nodes:
        if node.op is VARIABLE:
            names[Value(node)] = state[node.attrs["variable"]]
        elif node.op is CONSTANT:
            names[Value(node)] = _constant(node)
        elif node.op.name == "broadcast_to" and Value(node) not in written_out:
            names[Value(node)] = names[node.inputs[0]]
        elif node.inputs:
            shown = [f"{key}={_attribute(x)}" for key, x in node.attrs.items() if key not in _NOT_SHOWN]
            operands = ", ".join([names[value] for value in node.inputs] + shown)
            lines.append(f"  {declare(node.outputs)} = {node.op}({operands})")
            if "body" in node.attrs:
                lines += [f"    {line}" for line in _lines(node.attrs["body"], "body", numbers)]
    lines += [f"  {state[w]} <- {names[value]}" for w, value in graph.updates.items()]
    return [*lines, f"  return {', '.join(names[value] for value in graph.outputs)}".rstrip()]


def _constant(node: Node) -> str:
    data = node.attrs["value"]
    if data.size == 1:
        return str(data.flat[0])
    return f"[{', '.join(map(str, data))}]" if data.ndim == 1 and data.size <= 6 else f"constant {node.types[0]}"


def _attribute(x: Any) -> str:
    if isinstance(x, range):
        return f"{x.start}:{x.stop if x.stop >= 0 else ''}" + (f":{x.step}" if x.step != 1 else "")
    if isinstance(x, tuple):
        return f"[{', '.join([*map(_attribute, x[:6]), *['...'] * (len(x) > 6)])}]"
    return str(x)
