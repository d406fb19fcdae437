"""A graph as a list of statements, each of which fills a buffer, or part of one, from views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdl.backend import CONSTANT, VARIABLE, Graph, Node, Shape, Storage, Value, dtypes

from .expansions import expanded
from .kernel import HostCall, Loop, Step, While
from .overlaps import in_runs, side_by_side
from .views import Buffer, View, margins_of, padded_row_length

REDUCTIONS = ("sum", "max", "min", "cumulative_sum")
_NEAR_BYTES = 64 * 1024
_FEW_COLUMNS, _FAR_COLUMNS = 64, 256

INDEX = Buffer((), dtypes.uint64, temporary=False)
"""A view of this stands for its own offsets."""


@dataclass(eq=False)
class Statement:
    """`target = op(*operands)`. Unless it is a reduction or a product, all its views have one shape."""

    op: str
    target: View
    operands: tuple[View, ...]
    node: Node | None
    attr: Any = None
    defines: bool = True  # whether it alone writes its buffer, which then need not exist in memory
    adds: bool = False  # whether it adds to what the target holds
    base: Buffer | None = None  # for a scatter, what its target was copied from


Body = Callable[[Graph, list[View], list[Buffer], list[Buffer], bool], list[Step]]
"""Lowers a loop's body: (graph, inputs, outputs, state, whether a failure discards the state) -> steps."""


