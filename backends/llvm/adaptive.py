"""A program that starts on code shared between sizes, and gets its own once it has run long enough to repay that."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdl.backend import Program

from .program import NativeProgram

_SECONDS = 0.5
_SECONDS_A_KERNEL = 0.1  # about ten times what it takes to compile one


class AdaptiveProgram(Program):
    """Both kinds of code give the same bits, so nothing but the speed shows when they change places."""

    def __init__(self, native: NativeProgram) -> None:
        super().__init__(native.graph)
        self.native = native
        self._seconds_left = _SECONDS + _SECONDS_A_KERNEL * native.general_kernels

    @property
    def nbytes(self) -> int:
        return self.native.nbytes

    def borrow_memory(self) -> None:
        self.native.borrow_memory()

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._timed(NativeProgram.run, inputs) if self.native.general_kernels else self.native.run(inputs)

    def scan(self, inputs: list[np.ndarray], stepped: Sequence[bool], steps: int) -> list[np.ndarray]:
        return self._timed(NativeProgram.scan, inputs, stepped, steps)

    def _timed(self, method: Callable[..., list[np.ndarray]], *arguments: Any) -> list[np.ndarray]:
        if self._seconds_left < 0 and self.native.general_kernels:
            general, self.native = self.native, NativeProgram(self.graph, self.native.target, exact=True)
            self.native.borrows_memory = general.borrows_memory
        began = time.perf_counter()
        outputs = method(self.native, *arguments)
        self._seconds_left -= time.perf_counter() - began
        return outputs
