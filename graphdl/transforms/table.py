"""Table: the arguments and results of batched calls that have one type, as rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import dtypes
from ..core import Tensor, asarray
from ..node import Type
from ..ops.creation import zeros
from ..ops.joining import stack
from ..ops.windows import scatter

Kind = Type | type
"""The type of an array, or `int` or `float` for a Python number, which takes on the dtype of what it meets."""

NUMBERS: dict[Any, Type] = {int: Type((), dtypes.int64), float: Type((), dtypes.float64)}


class Table:
    """Rows of one kind: values from outside, and the results of calls."""

    __slots__ = ("data", "kind", "known", "position", "results", "rows", "tensors", "type")

    def __init__(self, kind: Any, position: int) -> None:
        self.kind, self.type, self.position, self.rows = kind, NUMBERS.get(kind, kind), position, 0
        self.results: Callable[[], Any] = lambda: None  # the `Results` through which deferred tensors know it
        self.data: dict[int, Any] = {}  # numbers and arrays, by row
        self.tensors: dict[int, Tensor] = {}
        self.known: dict[int, int] = {}  # by its id the row of each of those, which is often passed again

    def add(self, x: Any) -> int:
        """The row of a value from outside."""
        row = self.rows
        if type(x) is not Tensor:
            self.data[row] = x
        elif self.known.setdefault(id(x), row) == row:
            self.tensors[row] = x
        else:
            return self.known[id(x)]
        self.rows = row + 1
        return row

    def start(self, tensors: list[Tensor]) -> Tensor:
        """The table before any call has run. `tensors` are its own, or stand for them."""
        table = zeros((self.rows, *self.type.shape), self.type.dtype)
        if self.data:
            values = asarray(np.array(list(self.data.values()), self.type.dtype))
            table = scatter(table, asarray(list(self.data)), values, add=False)
        if tensors:
            table = scatter(table, asarray(list(self.tensors)), stack(tensors), add=False)
        return table
