"""How one machine learns from a batch: contrastive divergence, and the baselines that it is compared with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .machine import Machine
from .units import Exponential, TruncatedExponential

_LEAST_D = 0.2
_AVERAGING = 0.02

Moves = dict[gd.Variable, gd.Tensor]
"""A direction, or a step, for each of some Variables."""


class Settings(NamedTuple):
    """What a step is told. The floats are read at run time, so a schedule costs no compilation."""

    rate: float
    momentum: float
    decay: float
    gibbs_steps: int = 1
    sample_visible: bool = True
    supervised_rate: float = 0.0


def default_rate(machine: Machine) -> float:
    """An unbounded unit overshoots once the rate, times the number of units that it faces, is large."""
    sides = (machine.visible.plain, machine.hidden), (machine.hidden, machine.visible)
    limits = [
        min(0.02, 1 / facing.size) / (4 if isinstance(units, Exponential) else 1)
        for units, facing in sides
        if units.support != (0, 1)
    ]
    # The mean of a truncated exponential unit has a third of the sigmoid's slope.
    return min(limits, default=0.3 if any(isinstance(units, TruncatedExponential) for units, _ in sides) else 0.1)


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


def statistics(machine: Machine, v: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of -sum(share * free energy). The likelihood's is this for the data, less this for the model."""
    a, share = machine.up(v), share[:, None]
    h = machine.hidden.mean(a)
    found = {
        machine.weights: v.T @ (share * h),
        machine.visible_bias: gd.sum(share * v, 0),
        machine.hidden_bias: gd.sum(share * h, 0),
    }
    for side, units in machine.gaussians().items():
        squares = gd.square(v[:, : units.size]) if side == "visible" else h * h + units.variance(a)
        found[units.d] = -2 * units.d * gd.sum(share * squares, 0)
    return found


def descent(loss: gd.Tensor, parameters: Sequence[gd.Variable]) -> Moves:
    return {w: -g for w, g in zip(parameters, gd.gradients(loss, list(parameters)))}


class Head(nn.Module):
    """A linear output layer. `losses(scores, y)` gives the loss of each row."""

    def __init__(self, inputs: int, outputs: int, losses: Callable[[gd.Tensor, gd.Tensor], gd.Tensor]) -> None:
        self.weights = gd.Variable(gd.zeros((inputs, outputs), gd.float32))
        self.bias = gd.Variable(gd.zeros(outputs, gd.float32))
        self.losses = losses

    def forward(self, h: gd.Tensor) -> gd.Tensor:
        return h @ self.weights + self.bias


class Learner(nn.Module):
    """Trains a machine by the rule of a subclass, and with a `head` also to predict a target from its hidden means.

    By itself it has no other rule, which makes it the supervised baseline.
    """

    def __init__(self, machine: Machine, generator: Generator, head: Head | None = None, *more: gd.Variable) -> None:
        self.machine, self.generator, self.head = machine, generator, head
        own = machine.weights, machine.visible_bias, machine.hidden_bias
        self.momentum = Momentum((*own, *more, *(head.parameters() if head else ())))
        self.updates = gd.Variable(0, trainable=False)

    def directions(self, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> tuple[Moves, gd.Tensor | None]:
        """Where the rule would move the parameters, and the loss of each row."""
        return {}, None

    def step(
        self, v: gd.Tensor, share: gd.Tensor, settings: Settings, target: tuple[gd.Tensor, gd.Tensor] | None = None
    ) -> gd.Tensor:
        """One update, and the loss of each row. `target` is y, and 1 or 0 for whether each row's y is known."""
        machine, head = self.machine, self.head
        directions, losses = self.directions(v, share, settings)
        moves = self.moves(directions, settings)
        if head is not None and target is not None:
            errors = target[1] * head.losses(head(machine.hidden.mean(machine.up(v))), target[0])
            losses = errors if losses is None else losses
            inner = machine.weights, machine.hidden_bias
            for w, direction in descent(gd.sum(share * errors), [*inner, *head.parameters()]).items():
                # The head's scores move in proportion to its width.
                damping = max(1, machine.hidden.size / 32) if w is head.weights else 1
                moves[w] = moves.get(w, 0) + settings.supervised_rate / damping * direction
        self.update(moves, settings.momentum, v, share)
        assert losses is not None
        return losses.detach()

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
        self.updates.assign(self.updates + 1)


class ContrastiveDivergence(Learner):
    """CD-k, or with `chains` persistent CD. The loss is the squared error of a reconstruction from sampled units."""

    def __init__(
        self,
        machine: Machine,
        generator: Generator,
        head: Head | None = None,
        learn_variance: bool = False,
        chains: int = 0,
    ) -> None:
        super().__init__(machine, generator, head, *(u.d for u in machine.gaussians().values() if learn_variance))
        self.must_sample = bool(chains or (learn_variance and machine.gaussians()))
        self.chains = gd.Variable(gd.zeros((chains, machine.visible.size), gd.float32), False) if chains else None

    def run_chain(self, v: gd.Tensor, settings: Settings) -> gd.Tensor:
        """Where `gibbs_steps` from `v` lead."""

        def step(v: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
            return self._next_visible(self.machine.sweep(v, self.generator), settings), None

        return gd.scan(step, v, length=settings.gibbs_steps)[0]

    def _next_visible(self, a: gd.Tensor, settings: Settings) -> gd.Tensor:
        units = self.machine.visible
        return units.fantasy(a, self.generator) if settings.sample_visible or self.must_sample else units.mean(a)

    def contrast(
        self, v: gd.Tensor, share: gd.Tensor, settings: Settings, relabel: bool = False
    ) -> tuple[Moves, gd.Tensor, gd.Tensor]:
        """The estimate of the likelihood's gradient, the loss of each row, and the end of the chain."""
        machine, generator = self.machine, self.generator
        a = machine.relabelled_sweep(v, generator) if relabel else machine.sweep(v, generator)
        reconstruction = machine.visible.mean(a)
        if self.chains is None:
            end = self._next_visible(a, settings)
            if settings.gibbs_steps > 1:
                end = self.run_chain(end, settings._replace(gibbs_steps=settings.gibbs_steps - 1))
            end_share = share
        else:
            fresh = machine.visible.sample(gd.broadcast_to(machine.base_bias(), self.chains.shape), generator)
            end = self.run_chain(gd.where(self.updates == 0, fresh, self.chains), settings)
            end_share = gd.broadcast_to(gd.sum(share) / len(end), (len(end),))
            self.chains.assign(end)
        data, model = statistics(machine, v, share), statistics(machine, end, end_share)
        return {w: data[w] - model[w] for w in data}, gd.sum(gd.square(v - reconstruction), 1), end

    def directions(self, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> tuple[Moves, gd.Tensor | None]:
        with gd.no_grad():
            return self.contrast(v, share, settings)[:2]


class TiedAutoencoder(Learner):
    """Descent on -log p(v | the hidden means of v)."""

    def directions(self, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> tuple[Moves, gd.Tensor | None]:
        machine = self.machine
        a = machine.down(machine.hidden.mean(machine.up(v)))
        loss = -gd.sum(share * machine.visible.log_probability(v, a))
        return descent(loss, machine.parameters()), gd.sum(gd.square(v - machine.visible.mean(a)), 1)
