"""What each unit is about, in words, and how well those words go together."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from ..base import spaced_rows

_MOST_DOCUMENTS = 20_000
_ACTIVE_SHARE, _FEWEST_ACTIVE = 0.05, 50
_MEMORY = 5000  # documents
_REUSE = 0.8


def count_words(counts: sparse.csr_array, weights: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """In how many documents each word occurs: a row for each unit's most active ones, then its least active, then all.

    The `earlier` counts fade, since the weights have moved on.
    """
    counts = spaced_rows(counts[np.flatnonzero(counts.sum(1))], _MOST_DOCUMENTS)
    documents, lengths, inputs = counts.shape[0], counts.sum(1), counts @ weights
    order = np.argsort(np.outer(lengths, inputs.sum(0) / lengths.sum()) - inputs, 0)
    size = int(np.ceil(max(_ACTIVE_SHARE * documents, min(_FEWEST_ACTIVE, documents / 5))))
    chosen, present = np.hstack([order[:size], order[-size:]]).T, (counts > 0).astype(np.float32)
    groups = sparse.csr_array(
        (np.ones(chosen.size), chosen.ravel(), size * np.arange(len(chosen) + 1)), (len(chosen), documents)
    )
    found = np.vstack([(groups @ present).toarray(), present.sum(0)], dtype=np.float32)
    return found if earlier is None else found + float(np.exp(-documents / _MEMORY)) * earlier


def prominence(word_counts: np.ndarray, off: bool) -> np.ndarray:
    """Each word's part in the divergence of a unit's most active documents, or its least active, from all."""
    shares = (word_counts + 1e-6) / (word_counts + 1e-6).sum(1, keepdims=True)
    of_units = np.split(shares[:-1], 2)[bool(off)]
    return np.maximum(of_units * np.log(of_units / shares[-1]), 0)


def pick_words(scores: np.ndarray, n_words: int) -> np.ndarray:
    """The units take turns at their best word. One that is taken counts for less, so that units differ."""
    scores, picks = scores.copy(), np.empty((len(scores), min(n_words, scores.shape[1])), np.int64)
    for rank, unit in np.ndindex(picks.T.shape):
        picks[unit, rank] = word = scores[unit].argmax()
        scores[:, word] *= _REUSE
        scores[unit, word] = -np.inf
    return picks


def coherence(counts: sparse.csr_array, topics: np.ndarray) -> float:
    """The mean normalised pointwise mutual information of the pairs of words in each row of `topics`."""
    present, pairs, means = sparse.csc_array(counts > 0, dtype=np.float64), np.triu_indices(topics.shape[1], 1), []
    for words in topics:
        shares = (present[:, words].T @ present[:, words]).toarray() / counts.shape[0]
        joint, by_chance = shares[pairs], np.outer(shares.diagonal(), shares.diagonal())[pairs]
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi = np.log(by_chance) / np.log(joint) - 1
        means.append(np.select([joint == 0, joint == 1], [-1, 1], npmi).mean())
    return float(np.mean(means))
