"""Modes for finding faults: no compilation, and a stop at the first NaN or infinity."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..base.errors import located
from ..base.source import phase, user_line
from ..core import Record, Tensor, is_symbolic, modes, using
from ..devices.arrays import moved
from ..node import Type, serials


def no_compile() -> AbstractContextManager[None]:
    """A block in which compiled functions run as plain Python. GRAPHDL_NO_COMPILE=1 does this for a whole program."""
    return using(compiles=False)


def stop_at_non_finite() -> AbstractContextManager[None]:
    """A block without compilation, where the first NaN or infinity, forward or backward, is a FloatingPointError."""
    changes: dict[str, Any] = {}
    if not modes.check_cotangent:  # else an enclosing block is watching already
        watcher = Watcher(modes.run_kernel)
        changes = {"run_kernel": watcher.run_kernel, "check_cotangent": watcher.check_cotangent}
    return using(compiles=False, **changes)


class Watcher:
    """Looks at the result of every eager kernel and gradient rule."""

    def __init__(self, run_kernel: Callable[..., Any]) -> None:
        self._run_kernel = run_kernel
        self._starts: list[int] = []  # the serial from which each line was running
        self._lines: list[str] = []

    def run_kernel(self, kernel: Callable[..., Any], *operands: Any, **attrs: Any) -> Any:
        result = self._run_kernel(kernel, *operands, **attrs)
        if phase.backward:
            return result  # a rule may divide by zero and then select; what it sends on is checked instead
        if self._lines[-1:] != [line := user_line()]:
            self._starts.append(next(serials))
            self._lines.append(line)
        for x in result if type(result) is list else [result]:
            found, inherited = _non_finite(x), set(map(_non_finite, operands))
            if found == "NaN" or (found and found not in inherited):
                cause = "it came in with an operand" if found in inherited else "its operands were " + _ranges(operands)
                raise located(FloatingPointError, f"this line gives {found} in a {Type(x.shape, x.dtype)}; {cause}")
        return result

    def check_cotangent(self, entry: Record, g: Any) -> None:
        """`g`, a tensor or `Pieces`, is what the rule of `entry` gave for an input."""
        for part in [g] if isinstance(g, Tensor) else [values for _, values in g.parts]:
            if not is_symbolic(part) and (found := _non_finite(part._value)):
                position = bisect.bisect(self._starts, entry.serial)
                line = self._lines[position - 1] if position else None
                raise located(FloatingPointError, f"the gradient of {entry.op} holds {found}", line)


def _non_finite(x: Any) -> str | None:
    x = moved(x, "cpu")
    if np.result_type(x).kind != "f" or np.isfinite(x).all():
        return None
    return "NaN" if np.isnan(x).any() else "an infinity"


def _ranges(operands: tuple[Any, ...]) -> str:
    spans = [(float(np.min(x)), float(np.max(x))) for x in (moved(x, "cpu") for x in operands) if np.size(x)]
    return " and ".join(f"{low:.4g}" if low == high else f"between {low:.4g} and {high:.4g}" for low, high in spans)
