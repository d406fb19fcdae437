"""Checks of arguments that may be Python numbers or traced."""

from typing import Any

from ..base.errors import located
from ..core import Tensor
from ..ops.checks import check


def number(x: float | Tensor) -> Any:
    """`x` as a Python float, which widens no tensor. A tensor stays one, and keeps its gradient."""
    return x if isinstance(x, Tensor) else float(x)


def fraction(x: float | Tensor, meaning: str) -> Any:
    """`x`, which must lie in [0, 1]. A tensor stays one, and is checked when its value is known."""
    if isinstance(x, Tensor):
        check((x >= 0) & (x <= 1), f"{meaning}, and must lie in [0, 1]")
        return x
    if not 0 <= x <= 1:
        raise located(ValueError, f"{meaning}, and must lie in [0, 1], not {x}")
    return float(x)
