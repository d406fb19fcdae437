"""The array functions as users get them: those of `ops`, fused wherever that is faster."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import ops
from ..core import Operand, Tensor
from ..ops import *  # noqa: F403
from ..ops.selecting import TopK, topk_indices
from .fusing import composite, elementwise, fused, unary

if not TYPE_CHECKING:  # a type checker would take this for an empty list
    __all__ = ops.__all__

_MOST_PARTS = 8  # a longer list seldom comes twice with the same shapes

# NumPy is slow at these, or needs several passes.
ceil = elementwise(ops.ceil)
clip = elementwise(ops.clip)
cos = unary(ops.cos)
erf = unary(ops.erf)
exp = unary(ops.exp)
expm1 = unary(ops.expm1)
log = unary(ops.log)
log1p = unary(ops.log1p)
log_sigmoid = elementwise(ops.log_sigmoid)
logaddexp = elementwise(ops.logaddexp)
sigmoid = unary(ops.sigmoid)
sin = unary(ops.sin)
softplus = elementwise(ops.softplus)
tanh = unary(ops.tanh)

# These are formulas of several ops.
acos = elementwise(ops.acos)
acosh = elementwise(ops.acosh)
asin = elementwise(ops.asin)
asinh = elementwise(ops.asinh)
atan = elementwise(ops.atan)
atanh = elementwise(ops.atanh)
cosh = elementwise(ops.cosh)
digamma = elementwise(ops.digamma)
hypot = elementwise(ops.hypot)
round = elementwise(ops.round)
sinh = elementwise(ops.sinh)
tan = elementwise(ops.tan)
trunc = elementwise(ops.trunc)

log_softmax = composite(ops.log_softmax)
logsumexp = composite(ops.logsumexp)
max = composite(ops.max)
min = composite(ops.min)
softmax = composite(ops.softmax)
std = composite(ops.std)
var = composite(ops.var)

# These spend their time on checking shapes.
cumulative_prod = fused(ops.cumulative_prod)
diag = fused(ops.diag)
diagonal = fused(ops.diagonal)
diff = fused(ops.diff)
dot = fused(ops.dot)
einsum = fused(ops.einsum)
expand_dims = fused(ops.expand_dims)
matmul = fused(ops.matmul)
matrix_transpose = fused(ops.matrix_transpose)
mean = fused(ops.mean)
moveaxis = fused(ops.moveaxis)
outer = fused(ops.outer)
permute_dims = fused(ops.permute_dims)
ravel = fused(ops.ravel)
reshape = fused(ops.reshape)
roll = fused(ops.roll)
squeeze = fused(ops.squeeze)
sum = fused(ops.sum)
swapaxes = fused(ops.swapaxes)
take_along_axis = fused(ops.take_along_axis)
tile = fused(ops.tile)
trace = fused(ops.trace)
tril = fused(ops.tril)
triu = fused(ops.triu)
vecdot = fused(ops.vecdot)


@fused
def _concat(axis: int | None, *arrays: Operand) -> Tensor:
    return ops.concat(arrays, axis)


@fused
def _stack(axis: int, *arrays: Operand) -> Tensor:
    return ops.stack(arrays, axis)


@functools.wraps(ops.concat)  # type: ignore[no-redef]
def concat(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    return (
        _concat(axis, *arrays)
        if type(arrays) in (list, tuple) and len(arrays) <= _MOST_PARTS
        else ops.concat(arrays, axis)
    )


@functools.wraps(ops.stack)  # type: ignore[no-redef]
def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    return (
        _stack(axis, *arrays)
        if type(arrays) in (list, tuple) and len(arrays) <= _MOST_PARTS
        else ops.stack(arrays, axis)
    )


_topk_indices = fused(topk_indices)


@functools.wraps(ops.topk)  # type: ignore[no-redef]
def topk(x: Operand, k: int, /, axis: int = -1, *, largest: bool = True) -> TopK:
    indices = _topk_indices(x, k, axis, largest)
    return TopK(take_along_axis(x, indices, axis), indices)
