"""Primitives that need no kernel of their own, rewritten as others that fuse; and long float32 sums, made accurate."""

import math

import numpy as np

from graphdl.backend import (
    Graph,
    Node,
    Rule,
    Value,
    broadcast,
    cast,
    constant,
    dtypes,
    make,
    matches,
    rewrite,
    scalar_of,
)

_LONG_PRODUCT, _PRODUCT_BLOCK = 2**16, 2**13
_TALL, _ROWS_A_BLOCK = 2048, range(128, 15, -1)  # few enough rows to add in float32


def _filled(like: Value, number: float, dtype: np.dtype | None = None) -> Value:
    return broadcast(constant(number, dtype or like.dtype), like.shape)


@matches("argmax", "argmin")
def position_of_extreme(node: Node) -> Value | None:
    """argmax as the least index at which the maximum, or a NaN, stands."""
    (x,), axes, dtype = node.inputs, node.attrs["axes"], node.types[0].dtype
    size = x.shape[axes[0]]
    extreme = broadcast(make(node.op.name[3:], x, axes=axes), x.shape)
    found = make("bitwise_or", make("equal", x, extreme), make("bitwise_invert", make("equal", x, x)))
    positions = constant(np.arange(size).reshape([size if axis in axes else 1 for axis in range(len(x.shape))]), dtype)
    return make("min", make("where", found, broadcast(positions, x.shape), _filled(x, size - 1, dtype)), axes=axes)


@matches("sparse_matmul")
def sparse_product(node: Node) -> Value | None:
    """Each stored entry adds a scaled row to the result. Fused, this needs no memory in between."""
    values, rows, columns, x = node.inputs
    picked = make("gather", x, columns)
    terms = make("chain", broadcast(make("reshape", values, shape=(*values.shape, 1)), picked.shape), picked)
    return make("scatter", _filled(Value(node), 0), rows, terms, add=True)


@matches("scatter")
def long_scatter(node: Node) -> Value | None:
    """Many float32 terms are added up in float64."""
    x, rows, values = node.inputs
    (count,), height = rows.shape, x.shape[0]
    wide = dtypes.scatter_accumulator(x.dtype, count, height)
    if not node.attrs["add"] or wide == x.dtype:
        return None
    if height <= 2 * count:
        start = _filled(x, 0, wide) if scalar_of(x) == 0 else cast(x, wide)
        return cast(make("scatter", start, rows, cast(values, wide), add=True), x.dtype)
    # A large table is not widened: each row's sum is kept at the position of its last entry.
    nowhere = broadcast(constant(0, rows.dtype), (height,))
    last = make("gather", make("scatter", nowhere, rows, constant(np.arange(count), rows.dtype), add=False), rows)
    sums = make("scatter", cast(make("gather", x, rows), wide), last, cast(values, wide), add=True)
    return make("scatter", x, rows, cast(make("gather", sums, last), x.dtype), add=False)


@matches("matmul")
def long_product(node: Node) -> Value | None:
    """A float32 product of very many terms, as the sum of a batch of shorter ones."""
    a, b = node.inputs
    (*batch, height, depth), width = a.shape, b.shape[-1]
    if depth <= _LONG_PRODUCT or a.dtype != dtypes.float32 or width == 1:  # one column becomes a sum anyway
        return None
    rank, (blocks, rest) = len(batch), divmod(depth, _PRODUCT_BLOCK)
    head, tail = range(depth - rest), range(depth - rest, depth)
    left = make("reshape", _part(a, rank + 1, head), shape=(*batch, height, blocks, _PRODUCT_BLOCK))
    left = make("permute_dims", left, axes=(*range(rank), rank + 1, rank, rank + 2))
    right = make("reshape", _part(b, rank, head), shape=(*batch, blocks, _PRODUCT_BLOCK, width))
    total = make("reshape", make("sum", make("matmul", left, right), axes=(rank,)), shape=node.types[0].shape)
    return make("add", total, make("matmul", _part(a, rank + 1, tail), _part(b, rank, tail))) if rest else total


@matches("sum")
def tall_sum(node: Node) -> Value | None:
    """The sums of very many short rows, by blocks of rows. Each block stays in one core's cache."""
    (x,), axes = node.inputs, node.attrs["axes"]
    rows, width = math.prod(x.shape[: len(axes)]), math.prod(x.shape[len(axes) :])
    if axes != tuple(range(len(axes))) or rows < _TALL or not 1 < width <= _TALL // 8 or x.dtype.kind != "f":
        return None
    block = next((size for size in _ROWS_A_BLOCK if rows % size == 0), None)
    if block is None:
        return None
    parts = make("sum", make("reshape", x, shape=(rows // block, block, width)), axes=(1,))
    total = cast(make("sum", cast(parts, dtypes.float64), axes=(0,)), x.dtype)
    return make("reshape", total, shape=node.types[0].shape)


def _part(x: Value, axis: int, positions: range) -> Value:
    return make("slice", x, window=tuple(positions if i == axis else range(size) for i, size in enumerate(x.shape)))


@matches("pow")
def small_powers(node: Node) -> Value | None:
    x, power = node.inputs[0], scalar_of(node.inputs[1])
    if power == 0:
        return _filled(x, 1)
    if power == 0.5:
        return make("sqrt", x)  # as NumPy does, which C's pow contradicts at -inf
    if power in (3, 4):
        square = make("multiply", x, x)
        return make("multiply", square, x if power == 3 else square)
    return make("divide", _filled(x, 1), x) if power == -1 and x.dtype.kind == "f" else None


EXPANSIONS: list[Rule] = [position_of_extreme, sparse_product, long_scatter, long_product, tall_sum, small_powers]


def expanded(graph: Graph) -> Graph:
    """Most graphs need no expansion, and looking is much quicker than rewriting."""
    rules = {op: [rule for rule in EXPANSIONS if rule.fits(op)] for op in {node.op for node in graph.nodes}}
    applies = any(rule.replace(node) is not None for node in graph.nodes for rule in rules[node.op])
    return rewrite(graph, EXPANSIONS) if applies else graph
