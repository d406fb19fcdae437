"""Typed registers of LLVM IR, which do arithmetic through Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdl.backend import dtypes

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype == dtypes.bool_ else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_of(dtype: np.dtype, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    scalar = "i1" if dtype == dtypes.bool_ else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


class Register:
    """A scalar, or a vector of `lanes`. A scalar or a Python number beside a vector is repeated to match."""

    __slots__ = ("dtype", "function", "lanes", "text")

    def __init__(self, function: Any, text: str, dtype: np.dtype, lanes: int = 1) -> None:
        """`function` is the `ir.Function` into which arithmetic on it is written."""
        self.function, self.text, self.dtype, self.lanes = function, text, dtype, lanes

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, number: Any) -> Register:
        return number if isinstance(number, Register) else self.function.constant(number, self.dtype)

    def splat(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        if not self.text.startswith("%"):
            return Register(self.function, f"splat ({self})", self.dtype, lanes)
        one = self.function.value(
            f"insertelement {type_of(self.dtype, lanes)} poison, {self}, i64 0", self.dtype, lanes
        )
        return one.shuffle(one, [0] * lanes)

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
        return self.function.value(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))

    def lane(self, index: int) -> Register:
        return self if self.lanes == 1 else self.function.value(f"extractelement {self}, i64 {index}", self.dtype)

    def convert(self, instruction: str, dtype: np.dtype) -> Register:
        return self.function.value(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)

    def view(self, dtype: Any) -> Register:
        return self.convert("bitcast", np.dtype(dtype))

    def binary(self, name: str, other: Any, swapped: bool = False) -> Register:
        a, b = matched(self, self.like(other))[:: -1 if swapped else 1]
        if self.dtype.kind == "f":
            name = _FLOAT_OPS[name]
        elif name in ("div", "rem"):
            name = ("s" if self.dtype.kind == "i" else "u") + name
        return self.function.value(f"{name} {a}, {b.text}", self.dtype, a.lanes)

    def compare(self, relation: str, other: Any) -> Register:
        a, b = matched(self, self.like(other))
        if self.dtype.kind == "f":
            instruction = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            instruction = (
                "icmp " + ("" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u") + relation
            )
        return self.function.value(f"{instruction} {a}, {b.text}", dtypes.bool_, a.lanes)

    def select(self, a: Any, b: Any) -> Register:
        typed = a if isinstance(a, Register) else b
        condition, a, b = matched(self, typed.like(a), typed.like(b))
        return self.function.value(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def intrinsic(self, name: str, *others: Any) -> Register:
        operands = matched(self, *map(self.like, others))
        lanes = operands[0].lanes
        return self.function.call(f"llvm.{name}.{suffix_of(self.dtype, lanes)}", operands, self.dtype, lanes)

    def __neg__(self) -> Register:
        return self.function.value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self.binary("xor", 1 if self.dtype == dtypes.bool_ else -1)

    def __add__(self, other: Any) -> Register:
        return self.binary("add", other)

    def __sub__(self, other: Any) -> Register:
        return self.binary("sub", other)

    def __rsub__(self, other: Any) -> Register:
        return self.binary("sub", other, swapped=True)

    def __mul__(self, other: Any) -> Register:
        return self.binary("mul", other)

    def __truediv__(self, other: Any) -> Register:
        return self.binary("div", other)

    def __rtruediv__(self, other: Any) -> Register:
        return self.binary("div", other, swapped=True)

    def __mod__(self, other: Any) -> Register:
        """The remainder with the sign of the dividend, as in C."""
        return self.binary("rem", other)

    def __and__(self, other: Any) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Register:
        return self.binary("xor", other)

    def __lshift__(self, other: Any) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> Register:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Any) -> Register:
        return self.compare("lt", other)

    def __le__(self, other: Any) -> Register:
        return self.compare("le", other)

    def __gt__(self, other: Any) -> Register:
        return self.compare("gt", other)

    def __ge__(self, other: Any) -> Register:
        return self.compare("ge", other)

    def eq(self, other: Any) -> Register:
        return self.compare("eq", other)

    def ne(self, other: Any) -> Register:
        return self.compare("ne", other)

    __radd__, __rmul__ = __add__, __mul__


def matched(*registers: Register) -> list[Register]:
    lanes = max(register.lanes for register in registers)
    return [register.splat(lanes) for register in registers]
