"""Matrix products and tensor contractions."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.blocks import Changed
from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray, modes, using
from ..ir.batching import axis_moved, merged, reshaped, shared
from ..ir.rounding import ROUND
from ..node import Node, Op, Type, Value, make, primitive
from .creation import arange
from .elementwise import declare_elementwise
from .reductions import any as any_of
from .reductions import sum as sum_of
from .shapes import broadcast_to, matrix_transpose, moveaxis, normalize_axes, permute_dims, reshape
from .sparse import is_sparse, sparse_product


def matmul_precision(precision: str) -> Changed:
    """A block, or a decorated function, in which matrix products round their float32 operands to `precision`.

    It applies to `@`, `matmul`, `dot`, `tensordot` and `einsum` on dense tensors, and so to the layers that use those.
    Sums and results stay float32. Other dtypes, and the solvers and factorisations of `gd.linalg`, are left alone.
    A product's gradients keep its precision, wherever the backward pass runs. Every mode and backend rounds alike, to
    the nearest and ties to even.

    Parameters
    ----------
    precision : {"float32", "bfloat16"}
        bfloat16 has the range of float32 and 8 of its 24 significant bits. It can only save time on a processor with
        instructions for it. "float32" is the default, and turns the rounding off again inside another block.

    Examples
    --------
    >>> x = gd.tensor([[1.001]], "float32")
    >>> with gd.matmul_precision("bfloat16"):
    ...     (x @ x).item()
    1.0
    """
    if not isinstance(precision, str) or precision not in ("float32", "bfloat16"):
        raise located(ValueError, f'matmul_precision: needs "float32" or "bfloat16", not {precision!r}')
    return using(precision=precision)


def _batch_product(node: Node, a: Value, b: Value) -> Value:
    """With a matrix that all examples share, one large product."""
    if len(a.shape) == 3 and (right := shared(b)):
        return reshaped(make("matmul", merged(a), right, **node.attrs), (*a.shape[:2], b.shape[2]))
    if len(a.shape) == 3 and (left := shared(a)):
        product = make("matmul", merged(axis_moved(b, 2, 1)), axis_moved(left, 1, 0), **node.attrs)
        return axis_moved(reshaped(product, (b.shape[0], b.shape[2], a.shape[1])), 2, 1)
    return make("matmul", a, b, **node.attrs)


def _rounded(x: Tensor, precision: str | None = None) -> Tensor:
    return apply(_ROUND, x) if precision else x


_ROUND = declare_elementwise(ROUND, lambda kind: [dtypes.float32] * 2, lambda g, out, x: g)

# The operands of the primitive have one dtype and the same batch axes. The attribute precision="bfloat16" says that
# they have been rounded already, so a backend may use narrower arithmetic, and is as right if it takes no notice.
_MATMUL: Op = primitive(
    "matmul",
    lambda a, b, **attrs: Type(a.shape[:-1] + b.shape[-1:], a.dtype),
    lambda g, out, a, b, **attrs: apply(_MATMUL, _rounded(g, **attrs), matrix_transpose(b), **attrs),
    lambda g, out, a, b, **attrs: apply(_MATMUL, matrix_transpose(a), _rounded(g, **attrs), **attrs),
    batch=_batch_product,
)


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 @ x2, with NumPy's rules for 1-d and batched operands. Either may be a SciPy sparse matrix."""
    if type(x1) is not Tensor or type(x2) is not Tensor:
        if is_sparse(x1) or is_sparse(x2):
            return sparse_product(x1, x2)
        x1, x2 = asarray(x1), asarray(x2)
    left, right = x1.shape, x2.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise located(
            ValueError,
            f"matmul: shapes {left} and {right} do not fit; the last axis of the first must equal the rows of the "
            "second, so transpose or reshape an operand",
        )
    if x1.dtype != x2.dtype:
        dtype = np.result_type(x1.dtype, x2.dtype)
        x1, x2 = asarray(x1, dtype), asarray(x2, dtype)
    attrs = {}
    if modes.precision != "float32" and x1.dtype == dtypes.float32:
        x1, x2, attrs = apply(_ROUND, x1), apply(_ROUND, x2), {"precision": modes.precision}
    if len(left) == len(right) == 2:
        return apply(_MATMUL, x1, x2, **attrs)
    if len(right) <= 2:
        # One large product is faster than a batch of small ones, and so is its gradient.
        a, b = reshape(x1, (math.prod(left[:-1]), left[-1])), reshape(x2, (right[0], math.prod(right[1:])))
        return reshape(apply(_MATMUL, a, b, **attrs), left[:-1] + right[1:])
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise located(ValueError, f"matmul: the batch axes of shapes {left} and {right} do not broadcast") from None
    a = broadcast_to(x1, batch + (left[-2:] if len(left) > 1 else (1, *left)))
    return reshape(apply(_MATMUL, a, broadcast_to(x2, batch + right[-2:]), **attrs), batch + left[-2:-1] + right[-1:])


