"""One event of a stream: scaling, its target and its weight, around the paper's step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import graphdl as gd
from graphdl import nn

from .drift import no_errors
from .history import AlphaLog
from .model import LIMIT, HedgeNetwork, Settings
from .standardizer import Standardizer, Updates

TRAILERS = 3 + len(Settings._fields)
"""After its features an event holds its target, its weight, whether to balance the classes, and the `Settings`."""

_RULED_OUT = -1e30
_WEIGHT_MEMORY = 10_000  # events
_HEAVIEST = 10  # the most that an event's weight may multiply the rate by
_RAREST = 1000  # the most that balancing may multiply an event's weight by
_FARTHEST = 10.0  # the largest z-score of a target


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
        variance, threshold = (
            (2 / (sizes[depth] + width), 0) if init == "glorot" else (gain / squared_length, threshold)
        )
        layer, bound = nn.Linear(sizes[depth], width, generator=gd.random.Generator(0)), math.sqrt(3 * variance)
        layer.weight = gd.Variable(generator.uniform(layer.weight.shape, -bound, bound))
        layer.bias = gd.Variable(generator.uniform(width, -threshold, 0))
        return layer

    # A first-layer unit that is seldom on answers to one region of the input, and is learned without disturbing the
    # others. Large heads pass strong gradients down from the first event on.
    layers = [linear(i, size, 2.0) if i else linear(0, size, 1.0, 2.0) for i, size in enumerate(sizes[1:])]
    return layers, [linear(i, outputs, head_gain if i else 0.0) for i in range(not input_head, len(sizes))]


class Learner(nn.Module):
    """A network with all that its stream has taught. Without a `standardizer`, NaN is only replaced by 0."""

    head_gain = 8.0

    def __init__(self, network: HedgeNetwork, standardizer: Standardizer | None) -> None:
        self.network, self.standardizer = network, standardizer
        self.input_limit = LIMIT if standardizer is None else math.inf
        self.alpha_log = AlphaLog(len(network.heads))
        self.events = gd.Variable(0, trainable=False)
        self.errors = gd.Variable(no_errors(), trainable=False)
        self.weight_power = gd.Variable(0.0, trainable=False)

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        """The scores of every head."""
        if self.standardizer is None:
            return self.network(gd.where(gd.isnan(x), 0, x))
        return self.network(self.standardizer(x, self.events), self.standardizer.gaps(x))

    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        """The prediction of the mixture."""
        raise NotImplementedError

    def judge(self, scores: gd.Tensor, y: gd.Tensor, updates: Updates) -> tuple[gd.Tensor, gd.Tensor]:
        """The loss of each head, and the mixture's error from 0 to 1. What `y` changes is added to `updates`."""
        raise NotImplementedError

    def weigh(self, weight: gd.Tensor, y: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> gd.Tensor:
        """The weight of an event, given its target."""
        return weight

    def predict(self, x: gd.Tensor) -> gd.Tensor:
        """The answer for one event. One that is out of bounds raises ValueError."""
        with gd.no_grad():
            return self.answer(self._checked_scores(x))

    def step(self, event: gd.Tensor) -> gd.Tensor:
        """Predict, then learn. An event of weight 0 is only predicted. One array costs a call less than its parts."""
        x, size = event[:-TRAILERS], event.shape[0]
        y, weight, balanced, *settings = (event[i] for i in range(size - TRAILERS, size))
        scores, alpha = self._checked_scores(x), gd.exp(self.network.log_alpha)
        prediction, counted = self.answer(scores.detach()), weight > 0

        updates = {self.events: self.events + 1}
        updates |= self.standardizer.updates(x, self.events) if self.standardizer else {}
        losses, error = self.judge(scores, y, updates)
        weight = gd.where(counted, self._relative_weight(self.weigh(weight, y, balanced, updates), updates), 0)
        self.network.learn(losses, weight, settings)

        slot = self.events % len(self.errors)
        self.errors.assign(self.errors.at[slot].set(gd.where(counted, gd.astype(error, gd.float32), self.errors[slot])))
        for variable, value in updates.items():
            variable.assign(gd.where(counted, value, variable))
        self.alpha_log.record(counted * alpha, self.events)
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

    def _checked_scores(self, x: gd.Tensor) -> gd.Tensor:
        scores = self(x)
        in_bounds = ~gd.any(gd.abs(x) >= self.input_limit) & gd.all(gd.abs(scores) < LIMIT)
        gd.check(in_bounds, "the features of this event are out of bounds")
        return scores

    def _relative_weight(self, weight: gd.Tensor, updates: Updates) -> gd.Tensor:
        """`weight` over the recent root mean square of weights, so that weighting adds no noise to the descent."""
        power = self.weight_power + (weight * weight - self.weight_power) / gd.minimum(self.events + 1, _WEIGHT_MEMORY)
        # Slowing all events down keeps their ratios, which cutting the heavy ones off would not.
        power = updates[self.weight_power] = gd.maximum(power, weight * weight / _HEAVIEST**2)
        return gd.where(gd.isfinite(power), weight / gd.sqrt(power), np.nan)


class ClassLearner(Learner):
    """Softmax heads that predict the classes met so far."""

    def __init__(self, network: HedgeNetwork, standardizer: Standardizer | None) -> None:
        super().__init__(network, standardizer)
        self.known = gd.Variable(np.zeros(network.heads[0].out_features, bool), trainable=False)
        self.class_counts = gd.Variable(np.zeros(len(self.known)), trainable=False)

    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        """The probability of each class; all 0 until a class is known."""
        mixed = self.network.mixture(gd.exp(_log_probabilities(scores, self.known)))
        return self.known * mixed / gd.sum(mixed, -1, keepdims=True)

    def judge(self, scores: gd.Tensor, y: gd.Tensor, updates: Updates) -> tuple[gd.Tensor, gd.Tensor]:
        is_label = gd.arange(len(self.known)) == y
        known = updates[self.known] = self.known | is_label
        losses = -gd.sum(gd.where(is_label, _log_probabilities(scores, known), 0), 1)
        return losses, gd.argmax(self.answer(scores.detach())) != y

    def weigh(self, weight: gd.Tensor, y: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> gd.Tensor:
        is_label = gd.arange(len(self.known)) == y
        counts = updates[self.class_counts] = (1 - 1 / _WEIGHT_MEMORY) * self.class_counts + weight * is_label
        return gd.where(balanced > 0, weight * gd.minimum(gd.sum(counts) / gd.sum(counts * is_label), _RAREST), weight)


class NumberLearner(Learner):
    """Heads that predict the target's z-score, under Huber's loss."""

    head_gain = 1.0  # no softmax hides the noise of large first weights

    def __init__(self, network: HedgeNetwork, standardizer: Standardizer | None) -> None:
        super().__init__(network, standardizer)
        self.target = Standardizer(1, _FARTHEST)

    def answer(self, scores: gd.Tensor) -> gd.Tensor:
        mean, spread = self._target_scale()
        return mean + spread * self.network.mixture(scores)

    def judge(self, scores: gd.Tensor, y: gd.Tensor, updates: Updates) -> tuple[gd.Tensor, gd.Tensor]:
        updates |= self.target.updates(y[None], self.events)
        mean, spread = self._target_scale()
        z = gd.astype(gd.where(spread > 0, gd.clip((y - mean) / spread, -_FARTHEST, _FARTHEST), 0), scores.dtype)
        losses = nn.huber_loss(scores[:, 0], gd.broadcast_to(z, (len(scores),)), reduction="none")
        return losses, gd.minimum(abs(self.network.mixture(scores.detach()) - z)[0], 1)

    def _target_scale(self) -> tuple[gd.Tensor, gd.Tensor]:
        return self.target.mean[0], gd.sqrt(self.target.variance[0])


def _log_probabilities(scores: gd.Tensor, known: gd.Tensor) -> gd.Tensor:
    return gd.log_softmax(gd.where(known, scores, _RULED_OUT), -1)
