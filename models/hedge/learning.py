"""One event of a stream: scaling, its target and its weight, around the paper's step."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn

from ..base.descent import blank_layer
from .history import AlphaLog
from .model import HedgeNetwork
from .replay import SHARE, Replay, write_slot
from .standardizer import Standardizer, Updates

LIMIT = 1e9
"""Inputs, scores and rates must stay below this, which keeps every update far from overflow."""

_RULED_OUT = -1e30
_KEPT_ERRORS = 2048
_WEIGHT_MEMORY = 10_000  # events
_HEAVIEST = 10  # the most that an event's weight may multiply the rate by
_RAREST = 1000  # the most that balancing may multiply an event's weight by
_FARTHEST = 10.0  # the largest z-score of a target


class Settings(NamedTuple):
    """The numbers that may change from one event to the next, with no new program."""

    learning_rate: Any
    input_boost: Any  # multiplies the rate of the head on the input in place of its alpha; 0 trains it like the others
    beta: Any
    floor: Any
    balanced: Any = False


TRAILERS = 2 + len(Settings._fields)
"""After its features an event holds its target, its weight and the `Settings`."""


def initial_layers(
    sizes: Sequence[int],
    outputs: int,
    input_head: bool,
    init: str,
    clip: float | None,
    generator: gd.random.Generator,
    head_gain: float = 8.0,
) -> tuple[list[nn.Linear], list[nn.Linear]]:
    """The hidden layers and the heads, for inputs whose length is at most `clip`."""

    def linear(depth: int, width: int, gain: float, threshold: float = 0.0) -> nn.Linear:
        squared_length = min(sizes[0], clip**2) if clip and not depth else sizes[depth]
        variance = gain / squared_length
        if init == "glorot":
            variance, threshold = 2 / (sizes[depth] + width), 0
        layer, bound = blank_layer(sizes[depth], width), math.sqrt(3 * variance)
        layer.weight = gd.Variable(generator.uniform(layer.weight.shape, -bound, bound))
        layer.bias = gd.Variable(generator.uniform(width, -threshold, 0))
        return layer

    # A first-layer unit that is seldom on answers to one region of the input, and is learned without disturbing the
    # others. Large heads pass strong gradients down from the first event on.
    layers = [linear(i, size, 2.0) if i else linear(0, size, 1.0, 2.0) for i, size in enumerate(sizes[1:])]
    return layers, [linear(i, outputs, head_gain if i else 0.0) for i in range(not input_head, len(sizes))]


class Learner(nn.Module):
    """A network with all that its stream has taught. Without a `standardizer`, NaN is only replaced by 0.

    Until it `expects_gaps` it refuses NaN, and its programs leave out the work that changes nothing without gaps.
    """

    def __init__(self, network: HedgeNetwork, standardizer: Standardizer | None, replay: Replay | None = None) -> None:
        self.network, self.standardizer, self.replay = network, standardizer, replay
        self.input_limit = LIMIT if standardizer is None else math.inf
        self.outputs, self.expects_gaps = network.heads[0].out_features, standardizer is None
        self.alpha_log = AlphaLog(len(network.heads))
        self.events = gd.Variable(0, trainable=False)
        self.errors = gd.Variable(np.full(_KEPT_ERRORS, -1, np.float32), trainable=False)  # a ring; -1 is blank
        self.weight_power = gd.Variable(0.0, trainable=False)

    def forward(self, x: gd.Tensor, gaps: bool = True) -> gd.Tensor:
        """The scores of every head."""
        if self.standardizer is None:
            return self.network(gd.where(gd.isnan(x), 0, x))
        return self.network(self.standardizer(x, self.events), self.standardizer.marks(gd.isnan(x)) if gaps else None)

    @abstractmethod
    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        """The prediction of the mixture."""

    @abstractmethod
    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        """The loss of each head, on one event or on each of a batch."""

    @abstractmethod
    def error(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        """The mixture's error, from 0 to 1."""

    @abstractmethod
    def weigh(self, weight: gd.Tensor, y: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> gd.Tensor:
        """The weight of an event, given its target. What the target changes is added to `updates`."""

    def predict(self, x: gd.Tensor) -> gd.Tensor:
        """The answer for one event. One that is out of bounds raises ValueError."""
        with gd.no_grad():
            return self.answer(self._checked_scores(x))

    def step(self, event: gd.Tensor) -> gd.Tensor:
        """Predict, then learn. An event of weight 0 is only predicted. One array costs a call less than its parts."""
        x = event[:-TRAILERS]
        y, weight, *numbers = event[-TRAILERS:]
        network, settings, counted = self.network, Settings(*numbers), weight > 0
        scores = self._checked_scores(x)
        prediction, losses = self.answer(scores.detach()), self.losses(scores, y)

        updates = {self.events: self.events + 1}
        updates |= self.standardizer.updates(x, self.events) if self.standardizer else {}
        weight = self._relative_weight(self.weigh(weight, y, settings.balanced, updates), updates)
        weight = gd.where(counted, weight, 0)
        updates[network.log_alpha] = network.discounted(losses, settings.beta, settings.floor, weight)
        write_slot(self.errors, self.events, self.error(scores.detach(), y), counted)
        self.alpha_log.record(counted * network.alpha, self.events + counted)

        replays = counted & self._remember(x, y, weight) if self.replay and self.expects_gaps else False
        rate = settings.learning_rate * gd.where(replays, SHARE, 1.0)
        rates = weight * rate * self._shares(settings.input_boost)
        gd.check(rates < LIMIT, "the weight of this event is out of bounds")
        network.descend(losses, rates)
        for variable, value in updates.items():
            variable.assign(gd.where(counted, value, variable))
        gd.cond(replays, lambda: self._replay(rate), lambda: None)
        return prediction

    def learn(self, event: gd.Tensor) -> None:
        """`step`, without the cost of handing back a result."""
        self.step(event)

    def take_over(self, smaller: Learner) -> None:
        """Take on all the state of a learner that has room for fewer features or classes."""
        state = {name: value.numpy() for name, value in self.state_dict().items()}
        for name, value in smaller.state_dict().items():
            state[name][tuple(map(slice, value.shape))] = value.numpy()
        self.load_state_dict(state)
        self.expects_gaps = smaller.expects_gaps

    def _checked_scores(self, x: gd.Tensor) -> gd.Tensor:
        scores = self(x, self.expects_gaps)
        is_usable = (gd.abs(x) < self.input_limit) | (gd.isnan(x) & self.expects_gaps)
        gd.check(gd.all(is_usable) & gd.all(gd.abs(scores) < LIMIT), "the features of this event are out of bounds")
        return scores

    def _shares(self, input_boost: gd.Tensor) -> gd.Tensor:
        """What multiplies the rate of each head."""
        depths = gd.arange(1 - len(self.network.heads), 1) + len(self.network.layers)
        return gd.where((depths == 0) & (input_boost > 0), input_boost, self.network.alpha)

    def _remember(self: Any, x: gd.Tensor, y: gd.Tensor, weight: gd.Tensor) -> gd.Tensor:
        """Keep the event, unless the stream has never had a gap, and say whether it has one."""
        has_gap = self.standardizer.is_gap(gd.isnan(x))
        is_kept = (weight > 0) & (has_gap | self.standardizer.is_gap(self.standardizer.presence < 1))
        self.replay.record((self.standardizer(x, self.events), gd.isnan(x), y, weight), self.events, is_kept)
        return has_gap

    def _replay(self: Any, rate: gd.Tensor) -> None:
        z, missing, y, weights = self.replay.draw(self.events)
        losses = self.losses(self.network(z, self.standardizer.marks(missing)), y)
        self.network.descend(losses, rate * weights[:, None] * self.network.alpha)

    def _relative_weight(self, weight: gd.Tensor, updates: Updates) -> gd.Tensor:
        """`weight` over the recent root mean square of weights, so that weighting adds no noise to the descent."""
        power = self.weight_power + (weight * weight - self.weight_power) / gd.minimum(self.events + 1, _WEIGHT_MEMORY)
        # Slowing all events down keeps their ratios, which cutting the heavy ones off would not.
        power = updates[self.weight_power] = gd.maximum(power, weight * weight / _HEAVIEST**2)
        return gd.where(gd.isfinite(power), weight / gd.sqrt(power), np.nan)


class ClassLearner(Learner):
    """Softmax heads that predict the classes seen so far."""

    head_gain = 8.0

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.known = gd.Variable(np.zeros(self.outputs, bool), trainable=False)
        self.class_counts = gd.Variable(np.zeros(self.outputs), trainable=False)

    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        """The probability of each class; all 0 until a class is known."""
        mixed = self.network.mixture(gd.exp(_log_probabilities(scores, self.known)))
        return self.known * mixed / gd.sum(mixed, -1, keepdims=True)

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        is_label = gd.arange(self.outputs) == y[..., None, None]
        return -gd.sum(gd.where(is_label, _log_probabilities(scores, self.known | is_label), 0), -1)

    def error(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return gd.argmax(self.answer(scores)) != y

    def weigh(self, weight: gd.Tensor, y: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> gd.Tensor:
        is_label = gd.arange(self.outputs) == y
        updates[self.known] = self.known | is_label
        counts = updates[self.class_counts] = (1 - 1 / _WEIGHT_MEMORY) * self.class_counts + weight * is_label
        return gd.where(balanced > 0, weight * gd.minimum(gd.sum(counts) / gd.sum(counts * is_label), _RAREST), weight)


class NumberLearner(Learner):
    """Heads that predict the target's z-score, under Huber's loss."""

    head_gain = 1.0  # no softmax hides the noise of large first weights

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.target = Standardizer(1, _FARTHEST)

    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        return self.target.mean[0] + gd.sqrt(self.target.variance[0]) * self.network.mixture(scores)

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        z = gd.broadcast_to(self._z_scores(y).astype(scores.dtype), scores.shape[:-1])
        return nn.huber_loss(scores[..., 0], z, reduction="none")

    def error(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return gd.minimum(abs(self.network.mixture(scores) - self._z_scores(y))[0], 1)

    def weigh(self, weight: gd.Tensor, y: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> gd.Tensor:
        updates |= self.target.updates(y[None], self.events)
        return weight

    def _z_scores(self, y: gd.Tensor) -> gd.Tensor:
        mean, spread = self.target.mean[0], gd.sqrt(self.target.variance[0])
        return gd.where(spread > 0, gd.clip((y[..., None] - mean) / spread, -_FARTHEST, _FARTHEST), 0)


def _log_probabilities(scores: gd.Tensor, known: gd.Tensor) -> gd.Tensor:
    return gd.log_softmax(gd.where(known, scores, _RULED_OUT), -1)
