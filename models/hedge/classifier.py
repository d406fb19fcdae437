"""HedgeClassifier: scikit-learn's and river's methods, for classes that may arrive at any time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.labels import require_one_type
from .data import Labels, PlacedRows, Stream, as_label
from .estimator import HedgeEstimator, room_for
from .learning import ClassLearner
from .river_protocol import RiverClassifier


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeClassifier(base.ClassifierMixin, HedgeEstimator, RiverClassifier):
    """A neural classifier for streams, with a head on every layer. The Hedge rule learns which heads to trust.

    It learns one event at a time, from raw features, and takes new features and classes whenever they come. It has
    the methods of both scikit-learn and river.

    Parameters
    ----------
    class_weight : dict or "balanced"
        A weight for each label. "balanced" weighs by the inverse of a class's recent share. It may change mid-stream.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels so far, sorted.
    labels_ : ndarray of shape (n_classes,)
        The labels in order of arrival.

    Examples
    --------
    >>> from graphdl.models import HedgeClassifier
    >>> model = HedgeClassifier(random_state=0)
    >>> for _ in range(20):
    ...     model.learn_one({"degrees": 31, "wind": 4}, "beach")
    ...     model.learn_one({"degrees": 12, "wind": 25}, "home")
    >>> model.predict_one({"degrees": 28, "wind": 6})
    'beach'
    """

    class_weight: dict[Any, float] | str | None = None

    _kind = ClassLearner

    def predict_proba_one(self, x: Any) -> dict[Any, float]:
        """The probability of each label so far; empty before any learning. Unknown features are ignored."""
        shares = self._event_answers(x)
        return dict(zip(self._labels.names, shares)) if any(shares) else {}

    def predict_one(self, x: Any) -> Any:
        """The most probable label, or None before any learning."""
        shares = self._event_answers(x)
        return self._labels.names[shares.index(max(shares))] if any(shares) else None

    def predict_proba_many(self, X: Any) -> Any:
        """`predict_proba_one` for each row of a DataFrame, as a DataFrame with a column for each label."""
        shares = self._frame_answers(X)
        names = self._labels.names if shares.any(axis=None) else []
        return shares.iloc[:, : len(names)].set_axis(names, axis=1)

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for each row of a DataFrame, as a Series."""
        shares = self.predict_proba_many(X)
        return shares.idxmax(axis=1) if shares.shape[1] else shares.assign(label=None)["label"].rename(None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn. New classes may come at any time; `classes` names some ahead of theirs."""
        self._learn_table(X, y, sample_weight, classes=classes)
        return self

    def test_then_train(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, proba: bool = False
    ) -> np.ndarray:
        """`partial_fit`, returning the label predicted for each row before the model saw its own.

        With `proba` it returns the probabilities, in the order of `classes_` at the end of the call. A model that
        knows no class yet can only guess: the first of `classes_`, or all alike.
        """
        chunks = self._learn_table(X, y, sample_weight, keep=np.asarray if proba else _best, classes=classes)
        if not proba:
            return np.append(self.labels_, self.classes_[:1])[np.concatenate(chunks)]
        return self._by_class(np.vstack([np.pad(x, ((0, 0), (0, self.capacity_[1] - x.shape[1]))) for x in chunks]))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return self._by_class(self._table_answers(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self._table_answers(X).argmax(1)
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

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.take(super()._dense_output(x), self._labels.sorted, axis=1)

    def _add_labels(self, labels: Labels, at_least: int | None = None) -> None:
        """Take on all `labels`; or the first `at_least` of them, and as many more as there is then room for."""
        if len(labels.names) > len(self.labels_):
            if isinstance(self.class_weight, Mapping):
                require_one_type([*labels.names, *self.class_weight], "y with the keys of class_weight")
            self._make_room(0, at_least or len(labels.names))
            self.labels_ = labels.array[: self.capacity_[1]]
            self._labels = Labels(self.labels_)

    def _meet_target(self, y: Any) -> None:
        self._add_labels(self._labels.extended(as_label(y)))

    def _target_of(self, y: Any, weight: float) -> tuple[int, float] | None:
        """The place of a label, and the weight times that of its class; None if it is new, or no label."""
        try:
            return self._labels.places[y], weight * self._weight_of(y) if self.class_weight else weight
        except (KeyError, TypeError):
            return None

    def _weight_of(self, label: Any) -> float:
        return self.class_weight.get(label, 1) if isinstance(self.class_weight, Mapping) else 1

    def _read_stream(
        self, table: PlacedRows, y: Any, sample_weight: Any, classes: Any = None, complete: bool = False
    ) -> Stream:
        """`classes`, or those of a `complete` y, get a share of the predictions from now on."""
        y = base.check_labels(self, y, table.rows.shape[0])
        if complete or classes is not None:
            classes = base.find_classes(y if complete else classes)
            self._add_labels(self._labels.extended(classes))
            self._learner.known.assign(self._learner.known.at[self._labels.encode(classes)].set(True))
        labels = self._labels.extended(y)
        codes, weights = labels.encode(y), base.check_weights(sample_weight, len(y), partial=not complete)
        weights *= np.array([self._weight_of(label) for label in labels.names])[codes]
        if complete:  # all classes are at hand, so a misspelt one shows, and weights that leave only one
            base.weigh_classes(self, codes, weights)
        return Stream(table, codes, weights, labels)

    def _by_class(self, shares: np.ndarray) -> np.ndarray:
        """In the order of `classes_`, and all alike where no class was known."""
        return np.where(shares.any(1, keepdims=True), shares[:, self._labels.sorted], 1 / len(self.labels_))


def _best(shares: np.ndarray) -> np.ndarray:
    """The place of the most probable label, or -1 where no class was known."""
    return np.where(shares.any(1), shares.argmax(1), -1)
