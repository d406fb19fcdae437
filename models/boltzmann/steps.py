"""The compiled steps that apply the learning rules to a machine or a whole stack, and the network for fine-tuning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import graphdl as gd
from graphdl import nn, optim
from graphdl.random import Generator

from ..base.descent import QUIET, Noise, Target, blank_layer
from .gaps import gap_inputs
from .learning import ContrastiveDivergence, Moves, Settings, downhill, sleep_rule, wake_rule
from .model import Machine
from .stack import Stack
from .units import Labelled

_LEAST_D = 0.2
_AVERAGING = 0.02


class Momentum(nn.Module):
    """step = momentum * step + move, for each of some Variables."""

    def __init__(self, parameters: Sequence[gd.Variable]) -> None:
        self.variables = tuple(parameters)
        self.steps = tuple(gd.Variable(gd.zeros_like(w), trainable=False) for w in parameters)

    def apply_moves(self, moves: Moves, momentum: float) -> None:
        with gd.no_grad():
            for w, step in zip(self.variables, self.steps):
                step.assign(momentum * step + moves.get(w, 0))
                w.assign(w + step)


class Learner(nn.Module):
    """Moves a machine as its `rule` says, and with a `target` also to predict that from its hidden means."""

    def __init__(
        self,
        machine: Machine,
        rule: nn.Module | None,
        generator: Generator,
        learn_variance: bool = False,
        target: Target | None = None,
    ) -> None:
        self.machine, self.rule, self.generator, self.target = machine, rule, generator, target
        self.head: Any = None if target is None else blank_layer(machine.hidden.size, target.size)
        moved = [machine.weights, machine.visible_bias, machine.hidden_bias]
        moved += [units.d for units in machine.gaussians().values() if learn_variance]
        self.momentum = Momentum(moved + ([] if self.head is None else self.head.parameters()))

    def step(self, v: gd.Tensor, share: gd.Tensor, settings: Settings, y: Any = None, known: Any = None) -> gd.Tensor:
        """One update, and the loss of each row. `known` is 1 or 0 for whether each row's `y` is known."""
        machine, head = self.machine, self.head
        if settings.has_gaps:  # like hidden units, they are drawn given the rest of the row
            with gd.no_grad():
                drawn = machine.visible.sample(gap_inputs(machine, v, self.generator), self.generator)
            v = gd.where(gd.isnan(v), drawn, v)
        directions, losses, _ = ({}, None, None) if self.rule is None else self.rule(v, share, settings)
        moves = self.moves(directions, settings)
        if self.target is not None:
            errors = known * self.target.losses(head(machine.hidden.mean(machine.up(v))), y)
            losses = errors if losses is None else losses
            supervised = machine.weights, machine.hidden_bias, head.weight, head.bias
            for w, direction in downhill(gd.sum(share * errors), supervised).items():
                # The head's scores move in proportion to its width.
                damping = max(1, machine.hidden.size / 32) if w is head.weight else 1
                moves[w] = moves.get(w, 0) + settings.supervised_rate / damping * direction
        self.update(moves, settings.momentum, v, share)
        return gd.asarray(losses).detach()

    def moves(self, directions: Moves, settings: Settings) -> Moves:
        weights = self.machine.weights
        return {w: settings.rate * (g - settings.decay * w if w is weights else g) for w, g in directions.items()}

    def update(self, moves: Moves, momentum: float, v: gd.Tensor, share: gd.Tensor) -> None:
        machine = self.machine
        self.momentum.apply_moves(moves, momentum)
        for units in machine.gaussians().values():
            units.d.assign(gd.maximum(units.d, _LEAST_D))
        machine.constrain()
        machine.average.assign(machine.average + _AVERAGING * gd.sum(share[:, None] * (v - machine.average), 0))


class Pretraining(nn.Module):
    """Learners for the layers of `stack` from number `first` on. The layers below only pass the data up."""

    def __init__(self, stack: Stack, first: int, learners: Sequence[Learner], by_samples: bool = False) -> None:
        self.stack, self.first, self.learners, self.by_samples = stack, first, tuple(learners), by_samples

    def step(
        self, x: Any, y: gd.Tensor, known: gd.Tensor, share: gd.Tensor, most_share: float, settings: Sequence[Settings]
    ) -> gd.Tensor:
        """One update of each layer from the bottom up, and their summed loss."""
        v, loss, depth = self.stack.scale.states(x), gd.zeros((), gd.float32), 0
        for layer, (learner, setting) in enumerate(zip(self.learners, settings), self.first):
            with gd.no_grad():
                for below in self.stack.machines[depth:layer]:
                    a = below.up(v)
                    v = below.hidden.sample(a, learner.generator) if self.by_samples else below.hidden.mean(a)
            depth, units = layer, learner.machine.visible
            shown = units.attach(v, y) if isinstance(units, Labelled) else v
            # The few rows of an epoch's last batch count for no more than any others.
            losses = learner.step(shown, gd.minimum(share, most_share), setting, y, known)
            loss = loss + gd.sum(share * losses)
        return loss


class WakeSleep(nn.Module):
    """The up-down algorithm, for a stack whose machines below the top one are untied."""

    def __init__(self, stack: Stack, generator: Generator) -> None:
        self.stack, self.generator = stack, generator
        self.contrast = ContrastiveDivergence(stack.top, generator)
        self.memory = Learner(stack.top, self.contrast, generator)
        self.momenta = tuple(Momentum(machine.parameters()) for machine in stack.machines[:-1])

    def step(
        self, x: Any, y: gd.Tensor, known: gd.Tensor, share: gd.Tensor, most_share: float, settings: Sequence[Settings]
    ) -> gd.Tensor:
        """One update. The loss is the squared error of the visible means given the first hidden layer's sample."""
        *directed, top = self.stack.machines
        weight = gd.minimum(share, most_share)
        with gd.no_grad():
            wake = [self.stack.scale.states(x)]
            for machine in directed:
                wake.append(machine.hidden.sample(machine.up(wake[-1]), self.generator))
            shown = top.visible.attach(wake[-1], y) if isinstance(top.visible, Labelled) else wake[-1]
            directions, losses, end = self.contrast(shown, weight, settings[-1])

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
        v, units, a = stack.scale.states(x), stack.machines[0].visible, stack.bottom_input(stack.encode(x))
        error = gd.sum(share * gd.sum(gd.square(v - units.mean(a)), 1)).detach()
        (-gd.sum(share * units.log_probability(v, a))).backward()
        self.optimizer.step()
        return error


class Network(nn.Module):
    """The upward means of a stack, and an output layer on top."""

    def __init__(self, stack: Stack, outputs: int) -> None:
        self.stack, self.scaler, self.head = stack, stack.scale, blank_layer(stack.top.hidden.size, outputs)
        self.weights = (*(machine.weights for machine in stack.machines), self.head.weight)
        self.biases = (*(machine.hidden_bias for machine in stack.machines), self.head.bias)

    def forward(self, x: Any, noise: Noise = QUIET) -> gd.Tensor:
        h = noise.units(self.stack.means(x, 1))
        for machine in self.stack.machines[1:]:
            h = noise.units(machine.hidden.mean(machine.up(h)))
        return self.head(h)
