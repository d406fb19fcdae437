"""DSNRegressor and DSNRanker, whose outputs are real numbers."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

import graphdl as gd

from ..base import RegressorMixin, check_targets, encode_labels, rules
from ..base.chunked import Encoder
from ..base.predictors import ReadsNumbers
from ..base.scores import at_hand
from ..base.shards import Shards
from . import calibration, data
from .estimator import DeepStackingNetwork
from .metrics import ndcg, ranking_error
from .model import Coding


class RealOutputs(RegressorMixin, ReadsNumbers, DeepStackingNetwork):
    """A stack on standardised targets."""

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        targets = data.target_statistics(shards)
        return targets.mean, np.where(factor := targets.factor(damp_rare=False), factor, 1)

    def _predictions(self, outputs: Any) -> Any:
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._predictions(self._dense_scores(x))


@dataclass(repr=False, eq=False)
class DSNRegressor(MultiOutputMixin, RealOutputs):
    """A deep stacking network on one real target or several, which it standardises.

    The mean squared error on development rows chooses its depth.

    Attributes
    ----------
    target_names_in_

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import DSNRegressor
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> model = DSNRegressor(20, 2, random_state=0).fit(X, X[:, 0] ** 2)
    >>> model.predict([[-2], [1]]).round().tolist()
    [4.0, 1.0]
    """


@dataclass(repr=False, eq=False)
class DSNRanker(RealOutputs):
    """A deep stacking network that ranks the candidates of a query by relevance or clicks. Sort them by `predict`.

    1 - NDCG@k on development rows chooses its depth, or the mean squared error if `fit` gets no `qid`.

    Parameters
    ----------
    k : int
        The number of ranks that count in NDCG@k.

    Attributes
    ----------
    has_queries_ : bool
        Whether `fit` was given `qid`.
    has_click_rates_ : bool
        Whether every `y` was between 0 and 1, as `predict_click_rate` requires.
    calibration_ : ndarray of shape (3,)
        The coefficients of the rising curve behind `predict_click_rate`. It exists only with click rates.

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import DSNRanker
    >>> X, qid = np.random.default_rng(0).random((300, 2)), np.arange(300) // 10
    >>> ranker = DSNRanker(10, 2, random_state=0).fit(X, (3 * X[:, 0]).astype(int), qid=qid)
    >>> (-ranker.predict([[0.5, 0.5], [0.9, 0.5], [0.1, 0.5]])).argsort().tolist()
    [1, 0, 2]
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
        """Train a new stack. Ctrl-C keeps the modules that are finished.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_rows, n_features)
            One row for each candidate of each query.
        y : array of shape (n_rows,)
            Grades of relevance, clicks, or click rates.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts, such as the impressions behind a click rate.
        qid : array of shape (n_rows,), optional
            The query of each row. With it, whole queries are held out and NDCG@k chooses the depth.
        X_val, y_val, sample_weight_val, qid_val : optional
            Development rows of your own, in place of `validation_fraction` of `X`.
        """
        if X_val is not None and (qid is None) != (qid_val is None):
            raise ValueError("with X_val, pass both qid and qid_val or neither")
        return self._fit((X, y, sample_weight, qid), (X_val, y_val, sample_weight_val, qid_val))

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return column_or_1d(check_targets(self, y, rows), warn=True)[:, None]

    def _encode(self, shards: Shards, encoder: Encoder) -> None:
        super()._encode(shards, encoder)
        self.has_queries_ = bool(shards.total(lambda chunk: chunk.queries is not None))
        are_rates = not shards.total(lambda chunk: int(((chunk.y < 0) | (chunk.y > 1)).sum()))
        self.has_click_rates_: bool = are_rates and getattr(self, "has_click_rates_", True)  # both sets of rows count
        if self.has_queries_:
            known = np.unique(data.distinct_queries(shards))
            shards.update(lambda chunk: chunk._replace(queries=encode_labels(chunk.queries, known)))

    def _errors(self, shards: Shards, coding: Coding) -> tuple[float, float]:
        loss, error = super()._errors(shards, coding)
        return loss, ranking_error(shards, int(self.k)) if self.has_queries_ else error

    def _calibrate(self, outputs: list[Shards], coding: Coding) -> None:
        if self.has_click_rates_:
            self.calibration_ = calibration.calibrate(outputs, coding)

    def predict_click_rate(self, X: Any) -> Any:
        """The calibrated probability of a click. It sorts rows as `predict` does."""
        check_is_fitted(self)
        if not self.has_click_rates_:
            raise ValueError("click rates need a model fitted on y from 0 to 1; for grades of relevance use predict")
        outputs = calibration.as_two_classes(gd.tensor(self._outputs(X)))
        return calibration.probabilities(outputs, self.calibration_)[:, 1].numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None) -> float:
        """The mean NDCG@k of the queries, which all count alike. A model that was fitted without `qid` gives R^2."""
        check_is_fitted(self)
        if qid is not None:
            scores, y, qid = at_hand(self.predict(X), y, qid)
            return ndcg(self._check_y(y, len(scores))[:, 0], scores, qid, self.k)
        if self.has_queries_:
            raise ValueError(
                "score needs qid, as fit had; in a search, call sklearn.set_config(enable_metadata_routing=True) "
                "and set_fit_request(qid=True).set_score_request(qid=True)"
            )
        return super().score(X, y, sample_weight)
