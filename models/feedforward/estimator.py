"""LinearClassifier, MLPClassifier and MLPRegressor."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import graphdl as gd

from ..base import Scaler, rules, warn
from ..base.blocks import Data
from ..base.chunked import open_table
from ..base.descent import OPTIMIZERS, Descent, Knobs
from ..base.labels import NAME_THEM
from ..base.predictors import HiddenLayers, Regressor, TablePredictor
from ..base.supervised import Training
from ..base.table import Table
from ..base.validation import is_validated, prefixed
from .data import MultiLabelClassifier
from .learning import LassoDescent, LazyDescent, Narrowing, is_wide_and_sparse
from .model import ACTIVATIONS, Network

_PRIORS = 3.0, 10.0, 30.0, 100.0, 300.0
_LOGISTIC_PRIOR = 1.5
_ROWS_TO_HALF_RATE, _LEAST_PACE = 1000, 0.05
_AUTO_STEPS, _AUTO_LAZY_STEPS, _AUTO_EPOCHS = 10_000, 500, (5, 100)
_LAZY_OPTIMIZERS = "adam", "adagrad", "rmsprop"  # their steps are bounded, however much penalty has built up


@dataclass(kw_only=True, repr=False, eq=False)
class FeedForward(TablePredictor):
    """What the three estimators share.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet", None}
        The penalty on the weights. L1 gives exact zeros with every optimiser.
    l1_ratio : float
        The share of L1 in the elastic net.

    Attributes
    ----------
    n_samples_seen_ : int
        The number of rows with a weight above 0 that `fit` and `partial_fit` have been given.
    lazy_ : bool
        Whether a step touches only the columns in its batch, as it does on wide data that is mostly 0.
    """

    penalty: str | None = "l2"
    l1_ratio: float = 0.15
    shuffle: bool = True
    scale: bool = True

    _takes_dask = True
    _rules = {"penalty": rules.one_of("l2", "l1", "elasticnet", None)}

    def _build(self) -> None:
        target, lazy = self._new_target(), self._is_lazy()
        # Lazy steps need the density of the columns, even if these are not scaled.
        self._columns = Scaler(self.n_features_in_, keep_zeros=lazy) if self.scale or lazy else None
        sizes, scaler = [self.n_features_in_, *self._hidden_sizes(), target.size], self._columns if self.scale else None
        network = Network(sizes, getattr(self, "activation", "identity"), scaler, self._generator)
        optimizer = OPTIMIZERS[self.optimizer][0](network.weights + network.biases)
        kind = LazyDescent if lazy else LassoDescent if self.penalty in ("l1", "elasticnet") else Descent
        self._use(network, target)
        self._descent = kind(network, target, optimizer, self._generator, network.weights)
        self._step, self._mean_weight = gd.compile(self._descent.step), gd.Variable(1.0, trainable=False)

    def _state(self) -> dict[str, Any]:
        step = self._descent
        return {
            "weights": self._network.weights,
            "biases": self._network.biases,
            "input_scaler": self._network.scaler,
            "input_statistics": None if self._network.scaler else self._columns,
            "target_scaler": getattr(self._target, "scaler", None),
            "lasso": {"steps": step.steps, "slopes": step.slopes} if isinstance(step, LassoDescent) else None,
            "optimizer": step.optimizer,
            "mean_weight": self._mean_weight,
        }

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
        """Train a new model for `epochs` passes over the rows.

        Parameters
        ----------
        X : array, DataFrame, sparse matrix or Dask collection of shape (n_rows, n_features)
            The rows.
        y : array of shape (n_rows,) or (n_rows, n_outputs)
            Their labels or targets. For a classifier, a table of 0 and 1 means several labels a row.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts. Only the ratios matter.
        X_val, y_val, sample_weight_val : optional
            Rows whose loss is recorded after each epoch. With `early_stopping` they replace held-out rows.
        """
        with self._fitting():
            data = open_table(self, X, y, sample_weight, epochs=self._epochs)
            self._start(data)
            if is_validated(X_val, y_val, sample_weight_val):
                with prefixed("in the validation rows"):
                    held: Data | None = open_table(self, X_val, y_val, sample_weight_val, reset=False)
            else:
                data, held = self._hold_out(data)
            training = replace(self._observe(data), validation=held, most_rate=self._most_rate(), trial_share=0.5)
            if self._hidden_sizes() and self.penalty and self._wants_trial():
                self.prior_ = training.run_with_trial(self._network.layers[-1], _PRIORS, self._knobs)
            else:
                training.run()
        self._warn_if_unstable(training.cure)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with self._fitting(resume=True) as fresh:
            data = open_table(self, X, y, sample_weight, reset=fresh, is_part=True, classes=classes, cure=NAME_THEM)
            if fresh:
                self._start(data)
            if len(data):
                training = self._observe(data)
                rate = training.knobs.rate
                if self.learning_rate == "auto" and self.schedule != "constant" and self.history_:
                    # At the full rate a few rows would undo what many have taught. The last rate says how far it is.
                    slowness = rate / self._descent.optimizer.lr + len(data) / _ROWS_TO_HALF_RATE
                    rate *= np.clip(1 / slowness, _LEAST_PACE, 1).item()
                replace(training, knobs=training.knobs._replace(rate=rate), epochs=1).run()
        return self

    def _start(self, data: Data) -> None:
        is_logistic_regression = getattr(self, "loss", None) == "logistic"
        self.n_samples_seen_, self.prior_ = 0, _LOGISTIC_PRIOR if is_logistic_regression else _PRIORS[0]
        may_be_lazy = self.optimizer in _LAZY_OPTIMIZERS and self.penalty in ("l2", None)
        self.lazy_ = may_be_lazy and is_wide_and_sparse(data.sample.X, self.batch_size)
        self._build()

    def _observe(self, data: Data) -> Training:
        """Bring the running statistics up to date. Weights count relative to their mean over all calls."""
        for scaler, targets in (self._columns, False), (getattr(self._target, "scaler", None), True):
            if scaler is not None:
                scaler.observe(data, targets)
        seen, self.n_samples_seen_ = self.n_samples_seen_, self.n_samples_seen_ + len(data)
        self._mean_weight.assign((seen * self._mean_weight.item() + data.total(Table.weight)) / self.n_samples_seen_)
        pack = Narrowing(self._columns, self.scale) if self._columns and self._is_lazy() else None
        unit = self._mean_weight.item()
        data = data.viewed(lambda table: replace(table, weights=table.weights / unit, pack=pack))
        knobs = self._knobs(getattr(self, "prior_", _PRIORS[0]), self.n_samples_seen_)
        cure = f"{'' if self.scale else 'set scale=True, or '}lower learning_rate from {knobs.rate:.3g}"
        return Training(self, self._descent, self._step, data, knobs, self.schedule, self._epochs(len(data)), cure)

    def _is_lazy(self) -> bool:
        return getattr(self, "lazy_", False)  # a file may be from before there was a choice

    def _knobs(self, prior: float, rows: int) -> Knobs:
        weights, alpha, ratio = self._network.weights, self._alpha(prior, rows), float(self.l1_ratio)
        rate = self._rate(max(map(len, weights)))
        if self.learning_rate == "auto" and len(weights) == 1:  # a linear model has further to go
            rate *= 30 if self._is_lazy() else 10
        l1, l2 = {None: (0, 0), "l1": (1, 0), "l2": (0, 1), "elasticnet": (ratio, 1 - ratio)}[self.penalty]
        return Knobs(rate, alpha * l1, alpha * l2, float(getattr(self, "dropout", 0)) or None)

    def _warn_if_unstable(self, cure: str) -> None:
        """Report a loss that blew up without reaching infinity, and never came well below that of guessing."""
        losses, guess = [record["loss"] for record in self.history_], self._target.loss_of_guessing()
        if max(losses) > 5 * guess and losses[-1] > guess / 2:
            message = (
                f"{type(self).__name__} diverged: the loss rose to {max(losses):.3g} and ended at {losses[-1]:.3g}, "
                f"where guessing gives {guess:.3g}; {cure}"
            )
            warn(message, ConvergenceWarning)


@dataclass(kw_only=True, repr=False, eq=False)
class FeedForwardClassifier(MultiLabelClassifier, FeedForward):
    class_weight: dict[Any, float] | str | None = None

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more pass, over these rows. If the first call may lack a class, name them all in `classes`."""
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all rows at once; pass a dict of weights to partial_fit")
        if classes is None and not self.__sklearn_is_fitted__():
            classes = y
        return self._partial_fit(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class; for two classes one score, which is positive for the second."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores


@dataclass(repr=False, eq=False)
class LinearClassifier(FeedForwardClassifier):
    """A linear classifier, trained on minibatches of dense or sparse rows.

    Parameters
    ----------
    loss : {"logistic", "hinge", "perceptron"}
        Logistic regression, a linear SVM, or the perceptron. Only the first gives probabilities.
    epochs : int or "auto"
        The number of passes over the rows. "auto" takes 5 to 100, so as to make about 10,000 steps; or 500 on wide
        data that is mostly 0. On other data without `scale` it takes 100.

    Attributes
    ----------
    coef_ : ndarray of shape (n_scores, n_features_in_)
        A copy of the weights, for the columns as they were given. Two classes share one score.
    intercept_ : ndarray of shape (n_scores,)
        A copy of the biases, to go with `coef_`.

    Examples
    --------
    >>> from graphdl.models import LinearClassifier
    >>> model = LinearClassifier(random_state=0).fit([[150], [160], [180], [190]], ["S", "S", "L", "L"])
    >>> model.predict([[155], [185]]).tolist()
    ['S', 'L']
    """

    loss: str = "logistic"
    _: KW_ONLY
    epochs: Any = "auto"

    _rules = {"loss": rules.one_of("logistic", "hinge", "perceptron"), "epochs": rules.AUTO | rules.integer(1)}
    _structure = ("loss", "optimizer", "penalty", "scale")

    def _hidden_sizes(self) -> list[int]:
        return []

    def _epochs(self, rows: int) -> int:
        if self.epochs != "auto":
            return self.epochs
        if not (self.scale or self._is_lazy()):  # columns in any units may need all the steps that they can get
            return _AUTO_EPOCHS[1]
        steps = _AUTO_LAZY_STEPS if self._is_lazy() else _AUTO_STEPS
        return int(np.clip(round(steps / math.ceil(rows / self.batch_size)), *_AUTO_EPOCHS))

    @property
    def coef_(self) -> np.ndarray:
        """The weights, one row a score, in the units of the columns as they were given."""
        return self._raw_layers()[0][0].T

    @property
    def intercept_(self) -> np.ndarray:
        """The biases, to go with `coef_`."""
        return self._raw_layers()[0][1]


@dataclass(repr=False, eq=False)
class MLP(HiddenLayers):
    """The arguments of the two networks.

    Parameters
    ----------
    activation : str
        The function of the hidden units: "relu", "leaky_relu", "elu", "gelu", "softplus", "tanh", "hardtanh",
        "sigmoid" (or "logistic") or "identity".
    dropout : float
        The probability of dropping a hidden unit in training.
    """

    activation: str = "relu"
    _: KW_ONLY
    dropout: float = 0.0

    _rules = {"activation": rules.one_of(*ACTIVATIONS)}
    _structure = ("hidden_layer_sizes", "activation", "optimizer", "penalty", "scale")


@dataclass(repr=False, eq=False)
class MLPClassifier(MLP, FeedForwardClassifier):
    """A multi-layer perceptron trained on cross-entropy.

    Examples
    --------
    >>> from graphdl.models import MLPClassifier
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "other", "other", "same"]
    >>> MLPClassifier(random_state=0).fit(X, y).predict([[0, 1], [1, 1]]).tolist()
    ['other', 'same']
    """


@dataclass(repr=False, eq=False)
class MLPRegressor(MLP, Regressor, FeedForward):
    """A multi-layer perceptron trained on the squared error of one target or several, which it standardises.

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import MLPRegressor
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> model = MLPRegressor(random_state=0).fit(X, X[:, 0] ** 2)
    >>> model.predict([[-2], [1]]).round().tolist()
    [4.0, 1.0]
    """

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more pass, over these rows."""
        return self._partial_fit(X, y, sample_weight)
