"""The vocabulary of static graphs: ops, the nodes that apply them, and the values that nodes produce."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .base.errors import located
from .base.source import node_source

Shape = tuple[int, ...]

OPS: dict[str, Op] = {}
"""Every primitive, by name."""

serials = itertools.count(1)
"""Numbers nodes and tape records as they are made, which is a topological order."""


class Type(NamedTuple):
    """All that is known of a value before its graph runs."""

    shape: Shape
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """A primitive: its rules for shapes, gradients and batches. Backends supply the arithmetic."""

    name: str
    # (*input types, **attrs) -> a Type, or a list of them. Raises ValueError or TypeError on bad operands.
    infer: Callable[..., Any] | None = None
    # One rule an input, (g, out, *inputs, **attrs) -> cotangent; None where an input gets no gradient.
    rules: Sequence[Callable[..., Any] | None] = ()
    # Instead of `rules`, for several outputs or any number of inputs: (gs, outs, inputs, wanted, **attrs) -> list.
    joint_rule: Callable[..., Sequence[Any]] | None = None
    # For `vmap`: (an example's node, *operands with a leading axis) -> results with that axis. See `ir/batching.py`.
    batch: Callable[..., Value | Sequence[Value]] | None = None
    # Element-wise ops only: (*operand dtypes, **attrs) -> the dtypes to compute in, then the result's.
    signature: Callable[..., Sequence[np.dtype]] | None = None
    # Whether some values make it raise. Such a node runs even if nothing uses its result.
    may_fail: bool = False
    # Whether its kernel's errors make sense to a user as they are, without the op's name.
    own_message: bool = False
    # Whether its rules give whole tensors that depend on nothing but their arguments, so that they can be transcribed.
    has_plain_rules: bool = False
    # Whether its joint rule takes cotangents as they come, with any flag that says whether they exist.
    takes_flags: bool = False
    # For an op that stands for several on the tape: (*inputs, **attrs) -> its result, by way of those.
    expand: Callable[..., Any] | None = None

    @property
    def is_differentiable(self) -> bool:
        return bool(self.rules or self.joint_rule)

    def failure(self, error: Exception, source: str | None = None) -> Exception:
        """What its kernel raised, as the user should see it."""
        return located(type(error), str(error) if self.own_message else f"{self.name}: {error}", source)

    def __repr__(self) -> str:
        return self.name


def primitive(name: str, infer: Callable[..., Any], *rules: Callable[..., Any] | None, **fields: Any) -> Op:
    """Declare an op that backends must implement."""
    OPS[name] = Op(name, infer, rules, **{"has_plain_rules": True, **fields})
    return OPS[name]


class Node:
    """One application of an op. Immutable; equal only to itself.

    Attributes
    ----------
    op : Op
    inputs : tuple of Value
    attrs : dict
        The op's settings, such as the axes of a sum.
    types : tuple of Type
        One for each output.
    source : str
        The user's line that made it.
    serial : int
        Greater than that of every input.
    """

    __slots__ = ("attrs", "inputs", "op", "serial", "source", "types")

    def __init__(
        self, op: Op, inputs: Sequence[Value], attrs: dict[str, Any], types: Sequence[Type], source: str | None = None
    ) -> None:
        self.op, self.inputs, self.attrs, self.types = op, tuple(inputs), attrs, tuple(types)
        self.source = source or node_source()
        self.serial = next(serials)

    @property
    def outputs(self) -> list[Value]:
        """A value for each of its types."""
        count = len(self.types)
        return [Value(self)] if count == 1 else [Value(self, index) for index in range(count)]

    @property
    def may_fail(self) -> bool:
        """Whether it can raise, so that it must run even if nothing uses it."""
        body = self.attrs.get("body")
        return self.op.may_fail or bool(body and body.checks)

    def with_inputs(self, inputs: Sequence[Value]) -> Node:
        """A copy that reads other values of the same types."""
        return Node(self.op, inputs, self.attrs, self.types, self.source)

    def __repr__(self) -> str:
        return f"<{self.op} -> {', '.join(map(str, self.types))}>"


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    position: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.position]

    @property
    def shape(self) -> Shape:
        return self.node.types[self.position].shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.types[self.position].dtype


INPUT, CONSTANT, VARIABLE = Op("input"), Op("constant"), Op("variable")


def is_placeholder(node: Node) -> bool:
    """Whether it is an input that the user made. Those collect the calls of `gd.check` that depend on them."""
    return "waiting_checks" in node.attrs


def make_node(name: str, *inputs: Value, source: str | None = None, **attrs: Any) -> Node:
    """Apply a primitive to values whose dtypes and shapes already suit it."""
    op = OPS[name]
    assert op.infer is not None
    types = op.infer(*(value.type for value in inputs), **attrs)
    types = [types] if isinstance(types, Type) else types
    for shape, dtype in types:
        if math.prod(shape) * dtype.itemsize >= 2**63:  # native code would count it modulo 2**64
            raise ValueError(f"shape {shape} has more elements than any array can hold")
    return Node(op, inputs, attrs, types, source)


def make(name: str, *inputs: Value, **attrs: Any) -> Value:
    """The result of `make_node`, for an op with one output."""
    return Value(make_node(name, *inputs, **attrs))


def leaf(op: Op, shape: Shape, dtype: np.dtype, **attrs: Any) -> Value:
    """A new value with no inputs, where `op` is INPUT, CONSTANT or VARIABLE."""
    return Value(Node(op, (), attrs, [Type(shape, dtype)]))


def without_repeats(array: Any) -> Any:
    """A view of `array` with one element along each axis on which it is only a broadcast."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def constant(data: Any, dtype: np.dtype | None = None) -> Value:
    """An array as a value. Axes along which it is only a broadcast view are not stored."""
    array = np.asarray(data, dtype)
    core = without_repeats(array)
    return broadcast(leaf(CONSTANT, core.shape, core.dtype, value=np.asarray(core, order="C")), array.shape)


