"""Retrieval of documents by the cosine of their features, and how well it finds those of the same label."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from sklearn.utils import check_consistent_length, column_or_1d, gen_batches
from sklearn.utils.extmath import safe_sparse_dot

from ..base import encode_labels, rules
from ..base.labels import distinct_labels
from ..base.validation import as_labels

_BLOCK = 1 << 21


def nearest_documents(queries: Any, database: Any, n_neighbors: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """For each row of features in `queries`, the nearest rows of `database` and their cosines, best first.

    Parameters
    ----------
    queries, database : array or sparse matrix of shape (n_documents, n_features)
        The features of the documents to find neighbours for, and of those to search.
    n_neighbors : int, default=10
        How many to find for each query.

    Returns
    -------
    rows, cosines : ndarray of shape (n_queries, n_neighbors)
        The numbers of the rows of `database`, and their cosines with the query.

    Examples
    --------
    >>> from graphdl.models.topics import nearest_documents
    >>> nearest_documents([[1, 0]], [[0, 1], [5, 1], [1, 1]], n_neighbors=2)[0].tolist()
    [[1, 2]]
    """
    search = NearestNeighbors(n_neighbors=n_neighbors, metric="cosine").fit(database)
    distances, rows = search.kneighbors(queries)
    return rows, 1 - distances


@dataclass(frozen=True, eq=False)
class RetrievalCurves:
    """The `precision` of each query (rows) at each level of `recall` (columns), and the queries' `labels`."""

    recall: np.ndarray
    precision: np.ndarray
    labels: np.ndarray

    def mean(self, average: str = "query") -> np.ndarray:
        """One curve: the mean over all queries, or with "label" the mean of each label's mean."""
        rules.check("average", average, rules.one_of("query", "label"))
        _, codes, sizes = np.unique(self.labels, return_inverse=True, return_counts=True)
        return np.average(self.precision, 0, weights=1 / sizes[codes] if average == "label" else None)


def retrieval_curves(
    queries: Any, query_labels: Any, database: Any, database_labels: Any, recall: Any = None, *, of: str = "relevant"
) -> RetrievalCurves:
    """Rank the database for each query by cosine. A document is relevant if it has the query's label.

    Parameters
    ----------
    queries, database : array or sparse matrix of shape (n_documents, n_features)
        The features of the queries, and of the documents to search.
    query_labels, database_labels : array of shape (n_documents,)
        The label of each.
    recall : list of float, optional
        The shares retrieved at which to measure precision. By default there are 13, from 0.001 to 1.
    of : {"relevant", "database"}, default="relevant"
        Whether those are shares of the relevant documents, or of all.

    Returns
    -------
    RetrievalCurves
        The precision of each query at each level of recall.

    Examples
    --------
    >>> from graphdl.models.topics import retrieval_curves
    >>> database, labels = [[5, 1], [1, 1], [0, 1]], ["a", "b", "a"]
    >>> retrieval_curves([[1, 0]], ["a"], database, labels, recall=[0.5, 1]).mean().round(2).tolist()
    [1.0, 0.67]
    """
    rules.check("of", of, rules.one_of("relevant", "database"))
    levels = np.geomspace(0.001, 1, 13) if recall is None else np.atleast_1d(recall).astype(np.float64)
    if levels.ndim != 1 or not ((levels > 0) & (levels <= 1)).all():
        raise ValueError(f"recall must be a list of shares in (0, 1], not {recall!r}")
    if all(hasattr(x, "columns") for x in (queries, database)) and list(queries.columns) != list(database.columns):
        raise ValueError("the queries and the database must have the same columns, in the same order")
    queries, database = normalize(queries), normalize(database)
    labels, database_labels = (column_or_1d(as_labels(y)) for y in (query_labels, database_labels))
    if queries.shape[1] != database.shape[1]:
        raise ValueError(f"the queries have {queries.shape[1]} features, but the database has {database.shape[1]}")
    check_consistent_length(queries, labels)
    check_consistent_length(database, database_labels)
    codes = encode_labels(database_labels, classes := distinct_labels(database_labels))
    wanted = encode_labels(labels, classes, "no document of the database has it, so its recall is undefined")

    # Shuffled, so that a database that is sorted by label wins no ties.
    order = np.random.default_rng(0).permutation(len(codes))
    database, codes, precision = database[order], codes[order], np.empty((len(labels), len(levels)))
    for block in gen_batches(len(labels), max(1, _BLOCK // len(codes))):
        ranking = np.argsort(-safe_sparse_dot(queries[block], database.T, dense_output=True), 1)
        for row, hits in enumerate(codes[ranking] == wanted[block, None], block.start):
            ranks = np.flatnonzero(hits) + 1
            sizes = np.ceil(levels * len(ranks if of == "relevant" else hits) * (1 - 1e-12)).astype(np.int64)
            retrieved = ranks[sizes - 1] if of == "relevant" else sizes
            precision[row] = np.searchsorted(ranks, retrieved, "right") / retrieved
    return RetrievalCurves(levels, precision, labels)
