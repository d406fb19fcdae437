"""Rewrites for runtimes that fuse little: they broadcast by themselves, select slowly, and have a fast convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..ir.graph import Graph
from ..ir.loops import LOOPS
from ..ir.rewrites import drop_unchanging, merge_reshapings, scalar_of
from ..ir.rewriting import matches, rewrite
from ..node import CONSTANT, OPS, Node, Op, Shape, Type, Value, make

_CONV = Op("conv")
"""ONNX's Conv, with its layout and attributes. It is no primitive, and exists only on the way to a file."""

_VIEWS = ("slice", "permute_dims", "reshape", "assemble")


def for_runtimes(graph: Graph) -> Graph:
    own = [_leave_broadcasts, _rectifier, _product_with_patches, _sum_over_taps, _in_bodies]
    sharing = matches(CONSTANT.name)(functools.partial(_share_constant, {}))
    return rewrite(graph, [*own, sharing, drop_unchanging, merge_reshapings])


def _share_constant(known: dict[Hashable, Node], node: Node) -> Value | None:
    """`rewrite` merges only small constants that are equal, which would make the ops depend on a free size."""
    first = known.setdefault((node.types, node.attrs["value"].tobytes()), node)
    return None if first is node else Value(first)


@matches(*LOOPS)
def _in_bodies(node: Node) -> list[Value] | None:
    if node.attrs.get("for_runtimes"):
        return None
    attrs = {**node.attrs, "body": for_runtimes(node.attrs["body"]), "for_runtimes": True}
    return Node(node.op, node.inputs, attrs, node.types, node.source).outputs


@matches(where=lambda op: op.signature is not None)
def _leave_broadcasts(node: Node) -> Value | None:
    cores = tuple(x.node.inputs[0] if x.node.op.name == "broadcast_to" else x for x in node.inputs)
    if cores == node.inputs or np.broadcast_shapes(*(x.shape for x in cores)) != node.types[0].shape:
        return None
    return Value(node.with_inputs(cores))


@matches("where")
def _rectifier(node: Node) -> Value | None:
    """where(x <= 0, 0, x) as a maximum."""
    test, zero, x = node.inputs[0].node, *node.inputs[1:]
    if test.op.name != "less_equal" or test.inputs[0] != x or x.type != node.types[0]:
        return None
    if scalar_of(zero) != 0 or scalar_of(test.inputs[1]) != 0:
        return None
    return Value(Node(OPS["maximum"], [x, zero], {}, node.types))


@matches("matmul")
def _product_with_patches(node: Node) -> Value | None:
    rows, weight = node.inputs
    if len(rows.shape) != 2 or rows.node.op.name != "reshape":
        return None
    patches = rows.node.inputs[0]
    rank, odd = divmod(len(patches.shape) - 2, 2)
    if odd or rank < 1 or math.prod(patches.shape[rank + 1 :]) != rows.shape[1]:
        return None
    return _convolution(node, patches, weight, rank, groups=1)


@matches("sum")
def _sum_over_taps(node: Node) -> Value | None:
    """A thin convolution: patches that end in (channels / groups, groups, 1), times a weight with results there."""
    terms, rank = node.inputs[0], len(node.attrs["axes"]) - 1
    if rank < 1 or terms.node.op.name != "multiply" or len(terms.shape) != 2 * rank + 4:
        return None
    if tuple(node.attrs["axes"]) != tuple(range(rank + 1, 2 * rank + 2)) or 1 not in terms.shape[-3:-1]:
        return None
    patches, weight = terms.node.inputs
    if patches.shape != (*terms.shape[:-1], 1) or weight.shape != terms.shape[rank + 1 :]:
        return None
    *leading, each, groups, _ = patches.shape
    return _convolution(node, make("reshape", patches, shape=(*leading, each * groups)), weight, rank, groups)


