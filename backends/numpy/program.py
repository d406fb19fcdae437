"""Runs a graph node by node."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from graphdl.backend import (
    CONSTANT,
    INPUT,
    VARIABLE,
    Graph,
    Node,
    Program,
    Value,
    accelerators,
    in_turn,
    interrupt_listener,
    uninterrupted,
)

from .kernels import KERNELS


def evaluate(node: Node, operands: list[Any], kernels: Mapping[str, Callable[..., Any]] = KERNELS) -> list[Any]:
    """The outputs of one node. An error names the line that made it."""
    try:
        result = kernels[node.op.name](*operands, **node.attrs)
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise node.op.failure(error, node.source) from None
    return result if type(result) is list else [result]


class NumpyProgram(Program):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._stateful = bool(graph.variables)
        self._bodies = {node: NumpyProgram(node.attrs["body"]) for node in graph.nodes if "body" in node.attrs}
        last_use = {value: node for node in graph.nodes for value in node.inputs}
        for value in (*graph.outputs, *graph.updates.values()):
            last_use.pop(value, None)
        self._released: dict[Node, list[Value]] = {}
        for value, node in last_use.items():
            self._released.setdefault(node, []).append(value)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._run(inputs, hear=lambda: None)

    def run_step(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._run(inputs, interrupt_listener()) if self._bodies else self.run(inputs)

    def _run(self, inputs: list[np.ndarray], hear: Callable[[], None]) -> list[np.ndarray]:
        """Loops call `hear` at every step, for a Ctrl-C that is being held back."""
        return in_turn(self.claim, self._apply, inputs, hear) if self._stateful else self._apply(inputs, hear)

    def _apply(self, inputs: list[np.ndarray], hear: Callable[[], None]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            for variable in self.graph.variables if accelerators else ():
                variable.buffer(writable=False)  # brings it to the CPU, or refuses
            # Views of the inputs may end up in results and Variables, so they must not be the caller's arrays.
            values = self._evaluate([x.copy() for x in inputs], hear)
            with uninterrupted() if self.graph.updates else nullcontext():
                for variable, value in self.graph.updates.items():
                    variable.store(values[value])
        return [values[value] for value in self.graph.outputs]

    def _evaluate(self, inputs: list[Any], hear: Callable[[], None]) -> dict[Value, Any]:
        values = dict(zip(self.graph.inputs, inputs))
        for node in self.graph.nodes:
            if node.op is CONSTANT:
                values[Value(node)] = node.attrs["value"]
            elif node.op is VARIABLE:
                values[Value(node)] = node.attrs["variable"].snapshot()
            elif node.op is not INPUT:
                operands = [values[value] for value in node.inputs]
                if node in self._bodies:
                    results = self._bodies[node]._loop(node.attrs, node.op.name == "while", hear, *operands)
                else:
                    results = evaluate(node, operands)
                values.update(zip(node.outputs, results))
                for value in self._released.get(node, ()):
                    del values[value]
        return values

    def _loop(self, attrs: dict[str, Any], stops: bool, hear: Callable[[], None], length: Any, *operands: Any) -> list:
        """Run this program as the body of a loop."""
        count = attrs["carries"]
        moving = count + attrs["xs"]
        carries, xs, fixed = list(operands[:count]), operands[count:moving], operands[moving:]
        ys = [np.zeros((attrs["capacity"], *y.shape), y.dtype) for y in self.graph.outputs[count:]]
        steps = range(int(length))
        for i in reversed(steps) if attrs["reverse"] else steps:
            if stops and not carries[0]:
                break
            hear()
            values = self._evaluate([*carries, *(x[i] for x in xs), *fixed], hear)
            results = [values[value] for value in self.graph.outputs]
            carries = results[:count]
            for stack, y in zip(ys, results[count:]):
                stack[i] = y
        return carries + ys


def run_while(*operands: Any, **attrs: Any) -> list[Any]:
    """The `while` op as a kernel, for backends that leave it to the reference."""
    return NumpyProgram(attrs["body"])._loop(attrs, True, interrupt_listener(), *operands)