def broadcasts_to(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(old in (1, new) for old, new in zip(reversed(small), reversed(large)))


def _broadcast_type(x: Type, shape: Shape) -> Type:
    if min(shape, default=0) < 0 or not broadcasts_to(x.shape, shape):
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}; only axes of size 1 can be stretched")
    return Type(shape, x.dtype)


def batch_elements(node: Node, *operands: Value) -> Value:
    """The batching rule of every element-wise op."""
    return make(node.op.name, *operands, source=node.source, **node.attrs)


def _batch_broadcast(node: Node, x: Value) -> Value:
    size, shape = x.shape[0], node.attrs["shape"]
    aligned = (size, *(1,) * (len(shape) + 1 - len(x.shape)), *x.shape[1:])
    return broadcast(make("reshape", x, shape=aligned), (size, *shape))


# The two ops that NumPy leaves implicit. The backward walk fits every cotangent to its tensor, so their rules are bare.
BROADCAST_TO = primitive("broadcast_to", _broadcast_type, lambda g, out, x, shape: g, batch=_batch_broadcast)
ASTYPE = primitive(
    "astype",
    lambda x, dtype: Type(x.shape, dtype),
    lambda g, out, x, dtype: g,
    signature=lambda kind, dtype: [np.dtype(kind), dtype],
    batch=batch_elements,
)


def broadcast(value: Value, shape: Shape) -> Value:
    """`value` stretched to `shape`, with no node if it has that already."""
    return value if value.shape == shape else make("broadcast_to", value, shape=shape)


def cast(value: Value, dtype: np.dtype) -> Value:
    """`value` in `dtype`, with no node if it has that already."""
    return value if value.dtype == dtype else make("astype", value, dtype=dtype)


def ancestors(values: Iterable[Value], floor: int = 0, known: Container[Value] = ()) -> list[Node]:
    """The nodes made after serial `floor` that `values` need, inputs first. What is `known` needs none."""
    seen: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.node
        if node not in seen and node.serial > floor and value not in known:
            seen.add(node)
            pending += node.inputs
    return sorted(seen, key=operator.attrgetter("serial"))


def substitute(
    values: Sequence[Value], replacements: Mapping[Value, Value], floor: int = 0, afresh: bool = False
) -> list[Value]:
    """Copies of `values` computed from the replacements. With `afresh`, they share no work after `floor` with them."""
    new = dict(replacements)
    for node in ancestors(values, floor, replacements):
        if any(afresh or value in new for value in node.inputs):
            copy = node.with_inputs([new.get(value, value) for value in node.inputs])
            new.update((old, x) for old, x in zip(node.outputs, copy.outputs) if old not in replacements)
    return [new.get(value, value) for value in values]
