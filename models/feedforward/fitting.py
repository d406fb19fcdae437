"""FeedForward: how the linear and multi-layer estimators are fitted and applied."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Batches, EarlyStopping, Estimator, Rows, check_rows, check_weights, hold_out, map_rows, rules, warn
from .network import OPTIMIZERS, Learner, Network


@dataclass(kw_only=True, repr=False, eq=False)
class FeedForward(Estimator, ABC):
    """The arguments and methods that the three estimators share."""

    penalty: str | None = "l2"
    alpha: float | str = "auto"
    l1_ratio: float = 0.15
    optimizer: str = "adam"
    learning_rate: float | str = "auto"
    schedule: str = "cosine"
    epochs: int = 100
    batch_size: int = 64
    shuffle: bool = True
    scale: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    patience: int = 10
    tol: float = 1e-4
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "penalty": rules.one_of("l2", "l1", "elasticnet", None),
        "alpha": rules.one_of("auto") | rules.number(0),
        "optimizer": rules.one_of(*OPTIMIZERS),
        "learning_rate": rules.one_of("auto") | rules.POSITIVE,
        "schedule": rules.one_of("cosine", "constant"),
    }

    @abstractmethod
    def _architecture(self) -> tuple[list[int], str, str]:
        """The sizes of the layers after the input, their activation, and the loss."""

    @abstractmethod
    def _prepare(self, y: Any, sample_weight: Any, rows: int, fresh: bool, **options: Any) -> tuple[Any, np.ndarray]:
        """The targets as the loss takes them, and the weight of each row."""

    def _build(self) -> None:
        sizes, activation, loss = self._architecture()
        self._network = Network([self.n_features_in_, *sizes], activation, self.scale, self._generator)
        self._learner = Learner(self._network, loss, self.optimizer, self.penalty in ("l1", "elasticnet"))
        self._mean_weight = gd.Variable(1.0, trainable=False)
        self._step, self._forward = gd.compile(self._learner.step), gd.compile(self._network.forward)

    def _state(self) -> dict[str, Any]:
        return {
            "weights": self._network.weights,
            "biases": self._network.biases,
            "input_scaler": self._network.scaler,
            "target_scaler": self._learner.targets,
            "lasso": self._learner.lasso,
            "optimizer": self._learner.optimizer,
            "mean_weight": self._mean_weight,
        }

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model for `epochs` passes over the rows."""
        return self._fit(X, y, sample_weight, partial=False)

    def _fit(self, X: Any, y: Any, sample_weight: Any, partial: bool, **options: Any) -> Self:
        with self._fitting(resume=partial) as fresh:
            X = check_rows(self, X, reset=fresh)
            sample_weight = check_weights(sample_weight, X.shape[0], partial=partial)
            y, weights = self._prepare(y, sample_weight, X.shape[0], fresh, **options)
            if fresh:
                self.n_samples_seen_ = 0
                self._build()
            rows, stopping = np.flatnonzero(weights), None
            if self.early_stopping and not partial:
                rows, held = hold_out(rows, self.validation_fraction, self._generator, y[rows] if y.ndim == 1 else None)
                stopping = EarlyStopping(lambda: self._mean_loss(X, y, weights, held), self.patience, self.tol)
            if len(rows):
                self._observe(X, y, weights, rows)
                batches = Batches(
                    X, y, batch_size=self.batch_size, rows=rows, weights=weights / self._mean_weight.item()
                )
                self._descend(batches, 1 if partial else self.epochs, stopping)
        if not partial:
            self._warn_if_unstable()
        return self

    def _observe(self, X: Rows, y: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> None:
        """Bring the running statistics up to date. Weights count relative to their mean over all calls."""
        for scaler, values in ((self._network.scaler, X), (self._learner.targets, y)):
            if scaler is not None:
                scaler.update(values, rows, weights)
        seen, self.n_samples_seen_ = self.n_samples_seen_, self.n_samples_seen_ + len(rows)
        self._mean_weight.assign((seen * self._mean_weight.item() + weights[rows].sum()) / self.n_samples_seen_)

    def _descend(self, batches: Batches, epochs: int, stopping: EarlyStopping | None) -> None:
        # "auto" is a fixed prior on the weights, which counts for less as rows come in.
        alpha = 3 / max(self.n_samples_seen_, 1000) if self.alpha == "auto" else float(self.alpha)
        rate, ratio = self._rate(), float(self.l1_ratio)
        l1, l2 = {None: (0, 0), "l1": (1, 0), "l2": (0, 1), "elasticnet": (ratio, 1 - ratio)}[self.penalty]
        dropout = float(getattr(self, "dropout", 0)) or None
        shuffle = self._generator if self.shuffle else None

        def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
            decay = (1 + math.cos(math.pi * epoch / epochs)) / 2 if self.schedule == "cosine" else 1
            self._learner.optimizer.lr = rate * decay
            return batches.run(self._step, alpha * l1, alpha * l2, dropout, shuffle=shuffle)

        self._train(run_epoch, epochs=epochs, rows=len(batches), stopping=stopping, cure=self._cure())

    def _rate(self) -> float:
        if self.learning_rate != "auto":
            return float(self.learning_rate)
        # A step moves a unit's input in proportion to its number of weights, and a linear model has further to go.
        weights = self._network.weights
        damping = min(max(max(map(len, weights)) / 100, 1), 10)
        return OPTIMIZERS[self.optimizer][1] / damping * (10 if len(weights) == 1 else 1)

    def _cure(self) -> str:
        return f"{'' if self.scale else 'set scale=True, or '}lower learning_rate from {self._rate():.3g}"

    def _warn_if_unstable(self) -> None:
        """Report a loss that blew up without reaching infinity, and never came well below that of guessing."""
        outputs, losses = len(self._network.biases[-1]), [record["loss"] for record in self.history_]
        guess = {"logistic": math.log(max(outputs, 2)), "hinge": 1.0, "squared": 0.5}.get(self._learner.loss, math.inf)
        if max(losses) > 5 * guess and losses[-1] > guess / 2:
            course = (
                f"the loss rose to {max(losses):.3g} and ended at {losses[-1]:.3g}, where guessing gives {guess:.3g}"
            )
            message = f"{type(self).__name__} diverged: {course}; {self._cure()}"
            warn(message, ConvergenceWarning)

    def _mean_loss(self, X: Rows, y: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> float:
        with gd.no_grad():
            losses = self._learner.losses(gd.tensor(map_rows(self._forward, X, rows=rows)), gd.tensor(y[rows]))
        return float(np.average(losses.numpy(), weights=weights[rows]))

    def _scores(self, X: Any) -> np.ndarray:
        """The last layer's output, as float64."""
        check_is_fitted(self)
        scores = map_rows(self._forward, check_rows(self, X, reset=False))
        if not (finite := np.isfinite(scores).all(1)).all():
            raise ValueError(f"the values in row {finite.argmin()} of X are so large that the model overflows")
        return scores.astype(np.float64)

    def _layers(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The weights and biases, with the scaling of inputs and targets folded in."""
        check_is_fitted(self)
        inputs, targets = self._network.scaler, self._learner.targets
        with gd.no_grad():
            weights = [gd.astype(w, gd.float64) for w in self._network.weights]
            biases = [gd.astype(b, gd.float64) for b in self._network.biases]
            if inputs is not None:
                weights[0] = inputs.factor[:, None] * weights[0]
                biases[0] = biases[0] - inputs.mean @ weights[0]
            if targets is not None:
                weights[-1], biases[-1] = weights[-1] * gd.sqrt(targets.variance), targets.inverse(biases[-1])
        return [w.numpy() for w in weights], [b.numpy() for b in biases]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
