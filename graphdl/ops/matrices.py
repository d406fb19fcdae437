"""Triangles, diagonals and the products of vectors."""

import operator
from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from .arranging import ravel
from .creation import arange, zeros
from .elementwise import where
from .products import matmul, tensordot
from .reductions import any as any_of
from .reductions import sum as sum_of
from .shapes import moveaxis, normalize_axes, reshape
from .windows import assemble


def _offsets(x: Tensor, caller: str) -> Tensor:
    """For each entry of a matrix, which diagonal it lies on."""
    if not x.ndim:
        raise located(ValueError, f"{caller}: needs a matrix, not a 0-d tensor")
    return arange(x.shape[-1]) - arange(x.shape[-2:][0])[:, None]


def tril(x: Operand, /, k: int = 0) -> Tensor:
    """The matrices with zeros above diagonal `k`."""
    x = asarray(x)
    return where(_offsets(x, "tril") <= k, x, zeros((), x.dtype))


def triu(x: Operand, /, k: int = 0) -> Tensor:
    """The matrices with zeros below diagonal `k`."""
    x = asarray(x)
    return where(_offsets(x, "triu") >= k, x, zeros((), x.dtype))


def _diagonal_positions(rows: int, columns: int, offset: int) -> range:
    """Where a diagonal lies in the flattened matrix."""
    offset = operator.index(offset)
    length = min(rows + min(offset, 0), columns - max(offset, 0))
    start = offset if offset >= 0 else -offset * columns
    return range(start, start + length * (columns + 1), columns + 1) if length > 0 else range(0)


def diagonal(x: Operand, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of the matrices that two axes span, as a new last axis."""
    x = asarray(x)
    x = moveaxis(x, normalize_axes((axis1, axis2), x.ndim, "diagonal"), (-2, -1))
    *batch, rows, columns = x.shape
    positions = _diagonal_positions(rows, columns, offset)
    return reshape(x, (*batch, rows * columns))[..., positions.start : positions.stop : positions.step]


def diag(x: Operand, /, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix; or, from a vector, the square matrix with that diagonal."""
    x = asarray(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise located(ValueError, f"diag: needs a vector or a matrix, not shape {x.shape}; see gd.linalg.diagonal")
    size = len(x) + abs(operator.index(k))
    return reshape(assemble([x], [(_diagonal_positions(size, size, k),)], (size * size,)), (size, size))


def trace(x: Operand, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum of a `diagonal`."""
    return sum_of(diagonal(x, offset, axis1, axis2), -1, dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of the products of each element of `x1` with each of `x2`."""
    return ravel(x1)[:, None] * ravel(x2)


def dot(x1: Operand, x2: Operand, /) -> Tensor:
    """NumPy's dot: the sum of products over the last axis of `x1` and the second to last, or only, axis of `x2`."""
    a, b = asarray(x1), asarray(x2)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, ([-1], [-2]))


def vector_pair(x1: Operand, x2: Operand, axis: int, caller: str) -> tuple[Tensor, Tensor]:
    """Two tensors with the axis of their vectors, which must be equally long, moved to the end."""
    a, b = (moveaxis(x, normalize_axes(axis, x.ndim, caller), -1) for x in map(asarray, (x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise located(
            ValueError, f"{caller}: the vectors along axis {axis} have lengths {a.shape[-1]} and {b.shape[-1]}"
        )
    return a, b


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = vector_pair(x1, x2, axis, "vecdot")
    products = a * b
    return any_of(products, -1) if products.dtype.kind == "b" else sum_of(products, -1, products.dtype)
