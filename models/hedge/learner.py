"""StreamLearner: the arguments and state of a Hedge model, and how it grows with its stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import DivergenceError, Estimator, rules
from .events import Features, Labels, refuse_unusable, require_one_type
from .history import AlphaHistory
from .network import LIMIT, LOSS_SCALINGS, HedgeNetwork, Settings


@dataclass(repr=False, eq=False)
class StreamLearner(Estimator):
    """What learning from single events and learning from tables share."""

    hidden_layer_sizes: tuple[int, ...] | int = (128, 64, 64)
    _: KW_ONLY
    learning_rate: float = 0.03
    beta: float = 0.9
    smoothing: float = 0.2
    loss_scaling: str = "raw"
    input_head: bool = True
    input_boost: float | None = 7.0
    init: str = "sparse"
    scale: bool = True
    clip: float = 4.0
    class_weight: dict[Any, float] | str | None = None
    epochs: int = 10
    shuffle: bool = True
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "beta": rules.number(0, 1, "(]"),
        "smoothing": rules.number(0, 1, "[]"),
        "loss_scaling": rules.one_of(*LOSS_SCALINGS),
        "input_head": rules.FLAG,
        "input_boost": rules.one_of(None) | rules.POSITIVE,
        "init": rules.one_of("sparse", "glorot"),
        "clip": rules.POSITIVE,
    }
    _structure = ("hidden_layer_sizes", "loss_scaling", "input_head", "init", "scale", "clip")

    # Not None only while the model is fitted and no argument has been set since they were all checked.
    _settings = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and self._settings:
            is_new_rate = name == "learning_rate" and rules.POSITIVE.accepts(value)  # a schedule may set one an event
            self._settings = self._settings._replace(learning_rate=value) if is_new_rate else None

    @property
    def classes_(self) -> np.ndarray:
        """The labels so far, sorted."""
        check_is_fitted(self)
        return self.labels_[self._labels.sorted]

    @property
    def n_samples_seen_(self) -> int:
        check_is_fitted(self)
        return self._network.events.item()

    @property
    def depths_(self) -> np.ndarray:
        """The number of hidden layers under each head."""
        check_is_fitted(self)
        return np.arange(not self._network.input_head, len(self._network.layers) + 1)

    @property
    def alpha_(self) -> np.ndarray:
        """The weight of each head in the mixture."""
        check_is_fitted(self)
        return np.exp(self._network.log_alpha.numpy())

    @property
    def alpha_history_(self) -> AlphaHistory:
        """The mean of `alpha_` in up to 256 windows that cover all events so far."""
        check_is_fitted(self)
        return self._network.log.read(self.n_samples_seen_)

    def _hidden_sizes(self) -> list[int]:
        return np.atleast_1d(self.hidden_layer_sizes).tolist()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not (self._hidden_sizes() or self.input_head):
            raise ValueError("with no hidden_layer_sizes and input_head=False there is no head; set one of them")
        weights = self.class_weight
        if isinstance(weights, Mapping) and not all(map(rules.number(0).accepts, weights.values())):
            raise ValueError(f"class_weight must hold finite numbers of at least 0, not {weights}")

    def _settle(self) -> Settings:
        """Take note of the arguments, which `_fitting` has checked."""
        floor, balanced = self.smoothing / max(len(self._hidden_sizes()), 1), isinstance(self.class_weight, str)
        self._settings = Settings(self.learning_rate, self.input_boost or 0.0, self.beta, floor, float(balanced))
        return self._settings

    def _build(self) -> None:
        self._use(self._new_network(*self.capacity_), self.capacity_)
        self._index()

    def _new_network(self, features: int, classes: int) -> HedgeNetwork:
        return HedgeNetwork(
            [features, *self._hidden_sizes()],
            classes,
            self._generator,
            input_head=bool(self.input_head),
            loss_scaling=self.loss_scaling,
            clip=float(self.clip) if self.scale else None,
            init=self.init,
        )

    def _use(self, network: HedgeNetwork, capacity: tuple[int, int]) -> None:
        step, predict = gd.compile(network.step), gd.compile(network.predict)
        self._network, self._step, self._predict, self.capacity_ = network, step, predict, capacity

    def _index(self) -> None:
        self._features = Features(self.features_, self.capacity_[0], self.positional_)
        self._labels = Labels(self.labels_)

    def _state(self) -> dict[str, Any]:
        network = self._network
        return {
            "layers": network.layers,
            "heads": network.heads,
            "log_alpha": network.log_alpha,
            "alpha_log": network.log,
            "standardizer": network.standardizer,
            "events": network.events,
            "known": network.known,
            "class_counts": network.class_counts,
            "weight_power": network.weight_power,
        }

    def _start(self, features: Sequence[Any], positional: bool) -> None:
        self.features_, self.n_features_in_, self.positional_ = list(features), len(features), positional
        self.labels_ = np.empty(0)
        self.capacity_ = max(len(features), 1), _room_for(1)
        self._build()

    def _add_features(self, names: Sequence[Any]) -> None:
        if names:
            self.features_ = [*self.features_, *names]
            self.n_features_in_, self.positional_ = len(self.features_), False
            self.__dict__.pop("feature_names_in_", None)
            self._make_room(len(self.features_), 0)
            self._index()

    def _add_labels(self, labels: Labels, at_least: int) -> None:
        """Take on the first `at_least` of `labels`, and as many more as there is then room for."""
        if len(labels.names) > len(self.labels_):
            if isinstance(self.class_weight, Mapping):
                require_one_type([*labels.names, *self.class_weight], "the labels and the keys of class_weight")
            self._make_room(0, at_least)
            self.labels_ = labels.array[: self.capacity_[1]]
            self._labels = Labels(self.labels_)

    def _make_room(self, *needed: int) -> None:
        """Move to a larger network if need be. That takes new programs, so it at least doubles."""
        features, classes = (room if n <= room else _room_for(n) for n, room in zip(needed, self.capacity_))
        if (features, classes) != self.capacity_:
            larger = self._new_network(features, classes)
            larger.take_over(self._network)  # before the swap, so that Ctrl-C loses nothing
            self._use(larger, (features, classes))

    def _refuse(self, row: Sequence[Any], place: str = "this event", weight: float = 1.0) -> NoReturn:
        """Say why the network could not take in `row`."""
        try:
            refuse_unusable(zip(self.features_, row), self._network.input_limit)
        except ValueError as error:
            raise ValueError(f"cannot use {place}: {error}") from None
        if weight and not 1e-150 < weight < 1e150:
            raise ValueError(f"cannot use {place}: its weight {weight:g} is too extreme; rescale the weights") from None
        cure = "lower learning_rate" + ("" if self._network.standardizer else ", or set scale=True")
        raise DivergenceError(
            f"{type(self).__name__} diverged at {place}: a score or the step is beyond {LIMIT:g}; {cure}, "
            "and start anew if other events fail too"
        ) from None


def _room_for(count: int) -> int:
    return 4 if count <= 4 else max(16, 1 << (count - 1).bit_length())
