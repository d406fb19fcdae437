"""Scaled dot-product attention. Long sequences go in blocks of queries, so the scores are never all in memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import random
from ..base.errors import located
from ..core import Operand, Tensor, asarray, modes
from ..eager.fusing import composite
from ..node import Shape, broadcasts_to
from ..ops.creation import arange
from ..ops.elementwise import exp, floating, where
from ..ops.joining import concat
from ..ops.shapes import broadcast_to, matrix_transpose, moveaxis, reshape
from ..transforms.loop import scan
from ..transforms.recomputing import rematerialize
from .layers import _drop_probability, dropout

_MOST_SCORES_A_HEAD = 2**20
_SCORES_A_BLOCK = 2**20
_FEWEST_QUERIES_A_BLOCK = 64
_CAUSAL_STRETCHES = 4  # each leaves out the keys after its last query, and has code of its own


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: random.Generator | None = None,
) -> Tensor:
    """Mix the values by how well their keys match each query: softmax(query @ key.mT * scale) @ value.

    A query that sees no key gives zeros, and no NaN in any gradient.

    Parameters
    ----------
    query, key, value : arrays of shape (..., heads, length, size)
        Query and key share their size, and key and value their length.
    attn_mask : array that broadcasts to (..., heads, queries, keys), optional
        Booleans that are true where a key is *visible*, or floats to add to the scores, which may be trained.
    dropout_p : float
        The probability of dropping an attention weight.
    is_causal : bool
        Whether query i sees no key after key i. It can be combined with a mask.
    scale : float, optional
        The factor of the scores, by default 1 / sqrt(size).
    enable_gqa : bool
        Whether several neighbouring heads of the query share one head of the key and the value.
    generator : gd.random.Generator, optional
        The stream for the dropout.
    """
    p = _drop_probability(dropout_p)
    if isinstance(p, Tensor) or p:
        return _attention(query, key, value, attn_mask, is_causal, scale, enable_gqa, (p, True, generator))
    return _without_dropout(query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
    dropping: tuple[Any, ...] = (),
) -> Tensor:
    q = floating(query)
    k, v = asarray(key, q.dtype), asarray(value, q.dtype)
    if shares_heads and min(q.ndim, k.ndim, v.ndim) > 2:
        k, v = _repeated(k, q.shape[-3]), _repeated(v, q.shape[-3])
    shape = _shape_of_scores(q, k, v)
    mask = None if attn_mask is None else _checked_mask(asarray(attn_mask), shape)

    def attend(q: Tensor, rows: Tensor, mask: Tensor | None, k: Tensor, v: Tensor) -> Tensor:
        weights, totals = exponentials(q, k, mask, rows if is_causal else None, scale)
        # Dividing last spares a pass over the scores, forwards and backwards.
        return (dropout(weights, *dropping) if dropping else weights) @ v / totals

    *batch, queries, keys = shape
    rows = arange(queries, dtype="int32")[:, None]
    size = max(_SCORES_A_BLOCK // max(math.prod(batch) * keys, 1), _FEWEST_QUERIES_A_BLOCK)
    if queries * keys <= _MOST_SCORES_A_HEAD or queries <= size or (modes.export and modes.export.has_free_length):
        return attend(q, rows, mask, k, v)
    whole, stretches, parts = queries // size, _CAUSAL_STRETCHES if is_causal else 1, []
    edges = {size * (whole * i // stretches) for i in range(stretches + 1)} | {queries}
    for stop, start in itertools.pairwise(sorted(edges, reverse=True)):  # the others fit in the memory of the last
        own, seen = slice(start, stop), slice(stop if is_causal else keys)
        own_mask = None if mask is None else mask[..., own if mask.shape[-2] > 1 else slice(1), seen]
        operands = q[..., own, :], rows[own], own_mask, k[..., seen, :], v[..., seen, :]
        parts.append(_block_by_block(attend, min(size, stop - start), *operands))
    return concat(parts[::-1], -2)


def _block_by_block(
    attend: Callable[..., Tensor], size: int, q: Tensor, rows: Tensor, mask: Tensor | None, k: Tensor, v: Tensor
) -> Tensor:
    def step(_: None, items: list[Any]) -> tuple[None, Tensor]:
        q, rows, own_mask = items
        return None, rematerialize(attend)(q, rows, mask if own_mask is None else own_mask, k, v)

    moving = [q, rows, mask if mask is not None and mask.shape[-2] > 1 else None]
    blocks = moveaxis(scan(step, None, [None if x is None else _in_blocks(x, size) for x in moving])[1], 0, -3)
    return reshape(blocks, (*blocks.shape[:-3], q.shape[-2], v.shape[-1]))


_without_dropout = composite(_attention)


def exponentials(
    q: Tensor, k: Tensor, mask: Tensor | None, rows: Tensor | None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """The numerators and denominators of the softmax. `rows` is a column of the last key that each query sees."""
    scores = q @ matrix_transpose(k) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + asarray(mask, q.dtype)
    if rows is not None:
        scores = where(arange(k.shape[-2], dtype=rows.dtype) <= rows, scores, -math.inf)
    if scores.size:
        peak = scores.detach().max(-1, keepdims=True)
        scores = scores - where(peak == -math.inf, 0, peak)
    weights = exp(scores)
    totals = weights.sum(-1, keepdims=True)
    return weights, where(totals == 0, 1, totals)


def _in_blocks(x: Tensor, size: int) -> Tensor:
    return moveaxis(reshape(x, (*x.shape[:-2], x.shape[-2] // size, size, x.shape[-1])), -3, 0)


def _repeated(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, size = x.shape
    if heads % own:
        raise located(ValueError, f"scaled_dot_product_attention: {heads} heads cannot share {own} equally")
    copies = broadcast_to(x[..., None, :, :], (*batch, own, heads // own, length, size))
    return reshape(copies, (*batch, heads, length, size))


def _shape_of_scores(q: Tensor, k: Tensor, v: Tensor) -> Shape:
    try:
        if q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]:
            return (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
    except (ValueError, IndexError):
        pass
    raise located(
        ValueError,
        f"scaled_dot_product_attention: query {q.shape}, key {k.shape} and value {v.shape} must each be "
        "(..., heads, length, size), with one size for query and key, and one length for key and value",
    )


def _checked_mask(mask: Tensor, scores: Shape) -> Tensor:
    if mask.dtype.kind not in "bf":
        raise located(
            TypeError, f"an attention mask holds booleans or floats to add, not {mask.dtype}; write mask != 0"
        )
    if not broadcasts_to(mask.shape, scores):
        raise located(ValueError, f"an attention mask of shape {mask.shape} does not broadcast to the scores' {scores}")
    return reshape(mask, (1,) * (2 - mask.ndim) + mask.shape)
