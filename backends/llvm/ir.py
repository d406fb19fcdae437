"""A small writer of LLVM IR text, with typed registers that do arithmetic through Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphdl.backend import dtypes

from .sizes import Size, derived, is_fixed

_CACHE_LINE = 64
_MOST_ON_STACK = 16 * 1024
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    scalar = (
        "i1"
        if dtype == dtypes.bool_
        else f"i{8 * dtype.itemsize}"
        if dtype.kind != "f"
        else "float"
        if dtype.itemsize == 4
        else "double"
    )
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: np.dtype, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    scalar = "i1" if dtype == dtypes.bool_ else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


class Register:
    """A scalar, or a vector of `lanes`. A scalar or a Python number beside a vector is repeated to match."""

    __slots__ = ("dtype", "function", "lanes", "text")

    def __init__(self, function: Function, text: str, dtype: np.dtype, lanes: int = 1) -> None:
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
        return self.function.call(f"llvm.{name}.{_suffix(self.dtype, lanes)}", operands, self.dtype, lanes)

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


class Module:
    """Functions, and the declarations that they need."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self._routines: dict[Any, str] = {}

    def routine(self, description: Any) -> str:
        """The name of the function that `description.define` writes, once. Its fields that are None are parameters."""
        if description not in self._routines:
            self._routines[description] = f"routine{len(self._routines)}"
            late = [key for key, x in description._asdict().items() if x is None]
            parameters = ", ".join([description.parameters(), *(f"i64 %{key}" for key in late)])
            f = Function(self, self._routines[description], parameters, "noinline")
            description._replace(**{key: f.argument(key) for key in late}).define(f)
        return self._routines[description]

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())])


Index = Register | int
"""Wherever a kernel has an int, general code may have a `Size`."""


