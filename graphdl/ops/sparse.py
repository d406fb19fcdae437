"""Sparse matrices as operands of `@`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray
from ..ir.batching import merged, merged_rows, reshaped
from ..node import Node, Op, Type, Value, make, primitive
from .checks import check_range
from .shapes import reshape
from .windows import gather


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A sparse operand of `@`. A SciPy matrix that is passed to a compiled function arrives in this form.

    Parameters
    ----------
    values : vector
        The entries. Zeros count for nothing, so they serve as padding.
    rows, columns : vectors of integers
        The position of each entry. Entries at the same position add up.
    shape : pair of int
        The size of the matrix.
    """

    values: Operand
    rows: Operand
    columns: Operand
    shape: tuple[int, int]

    __array_ufunc__ = None  # so that `array @ matrix` comes here

    @classmethod
    def from_scipy(cls, matrix: Any, capacity: int | None = None) -> SparseMatrix:
        """A SciPy matrix, padded to `capacity` entries; by default to a power of two, so few programs serve all."""
        if matrix.ndim != 2:
            raise located(ValueError, f"a sparse operand must have two axes, not shape {matrix.shape}")
        entries = matrix.tocoo()
        if entries.dtype.kind == "b":
            entries = entries.tocsr().tocoo()  # a repeated True is still one True
        count = len(entries.data)
        padding = (0, (_capacity(count) if capacity is None else capacity) - count)
        rows, columns = (np.pad(x.astype(np.int64), padding) for x in (entries.row, entries.col))
        return cls(np.pad(dtypes.to_array(entries.data, copy=None), padding), rows, columns, entries.shape)

    @classmethod
    def stack(cls, batches: Sequence[Any]) -> SparseMatrix:
        """SciPy matrices of one shape as an argument of `step.scan`, which sees one of them at each step."""
        if len(shapes := {batch.shape for batch in batches}) != 1:
            raise located(ValueError, f"stack: needs sparse matrices of one shape, and got shapes {sorted(shapes)}")
        entries = [batch.tocoo() for batch in batches]
        capacity = _capacity(max(batch.nnz for batch in entries))
        parts = [cls.from_scipy(batch, capacity) for batch in entries]
        values, rows, columns = (np.stack([getattr(x, name) for x in parts]) for name in ("values", "rows", "columns"))
        return cls(values, rows, columns, parts[0].shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the entries."""
        return self.values.dtype

    @property
    def T(self) -> SparseMatrix:
        """The transpose."""
        return SparseMatrix(self.values, self.columns, self.rows, self.shape[::-1])

    def astype(self, dtype: Any) -> SparseMatrix:
        """The matrix with its entries converted to `dtype`."""
        return SparseMatrix(asarray(self.values, dtype), self.rows, self.columns, self.shape)

    def __matmul__(self, other: Operand) -> Tensor:
        return sparse_product(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return sparse_product(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise located(TypeError, "a sparse matrix can only be an operand of @; pass a dense array for anything else")


def _capacity(count: int) -> int:
    return 1 << max(count - 1, 15).bit_length()


def is_sparse(x: Any) -> bool:
    return isinstance(x, SparseMatrix) or hasattr(type(x), "tocoo")


def _batch_product(node: Node, values: Value, rows: Value, columns: Value, x: Value) -> Value:
    """The examples' matrices lie along the diagonal of one."""
    (size, width, count), height = x.shape, node.attrs["height"]
    operands = map(merged, (values, merged_rows(rows, height), merged_rows(columns, width), x))
    return reshaped(make("sparse_matmul", *operands, height=size * height), (size, height, count))


_SPARSE_MATMUL: Op = primitive(
    "sparse_matmul",
    lambda values, rows, columns, x, height: Type((height, x.shape[1]), x.dtype),
    lambda g, out, values, rows, columns, x, height: (gather(g, rows) * gather(x, columns)).sum(1),
    None,
    None,
    lambda g, out, values, rows, columns, x, height: apply(_SPARSE_MATMUL, values, columns, rows, g, height=len(x)),
    batch=_batch_product,
)


def sparse_product(left: Operand, right: Operand) -> Tensor:
    """left @ right, where exactly one is sparse."""
    flipped = not is_sparse(left)
    matrix, x = (right, asarray(left)) if flipped else (left, asarray(right))
    if not isinstance(matrix, SparseMatrix):
        matrix = SparseMatrix.from_scipy(matrix, matrix.tocoo().nnz)
    shapes = (x.shape, matrix.shape) if flipped else (matrix.shape, x.shape)
    if x.ndim not in (1, 2) or shapes[0][-1] != shapes[1][0]:
        raise located(ValueError, f"matmul: shapes {shapes[0]} and {shapes[1]} do not fit a sparse product")
    if flipped:
        matrix, x = matrix.T, x.T
    (height, width), dtype = matrix.shape, np.result_type(matrix.dtype, x.dtype)
    used = slice(None) if height and width else slice(0)
    product = apply(
        _SPARSE_MATMUL,
        asarray(matrix.values, dtype)[used],
        check_range(matrix.rows[used], height, what="sparse row"),
        check_range(matrix.columns[used], width, what="sparse column"),
        reshape(asarray(x, dtype), (width, math.prod(x.shape[1:]))),
        height=height,
    )
    product = reshape(product, (height, *x.shape[1:]))
    return product.T if flipped else product
