"""One step of supervised learning, for any network: the kinds of target, the penalties and the optimisers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn, optim
from graphdl.random import Generator

from .scaling import Scaler

OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], float]] = {
    "adam": (optim.Adam, 0.01),
    "sgd": (optim.SGD, 0.1),
    "momentum": (functools.partial(optim.SGD, momentum=0.9), 0.03),
    "nesterov": (functools.partial(optim.SGD, momentum=0.9, nesterov=True), 0.03),
    "adagrad": (optim.Adagrad, 0.05),
    "adadelta": (optim.Adadelta, 1.0),
    "rmsprop": (optim.RMSprop, 0.005),
}
"""Each optimiser, and the rate that suits it on a narrow network."""

_MARGIN_LOSSES = {"hinge": nn.hinge_loss, "perceptron": nn.perceptron_loss}


def suited_rate(optimizer: str, widest: float) -> float:
    """A step moves a unit's input in proportion to its number of weights."""
    return OPTIMIZERS[optimizer][1] / min(max(widest / 100, 1), 10)


def blank_layer(inputs: int, outputs: int) -> nn.Linear:
    """A layer of zeros, which takes nothing from any random stream in use."""
    layer = nn.Linear(inputs, outputs, generator=Generator(0))
    for w in layer.parameters():
        nn.init.zeros_(w)
    return layer


class Classes(nn.Module):
    """Targets that are positions of classes. If `size` is 1, two classes share a score, positive for the second."""

    def __init__(self, size: int, loss: str = "logistic", smoothing: float = 0.0) -> None:
        self.size, self.loss, self.smoothing = size, loss, smoothing

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        """The loss of each row."""
        if self.size == 1:
            return self.binary_losses(scores[:, 0], y)
        if self.loss == "logistic":
            return nn.cross_entropy(scores, y, reduction="none", label_smoothing=self.smoothing)
        return _MARGIN_LOSSES[self.loss](scores, y, reduction="none")

    def binary_losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = _MARGIN_LOSSES.get(self.loss, nn.binary_cross_entropy_with_logits)
        return loss(scores, y.astype(scores.dtype), reduction="none")

    def by_class(self, scores: Any) -> gd.Tensor:
        return gd.pad(scores, ((0, 0), (1, 0))) if self.size == 1 else gd.asarray(scores)

    def answer(self, scores: Any) -> gd.Tensor:
        """The probabilities; for a loss that has none, the best class."""
        scores = self.by_class(scores)
        return gd.softmax(scores, axis=1) if self.loss == "logistic" else gd.argmax(scores, 1)

    def log_probabilities(self, scores: Any) -> gd.Tensor:
        return gd.log_softmax(self.by_class(scores), axis=1)

    def loss_of_guessing(self) -> float:
        return {"logistic": np.log(max(self.size, 2)), "hinge": 1.0}.get(self.loss, np.inf)


class Numbers(nn.Module):
    """Rows of `size` real targets, which the network sees standardised."""

    def __init__(self, size: int) -> None:
        self.size, self.scaler = size, Scaler(size, damp_rare=False)

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return gd.mean(gd.square(scores - self.scaler(y)), 1) / 2

    def answer(self, scores: Any) -> gd.Tensor:
        """The values in their own units."""
        values = self.scaler.inverse(scores)
        return values[:, 0] if self.size == 1 else values

    def loss_of_guessing(self) -> float:
        return 0.5


Target = Classes | Numbers


class Noise(NamedTuple):
    """The dropout of one training step. The default is none."""

    generator: Any = None
    dropout: float | None = None
    word_dropout: float | None = None

    def units(self, x: gd.Tensor) -> gd.Tensor:
        return x if self.dropout is None else nn.dropout(x, self.dropout, generator=self.generator)

    def words(self, ids: gd.Tensor) -> gd.Tensor:
        """Some words made unknown, so that the model learns what to do with those that really are."""
        if self.word_dropout is None:
            return ids
        return gd.where(self.generator.uniform(ids.shape) < self.word_dropout, 0, ids)


QUIET = Noise()


class Knobs(NamedTuple):
    """The numbers of a step. They are read at run time, so a schedule or a grid search costs no compilation."""

    rate: float
    l1: float = 0.0
    l2: float = 0.0
    dropout: float | None = None
    word_dropout: float | None = None


class Descent(nn.Module):
    """Gradient descent on the `target`'s loss of `network(x, noise)`, with penalties on the `penalised` weights."""

    def __init__(
        self,
        network: nn.Module,
        target: Target,
        optimizer: optim.Optimizer,
        generator: Generator,
        penalised: Sequence[gd.Variable] = (),
        max_norm: float | None = None,
    ) -> None:
        self.network, self.target, self.optimizer, self.generator = network, target, optimizer, generator
        self.penalised, self.max_norm = tuple(penalised), max_norm

    def step(self, x: Any, y: gd.Tensor, share: gd.Tensor, knobs: Knobs) -> gd.Tensor:
        """One update on a batch. It returns the loss without the penalty, whose value nothing needs."""
        scores, penalised = self.forward(x, Noise(self.generator, knobs.dropout, knobs.word_dropout))
        loss = gd.sum(share * self.target.losses(scores, y))
        self.descend(loss, penalised, knobs)
        return loss

    def descend(self, loss: gd.Tensor, penalised: Sequence[gd.Tensor], knobs: Knobs) -> None:
        (loss + nn.l2_penalty(penalised, knobs.l2) if penalised else loss).backward()
        self.update(knobs)

    def forward(self, x: Any, noise: Noise) -> tuple[gd.Tensor, Sequence[gd.Tensor]]:
        """The scores, and the weights that this step penalises."""
        return self.network(x, noise), self.penalised

    def update(self, knobs: Knobs) -> None:
        if self.max_norm:
            optim.clip_grad_norm_(self.network.parameters(), self.max_norm)
        self.optimizer.lr = knobs.rate
        self.optimizer.step()
