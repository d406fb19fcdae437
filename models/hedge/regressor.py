"""HedgeRegressor: scikit-learn's and river's methods, for one real target."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import column_or_1d

import graphdl as gd

from .. import base
from .data import PlacedRows, Stream, as_target
from .estimator import HedgeEstimator
from .learning import NumberLearner
from .river_protocol import RiverRegressor


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeRegressor(base.RegressorMixin, HedgeEstimator, RiverRegressor):
    """A neural regressor for streams, with a head on every layer. The Hedge rule learns which heads to trust.

    It learns one event at a time, from raw features and one target in any unit, and takes new features whenever they
    come. It has the methods of both scikit-learn and river.

    Examples
    --------
    >>> from graphdl.models import HedgeRegressor
    >>> model = HedgeRegressor(random_state=0)
    >>> for t in range(500):
    ...     model.learn_one({"rooms": 1 + t % 5}, 300 * (1 + t % 5))
    >>> round(model.predict_one({"rooms": 4}), -2)
    1200.0
    """

    learning_rate: float = 0.1
    beta: float = 0.6
    input_boost: float | None = 0.2
    clip: float = 6.0

    _kind = NumberLearner

    def predict_one(self, x: Any) -> float:
        """The expected target, or 0 before any learning, as in river. Unknown features are ignored."""
        return answers[0] if (answers := self._event_answers(x)) else 0.0

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for each row of a DataFrame, as a Series."""
        return self._frame_answers(X).reindex(columns=[0], fill_value=0.0)[0].rename(None)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn."""
        self._learn_table(X, y, sample_weight)
        return self

    def test_then_train(self, X: Any, y: Any, sample_weight: Any = None) -> np.ndarray:
        """`partial_fit`, returning what was predicted for each row before the model saw its target."""
        return np.concatenate(self._learn_table(X, y, sample_weight, keep=np.ravel))

    def predict(self, X: Any) -> np.ndarray:
        """The expected target of each row."""
        return self._table_answers(X)[:, 0]

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return super()._dense_output(x)[:, 0]

    def _target_of(self, y: Any, weight: float) -> tuple[float, float]:
        return as_target(y), weight

    def _read_stream(self, table: PlacedRows, y: Any, sample_weight: Any, complete: bool = False) -> Stream:
        y = column_or_1d(base.check_targets(self, y, table.rows.shape[0]), warn=True)
        return Stream(table, y, base.check_weights(sample_weight, len(y), partial=not complete))