def _convolution(node: Node, patches: Value, weight: Value, rank: int, groups: int) -> Value | None:
    """`node` as a Conv, if `patches` (batch, *steps, *taps, channels) are evenly spaced windows of some tensor."""
    if patches.dtype != np.float32 or not math.prod(patches.shape) * math.prod(weight.shape):
        return None
    batch, channels = patches.shape[0], patches.shape[2 * rank + 1]
    steps, taps = patches.shape[1 : rank + 1], patches.shape[rank + 1 : 2 * rank + 1]
    source = patches
    while len(source.shape) != rank + 2:
        if source.node.op.name not in _VIEWS:
            return None
        source = source.node.inputs[0]
    # The nearest tensor of that rank may be one tap's slice, so those that it was cut from are tried too.
    while not (view := _view(patches, source)) and source.node.op.name == "slice":
        source = source.node.inputs[0]
    units = _strides(source.shape)
    if not view or (source.shape[0], source.shape[-1]) != (batch, channels):
        return None
    first, *starts, last = map(int, np.unravel_index(view.offset, source.shape))
    moves = [view.strides[i] / unit if patches.shape[i] > 1 else 1 for i, unit in enumerate(units[:-1] + units[1:])]
    if first or last or moves[0] != 1 or moves[-1] != 1 or any(move < 1 or move % 1 for move in moves):
        return None
    strides, dilations = tuple(map(int, moves[1 : rank + 1])), tuple(map(int, moves[rank + 1 : -1]))
    window = []
    for size, start, count, stride, width, apart in zip(source.shape[1:], starts, steps, strides, taps, dilations):
        stop = start + (count - 1) * stride + (width - 1) * apart + 1
        if stop > size:
            return None
        window.append(range(start, size if size - stop < stride else stop))  # Conv drops less than a stride by itself
    if window != [range(size) for size in source.shape[1:-1]]:
        source = make("slice", source, window=(range(batch), *window, range(channels)))
    out = math.prod(node.types[0].shape) // (batch * math.prod(steps))
    weight = make("reshape", weight, shape=(*taps, channels // groups, out))
    operands = [
        make("permute_dims", source, axes=(0, rank + 1, *range(1, rank + 1))),
        make("permute_dims", weight, axes=(rank + 1, rank, *range(rank))),
    ]
    attrs = {"strides": strides, "dilations": dilations, "group": groups}
    result = Value(Node(_CONV, operands, attrs, [Type((batch, out, *steps), patches.dtype)]))
    return make("reshape", make("permute_dims", result, axes=(0, *range(2, rank + 2), 1)), shape=node.types[0].shape)


class _View(NamedTuple):
    """Where a tensor's elements lie in another, counted in the elements of that one in order."""

    offset: int
    strides: Shape


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _view(x: Value, source: Value) -> _View | None:
    node = x.node
    if x == source:
        return _View(0, _strides(x.shape))
    if node.op.name == "assemble":
        return _stacked(node, source)
    if node.op.name not in _VIEWS or not (inner := _view(node.inputs[0], source)):
        return None
    if node.op.name == "permute_dims":
        return _View(inner.offset, tuple(inner.strides[axis] for axis in node.attrs["axes"]))
    if node.op.name == "slice":
        pairs = list(zip(node.attrs["window"], inner.strides))
        return _View(inner.offset + sum(r.start * unit for r, unit in pairs), tuple(r.step * unit for r, unit in pairs))
    return _split(inner, node.inputs[0].shape, x.shape)


def _split(view: _View, old: Shape, new: Shape) -> _View | None:
    """A reshape that only splits axes, or adds and drops those of size 1."""
    axes = iter([(size, stride) for size, stride in zip(old, view.strides) if size != 1])
    strides, left, unit = [], 1, 0
    for size in new:
        if left == 1 and size != 1:
            left, unit = next(axes)
        if left % size:
            return None
        left //= size
        strides.append(unit * left if size != 1 else 0)
    return _View(view.offset, tuple(strides))


def _stacked(node: Node, source: Value) -> _View | None:
    """A stack of views that differ only by equal steps in their offsets."""
    shape, count = node.types[0].shape, len(node.inputs)
    whole = tuple(map(range, shape))
    for axis in range(len(shape)):
        stack = tuple((*whole[:axis], range(i, i + 1), *whole[axis + 1 :]) for i in range(count))
        if shape[axis] == count > 1 and node.attrs["windows"] == stack:
            first, second, *rest = (_view(x, source) for x in node.inputs)
            if not first or not second:
                return None
            step = second.offset - first.offset
            if [second, *rest] == [first._replace(offset=first.offset + i * step) for i in range(1, count)]:
                return _View(first.offset, (*first.strides[:axis], step, *first.strides[axis + 1 :]))
    return None
