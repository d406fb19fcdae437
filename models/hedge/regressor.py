"""HedgeRegressor: scikit-learn's and river's methods, for one real target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import column_or_1d

import graphdl as gd

from .. import base
from .data import Stream, Table, as_target, as_weight
from .estimator import ARGUMENTS, HedgeEstimator
from .learning import NumberLearner
from .river_protocol import RiverRegressor


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeRegressor(base.RegressorMixin, HedgeEstimator, RiverRegressor):
    __doc__ = f"""A neural regressor for streams, with a head on every layer. The Hedge rule learns which to trust.

    {ARGUMENTS}
    """

    learning_rate: float = 0.1
    beta: float = 0.6
    input_boost: float | None = 0.2
    clip: float = 6.0

    _kind = NumberLearner

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn from one event of weight `w`. One that cannot be used raises ValueError and changes nothing."""
        if self._settings:
            row, new_features = self._features.read(x)
            if not new_features:
                return self._learn_row(row, y, w)
        with self._fitting(resume=True) as fresh:
            self._meet(x, fresh)
            self._learn_row(self._features.read(x)[0], y, w)

    def predict_one(self, x: Any) -> float:
        """The expected target, or 0 before any learning, as in river. Unknown features are ignored."""
        if not (self._settings or self.__sklearn_is_fitted__()):
            return 0.0
        return self._runner.call(self._runner.predict, self._features, self._features.read(x)[0]).tolist()[0]

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for each row of a DataFrame, as a Series."""
        import pandas

        return pandas.Series(self._table_answers(X, True)[:, 0] if self.__sklearn_is_fitted__() else 0.0, X.index)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn."""
        return self._learn_table(X, y, sample_weight, None)

    def test_then_train(self, X: Any, y: Any, sample_weight: Any = None) -> np.ndarray:
        """`partial_fit`, returning what was predicted for each row before the model saw its target."""
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(self._read_table(X, fresh, learning=True), y, sample_weight, None)
            chunks = self._learn(stream, np.arange(len(stream.y)), self._settle())
            return np.concatenate([answers[:, 0] for _, answers in chunks])

    def predict(self, X: Any) -> np.ndarray:
        """The expected target of each row."""
        return self._table_answers(X)[:, 0]

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"target": self._learner.target}

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return super()._dense_output(x)[:, 0]

    def _learn_row(self, row: Any, y: Any, w: Any) -> None:
        event = (*row, as_target(y), as_weight(w), False, *self._settings)  # type: ignore[misc]
        self._runner.call(self._runner.learn, self._features, event)

    def _read_stream(self, table: Table, y: Any, sample_weight: Any, classes: Any, complete: bool = False) -> Stream:
        y = column_or_1d(base.check_targets(self, y, table.rows.shape[0]), warn=True)
        return Stream(table, y, base.check_weights(sample_weight, len(y), partial=not complete))
