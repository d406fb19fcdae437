"""The batching rule of `scan` and `while`: one loop for all examples, in which those that have finished stand still."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import dtypes
from ..node import INPUT, Node, Value, broadcast, constant, leaf, make, make_node
from .batching import Batch, axis_moved, by_example, repeated, reshaped, running_sums, shared, zeros_like
from .graph import Graph


class _Loop(NamedTuple):
    """The parts of the new loop."""

    operands: list[Value]
    inputs: list[Value]  # of its body
    outputs: list[Value]
    carries: int


def batch_loop(node: Node, steps: Value, *operands: Value) -> Sequence[Value]:
    carries = range(node.attrs["carries"])
    length = shared(steps)
    if length is None:
        return _uneven_loop(node, steps, operands)
    body, size = node.attrs["body"], steps.shape[0]
    mapped = [shared(x) is None for x in operands]
    while True:  # a carry that starts out shared may not stay so
        inputs = _inputs(body, mapped, size)
        batch = _through(body, inputs, mapped, size)
        spreading = [i for i in carries if batch.is_mapped(body.outputs[i]) and not mapped[i]]
        if not spreading:
            break
        mapped = [is_mapped or i in spreading for i, is_mapped in enumerate(mapped)]
    if node.op.name == "while" and mapped[0]:
        return _uneven_loop(node, steps, operands)
    stacked = [mapped[i] if i in carries else batch.is_mapped(x) for i, x in enumerate(body.outputs)]
    outputs = [batch.each(x) if has_axis else batch.common(x) for x, has_axis in zip(body.outputs, stacked)]
    loop = _Loop([length, *_operands(node, operands, mapped)], inputs, outputs, len(carries))
    return _results(node, loop, batch, stacked, among=None)


def _uneven_loop(node: Node, steps: Value, operands: Sequence[Value]) -> Sequence[Value]:
    """As many steps as the longest example takes.

    Three carries come first: whether any example goes on, the step's position, and the lengths.
    """
    body, count, size = node.attrs["body"], node.attrs["carries"], steps.shape[0]
    mapped = [i < count or shared(x) is None for i, x in enumerate(operands)]
    own = [leaf(INPUT, (), dtypes.bool_), leaf(INPUT, (), dtypes.int64), leaf(INPUT, *steps.type)]
    (_, position, lengths), inputs = own, _inputs(body, mapped, size)

    def active(position: Value, lengths: Value, carries: Sequence[Value]) -> Value:
        within = make("less", repeated(position, size), lengths)
        return make("bitwise_and", within, reshaped(carries[0], (size,))) if node.op.name == "while" else within

    stepping = active(position, lengths, inputs)
    batch = _through(body, _harmless(body, inputs, mapped, stepping), mapped, size)
    results = [batch.each(x) for x in body.outputs]
    idle = [*inputs[:count], *(zeros_like(y) for y in results[count:])]
    results = [make("where", by_example(stepping, x.shape), x, old) for x, old in zip(results, idle)]

    longest, stride = _largest(steps), _integer(-1 if node.attrs["reverse"] else 1)
    first = make("add", longest, stride) if node.attrs["reverse"] else _integer(0)
    following = make("add", position, stride)
    outputs = [_largest(active(following, lengths, results)), following, lengths, *results]
    start = [_largest(active(first, steps, operands)), first, steps, *_operands(node, operands, mapped)]
    loop = _Loop([longest, *start], own + inputs, outputs, len(own) + count)
    return _results(node, loop, batch, [True] * len(results), among=stepping)


def _largest(x: Value) -> Value:
    return reshaped(make("max", x, axes=(0,)), ()) if x.shape[0] else constant(0, x.dtype)


def _harmless(body: Graph, inputs: list[Value], mapped: Sequence[bool], active: Value) -> list[Value]:
    """The inputs, where an idle example repeats the work of an active one if its own could raise or never end."""
    (size,) = active.shape
    if not size or not (body.checks or any("body" in node.attrs for node in body.nodes)):
        return inputs
    stand_in = broadcast(make("argmax", active, axes=(0,)), (size,))
    rows = make("where", active, constant(np.arange(size), dtypes.int64), stand_in)
    return [make("gather", x, rows) if is_mapped else x for x, is_mapped in zip(inputs, mapped)]


def _integer(number: int) -> Value:
    return constant(number, dtypes.int64)


def _inputs(body: Graph, mapped: Sequence[bool], size: int) -> list[Value]:
    return [leaf(INPUT, (size, *x.shape) if has_axis else x.shape, x.dtype) for x, has_axis in zip(body.inputs, mapped)]


def _through(body: Graph, inputs: Sequence[Value], mapped: Sequence[bool], size: int) -> Batch:
    batch = Batch(size)
    for example, value, is_mapped in zip(body.inputs, inputs, mapped):
        batch.bind(example, value, is_mapped)
    batch.extend([*body.outputs, *body.checks])
    return batch


def _operands(node: Node, operands: Sequence[Value], mapped: Sequence[bool]) -> list[Value]:
    """The xs have their steps first, and then their examples."""
    xs = range(node.attrs["carries"], node.attrs["carries"] + node.attrs["xs"])
    laid_out = [axis_moved(x, 0, 1) if i in xs else x for i, x in enumerate(operands)]
    return [new if is_mapped else shared(x) or x for x, new, is_mapped in zip(operands, laid_out, mapped)]


def _results(node: Node, loop: _Loop, batch: Batch, stacked: Sequence[bool], among: Value | None) -> list[Value]:
    """Those of `node`, and its `running_sums`. Each sum is carried both ways, and a rewrite drops what is not used."""
    terms = batch.totals(list(running_sums(node).values()), among)
    sums, count = [leaf(INPUT, *x.type) for x in terms], loop.carries
    inputs = [*loop.inputs[:count], *sums, *loop.inputs[count:]]
    outputs = [*loop.outputs[:count], *(make("add", *pair) for pair in zip(sums, terms)), *loop.outputs[count:]]
    operands = [*loop.operands[: 1 + count], *map(zeros_like, terms), *loop.operands[1 + count :]]
    body = Graph(inputs, outputs, checks=batch.checks(node.attrs["body"].checks))
    attrs = {**node.attrs, "body": body, "carries": count + len(sums)}
    new = make_node(node.op.name, *operands, source=node.source, **attrs)

    carries, ys = new.outputs[count - node.attrs["carries"] : count], new.outputs[count + len(sums) :]
    ys = [axis_moved(y, 1, 0) if has_axis else y for y, has_axis in zip(ys, stacked[len(carries) :])]
    results = [x if has_axis else repeated(x, batch.size) for x, has_axis in zip(carries + ys, stacked)]
    return results + new.outputs[count : count + len(sums)] or [Value(new)]
