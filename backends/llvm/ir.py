"""A small writer of LLVM IR text: modules, functions, memory and control flow."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphdl.backend import dtypes

from .registers import Register, suffix_of, type_of
from .sizes import Size, derived, is_fixed

_CACHE_LINE = 64
_MOST_ON_STACK = 16 * 1024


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
            return f"llvm.masked.{names[0]}.{suffix_of(dtype, lanes)}.p0", f"ptr {pointer}"
        pointers = self.assign(f"getelementptr {type_of(dtype)}, ptr {pointer}, {at}")
        return f"llvm.masked.{names[1]}.{suffix_of(dtype, lanes)}.v{lanes}p0", f"<{lanes} x ptr> {pointers}"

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
