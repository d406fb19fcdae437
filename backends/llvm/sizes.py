"""Sizes that a kernel learns at run time, so that one machine code serves many shapes.

An emitter is written for plain numbers. To make general code it is given `Size`s in their place, which act as the
numbers of the shape at hand, but record what is computed from them and each decision that they lead to. The code then
serves every shape that leads to the same decisions. So general code sums in the same order as code for one shape, and
gives the same bits, unless an emitter asks `is_fixed` where that order is at stake.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..lowering import Access, Instruction, Kernel


class Derivation:
    """How an emitter got from a kernel's numbers to those that its code needs, and what it assumed on the way."""

    def __init__(self, given: Sequence[int]) -> None:
        self._values: list[Any] = list(given)
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []
        self._assumed: set[int] = set()

    def position(self, number: Any) -> int:
        if isinstance(number, Size):
            return number.position
        self._values.append(number)
        return len(self._values) - 1

    def apply(self, function: Callable[..., Any], *numbers: Any) -> Size:
        arguments = [self.position(number) for number in numbers]
        result = self.position(function(*[self._values[i] for i in arguments]))
        self._steps.append((result, function, arguments))
        return Size(self, result)

    def assume(self, function: Callable[[Any], Any], size: Size) -> Any:
        """`function(size)` as a plain value. The code will not serve numbers that give another."""
        position = self.apply(function, size).position
        self._assumed.add(position)
        return self._values[position]

    def replay(self, given: Sequence[int]) -> list[Any] | None:
        """The value at each position for other numbers, or None if they break an assumption."""
        values = [*given, *self._values[len(given) :]]
        for position, function, arguments in self._steps:
            values[position] = function(*[values[i] for i in arguments])
            if position in self._assumed and values[position] != self._values[position]:
                return None
        return values


def _operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Size, Any], Any]:
    def method(size: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        if function is operator.mul and is_fixed(other, 0):
            return 0
        return size.derivation.apply(function, *((other, size) if swapped else (size, other)))

    return method


class Size:
    """A number that may differ between the uses of a kernel's code. `bool` and `int` of one are decisions."""

    def __init__(self, derivation: Derivation, position: int) -> None:
        self.derivation, self.position = derivation, position

    def __bool__(self) -> bool:
        return self.derivation.assume(bool, self)

    def __int__(self) -> int:
        return self.derivation.assume(int, self)

    def __neg__(self) -> Size:
        return self.derivation.apply(operator.neg, self)

    def __abs__(self) -> Size:
        return self.derivation.apply(abs, self)

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, swapped=True)
    __truediv__, __mod__ = _operator(operator.truediv), _operator(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]


def is_fixed(number: Any, value: int | None = None) -> bool:
    """Whether `number` is known when the code is written, and is `value` if that is given. This assumes nothing."""
    return isinstance(number, int) and value in (None, number)


def derived(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)` with no assumption about the branches inside, as of `min` and `max`."""
    size = next((number for number in numbers if isinstance(number, Size)), None)
    return function(*numbers) if size is None else size.derivation.apply(function, *numbers)


def with_numbers(kernel: Kernel, replace: Callable[[int], Any]) -> Kernel:
    """Replace each extent, stride and constant that could be given at run time. 0 and 1 shape the code, and stay."""

    def number(n: int) -> Any:
        return n if n in (0, 1) else replace(n)

    def instruction(old: Instruction) -> Instruction:
        op, dtype, args, attr = old
        if op == "constant" and not _is_folded(attr, dtype):
            return Instruction(op, dtype, args, replace(attr))
        if op in ("gather", "store"):
            return Instruction(op, dtype, args, (*attr[:-1], number(attr[-1])))
        return Instruction(op, dtype, args, (number(attr[0]), attr[1])) if op == "check_range" else old

    return kernel._replace(
        shape=tuple(map(number, kernel.shape)),
        reduced=tuple(map(number, kernel.reduced)),
        accesses=tuple(Access(dtype, tuple(map(number, strides))) for dtype, strides in kernel.accesses),
        prologue=tuple(map(instruction, kernel.prologue)),
        body=tuple(map(instruction, kernel.body)),
    )


def constant_value(bits: int, dtype: np.dtype) -> Any:
    return np.array(bits, f"u{dtype.itemsize}").view(dtype).item()


def _is_folded(bits: int, dtype: np.dtype) -> bool:
    """LLVM drops operations with these constants, which at run time would flush a subnormal to zero."""
    return constant_value(bits, dtype) in (0, 1, -1)
