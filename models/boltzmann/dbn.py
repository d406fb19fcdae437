"""DBN: a deep belief network as a model of the rows, and with label units of their classes too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import check_labels, check_rows, encode_labels, find_classes, map_finite, rules
from ..base.predictors import Classifier
from ..base.shards import is_dask
from . import training
from .data import Data
from .estimator import GENERATIVE_ARGUMENTS, LAYER_ARGUMENTS, RATE, Generative, Layers
from .learning import Settings
from .model import Machine
from .stack import Stack
from .steps import Learner
from .units import UNITS, Labelled


def _has_labels(model: DBN) -> bool:
    if not (hasattr(model, "classes_") if model.__sklearn_is_fitted__() else model.label_units):
        raise AttributeError("this DBN has no label units; fit it with label_units=True, or pass y to add_layer")
    return True


@dataclass(kw_only=True, repr=False, eq=False)
class DBN(Layers, Generative):
    __doc__ = f"""A deep belief network: a stack of restricted Boltzmann machines.

    {LAYER_ARGUMENTS}
    label_units, fine_tuning, fine_tune_epochs
        Whether the top machine also sees y; None, "wake_sleep" or "autoencoder" to end `fit` with, and for how long.
    {GENERATIVE_ARGUMENTS}
    """

    label_units: bool = False
    fine_tuning: str | None = None
    fine_tune_epochs: int = 50

    _rules = {
        "label_units": rules.FLAG,
        "fine_tuning": rules.one_of(None, "wake_sleep", "autoencoder"),
        "fine_tune_epochs": rules.integer(1),
    }

    _check_y, _encoder = Classifier._check_y, Classifier._encoder

    def _build(self) -> None:
        self._adopt(self._new_stack(len(getattr(self, "classes_", ()))))
        self._untie(self.n_untied_)

    def _untie(self, count: int) -> None:
        """Give the lowest `count` machines downward weights of their own."""
        self.n_untied_: int = count
        machines = self._stack.machines
        self._adopt(Stack(self._stack.scale, [*(machine.untied() for machine in machines[:count]), *machines[count:]]))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train each layer for `epochs` passes, then fine-tune if asked to. `y` is used only with `label_units`."""
        with self._fitting():
            if self.label_units and self.fine_tuning == "autoencoder":
                raise ValueError("an autoencoder has no use for labels; set label_units=False")
            if is_dask(X):
                data = self._spread(X, y, has_targets=bool(self.label_units))
            else:
                X = check_rows(self, X, reset=True)
                data = Data.of(X, self._codes(y, X.shape[0], new=True) if self.label_units else None)
            self.n_untied_ = 0
            self._start(data.X, *self._layer_plan(), data.blocks)
            self._contrast(data, range(len(self._stack.machines)), self.epochs, self.learning_rate)
            if self.fine_tuning == "wake_sleep":
                training.wake_sleep(self, data, self.fine_tune_epochs)
            elif self.fine_tuning == "autoencoder":
                training.autoencode(self, data, self.fine_tune_epochs)
        return self

    def _codes(self, y: Any, rows: int, new: bool) -> np.ndarray:
        y = check_labels(self, y, rows)
        if new:
            self.classes_ = find_classes(y)
        return self._positions(y)

    def _positions(self, labels: np.ndarray) -> np.ndarray:
        return encode_labels(labels, self.classes_, cure="")

    def _contrast(self, data: Data, layers: range, epochs: Any, rate: float | str, centered: bool = False) -> None:
        def learner_for(layer: int, generator: Generator) -> tuple[Learner, Settings]:
            machine = self._stack.machines[layer]
            return training.contrastive_learner(self, machine, generator), training.settings_for(self, machine, rate)

        epochs = training.epochs_for(self, epochs, data.rows)
        training.train_layers(self, data, layers, learner_for, epochs, centered=centered)

    def _require_belief_network(self, action: str) -> None:
        check_is_fitted(self)
        if self.n_untied_ == len(self._stack.machines):
            raise ValueError(
                f"an autoencoder has no associative memory, so it cannot {action}; fine-tune a copy instead"
            )

    def _more_rows(self, X: Any) -> Any:
        X = self._rows(X)
        self._require_support(X)
        return X

    def add_layer(
        self,
        X: Any,
        n_components: int,
        *,
        y: Any = None,
        hidden: str | None = None,
        init: str = "auto",
        epochs: int | None = None,
        learning_rate: float | str | None = None,
    ) -> Self:
        """Train one more layer on top, with label units if `y` is given. The layers below stay as they are.

        `init="transpose"` starts from the present top machine upside down, which keeps p(x); "auto" does so if it fits.
        """
        self._require_belief_network("take another layer")
        size = int(rules.check("n_components", n_components, rules.integer(1)))
        rules.check("hidden", hidden, rules.one_of(None, *UNITS))
        rules.check("init", init, rules.one_of("auto", "transpose", "random"))
        epochs = rules.check("epochs", self.epochs if epochs is None else epochs, rules.AUTO | rules.integer(0))
        rate = rules.check("learning_rate", self.learning_rate if learning_rate is None else learning_rate, RATE)
        if hasattr(self, "classes_"):
            raise ValueError("label units belong to the top layer, so nothing can go above them; add them last")
        hidden = hidden or self.units_[-2 if init == "transpose" else -1]
        if hidden == "mixed":
            raise ValueError("init='transpose' would need mixed hidden units; fit with visible='gaussian' to use it")
        fits = hidden == self.units_[-2] and size >= self.layer_sizes_[-2]
        if init == "transpose" and not fits:
            raise ValueError(f"init='transpose' needs at least {self.layer_sizes_[-2]} {self.units_[-2]} units")
        with self._fitting(resume=True):
            X, below, depth = self._more_rows(X), self._stack.top, len(self._stack.machines)
            data = Data.of(X, None if y is None else self._codes(y, X.shape[0], new=True))
            visible = type(below.hidden)(below.hidden.size)
            machine = Machine(visible if y is None else Labelled(visible, len(self.classes_)), UNITS[hidden](size))
            self.layer_sizes_, self.units_ = (*self.layer_sizes_, size), (*self.units_, hidden)
            self._adopt(Stack(self._stack.scale, [*self._stack.machines, machine]))
            machine.randomize(self._generator)
            training.center(self._stack, depth, data)
            if fits and init != "random":
                machine.mirror(below)
            self._contrast(data, range(depth, depth + 1), epochs, rate, centered=True)
        return self

    def wake_sleep(
        self,
        X: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        learning_rate: float | str = "auto",
        gibbs_steps: int = 3,
    ) -> Self:
        """Fine-tune by the up-down algorithm, with `gibbs_steps` in the associative memory. Label units need `y`."""
        self._require_belief_network("run wake-sleep")
        epochs = rules.check("epochs", self.fine_tune_epochs if epochs is None else epochs, rules.integer(1))
        rules.check("learning_rate", learning_rate, RATE)
        rules.check("gibbs_steps", gibbs_steps, rules.integer(1))
        if y is not None and not hasattr(self, "classes_"):
            raise ValueError("this DBN has no label units for y; fit it with label_units=True, or pass y to add_layer")
        with self._fitting(resume=True):
            X = self._more_rows(X)
            data = Data.of(X, self._codes(y, X.shape[0], new=False) if hasattr(self, "classes_") else None)
            training.wake_sleep(self, data, epochs, learning_rate, gibbs_steps)
        return self

    def fine_tune_autoencoder(self, X: Any, *, epochs: int | None = None, learning_rate: float | str = "auto") -> Self:
        """Untie the layers, and train `reconstruct` with Adam. The model then no longer defines p(x)."""
        check_is_fitted(self)
        epochs = rules.check("epochs", self.fine_tune_epochs if epochs is None else epochs, rules.integer(1))
        rules.check("learning_rate", learning_rate, RATE)
        if hasattr(self, "classes_"):
            raise ValueError("an autoencoder has no use for labels; fit a DBN without label units")
        with self._fitting(resume=True):
            training.autoencode(self, Data.of(self._more_rows(X)), epochs, learning_rate)
        return self

    def sample(
        self, n_samples: int = 1, *, y: Any = None, steps: int = 1000, mean: bool = False, random_state: Any = None
    ) -> np.ndarray:
        """Rows from independent chains of `steps` Gibbs steps in the top machine, each followed by a pass down.

        With `y`, a label or a list of them, there are `n_samples` rows for each in turn. With `mean` the last draw is
        replaced by its mean.
        """
        self._require_belief_network("generate")
        if y is not None and not hasattr(self, "classes_"):
            raise ValueError("this DBN has no label units, so it cannot generate by class; fit with label_units=True")
        labels = np.array([-1]) if y is None else self._positions(np.ravel(y))
        if not len(labels):
            raise ValueError("y names no class to generate")
        return self._generate(
            labels.repeat(rules.check("n_samples", n_samples, rules.integer(1))), steps, mean, random_state
        )

    def lower_bound(self, X: Any, *, draws: int = 10, random_state: Any = 0) -> np.ndarray:
        """The variational lower bound on log p(x) of each row in nats, estimated from `draws` upward passes."""
        self._require_belief_network("give a likelihood")
        X, stack, generator = self._rows(X), self._stack, self._draws(random_state)
        draws = int(rules.check("draws", draws, rules.integer(1)))

        def mean_weight(x: Any) -> gd.Tensor:
            return gd.mean(gd.scan(lambda _, __: (None, stack.log_weight(x, generator)), None, length=draws)[1], 0)

        return self._log_weights(mean_weight, X) - self.log_partition().value

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `lower_bound`; for an autoencoder, minus the squared error of a row. `y` is not used."""
        check_is_fitted(self)
        if self.n_untied_ < len(self._stack.machines):
            return float(self.lower_bound(X).mean())
        X, stack = self._rows(X), self._stack
        return -float(map_finite(stack.squared_errors, X, 32).mean())

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.exp(self._stack.label_log_probabilities(x)) if hasattr(self, "classes_") else self._stack.encode(x)

    @available_if(_has_labels)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        X = self._rows(X)
        return map_finite(self._stack.label_log_probabilities, X, 32)

    @available_if(_has_labels)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The exact probability of each of `classes_` under the top machine, given the means of the layer below."""
        return gd.exp(self.predict_log_proba(X)).numpy()

    @available_if(_has_labels)
    def predict(self, X: Any) -> np.ndarray:
        """The label of the lowest free energy."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]
