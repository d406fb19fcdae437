"""`score` for classifiers and regressors. It reads y and the weights as `fit` does."""

from typing import Any

import numpy as np
import sklearn.base
from sklearn.metrics import r2_score

from .labels import distinct_labels, plain_labels, require_one_type
from .shards import is_dask
from .validation import check_labels, check_target_order, check_targets, check_weights


def at_hand(*columns: Any) -> list[Any]:
    """The columns on this machine, if some are Dask collections."""
    if not any(map(is_dask, columns)):
        return list(columns)
    from .cluster import fetch

    return fetch(*columns)


class ClassifierMixin(sklearn.base.ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that get their label; with several labels a row, all of them."""
        check_target_order(self, y)
        predicted, y, sample_weight = at_hand(self.predict(X), y, sample_weight)
        rows = len(predicted)
        y = check_labels(self, y, rows) if predicted.ndim == 1 else self._check_y(y, rows)
        labels = [*plain_labels(distinct_labels(y)), *plain_labels(predicted.flat[:1])]
        require_one_type(labels, "y with the classes of fit")
        return float(np.average((predicted == y).reshape(rows, -1).all(1), weights=check_weights(sample_weight, rows)))


class RegressorMixin(sklearn.base.RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2, averaged over the targets."""
        check_target_order(self, y)
        predicted, y, sample_weight = at_hand(self.predict(X), y, sample_weight)
        y, weights = check_targets(self, y, len(predicted)), check_weights(sample_weight, len(predicted))
        return float(r2_score(y, predicted, sample_weight=weights))
