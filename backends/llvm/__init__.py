"""The native backend: fused kernels as vectorised, threaded machine code, generated through llvmlite."""

from graphdl.backend import Backend, Program
from graphdl.graph import Graph

from .program import NativeProgram
from .target import Target, host_target


class LLVMBackend(Backend):
    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()

    def compile(self, graph: Graph) -> Program:
        return NativeProgram(graph, self.target)
