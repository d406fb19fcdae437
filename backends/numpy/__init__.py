"""The reference backend: NumPy runs eager ops, and static graphs node by node."""

from graphdl.backend import Backend, Graph, Program

from .kernels import KERNELS
from .program import NumpyProgram


class NumpyBackend(Backend):
    kernels = KERNELS

    def compile(self, graph: Graph) -> Program:
        return NumpyProgram(graph)
