"""The primitives that take parts out of tensors and put parts together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..base import dtypes
from ..core import Pieces, Tensor, Variable, Window, apply
from ..ir.batching import merged, merged_rows, reshaped, shared
from ..node import Node, Shape, Type, Value, make, primitive
from .creation import arange, zeros, zeros_like
from .elementwise import where
from .shapes import reshape


def _scatter_values_rule(g: Tensor, out: Tensor, x: Tensor, rows: Tensor, values: Tensor, add: bool) -> Tensor:
    if add:
        return gather(g, rows)
    order = arange(len(rows))
    last_write = gather(scatter(zeros(len(x), dtypes.int64), rows, order, add=False), rows) == order
    return where(reshape(last_write, (len(rows),) + (1,) * (x.ndim - 1)), gather(g, rows), 0)


def _batch_assemble(node: Node, *parts: Value) -> Value:
    size = parts[0].shape[0]
    windows = tuple((range(size), *window) for window in node.attrs["windows"])
    return make("assemble", *parts, windows=windows, shape=(size, *node.attrs["shape"]), overlap=node.attrs["overlap"])


def _batch_gather(node: Node, x: Value, rows: Value) -> Value:
    table = shared(x)
    return make("gather", table, rows) if table else make("gather", merged(x), merged_rows(rows, x.shape[1]))


def _batch_scatter(node: Node, x: Value, rows: Value, values: Value) -> Value:
    operands = map(merged, (x, merged_rows(rows, x.shape[1]), values))
    return reshaped(make("scatter", *operands, add=node.attrs["add"]), x.shape)


_SLICE = primitive(
    "slice",
    lambda x, window: Type(tuple(map(len, window)), x.dtype),
    lambda g, out, x, window: Pieces(x, [(window, g)]),
    batch=lambda node, x: make("slice", x, window=(range(x.shape[0]), *node.attrs["window"])),
    has_plain_rules=False,
)
_ASSEMBLE = primitive(
    "assemble",
    lambda *parts, windows, shape, overlap: Type(shape, parts[0].dtype),
    joint_rule=lambda gs, outs, parts, wanted, windows, shape, overlap: [
        take_window(gs[0], window) if want else None for window, want in zip(windows, wanted)
    ],
    batch=_batch_assemble,
)
_GATHER = primitive(
    "gather",
    lambda x, rows: Type(rows.shape + x.shape[1:], x.dtype),
    lambda g, out, x, rows: Pieces(x, [(reshape(rows, rows.size), reshape(g, (rows.size, *x.shape[1:])))]),
    batch=_batch_gather,
    has_plain_rules=False,
)
_SCATTER = primitive(
    "scatter",
    lambda x, rows, values, add: x,
    lambda g, out, x, rows, values, add: g if add else scatter(g, rows, zeros_like(values), add=False),
    None,
    _scatter_values_rule,
    batch=_batch_scatter,
)


def whole(shape: Shape) -> Window:
    return tuple(map(range, shape))


def along(shape: Shape, axis: int, positions: range) -> Window:
    return (*whole(shape[:axis]), positions, *whole(shape[axis + 1 :]))


def take_window(x: Tensor, window: Window) -> Tensor:
    return x if window == whole(x.shape) else apply(_SLICE, x, window=window)


def assemble(parts: Sequence[Tensor], windows: Sequence[Window], shape: Shape, overlap: bool = True) -> Tensor:
    """Zeros of `shape`, with each part added at its window. Without `overlap`, the caller knows that none meet."""
    if len(parts) == 1 and windows[0] == whole(shape):
        return parts[0]
    return apply(_ASSEMBLE, *parts, windows=tuple(windows), shape=shape, overlap=overlap and _may_overlap(windows))


def _may_overlap(windows: Sequence[Window]) -> bool:
    for ranges in zip(*windows):
        spans = sorted((min(r[0], r[-1]), max(r[0], r[-1])) for r in ranges if r)
        if all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans)):
            return False
    return len(windows) > 1


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], for int64 `rows` that are known to be in range."""
    return x.look_up(_GATHER, rows) if type(x) is Variable else apply(_GATHER, x, rows)


def scatter(x: Tensor, rows: Tensor, values: Tensor, add: bool) -> Tensor:
    """`x` with `values` written or added, in order, at the 1-d int64 `rows`, which are known to be in range."""
    return apply(_SCATTER, x, rows, values, add=add)
