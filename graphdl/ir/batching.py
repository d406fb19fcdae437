"""The graph of one example, turned into that of a whole batch.

A primitive's batching rule takes the example's node, and its operands with a new leading axis. It gives the results
with that axis too. An operand that all examples share arrives as a broadcast, which `shared` sees through.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..node import BROADCAST_TO, INPUT, Node, Shape, Value, ancestors, broadcast, constant, leaf, make, make_node
from .graph import Graph

_LINEAR = frozenset(["add", "assemble", "negative", "permute_dims", "reshape", "slice", "subtract", "sum"])
_SCALINGS = frozenset(["chain", "divide", "multiply"])


def shared(x: Value) -> Value | None:
    """The value of one example, if it is plain that all have the same."""
    if x.node.op is BROADCAST_TO and len(x.node.inputs[0].shape) < len(x.shape):
        return broadcast(x.node.inputs[0], x.shape[1:])
    return None


def repeated(x: Value, size: int) -> Value:
    return broadcast(x, (size, *x.shape))


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else make("reshape", x, shape=shape)


def merged(x: Value) -> Value:
    """`x` with its first two axes as one."""
    return reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def axis_moved(x: Value, source: int, place: int) -> Value:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(place, source)
    return make("permute_dims", x, axes=tuple(axes))


def by_example(x: Value, shape: Shape) -> Value:
    """One number an example, spread over a batch of this shape."""
    return broadcast(reshaped(x, x.shape + (1,) * (len(shape) - 1)), shape)


def merged_rows(rows: Value, height: int) -> Value:
    """Each example's `rows` of its own table of `height` rows, as rows of the `merged` tables."""
    starts = constant(np.arange(rows.shape[0]) * height, dtypes.int64)
    return make("add", rows, by_example(starts, rows.shape))


def along_later_axes(node: Node, *operands: Value) -> Sequence[Value]:
    """The rule of an op that takes any leading axes. Its attributes `axis` and `axes` move up by one."""
    attrs = dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] += 1
    if "axes" in attrs:
        attrs["axes"] = tuple(axis + 1 for axis in attrs["axes"])
    return make_node(node.op.name, *operands, source=node.source, **attrs).outputs


def one_by_one(node: Node, *operands: Value) -> Sequence[Value]:
    """The rule of last resort: a loop over the examples."""
    size, items = operands[0].shape[0], [leaf(INPUT, *x.type) for x in node.inputs]
    body = Graph(items, node.with_inputs(items).outputs)
    attrs: dict[str, Any] = {"backward": False, "carries": 0, "xs": len(items), "capacity": size, "reverse": False}
    return make_node("scan", constant(size, dtypes.int64), *operands, source=node.source, body=body, **attrs).outputs


def running_sums(node: Node) -> dict[int, Value]:
    """What a step adds to each carry that is a sum, such as a weight's gradient, if `node` is a backward loop.

    After its own results, the rule of such a loop gives what each of these has grown by, summed over the examples.
    """
    if not node.attrs.get("backward"):
        return {}
    pairs = zip(node.attrs["body"].inputs[: node.attrs["carries"]], node.attrs["body"].outputs)
    adds = {i: (old, new.node.inputs) for i, (old, new) in enumerate(pairs) if new.node.op.name == "add"}
    return {i: terms[1] for i, (old, terms) in adds.items() if terms[0] == old and old.dtype.kind == "f"}


def zeros_like(x: Value) -> Value:
    return broadcast(constant(0, x.dtype), x.shape)


