"""Hedge backpropagation (Sahoo, Pham, Lu and Hoi, 2018): the network, the Hedge rule, and one step of both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn

from .history import AlphaLog
from .standardizer import Standardizer, Updates

LIMIT = 1e9
"""Inputs, scores and rates must stay below this, which keeps every update far from overflow."""

_RULED_OUT = -1e30
_WEIGHT_MEMORY = 10_000  # events
_HEAVIEST = 10  # the most that an event's weight may multiply the rate by
_RAREST = 1000  # the most that balancing may multiply an event's weight by


def _minmax(losses: gd.Tensor) -> gd.Tensor:
    above = losses - gd.min(losses)
    return gd.where(above > 0, above / gd.max(above), 0)


LOSS_SCALINGS = {"raw": lambda losses: losses, "minmax": _minmax, "clip": lambda losses: gd.minimum(losses, 1)}


def hedge_rule(log_alpha: Any, costs: Any, beta: Any, floor: Any) -> gd.Tensor:
    """Discount, floor and normalise alpha. In logarithms, so that with no floor a head can still come back."""
    return gd.log_softmax(gd.maximum(log_alpha + gd.log(beta) * costs, gd.log(floor)), 0)


class Settings(NamedTuple):
    """The numbers that may change from one event to the next, with no new program."""

    learning_rate: Any
    input_boost: Any
    """What multiplies the rate of the head on the input in place of its alpha; 0 trains it like the others."""
    beta: Any
    floor: Any
    balanced: Any
    """1 to weigh each event by the rarity of its class so far, else 0."""


class Layer(nn.Module):
    """An affine map. It starts with uniform weights of the given variance, and biases between -`threshold` and 0."""

    def __init__(
        self, shape: tuple[int, int], variance: float, threshold: float, generator: gd.random.Generator, dtype: Any
    ) -> None:
        bound = math.sqrt(3 * variance)
        self.weight = gd.Variable(generator.uniform(shape, -bound, bound, dtype=dtype))
        self.bias = gd.Variable(generator.uniform(shape[1], -threshold, 0, dtype=dtype))

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        return x @ self.weight + self.bias


class HedgeNetwork(nn.Module):
    """ReLU layers with a softmax head on each. It has room for `classes` classes, and predicts those it has met.

    With `clip` it standardises its input; without, it only replaces NaN by 0.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        classes: int,
        generator: gd.random.Generator,
        *,
        input_head: bool,
        loss_scaling: str,
        clip: float | None,
        init: str,
        dtype: Any = "float32",
    ) -> None:
        self.input_head, self.loss_scaling = input_head, loss_scaling
        self.standardizer = None if clip is None else Standardizer(sizes[0], clip)
        self.input_limit = LIMIT if clip is None else math.inf

        def layer(depth: int, outputs: int, gain: float, threshold: float = 0.0) -> Layer:
            shape = sizes[depth], outputs
            if init == "glorot":
                return Layer(shape, 2 / sum(shape), 0.0, generator, dtype)
            squared_length = min(shape[0], clip**2) if clip and not depth else shape[0]
            return Layer(shape, gain / squared_length, threshold, generator, dtype)

        # A first-layer unit that is seldom on answers to one region of the input, and is learned without disturbing
        # the others. Large heads pass strong gradients down from the first event on.
        self.layers = tuple(layer(i, size, 2.0) if i else layer(0, size, 1.0, 2.0) for i, size in enumerate(sizes[1:]))
        self.heads = tuple(layer(i, classes, 8.0 if i else 0.0) for i in range(not input_head, len(sizes)))
        heads = len(self.heads)
        self.log_alpha = gd.Variable(np.full(heads, -math.log(heads)), trainable=False)
        self.log = AlphaLog(heads)
        self.events = gd.Variable(0, trainable=False)
        self.known = gd.Variable(np.zeros(classes, bool), trainable=False)
        self.class_counts = gd.Variable(np.zeros(classes), trainable=False)
        self.weight_power = gd.Variable(0.0, trainable=False)

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        """The scores of every head, as (..., heads, classes)."""
        z = self.standardizer(x, self.events) if self.standardizer else gd.where(gd.isnan(x), 0, x)
        hidden = [gd.astype(z, self.heads[0].weight.dtype)]
        for layer in self.layers:
            hidden.append(nn.relu(layer(hidden[-1])))
        return gd.stack([head(h) for head, h in zip(self.heads, hidden[-len(self.heads) :])], axis=-2)

    def mixture(self, scores: gd.Tensor) -> gd.Tensor:
        """The probability of each class; all 0 until a class is known."""
        mixed = gd.sum(gd.exp(self.log_alpha)[:, None] * gd.exp(_log_probabilities(scores, self.known)), -2)
        return self.known * mixed / gd.sum(mixed, -1, keepdims=True)

    def predict(self, x: gd.Tensor) -> gd.Tensor:
        """The mixture for one event. One that is out of bounds raises ValueError."""
        with gd.no_grad():
            return self.mixture(self._checked_scores(x))

    def step(self, event: gd.Tensor) -> gd.Tensor:
        """Predict, then learn. `event` holds the features, the class, the event's weight and the `Settings`.

        One array costs a call less than eight arguments. An event that is out of bounds raises ValueError, and one of
        weight 0 is only predicted: neither changes anything.
        """
        features = event.shape[0] - 2 - len(Settings._fields)
        label, weight, *numbers = (event[i] for i in range(features, event.shape[0]))
        settings, counted = Settings(*numbers), weight > 0
        scores = self._checked_scores(event[:features])
        prediction = self.mixture(scores.detach())
        updates = self.standardizer.updates(event[:features], self.events) if self.standardizer else {}

        is_label = gd.arange(len(self.known)) == label
        updates[self.known] = self.known | is_label
        losses = -gd.sum(gd.where(is_label, _log_probabilities(scores, updates[self.known]), 0), 1)
        weight = gd.where(counted, self._relative_weight(weight, is_label, settings.balanced, updates), 0)

        shares = alpha = gd.exp(self.log_alpha)
        if self.input_head:
            shares = gd.where((gd.arange(len(alpha)) == 0) & (settings.input_boost > 0), settings.input_boost, alpha)
        rates = weight * settings.learning_rate * shares
        gd.check(rates < LIMIT, "the weight of this event is out of bounds")
        parameters = self.parameters()
        objective = gd.sum(gd.astype(rates, losses.dtype) * losses)
        for w, change in zip(parameters, gd.gradients(objective, parameters)):
            w.assign(w - change)

        costs = weight * LOSS_SCALINGS[self.loss_scaling](losses.detach())
        updates[self.log_alpha] = hedge_rule(self.log_alpha, costs, settings.beta, settings.floor)
        updates[self.events] = self.events + 1
        for variable, value in updates.items():
            variable.assign(gd.where(counted, value, variable))
        self.log.record(counted * alpha, self.events)
        return prediction

    def take_over(self, smaller: HedgeNetwork) -> None:
        """Take on all the state of a network that has room for fewer features or classes."""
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
