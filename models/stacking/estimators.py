"""DSNClassifier, DSNRegressor and DSNRanker."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

import graphdl as gd

from ..base import check_labels, check_targets, encode_labels, find_classes, rules
from ..base.scores import accuracy, r_squared
from . import calibration, intake
from .blocks import Coding
from .metrics import ndcg, ranking_error
from .network import DeepStackingNetwork
from .shards import Shards


class _Pointwise(DeepStackingNetwork):
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train a new stack. Development rows are `X_val` if given, else `validation_fraction` of `X`."""
        return self._fit((X, y, sample_weight, None), (X_val, y_val, sample_weight_val, None))


class DSNClassifier(ClassifierMixin, _Pointwise):
    """A deep stacking network on one-hot targets. The arguments are described in docs/stacking.md."""

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        y = check_labels(self, y, rows)
        encode_labels(y, intake.unique(y))  # names the row of a missing label
        return y

    def _encode(self, shards: Shards, reset: bool) -> Shards:
        labels = intake.distinct(shards, "y")
        if reset:
            self.classes_ = find_classes(labels)
            self.n_outputs_ = len(self.classes_)
        elif (stray := labels[~np.isin(labels, self.classes_)]).size:
            raise ValueError(f"y_val has the label {stray.tolist()[0]!r}, which y lacks; drop such rows")
        return intake.encode(shards, "y", self.classes_)

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.n_outputs_), np.ones(self.n_outputs_)

    def _calibrate(self, shards: Shards, coding: Coding) -> None:
        self.calibration_ = calibration.calibrate(shards, coding)

    def _labels(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes_[outputs.argmax(1)]

    def _margins(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 1] - outputs[:, 0] if self.n_outputs_ == 2 else outputs

    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return gd.softmax(calibration.logits(gd.tensor(outputs), self.calibration_), 1).numpy()

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.softmax(calibration.logits(self._dense_scores(x), self.calibration_), 1)

    def predict(self, X: Any) -> Any:
        """The label with the highest output."""
        return self._apply(DSNClassifier._labels, X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The labels after each module."""
        return self._staged(DSNClassifier._labels, X)

    def decision_function(self, X: Any) -> Any:
        """The last module's outputs; for two classes their difference, which is positive for the second."""
        return self._apply(DSNClassifier._margins, X)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each of `classes_`, calibrated on the development rows."""
        return self._apply(DSNClassifier._probabilities, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that get their label."""
        return accuracy(self, *self._predictions_beside(X, y, sample_weight))


class _Real(RegressorMixin, DeepStackingNetwork):
    def _values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._dense_scores(x)[:, 0] if self.n_outputs_ == 1 else self._dense_scores(x)

    def predict(self, X: Any) -> Any:
        """The expected y of each row; with several targets, one column for each."""
        return self._apply(_Real._values, X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """What `predict` would give after each module."""
        return self._staged(_Real._values, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2, averaged over the targets."""
        return r_squared(self, *self._predictions_beside(X, y, sample_weight))


class DSNRegressor(MultiOutputMixin, _Real, _Pointwise):
    """A deep stacking network on standardised real targets. The arguments are described in docs/stacking.md."""

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return check_targets(self, y, rows).reshape(rows, -1)

    def _encode(self, shards: Shards, reset: bool) -> Shards:
        outputs = shards.collect(lambda chunk: chunk.y.shape[1])[0]
        if not reset and outputs != self.n_outputs_:
            raise ValueError(f"y_val has {outputs} columns, but y has {self.n_outputs_}")
        self.n_outputs_ = outputs
        return shards


@dataclass(repr=False, eq=False)
class DSNRanker(_Real):
    """A deep stacking network that predicts relevance or clicks, for sorting the candidates of a query.

    The arguments are described in docs/stacking.md.
    """

    _: KW_ONLY
    alpha: float = 1e-2
    k: int = 10

    _rules = {"k": rules.integer(1)}

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        qid_val: Any = None,
    ) -> Self:
        """Train on grades of relevance, clicks, or click rates with their impressions as `sample_weight`.

        With `qid`, the query of each row, whole queries are held out and NDCG@k chooses the depth.
        """
        if X_val is not None and (qid is None) != (qid_val is None):
            raise ValueError("with X_val, pass both qid and qid_val or neither")
        return self._fit((X, y, sample_weight, qid), (X_val, y_val, sample_weight_val, qid_val))

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return column_or_1d(check_targets(self, y, rows), warn=True)[:, None]

    def _encode(self, shards: Shards, reset: bool) -> Shards:
        self.n_outputs_ = 1
        self.has_queries_ = bool(shards.total(lambda chunk: chunk.queries is not None))
        are_rates = not shards.total(lambda chunk: int(((chunk.y < 0) | (chunk.y > 1)).sum()))
        self.has_click_rates_: bool = are_rates and (reset or self.has_click_rates_)
        if not self.has_queries_:
            return shards
        return intake.encode(shards, "queries", np.unique(intake.distinct(shards, "queries")))

    def _errors(self, shards: Shards, coding: Coding) -> tuple[float, float]:
        loss, error = super()._errors(shards, coding)
        return loss, ranking_error(shards, int(self.k)) if self.has_queries_ else error

    def _calibrate(self, shards: Shards, coding: Coding) -> None:
        if self.has_click_rates_:
            self.calibration_ = calibration.calibrate(shards, coding)

    def _rates(self, outputs: np.ndarray) -> np.ndarray:
        logits = calibration.logits(calibration.as_two_classes(gd.tensor(outputs)), self.calibration_)
        return gd.softmax(logits, 1)[:, 1].numpy()

    def predict_click_rate(self, X: Any) -> Any:
        """The calibrated probability of a click. It sorts rows as `predict` does."""
        check_is_fitted(self)
        if not self.has_click_rates_:
            raise ValueError("click rates need a model fitted on y from 0 to 1; for grades of relevance use predict")
        return self._apply(DSNRanker._rates, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None) -> float:
        """The mean NDCG@k of the queries, which all count alike. A model that was fitted without `qid` gives R^2."""
        check_is_fitted(self)
        if qid is not None:
            scores, y, qid = self._predictions_beside(X, y, qid)
            return ndcg(column_or_1d(y), scores, qid, self.k)
        if self.has_queries_:
            raise ValueError(
                "score needs qid, as fit had; in a search, call sklearn.set_config(enable_metadata_routing=True) "
                "and set_fit_request(qid=True).set_score_request(qid=True)"
            )
        return super().score(X, y, sample_weight)
