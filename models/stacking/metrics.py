"""NDCG, and the errors of the latest outputs over shards."""

from functools import partial
from typing import Any

import numpy as np

import graphdl as gd

from ..base import rules
from ..base.shards import Shards
from ..base.validation import unmasked
from .data import Chunk, check_queries, distinct_queries
from .model import Coding, targets


def ndcg(relevance: Any, scores: Any, qid: Any, k: int = 10) -> float:
    """NDCG@k with gains of 2^relevance - 1, as the mean over queries. The rows of a query need not be adjacent.

    A query with nothing relevant counts as 0. Rows with equal scores share their ranks, so their order has no effect.

    Parameters
    ----------
    relevance, scores : array of shape (n_rows,)
        The true grade of each row, which is at least 0, and the score by which it is ranked, the highest first.
    qid : array of shape (n_rows,)
        The query of each row, as a number or a string.
    k : int
        The number of ranks that count.

    Examples
    --------
    >>> from graphdl.models.stacking.metrics import ndcg
    >>> round(ndcg([1, 0, 1, 0], [0.9, 0.1, 0.2, 0.8], ["a", "a", "b", "b"]), 3)
    0.815
    """
    relevance, scores = (np.asarray(unmasked(x), np.float64) for x in (relevance, scores))
    if not rules.integer(1).accepts(k):
        raise ValueError(f"k must be an integer of at least 1, not {k!r}")
    if relevance.ndim != 1 or relevance.shape != scores.shape or not len(scores):
        raise ValueError(f"ndcg needs a relevance and a score a row, not shapes {relevance.shape} and {scores.shape}")
    if not (np.isfinite(relevance + scores).all() and (relevance >= 0).all()):
        raise ValueError("ndcg needs finite scores, and relevance that is finite and not negative")
    return float(_each_query(relevance, scores, check_queries(qid, len(scores)), k).mean())


def _each_query(relevance: np.ndarray, scores: np.ndarray, qid: np.ndarray, k: int) -> np.ndarray:
    if not len(qid):
        return np.zeros(0)
    queries = np.unique(qid, return_inverse=True)[1]
    highest = np.zeros(queries.max() + 1)
    np.maximum.at(highest, queries, relevance)
    gains = 2 ** (relevance - highest[queries]) - 2 ** -highest[queries]  # scaled by query, so as not to overflow

    def discounted(scores: np.ndarray) -> np.ndarray:
        order = np.lexsort((-scores, queries))
        query, score = queries[order], scores[order]
        ranks = np.arange(len(order)) - np.searchsorted(query, query)
        ties = np.cumsum(np.r_[False, (query[1:] != query[:-1]) | (score[1:] != score[:-1])])
        discounts = np.bincount(ties, (ranks < k) / np.log2(ranks + 2)) / np.bincount(ties)
        return np.bincount(query, gains[order] * discounts[ties])

    ideal = discounted(relevance)
    return np.divide(discounted(scores), ideal, out=np.zeros_like(ideal), where=ideal > 0)


def ranking_error(shards: Shards, k: int) -> float:
    """1 - NDCG@k. Only the scores of queries that span several chunks leave their workers."""
    queries, chunks = np.unique(distinct_queries(shards), return_counts=True)
    total, loose = shards.total(partial(_whole_queries, spanning=queries[chunks > 1], k=k))
    relevance, scores, qid = map(np.concatenate, zip(*loose))
    return float(1 - (total + _each_query(relevance, scores, qid, k).sum()) / len(queries))


def _whole_queries(chunk: Chunk, spanning: np.ndarray, k: int) -> tuple[float, list[Any]]:
    loose, y, scores, qid = np.isin(chunk.queries, spanning), chunk.y[:, 0], chunk.lower[-1][:, 0], chunk.queries
    return _each_query(y[~loose], scores[~loose], qid[~loose], k).sum(), [(y[loose], scores[loose], qid[loose])]


def error_sums(chunk: Chunk, coding: Coding) -> np.ndarray:
    """The total weight, the squared error of the scaled outputs, and the error as users measure it.

    That is the weight of the wrongly classified rows, or the squared error in the units of y, averaged over targets.
    """
    sums = gd.zeros(3, gd.float64)
    for outputs, y, weights in chunk.scored():
        misses = outputs - targets(y, coding)
        errors = gd.argmax(outputs, 1) != y if y.ndim == 1 else gd.mean((misses / coding.target_factor) ** 2, 1)
        sums = sums + gd.stack([gd.sum(weights * values) for values in (1, gd.sum(misses**2, 1), errors)])
    return sums.numpy()
