"""What estimators share whose `_network` gives scores for a `_target`: reading y, predicting, and the raw weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn

from . import rules
from .batches import map_finite
from .blocks import Data
from .chunked import Encoder
from .descent import OPTIMIZERS, Numbers, suited_rate
from .estimator import Estimator
from .labels import class_weights, distinct_labels, encode_labels, find_classes, refuse_missing, weigh_classes
from .scores import ClassifierMixin, RegressorMixin
from .shards import Shards
from .validation import check_labels, check_rows, check_targets

_FEWEST_TRIAL_EPOCHS = 10


@dataclass(kw_only=True, repr=False, eq=False)
class Predictor(Estimator):
    """`_build` makes `_network`, its compiled `_forward`, and the `_target`.

    Parameters
    ----------
    early_stopping : bool
        Whether to stop once the loss of held-out rows no longer falls, and go back to the best epoch's weights.
    validation_fraction : float
        The share of the rows (of each class) that early stopping holds out.
    patience : int
        The number of epochs without a gain after which early stopping ends the fit.
    tol : float
        The least fall of the validation loss that counts as a gain.
    """

    early_stopping: bool = False
    validation_fraction: float = 0.1
    patience: int = 10
    tol: float = 1e-4
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    def _use(self, network: nn.Module, target: Any) -> None:
        self._network: Any = network
        self._target, self._forward = target, gd.compile(network.forward)


def _has_probabilities(model: Any) -> bool:
    loss = model._target.loss if model.__sklearn_is_fitted__() else getattr(model, "loss", "logistic")
    if loss != "logistic":
        raise AttributeError(f"the {loss} loss gives no probabilities; use decision_function, or loss='logistic'")
    return True


class ReadsLabels(Estimator):
    """For an estimator whose `y` holds a class for each row."""

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        refuse_missing(y := check_labels(self, y, rows))
        return y

    def _encoder(self, shards: Shards, classes: Any = None, cure: str = "") -> Encoder:
        """From labels to their positions, and from weights to those times the classes'. `cure` is for a new label."""
        labels, totals = map(np.concatenate, zip(*shards.collect(_label_totals)))
        if fresh := not hasattr(self, "classes_"):
            self.classes_ = find_classes(labels if classes is None else classes)
        elif classes is not None and find_classes(classes).tolist() != self.classes_.tolist():
            raise ValueError(f"classes must stay {self.classes_.tolist()}, as in the first call; start anew with fit")
        codes = encode_labels(labels, self.classes_, cure)
        weigh_classes(self, codes, totals, complete=fresh and classes is None)
        factors = class_weights(getattr(self, "class_weight", None), self.classes_, codes, totals)
        known = self.classes_  # the model itself stays away from the workers
        return lambda part: part._replace(
            y=(y := encode_labels(part.y, known, cure)), weights=part.weights * factors[y]
        )