class Batch:
    """What the values of one example stand for among `size` examples. Those made up to serial `floor` are shared."""

    def __init__(self, size: int, floor: int = 0) -> None:
        self.size, self._floor = size, floor
        self._mapped: dict[Value, Value] = {}  # these have the leading axis
        self._shared: dict[Value, Value] = {}
        self._given: set[Value] = set()
        self._images: dict[Node, Sequence[Value]] = {}

    def copy(self) -> Batch:
        other = Batch(self.size, self._floor)
        other._mapped, other._shared, other._images = dict(self._mapped), dict(self._shared), dict(self._images)
        other._given = set(self._given)
        return other

    def bind(self, example: Value, value: Value, is_mapped: bool) -> None:
        """Let `example` stand for each item of `value`, or for all of it. What is bound already stays so."""
        self._given.add(example)
        self._note(example, value, is_mapped)

    def _note(self, example: Value, value: Value, is_mapped: bool) -> None:
        if example not in self._mapped and example not in self._shared:
            same = shared(value) if is_mapped else value
            (self._shared if same else self._mapped)[example] = same or value

    def extend(self, values: Iterable[Value]) -> None:
        """Work out these values, and all that they depend on."""
        for node in ancestors(values, self._floor, self._given):
            if node in self._images:
                continue
            is_mapped = any(x in self._mapped for x in node.inputs)
            if is_mapped:
                assert node.op.batch, f"{node.op} has no batching rule"
                found = node.op.batch(node, *map(self.each, node.inputs))
                self._images[node] = [found] if isinstance(found, Value) else found
            elif any(x in self._shared for x in node.inputs):
                copy = node.with_inputs([self.common(x) for x in node.inputs])
                self._images[node] = copy.outputs or [Value(copy)]
            for example, value in zip(node.outputs, self._images.get(node, ())):
                self._note(example, value, is_mapped)

    def is_mapped(self, example: Value) -> bool:
        return example in self._mapped

    def common(self, example: Value) -> Value:
        """A value that is not mapped."""
        return self._shared.get(example, example)

    def each(self, example: Value) -> Value:
        """The values of all examples, along a leading axis."""
        return self._mapped.get(example) or repeated(self.common(example), self.size)

    def checks(self, examples: Iterable[Value]) -> list[Value]:
        """What must run for these values to raise as they would."""
        return [value for x in examples for value in self._images.get(x.node, [x])]

    def totals(self, examples: Sequence[Value], among: Value | None = None) -> list[Value]:
        """Each value summed over the examples, or over those for which `among` is true.

        Sums are taken early, so that a weight's gradient is one product.
        """
        found: dict[Value, Value] = {}

        def total(x: Value) -> Value:
            return found.get(x) or self._plain_total(x, among)

        for node in self._summed_early(examples):
            name, inputs, linear = node.op.name, node.inputs, self._linear_operands(node)
            if name == "matmul":
                found[Value(node)] = _summed_products(*(self._counted(x, among) for x in inputs), **node.attrs)
            elif name == "scatter":
                rows, values = merged(self.each(inputs[1])), merged(self._counted(inputs[2], among))
                found[Value(node)] = Value(node.with_inputs([total(inputs[0]), rows, values]))
            else:
                found[Value(node)] = Value(
                    node.with_inputs([(total if x in linear else self.common)(x) for x in inputs])
                )
        return [total(x) for x in examples]

    def terms(self, examples: Sequence[Value]) -> list[Value]:
        """The mapped values from which `totals` starts."""
        nodes = self._summed_early(examples)
        totalled = [*examples, *(x for node in nodes for x in self._linear_operands(node))]
        factors = [x for node in nodes for x in node.inputs[len(self._linear_operands(node)) :]]
        plain = [x for x in totalled if x.node not in nodes]
        return [x for x in dict.fromkeys(plain + factors) if self.is_mapped(x)]

    def _summed_early(self, examples: Sequence[Value]) -> dict[Node, None]:
        """In order, the nodes whose totals come from their operands, and not from the sum of their results."""
        wanted, found = set(examples), []
        for node in reversed(ancestors(examples, self._floor, self._given)):
            if Value(node) in wanted and any(map(self.is_mapped, node.inputs)):
                linear = self._linear_operands(node)
                if linear or (node.op.name == "matmul" and all(map(self.is_mapped, node.inputs))):
                    wanted.update(linear)
                    found.append(node)
        return dict.fromkeys(reversed(found))

    def _linear_operands(self, node: Node) -> Sequence[Value]:
        """The operands whose totals give that of the result."""
        name = node.op.name
        if name in _LINEAR:
            return node.inputs
        scales = name in _SCALINGS and not self.is_mapped(node.inputs[1])
        return node.inputs[:1] if scales or (name == "scatter" and node.attrs["add"]) else ()

    def _counted(self, x: Value, among: Value | None) -> Value:
        values = self.each(x)
        return make("where", by_example(among, values.shape), values, zeros_like(values)) if among else values

    def _plain_total(self, x: Value, among: Value | None) -> Value:
        if self.is_mapped(x) and not among and x not in self._given and x.position in running_sums(x.node):
            growths = dict(zip(running_sums(x.node), self._images[x.node][len(x.node.types) :]))
            return make("add", *self.totals([x.node.inputs[1 + x.position]]), growths[x.position])
        if self.size and not (among or self.is_mapped(x)):
            return make("multiply", self.common(x), broadcast(constant(self.size, x.dtype), x.shape))
        return reshaped(make("sum", self._counted(x, among), axes=(0,)), x.shape)


def _summed_products(a: Value, b: Value, **attrs: Any) -> Value:
    """The sum of a[i] @ b[i], as one product whose inner axis runs over the examples too."""
    stacks, inner = a.shape[1:-2], math.prod((a.shape[0], a.shape[-1]))
    left, right = axis_moved(a, len(a.shape) - 1, len(a.shape) - 2), b
    left, right = (reshaped(axis_moved(x, 0, len(stacks)), (*stacks, inner, x.shape[-1])) for x in (left, right))
    return make("matmul", axis_moved(left, len(stacks), len(stacks) + 1), right, **attrs)
