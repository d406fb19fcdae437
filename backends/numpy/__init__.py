"""The reference backend: NumPy runs eager ops, and static graphs node by node."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphdl.backend import Backend, Graph, Program

from .kernels import KERNELS
from .prepared import prepare
from .program import NumpyProgram, run_while


class NumpyBackend(Backend):
    kernels = KERNELS | {"while": run_while}

    def __init__(self) -> None:
        # Until glibc has seen a large block freed, it gives the system back what each step frees, and the next step
        # pays for a page fault every 4 KB. This block is never touched, so it takes no memory.
        np.empty(31 << 20, np.uint8)

    def prepare(self, name: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Callable[..., Any] | None:
        return prepare(name, operands, attrs)

    def compile(self, graph: Graph) -> Program:
        return NumpyProgram(graph)
