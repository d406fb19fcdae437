"""What the functions of linear algebra ask of their operands."""

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..ops.elementwise import floating


def matrices(x: Operand, caller: str, *, square: bool = False) -> Tensor:
    """`x`, which must be a matrix or a batch of them."""
    x = asarray(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise located(np.linalg.LinAlgError, f"{caller}: needs {'square ' * square}matrices, not shape {x.shape}")
    return x


def float_matrices(x: Operand, caller: str, *, square: bool = False) -> Tensor:
    return floating(matrices(x, caller, square=square))


def common_floats(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    a, b = floating(a), floating(b)
    dtype = np.result_type(a.dtype, b.dtype)
    return asarray(a, dtype), asarray(b, dtype)
