"""A group of fused statements as a kernel and its operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from .kernel import Access, Instruction, Kernel, Launch
from .statements import INDEX, Statement
from .views import Buffer, View, merge_axes

Axes = Sequence[int | None]
"""For each axis of a kernel, the axis of a squeezed view that it runs along, if any."""


class _Accesses:
    """The operands of one kernel, and the way in which each buffer is walked: None unless position for position."""

    def __init__(self) -> None:
        self.views: list[View] = []
        self.loads: dict[Buffer, set[object]] = defaultdict(set)
        self.stores: list[tuple[Buffer, object]] = []

    def add(self, view: View, axes: Axes, *, write: bool = False, part: object = None) -> int:
        strides = view.squeezed().strides
        walk = View(view.buffer, (), tuple([0 if axis is None else strides[axis] for axis in axes]), view.offset)
        way = part and (part, walk.offset, walk.strides)
        if write:
            self.stores.append((view.buffer, way))
        elif view.buffer is not INDEX:
            self.loads[view.buffer].add(way)
        if part is None or walk not in self.views:
            self.views.append(walk)
            return len(self.views) - 1
        return self.views.index(walk)


class _Code:
    """The instructions of a prologue or a body."""

    def __init__(self, accesses: _Accesses, axes: Axes, stored: set[Buffer]) -> None:
        self._accesses, self._axes, self._stored = accesses, axes, stored
        self._positions: dict[Instruction, int] = {}
        self._registers: dict[Buffer, int] = {}
        self._stores: list[Instruction] = []
        self._part = object()  # stands for it in `accesses`, where it would itself make a cycle

    def _emit(self, instruction: Instruction) -> int:
        return self._positions.setdefault(instruction, len(self._positions))

    def _value(self, view: View) -> int:
        buffer = view.buffer
        if buffer in self._registers:
            return self._registers[buffer]
        if buffer.data is not None and buffer.data.size == 1:
            bits = buffer.data.view(f"u{buffer.dtype.itemsize}").item()
            return self._emit(Instruction("constant", buffer.dtype, (), bits))
        access = self._accesses.add(view, self._axes, part=self._part)
        return self._emit(Instruction("index" if buffer is INDEX else "load", buffer.dtype, (), access))

    def add(self, statement: Statement, is_root: bool = False) -> None:
        op, target, operands = statement.op, statement.target, statement.operands
        dtype = target.buffer.dtype
        if is_root:
            result = self._emit(Instruction("root", dtype))
        elif op == "gather":
            table = self._accesses.add(operands[0], self._axes)
            result = self._emit(Instruction(op, dtype, (self._value(operands[1]),), (table, statement.attr)))
        elif op in ("copy", "scatter"):
            result = self._value(operands[0])
        else:
            result = self._emit(Instruction(op, dtype, tuple(map(self._value, operands)), statement.attr))
        if statement.defines:
            self._registers[target.buffer] = result
        if op == "scatter":
            attr = self._accesses.add(target, self._axes, write=True), statement.adds, statement.attr
            self._stores.append(Instruction("store", dtype, (result, self._value(operands[1])), attr))
        elif target.buffer in self._stored:
            attr = self._accesses.add(target, self._axes, write=True, part=self._part), statement.adds, 0
            self._stores.append(Instruction("store", dtype, (result,), attr))

    def finish(self, statements: list[Statement], result: View | None = None) -> tuple[Instruction, ...]:
        for statement in statements:
            self.add(statement)
        last = [Instruction("copy", result.buffer.dtype, (self._value(result),))] if result else []
        # Stores come after all loads, which is what lets a kernel work in place.
        return (*self._positions, *self._stores, *last)


def launch_of(prologue: list[Statement], root: Statement | None, body: list[Statement], stored: set[Buffer]) -> Launch:
    """`stored` holds the buffers that must be written to memory."""
    accesses = _Accesses()
    opening: tuple[Instruction, ...] = ()
    reduced: tuple[int, ...] = ()
    if root is None:
        shape = body[-1].target.squeezed().shape
    elif root.op == "matmul":
        a, b, *tables = root.operands
        *batch, rows, columns = root.target.shape
        rank = len(batch)
        space = [view.with_axis(rank + 1, columns) for view in (a, *tables)]
        space.insert(1, b.permuted([*range(rank), -1, *range(rank, len(b.shape) - 1)]).with_axis(rank, rows))
        shape, reduced = (*[size for size in batch if size != 1], rows, columns), a.shape[rank + 1 :]
        for view in space:
            accesses.add(view, _real_axes(shape + reduced))
    else:
        (source,) = root.operands
        real = [axis for axis, size in enumerate(source.shape) if size != 1]
        order = sorted(range(len(real)), key=lambda i: real[i] in root.attr)
        sizes, count = source.squeezed().permuted(order).shape, sum(axis not in root.attr for axis in real)
        shape, reduced = sizes[:count], sizes[count:]
        if root.op == "cumulative_sum":
            accesses.add(root.target, order, write=True)
        opening = _Code(accesses, order, stored).finish(prologue, source)
    code = _Code(accesses, _real_axes(shape) + [None] * len(reduced), stored)
    if root and root.op != "cumulative_sum":
        code.add(root, is_root=True)
    closing = code.finish(body)

    views, rank = accesses.views, len(shape)
    outer, inner = [view.strides[:rank] for view in views], [view.strides[rank:] for view in views]
    if not (root and root.op == "matmul"):
        (shape, outer), (reduced, inner) = merge_axes(shape, outer), merge_axes(reduced, inner)
    walks = tuple(Access(view.buffer.dtype, a + b) for view, a, b in zip(views, outer, inner))
    statements = [*prologue, *([root] if root else []), *body]
    ops = {statement.op for statement in statements}
    return Launch(
        Kernel(shape, walks, closing, root.op if root else None, reduced, opening, "scatter" in ops),
        [None if view.buffer is INDEX else (view.buffer, view.offset) for view in views],
        [statement.node for statement in statements if statement.node],
        reads=list(accesses.loads),
        writes=[buffer for buffer, _ in accesses.stores],
        may_fail="check_range" in ops,
        in_place={(r, w) for r, ways in accesses.loads.items() for w, way in accesses.stores if way and ways == {way}},
    )


def _real_axes(shape: tuple[int, ...]) -> list[int | None]:
    positions = iter(range(len(shape)))
    return [None if size == 1 else next(positions) for size in shape]
