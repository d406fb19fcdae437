"""DBNClassifier and DBNRegressor: networks that are pre-trained a layer at a time, then fine-tuned on a target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from ..base import check_rows, rules, spaced_rows
from ..base.blocks import Data
from ..base.chunked import open_table
from ..base.descent import OPTIMIZERS, QUIET, Classes, Descent, Knobs, Noise, Numbers, blank_layer
from ..base.predictors import Classifier, Regressor, TablePredictor
from ..base.shards import concatenate, is_dask
from ..base.supervised import Training
from ..base.table import Table
from ..base.validation import first_look, prefixed
from . import starts
from .dbn import DBN
from .estimator import RATE, Boltzmann, Layers
from .learning import Learner, Settings, tied_autoencoder
from .model import Stack
from .rbm import RBM
from .training import contrastive_learner, settings_for, train_layers

_PRIORS = 0.0, 0.1, 0.3, 1.0, 3.0, 10.0
_PROBE_ROWS = 256
_LAYER_NUMBERS = rules.Rule(
    "a tuple of layer numbers from 1", lambda x: isinstance(x, tuple | list) and all(map(rules.integer(1).accepts, x))
)


class Network(nn.Module):
    """The upward means of a stack, and an output layer on top."""

    def __init__(self, stack: Stack, outputs: int) -> None:
        self.stack, self.scaler, self.head = stack, stack.scale, blank_layer(stack.top.hidden.size, outputs)
        self.weights = (*(machine.weights for machine in stack.machines), self.head.weight)
        self.biases = (*(machine.hidden_bias for machine in stack.machines), self.head.bias)

    def forward(self, x: Any, noise: Noise = QUIET) -> gd.Tensor:
        h = noise.units(self.stack.means(x, 1))
        for machine in self.stack.machines[1:]:
            h = noise.units(machine.hidden.mean(machine.up(h)))
        return self.head(h)


@dataclass(kw_only=True, repr=False, eq=False)
class Pretrained(Layers, Boltzmann, TablePredictor):
    """A stack that is pre-trained, and then given an output layer and trained like any other network.

    Parameters
    ----------
    pretraining : {"rbm", "autoencoder", "supervised", None}
        How each layer first learns: as a machine, as a tied autoencoder, as a network of one hidden layer that predicts
        `y`, or not at all.
    pretrain_epochs : int
        The number of passes over the rows in which each layer is pre-trained.
    pretrain_rate : float or "auto"
        The rate of pre-training. "auto" suits it to the units of each layer.
    partial_supervision : {None, "first", "all"} or tuple of int
        The layers, numbered from 1, that also learn to predict `y` in pre-training, through an output layer that is
        then dropped. Use it when the target has little to do with the shape of the inputs.
    supervised_rate : float
        The rate of that prediction, and of "supervised" pre-training.
    epochs : int
        The number of passes over the rows in fine-tuning.
    learning_rate : float or "auto"
        The rate at the start of fine-tuning. "auto" suits it to the optimiser and to the widest layer, where the
        inputs count only if they are not zero.
    alpha : float or "auto"
        The strength of an L2 penalty in fine-tuning. "auto" is `prior_ / max(rows, 1000)`.
    dropout : float
        The share of the hidden units that each step of fine-tuning leaves out.
    """

    pretraining: str | None = "rbm"
    pretrain_epochs: int = 30
    pretrain_rate: float | str = "auto"
    partial_supervision: str | tuple[int, ...] | None = None
    supervised_rate: float = 0.1
    dropout: float = 0.0

    _rules = {
        "pretraining": rules.one_of("rbm", "autoencoder", "supervised", None),
        "pretrain_epochs": rules.integer(1),
        "pretrain_rate": RATE,
        "partial_supervision": rules.one_of(None, "first", "all") | _LAYER_NUMBERS,
        "supervised_rate": rules.number(0),
    }

    def _build(self) -> None:
        super()._build()
        target = self._new_target()
        self._use(Network(self._stack, target.size), target)

    def _state(self) -> dict[str, Any]:
        head, scaler = self._network.head, getattr(self._target, "scaler", None)
        return super()._state() | {"output_weights": head.weight, "output_bias": head.bias, "target_scaler": scaler}

    def fit(
        self, X: Any, y: Any, X_unlabeled: Any = None, pretrained: DBN | RBM | None = None, sample_weight: Any = None
    ) -> Self:
        """Pre-train the layers, and then fine-tune the network on `X` and `y`.

        Parameters
        ----------
        X_unlabeled : array of shape (n_rows, n_features)
            More rows for pre-training.
        pretrained : DBN or RBM
            A fitted model whose layers, units and scaling are copied in place of pre-training. It is left as it is.
        sample_weight : array of shape (n_samples,)
            The weight of each row in fine-tuning. Pre-training takes all rows alike, but leaves out those of weight 0.
        """
        with self._fitting():
            self._check_sources(X, X_unlabeled, pretrained)
            everything = open_table(self, X, y, sample_weight, epochs=self._epochs).viewed(Table.compact)
            examples, held = self._hold_out(everything)
            pool = examples.viewed(self._pooling(X_unlabeled), len(everything))
            if pretrained is None:
                self._start(pool, *self._layer_plan())
            else:
                self._copy_layers(pretrained)
                self._require_support(pool.with_extremes)
            if isinstance(self._target, Numbers):
                self._target.scaler.observe(examples, targets=True)
            if pretrained is None:
                self._pretrain(pool)
            if self.pretraining or pretrained is not None:
                starts.revive(self._stack, examples.sample.X, self._generator)
            self._fine_tune(examples, held)
        return self

    def _check_sources(self, X: Any, X_unlabeled: Any, pretrained: Any) -> None:
        """Refuse arguments that would have no effect."""
        if is_dask(X) and X_unlabeled is not None:
            raise ValueError("X_unlabeled cannot join a Dask collection; fit a DBN on all rows, to pass as pretrained")
        if pretrained is not None:
            if not isinstance(pretrained, DBN | RBM):
                raise TypeError(f"pretrained must be a fitted DBN or RBM, not {type(pretrained).__name__}")
            check_is_fitted(pretrained)
            check_rows(pretrained, first_look(X), reset=False)
            sizes = tuple(self._hidden_sizes())
            if sizes not in (Layers.hidden_layer_sizes, theirs := pretrained.layer_sizes_[1:]):
                raise ValueError(f"hidden_layer_sizes is {sizes}, but the pretrained model has the layers {theirs}")
            lowest, *upper = pretrained.units_
            hidden = [self.hidden] * len(upper) if isinstance(self.hidden, str) else list(self.hidden)
            if self.visible not in (Boltzmann.visible, lowest) or (self.hidden != Boltzmann.hidden and hidden != upper):
                raise ValueError(
                    f"visible is {self.visible!r} and hidden is {self.hidden!r}, "
                    f"but the pretrained model has the units {pretrained.units_}"
                )
        if pretrained is not None or self.pretraining not in ("rbm", "autoencoder"):
            reason = f"pretraining={self.pretraining!r}" if pretrained is None else "a pretrained model"
            if X_unlabeled is not None or self.partial_supervision:
                name = "partial_supervision" if X_unlabeled is None else "X_unlabeled"
                raise ValueError(f"{name} belongs to unsupervised pre-training, and with {reason} there is none")

    def _pooling(self, X_unlabeled: Any) -> Callable[[Table], Table]:
        """A view of all rows for pre-training, with equal weights. Held-out ones join the unlabelled."""
        with prefixed("in X_unlabeled"):
            more = [] if X_unlabeled is None else [check_rows(self, X_unlabeled, reset=False)]

        def pool(table: Table) -> Table:
            X = concatenate([table.X, *more]) if more else table.X
            y = np.full((X.shape[0], *table.y.shape[1:]), -1 if table.y.ndim == 1 else np.nan)
            y[table.rows] = table.y[table.rows]
            return replace(table, X=X, y=y, weights=np.ones(len(y)), rows=np.arange(len(y)))

        return pool

    def _copy_layers(self, source: DBN | RBM) -> None:
        self.layer_sizes_, self.units_ = source.layer_sizes_, source.units_
        if self.units_[0] == "mixed":
            self.binary_columns_ = source.binary_columns_
        self._build()
        self._stack.scale.load_state_dict({name: x.numpy() for name, x in source._stack.scale.state_dict().items()})
        for machine, theirs in zip(self._stack.machines, source._stack.machines):
            starts.copy_upward(machine, theirs)

    def _pretrain(self, data: Data) -> None:
        machines = self._stack.machines
        if self.pretraining is None:
            for machine in machines:
                nn.init.xavier_uniform_(machine.weights, generator=self._generator)
                machine.constrain()
            return
        chosen = "all" if self.pretraining == "supervised" else self.partial_supervision or ()
        numbers = {"first": [1], "all": range(1, len(machines) + 1)}[chosen] if isinstance(chosen, str) else chosen
        if max(numbers, default=1) > len(machines):
            raise ValueError(f"partial_supervision names layer {max(numbers)}, but there are only {len(machines)}")

        def learner_for(layer: int, generator: Generator) -> tuple[Learner, Settings]:
            machine, target = machines[layer], self._target if layer + 1 in numbers else None
            if self.pretraining == "rbm":
                learner = contrastive_learner(self, machine, generator, target)
            else:
                learner = Learner(machine, tied_autoencoder if self.pretraining == "autoencoder" else None, target)
            if target is not None:
                # From zero weights a head would wait at a saddle for any target that is not linear in the features.
                nn.init.xavier_uniform_(learner.head.weight, generator=self._generator)
            return learner, settings_for(self, machine, self.pretrain_rate, supervised_rate=float(self.supervised_rate))

        train_layers(self, data, learner_for, self.pretrain_epochs)

    def _rate_name(self) -> str:
        is_supervised = self.partial_supervision or self.pretraining == "supervised"
        return "supervised_rate, or pretrain_rate" if is_supervised else "pretrain_rate"

    def _fine_tune(self, examples: Data, held: Data | None) -> None:
        unit = examples.total(Table.weight) / len(examples)
        filled = (spaced_rows(examples.sample.X, _PROBE_ROWS) != 0).sum(1).mean().item()  # only these move a unit
        examples = examples.viewed(lambda table: replace(table, weights=table.weights / unit))
        network, rate = self._network, self._rate(max(filled, *self.layer_sizes_[1:]))

        def knobs_for(prior: float, rows: int) -> Knobs:
            return Knobs(rate, l2=self._alpha(prior, rows), dropout=float(self.dropout) or None)

        optimizer = OPTIMIZERS[self.optimizer][0](network.weights + network.biases)
        descent = Descent(network, self._target, optimizer, self._generator, network.weights)
        step, cure = gd.compile(descent.step), f"lower learning_rate from {rate:.3g}"
        # With no penalty the scores of separable classes grow without bound, and a trial may hold no error to show it.
        priors = _PRIORS[1:] if isinstance(self._target, Classes) and self._wants_trial() else _PRIORS
        self.prior_, knobs = priors[0], knobs_for(priors[0], len(examples))
        options: dict[str, Any] = {"cure": cure, "validation": held, "most_rate": self._most_rate()}
        training = Training(self, descent, step, examples, knobs, self.schedule, self.epochs, **options)
        if self._wants_trial():
            self.prior_ = training.run_with_trial(network.head, priors, knobs_for, "fine-tuning")
        else:
            training.run("fine-tuning")


@dataclass(kw_only=True, repr=False, eq=False)
class DBNClassifier(Classifier, Pretrained):
    """A network of sigmoid layers that are pre-trained as Boltzmann machines, with a softmax on top.

    Parameters
    ----------
    label_smoothing : float
        The share of each label that is spread over all classes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from graphdl.models import DBNClassifier
    >>> X, y = load_digits(n_class=3, return_X_y=True)
    >>> model = DBNClassifier((32,), random_state=0).fit(X[:30], y[:30], X_unlabeled=X[30:400])
    >>> model.score(X[400:], y[400:]) > 0.8
    True
    """

    label_smoothing: float = 0.0
    class_weight: dict[Any, float] | str | None = None

    _rules = {"label_smoothing": rules.number(0, 1)}
    _structure = ("label_smoothing",)

    def _new_target(self) -> Classes:
        return Classes(len(self.classes_), smoothing=float(self.label_smoothing))


@dataclass(kw_only=True, repr=False, eq=False)
class DBNRegressor(Regressor, Pretrained):
    """A network of sigmoid layers that are pre-trained as Boltzmann machines, with a linear layer on top.

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import DBNRegressor
    >>> X = np.linspace(-3, 3, 300)[:, None]
    >>> DBNRegressor((32,), random_state=0).fit(X, np.sin(X[:, 0])).score(X, np.sin(X[:, 0])) > 0.9
    True
    """
