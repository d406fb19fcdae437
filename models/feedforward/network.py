"""The mathematics of the feed-forward estimators: layers, losses, penalties and one training step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import graphdl as gd
from graphdl import nn, optim

from ..base import Scaler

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

OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], float]] = {
    "adam": (optim.Adam, 0.01),
    "sgd": (optim.SGD, 0.1),
    "momentum": (functools.partial(optim.SGD, momentum=0.9), 0.03),
    "nesterov": (functools.partial(optim.SGD, momentum=0.9, nesterov=True), 0.03),
    "adagrad": (optim.Adagrad, 0.05),
    "adadelta": (optim.Adadelta, 1.0),
    "rmsprop": (optim.RMSprop, 0.005),
}
"""Each optimiser, and the rate that `learning_rate="auto"` gives it on a narrow network."""

_CLASS_LOSSES: dict[str, tuple[Callable[..., gd.Tensor], Callable[..., gd.Tensor]]] = {
    "logistic": (nn.binary_cross_entropy_with_logits, nn.cross_entropy),
    "hinge": (nn.hinge_loss, nn.hinge_loss),
    "perceptron": (nn.perceptron_loss, nn.perceptron_loss),
}
_SLOPE_MEMORY = 100


class Network(nn.Module):
    """Dense layers of the given `sizes`, from the columns of the input to the scores."""

    def __init__(self, sizes: Sequence[int], activation: str, scale: bool, generator: gd.random.Generator) -> None:
        self.activation, self.generator = ACTIVATIONS[activation], generator
        self.scaler = Scaler(sizes[0]) if scale else None
        self.weights = tuple(gd.Variable(gd.zeros(shape, gd.float32)) for shape in itertools.pairwise(sizes))
        self.biases = tuple(gd.Variable(gd.zeros(size, gd.float32)) for size in sizes[1:])
        if len(self.weights) > 1:  # without hidden layers there is no symmetry to break
            for weight in self.weights:
                nn.init.xavier_uniform_(weight, generator=generator)

    def forward(self, x: Any, dropout: float | None = None) -> gd.Tensor:
        first = self.weights[0]
        z = (x.astype(first.dtype) @ first if self.scaler is None else self.scaler.product(x, first)) + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:]):
            h = self.activation(z)
            if dropout is not None:
                h = nn.dropout(h, dropout, generator=self.generator)
            z = h @ weight + bias
        return z


class Learner(nn.Module):
    """A network with its loss and optimiser. Numbers that a grid search may vary are arguments of `step`."""

    def __init__(self, network: Network, loss: str, optimizer: str, lasso: bool) -> None:
        self.network, self.loss = network, loss
        self.optimizer = OPTIMIZERS[optimizer][0](network.weights + network.biases)
        self.targets = Scaler(len(network.biases[-1]), damp_rare=False) if loss == "squared" else None
        self.lasso = Lasso(network.weights) if lasso else None

    def losses(self, scores: Any, y: Any) -> gd.Tensor:
        """The loss of each row. Two classes share one score, which is positive for the second."""
        if self.targets is not None:
            return gd.mean(nn.mse_loss(scores, self.targets(y), reduction="none"), 1) / 2
        one_score, several = _CLASS_LOSSES[self.loss]
        if scores.shape[1] == 1:
            return one_score(scores[:, 0], y.astype(scores.dtype), reduction="none")
        return several(scores, y, reduction="none")

    def step(self, x: Any, y: Any, share: gd.Tensor, l1: float, l2: float, dropout: float | None) -> gd.Tensor:
        """One update on a batch. It returns the loss without the penalty, whose value nothing needs."""
        weights = self.network.weights
        loss = gd.sum(share * self.losses(self.network(x, dropout), y))
        (loss + nn.l2_penalty(weights, l2)).backward()
        if self.lasso is None:
            self.optimizer.step()
        else:
            with gd.no_grad():
                self.lasso.step(self.optimizer, weights, l1)
        return loss


class Lasso(nn.Module):
    """An L1 penalty that gives exact zeros under any optimiser.

    A proximal step needs each weight's step size, which adaptive optimisers hide, and batch noise undoes its zeros.
    Here the penalty adds its subgradient, and a weight that reaches 0 stays there while 0 is optimal: while the
    slope of the rest of the loss, averaged over recent batches, is no steeper than the penalty.
    """

    def __init__(self, weights: Sequence[gd.Variable]) -> None:
        self.steps = gd.Variable(0, trainable=False)
        self.slopes = tuple(gd.Variable(gd.zeros_like(w), trainable=False) for w in weights)

    def step(self, optimizer: optim.Optimizer, weights: Sequence[gd.Variable], strength: float) -> None:
        self.steps.assign(self.steps + 1)
        rate = gd.astype(1 / gd.minimum(self.steps, _SLOPE_MEMORY), gd.float32)
        signs = [gd.sign(w) for w in weights]
        for w, slope, sign in zip(weights, self.slopes, signs):
            slope.assign(slope + rate * (w.grad - slope))
            w.grad = w.grad + strength * sign
        optimizer.step()
        for w, slope, sign in zip(weights, self.slopes, signs):
            w.assign(gd.where((w * sign <= 0) & (gd.abs(slope) < strength), 0, w))
