"""A whole backend in one page: it interprets a graph with the reference kernels, and counts the ops that it runs."""

from collections import Counter
from typing import Any

import numpy as np

from graphdl.backend import Backend, Graph, Node, Program, Value, clock, get_backend

counts: Counter[str] = Counter()


def evaluate(graph: Graph, inputs: list[Any]) -> dict[Value, Any]:
    values = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        if node.op.name != "input":
            values.update(zip(node.outputs, outputs_of(node, [values[x] for x in node.inputs])))
    return values


def outputs_of(node: Node, operands: list[Any]) -> list[Any]:
    if node.op.name == "constant":
        return [node.attrs["value"]]
    if node.op.name == "variable":
        return [node.attrs["variable"].snapshot()]
    counts[node.op.name] += 1
    if node.op.name == "scan":
        return loop(node, *operands)
    result = get_backend("numpy").kernels[node.op.name](*operands, **node.attrs)
    return result if isinstance(result, list) else [result]


def loop(node: Node, length: Any, *operands: Any) -> list[Any]:
    body, split, stop = node.attrs["body"], node.attrs["carries"], node.attrs["carries"] + node.attrs["xs"]
    carries, xs, fixed = list(operands[:split]), operands[split:stop], operands[stop:]
    ys = [np.zeros(shape, dtype) for shape, dtype in node.types[split:]]
    for i in reversed(range(length)) if node.attrs["reverse"] else range(length):
        values = evaluate(body, [*carries, *(x[i] for x in xs), *fixed])
        carries = [values[output] for output in body.outputs[:split]]
        for y, output in zip(ys, body.outputs[split:]):
            y[i] = values[output]
    return carries + ys


class CountingProgram(Program):
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with clock.lock, np.errstate(all="ignore"):
            values = evaluate(self.graph, inputs)  # whatever can fail comes before the first write
            for variable, value in self.graph.updates.items():
                variable.store(np.array(values[value]))
        return [np.array(values[output]) for output in self.graph.outputs]  # copies: a result may be an input


class CountingBackend(Backend):
    def compile(self, graph: Graph) -> Program:
        return CountingProgram(graph)
