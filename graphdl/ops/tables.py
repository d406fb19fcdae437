"""Indexing a Variable by rows, in such a way that nothing holds on to the rest of it."""

from typing import Any

import numpy as np

from ..core import Tensor, Variable, asarray
from .checks import check_range
from .creation import arange
from .windows import gather

_ARRAYS = (np.ndarray, Tensor, list)


def rows_in_use(table: Variable, index: Any) -> tuple[Tensor, Any]:
    """A tensor and an index that give `table[index]`. The tensor has only the rows named, where that pays."""
    first, *rest = index if type(index) is tuple and index else (index,)
    if not table.ndim or not (table.sparse or isinstance(index, _ARRAYS)):
        return table, index
    if type(first) is slice and all(type(x) in (int, type(None)) for x in (first.start, first.stop, first.step)):
        span = range(len(table))[first]
        if len(span) < len(table):
            return gather(table, asarray(np.arange(span.start, span.stop, span.step))), (slice(None), *rest)
    elif isinstance(first, (int, np.integer, *_ARRAYS)) and (rows := asarray(first)).dtype.kind in "iu":
        rows = check_range(rows, len(table), wrap=True)
        if not rest:
            return gather(table, rows), ...
        positions = 0 if isinstance(first, int | np.integer) else arange(rows.size).reshape(rows.shape)
        return gather(table, rows.reshape(rows.size)), (positions, *rest)
    return table, index
