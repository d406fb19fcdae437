"""Hedge backpropagation (Sahoo, Pham, Lu and Hoi, 2018).

Every layer has a head f_l, and the prediction is sum_l alpha_l f_l. An event with the losses L_l of the heads moves

    weights <- weights - rate * gradient of sum_l alpha_l L_l
    alpha_l <- max(alpha_l * beta^L_l, floor), and then normalised
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn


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

    @property
    def alpha(self) -> gd.Tensor:
        return gd.exp(self.log_alpha)

    def mixture(self, predictions: gd.Tensor) -> gd.Tensor:
        return gd.sum(self.alpha[:, None] * predictions, -2)

    def descend(self, losses: gd.Tensor, rates: gd.Tensor) -> None:
        """The update of the weights. In the paper the rate of each head's loss is the learning rate times its alpha."""
        parameters = self.parameters()
        for w, change in zip(parameters, gd.gradients(gd.sum(gd.astype(rates, losses.dtype) * losses), parameters)):
            w.assign(w - change)

    def discounted(self, losses: gd.Tensor, beta: gd.Tensor, floor: gd.Tensor, weight: gd.Tensor) -> gd.Tensor:
        """`log_alpha` after an event of this weight."""
        return hedge_rule(self.log_alpha, weight * scaled_losses(losses.detach(), self.loss_scaling), beta, floor)
