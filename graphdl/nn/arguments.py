"""Checks of the arguments that several layers have. A number among them may also be traced."""

from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..node import Shape
from ..ops.checks import check_argument


def number(x: float | Tensor) -> Any:
    """`x` as a Python float, which widens no tensor. A tensor stays one, and keeps its gradient."""
    return x if isinstance(x, Tensor) else float(x)


def fraction(x: float | Tensor, meaning: str) -> Any:
    """`x`, which must lie in [0, 1]. A tensor stays one, and is checked when its value is known."""
    check_argument((x >= 0) & (x <= 1), f"{meaning}, and must lie in [0, 1]", x)
    return number(x)


def of_shape(values: Operand, shape: Shape, like: Tensor, name: str, caller: str) -> Tensor:
    """A weight or a bias, which must have this shape, in the dtype of `like`."""
    if (values := asarray(values, like.dtype)).shape != shape:
        raise located(ValueError, f"{caller}: {name} must have shape {shape}, not {values.shape}")
    return values
