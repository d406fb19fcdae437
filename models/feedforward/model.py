"""The multi-layer perceptron. With no hidden layer it is a linear model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from ..base import Scaler
from ..base.descent import QUIET, Noise, blank_layer

ACTIVATIONS: dict[str, Callable[..., gd.Tensor]] = {
    "relu": nn.relu,
    "leaky_relu": nn.leaky_relu,
    "elu": nn.elu,
    "gelu": nn.gelu,
    "softplus": gd.softplus,
    "tanh": gd.tanh,
    "hardtanh": nn.hardtanh,
    "sigmoid": gd.sigmoid,
    "logistic": gd.sigmoid,
    "identity": gd.asarray,
}


class Network(nn.Module):
    """Dense layers of the given `sizes`, from the columns of the input to the scores."""

    def __init__(self, sizes: Sequence[int], activation: str, scaler: Scaler | None, generator: Generator) -> None:
        self.activation, self.scaler = ACTIVATIONS[activation], scaler
        self.layers = tuple(blank_layer(*shape) for shape in itertools.pairwise(sizes))
        self.weights = tuple(layer.weight for layer in self.layers)
        self.biases = tuple(layer.bias for layer in self.layers)
        if len(self.layers) > 1:  # without hidden layers there is no symmetry to break
            for weight in self.weights:
                nn.init.xavier_uniform_(weight, generator=generator)

    def forward(self, x: Any, noise: Noise = QUIET) -> gd.Tensor:
        return self.above(
            x @ self.weights[0] if self.scaler is None else self.scaler.product(x, self.weights[0]), noise
        )

    def above(self, product: gd.Tensor, noise: Noise) -> gd.Tensor:
        """The scores, from the product of the rows with the first layer's weights."""
        z = product + self.biases[0]
        for layer in self.layers[1:]:
            z = layer(noise.units(self.activation(z)))
        return z
