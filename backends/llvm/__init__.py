"""The native backend: fused kernels as vectorised, threaded machine code, generated through llvmlite."""

import numpy as np

from graphdl.backend import Backend, Program
from graphdl.graph import Graph
from graphdl.profile import Profile

from .profiler import Profiler
from .program import NativeProgram
from .target import Target, host_target


class LLVMBackend(Backend):
    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()

    def compile(self, graph: Graph) -> Program:
        return NativeProgram(graph, self.target)

    def profile(self, graph: Graph, inputs: list[np.ndarray], seconds: float) -> Profile:
        return Profiler(graph, self.target).measure(inputs, seconds)
