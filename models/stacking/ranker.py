"""DSNRanker."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted, column_or_1d

import graphdl as gd

from ..base import check_targets, rules
from ..base.shards import Shards
from . import calibration, data
from .estimator import ARGUMENTS, RealOutputs
from .metrics import ndcg, ranking_error
from .model import Coding


@dataclass(repr=False, eq=False)
class DSNRanker(RealOutputs):
    __doc__ = f"""A deep stacking network that ranks the candidates of a query by relevance or clicks.{ARGUMENTS}\
    k: the depth of NDCG@k.
    """

    _: KW_ONLY
    alpha: float | str = 1e-2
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
        return data.encode(shards, "queries", np.unique(data.distinct(shards, "queries")))

    def _errors(self, shards: Shards, coding: Coding) -> tuple[float, float]:
        loss, error = super()._errors(shards, coding)
        return loss, ranking_error(shards, int(self.k)) if self.has_queries_ else error

    def _calibrate(self, outputs: list[Shards], coding: Coding) -> None:
        if self.has_click_rates_:
            self.calibration_ = calibration.calibrate(outputs, coding)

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
            return ndcg(self._check_y(y, len(scores))[:, 0], scores, qid, self.k)
        if self.has_queries_:
            raise ValueError(
                "score needs qid, as fit had; in a search, call sklearn.set_config(enable_metadata_routing=True) "
                "and set_fit_request(qid=True).set_score_request(qid=True)"
            )
        return super().score(X, y, sample_weight)
