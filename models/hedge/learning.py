"""One event of a classification stream: scaling, the classes so far and the event's weight, around the paper's step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn

from .history import AlphaLog
from .model import LIMIT, HedgeNetwork, Settings
from .standardizer import Standardizer, Updates

TRAILERS = 3 + len(Settings._fields)
"""After its features an event holds its class, its weight, whether to balance the classes, and the `Settings`."""

_RULED_OUT = -1e30
_WEIGHT_MEMORY = 10_000  # events
_HEAVIEST = 10  # the most that an event's weight may multiply the rate by
_RAREST = 1000  # the most that balancing may multiply an event's weight by


def initial_layers(
    sizes: Sequence[int], outputs: int, input_head: bool, init: str, clip: float | None, generator: gd.random.Generator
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
    return layers, [linear(i, outputs, 8.0 if i else 0.0) for i in range(not input_head, len(sizes))]


class Learner(nn.Module):
    """Softmax heads that predict the classes met so far. Without a `standardizer`, NaN is only replaced by 0."""

    def __init__(self, network: HedgeNetwork, standardizer: Standardizer | None) -> None:
        self.network, self.standardizer, classes = network, standardizer, network.heads[0].out_features
        self.input_limit = LIMIT if standardizer is None else math.inf
        self.alpha_log = AlphaLog(len(network.heads))
        self.events = gd.Variable(0, trainable=False)
        self.known = gd.Variable(np.zeros(classes, bool), trainable=False)
        self.class_counts = gd.Variable(np.zeros(classes), trainable=False)
        self.weight_power = gd.Variable(0.0, trainable=False)

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        """The scores of every head."""
        return self.network(self.standardizer(x, self.events) if self.standardizer else gd.where(gd.isnan(x), 0, x))

    def probabilities(self, scores: gd.Tensor) -> gd.Tensor:
        """The probability of each class; all 0 until a class is known."""
        mixed = self.network.mixture(gd.exp(_log_probabilities(scores, self.known)))
        return self.known * mixed / gd.sum(mixed, -1, keepdims=True)

    def predict(self, x: gd.Tensor) -> gd.Tensor:
        """The probabilities for one event. One that is out of bounds raises ValueError."""
        with gd.no_grad():
            return self.probabilities(self._checked_scores(x))

    def step(self, event: gd.Tensor) -> gd.Tensor:
        """Predict, then learn. An event of weight 0 is only predicted. One array costs a call less than its parts."""
        x, size = event[:-TRAILERS], event.shape[0]
        label, weight, balanced, *settings = (event[i] for i in range(size - TRAILERS, size))
        scores, alpha = self._checked_scores(x), gd.exp(self.network.log_alpha)
        prediction, counted = self.probabilities(scores.detach()), weight > 0

        is_label = gd.arange(len(self.known)) == label
        updates = {self.known: self.known | is_label, self.events: self.events + 1}
        updates |= self.standardizer.updates(x, self.events) if self.standardizer else {}
        losses = -gd.sum(gd.where(is_label, _log_probabilities(scores, updates[self.known]), 0), 1)
        weight = gd.where(counted, self._relative_weight(weight, is_label, balanced, updates), 0)
        self.network.learn(losses, weight, Settings(*settings))

        for variable, value in updates.items():
            variable.assign(gd.where(counted, value, variable))
        self.alpha_log.record(counted * alpha, self.events)
        return prediction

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

    def _relative_weight(self, weight: gd.Tensor, is_label: gd.Tensor, balanced: gd.Tensor, updates: Updates) -> Any:
        """`weight` over the recent root mean square of weights, so that weighting adds no noise to the descent."""
        counts = updates[self.class_counts] = (1 - 1 / _WEIGHT_MEMORY) * self.class_counts + weight * is_label
        rarity = gd.minimum(gd.sum(counts) / gd.sum(counts * is_label), _RAREST)
        weight = gd.where(balanced > 0, weight * rarity, weight)
        power = self.weight_power + (weight * weight - self.weight_power) / gd.minimum(self.events + 1, _WEIGHT_MEMORY)
        # Slowing all events down keeps their ratios, which cutting the heavy ones off would not.
        power = updates[self.weight_power] = gd.maximum(power, weight * weight / _HEAVIEST**2)
        return gd.where(gd.isfinite(power), weight / gd.sqrt(power), np.nan)


def _log_probabilities(scores: gd.Tensor, known: gd.Tensor) -> gd.Tensor:
    return gd.log_softmax(gd.where(known, scores, _RULED_OUT), -1)
