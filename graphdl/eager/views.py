"""`x[index]` for integers and slices, which NumPy parses much faster than `ops.indexing` does."""

from __future__ import annotations

from functools import partial
from types import EllipsisType
from typing import Any

import numpy as np

from ..autodiff.eager_walk import Viewed
from ..core import Tensor, Variable, has_plain_data, shortcut_result
from ..node import Op, Shape
from ..ops import indexing

_SIMPLE = frozenset({int, np.int64, np.int32, type(None), EllipsisType})
_WHOLE = slice(None)


def getitem(x: Any, index: Any) -> Tensor:
    """x[index]."""
    if _is_basic(index):
        current = x._read() if type(x) is Variable and not x.sparse else x  # a sparse table's gradient stays in rows
        if has_plain_data(current):
            array = current._value
            try:
                view = array[index]
            except (IndexError, TypeError, ValueError):
                return indexing.getitem(x, index)  # for its message
            pullback = partial(_in_place_of, index, array.shape) if array.dtype.kind == "f" else None
            return shortcut_result(_VIEW, [current], None, view, pullback, {"index": index})
    return indexing.getitem(x, index)


def _in_place_of(index: Any, shape: Shape, g: Any) -> tuple[Any]:
    only_adds_axes = type(index) is tuple and None in index and index.count(None) + index.count(_WHOLE) == len(index)
    return (g.reshape(shape) if only_adds_axes else Viewed(index, g, shape),)


def _is_basic(index: Any) -> bool:
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            if not (type(item.start) in _SIMPLE and type(item.stop) in _SIMPLE and type(item.step) in _SIMPLE):
                return False
        elif type(item) not in _SIMPLE:
            return False
    return True


_VIEW = Op("view", rules=[lambda g, out, x, index: indexing.view_cotangent(g, x, index)], expand=indexing.getitem)
