"""Rewrites that keep every result, NaN and infinity included. `simplifications` lists them in the order tried.

Dead code needs no rule, since a Graph holds only what its results depend on.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..node import CONSTANT, INPUT, Node, Op, Value, broadcast, constant, make
from .graph import Graph
from .histories import with_histories
from .loops import LOOPS, hoist_summed_products, prune_loops
from .rewriting import Rule, matches, rewrite
from .rounding import round_before_views

Kernels = Mapping[str, Callable[..., Any]]
"""Each primitive as a function of NumPy arrays."""


def optimize(graph: Graph, kernels: Kernels) -> Graph:
    return with_histories(rewrite(prune_loops(graph), simplifications(kernels)))


def simplifications(kernels: Kernels) -> list[Rule]:
    """The rules. `kernels` compute what depends on constants alone."""
    return [
        drop_unchanging,
        drop_trivial_permutation,
        drop_double_negation,
        matches(where=_is_worth_folding)(functools.partial(_fold_constants, kernels)),
        merge_reshapings,
        merge_permutations,
        view_of_one_number,
        compute_before_broadcast,
        choose_by_constant,
        drop_ones,
        drop_zeros,
        chain_as_product,
        square_as_product,
        round_before_views,
        transpose_operands_of_products,
        scatter_onto_the_sum,
        matches(*LOOPS)(functools.partial(_optimize_body, kernels)),
        hoist_summed_products,
    ]


def _unbroadcast(value: Value) -> Value:
    return value.node.inputs[0] if value.node.op.name == "broadcast_to" else value


def scalar_of(value: Value) -> Any:
    """The number that fills `value`, if it is such a constant; else None."""
    node = _unbroadcast(value).node
    return node.attrs["value"].item() if node.op is CONSTANT and node.attrs["value"].size == 1 else None


def _is_worth_folding(op: Op) -> bool:
    return op.infer is not None and op.name not in ("broadcast_to", *LOOPS)


def _fold_constants(kernels: Kernels, node: Node) -> Sequence[Value] | None:
    """Compute now what depends on constants alone, unless the result would be much larger than they are."""
    if any(x.node.op is not CONSTANT for x in node.inputs):
        return None
    arrays = [x.node.attrs["value"] for x in node.inputs]
    if math.prod(node.types[0].shape) > max(1024, *(x.size for x in arrays)):
        return None
    try:
        with np.errstate(all="ignore"):
            result = kernels[node.op.name](*arrays, **node.attrs)
    except (IndexError, ValueError, ZeroDivisionError):
        return None  # the error belongs to the call
    return [constant(x) for x in (result if isinstance(result, list) else [result])]


@matches("astype", "reshape", "broadcast_to", "sum", "max", "min")
def drop_unchanging(node: Node) -> Value | None:
    """A cast, view or reduction to the type that its operand has already."""
    return node.inputs[0] if node.inputs[0].type == node.types[0] else None


@matches("permute_dims")
def drop_trivial_permutation(node: Node) -> Value | None:
    return node.inputs[0] if list(node.attrs["axes"]) == sorted(node.attrs["axes"]) else None


@matches("negative", "bitwise_invert")
def drop_double_negation(node: Node) -> Value | None:
    inner = node.inputs[0].node
    return inner.inputs[0] if inner.op is node.op else None


@matches("reshape", "broadcast_to")
def merge_reshapings(node: Node) -> Value | None:
    inner = node.inputs[0].node
    return make(node.op.name, inner.inputs[0], shape=node.types[0].shape) if inner.op is node.op else None


@matches("permute_dims")
def merge_permutations(node: Node) -> Value | None:
    inner = node.inputs[0].node
    if inner.op is not node.op:
        return None
    return make("permute_dims", inner.inputs[0], axes=tuple(inner.attrs["axes"][axis] for axis in node.attrs["axes"]))


@matches("reshape", "permute_dims", "slice")
def view_of_one_number(node: Node) -> Value | None:
    """Any view of a single broadcast number is a broadcast."""
    inner = node.inputs[0].node
    if inner.op.name != "broadcast_to" or math.prod(inner.inputs[0].shape) != 1:
        return None
    return broadcast(make("reshape", inner.inputs[0], shape=()), node.types[0].shape)


@matches(where=lambda op: op.signature is not None)
def compute_before_broadcast(node: Node) -> Value | None:
    """An element-wise op on operands that are all broadcast works on the smaller shape."""
    shape = node.types[0].shape
    cores = [_unbroadcast(x) for x in node.inputs]
    if not math.prod(shape) or any(core.shape == shape for core in cores):
        return None
    small = np.broadcast_shapes(*(core.shape for core in cores))
    if math.prod(small) == math.prod(shape):
        return None
    return broadcast(make(node.op.name, *(broadcast(core, small) for core in cores), **node.attrs), shape)


@matches("where")
def choose_by_constant(node: Node) -> Value | None:
    condition, if_true, if_false = node.inputs
    known = scalar_of(condition)
    if known is None:
        return None
    return if_true if known else if_false


@matches("multiply", "divide", "pow")
def drop_ones(node: Node) -> Value | None:
    """x * 1, 1 * x, x / 1 and x ** 1. There is no rule for x * 0: think of NaN."""
    a, b = node.inputs
    if scalar_of(b) == 1:
        return a
    return b if node.op.name == "multiply" and scalar_of(a) == 1 else None


@matches("add", "subtract")
def drop_zeros(node: Node) -> Value | None:
    """x - 0, and x + -0.0. A float x + 0 stays, because it turns -0.0 into 0.0."""
    (a, b), adds = node.inputs, node.op.name == "add"

    def is_neutral(operand: Value) -> bool:
        number = scalar_of(operand)
        return number == 0 and (operand.dtype.kind != "f" or bool(np.signbit(number)) == adds)

    if is_neutral(b):
        return a
    return b if adds and is_neutral(a) else None


@matches("chain")
def chain_as_product(node: Node) -> Value | None:
    """`chain` guards a zero cotangent against NaN and infinity. A constant on either side may rule that out."""
    g, derivative = map(scalar_of, node.inputs)
    if g or (derivative is not None and 0 < derivative < math.inf):
        return make("multiply", *node.inputs)
    return None


@matches("pow")
def square_as_product(node: Node) -> Value | None:
    x, power = node.inputs
    return make("multiply", x, x) if scalar_of(power) == 2 else None


@matches("permute_dims")
def transpose_operands_of_products(node: Node) -> Value | None:
    """(a @ b).T as b.T @ a.T, so that the gradient of a transposed weight has the weight's layout."""
    product = node.inputs[0].node
    if node.attrs["axes"] != (1, 0) or product.op.name != "matmul":
        return None
    a, b = product.inputs
    if a.node.op is not node.op:
        return None  # not a weight gradient, so the product is probably needed as it is too
    return make("matmul", make("permute_dims", b, axes=(1, 0)), make("permute_dims", a, axes=(1, 0)), **product.attrs)


@matches("add")
def scatter_onto_the_sum(node: Node) -> Value | None:
    """x + (zeros with some rows added) as x with those rows added, which a loop can do in place."""
    x, rows = node.inputs[0], node.inputs[1].node
    adds_to_zeros = rows.op.name == "scatter" and rows.attrs["add"] and scalar_of(rows.inputs[0]) == 0
    return make("scatter", x, *rows.inputs[1:], add=True) if adds_to_zeros and x.node.op is INPUT else None


def _optimize_body(kernels: Kernels, node: Node) -> Sequence[Value] | None:
    if node.attrs.get("optimized"):
        return None
    attrs = {**node.attrs, "body": optimize(node.attrs["body"], kernels), "optimized": True}
    return Node(node.op, node.inputs, attrs, node.types, node.source).outputs
