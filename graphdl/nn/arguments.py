"""Checks of arguments that may be Python numbers or traced."""

from typing import Any

from ..errors import located
from ..ops.elementwise import check_range, where
from ..tensor import Tensor


def fraction(x: float | Tensor, meaning: str) -> Any:
    """`x`, which must lie in [0, 1]. A tensor stays one, and is checked when its value is known."""
    if isinstance(x, Tensor):
        check_range(where((x >= 0) & (x <= 1), 0, 1), 1, what=f"{meaning}, and must lie in [0, 1]: its check")
        return x
    if not 0 <= x <= 1:
        raise located(ValueError, f"{meaning}, and must lie in [0, 1], not {x}")
    return float(x)
