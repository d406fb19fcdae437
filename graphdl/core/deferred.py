"""Deferred: a result that is worked out when somebody first needs it. `gd.batched` makes these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..node import Shape, Type
from .tensor import Tensor

_STATE = ("_value", "_flags", "_origin", "_position")


class Rows(Protocol):
    """A table of values of one type, of which some may be yet to come."""

    type: Type

    def take(self, rows: int | np.ndarray, with_gradient: bool) -> Tensor: ...


class Deferred(Tensor):
    """Until it is read, `_grad` holds its table, its row, whether it carries a gradient, and how deep its call lies.

    The other attributes are missing. Asking for one fills them in, and turns the object into a plain Tensor.
    """

    __slots__ = ()

    def __init__(self, place: tuple[Any, ...]) -> None:
        self._grad = place

    def __getattr__(self, name: str) -> Any:
        if name not in _STATE:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self._read(), name)

    def _read(self) -> Tensor:
        table, row, with_gradient, *_ = self._grad
        x = table.take(row, with_gradient)
        self._value, self._flags, self._origin, self._position = x._value, x._flags, x._origin, x._position
        self.__class__, self._grad = Tensor, None  # type: ignore[assignment]
        return self

    def __repr__(self) -> str:
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    @property
    def shape(self) -> Shape:
        return self._grad[0].type.shape

    @property
    def dtype(self) -> np.dtype:
        return self._grad[0].type.dtype


def stacked_rows(parts: Sequence[Any]) -> Tensor | None:
    """`parts` along a new first axis, in one step, if they are all deferred rows of one table."""
    if not all(type(x) is Deferred for x in parts) or len({(x._grad[0], x._grad[2]) for x in parts}) != 1:
        return None
    table: Rows = parts[0]._grad[0]
    return table.take(np.array([x._grad[1] for x in parts]), parts[0]._grad[2])
