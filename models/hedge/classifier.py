"""HedgeClassifier: scikit-learn's and river's methods, for classes that may arrive at any time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.labels import require_one_type
from .data import Labels, Stream, Table, as_label, as_weight
from .estimator import ARGUMENTS, HedgeEstimator, room_for
from .learning import ClassLearner
from .river_protocol import RiverClassifier


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeClassifier(base.ClassifierMixin, HedgeEstimator, RiverClassifier):
    __doc__ = f"""A neural classifier for streams, with a head on every layer. The Hedge rule learns which to trust.

    {ARGUMENTS}
    class_weight: a dict from labels to weights, or "balanced".
    """

    class_weight: dict[Any, float] | str | None = None

    _kind = ClassLearner
    _mutable_attributes = {*HedgeEstimator._mutable_attributes, "class_weight"}

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn from one event of weight `w`. One that cannot be used raises ValueError and changes nothing."""
        if self._settings:
            row, new_features = self._features.read(x)
            if not new_features and self._labels.knows(y):
                return self._learn_row(row, y, w)
        with self._fitting(resume=True) as fresh:
            self._meet(x, fresh)
            self._add_labels(labels := self._labels.extended(as_label(y)), len(labels.names))
            self._learn_row(self._features.read(x)[0], y, w)

    def predict_proba_one(self, x: Any) -> dict[Any, float]:
        """The probability of each label so far; empty before any learning. Unknown features are ignored."""
        shares = self._event_shares(x)
        return dict(zip(self._labels.names, shares)) if any(shares) else {}

    def predict_one(self, x: Any) -> Any:
        """The most probable label, or None before any learning."""
        shares = self._event_shares(x)
        return self._labels.names[shares.index(max(shares))] if any(shares) else None

    def predict_proba_many(self, X: Any) -> Any:
        """`predict_proba_one` for each row of a DataFrame, as a DataFrame with a column for each label."""
        import pandas

        if not (self.__sklearn_is_fitted__() and self._learner.known.any()):
            return pandas.DataFrame(index=X.index)
        return pandas.DataFrame(self._table_shares(X, by_name=True), X.index, self._labels.names)

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for each row of a DataFrame, as a Series."""
        shares = self.predict_proba_many(X)
        return shares.idxmax(axis=1) if shares.shape[1] else shares.assign(label=None)["label"].rename(None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn. New classes may come at any time; `classes` names some ahead of theirs."""
        return self._learn_table(X, y, sample_weight, classes)

    def test_then_train(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, proba: bool = False
    ) -> np.ndarray:
        """`partial_fit`, returning the label predicted for each row before the model saw its own.

        With `proba` it returns the probabilities, in the order of `classes_` at the end of the call. A model that
        knows no class yet can only guess: the first of `classes_`, or all alike.
        """
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(self._read_table(X, fresh, learning=True), y, sample_weight, classes)
            order, rows = stream.labels.sorted, len(stream.y)
            results: np.ndarray = np.zeros((rows, len(order))) if proba else np.empty(rows, np.int64)
            for chunk, shares in self._learn(stream, np.arange(rows), self._settle()):
                guessed = ~shares.any(1)
                if proba:
                    results[chunk, : len(self.labels_)] = shares[:, : len(self.labels_)]
                    results[chunk[guessed]] = 1 / len(order)
                else:
                    results[chunk] = np.where(guessed, order[0], shares.argmax(1))
        return results[:, order] if proba else self.labels_[results]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        shares = self._table_shares(X)
        shares[~shares.any(1)] = 1 / shares.shape[1]
        return shares[:, self._labels.sorted]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        best = self._table_shares(X).argmax(1)
        return self.labels_[best]

    @property
    def classes_(self) -> np.ndarray:
        """The labels so far, sorted."""
        check_is_fitted(self)
        return self.labels_[self._labels.sorted]

    def _check_arguments(self) -> None:
        super()._check_arguments()
        weights = self.class_weight
        if isinstance(weights, Mapping) and not all(map(rules.number(0).accepts, weights.values())):
            raise ValueError(f"class_weight must hold finite numbers of at least 0, not {weights}")

    def _start(self, features: Sequence[Any], positional: bool, outputs: int = room_for(1)) -> None:
        self.labels_ = np.empty(0)
        super()._start(features, positional, outputs)

    def _build(self) -> None:
        super()._build()
        self._labels = Labels(self.labels_)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"known": self._learner.known, "class_counts": self._learner.class_counts}

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.take(super()._dense_output(x), self._labels.sorted, axis=1)

    def _add_labels(self, labels: Labels, at_least: int) -> None:
        """Take on the first `at_least` of `labels`, and as many more as there is then room for."""
        if len(labels.names) > len(self.labels_):
            if isinstance(self.class_weight, Mapping):
                require_one_type([*labels.names, *self.class_weight], "y with the keys of class_weight")
            self._make_room(0, at_least)
            self.labels_ = labels.array[: self.capacity_[1]]
            self._labels = Labels(self.labels_)

    def _learn_row(self, row: Sequence[Any], y: Any, w: Any) -> None:
        weight, balanced = as_weight(w), isinstance(self.class_weight, str)
        if self.class_weight and isinstance(self.class_weight, Mapping):
            weight *= self.class_weight.get(y, 1)
        event = (*row, self._labels.places[y], weight, balanced, *self._settings)  # type: ignore[misc]
        self._runner.call(self._runner.learn, self._features, event)

    def _event_shares(self, x: Any) -> list[float]:
        if not (self._settings or self.__sklearn_is_fitted__()):
            return []
        return self._runner.call(self._runner.predict, self._features, self._features.read(x)[0]).tolist()

    def _read_stream(self, table: Table, y: Any, sample_weight: Any, classes: Any, complete: bool = False) -> Stream:
        """`classes`, or those of a `complete` y, get a share of the predictions from now on."""
        y = base.check_labels(self, y, table.rows.shape[0])
        if complete or classes is not None:
            classes = base.find_classes(y if complete else classes)
            self._add_labels(labels := self._labels.extended(classes), len(labels.names))
            self._learner.known.assign(self._learner.known.at[labels.encode(classes)].set(True))
        labels = self._labels.extended(y)
        codes, weights = labels.encode(y), base.check_weights(sample_weight, len(y), partial=not complete)
        if isinstance(self.class_weight, Mapping):
            weights *= np.array([self.class_weight.get(label, 1) for label in labels.names])[codes]
            if complete:  # all classes are at hand, so a misspelt one shows
                base.class_weights(self.class_weight, self.labels_, codes, weights)
        if complete and len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")
        return Stream(table, codes, weights, labels)

    def _prepare(self, stream: Stream, row: int) -> bool:
        # The network grows at the very event at which `learn_one` would grow it, so both give the same bits.
        self._add_labels(stream.labels, int(stream.y[row]) + 1)
        return isinstance(self.class_weight, str)

    def _table_shares(self, X: Any, by_name: bool = False) -> np.ndarray:
        return self._table_answers(X, by_name)[:, : len(self.labels_)]