class Function:
    """A function that returns nothing. Pointers are plain names; `parameters` is the text between the brackets."""

    def __init__(self, module: Module, name: str, parameters: str, attributes: str = "") -> None:
        self.module, self._header = module, f"define void @{name}({parameters}) nounwind {attributes}"
        module.functions[name] = self
        self.scratch_size = 0  # the bytes that the caller must provide at `%scratch`
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self.sizes: list[Size] = []  # those that it reads, from word `first_size` of `%operands` on
        self.first_size = 0
        self._block = "entry"

    def __str__(self) -> str:
        return "\n".join([self._header + " {", "entry:", *self._entry, *self._lines, "ret void", "}"])

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, expression: str) -> str:
        name = "%" + self._name()
        self._lines.append(f"{name} = {expression}")
        return name

    def value(self, expression: str, dtype: np.dtype, lanes: int = 1) -> Register:
        return Register(self, self.assign(expression), dtype, lanes)

    def constant(self, number: Any, dtype: np.dtype = dtypes.int64) -> Register:
        if isinstance(number, Size):
            text = self._read(number)
        elif dtype.kind == "f":
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
        else:
            bits = 8 * dtype.itemsize
            text = (
                str(bool(number)).lower()
                if dtype == dtypes.bool_
                else str((int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
            )
        return Register(self, text, dtype)

    def _read(self, size: Size) -> str:
        name = f"%size{size.position}"
        if not any(known.position == size.position for known in self.sizes):
            self._entry.append(f"{name}.at = getelementptr i64, ptr %operands, i64 {self.first_size + len(self.sizes)}")
            self._entry.append(f"{name} = load i64, ptr {name}.at")
            self.sizes.append(size)
        return name

    def index(self, x: Index) -> Register:
        return x if isinstance(x, Register) else self.constant(x)

    def least(self, a: Index, b: Index) -> Index:
        if isinstance(a, Register) or isinstance(b, Register):
            return self.index(a).intrinsic("smin", b)
        return derived(min, a, b)

    def argument(self, name: str) -> Register:
        return Register(self, "%" + name, dtypes.int64)

    def call(self, name: str, arguments: Sequence[Any], dtype: np.dtype | None = None, lanes: int = 1) -> Any:
        """Each argument is a register, or text such as "ptr %p"."""
        result = "void" if dtype is None else type_of(dtype, lanes)
        types = [x.type if isinstance(x, Register) else _type_in(x) for x in arguments]
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        return self.emit(text) if dtype is None else self.value(text, dtype, lanes)

    def call_routine(self, description: Any, arguments: Sequence[Any]) -> None:
        """The fields of `description` that only run time knows become further arguments."""
        late: dict[str, Any] = {key: x for key, x in description._asdict().items() if isinstance(x, Size | Register)}
        name = self.module.routine(description._replace(**dict.fromkeys(late)))
        self.call(name, [*arguments, *map(self.index, late.values())])

    def scratch(self, dtype: np.dtype, count: int) -> str:
        """Memory for the length of the call, on a cache line.

        Stacks may be small, so a large block is cut from the parameter `%scratch`, which only kernels have.
        """
        name = "%" + self._name()
        size = count * dtype.itemsize
        if isinstance(size, int) and size <= _MOST_ON_STACK:
            self._entry.append(f"{name} = alloca [{size} x i8], align {_CACHE_LINE}")
            return name
        self._entry.append(f"{name} = getelementptr i8, ptr %scratch, {self.index(self.scratch_size)}")
        self.scratch_size += -(-size // _CACHE_LINE) * _CACHE_LINE
        return name

    def offset(self, pointer: str, dtype: np.dtype, elements: Index) -> str:
        if isinstance(elements, int) and not elements:
            return pointer
        return self.assign(f"getelementptr {type_of(_stored(dtype))}, ptr {pointer}, {self.index(elements)}")

    def prefetch(self, pointer: str) -> None:
        """Ask for a line in the second-level cache. Any address will do: this never faults."""
        self.call("llvm.prefetch.p0", [f"ptr {pointer}", "i32 0", "i32 2", "i32 1"])

    def _mask(self, lanes: int, active: Index) -> str:
        if not isinstance(active, int):
            positions = Register(self, f"<{', '.join(f'i32 {i}' for i in range(lanes))}>", dtypes.int32, lanes)
            return str(positions < self.index(active).convert("trunc", dtypes.int32))
        return f"<{lanes} x i1> <{', '.join(f'i1 {int(i < active)}' for i in range(lanes))}>"

    def steps(self, lanes: int, stride: Index) -> Register:
        """The vector 0, stride, 2 * stride, ..."""
        if not isinstance(stride, int):
            return self.steps(lanes, 1) * stride
        return Register(self, f"<{', '.join(f'i64 {i * stride}' for i in range(lanes))}>", dtypes.int64, lanes)

    def load(
        self, pointer: str, dtype: np.dtype, lanes: int = 1, active: Index | None = None, at: Register | None = None
    ) -> Register:
        """The first `active` lanes from consecutive elements, or from the offsets `at`. The other lanes are zero."""
        stored, active = _stored(dtype), lanes if active is None or lanes == 1 else active
        kind = type_of(stored, lanes)
        if at is None and is_fixed(active, lanes):
            result = self.value(f"load {kind}, ptr {pointer}, align {stored.itemsize}", stored, lanes)
        else:
            name, address = self._masked(("load", "gather"), pointer, stored, lanes, at)
            arguments = [address, f"i32 {stored.itemsize}", self._mask(lanes, active), f"{kind} zeroinitializer"]
            result = self.call(name, arguments, stored, lanes)
        return result.ne(0) if dtype == dtypes.bool_ else result

    def store(self, pointer: str, x: Register, active: Index | None = None, at: Register | None = None) -> None:
        x = x.convert("zext", dtypes.uint8) if x.dtype == dtypes.bool_ else x
        active = x.lanes if active is None or x.lanes == 1 else active
        if at is None and isinstance(active, int):
            # A shorter vector, not a masked one, which would stall the next load from the bytes beyond it.
            x = x if active == x.lanes else x.lane(0) if active == 1 else x.shuffle(x, range(active))
            self.emit(f"store {x}, ptr {pointer}, align {x.dtype.itemsize}")
        else:
            name, address = self._masked(("store", "scatter"), pointer, x.dtype, x.lanes, at)
            self.call(name, [x, address, f"i32 {x.dtype.itemsize}", self._mask(x.lanes, active)])

    def _masked(
        self, names: tuple[str, str], pointer: str, dtype: np.dtype, lanes: int, at: Register | None
    ) -> tuple[str, str]:
        if at is None:
            return f"llvm.masked.{names[0]}.{_suffix(dtype, lanes)}.p0", f"ptr {pointer}"
        pointers = self.assign(f"getelementptr {type_of(dtype)}, ptr {pointer}, {at}")
        return f"llvm.masked.{names[1]}.{_suffix(dtype, lanes)}.v{lanes}p0", f"<{lanes} x ptr> {pointers}"

    def _begin(self, label: str) -> None:
        self.emit(f"{label}:")
        self._block = label

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, after = self._name(), self._name()
        self.emit(f"br {condition}, label %{then}, label %{after}")
        self._begin(then)
        yield
        self.emit(f"br label %{after}")
        self._begin(after)

    def loop(
        self,
        start: Index,
        stop: Index,
        step: Index,
        body: Callable[..., Any],
        carried: Sequence[Register] = (),
        may_be_empty: bool = False,
    ) -> list[Register]:
        """`carried = body(i, *carried)` for i in range(start, stop, step). Say so if run-time bounds may be empty."""
        if isinstance(start, int) and isinstance(stop, int):
            if stop <= start or (isinstance(step, int) and stop - start <= step):
                return list(body(start, *carried) or ()) if start < stop else list(carried)
            may_be_empty = False
        head, after, before = self._name(), self._name(), self._block
        if may_be_empty:
            self.emit(f"br {self.index(start) < stop}, label %{head}, label %{after}")
        else:
            self.emit(f"br label %{head}")
        self._begin(head)
        initial = [self.index(start), *carried]
        first = len(self._lines)
        inside = [self.value("", x.dtype, x.lanes) for x in initial]  # phis, filled in below
        results = list(body(*inside) or ())
        following = [inside[0] + step, *results]
        self.emit(f"br {following[0] < self.index(stop)}, label %{head}, label %{after}")
        phis = [f"phi {a.type} [{a.text}, %{before}], [{b.text}, %{self._block}]" for a, b in zip(initial, following)]
        for i, phi in enumerate(phis):
            self._lines[first + i] += phi
        self._begin(after)
        return [self.value(phi, x.dtype, x.lanes) for phi, x in zip(phis[1:], results)] if may_be_empty else results


def _stored(dtype: np.dtype) -> np.dtype:
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def _type_in(argument: str) -> str:
    return argument[: argument.index(">") + 1] if argument.startswith("<") else argument.partition(" ")[0]
