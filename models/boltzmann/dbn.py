"""DBN: a deep belief network as a model of the rows, and with label units of their classes too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import encode_labels, map_finite, rules
from ..base.blocks import Data
from ..base.descent import Classes, Knobs
from ..base.predictors import ReadsLabels
from . import auto, starts, training
from .estimator import RATE, Layers
from .generative import Generative, count
from .learning import Learner, Settings, WakeSleep, reconstruction_loss
from .model import Machine, Stack
from .units import UNITS, Labelled

_HOW_TO_LABEL = "fit it with label_units=True, or pass y to add_layer"


def _has_labels(model: DBN) -> bool:
    if not (hasattr(model, "classes_") if model.__sklearn_is_fitted__() else model.label_units):
        raise AttributeError(f"this DBN has no label units; {_HOW_TO_LABEL}")
    return True


@dataclass(kw_only=True, repr=False, eq=False)
class DBN(Layers, Generative, ReadsLabels):
    """A deep belief network: a stack of restricted Boltzmann machines, trained a layer at a time.

    With label units it also classifies and draws rows of a given class. It can be fine-tuned as an autoencoder.

    Parameters
    ----------
    label_units : bool
        Whether the top machine also sees `y`, as a group of units of which one is on.
    label_weight : float
        With label units, so many times the gradient of log p(y | layer below) is added to contrastive divergence.
        0 gives the published algorithm, which classifies less well.
    fine_tuning : {None, "wake_sleep", "autoencoder"}
        Whether `fit` ends with `wake_sleep` or `fine_tune_autoencoder`, at the defaults of that method.
    fine_tune_epochs : int
        The number of passes over the rows in fine-tuning.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in sorted order. It exists only with label units.
    n_untied_ : int
        How many of the lowest layers have downward weights of their own. `coefs_` holds the upward ones.

    Examples
    --------
    >>> from graphdl.models import DBN
    >>> X, y = [[1, 1, 0, 0], [0, 0, 1, 1]] * 200, ["left", "right"] * 200
    >>> model = DBN((8, 8), label_units=True, random_state=0).fit(X, y)
    >>> model.predict([[1, 1, 0, 0]]).tolist()
    ['left']
    >>> model.sample(y="right", mean=True).round().tolist()
    [[0.0, 0.0, 1.0, 1.0]]
    """

    label_units: bool = False
    label_weight: float = 10.0
    fine_tuning: str | None = None
    fine_tune_epochs: int = 50

    _rules = {
        "label_units": rules.FLAG,
        "label_weight": rules.number(0),
        "fine_tuning": rules.one_of(None, "wake_sleep", "autoencoder"),
        "fine_tune_epochs": rules.integer(1),
    }

    def _build(self) -> None:
        super()._build()
        self._restack(self._stack.machines, self.n_untied_)

    def _restack(self, machines: Any, untied: int) -> None:
        """Take on `machines`, of which the lowest `untied` ones have downward weights of their own."""
        self.n_untied_: int = untied
        self._stack = Stack(self._stack.scale, [m.untied() if i < untied else m for i, m in enumerate(machines)])
        self._forget()

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train each layer for `epochs` passes, then fine-tune if asked to. `y` is used only with `label_units`."""
        with self._fitting():
            if self.label_units and self.fine_tuning == "autoencoder":
                raise ValueError("an autoencoder has no use for labels; set label_units=False")
            data, self.n_untied_ = self._open(X, y, has_targets=bool(self.label_units)), 0
            self._start(data, *self._layer_plan())
            self._contrast(data, self.epochs, self.learning_rate)
            if self.fine_tuning:
                (self._up_down if self.fine_tuning == "wake_sleep" else self._autoencode)(data, self.fine_tune_epochs)
        return self

    def _more_data(self, X: Any, y: Any) -> Data:
        data = self._open(X, y, reset=False, is_part=True, has_targets=y is not None or hasattr(self, "classes_"))
        self._require_support(data.with_extremes)
        return data

    def _settings(self, machine: Machine, rate: float | str, **others: Any) -> Settings:
        settings = training.settings_for(self, machine, rate, **others)
        return settings._replace(supervised_rate=float(self.label_weight) * settings.rate)

    def _rate_name(self) -> str:
        return "label_weight, or learning_rate" if hasattr(self, "classes_") and self.label_weight else "learning_rate"

    def _target(self, machine: Machine) -> Classes | None:
        return Classes(machine.visible.classes) if isinstance(machine.visible, Labelled) and self.label_weight else None

    def _contrast(self, data: Data, epochs: int | str, rate: float | str, first: int = 0) -> None:
        def learner_for(layer: int, generator: Generator) -> tuple[Learner, Settings]:
            machine = self._stack.machines[layer]
            learner = training.contrastive_learner(self, machine, generator, self._target(machine))
            return learner, self._settings(machine, rate)

        training.train_layers(self, data, learner_for, auto.epochs(self, epochs, len(data)), first)

    def _up_down(self, data: Data, epochs: int, rate: float | str = "auto", gibbs_steps: int = 3) -> None:
        self._restack(self._stack.machines, len(self._stack.machines) - 1)
        stack, chain = self._stack, {"gibbs_steps": gibbs_steps, "sample_visible": True}
        rates = [auto.rate_of_units(machine) / 10 if rate == "auto" else rate for machine in stack.machines]
        settings = [self._settings(machine, rate, **chain) for machine, rate in zip(stack.machines, rates)]
        step = gd.compile(WakeSleep(stack, self._target(stack.top), self._generator).step)
        training.run_stage(self, step, data, settings, epochs, self._generator, "wake-sleep", training.WARM_UP_EPOCHS)

    def _autoencode(self, data: Data, epochs: int, rate: float | str = "auto") -> None:
        self._restack(self._stack.machines, len(self._stack.machines))
        rate = float(np.clip(3 / max(self.layer_sizes_), 0.001, 0.01) if rate == "auto" else rate)
        training.backpropagate(self, reconstruction_loss, data, epochs, Knobs(rate), "autoencoder")

    def _require_belief_network(self, action: str, y: Any = None) -> None:
        check_is_fitted(self)
        if self.n_untied_ == len(self._stack.machines):
            raise ValueError(f"an autoencoder has no associative memory, so it cannot {action}; fine-tune a copy")
        if y is not None and not hasattr(self, "classes_"):
            raise ValueError(f"this DBN has no label units for y; {_HOW_TO_LABEL}")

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
        """Train one more layer on top. The layers below stay as they are, and a later `fit` drops the new one.

        Parameters
        ----------
        n_components : int
            The number of units in the new layer.
        y : array of shape (n_samples,)
            The labels, if the new top machine is to have label units.
        hidden : str
            The type of the new units. None takes that of the top layer, or the one that "transpose" needs.
        init : {"auto", "transpose", "random"}
            "transpose" starts from the top machine upside down, which keeps p(x). It needs at least as many units as
            that machine has visible ones, of the same type. "auto" does so where it can.
        epochs, learning_rate
            None takes the estimator's own.
        """
        self._require_belief_network("take another layer")
        size = count("n_components", n_components)
        rules.check("hidden", hidden, rules.one_of(None, *UNITS))
        rules.check("init", init, rules.one_of("auto", "transpose", "random"))
        passes = rules.check("epochs", self.epochs if epochs is None else epochs, rules.AUTO | rules.integer(0))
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
            data, below, depth = self._more_data(X, y), self._stack.top, len(self._stack.machines)
            visible = type(below.hidden)(below.hidden.size)
            machine = Machine(visible if y is None else Labelled(visible, len(self.classes_)), UNITS[hidden](size))
            self.layer_sizes_, self.units_ = (*self.layer_sizes_, size), (*self.units_, hidden)
            self._restack([*self._stack.machines, machine], self.n_untied_)
            starts.randomize(machine, self._generator)
            starts.center(self._stack, depth, data)
            if fits and init != "random":
                starts.mirror(machine, below)
            self._contrast(data, passes, rate, depth)
        return self

    def wake_sleep(
        self, X: Any, y: Any = None, *, epochs: int | None = None, learning_rate: Any = "auto", gibbs_steps: int = 3
    ) -> Self:
        """Fine-tune by the up-down algorithm. Below the top machine, upward and downward weights part ways.

        Parameters
        ----------
        y : array of shape (n_samples,)
            The labels, which a network with label units needs.
        epochs : int
            The number of passes over the rows. None takes `fine_tune_epochs`.
        learning_rate : float or "auto"
            "auto" is a tenth of the rate that suits the units of each machine.
        gibbs_steps : int
            The length of the chains in the top machine. Longer ones give better samples.
        """
        self._require_belief_network("run wake-sleep", y)
        epochs, steps = self._tuning_epochs(epochs, learning_rate), count("gibbs_steps", gibbs_steps)
        with self._fitting(resume=True):
            self._up_down(self._more_data(X, y), epochs, learning_rate, steps)
        return self

    def fine_tune_autoencoder(self, X: Any, *, epochs: int | None = None, learning_rate: float | str = "auto") -> Self:
        """Untie all layers, and train `reconstruct` with Adam. The model then no longer defines p(x), nor draws rows.

        Parameters
        ----------
        epochs : int
            The number of passes over the rows. None takes `fine_tune_epochs`.
        learning_rate : float or "auto"
            "auto" is 3 divided by the size of the widest layer, and from 0.001 to 0.01.
        """
        check_is_fitted(self)
        epochs = self._tuning_epochs(epochs, learning_rate)
        if hasattr(self, "classes_"):
            raise ValueError("an autoencoder has no use for labels; fit a DBN without label units")
        with self._fitting(resume=True):
            self._autoencode(self._more_data(X, None), epochs, learning_rate)
        return self

    def _tuning_epochs(self, epochs: int | None, learning_rate: Any) -> int:
        rules.check("learning_rate", learning_rate, RATE)
        return count("epochs", self.fine_tune_epochs if epochs is None else epochs)

    def sample(
        self, n_samples: int = 1, *, y: Any = None, steps: int = 1000, mean: bool = False, random_state: Any = None
    ) -> np.ndarray:
        """Draw rows by Gibbs sampling in the top machine and a pass down.

        Parameters
        ----------
        y : label or list of labels
            The class to draw, which needs label units. With several, there are `n_samples` rows for each in turn.
        n_samples, steps, mean, random_state
            As in `RBM.sample`.
        """
        self._require_belief_network("generate", y)
        labels = [-1] if y is None else encode_labels(np.ravel(y), self.classes_, cure="")
        if not len(labels):
            raise ValueError("y names no class to generate")
        return self._generate(labels, n_samples, steps, mean, random_state)

    def lower_bound(self, X: Any, *, draws: int = 10, random_state: Any = 0) -> np.ndarray:
        """The variational lower bound on log p(x) of each row in nats, estimated from `draws` upward samples."""
        self._require_belief_network("give a likelihood")
        X, stack, generator, draws = self._rows(X), self._stack, self._draws(random_state), count("draws", draws)

        def mean_weight(x: Any) -> gd.Tensor:
            return gd.mean(gd.scan(lambda _, __: (None, stack.log_weight(x, generator)), None, length=draws)[1], 0)

        return self._log_weights(gd.compile(mean_weight), X) - self.log_partition().value

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `lower_bound`; for an autoencoder, minus the squared error of a row. `y` is not used."""
        check_is_fitted(self)
        if self.n_untied_ < len(self._stack.machines):
            return float(self.lower_bound(X).mean())
        return -float(map_finite(self._compiled(self._stack.squared_errors), self._rows(X), 32).mean())

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.exp(self._stack.label_log_probabilities(x)) if hasattr(self, "classes_") else self._stack.encode(x)

    @available_if(_has_labels)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        X = self._rows(X)
        return map_finite(self._compiled(self._stack.label_log_probabilities), X, 32)

    @available_if(_has_labels)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The exact probability of each of `classes_` under the top machine, given the means of the layer below."""
        return gd.exp(self.predict_log_proba(X)).numpy()

    @available_if(_has_labels)
    def predict(self, X: Any) -> np.ndarray:
        """The label with the lowest free energy, for each row of `X`."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]
