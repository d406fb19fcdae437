"""Pictures of static and dynamic graphs, through Graphviz."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Sequence
from typing import Any

from ..autodiff.walk import Tape
from ..base.errors import located
from ..base.files import write_atomically
from ..base.source import BACKWARD_MARK
from ..core import Record, Tensor, Variable, modes, slot
from ..devices.claims import backend_for, claims_of
from ..devices.discovery import get_backend
from ..ir.graph import Graph
from ..node import CONSTANT, INPUT, VARIABLE, Node, Type, Value

MAX_NODES = 2000
"""Graphviz takes minutes to lay out more, and nobody could read them."""

_COLOURS = {"input": "#dbeafe", "state": "#dcfce7", "forward": "#ffffff", "backward": "#fee2e2", "result": "#fef9c3"}


def _quoted(*lines: str) -> str:
    """Lines as one DOT string. Whatever they hold stays text."""

    def escaped(line: str) -> str:
        visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        return visible.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, lines)) + '"'


class _Dot:
    def __init__(self) -> None:
        self._lines = [
            "digraph {",
            'graph [fontname="Helvetica", fontsize=9, ranksep=0.25, nodesep=0.2, labeljust=l]',
            'node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", height=0, width=0]',
            'edge [color="#64748b", arrowsize=0.6]',
        ]
        self._names: dict[Any, str] = {}

    def node(self, key: Any, kind: str, *label: str) -> None:
        if len(self._names) == MAX_NODES:
            raise located(ValueError, f"a picture holds at most {MAX_NODES} nodes; draw a smaller part, or print it")
        self._names[key] = f"n{len(self._names)}"
        self._lines.append(f'{self._names[key]} [label={_quoted(*label)}, fillcolor="{_COLOURS[kind]}"]')

    def edge(self, source: Any, target: Any) -> None:
        if source in self._names:
            self._lines.append(f"{self._names[source]} -> {self._names[target]}")

    def box(self, number: int, keys: Sequence[Any]) -> None:
        if members := [self._names[key] for key in keys if key in self._names]:
            style = f'label="kernel {number}"; style="rounded,dashed"; color="#7c3aed"; fontcolor="#7c3aed"'
            self._lines.append(f"subgraph cluster{number} {{ {style}; {'; '.join(members)} }}")

    def __str__(self) -> str:
        return "\n".join([*self._lines, "}"])


def _origin(value: Value) -> Node:
    """The node behind any broadcasts, which the picture leaves out."""
    while value.node.op.name == "broadcast_to":
        value = value.node.inputs[0]
    return value.node


def _number(node: Node) -> str | None:
    return f"{node.attrs['value'].item():.4g}" if node.op is CONSTANT and node.attrs["value"].size == 1 else None


def graph_to_dot(graph: Graph, backend: str | None) -> str:
    names = [value.node.attrs.get("name", f"input {i}") for i, value in enumerate(graph.inputs)]
    graph, kernels = get_backend(backend or backend_for(claims_of(graph.variables), None, modes.device)).kernels_of(
        graph
    )
    dot, state = _Dot(), {w: f"w{i}" for i, w in enumerate(graph.variables)}
    positions = {value.node: i for i, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        types = ", ".join(map(str, node.types))
        if node.op is INPUT:
            dot.node(node, "input", str(names[positions[node]]), types)
        elif node.op is VARIABLE:
            dot.node(node, "state", state[node.attrs["variable"]], types)
        elif node.op.name != "broadcast_to" and _number(node) is None:
            numbers = [_number(_origin(value)) for value in node.inputs]
            shown = f"({', '.join(number or '·' for number in numbers)})" if any(numbers) else ""
            dot.node(node, "backward" if node.source.endswith(BACKWARD_MARK) else "forward", f"{node.op}{shown}", types)
            for value in node.inputs:
                dot.edge(_origin(value), node)
    ends = [("result", f"output {i}", value) for i, value in enumerate(graph.outputs)]
    ends += [("state", f"new {state[w]}", value) for w, value in graph.updates.items()]
    for kind, name, value in ends:
        dot.node(name, kind, name, *filter(None, [_number(_origin(value))]))
        dot.edge(_origin(value), name)
    for number, nodes in enumerate(kernels):
        dot.box(number, nodes)
    return str(dot)


def tape_to_dot(x: Tensor) -> str:
    """The ops that `x.backward()` would go through, and the leaves where it would end."""
    dot = _Dot()
    tape = Tape([x])
    for key, leaf in tape.leaves.items():
        is_variable = isinstance(key, Variable)
        dot.node(key, "state" if is_variable else "input", "Variable" if is_variable else "leaf", _type(leaf))
    for entry in tape.records:
        dot.node(entry, "forward", entry.op.name, ", ".join(map(_type, entry.results)))
        for i, operand in enumerate(entry.inputs):
            if isinstance(operand, Tensor) and operand.requires_grad:
                dot.edge(_maker(operand), entry)
            else:
                dot.node((entry, i), "input", _type(operand) if isinstance(operand, Tensor) else f"{operand:.4g}")
                dot.edge((entry, i), entry)
    dot.node("result", "result", "result", _type(x))
    dot.edge(_maker(x), "result")
    return str(dot)


def _maker(x: Tensor) -> Any:
    return x._origin if type(x._origin) is Record else slot(x)


def _type(x: Any) -> str:
    return str(Type(x.shape, x.dtype))


def render(dot: str, kind: str) -> bytes:
    """The picture in a format that Graphviz knows, such as "svg", "png" or "pdf"."""
    import graphviz

    return graphviz.pipe("dot", kind, dot.encode())


def for_notebook(graph: Graph) -> str | None:
    """SVG; or None, for the notebook to show text, if the graph is large or Graphviz is missing."""
    if len(graph) > MAX_NODES // 4 or not (shutil.which("dot") and importlib.util.find_spec("graphviz")):
        return None
    return render(graph_to_dot(graph, None), "svg").decode()


def draw(dot: str, path: str | os.PathLike[str]) -> None:
    """Write the picture in the format that the file's ending names. ".dot" needs no Graphviz."""
    kind = os.path.splitext(path)[1][1:].lower()
    write_atomically(path, dot.encode() if kind == "dot" else render(dot, kind))
