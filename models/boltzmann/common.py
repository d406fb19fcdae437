"""What the estimators of this family share: arguments, the stack, layer-wise training, and features."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import Batches, Estimator, Rows, check_rows, is_reordered, make_generator, map_rows, rules, warn
from . import likelihood
from .inputs import InputScale, suitable_units
from .learning import ContrastiveDivergence, Head, Settings, default_rate
from .machine import Machine
from .pretraining import Data
from .stack import Stack
from .units import UNITS, Labelled

RATE = rules.one_of("auto") | rules.POSITIVE
WARM_UP_EPOCHS, _WARM_UP_MOMENTUM = 5, 0.5


@dataclass(kw_only=True, repr=False, eq=False)
class Boltzmann(Estimator):
    """An estimator that holds a stack of machines. `layer_sizes_` and `units_` describe it, from the input up."""

    visible: str = "auto"
    hidden: Any = "binary"
    scale: bool = True
    gibbs_steps: int = 1
    persistent: bool = False
    n_chains: int = 100
    sample_visible: bool = True
    learn_variance: bool = False
    momentum: float = 0.9
    weight_decay: float = 2e-4
    schedule: str = "cosine"
    batch_size: int = 64
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "visible": rules.one_of("auto", *UNITS),
        "hidden": rules.one_of(*UNITS),
        "gibbs_steps": rules.integer(1),
        "persistent": rules.FLAG,
        "n_chains": rules.integer(1),
        "sample_visible": rules.FLAG,
        "learn_variance": rules.FLAG,
        "momentum": rules.number(0, 1),
        "weight_decay": rules.number(0),
        "schedule": rules.one_of("cosine", "constant"),
        "learning_rate": RATE,
    }

    def _start(self, X: Rows, sizes: Sequence[int], hidden: Sequence[str]) -> None:
        """A new model with random weights, scaled for `X`."""
        self.layer_sizes_ = (X.shape[1], *map(int, sizes))
        self.units_ = (suitable_units(X) if self.visible == "auto" else self.visible, *hidden)
        self._build()
        self._observe(X)
        for machine in self._stack.machines:
            machine.randomize(self._generator)

    def _observe(self, X: Rows) -> None:
        if self.scale:
            self._stack.scale.learn(X)
        self._require_support(X)

    def _require_support(self, X: Rows) -> None:
        if complaint := self._stack.scale.complaint(X):
            raise ValueError(f"{complaint}; bring X into that range, or fit with visible='gaussian'")

    def _build(self) -> None:
        self._adopt(self._new_stack())

    def _new_stack(self, classes: int = 0) -> Stack:
        layers = [UNITS[name](size) for name, size in zip(self.units_, self.layer_sizes_)]
        machines = []
        for below, above in itertools.pairwise(layers):
            own = type(below)(below.size)  # each machine learns its own variances
            machines.append(Machine(Labelled(own, classes) if classes and above is layers[-1] else own, above))
        return Stack(InputScale(self.layer_sizes_[0], self.units_[0]), machines)

    def _adopt(self, stack: Stack) -> None:
        self._stack, self._encode = stack, gd.compile(stack.encode)

    def _state(self) -> dict[str, Any]:
        return self._stack.state()

    def _divergence(self, machine: Machine, generator: Generator, head: Head | None = None) -> ContrastiveDivergence:
        chains = int(self.n_chains) if self.persistent else 0
        return ContrastiveDivergence(machine, generator, head, bool(self.learn_variance), chains)

    def _settings(self, machine: Machine, rate: float | str, supervised_rate: float = 0.0) -> Settings:
        # Persistent chains can follow the model only if it moves slowly.
        rate = default_rate(machine) / (4 if self.persistent else 1) if rate == "auto" else rate
        numbers = float(rate), float(self.momentum), float(self.weight_decay)
        return Settings(*numbers, int(self.gibbs_steps), bool(self.sample_visible), float(supervised_rate))

    def _pace(self, epoch: int, epochs: int) -> float:
        return (1 + math.cos(math.pi * epoch / epochs)) / 2 if self.schedule == "cosine" else 1.0

    def _run_stage(
        self,
        step: gd.Compiled,
        data: Data,
        settings: Sequence[Settings],
        epochs: int,
        shuffle: Generator,
        stage: str | None = None,
        rate_name: str = "learning_rate",
        done: int = 0,
    ) -> None:
        """Run a step like that of `Pretraining`. `done` earlier epochs count towards the warm-up of the momentum."""
        batches, rows = Batches(*data, batch_size=self.batch_size), len(data.y)

        def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
            pace, most = self._pace(epoch, epochs), _WARM_UP_MOMENTUM if done + epoch < WARM_UP_EPOCHS else 1.0
            now = tuple(
                s._replace(rate=pace * s.rate, supervised_rate=pace * s.supervised_rate, momentum=min(s.momentum, most))
                for s in settings
            )
            return batches.run(step, 1 / min(int(self.batch_size), rows), now, shuffle=shuffle)

        cure = f"{'' if self.scale else 'set scale=True, or '}lower {rate_name} from {settings[0].rate:.3g}"
        self._train(run_epoch, epochs=epochs, rows=rows, stage=stage, cure=cure)
        # Scaled values are near 1. A falling rate can stop a blow-up short of infinity, with the weights in ruins.
        worst = max((record["loss"] for record in self.history_[len(self.history_) - epochs :]), default=0)
        if self.scale and worst > 100 * sum(self.layer_sizes_):
            warn(f"{type(self).__name__} diverged: the loss rose to {worst:.3g}; {cure}", ConvergenceWarning)

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        return check_rows(self, X, reset=False)

    def _map(self, function: Callable[..., gd.Tensor], X: Rows, block: int | None = 32) -> np.ndarray:
        """One finite result for each row."""
        results = map_rows(function if isinstance(function, gd.Compiled) else gd.compile(function), X, block=block)
        if not (finite := np.isfinite(results).reshape(len(results), -1).all(1)).all():
            raise ValueError(f"the values in row {finite.argmin()} of X are so large that the model overflows")
        return results

    def _raw_layer(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """A machine's upward weights (without those of labels) and biases, with the input's scaling folded in."""
        check_is_fitted(self)
        machine, scale = self._stack.machines[layer], self._stack.scale
        with gd.no_grad():
            weights = machine.weights[: machine.visible.plain.size].astype(gd.float64)
            bias = machine.hidden_bias.astype(gd.float64)
            if not layer:
                weights = scale.factor[:, None] * weights
                bias = bias - scale.mean @ weights
        return weights.numpy(), bias.numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class Generative(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Boltzmann):
    """A model of the rows themselves: it gives features, reconstructions, samples and likelihoods."""

    learning_rate: float | str = "auto"
    epochs: int = 50
    ais_chains: int = 100
    ais_steps: int = 5000

    _rules = {"ais_chains": rules.integer(10), "ais_steps": rules.integer(1)}

    def _adopt(self, stack: Stack) -> None:
        super()._adopt(stack)
        self._partitions: dict[Any, likelihood.LogPartition] = {}

    def _train(self, *arguments: Any, **options: Any) -> None:
        self._partitions = {}
        super()._train(*arguments, **options)

    @property
    def _n_features_out(self) -> int:
        return self.layer_sizes_[-1]

    def transform(self, X: Any) -> np.ndarray:
        """The means of the top hidden units, as float32."""
        X = self._rows(X)
        return self._map(self._encode, X, None)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._stack.encode(x)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The mean of the visible units for these values of the top hidden units, in the units of the data."""
        check_is_fitted(self)
        if is_reordered(X, self.get_feature_names_out()):
            raise ValueError("the columns of X must be in the same order as transform gave them")
        X = check_array(X, input_name="X")
        if X.shape[1] != self.layer_sizes_[-1]:
            raise ValueError(f"X has {X.shape[1]} columns, but the top layer has {self.layer_sizes_[-1]} units")
        return self._map(self._stack.decode, X)

    def reconstruct(self, X: Any) -> np.ndarray:
        """`inverse_transform(transform(X))`."""
        X = self._rows(X)
        return self._map(self._stack.reconstruct, X)

    def log_partition(self, method: str = "auto") -> likelihood.LogPartition:
        """log Z of the top machine with its standard error: "exact", by "ais", or exact if it can be."""
        check_is_fitted(self)
        self._check_arguments()
        top = self._stack.top
        if rules.check("method", method, rules.one_of("auto", "exact", "ais")) == "auto":
            method = "exact" if likelihood.can_enumerate(top) else "ais"
        key = () if method == "exact" else (int(self.ais_chains), int(self.ais_steps))
        if key not in self._partitions:
            # A fixed seed: scores do not depend on the order of calls, and scoring leaves training's stream alone.
            found = likelihood.by_annealing(top, *key, Generator(0)) if key else likelihood.by_enumeration(top)
            self._partitions[key] = found
        return self._partitions[key]

    def _log_weights(self, function: Callable[..., gd.Tensor], X: Rows) -> np.ndarray:
        if complaint := self._stack.scale.complaint(X):
            warn(f"{complaint}, so such rows have probability 0")
            return map_rows(gd.compile(function), X, block=32)
        return self._map(function, X)

    def _draws(self, random_state: Any) -> Generator:
        """The stream of a method that samples: the model's own, unless a seed is given."""
        check_is_fitted(self)
        rules.check("random_state", random_state, rules.COMMON["random_state"])
        return self._generator if random_state is None else make_generator(random_state)

    def _generate(self, labels: np.ndarray, steps: int, mean: bool, random_state: Any) -> np.ndarray:
        generator, stack = self._draws(random_state), self._stack
        steps, mean = int(rules.check("steps", steps, rules.integer(1))), bool(rules.check("mean", mean, rules.FLAG))
        return map_rows(gd.compile(lambda labels: stack.generate(labels, steps, mean, generator)), labels)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
