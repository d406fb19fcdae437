"""What estimators share whose `_network` gives scores for a `_target`: reading y, predicting, and the raw weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn

from . import rules
from .batches import map_finite
from .blocks import Blocks
from .chunked import Encoder, open_table
from .descent import OPTIMIZERS, Numbers, suited_rate
from .estimator import Estimator
from .labels import (
    NAME_THEM,
    distinct_labels,
    encode_labels,
    find_classes,
    label_weights,
    refuse_missing,
    weigh_classes,
)
from .scores import ClassifierMixin, RegressorMixin
from .shards import Shards, is_dask
from .supervised import Chosen, Table
from .training import hold_out
from .validation import check_indicators, check_labels, check_rows, check_targets, check_weights, has_several_labels

_FEWEST_TRIAL_EPOCHS = 10

SUPERVISED_ARGUMENTS = """early_stopping, validation_fraction, patience, tol
        Hold out this share of the rows, and stop once their loss has not fallen by `tol` for `patience` epochs.
    random_state, device, verbose
        The seed, where to compute, and whether to show progress."""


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

    def _hold_out(self, rows: Chosen, y: np.ndarray | None) -> tuple[Chosen, Chosen]:
        """The rows to train on, and any to stop early by. If `y` holds the class of each row, each is split alike."""
        if not self.early_stopping:
            return rows, None
        if isinstance(rows, Blocks):
            return rows.hold_out(self.validation_fraction)
        groups = y[rows] if y is not None and y.ndim == 1 else None
        return hold_out(rows, self.validation_fraction, self._generator, groups)


def _has_probabilities(model: Any) -> bool:
    loss = model._target.loss if model.__sklearn_is_fitted__() else getattr(model, "loss", "logistic")
    if loss != "logistic":
        raise AttributeError(f"the {loss} loss gives no probabilities; use decision_function, or loss='logistic'")
    return True


class Classifier(ClassifierMixin, Estimator):
    """A predictor that gives each row of `X` a class, from `_scores(X)`.

    Attributes
    ----------
    classes_
    """

    def _read_targets(self, y: Any, weights: np.ndarray, fresh: bool, classes: Any = None) -> tuple[Any, np.ndarray]:
        """The position of each label, and the weights times those of the classes."""
        y = check_labels(self, y, len(weights))
        if fresh:
            self.classes_ = find_classes(y if classes is None else classes)
        elif classes is not None and find_classes(classes).tolist() != self.classes_.tolist():
            raise ValueError(f"classes must stay {self.classes_.tolist()}, as in the first call; start anew with fit")
        codes = encode_labels(y, self.classes_)
        return codes, weigh_classes(self, codes, weights, complete=fresh and classes is None)

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        """The `y` of one chunk of a Dask collection."""
        refuse_missing(y := check_labels(self, y, rows))
        return y

    def _encoder(self, shards: Shards, fresh: bool) -> Encoder:
        """`_read_targets` for a chunk, from the labels of all of them."""
        labels, totals = map(np.concatenate, zip(*shards.collect(_label_totals)))
        codes, weighted = Classifier._read_targets(self, labels, totals, fresh)
        before, after = (np.bincount(codes, x, len(self.classes_)) for x in (totals, weighted))
        return partial(_encode_classes, self.classes_, after / np.where(before > 0, before, 1))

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
    _, y, weights = part
    labels = distinct_labels(y)
    return labels, np.bincount(encode_labels(y, labels), weights, len(labels))


def _encode_classes(classes: np.ndarray, factors: np.ndarray, y: Any, weights: np.ndarray) -> tuple[Any, np.ndarray]:
    codes = encode_labels(y, classes)
    return codes, weights * factors[codes]


def _encode_indicators(factors: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray]:
    return np.where(y, factors, -1).astype(np.float32), weights


class MultiLabelClassifier(Classifier):
    """A classifier that also takes a table of 0 and 1 for `y`.

    Parameters
    ----------
    class_weight : dict or "balanced"
        A weight for each label, which multiplies `sample_weight`. "balanced" gives every class the same total, and
        is not for `partial_fit`. With several labels a row the keys are column numbers, and a weight counts where
        that label applies; "balanced" then gives the rows with and without each label the same total.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in sorted order. With several labels a row, the column numbers.
    label_values_ : ndarray of shape (2,)
        0 and 1 in the dtype of `y`. It exists only with several labels a row.
    """

    def _read_targets(self, y: Any, weights: np.ndarray, fresh: bool, classes: Any = None) -> tuple[Any, np.ndarray]:
        if not (has_several_labels(y) if fresh else hasattr(self, "label_values_")):
            return super()._read_targets(y, weights, fresh, classes)
        y = check_indicators(self, y, len(weights))
        if fresh:
            self.classes_, self.label_values_ = np.arange(y.shape[1]), np.array([0, 1], y.dtype)
        factors = label_weights(self.class_weight, weights @ self._of_known_labels(y), weights.sum())
        return _encode_indicators(factors, y, weights)

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return check_indicators(self, y, rows) if has_several_labels(y) else super()._check_y(y, rows)

    def _encoder(self, shards: Shards, fresh: bool) -> Encoder:
        first = shards.collect(lambda part: part[1][:1].copy())[0]
        if not (has_several_labels(first) or hasattr(self, "label_values_")):
            return super()._encoder(shards, fresh)
        self._read_targets(first, np.ones(1), fresh)
        totals, weights = zip(*shards.collect(lambda part: (part[2] @ part[1], part[2].sum())))
        return partial(_encode_indicators, label_weights(self.class_weight, np.sum(totals, 0), sum(weights)))

    def _of_known_labels(self, y: np.ndarray) -> np.ndarray:
        if y.shape[1] != len(self.classes_):
            raise ValueError(f"y has {y.shape[1]} columns, but had {len(self.classes_)} when training began")
        return y

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score; with several labels a row, 1 or 0 for whether each applies."""
        if not hasattr(self, "label_values_"):
            return super().predict(X)
        return self.label_values_[(self._scores(X) > 0).astype(np.intp)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(MultiOutputMixin, RegressorMixin, Estimator):
    """A predictor that gives each row of `X` one number or several, from `_scores(X)`.

    Attributes
    ----------
    n_outputs_
    """

    def _read_targets(self, y: Any, weights: np.ndarray, fresh: bool, classes: Any = None) -> tuple[Any, np.ndarray]:
        y = self._check_y(y, len(weights))
        if fresh:
            self.n_outputs_: int = y.shape[1]
        elif y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} when training began")
        return y, weights

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return check_targets(self, y, rows).reshape(rows, -1)

    def _encoder(self, shards: Shards, fresh: bool) -> Encoder:
        self._read_targets(shards.collect(lambda part: part[1][:1].copy())[0], np.ones(1), fresh)
        return lambda y, weights: (y, weights)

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

    def _examples(self, X: Any, y: Any, sample_weight: Any) -> tuple[Table, Chosen]:
        """The examples of `fit`, and the rows of them that count. Of a Dask collection the table is a sample."""
        shuffle = getattr(self, "shuffle", True)
        if not is_dask(X):
            X = check_rows(self, X, reset=True)
            y, weights = self._read_targets(y, check_weights(sample_weight, X.shape[0]), fresh=True)
            return Table(X, y, weights, self.batch_size, shuffle), np.flatnonzero(weights)
        shards = open_table(self, X, y, sample_weight)
        rows = (
            Blocks.mixed(shards, self.batch_size, self.epochs, self._generator) if shuffle else Blocks.in_order(shards)
        )
        X, y, weights = rows.sample()
        return Table(X, y, weights, self.batch_size, shuffle), rows

    def _validation(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Chosen] | None:
        """The user's own validation examples, if there are any, and the rows of them that count."""
        if X is None and y is None and sample_weight is None:
            return None
        if X is None or y is None:
            raise ValueError("validation needs both X_val and y_val")
        try:
            if is_dask(X):
                return None, Blocks.in_order(open_table(self, X, y, sample_weight, reset=False))
            X = check_rows(self, X, reset=False)
            y, weights = self._read_targets(y, check_weights(sample_weight, X.shape[0]), fresh=False)
            return Table(X, y, weights, self.batch_size), np.flatnonzero(check_weights(weights, len(weights)))
        except ValueError as error:
            raise ValueError(f"in the validation rows: {str(error).removesuffix('; ' + NAME_THEM)}") from None

    def _rate(self, widest: float) -> float:
        return suited_rate(self.optimizer, widest) if self.learning_rate == "auto" else float(self.learning_rate)

    def _rate_of_replicas(self, rate: float, replicas: int) -> float:
        """Averaging cancels noise, so "auto" lets replicas take larger steps, up to those of a narrow network."""
        most = max(rate, OPTIMIZERS[self.optimizer][1])
        return min(rate * replicas**0.5, most) if self.learning_rate == "auto" else rate

    def _alpha(self, prior: float, rows: int) -> float:
        """ "auto" is a fixed prior on the weights, which counts for less as rows come in."""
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
        return [bias for _, bias in self._raw_layers()]
