"""The native backend: fused kernels as vectorised, threaded machine code, generated through llvmlite."""

from collections.abc import Callable, Sequence

import numpy as np

from graphdl.backend import Backend, Graph, Node, Profile, Program

from ..lowering import Launch, Parts, all_steps, lower
from .adaptive import AdaptiveProgram
from .bfloat16 import with_pairs
from .flat import FlatFunction, on_rows
from .jit import generate
from .profiler import Profiler
from .program import NativeProgram
from .target import Target, host_target


class LLVMBackend(Backend):
    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()

    def compile(self, graph: Graph) -> Program:
        native = NativeProgram(with_pairs(graph, self.target), self.target)
        return AdaptiveProgram(native) if native.general_kernels else native

    def elementwise(self, graph: Graph) -> Callable[..., Sequence[np.ndarray]]:
        return FlatFunction(graph, self.target).__call__

    def elementwise_into(self, graph: Graph, by_rows: bool = False) -> Callable[[tuple[np.ndarray, ...], int], tuple]:
        return on_rows(graph, self.target) if by_rows else FlatFunction(graph, self.target).call_for

    def kernels_of(self, graph: Graph) -> tuple[Graph, list[list[Node]]]:
        plan = lower(with_pairs(graph, self.target))
        steps = [inner for step in plan.steps for inner in (step.body if isinstance(step, Parts) else [step])]
        return plan.graph, [step.nodes for step in steps if isinstance(step, Launch)]

    def code(self, graph: Graph) -> str:
        plan = lower(with_pairs(graph, self.target))
        launches = [step for step in all_steps(plan.steps) if isinstance(step, Launch)]
        return str(generate(dict.fromkeys(step.kernel for step in launches), self.target))

    def profile(self, graph: Graph, inputs: list[np.ndarray], seconds: float) -> Profile:
        return Profiler(with_pairs(graph, self.target), self.target, exact=True).measure(inputs, seconds)
