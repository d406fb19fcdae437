"""Sorting, and searching in what is sorted."""

from typing import Any

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray
from ..ir.batching import along_later_axes, one_by_one, shared
from ..node import Node, Type, Value, batch_elements, primitive
from .indexing import take, take_along_axis
from .joining import flip
from .shapes import normalize_axes, reshape


def _batch_search(node: Node, tables: Value, x: Value) -> Any:
    table = shared(tables)
    return batch_elements(node, table, x) if table else one_by_one(node, tables, x)


_ARGSORT = primitive("argsort", lambda x, axis: Type(x.shape, dtypes.int64), batch=along_later_axes)
_SEARCHSORTED = primitive("searchsorted", lambda table, x, side: Type(x.shape, dtypes.int64), batch=_batch_search)


def argsort(x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x`. The sort is always stable, and NaN counts as the largest value."""
    x = reshape(x, -1) if axis is None else asarray(x)
    (axis,) = normalize_axes(axis, x.ndim, "argsort")
    if descending:
        return x.shape[axis] - 1 - flip(apply(_ARGSORT, flip(x, axis), axis=axis), axis)
    return apply(_ARGSORT, x, axis=axis)


def sort(x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def searchsorted(x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand | None = None) -> Tensor:
    """Where each value of `x2` would go in the 1-d `x1`, which is sorted, or is sorted by the indices `sorter`."""
    x1 = asarray(x1)
    if x1.ndim != 1 or side not in ("left", "right"):
        raise located(
            ValueError, f"searchsorted: needs a 1-d table and side 'left' or 'right', not {x1.shape}, {side!r}"
        )
    return apply(_SEARCHSORTED, x1 if sorter is None else take(x1, sorter), x2, side=side)
