"""Runs a graph node by node."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from graphdl.backend import CONSTANT, INPUT, VARIABLE, Graph, Node, Program, Value, accelerators, clock

from .kernels import KERNELS


def evaluate(node: Node, operands: list[Any], kernels: Mapping[str, Callable[..., Any]] = KERNELS) -> list[Any]:
    """The outputs of one node. An error names the line that made it."""
    try:
        result = kernels[node.op.name](*operands, **node.attrs)
    except (IndexError, ValueError) as error:
        raise node.op.failure(error, node.source) from None
    return result if type(result) is list else [result]


class NumpyProgram(Program):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._stateful = bool(graph.variables)
        self._bodies = {node: NumpyProgram(node.attrs["body"]) for node in graph.nodes if node.op.name == "scan"}
        last_use = {value: node for node in graph.nodes for value in node.inputs}
        for value in (*graph.outputs, *graph.updates.values()):
            last_use.pop(value, None)
        self._released: dict[Node, list[Value]] = {}
        for value, node in last_use.items():
            self._released.setdefault(node, []).append(value)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with clock.lock if self._stateful else nullcontext(), np.errstate(all="ignore"):
            for variable in self.graph.variables if accelerators else ():
                variable.buffer(writable=False)  # brings it to the CPU, or refuses
            # Views of the inputs may end up in results and Variables, so they must not be the caller's arrays.
            values = self._evaluate([x.copy() for x in inputs])
            for variable, value in self.graph.updates.items():
                variable.store(values[value])
        return [values[value] for value in self.graph.outputs]

    def _evaluate(self, inputs: list[Any]) -> dict[Value, Any]:
        values = dict(zip(self.graph.inputs, inputs))
        for node in self.graph.nodes:
            if node.op is CONSTANT:
                values[Value(node)] = node.attrs["value"]
            elif node.op is VARIABLE:
                values[Value(node)] = node.attrs["variable"].snapshot()
            elif node.op is not INPUT:
                operands = [values[value] for value in node.inputs]
                results = self._loop(node, *operands) if node in self._bodies else evaluate(node, operands)
                values.update(zip(node.outputs, results))
                for value in self._released.get(node, ()):
                    del values[value]
        return values

    def _loop(self, node: Node, length: Any, *operands: Any) -> list[Any]:
        body, count, moving = self._bodies[node], node.attrs["carries"], node.attrs["carries"] + node.attrs["xs"]
        carries, ys = list(operands[:count]), [np.zeros(*kind) for kind in node.types[count:]]
        for i in range(int(length))[:: -1 if node.attrs["reverse"] else 1]:
            values = body._evaluate([*carries, *(x[i] for x in operands[count:moving]), *operands[moving:]])
            results = [values[value] for value in body.graph.outputs]
            carries = results[:count]
            for stack, y in zip(ys, results[count:]):
                stack[i] = y
        return carries + ys
