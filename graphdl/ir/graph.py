"""Graph: an immutable DAG with inputs, outputs and updates of Variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..base.errors import TraceError, located
from ..node import INPUT, VARIABLE, Node, Shape, Value, ancestors
from .printing import describe

if TYPE_CHECKING:
    import networkx


class Storage(Protocol):
    """What graphs and backends know of a Variable, which documents these members."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def device(self) -> str: ...
    def snapshot(self) -> np.ndarray: ...
    def store(self, array: np.ndarray) -> None: ...
    def buffer(self, writable: bool, row_length: int | None = None, device: str = "cpu") -> np.ndarray: ...


class Graph:
    """Computes `outputs` from `inputs` and the current Variables, then applies all `updates` at once.

    `nodes` lists what they depend on, inputs first. `checks` are the values that can raise.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[Storage, Value]
    checks: tuple[Value, ...]
    nodes: tuple[Node, ...]

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        updates: Mapping[Any, Value] = MappingProxyType({}),
        checks: Iterable[Value] = (),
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
    def variables(self) -> list[Storage]:
        """The Variables that the graph reads or updates."""
        read = [node.attrs["variable"] for node in self.nodes if node.op is VARIABLE]
        return list(dict.fromkeys([*read, *self.updates]))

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
        """The nodes, each after its inputs. `method` is "kahn", or "dfs" to go depth first from the results."""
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

    def __len__(self) -> int:
        return len(self.nodes)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Graph: {len(self.inputs)} inputs, {len(self.outputs)} outputs, {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return describe(self)
