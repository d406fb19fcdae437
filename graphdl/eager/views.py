"""`x[index]` for integers and slices, which NumPy parses much faster than `ops.indexing` does."""

from __future__ import annotations

from types import EllipsisType
from typing import Any

import numpy as np

from ..autodiff.eager_walk import Viewed
from ..core import Tensor, Variable, has_plain_data, shortcut_result
from ..node import Op
from ..ops import indexing

_SIMPLE = frozenset({int, np.int64, np.int32, type(None), EllipsisType})


def getitem(x: Any, index: Any) -> Tensor:
    """x[index]."""
    if type(index) in _SIMPLE or all(map(_is_basic, index if type(index) is tuple else (index,))):
        current = x._read() if type(x) is Variable and not x.sparse else x  # a sparse table's gradient stays in rows
        if has_plain_data(current):
            array = current._value
            try:
                view = array[index]
            except (IndexError, TypeError, ValueError):
                return indexing.getitem(x, index)  # for its message
            pullback = (lambda g: (Viewed(index, g, array.shape),)) if array.dtype.kind == "f" else None
            return shortcut_result(_VIEW, [current], None, view, pullback, {"index": index})
    return indexing.getitem(x, index)


def _is_basic(item: Any) -> bool:
    if type(item) is slice:
        return type(item.start) in _SIMPLE and type(item.stop) in _SIMPLE and type(item.step) in _SIMPLE
    return type(item) in _SIMPLE


_VIEW = Op("view", rules=[lambda g, out, x, index: indexing.view_cotangent(g, x, index)], expand=indexing.getitem)