def tensordot(x1: Operand, x2: Operand, /, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = asarray(x1), asarray(x2)
    first, second = (list(range(-axes, 0)), list(range(axes))) if isinstance(axes, int) else axes
    first, second = normalize_axes(first, a.ndim, "tensordot"), normalize_axes(second, b.ndim, "tensordot")
    if [a.shape[i] for i in first] != [b.shape[i] for i in second]:
        raise located(ValueError, f"tensordot: axes {first} of shape {a.shape} do not match {second} of {b.shape}")
    count = len(first)
    a, b = moveaxis(a, first, list(range(-count, 0))), moveaxis(b, second, list(range(count)))
    rows, inner, columns = a.shape[: a.ndim - count], math.prod(b.shape[:count]), b.shape[count:]
    return reshape(reshape(a, (math.prod(rows), inner)) @ reshape(b, (inner, math.prod(columns))), rows + columns)


Term = tuple[Tensor, str]
"""An operand of einsum with a letter for each axis."""


def einsum(subscripts: str, /, *operands: Operand, optimize: Any = True) -> Tensor:
    """Einstein summation, as matrix products in the order that NumPy's planner picks, whatever `optimize` says."""
    tensors = [asarray(x) for x in operands]
    try:
        stand_ins = [np.broadcast_to(0.0, x.shape) for x in tensors]
        path = np.einsum_path(subscripts or "->", *stand_ins, optimize=("greedy", 2**62))[0][1:]
    except (ValueError, IndexError) as error:
        raise located(ValueError, f"einsum {subscripts!r} on shapes {[x.shape for x in tensors]}: {error}") from None
    labels, output = _spell_out(subscripts, [x.ndim for x in tensors])
    dtype = np.result_type(*(x.dtype for x in tensors))
    terms = [_diagonals(asarray(x, dtype), letters) for x, letters in zip(tensors, labels)]
    for positions in path:
        group = [terms.pop(i) for i in sorted(positions, reverse=True)]
        while len(group) > 1:
            right, left = group.pop(), group.pop()
            group.append(_contract(left, right, output + "".join(letters for _, letters in terms + group)))
        terms += group
    x, letters = _sum_out(terms[0], output)
    return permute_dims(x, [letters.index(letter) for letter in output])


def _spell_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipsis and an implicit result written out."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms = inputs.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    batch = spare[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    elif batch and "..." not in output:
        raise located(ValueError, f"einsum {subscripts!r}: the result needs '...' too")
    labels = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts)]
    return labels, output.replace("...", batch)


def _diagonals(x: Tensor, letters: str) -> Term:
    for letter in sorted({letter for letter in letters if letters.count(letter) > 1}):
        axes = [i for i, other in enumerate(letters) if other == letter]
        if len({x.shape[i] for i in axes}) > 1:
            raise located(ValueError, f"einsum: the axes named {letter!r} of shape {x.shape} differ in size")
        x = moveaxis(x, axes, list(range(len(axes))))[(arange(x.shape[axes[0]]),) * len(axes)]
        letters = letter + letters.replace(letter, "")
    return x, letters


def _sum_out(term: Term, keep: str) -> Term:
    x, letters = term
    axes = [i for i, letter in enumerate(letters) if letter not in keep]
    if axes:
        x = any_of(x, axes) if x.dtype.kind == "b" else sum_of(x, axes, x.dtype)
    return x, "".join(letter for letter in letters if letter in keep)


def _contract(left: Term, right: Term, keep: str) -> Term:
    (a, first), (b, second) = _sum_out(left, keep + right[1]), _sum_out(right, keep + left[1])
    sizes = dict(zip(first, a.shape))
    sizes.update({letter: size for letter, size in zip(second, b.shape) if size != 1 or letter not in sizes})
    batch = "".join(c for c in first if c in second and c in keep)
    inner = "".join(c for c in first if c in second and c not in keep)
    rows, columns = "".join(c for c in first if c not in second), "".join(c for c in second if c not in first)

    def grouped(x: Tensor, letters: str, *groups: str) -> Tensor:
        x = permute_dims(broadcast_to(x, [sizes[c] for c in letters]), [letters.index(c) for c in "".join(groups)])
        return reshape(x, [math.prod(sizes[c] for c in group) for group in groups])

    product = grouped(a, first, batch, rows, inner) @ grouped(b, second, batch, inner, columns)
    return reshape(product, [sizes[c] for c in batch + rows + columns]), batch + rows + columns
