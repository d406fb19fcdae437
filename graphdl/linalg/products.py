"""Products and diagonals, in the forms that the array API standard gives them in `linalg`."""

import operator
from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..eager import functions
from ..ops.matrices import vector_pair
from .operands import matrices
from .solving import inv


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the matrices in the last two axes."""
    return functions.diagonal(x, offset, -2, -1)


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of the matrices in the last two axes."""
    return functions.trace(x, offset, -2, -1, dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The outer product of two vectors."""
    a, b = asarray(x1), asarray(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise located(ValueError, f"outer: needs two vectors, not shapes {a.shape} and {b.shape}; gd.outer flattens")
    return functions.outer(a, b)


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of length 3 along `axis`."""
    a, b = vector_pair(x1, x2, axis, "cross")
    if a.shape[-1] != 3:
        raise located(ValueError, f"cross: needs vectors of length 3 along axis {axis}, not {a.shape[-1]}")
    return functions.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """The product of `n` copies of a square matrix, or for a negative `n` of its inverse."""
    x, n = matrices(x, "matrix_power", square=True), operator.index(n)
    if not n:
        return functions.broadcast_to(functions.eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