class Classifier(ClassifierMixin, ReadsLabels):
    """A predictor that gives each row of `X` a class, from `_scores(X)`.

    Attributes
    ----------
    classes_
    """

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score."""
        scores = self._scores(X)
        return self.classes_[self._target.by_class(scores).numpy().argmax(1)]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        scores = self._scores(X)
        return self._target.answer(scores).numpy()

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        scores = self._scores(X)
        return self._target.log_probabilities(scores).numpy()


def _label_totals(part: Any) -> tuple[np.ndarray, np.ndarray]:
    labels = distinct_labels(part.y)
    return labels, np.bincount(encode_labels(part.y, labels), part.weights, len(labels))


class ReadsNumbers(Estimator):
    """For an estimator whose `y` holds one number or several for each row."""

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return check_targets(self, y, rows).reshape(rows, -1)

    def _encoder(self, shards: Shards, classes: Any = None, cure: str = "") -> Encoder:
        columns = shards.collect(lambda part: part.y.shape[1])[0]
        self.n_outputs_: int = getattr(self, "n_outputs_", columns)
        if columns != self.n_outputs_:
            raise ValueError(f"y has {columns} columns, but had {self.n_outputs_} when training began")
        return lambda part: part


class Regressor(MultiOutputMixin, RegressorMixin, ReadsNumbers):
    """A predictor that gives each row of `X` one number or several, from `_scores(X)`.

    Attributes
    ----------
    n_outputs_
    target_names_in_
    """

    def _new_target(self) -> Numbers:
        return Numbers(self.n_outputs_)

    def predict(self, X: Any) -> np.ndarray:
        """One value a row, or with several targets one column for each."""
        scores = self._scores(X)
        return self._target.answer(scores).numpy()


@dataclass(kw_only=True, repr=False, eq=False)
class TablePredictor(Predictor):
    """A predictor of dense layers on the columns of a table. Its network has `weights`, `biases` and a `scaler`.

    Parameters
    ----------
    alpha : float or "auto"
        The strength of the penalty on the weights. "auto" is `prior_ / max(rows, 1000)`.
    optimizer : {"adam", "sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop"}
        The update rule. The two kinds of momentum use 0.9.
    learning_rate : float or "auto"
        The rate at the start. "auto" suits it to the optimiser and to the widest layer.
    schedule : {"cosine", "constant"}
        Whether the rate falls towards 0 from epoch to epoch, or stays.
    epochs : int
        The number of passes over the rows. With tens of thousands of rows, 10 to 20 often do.

    Attributes
    ----------
    prior_ : float
        The strength of the prior behind `alpha="auto"`. With hidden layers, a trial on held-out rows chooses it.
    n_features_in_
    feature_names_in_
    """

    alpha: float | str = "auto"
    optimizer: str = "adam"
    learning_rate: float | str = "auto"
    schedule: str = "cosine"
    epochs: int = 100
    batch_size: int = 64

    _accepts_sparse = True
    _rules = {
        "alpha": rules.AUTO | rules.number(0),
        "optimizer": rules.one_of(*OPTIMIZERS),
        "learning_rate": rules.AUTO | rules.POSITIVE,
        "schedule": rules.one_of("cosine", "constant"),
    }

    def _hold_out(self, data: Data) -> tuple[Data, Data | None]:
        """The examples to train on, and any to stop early by."""
        return data.hold_out(self.validation_fraction, self._generator) if self.early_stopping else (data, None)

    def _epochs(self, rows: int) -> int:
        return self.epochs

    def _rate(self, widest: float) -> float:
        return suited_rate(self.optimizer, widest) if self.learning_rate == "auto" else float(self.learning_rate)

    def _most_rate(self) -> float:
        """At the automatic rate, replicas may take steps as large as those of a narrow network."""
        return OPTIMIZERS[self.optimizer][1] if self.learning_rate == "auto" else 0.0

    def _alpha(self, prior: float, rows: int) -> float:
        """The automatic penalty is a fixed prior on the weights, which counts for less as rows come in."""
        return prior / max(rows, 1000) if self.alpha == "auto" else float(self.alpha)

    def _wants_trial(self) -> bool:
        """Whether there are epochs enough to overfit, and nothing but the prior to hold that back."""
        is_held_back = self.early_stopping or getattr(self, "dropout", None)
        return self.alpha == "auto" and self.epochs >= _FEWEST_TRIAL_EPOCHS and not is_held_back

    def _scores(self, X: Any) -> np.ndarray:
        """The last layer's output, as float64."""
        check_is_fitted(self)
        return map_finite(self._forward, check_rows(self, X, reset=False)).astype(np.float64)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._target.answer(self._network(x))

    def _raw_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The weights and bias of each layer, with the scaling of inputs and targets folded in."""
        check_is_fitted(self)
        network = self._network
        layers = [(w.numpy().astype(float), b.numpy().astype(float)) for w, b in zip(network.weights, network.biases)]
        if network.scaler is not None:
            layers[0] = network.scaler.fold(*layers[0])
        if isinstance(self._target, Numbers):
            layers[-1] = self._target.scaler.fold_inverse(*layers[-1])
        return layers


@dataclass(repr=False, eq=False)
class HiddenLayers(Estimator):
    """For an estimator with several layers, which `_raw_layers()` gives.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int
        The number of units in each hidden layer, from the input upwards.

    Attributes
    ----------
    coefs_ : list of ndarray of shape (n_inputs, n_units)
        A copy of each layer's weights. The scaling is folded in, so the first apply to the columns as they were given.
    intercepts_ : list of ndarray of shape (n_units,)
        A copy of each layer's biases, to go with `coefs_`.
    """

    hidden_layer_sizes: tuple[int, ...] | int = (100,)

    def _hidden_sizes(self) -> list[int]:
        return np.atleast_1d(self.hidden_layer_sizes).astype(int).tolist()

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's (in, out) weights. The first apply to the columns as they were given."""
        return [weights for weights, _ in self._raw_layers()]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Each layer's biases, to go with `coefs_`."""
        return [bias for _, bias in self._raw_layers()]