class Translation:
    """Walks a graph once. `statements` may hold finished steps too, which nothing fuses with."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[View],
        variables: dict[Storage, Buffer],
        destinations: dict[Value, Buffer],
        lower_body: Body,
        for_caches: bool,
    ) -> None:
        self.statements: list[Statement | Step] = []
        self.views: dict[Value, View] = dict(zip(graph.inputs, inputs))
        self.kept: set[Buffer] = set()  # results, which must reach memory
        self._variables, self._lower_body, self._for_caches = variables, lower_body, for_caches
        self._own: set[Buffer] = set()
        self._overlapping: dict[Buffer, View] = {}  # copies that are larger than their originals, which products avoid
        self._node: Node | None = None
        # A value that will replace a Variable is made in that Variable's layout.
        self._layouts = {value.node: buffer for value, buffer in destinations.items() if buffer.row_length}
        for node in graph.nodes:
            if Value(node) not in self.views:
                self._node = node
                self.views.update(zip(node.outputs, self._translate(node, [self.views[x] for x in node.inputs])))

    def result(self, value: Value, like: Buffer) -> Buffer:
        """A buffer in the layout of `like` that holds `value` and no other result."""
        view, self._node = self.views[value], value.node
        usable = view.buffer in self._own and view.is_whole() and view.buffer.row_length == like.row_length
        if not usable or view.buffer in self.kept:
            view = self._copy(view, like.row_length)
        self.kept.add(view.buffer)
        return view.buffer

    def _new(self, shape: Shape, dtype: np.dtype, row_length: int | None = None) -> View:
        like = self._layouts.get(self._node) if self._node and "body" not in self._node.attrs else None
        buffer = Buffer(shape, dtype, row_length=like.row_length if like and like.shape == shape else row_length)
        self._own.add(buffer)
        return buffer.view()

    def _copy(self, view: View, row_length: int | None = None) -> View:
        return self._write("copy", Buffer(view.shape, view.buffer.dtype, row_length=row_length).view(), view)

    def _write(self, op: str, target: View, *operands: View, **fields: Any) -> View:
        if target.size:
            self.statements.append(Statement(op, target, operands, self._node, **fields))
        return target

    def _define(self, op: str, shape: Shape, dtype: np.dtype, *operands: View, attr: Any = None) -> View:
        return self._write(op, self._new(shape, dtype), *operands, attr=attr)

    def _started_from(self, view: View, row_length: int | None = None) -> View:
        """A new buffer that holds a copy of `view`, for later statements to change."""
        return self._write("copy", self._new(view.shape, view.buffer.dtype, row_length), view, defines=False)

    def _translate(self, node: Node, operands: list[View]) -> list[View]:
        name, (shape, dtype), attrs = node.op.name, node.types[0], node.attrs
        if node.op is CONSTANT:
            return [Buffer(shape, dtype, temporary=False, data=attrs["value"]).view()]
        if node.op is VARIABLE:
            return [self._variables[attrs["variable"]].view()]
        if "body" in attrs:
            return self._scan(node, *operands)
        if name in REDUCTIONS:
            axes = attrs["axes"] if "axes" in attrs else (attrs["axis"],)
            return [
                self._define(name, shape, dtype, *operands, attr=axes) if operands[0].size else _zeros(shape, dtype)
            ]
        if method := _TRANSLATIONS.get(name):
            options = {key: value for key, value in attrs.items() if key not in ("shape", "dtype")}
            return [method(self, shape, dtype, *operands, **options)]
        is_integer_power = name == "pow" and dtype.kind != "f"
        if node.op.signature and not is_integer_power:
            return [self._define(name, shape, dtype, *operands)]
        results = [self._new(*kind) for kind in node.types]
        reads, writes = [x.buffer for x in operands], [x.buffer for x in results]
        self.statements.append(HostCall(node, operands, reads=reads, writes=writes, may_fail=True))
        return results

    def _check_range(self, shape: Shape, dtype: np.dtype, indices: View, size: int, wrap: bool, what: str) -> View:
        return self._define("check_range", shape, dtype, indices, attr=(size, wrap))

    def _check(self, shape: Shape, dtype: np.dtype, condition: View, **attrs: Any) -> View:
        """Kernels know one way to fail, so a false condition becomes index 1 into a table of one row."""
        violated = self._define("bitwise_invert", shape, dtype, condition)
        index = self._define("astype", shape, dtypes.int32, violated)
        self._define("check_range", shape, dtypes.int64, index, attr=(1, False))
        return condition

    def _reshape(self, shape: Shape, dtype: np.dtype, x: View) -> View:
        if view := x.reshaped(shape):
            return view
        copy = self._copy(x)
        if x.size > math.prod(x.buffer.shape):
            self._overlapping[copy.buffer] = x
        return self._reshape(shape, dtype, copy)

    def _permute_dims(self, shape: Shape, dtype: np.dtype, x: View, axes: tuple[int, ...]) -> View:
        return x.permuted(axes)

    def _broadcast_to(self, shape: Shape, dtype: np.dtype, x: View) -> View:
        return x.broadcast(shape)

    def _slice(self, shape: Shape, dtype: np.dtype, x: View, window: tuple[range, ...]) -> View:
        return x.window(window)

    def _assemble(self, shape: Shape, dtype: np.dtype, *parts: View, windows: Any, overlap: bool) -> View:
        if joined := side_by_side(parts, windows, shape):
            return self._reshape(shape, dtype, joined)
        covered = not overlap and sum(part.size for part in parts) == math.prod(shape)
        is_padding = len(parts) == 1 and parts[0].size > _NEAR_BYTES and all(r.step == 1 for r in windows[0])
        result = self._new(shape, dtype) if covered or is_padding else self._started_from(_zeros(shape, dtype))
        for margin in margins_of(windows[0], shape) if is_padding else ():
            self._write("copy", result.window(margin), _zeros(tuple(map(len, margin)), dtype), defines=False)
        for part, window in zip(parts, windows):
            self._write("copy", result.window(window), part, defines=False, adds=overlap)
        return result

    def _gather(self, shape: Shape, dtype: np.dtype, x: View, rows: View) -> View:
        if not x.size:
            return _zeros(shape, dtype)  # nothing to read, or the range check has failed
        return self._define("gather", shape, dtype, *_by_rows(x, rows), attr=x.strides[0])

    def _scatter(self, shape: Shape, dtype: np.dtype, x: View, rows: View, values: View, add: bool) -> View:
        # Sums that start from a constant may have any layout, and a row is added to sooner if it starts on a line.
        padded = self._for_caches and not any(x.strides) and values.size > 4 * x.size
        result = self._started_from(x, padded_row_length(shape, dtype) if padded else None)
        if result.size:
            target, rows = _by_rows(result, rows)
            self._write("scatter", target, values, rows, attr=result.strides[0], defines=False, adds=add, base=x.buffer)
        return result

    def _uniform(self, shape: Shape, dtype: np.dtype, counter: View) -> View:
        key = self._define("scramble", counter.shape, dtypes.uint64, counter)
        drawn = shape[len(counter.shape) :]  # by each counter
        keys = key._replace(shape=shape, strides=key.strides + (0,) * len(drawn))
        positions = Buffer(drawn, dtype).view()._replace(buffer=INDEX)
        return self._define("uniform", shape, dtype, keys, positions.broadcast(shape))

    def _matmul(self, shape: Shape, dtype: np.dtype, a: View, b: View, precision: str | None = None) -> View:
        rows, inner, columns = shape[-2], a.shape[-1], shape[-1]
        if not inner:
            return _zeros(shape, dtype)
        is_dot = columns == 1 or (rows == 1 and b.strides[-1] != 1)
        if dtype.kind == "f" and inner > 1 and not is_dot:
            original = self._overlapping.get(a.buffer) if self._for_caches else None
            if operands := original and in_runs(a, b, original):
                return self._define("matmul", shape, dtype, *operands)
            is_far = _spans(a) > _NEAR_BYTES and (columns > _FEW_COLUMNS or a.strides[-1] > _FAR_COLUMNS)
            if self._for_caches and _is_strided(a) and min(rows, inner) >= 16 and is_far:
                a = self._copy(a)  # each tile would take a cache miss for every column
            return self._define("matmul", shape, dtype, a, b)
        # Too thin to gain from tiles: a sum of products, which fuses into one pass over the operands.
        rank = len(shape)
        left = a.with_axis(rank - 1, columns)
        right = b.permuted([*range(rank - 2), rank - 1, rank - 2]).with_axis(rank - 2, rows)
        total = self._define("multiply", left.shape, dtype, left, right)
        if inner > 1:
            total = self._define("sum", (*shape, 1), dtype, total, attr=(rank,))
        return self._reshape(shape, dtype, total)

    def _scan(self, node: Node, length: View, *operands: View) -> list[View]:
        body, count, moving_count = node.attrs["body"], node.attrs["carries"], node.attrs["carries"] + node.attrs["xs"]
        kind_of_step = While if node.op.name == "while" else Loop
        is_branch = kind_of_step is Loop and node.attrs["capacity"] == 1
        full = (
            kind_of_step is Loop
            and length.buffer.data is not None
            and length.buffer.data.size == 1
            and length.buffer.data == node.attrs["capacity"]
        )
        # A branch keeps the layout of what it carries, so that it can work on a Variable itself.
        carries = [
            self._started_from(x, x.buffer.row_length if is_branch and x == x.buffer.view() else None)
            for x in operands[:count]
        ]
        ys = [self._new(*kind) if full else self._started_from(_zeros(*kind)) for kind in node.types[count:]]
        xs = operands[count:moving_count]
        # A transpose that every step reads is worth laying out once.
        fixed = [
            self._copy(x, padded_row_length(x.shape, x.buffer.dtype)) if self._for_caches and _is_strided(x) else x
            for x in operands[moving_count:]
        ]
        moving = [(Buffer(x.shape[1:], x.buffer.dtype, temporary=False), x) for x in (*xs, *ys)]
        items = [View(buffer, x.shape[1:], x.strides[1:]) for buffer, x in moving[: len(xs)]]
        outputs = [buffer for buffer, _ in moving[len(xs) :]]
        results = Graph(body.inputs, body.outputs[count:] + body.outputs[:count], checks=body.checks)
        steps = self._lower_body(
            expanded(results), carries + items + fixed, outputs, [x.buffer for x in carries], not is_branch
        )
        self.statements.append(
            kind_of_step(
                steps,
                length,
                node.attrs["reverse"],
                moving,
                is_branch,
                reads=[x.buffer for x in (length, *xs, *fixed)],
                writes=[x.buffer for x in carries + ys],
                may_fail=not is_branch or any(step.may_fail for step in steps),  # Ctrl-C can end a loop
            )
        )
        return carries + ys


_TRANSLATIONS: dict[str, Callable[..., View]] = {
    "check": Translation._check,
    "check_range": Translation._check_range,
    "reshape": Translation._reshape,
    "permute_dims": Translation._permute_dims,
    "broadcast_to": Translation._broadcast_to,
    "slice": Translation._slice,
    "assemble": Translation._assemble,
    "gather": Translation._gather,
    "scatter": Translation._scatter,
    "uniform": Translation._uniform,
    "matmul": Translation._matmul,
}


def _zeros(shape: Shape, dtype: np.dtype) -> View:
    return Buffer((), dtype, temporary=False, data=np.zeros((), dtype)).view().broadcast(shape)


def _spans(x: View) -> int:
    """The bytes from the first to the last element of a row."""
    return x.shape[-1] * x.strides[-1] * x.buffer.dtype.itemsize


def _is_strided(x: View) -> bool:
    return len(x.shape) > 1 and min(x.shape[-2:]) > 1 and x.strides[-1] > 1 and all(x.strides)


def _by_rows(table: View, rows: View) -> tuple[View, View]:
    """Row 0 of `table`, and `rows`, both over the shape of `table[rows]`."""
    shape, inner = rows.shape + table.shape[1:], len(table.shape) - 1
    first_row = table._replace(shape=shape, strides=(0,) * len(rows.shape) + table.strides[1:])
    return first_row, rows._replace(shape=shape, strides=rows.strides + (0,) * inner)
