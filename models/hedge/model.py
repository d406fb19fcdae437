"""Hedge backpropagation (Sahoo, Pham, Lu and Hoi, 2018).

Every layer has a head f_l, and the prediction is sum_l alpha_l f_l. An event with the losses L_l of the heads moves

    weights <- weights - rate * gradient of sum_l alpha_l L_l
    alpha_l <- max(alpha_l * beta^L_l, floor), and then normalised
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn

LIMIT = 1e9
"""Inputs, scores and rates must stay below this, which keeps every update far from overflow."""


class Settings(NamedTuple):
    """The numbers that may change from one event to the next, with no new program."""

    learning_rate: Any
    input_boost: Any  # multiplies the rate of the head on the input in place of its alpha; 0 trains it like the others
    beta: Any
    floor: Any


def scaled_losses(losses: gd.Tensor, scaling: str) -> gd.Tensor:
    """What the Hedge rule counts as each head's loss."""
    if scaling == "minmax":
        above = losses - gd.min(losses)
        return gd.where(above > 0, above / gd.max(above), 0)
    return gd.minimum(losses, 1) if scaling == "clip" else losses


def hedge_rule(log_alpha: Any, costs: Any, beta: Any, floor: Any) -> gd.Tensor:
    """Discount, floor and normalise alpha. In logarithms, so that with no floor a head can still come back."""
    return gd.log_softmax(gd.maximum(log_alpha + gd.log(beta) * costs, gd.log(floor)), 0)


class HedgeNetwork(nn.Module):
    """ReLU layers with a linear head on each, and on the input too if there is one head more than layers."""

    def __init__(self, layers: Sequence[nn.Linear], heads: Sequence[nn.Linear], loss_scaling: str) -> None:
        self.layers, self.heads, self.loss_scaling = tuple(layers), tuple(heads), loss_scaling
        self.gap_weight = gd.Variable(np.zeros_like(layers[0].weight.numpy())) if layers else None
        self.log_alpha = gd.Variable(np.full(len(heads), -math.log(len(heads))), trainable=False)

    def forward(self, x: gd.Tensor, gaps: gd.Tensor | None = None) -> gd.Tensor:
        """The scores of every head, as (..., heads, outputs). `gaps` tells the first layer which of `x` are guesses."""
        hidden = [gd.astype(x, self.heads[0].weight.dtype)]
        for layer in self.layers:
            inputs = layer(hidden[-1])
            if gaps is not None and len(hidden) == 1:
                inputs = inputs + gd.astype(gaps, inputs.dtype) @ self.gap_weight
            hidden.append(nn.relu(inputs))
        return gd.stack([head(h) for head, h in zip(self.heads, hidden[-len(self.heads) :])], axis=-2)

    def mixture(self, predictions: gd.Tensor) -> gd.Tensor:
        return gd.sum(gd.exp(self.log_alpha)[:, None] * predictions, -2)

    def learn(self, losses: gd.Tensor, weight: gd.Tensor, settings: Sequence[gd.Tensor]) -> None:
        """Both updates, from the loss of each head on an event of this weight, under the values of `Settings`."""
        learning_rate, input_boost, beta, floor = settings
        shares = alpha = gd.exp(self.log_alpha)
        if len(self.heads) > len(self.layers):
            shares = gd.where((gd.arange(len(alpha)) == 0) & (input_boost > 0), input_boost, alpha)
        rates = weight * learning_rate * shares
        gd.check(rates < LIMIT, "the weight of this event is out of bounds")

        parameters = self.parameters()
        for w, change in zip(parameters, gd.gradients(gd.sum(gd.astype(rates, losses.dtype) * losses), parameters)):
            w.assign(w - change)

        costs = weight * scaled_losses(losses.detach(), self.loss_scaling)
        discounted = hedge_rule(self.log_alpha, costs, beta, floor)
        self.log_alpha.assign(gd.where(weight > 0, discounted, self.log_alpha))
