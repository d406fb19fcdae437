"""DBNClassifier and DBNRegressor: networks that are pre-trained a layer at a time, then fine-tuned on a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .. import base
from ..base import Batches, EarlyStopping, Rows, check_rows, map_rows, rules
from ..base.scores import ClassifierMixin, RegressorMixin
from ..feedforward.network import OPTIMIZERS
from .common import RATE
from .dbn import DBN
from .finetuning import Backpropagation, Classes, Numbers, Predictor
from .layered import Layered
from .learning import Head, Learner, Settings, TiedAutoencoder
from .pretraining import Data
from .rbm import RBM

_PROBE_ROWS, _LEAST_SPREAD = 256, 0.1
_LAYER_NUMBERS = rules.Rule(
    "a tuple of layer numbers from 1", lambda x: isinstance(x, tuple | list) and all(map(rules.integer(1).accepts, x))
)


@dataclass(kw_only=True, repr=False, eq=False)
class Supervised(Layered, ABC):
    """`epochs` and `learning_rate` are those of fine-tuning."""

    pretraining: str | None = "rbm"
    pretrain_epochs: int = 30
    pretrain_rate: float | str = "auto"
    partial_supervision: str | tuple[int, ...] | None = None
    supervised_rate: float = 0.1
    epochs: int = 100
    learning_rate: float | str = "auto"
    optimizer: str = "adam"
    alpha: float = 0.0
    dropout: float = 0.0
    early_stopping: bool = False
    validation_fraction: float = 0.1
    patience: int = 10
    tol: float = 1e-4

    _rules = {
        "pretraining": rules.one_of("rbm", "autoencoder", "supervised", None),
        "pretrain_epochs": rules.integer(1),
        "pretrain_rate": RATE,
        "partial_supervision": rules.one_of(None, "first", "all") | _LAYER_NUMBERS,
        "supervised_rate": rules.number(0),
        "optimizer": rules.one_of(*OPTIMIZERS),
    }

    @abstractmethod
    def _prepare(self, y: Any, rows: int) -> np.ndarray:
        """The targets as the loss takes them."""

    @abstractmethod
    def _target(self) -> Classes | Numbers: ...

    def _build(self) -> None:
        super()._build()
        self._predictor = Predictor(self._stack, self._target(), self._generator)
        self._forward = gd.compile(self._predictor.forward)

    def _state(self) -> dict[str, Any]:
        head, scaler = self._predictor.head, getattr(self._predictor.target, "scaler", None)
        return super()._state() | {"output_weights": head.weights, "output_bias": head.bias, "target_scaler": scaler}

    def fit(self, X: Any, y: Any, X_unlabeled: Any = None, pretrained: DBN | RBM | None = None) -> Self:
        """Pre-train on `X` and `X_unlabeled`, or copy the layers of a fitted `pretrained`; then fine-tune on `X`."""
        with self._fitting():
            self._check_sources(X, X_unlabeled, pretrained)
            X = check_rows(self, X, reset=True)
            y, rows, held = self._prepare(y, X.shape[0]), np.arange(X.shape[0]), None
            if self.early_stopping:
                rows, held = base.hold_out(rows, self.validation_fraction, self._generator, y if y.ndim == 1 else None)
            data = self._pooled(X, y, rows, X_unlabeled)
            if pretrained is None:
                self._start_layers(data.X)
            else:
                self._copy_layers(pretrained)
                self._require_support(X)
            if isinstance(self._predictor.target, Numbers):
                self._predictor.target.scaler.update(y, rows)
            if pretrained is None:
                self._pretrain(data)
            if self.pretraining or pretrained is not None:
                self._revive(X)
            self._fine_tune(X, y, rows, held)
        return self

    def _check_sources(self, X: Any, X_unlabeled: Any, pretrained: Any) -> None:
        """Refuse arguments that would have no effect."""
        if pretrained is not None:
            if not isinstance(pretrained, DBN | RBM):
                raise TypeError(f"pretrained must be a fitted DBN or RBM, not {type(pretrained).__name__}")
            check_is_fitted(pretrained)
            check_rows(pretrained, X, reset=False)
            sizes = tuple(np.atleast_1d(self.hidden_layer_sizes).tolist())
            if sizes not in (Layered.hidden_layer_sizes, theirs := pretrained.layer_sizes_[1:]):
                raise ValueError(f"hidden_layer_sizes is {sizes}, but the pretrained model has the layers {theirs}")
            lowest, *upper = pretrained.units_
            hidden = [self.hidden] * len(upper) if isinstance(self.hidden, str) else list(self.hidden)
            if self.visible not in (Layered.visible, lowest) or (self.hidden != Layered.hidden and hidden != upper):
                raise ValueError(
                    f"visible is {self.visible!r} and hidden is {self.hidden!r}, "
                    f"but the pretrained model has the units {pretrained.units_}"
                )
        if pretrained is not None or self.pretraining not in ("rbm", "autoencoder"):
            reason = f"pretraining={self.pretraining!r}" if pretrained is None else "a pretrained model"
            if X_unlabeled is not None or self.partial_supervision:
                name = "partial_supervision" if X_unlabeled is None else "X_unlabeled"
                raise ValueError(f"{name} belongs to unsupervised pre-training, and with {reason} there is none")

    def _pooled(self, X: Rows, y: np.ndarray, rows: np.ndarray, X_unlabeled: Any) -> Data:
        """All rows for pre-training. Only the targets of `rows` count as known."""
        if X_unlabeled is not None:
            try:
                more = check_rows(self, X_unlabeled, reset=False)
            except ValueError as error:
                raise ValueError(f"in X_unlabeled: {error}") from None
            if sparse.issparse(X) or sparse.issparse(more):
                X = sparse.vstack([sparse.csr_array(X), sparse.csr_array(more)], format="csr")
            else:
                X = np.vstack([X, more])
            y = np.concatenate([y, y[:1].repeat(more.shape[0], 0)])
        return Data(X, y, np.isin(np.arange(len(y)), rows).astype(np.float32))

    def _copy_layers(self, source: DBN | RBM) -> None:
        self.layer_sizes_, self.units_ = source.layer_sizes_, source.units_
        self._build()
        self._stack.scale.load_state_dict({name: x.numpy() for name, x in source._stack.scale.state_dict().items()})
        for machine, theirs in zip(self._stack.machines, source._stack.machines):
            machine.copy_upward(theirs)

    def _pretrain(self, data: Data) -> None:
        machines, target = self._stack.machines, self._predictor.target
        if self.pretraining is None:
            for machine in machines:
                nn.init.xavier_uniform_(machine.weights, generator=self._generator)
                machine.constrain()
            return
        chosen = "all" if self.pretraining == "supervised" else self.partial_supervision or ()
        numbers = {"first": [1], "all": range(1, len(machines) + 1)}[chosen] if isinstance(chosen, str) else chosen
        if max(numbers, default=1) > len(machines):
            raise ValueError(f"partial_supervision names layer {max(numbers)}, but there are only {len(machines)}")
        rule: Any = {"rbm": self._divergence, "autoencoder": TiedAutoencoder, "supervised": Learner}[self.pretraining]

        def learner_for(layer: int, generator: Generator) -> tuple[Learner, Settings]:
            machine, head = machines[layer], None
            if layer + 1 in numbers:
                # From zero weights a head would wait at a saddle for any target that is not linear in the features.
                head = Head(machine.hidden.size, target.size, target.losses)
                nn.init.xavier_uniform_(head.weights, generator=self._generator)
            return rule(machine, generator, head), self._settings(machine, self.pretrain_rate, self.supervised_rate)

        rate_name = "supervised_rate, or pretrain_rate" if numbers else "pretrain_rate"
        self._train_layers(data, range(len(machines)), learner_for, self.pretrain_epochs, rate_name)

    def _revive(self, X: Rows) -> None:
        """A layer that found no structure has nearly constant units, from which fine-tuning could not get away."""
        stack, rows = self._stack, base.spaced_rows(X, _PROBE_ROWS)
        x = gd.SparseMatrix.from_scipy(rows) if sparse.issparse(rows) else gd.tensor(rows)
        with gd.no_grad():
            for depth, machine in enumerate(stack.machines):
                inputs = stack.means(x, depth) @ machine.weights if depth else stack.scale.product(x, machine.weights)
                if gd.mean(gd.var(inputs, 0)) < _LEAST_SPREAD**2:
                    noise = nn.init.xavier_uniform_(gd.Variable(machine.weights), generator=self._generator)
                    machine.weights.assign(machine.weights + noise)
                    machine.constrain()

    def _fine_tune(self, X: Rows, y: np.ndarray, rows: np.ndarray, held: np.ndarray | None) -> None:
        predictor, (make_optimizer, rate) = self._predictor, OPTIMIZERS[self.optimizer]
        # A step moves a unit's input in proportion to its number of weights.
        damping = min(max(max(self.layer_sizes_) / 100, 1), 10)
        rate = rate / damping if self.learning_rate == "auto" else float(self.learning_rate)
        learner = Backpropagation(predictor, make_optimizer(predictor.weights() + predictor.biases()))
        step, losses = gd.compile(learner.step), gd.compile(predictor.losses)
        batches, stopping = Batches(X, y, batch_size=self.batch_size, rows=rows), None
        if held is not None:
            stopping = EarlyStopping(lambda: map_rows(losses, X, y, rows=held).mean(), self.patience, self.tol)

        def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
            learner.optimizer.lr = rate * self._pace(epoch, self.epochs)
            return batches.run(step, float(self.alpha) or None, float(self.dropout) or None, shuffle=self._generator)

        cure = f"lower learning_rate from {rate:.3g}"
        self._train(run_epoch, epochs=self.epochs, rows=len(rows), stopping=stopping, stage="fine-tuning", cure=cure)

    def _scores(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self._map(self._forward, X, None).astype(np.float64)

    def _raw_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        hidden, head, target = super()._raw_layers(), self._predictor.head, self._predictor.target
        with gd.no_grad():
            weights, bias = head.weights.astype(gd.float64), head.bias.astype(gd.float64)
            if isinstance(target, Numbers):
                weights, bias = weights * gd.sqrt(target.scaler.variance), target.scaler.inverse(bias)
        return [*hidden, (weights.numpy(), bias.numpy())]


@dataclass(kw_only=True, repr=False, eq=False)
class DBNClassifier(ClassifierMixin, Supervised):
    """A pre-trained network with a softmax on top. See docs/boltzmann.md for the arguments."""

    label_smoothing: float = 0.0

    _rules = {"label_smoothing": rules.number(0, 1)}
    _structure = ("label_smoothing",)

    def _prepare(self, y: Any, rows: int) -> np.ndarray:
        y = base.check_labels(self, y, rows)
        self.classes_ = base.find_classes(y)
        return base.encode_labels(y, self.classes_)

    def _target(self) -> Classes:
        return Classes(len(self.classes_), float(self.label_smoothing))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label."""
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return gd.softmax(self._scores(X), 1).numpy()

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.softmax(self._predictor(x), 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return gd.log_softmax(self._scores(X), 1).numpy()


@dataclass(kw_only=True, repr=False, eq=False)
class DBNRegressor(MultiOutputMixin, RegressorMixin, Supervised):
    """A pre-trained network with a linear layer on top. See docs/boltzmann.md for the arguments."""

    def _prepare(self, y: Any, rows: int) -> np.ndarray:
        y = base.check_targets(self, y, rows).reshape(rows, -1)
        self.n_outputs_: int = y.shape[1]
        return y

    def _target(self) -> Numbers:
        return Numbers(self.n_outputs_)

    def predict(self, X: Any) -> np.ndarray:
        """One value a row, or with several targets one column for each."""
        return self._values(self._scores(X)).numpy()

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._values(self._predictor(x))

    def _values(self, scores: Any) -> gd.Tensor:
        assert isinstance(self._predictor.target, Numbers)
        values = self._predictor.target.scaler.inverse(scores)
        return values[:, 0] if self.n_outputs_ == 1 else values
