"""The multi-layer perceptron. With no hidden layer it is a linear model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import graphdl as gd
from graphdl import nn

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

    def __init__(self, sizes: Sequence[int], activation: str, scale: bool, generator: gd.random.Generator) -> None:
        self.activation = ACTIVATIONS[activation]
        self.scaler = Scaler(sizes[0]) if scale else None
        self.layers = tuple(blank_layer(*shape) for shape in itertools.pairwise(sizes))
        self.weights = tuple(layer.weight for layer in self.layers)
        self.biases = tuple(layer.bias for layer in self.layers)
        if len(self.layers) > 1:  # without hidden layers there is no symmetry to break
            for weight in self.weights:
                nn.init.xavier_uniform_(weight, generator=generator)

    def forward(self, x: Any, noise: Noise = QUIET) -> gd.Tensor:
        first, *upper = self.layers
        z = first(x) if self.scaler is None else self.scaler.product(x, first.weight) + first.bias
        for layer in upper:
            z = layer(noise.units(self.activation(z)))
        return z
