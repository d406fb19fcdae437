"""Training of a whole stack: by wake-sleep, as an autoencoder, or to predict a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import graphdl as gd
from graphdl import nn, optim
from graphdl.random import Generator

from ..base import Scaler
from .learning import ContrastiveDivergence, Head, Momentum, Moves, Settings
from .machine import Machine
from .stack import Stack
from .units import Labelled


def wake_rule(machine: Machine, v: gd.Tensor, h: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of sum(share * log p(v | h)) for an untied machine."""
    error = share[:, None] * (v - machine.visible.mean(machine.down(h)))
    return {machine.generative: error.T @ h, machine.visible_bias: gd.sum(error, 0)}


def sleep_rule(machine: Machine, v: gd.Tensor, h: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of sum(share * log q(h | v))."""
    error = share[:, None] * (h - machine.hidden.mean(machine.up(v)))
    return {machine.weights: v.T @ error, machine.hidden_bias: gd.sum(error, 0)}


class WakeSleep(nn.Module):
    """The up-down algorithm, for a stack whose machines below the top one are untied."""

    def __init__(self, stack: Stack, generator: Generator) -> None:
        self.stack, self.generator = stack, generator
        self.memory = ContrastiveDivergence(stack.top, generator)
        self.momenta = tuple(Momentum(machine.parameters()) for machine in stack.machines[:-1])

    def step(
        self, x: Any, y: gd.Tensor, known: gd.Tensor, share: gd.Tensor, most_share: float, settings: Sequence[Settings]
    ) -> gd.Tensor:
        """One update. The loss is the squared error of the visible means given the first hidden layer's sample."""
        *directed, top = self.stack.machines
        weight = gd.minimum(share, most_share)
        with gd.no_grad():
            wake = [self.stack.scale(x)]
            for machine in directed:
                wake.append(machine.hidden.sample(machine.up(wake[-1]), self.generator))
            shown = top.visible.attach(wake[-1], y) if isinstance(top.visible, Labelled) else wake[-1]
            directions, losses, end = self.memory.contrast(shown, weight, settings[-1], relabel=True)

            h = end[:, : top.visible.plain.size]
            for layer, machine in reversed(list(enumerate(directed))):
                a = machine.down(h)
                v = machine.visible.sample(a, self.generator) if layer else machine.visible.mean(a)
                rules = wake_rule(machine, wake[layer], wake[layer + 1], weight) | sleep_rule(machine, v, h, weight)
                if not layer:
                    losses = gd.sum(gd.square(wake[0] - machine.visible.mean(machine.down(wake[1]))), 1)
                rate, momentum = settings[layer].rate, settings[layer].momentum
                self.momenta[layer].apply_moves({w: rate * g for w, g in rules.items()}, momentum)
                h = v
            self.memory.update(self.memory.moves(directions, settings[-1]), settings[-1].momentum, shown, weight)
            return gd.sum(share * losses)


class Autoencoder(nn.Module):
    """Back-propagation through the means up and down a stack whose machines are all untied."""

    def __init__(self, stack: Stack) -> None:
        self.stack, self.optimizer = stack, optim.Adam(stack.parameters())

    def step(self, x: Any, share: gd.Tensor) -> gd.Tensor:
        """Descends on -log p(x | code), and returns the squared error."""
        stack = self.stack
        v, units, a = stack.scale(x), stack.machines[0].visible, stack.bottom_input(stack.encode(x))
        error = gd.sum(share * gd.sum(gd.square(v - units.mean(a)), 1)).detach()
        (-gd.sum(share * units.log_probability(v, a))).backward()
        self.optimizer.step()
        return error


class Classes(nn.Module):
    def __init__(self, size: int, smoothing: float) -> None:
        self.size, self.smoothing = size, smoothing

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return nn.cross_entropy(scores, y, reduction="none", label_smoothing=self.smoothing)


class Numbers(nn.Module):
    """Real targets, which the network sees standardised."""

    def __init__(self, size: int) -> None:
        self.size, self.scaler = size, Scaler(size, damp_rare=False)

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return gd.mean(gd.square(scores - self.scaler(y)), 1) / 2


class Predictor(nn.Module):
    """The upward means of a stack, and an output layer on top."""

    def __init__(self, stack: Stack, target: Classes | Numbers, generator: Generator) -> None:
        self.stack, self.target, self.generator = stack, target, generator
        self.head = Head(stack.top.hidden.size, target.size, target.losses)

    def weights(self) -> list[gd.Variable]:
        return [*(machine.weights for machine in self.stack.machines), self.head.weights]

    def biases(self) -> list[gd.Variable]:
        return [*(machine.hidden_bias for machine in self.stack.machines), self.head.bias]

    def forward(self, x: Any, dropout: float | None = None) -> gd.Tensor:
        def thinned(h: gd.Tensor) -> gd.Tensor:
            return h if dropout is None else gd.where(self.generator.uniform(h.shape) < dropout, 0, h / (1 - dropout))

        h = thinned(self.stack.means(x, 1))
        for machine in self.stack.machines[1:]:
            h = thinned(machine.hidden.mean(machine.up(h)))
        return self.head(h)

    def losses(self, x: Any, y: gd.Tensor, dropout: float | None = None) -> gd.Tensor:
        return self.target.losses(self(x, dropout), y)


class Backpropagation(nn.Module):
    def __init__(self, predictor: Predictor, optimizer: optim.Optimizer) -> None:
        self.predictor, self.optimizer = predictor, optimizer

    def step(self, x: Any, y: gd.Tensor, share: gd.Tensor, alpha: float | None, dropout: float | None) -> gd.Tensor:
        loss = gd.sum(share * self.predictor.losses(x, y, dropout))
        (loss if alpha is None else loss + nn.l2_penalty(self.predictor.weights(), alpha)).backward()
        self.optimizer.step()
        return loss
