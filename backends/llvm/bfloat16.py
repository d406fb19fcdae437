"""bfloat16 products, for processors that have AVX512-BF16. Others multiply the rounded operands as float32.

Neighbours along the summed axis are packed into one 32-bit word, the even one in its low half. What is left is a
product of half the depth, whose packing and tiles move those words as they would floats. Only the multiplication
differs: vdpbf16ps adds the products of both halves to a float32 sum.
"""

import numpy as np

from graphdl.backend import Graph, Node, Op, Type, Value, dtypes, make, matches, rewrite, unrounded

from .registers import Register
from .target import Target

PAIRS = dtypes.uint32
"""The dtype of both operands of such a product. Its result is float32."""

_PAIR = Op("pair_as_bfloat16", signature=lambda *kinds: [dtypes.float32, dtypes.float32, PAIRS])
_LANES = 16
_LEAST_ROWS = 16  # fewer would not repay the pass that pairs the right operand
_DEPTHS = range(16, 2**16 + 1, 2)  # lowering splits a longer sum, to keep it accurate


def round_to_bfloat16(x: Register) -> Register:
    bits = x.view(dtypes.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return x.ne(x).select(np.nan, rounded.view(dtypes.float32))


def pair(even: Register, odd: Register) -> Register:
    return round_to_bfloat16(odd).view(PAIRS) | (round_to_bfloat16(even).view(PAIRS) >> 16)


def add_products_of_pairs(left: Register, right: Register, sums: Register) -> Register:
    # LLVM 15 takes these integers, and later versions convert them.
    operands = [sums, left.view(PAIRS), right.view(PAIRS)]
    return sums.function.call("llvm.x86.avx512bf16.dpbf16ps.512", operands, dtypes.float32, _LANES)


def has_instruction(target: Target) -> bool:
    return "+avx512bf16" in target.features


def with_pairs(graph: Graph, target: Target) -> Graph:
    """`graph` with its large bfloat16 products on pairs, if `target` can multiply those. Loops stay as they are."""
    applies = has_instruction(target) and any(node.attrs.get("precision") for node in graph.nodes)
    return rewrite(graph, [_product_of_pairs]) if applies else graph


@matches("matmul")
def _product_of_pairs(node: Node) -> Value | None:
    a, b = node.inputs
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    if node.attrs.get("precision") != "bfloat16" or rows < _LEAST_ROWS or columns < _LANES or depth not in _DEPTHS:
        return None
    operands = _paired(unrounded(a), len(batch) + 1), _paired(unrounded(b), len(batch))
    return Value(Node(node.op, operands, {}, node.types))


def _paired(x: Value, axis: int) -> Value:
    """Half as long along `axis`. A transpose comes afterwards, so that memory is read in order."""
    if x.node.op.name == "permute_dims":
        axes = x.node.attrs["axes"]
        return make("permute_dims", _paired(x.node.inputs[0], axes[axis]), axes=axes)
    whole = tuple(map(range, x.shape))
    even, odd = (make("slice", x, window=(*whole[:axis], whole[axis][i::2], *whole[axis + 1 :])) for i in range(2))
    return Value(Node(_PAIR, [even, odd], {}, [Type(even.shape, PAIRS)]))
