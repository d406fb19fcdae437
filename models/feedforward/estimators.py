"""LinearClassifier, MLPClassifier and MLPRegressor."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.metaestimators import available_if

import graphdl as gd

from ..base import check_labels, check_targets, check_weights, class_weights, encode_labels, find_classes, rules
from ..base.scores import ClassifierMixin, RegressorMixin
from .fitting import FeedForward
from .network import ACTIVATIONS


def _has_probabilities(model: Any) -> bool:
    loss = model._learner.loss if model.__sklearn_is_fitted__() else getattr(model, "loss", "logistic")
    if loss != "logistic":
        raise AttributeError(f"the {loss} loss gives no probabilities; use decision_function, or loss='logistic'")
    return True


@dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, FeedForward):
    class_weight: dict[Any, float] | str | None = None

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more pass, over these rows. If the first call may lack a class, name them all in `classes`."""
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the rows at once; pass a dict of weights to partial_fit"
            )
        if classes is None and not self.__sklearn_is_fitted__():
            classes = y
        return self._fit(X, y, sample_weight, partial=True, classes=classes)

    def _prepare(self, y: Any, sample_weight: Any, rows: int, fresh: bool, **options: Any) -> tuple[Any, np.ndarray]:
        y, weights, classes = (
            check_labels(self, y, rows),
            check_weights(sample_weight, rows, partial=True),
            options.get("classes"),
        )
        if fresh:
            self.classes_ = find_classes(y if classes is None else classes)
        elif classes is not None and find_classes(classes).tolist() != self.classes_.tolist():
            raise ValueError(f"classes must stay {self.classes_.tolist()}, as in the first call; start anew with fit")
        codes = encode_labels(y, self.classes_)
        weights *= class_weights(self.class_weight, self.classes_, codes, weights)[codes]
        if classes is None and fresh and len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")
        return codes, weights

    def _outputs(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class; for two classes one score, which is positive for the second."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score."""
        best = self._class_scores(X).argmax(1)
        return self.classes_[best]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return gd.softmax(self._class_scores(X), 1).numpy()

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return gd.log_softmax(self._class_scores(X), 1).numpy()

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        scores = self._network.forward(x)
        scores = gd.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores
        return gd.softmax(scores, 1) if hasattr(self, "predict_proba") else gd.argmax(scores, 1)

    def _class_scores(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


@dataclass(repr=False, eq=False)
class LinearClassifier(Classifier):
    """Logistic regression, a linear SVM (`loss="hinge"`) or a perceptron, trained on minibatches.

    The arguments are described in docs/feedforward.md.
    """

    loss: str = "logistic"

    _rules = {"loss": rules.one_of("logistic", "hinge", "perceptron")}
    _structure = ("loss", "optimizer", "penalty", "scale")

    def _architecture(self) -> tuple[list[int], str, str]:
        return [self._outputs()], "identity", self.loss

    @property
    def coef_(self) -> np.ndarray:
        """The weights, one row a score, in the units of the columns as they were given."""
        return self._layers()[0][0].T

    @property
    def intercept_(self) -> np.ndarray:
        return self._layers()[1][0]


@dataclass(repr=False, eq=False)
class MLP(FeedForward):
    hidden_layer_sizes: tuple[int, ...] | int = (100,)
    activation: str = "relu"
    _: KW_ONLY
    dropout: float = 0.0

    _rules = {"activation": rules.one_of(*ACTIVATIONS)}
    _structure = ("hidden_layer_sizes", "activation", "optimizer", "penalty", "scale")

    def _hidden_sizes(self) -> list[int]:
        return np.atleast_1d(self.hidden_layer_sizes).tolist()

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's (in, out) weights, which apply to the columns as they were given."""
        return self._layers()[0]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        return self._layers()[1]


@dataclass(repr=False, eq=False)
class MLPClassifier(Classifier, MLP):
    """A multi-layer perceptron trained on cross-entropy. The arguments are described in docs/feedforward.md."""

    def _architecture(self) -> tuple[list[int], str, str]:
        return [*self._hidden_sizes(), self._outputs()], self.activation, "logistic"


@dataclass(repr=False, eq=False)
class MLPRegressor(MultiOutputMixin, RegressorMixin, MLP):
    """A multi-layer perceptron trained on squared error. The arguments are described in docs/feedforward.md."""

    def _architecture(self) -> tuple[list[int], str, str]:
        return [*self._hidden_sizes(), self.n_outputs_], self.activation, "squared"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more pass, over these rows."""
        return self._fit(X, y, sample_weight, partial=True)

    def _prepare(self, y: Any, sample_weight: Any, rows: int, fresh: bool, **options: Any) -> tuple[Any, np.ndarray]:
        y = check_targets(self, y, rows).reshape(rows, -1)
        if fresh:
            self.n_outputs_: int = y.shape[1]
        elif y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} when training began")
        return y, check_weights(sample_weight, rows, partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """One value a row, or with several targets one column for each."""
        scores = self._scores(X)
        assert self._learner.targets is not None
        values = self._learner.targets.inverse(scores).numpy()
        return values[:, 0] if self.n_outputs_ == 1 else values

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        assert self._learner.targets is not None
        values = self._learner.targets.inverse(self._network.forward(x))
        return values[:, 0] if self.n_outputs_ == 1 else values
