"""Graph: an immutable DAG with inputs, outputs and updates of Variables."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from . import drawing, dtypes
from .errors import TraceError, located
from .lifting import live_placeholders
from .node import INPUT, VARIABLE, Node, Shape, Value, ancestors, constant, leaf, make
from .ops.shapes import as_shape
from .printing import describe
from .tape import GRAD, SYMBOLIC
from .tensor import Operand, Tensor, asarray, conform, value_of
from .variable import Variable

if TYPE_CHECKING:
    import networkx


def placeholder(shape: int | Shape, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """A tensor with no data, to be an input of a `Graph`."""
    if isinstance(shape, tuple | list) and any(size is None or size < 0 for size in shape):
        raise located(ValueError, f"placeholder: shapes are static, so {shape} needs a number for every axis")
    value = leaf(INPUT, as_shape(shape), dtypes.supported(dtype), **({"name": name} if name else {}))
    result = Tensor(value, SYMBOLIC | GRAD * (value.dtype.kind == "f"))
    live_placeholders.add(id(result))
    weakref.finalize(result, live_placeholders.discard, id(result))
    return result


class Graph:
    """Computes `outputs` from the placeholders `inputs` and the current Variables, then applies all `updates` at once.

    `nodes` lists what they depend on, inputs first. `checks` are the values that can raise.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[Variable, Value]
    checks: tuple[Value, ...]
    nodes: tuple[Node, ...]

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Operand], updates: Mapping[Variable, Operand] | None = None
    ) -> None:
        if isinstance(inputs, Tensor) or isinstance(outputs, Tensor):
            raise located(TypeError, "Graph: inputs and outputs are lists, as in Graph([p], [cost])")
        fed = [x._value for x in inputs if isinstance(x, Tensor) and x._flags & SYMBOLIC and x._value.node.op is INPUT]
        if len(set(fed)) != len(inputs):
            raise located(TypeError, "Graph: the inputs must be distinct placeholders, made with gd.placeholder")
        if not all(isinstance(w, Variable) for w in updates or ()):
            raise located(TypeError, "Graph: the keys of updates must be Variables")
        results = [value_of(asarray(x)) for x in outputs]
        written = {w: value_of(conform(new, w, "update")) for w, new in (updates or {}).items()}
        self._set(fed, *_with_fresh_draws(results, written), ())

    @classmethod
    def of_values(
        cls,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        updates: Mapping[Variable, Value] | None = None,
        checks: Iterable[Value] = (),
    ) -> Graph:
        """A graph over values, whose inputs may be any leaves."""
        graph = cls.__new__(cls)
        graph._set(inputs, outputs, updates or {}, checks)
        return graph

    def _set(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        updates: Mapping[Variable, Value],
        checks: Iterable[Value],
    ) -> None:
        nodes = ancestors([*inputs, *outputs, *updates.values(), *checks])
        bound = {value.node for value in inputs}
        for node in nodes:
            if node.op is INPUT and node not in bound:
                raise located(
                    TraceError,
                    f"the graph depends on a {node.types[0]} value from {node.source} that is not among its inputs: "
                    "list that placeholder, or, if it escaped from a compiled function, keep it in a Variable",
                )
        vars(self).update(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            updates=MappingProxyType(dict(updates)),
            checks=tuple(Value(node) for node in nodes if node.may_fail),
            nodes=tuple(nodes),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Graph is immutable; build a new one")

    @property
    def variables(self) -> list[Variable]:
        """The Variables that the graph reads or updates."""
        read = [node.attrs["variable"] for node in self.nodes if node.op is VARIABLE]
        return list(dict.fromkeys([*read, *self.updates]))

    def optimized(self) -> Graph:
        """An equal graph after the rewrites."""
        from .compile.rewrites import optimize

        return optimize(self)

    def compile(self, backend: str | None = None) -> Callable[..., tuple[Tensor, ...]]:
        """A function that takes an array for each input, applies the updates and returns the outputs."""
        from .compile.function import compile_graph

        return compile_graph(self, backend)

    def to_networkx(self) -> networkx.MultiDiGraph:
        """The nodes, with an edge for each use of a value: x * x has two."""
        import networkx

        result = networkx.MultiDiGraph()
        for node in self.nodes:
            result.add_node(node, op=node.op.name, shape=node.types[0].shape, dtype=str(node.types[0].dtype))
            for operand, value in enumerate(node.inputs):
                result.add_edge(value.node, node, operand=operand, output=value.position)
        return result

    def order(self, method: str = "kahn") -> list[Node]:
        """The nodes, each after its inputs: by Kahn's algorithm ("kahn") or depth first from the results ("dfs")."""
        import networkx

        if method == "kahn":
            return list(networkx.topological_sort(self.to_networkx()))
        if method != "dfs":
            raise located(ValueError, f"order: the methods are 'kahn' and 'dfs', not {method!r}")
        needs = networkx.DiGraph()
        needs.add_edges_from(("results", value.node) for value in (*self.outputs, *self.updates.values()))
        needs.add_edges_from(("results", node) for node in self.nodes)
        needs.add_edges_from((node, value.node) for node in self.nodes for value in node.inputs)
        return list(networkx.dfs_postorder_nodes(needs, "results"))[:-1] if self.nodes else []

    def to_dot(self, backend: str | None = None) -> str:
        """Graphviz source for a picture of the graph, with a box around what `backend` fuses into each kernel."""
        return drawing.graph_to_dot(self, backend)

    def draw(self, path: str | os.PathLike[str], backend: str | None = None) -> None:
        """Write that picture, in the format of the file's ending: .svg, .png, .pdf, or .dot for the source."""
        drawing.draw(self.to_dot(backend), path)

    def _repr_svg_(self) -> str | None:
        return drawing.for_notebook(self)

    def __len__(self) -> int:
        return len(self.nodes)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Graph: {len(self.inputs)} inputs, {len(self.outputs)} outputs, {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return describe(self)


def _with_fresh_draws(
    outputs: list[Value], updates: dict[Variable, Value]
) -> tuple[list[Value], dict[Variable, Value]]:
    """Number the draws of each generator and advance it, as tracing does by itself."""
    new: dict[Value, Value] = {}
    counters: dict[Variable, Value] = {}
    for node in ancestors([*outputs, *updates.values()]):
        inputs = [new.get(value, value) for value in node.inputs]
        if node.op.name == "uniform" and inputs[0].node.op is VARIABLE:
            state = inputs[0].node.attrs["variable"]
            inputs = [counters.get(state, inputs[0])]
            counters[state] = make("add", inputs[0], constant(1, state.dtype))
        if tuple(inputs) != node.inputs:
            new.update(zip(node.outputs, node.with_inputs(inputs).outputs))
    return [new.get(value, value) for value in outputs], counters | {w: new.get(v, v) for w, v in updates.items()}
