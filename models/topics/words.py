"""The distribution over words that a hidden state gives, and draws from it."""

from __future__ import annotations

import numpy as np
from scipy import sparse

import graphdl as gd

_DRAWS_A_ROUND = 16
_BLOCK = 1 << 20


def word_edges(logits: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
    """The running sums of the words' weights, and the logsumexp, for each column of `logits`.

    Words are rows here, so that the running sums of many documents advance in one vector.
    """
    peak = gd.max(logits, 0)
    edges = gd.cumulative_sum(gd.exp(logits - peak), 0)
    return edges, peak + gd.log(edges[-1])


def draw_words(edges: gd.Tensor, owners: gd.Tensor, generator: gd.random.Generator) -> gd.Tensor:
    """One word for each entry of `owners`, from the column of `edges` that it names."""
    (remaining, columns), flat = edges.shape, gd.reshape(edges, -1)
    points = generator.uniform(owners.shape, dtype=edges.dtype) * edges[-1][owners]
    words = gd.zeros_like(owners)
    while half := remaining // 2:  # a binary search for the first edge above each point
        words = gd.where(flat[(words + (half - 1)) * columns + owners] <= points, words + half, words)
        remaining -= half
    return words


def draw_documents(logits: gd.Tensor, lengths: np.ndarray, generator: gd.random.Generator) -> sparse.csr_array:
    """For each column of `logits`, the counts of that many words."""
    (edges, _), ends = word_edges(logits), np.cumsum(lengths)
    counts = sparse.csr_array(edges.shape[::-1], dtype=np.int64)
    for first in range(0, ends[-1], _BLOCK):
        owners = np.searchsorted(ends, np.arange(first, min(first + _BLOCK, ends[-1])), "right")
        words = draw_words(edges, gd.tensor(owners), generator).numpy()
        counts += sparse.csr_array((np.ones_like(words), (owners, words)), counts.shape)
    return counts


def sum_drawn_rows(edges: gd.Tensor, lengths: gd.Tensor, table: gd.Tensor, generator: gd.random.Generator) -> gd.Tensor:
    """`counts @ table` for new documents of these lengths, in memory that does not depend on the lengths."""
    documents = edges.shape[1]
    slots = gd.arange(documents * _DRAWS_A_ROUND)
    owners, places = slots // _DRAWS_A_ROUND, gd.arange(_DRAWS_A_ROUND)

    def draw_round(carry: tuple[gd.Tensor, gd.Tensor], _: None) -> tuple[tuple[gd.Tensor, gd.Tensor], None]:
        total, missing = carry
        wanted = gd.reshape(gd.astype(places < missing[:, None], table.dtype), -1)
        counts = gd.SparseMatrix(wanted, owners, draw_words(edges, owners, generator), (documents, len(table)))
        return (total + counts @ table, missing - _DRAWS_A_ROUND), None

    rounds = (gd.max(lengths) + _DRAWS_A_ROUND - 1) // _DRAWS_A_ROUND
    (total, _), _ = gd.scan(draw_round, (gd.zeros((documents, table.shape[1]), table.dtype), lengths), length=rounds)
    return total
