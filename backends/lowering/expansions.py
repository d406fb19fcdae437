"""Primitives that need no kernel of their own, rewritten as others that fuse."""

import numpy as np

from graphdl.backend import Node, Rule, Value, broadcast, constant, make, matches, scalar_of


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


EXPANSIONS: list[Rule] = [position_of_extreme, sparse_product, small_powers]
