"""The CUDA backend: eager ops through CuPy, fused kernels as CUDA C, and large products through cuBLAS."""

import sys
from typing import Any

import numpy as np

from graphdl.backend import Backend, DeviceError, Graph, Node, Program, located

from ..lowering import Launch, lower

_INSTALL = 'pip install "graphdl[cuda12]" (or "graphdl[cuda13]", if nvidia-smi shows CUDA 13)'


class CupyBackend(Backend):
    device = "cuda"

    def __init__(self) -> None:
        try:
            import cupy

            # CuPy imports without a driver, so only a call tells.
            problem = None if cupy.cuda.runtime.getDeviceCount() else "there is none"
        except (ImportError, RuntimeError) as error:
            problem = f"{'CuPy found none' if sys.modules.get('cupy') else 'CuPy is missing'}: {error}"
        if problem:
            needs = f"an NVIDIA GPU, its driver, and CuPy, which comes with {_INSTALL}"
            raise located(DeviceError, f"device 'cuda' needs {needs}; {problem}")
        from .kernels import KERNELS
        from .program import on_device

        self.kernels, self.array_type, self._cupy = KERNELS, cupy.ndarray, cupy
        self._on_device = on_device

    def compile(self, graph: Graph) -> Program:
        from .program import CudaProgram

        return CudaProgram(graph, self.kernels)

    def kernels_of(self, graph: Graph) -> tuple[Graph, list[list[Node]]]:
        plan = lower(graph, for_caches=False)
        return plan.graph, [step.nodes for step in plan.steps if isinstance(step, Launch)]

    def code(self, graph: Graph) -> str:
        from .commands import Script
        from .modules import PRELUDE

        return PRELUDE + "".join(Script(lower(graph, for_caches=False)).sources.values())

    def upload(self, array: np.ndarray) -> Any:
        return self._on_device(array)

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def from_dlpack(self, x: Any) -> Any:
        array = self._cupy.from_dlpack(x)
        if array.device.id != self._cupy.cuda.runtime.getDevice():
            raise located(DeviceError, f"this array is on GPU {array.device.id}, and 'cuda' is another; move it first")
        return array
