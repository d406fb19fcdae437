"""Tensors that stand for Python numbers, such as a float argument, a rate or a first carry, and promote as those do."""

import sys
from collections.abc import Callable
from typing import Any

from ..base import dtypes
from .conversions import formatted, is_our_own, text_of
from .dispatch import asarray
from .flags import SYMBOLIC, WEAK
from .lifting import value_of
from .tape import NUMBERS
from .tensor import Operand, Tensor, is_symbolic

_PYTHON_TYPES = {"b": bool, "i": int, "f": float}


class Number(Tensor):
    """The tensor that a function is given in place of a float or a NumPy scalar. To `isinstance` it is both."""

    __slots__ = ("_kind",)

    def __init__(self, x: Tensor, kind: type) -> None:
        super().__init__(x._value, x._flags)
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """What `isinstance` consults when the real type does not match. The engine itself is told the truth."""
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "abc" and caller.f_back:
            caller = caller.f_back
        return Number if is_our_own(caller) else self._kind

    def _read(self) -> Tensor:
        return Tensor(self._value, self._flags)

    def __str__(self) -> str:
        return text_of(self._read(), sys._getframe(1)) if is_symbolic(self) else str(self._kind(self.item()))

    def __format__(self, spec: str) -> str:
        return formatted(self._read(), spec, sys._getframe(1)) if is_symbolic(self) else format(self.item(), spec)


def stands_for_a_number(x: Any) -> bool:
    """Whether `x` is a traced stand-in for a float or a NumPy scalar."""
    return type(x) is Number and is_symbolic(x)


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number, or stands for one."""
    return type(x) in NUMBERS or (type(x) in (Tensor, Number) and bool(x._flags & WEAK))


def as_number(x: Tensor) -> Tensor:
    """`x`, an int64 or float64 scalar that carries no gradient, as a stand-in for a Python number."""
    return Tensor(x._value, x._flags | WEAK, x._origin, x._position)


def traced_float(x: Operand) -> Tensor:
    """The scalar `x` as a symbolic stand-in for a Python float."""
    return Number(Tensor(value_of(asarray(x, dtypes.float64)), SYMBOLIC | WEAK), float)


def as_operator(
    function: Callable[..., Tensor],
    *,
    swapped: bool = False,
    counts: bool = True,
    refuse: Callable[[Operand, Operand], None] | None = None,
) -> Callable[..., Any]:
    """`function` as a binary operator. Between numbers it gives a number, as Python's does.

    An operator that `counts` takes booleans as 0 and 1, where NumPy would do logic. `refuse` raises for numbers
    where Python would. The engine's own formulas go without, since a check would keep an update from fusing.
    """

    def method(self: Tensor, other: Operand) -> Tensor:
        if self._flags & WEAK and is_number(other):
            numbers = (other, self) if swapped else (self, other)
            if refuse and not is_our_own(sys._getframe(1)):
                refuse(*numbers)
            return _on_numbers(function, numbers, counts)
        return function(other, self) if swapped else function(self, other)

    return method


def as_unary_operator(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda self: _on_numbers(function, (self,), counts=True) if self._flags & WEAK else function(self)


def _on_numbers(function: Callable[..., Tensor], numbers: tuple[Operand, ...], counts: bool) -> Tensor:
    if counts:
        has_float = any(asarray(x).dtype.kind != "i" for x in numbers if isinstance(x, Tensor | float))
        numbers = tuple(asarray(x, dtypes.float64 if has_float else dtypes.int64) for x in numbers)
    result = function(*numbers)
    return Number(Tensor(result._value, result._flags | WEAK), _PYTHON_TYPES[result.dtype.kind])
