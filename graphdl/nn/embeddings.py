"""Tables of vectors, looked up singly or pooled in bags."""

import math
from typing import Any, Self

from .. import random
from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..ops.checks import check, check_range
from ..ops.creation import arange, ones, zeros
from ..ops.elementwise import isnan, maximum, where
from ..ops.joining import concat
from ..ops.reductions import cumulative_sum
from ..ops.windows import gather, scatter
from .module import Module

_MODES = ("sum", "mean", "max")


def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """The rows of the table `weight` that the integers `input` name. The row `padding_idx` gets no gradient."""
    weight = _table(weight)
    if weight.ndim != 2:
        raise located(ValueError, f"embedding: the weight must be a table with two axes, not of shape {weight.shape}")
    indices = check_range(input, len(weight), what="embedding index")
    vectors = gather(weight, indices)
    if padding_idx is None:
        return vectors
    return where((indices == _padding_row(padding_idx, len(weight)))[..., None], vectors.detach(), vectors)


def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Look up the vectors of several bags of indices, and pool each bag into one vector.

    Parameters
    ----------
    input : array of integers
        A matrix with a bag in each row, or a vector with all the bags end to end.
    weight : array of shape (entries, size)
        The table.
    offsets : array of integers, optional
        For a vector of indices, the position at which each bag starts. An empty bag gives zeros.
    mode : {"mean", "sum", "max"}
        How to pool.
    per_sample_weights : array in the shape of `input`, optional
        A factor for each vector, which only mode "sum" takes.
    include_last_offset : bool
        Whether `offsets` has one more entry, where the last bag ends.
    padding_idx : int, optional
        An index that does not count, not even in the divisor of a mean.
    """
    indices, weight = asarray(input), _table(weight)
    _check_mode(mode)
    if indices.ndim != (2 if offsets is None else 1):
        raise located(ValueError, f"embedding_bag: pass 2-d indices, or 1-d ones with offsets, not {indices.shape}")
    vectors = embedding(indices, weight)
    if per_sample_weights is not None:
        scales = asarray(per_sample_weights, weight.dtype)
        if mode != "sum" or scales.shape != indices.shape:
            raise located(ValueError, f"embedding_bag: per_sample_weights need mode='sum' and shape {indices.shape}")
        vectors = vectors * scales[..., None]
    real = ones(indices.shape, bool) if padding_idx is None else indices != _padding_row(padding_idx, len(weight))
    real = real[..., None]
    vectors = where(real, vectors, -math.inf if mode == "max" else 0)

    bags = _RowBags() if offsets is None else _StretchBags(asarray(offsets), len(indices), include_last_offset)
    if mode == "sum" or not indices.size:
        return bags.sum(vectors)
    counts = bags.sum(asarray(real, weight.dtype))
    return bags.sum(vectors) / maximum(counts, 1) if mode == "mean" else where(counts > 0, bags.max(vectors), 0)


class _RowBags:
    def sum(self, vectors: Tensor) -> Tensor:
        return vectors.sum(1)

    def max(self, vectors: Tensor) -> Tensor:
        return vectors.max(1)


class _StretchBags:
    def __init__(self, offsets: Tensor, size: int, closed: bool) -> None:
        if offsets.ndim != 1 or not offsets.size:
            raise located(ValueError, f"embedding_bag: offsets must be 1-d and not empty, not of shape {offsets.shape}")
        edges = check_range(offsets, size + 1, what="bag offset")
        edges = edges if closed else concat([edges, [size]])
        check(edges[0] == 0, "embedding_bag: the first bag offset must be 0")
        check(edges[1:] >= edges[:-1], "embedding_bag: bag offsets must not fall")
        self.ends = edges[1:]
        # Each position's bag. Positions after the last bag go to a spare one.
        marks = scatter(zeros(size + 1, edges.dtype), self.ends, ones(self.ends.shape, edges.dtype), add=True)
        self.bag = cumulative_sum(marks)[:size]

    def sum(self, vectors: Tensor) -> Tensor:
        return scatter(zeros((len(self.ends) + 1, vectors.shape[1]), vectors.dtype), self.bag, vectors, add=True)[:-1]

    def max(self, vectors: Tensor) -> Tensor:
        """A running maximum within each bag, which doubles its reach every round."""
        for bit in range((len(vectors) - 1).bit_length()):
            reach = 1 << bit
            earlier, later = vectors[:-reach], vectors[reach:]
            wins = (self.bag[:-reach] == self.bag[reach:])[:, None] & ((earlier >= later) | isnan(earlier))
            vectors = concat([vectors[:reach], where(wins, earlier, later)])
        return gather(vectors, maximum(self.ends - 1, 0))


def _table(weight: Operand) -> Tensor:
    """A Variable is not read as a whole, after which its next update would have to copy it."""
    return weight if type(weight) is Variable else asarray(weight)


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise located(ValueError, f"padding_idx={padding_idx} is not a row of a table of {rows}")
    return int(padding_idx) % rows


def _check_mode(mode: str) -> None:
    if mode not in _MODES:
        raise located(ValueError, f"the mode of a bag must be one of {_MODES}, not {mode!r}")


class Embedding(Module):
    """A table of learned vectors, which a call looks up by index. They start as standard normal draws.

    Parameters
    ----------
    num_embeddings, embedding_dim : int
        The number of vectors, and the size of each.
    padding_idx : int, optional
        A row that starts at zero and gets no gradient.
    sparse : bool
        Whether optimisers update only the rows that a step used. Every optimiser but LBFGS can.
    device, dtype, generator
        As in `Linear`.

    Examples
    --------
    >>> nn.Embedding(1000, 16)([[4, 7, 0], [9, 9, 2]]).shape
    (2, 3, 16)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: str | None = None,
        dtype: Any = "float32",
        generator: random.Generator | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else _padding_row(padding_idx, num_embeddings)
        table = (generator or random.default_generator).normal(
            (num_embeddings, embedding_dim), dtype=dtype, device=device
        )
        if self.padding_idx is not None:
            table = where(arange(num_embeddings)[:, None] == self.padding_idx, 0, table)
        self.weight = Variable(table, sparse=sparse)

    @classmethod
    def from_pretrained(cls, embeddings: Operand, freeze: bool = True, **options: Any) -> Self:
        """A layer with a copy of these vectors, which trains only if `freeze` is false. `options` go to the class."""
        table = asarray(embeddings)
        if table.ndim != 2:
            raise located(ValueError, f"from_pretrained: needs a table with two axes, not shape {table.shape}")
        layer = cls(table.shape[0], table.shape[1], generator=random.Generator(0), **options)
        like = layer.weight
        layer.weight = Variable(table, dtype=like.dtype, sparse=like.sparse, device=options.get("device"))
        return layer.requires_grad_(not freeze)

    def forward(self, input: Operand) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)


class EmbeddingBag(Embedding):
    """`embedding_bag` as a layer with a table of its own.

    Parameters
    ----------
    num_embeddings, embedding_dim, **options
        As in `Embedding`.
    mode, include_last_offset
        As in `embedding_bag`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        _check_mode(mode)
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Operand, offsets: Operand | None = None, per_sample_weights: Operand | None = None
    ) -> Tensor:
        """One vector for each bag. `offsets` and `per_sample_weights` are as in `embedding_bag`."""
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
