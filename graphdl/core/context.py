"""Each thread's modes: whether ops are recorded, traced or watched, and where new tensors go."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base.blocks import Changed
from ..node import Node, Value


class Tracing(Protocol):
    """What ops and Variables ask of the trace under way. `trace.py` has the class."""

    floor: int
    tape_floor: int
    parent: Any
    compiling: bool
    devices: dict[str, str]
    streams: set[Any]

    def note(self, node: Node) -> None: ...
    def note_unrepeatable(self, cause: str) -> None: ...
    def claim(self, device: str, what: str) -> None: ...
    def read(self, variable: Any) -> Any: ...
    def assign(self, variable: Any, value: Value) -> None: ...
    def get_grad(self, x: Any) -> Any: ...
    def set_grad(self, x: Any, gradient: Any) -> None: ...


CotangentCheck = Callable[[Any, Any], None]
"""Is shown a record, and a cotangent that its rule gave."""


class Export(NamedTuple):
    """What a function must know while it is traced for a file, which holds the same ops for all its free sizes."""

    has_free_length: bool
    finish_range: Callable[[Any], Any]  # takes and gives the result of `arange`


class _Modes(threading.local):
    def __init__(self) -> None:
        self.recording = True  # whether ops go on the tape
        # While a function given to `vjp` or `grad` runs, the Variables that it has assigned a gradient's value to.
        self.differentiating: list[Any] | None = None
        self.transcribing = False  # whether kernels are being written down, so that no data may be read
        self.trace: Tracing | None = None
        self.export: Export | None = None
        self.stand_ins: dict[Any, Any] = {}  # in `nn.functional_call`, the tensor that each Variable reads as
        self.device = "cpu"  # where new tensors go
        self.precision = "float32"  # what the float32 operands of a matrix product are rounded to
        self.compiles = os.environ.get("GRAPHDL_NO_COMPILE", "") in ("", "0")
        self.check_cotangent: CotangentCheck | None = None
        # Kernels run with NumPy's warnings off, as native code does. A context does that for less than np.errstate.
        quiet = contextvars.Context()
        quiet.run(np.seterr, all="ignore")
        self.run_kernel: Callable[..., Any] = quiet.run


modes = _Modes()


def using(**changes: Any) -> Changed:
    """Change this thread's modes for the length of a block."""
    return Changed(modes, changes)


def no_grad() -> Changed:
    """A block, or a decorated function, whose results carry no gradient. It holds for this thread only.

    Examples
    --------
    >>> w = gd.Variable(1.0)
    >>> with gd.no_grad():
    ...     (2 * w).requires_grad
    False
    """
    return using(recording=False)
