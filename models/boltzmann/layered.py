"""Layered: what the estimators with several hidden layers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import Rows, host_generator, rules
from .common import Boltzmann
from .learning import Learner, Settings
from .pretraining import Data, Pretraining, center
from .units import UNITS

_UNIT = rules.one_of(*UNITS)
_UNITS = rules.Rule("a tuple of them", lambda x: isinstance(x, tuple | list) and all(map(_UNIT.accepts, x)))


@dataclass(repr=False, eq=False)
class Layered(Boltzmann):
    hidden_layer_sizes: tuple[int, ...] | int = (100, 100)
    _: KW_ONLY
    simultaneous: bool = False
    propagate: str = "mean"

    _rules = {"hidden": _UNIT | _UNITS, "simultaneous": rules.FLAG, "propagate": rules.one_of("mean", "sample")}

    def _start_layers(self, X: Rows) -> None:
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        hidden = [self.hidden] * len(sizes) if isinstance(self.hidden, str) else self.hidden
        if not sizes:
            raise ValueError(
                f"{type(self).__name__} needs at least one hidden layer, such as hidden_layer_sizes=(100,)"
            )
        if len(hidden) != len(sizes):
            raise ValueError(f"hidden names {len(hidden)} types of unit, but there are {len(sizes)} hidden layers")
        self._start(X, sizes, hidden)

    def _train_layers(
        self,
        data: Data,
        layers: Sequence[int],
        learner_for: Callable[[int, Generator], tuple[Learner, Settings]],
        epochs: int,
        rate_name: str = "learning_rate",
        centered: bool = False,
    ) -> None:
        # Each layer has a stream of its own and sees the same batches, so the first does not depend on the others.
        shuffle, *seeds = host_generator(self._generator).integers(2**63, size=1 + len(self._stack.machines)).tolist()
        for group in [layers] if self.simultaneous else [[layer] for layer in layers]:
            for layer in () if centered else group:
                center(self._stack, layer, data)
            learners, settings = zip(*(learner_for(layer, Generator(seeds[layer])) for layer in group))
            step = gd.compile(Pretraining(self._stack, group[0], learners, self.propagate == "sample").step)
            stage = f"layer {group[0] + 1}" if len(group) == 1 else "all layers"
            self._run_stage(step, data, settings, epochs, Generator(shuffle), stage, rate_name)

    def _raw_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        check_is_fitted(self)
        return [self._raw_layer(layer) for layer in range(len(self._stack.machines))]

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's upward (in, out) weights. The first apply to the columns as they were given."""
        return [weights for weights, _ in self._raw_layers()]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        return [bias for _, bias in self._raw_layers()]
