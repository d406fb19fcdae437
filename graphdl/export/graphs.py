"""The versions of a graph as one ONNX graph. The body of a loop is such a graph too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import located
from ..ir.graph import Graph
from ..ir.loops import LOOPS
from ..ir.rewrites import scalar_of
from ..node import CONSTANT, INPUT, VARIABLE, Value
from .operators import CONVERTERS, REFUSALS, convert
from .writer import NoFormula, Versions, Writer


class ExportError(ValueError):
    """A function does something that an ONNX file cannot hold."""


def refusal(message: str, source: str | None = None) -> ExportError:
    return located(ExportError, f"export_onnx: {message}", source)


def how_to_fix(names: Sequence[str]) -> str:
    """The arguments that give these free axes the example's size."""
    ways = ["pass free_batch=False" if name == "batch" else f"leave {name!r} out of free_axes" for name in names]
    return " or ".join(ways)


def check_exportable(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op.name in LOOPS:
            check_exportable(node.attrs["body"])
        elif node.inputs and node.op.name not in CONVERTERS:
            reason = REFUSALS.get(node.op.name, "it has no ONNX form")
            raise refusal(f"the op `{node.op}` cannot be exported: {reason}", node.source)
    if graph.updates:
        raise refusal("the function assigns to a Variable; export one that only predicts")


def declared(name: str, dtype: Any, shape: Sequence[int | str | None]) -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def write(w: Writer, graphs: Sequence[Graph], inputs: Sequence[str]) -> list[str]:
    """Write the nodes, and give the names of the outputs."""
    names = dict(zip(graphs[0].inputs, inputs))
    for versions in zip(*(graph.nodes for graph in graphs)):
        node = versions[0]
        try:
            if node.op is not INPUT:
                names.update(zip(node.outputs, _write_node(w, versions, [names[value] for value in node.inputs])))
        except ExportError:
            raise
        except NoFormula:
            what, advice = f"`{node.op}`", "Strides, pooling and diagonals along a free axis do that"
            if node.op is CONSTANT:
                what, advice = f"a constant {node.types[0]}", "Compute a table from gd.arange, or slice a Variable"
            message = f"{what} depends on a free size in a way that cannot be exported. {advice}"
            raise refusal(f"{message}; to fix the size, {how_to_fix(list(w.sizes))}", node.source) from None
        except ValueError as error:
            raise refusal(f"`{node.op}` {error}", node.source) from None
    return [names[value] for value in graphs[0].outputs]


def _write_node(w: Writer, versions: Versions, operands: list[str]) -> list[str]:
    node = versions[0]
    if node.op is VARIABLE:
        return [w.constant(node.attrs["variable"].numpy())]
    if node.op is CONSTANT:
        return [w.growing([version.attrs["value"] for version in versions])]
    return _loop(w, versions, *operands) if node.op.name in LOOPS else [convert(w, versions, operands)]


def _loop(w: Writer, versions: Versions, steps: str, *operands: str) -> list[str]:
    """An ONNX Loop, whose first carry counts the steps that were taken."""
    node, carries = versions[0], versions[0].attrs["carries"]
    going = _goes_on(w, versions, operands)
    outputs = [w.new_name() for _ in range(1 + len(node.types))]
    body = _body(w, versions, steps, operands[carries:])
    taken, *results = w.several("Loop", [steps, going, w.integers(0), *operands[:carries]], outputs, body=body)
    for i in range(carries, len(results)):
        results[i] = _all_rows(w, versions, i, results[i], taken)
    return results


def _goes_on(w: Writer, versions: Versions, carries: Sequence[str]) -> str:
    return w.op("Reshape", carries[0], w.integers([])) if versions[0].op.name == "while" else w.constant(True)


def _body(w: Writer, versions: Versions, steps: str, outside: Sequence[str]) -> Any:
    """It reads the xs and the captured values, which are `outside`, by their names in the graph around it."""
    from onnx import helper

    attrs, bodies = versions[0].attrs, [node.attrs["body"] for node in versions]
    step, going, taken, *carries = (w.new_name() for _ in range(3 + attrs["carries"]))
    nodes: list[Any] = []
    with w.writing_to(nodes):
        next_taken = w.op("Add", taken, w.integers(1))
        row = w.op("Sub", steps, next_taken) if attrs["reverse"] else taken
        items = [w.op("Gather", x, row) for x in outside[: attrs["xs"]]]
        results = write(w, bodies, [*carries, *items, *outside[attrs["xs"] :]])
        next_going, *results = (w.op("Identity", x) for x in [_goes_on(w, versions, results), *results])

    def typed(name: str, values: Sequence[Value]) -> Any:
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in values))]
        return declared(name, values[0].dtype, shape)

    values = list(zip(*(body.outputs for body in bodies)))
    inputs = [declared(step, np.int64, []), declared(going, bool, []), declared(taken, np.int64, [])]
    outputs = [declared(next_going, bool, []), declared(next_taken, np.int64, [])]
    inputs += map(typed, carries, values)
    outputs += map(typed, results, values)
    return helper.make_graph(nodes, w.new_name(), inputs, outputs)


def _all_rows(w: Writer, versions: Versions, position: int, rows: str, taken: str) -> str:
    """What the steps gave, in the order of the xs, with zeros for the steps that were not taken."""
    node, first = versions[0], w.integers([0])
    shapes = [version.types[position].shape for version in versions]
    is_full = node.op.name == "scan" and all(scalar_of(x.inputs[0]) == x.attrs["capacity"] > 0 for x in versions)

    def shape_with(count: str) -> str:
        return w.op("Concat", w.op("Unsqueeze", count, first), w.numbers([shape[1:] for shape in shapes]), axis=0)

    if not is_full:  # a loop of no steps cannot know the shape of a row
        rows = w.op("Reshape", rows, shape_with(taken), allowzero=1)
    if node.attrs["reverse"]:
        rows = w.op("Slice", rows, w.integers([-1]), w.integers([-(2**62)]), first, w.integers([-1]))
    if is_full:
        return rows
    missing = shape_with(w.op("Sub", w.numbers([shape[0] for shape in shapes]), taken))
    return w.op("Concat", rows, w.op("Expand", w.constant(0, node.types[position].dtype), missing), axis=0)
