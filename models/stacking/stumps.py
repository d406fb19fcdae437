"""StumpSelector: real AdaBoost.MH over stumps that ask whether a feature is present."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

import graphdl as gd

from ..base import Estimator, check_labels, check_rows, encode_labels, find_classes, rules, warn

_WORTH_COMPILING = 1 << 16  # entries times classes


def boost(presence: gd.SparseMatrix, signs: gd.Tensor, weights: gd.Tensor, smoothing: float) -> tuple[gd.Tensor, ...]:
    """One round, for `signs` of +-1 and `weights` by row and class.

    Gives the best column, its criterion, and the new weights before they are scaled to sum to 1.
    """
    classes = signs.shape[1]
    both = gd.concat([gd.where(signs > 0, weights, 0), gd.where(signs > 0, 0, weights)], 1)
    present = presence.T @ both
    absent = gd.maximum(gd.sum(both, 0) - present, 0)
    criteria = 2 * gd.sum(sum(gd.sqrt(side[:, :classes] * side[:, classes:]) for side in (present, absent)), 1)
    best = gd.argmin(criteria)
    has = presence @ gd.astype(gd.arange(len(criteria)) == best, weights.dtype)
    where_present, where_absent = (
        gd.log((side[:classes] + smoothing) / (side[classes:] + smoothing)) / 2
        for side in (present[best], absent[best])
    )
    return best, criteria[best], weights * gd.exp(-signs * gd.where(has[:, None] > 0, where_present, where_absent))


@dataclass(repr=False, eq=False)
class StumpSelector(SelectorMixin, Estimator):
    """Keeps the columns that `n_stumps` rounds of boosting pick. A feature is present where its value is not 0.

    The method is real AdaBoost.MH. It runs on one machine, and holds a weight for each row and class.

    Parameters
    ----------
    n_stumps : int
        The number of rounds. A column may be picked more than once, so fewer columns may be kept.
    binary : bool
        Whether `transform` gives 0 and 1, or the values as they were.

    Attributes
    ----------
    picks_ : ndarray of shape (n_stumps,)
        The column that each round picked.
    history_ : list of dict
        One record a round, with its number `stump` and the `criterion` of its column, for which lower is better.
    n_features_in_
    feature_names_in_

    Examples
    --------
    >>> from graphdl.models import StumpSelector
    >>> counts, labels = [[1, 0, 2], [0, 0, 1], [1, 3, 0], [0, 1, 1]], ["no", "no", "yes", "yes"]
    >>> StumpSelector(1).fit_transform(counts, labels).tolist()
    [[0], [0], [1], [1]]
    """

    n_stumps: int = 400
    _: KW_ONLY
    binary: bool = True
    device: str | None = None
    verbose: bool | int = False

    _accepts_sparse = True
    _rules = {"n_stumps": rules.integer(1), "binary": rules.FLAG}

    def fit(self, X: Any, y: Any) -> Self:
        """Boost, and record in `picks_` the column of each round.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_features)
            Counts or other values, of which it matters only whether they are 0.
        y : array of shape (n_rows,)
            The labels.
        """
        with self._fitting():
            presence = sparse.csr_array(check_rows(self, X, reset=True) != 0)
            labels = check_labels(self, y, presence.shape[0])
            classes = find_classes(labels)
            if np.isin(presence.sum(0), (0, len(labels))).all():
                warn("no column of X is 0 in some rows only, so the choice is arbitrary")
            signs = gd.where(encode_labels(labels, classes)[:, None] == gd.arange(len(classes)), 1, -1)
            weights = gd.full(signs.shape, 1 / signs.size, gd.float64)
            matrix = gd.SparseMatrix.from_scipy(presence.astype(np.float64), max(presence.nnz, 1))
            step = gd.compile(boost) if presence.nnz * len(classes) >= _WORTH_COMPILING else boost
            picks = []
            for stump in tqdm(range(self.n_stumps), "StumpSelector", unit=" stumps", disable=not self.verbose):
                best, criterion, weights = step(matrix, signs, weights, 1 / signs.size)
                weights = weights / gd.sum(weights)
                picks.append(best.item())
                self.history_.append({"stump": stump + 1, "criterion": criterion.item()})
            self.picks_ = np.array(picks)
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.bincount(self.picks_, minlength=self.n_features_in_) > 0

    def transform(self, X: Any) -> Any:
        """The picked columns in their first order, as 0 and 1 unless `binary` is off. Sparse input stays sparse."""
        support = self.get_support(indices=True)
        picked = check_rows(self, X, reset=False)[:, support]
        return (picked != 0).astype(picked.dtype) if self.binary else picked

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
