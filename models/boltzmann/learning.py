"""How machines learn: contrastive divergence, greedy training of a stack, and the up-down algorithm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from ..base.descent import Descent, Knobs, Target, blank_layer
from .gaps import gap_inputs
from .model import Machine, Stack
from .units import Labelled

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
    has_gaps: bool = False


class Stage(NamedTuple):
    """The settings of each layer that learns. No row counts for more than `most`, as in a short last batch it would."""

    layers: tuple[Settings, ...]
    most: float


class Lesson(NamedTuple):
    """What a rule makes of a batch: where to move, the loss of each row, and where its chain ended."""

    directions: Moves
    losses: Any = None
    end: Any = None


def statistics(machine: Machine, v: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of -sum(share * free energy). The likelihood's is this for the data, less this for the model."""
    h, share = machine.hidden.mean(machine.up(v)), share[:, None]
    found = {
        machine.weights: v.T @ (share * h),
        machine.visible_bias: gd.sum(share * v, 0),
        machine.hidden_bias: gd.sum(share * h, 0),
    }
    for side, units in machine.gaussians().items():
        energies = units.energy(v[:, : units.size]) if side == "visible" else units.energy(h) + 1 / 2
        found[units.d] = -2 / units.d * gd.sum(share * energies, 0)
    return found


class ContrastiveDivergence(nn.Module):
    """CD-k: the statistics of the data, less those at the end of k Gibbs steps from it.

    With `chains` it is persistent CD, whose chains go on from where the last batch left them.
    """

    _not_averaged = ("chains",)

    def __init__(self, generator: Generator, chains: tuple[int, int] | None = None, must_sample: bool = False) -> None:
        self.generator, self.must_sample = generator, bool(must_sample or chains)
        self.chains = gd.Variable(gd.zeros(chains, gd.float32), trainable=False) if chains else None
        self.updates = gd.Variable(0, trainable=False)

    def forward(self, machine: Machine, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> Lesson:
        units, generator, k = machine.visible, self.generator, settings.gibbs_steps

        def draw(a: gd.Tensor, generator: Generator) -> gd.Tensor:
            return units.fantasy(a, generator) if settings.sample_visible or self.must_sample else units.mean(a)

        with gd.no_grad():
            a = machine.sweep(v, generator)
            if self.chains is None:
                end, end_share = machine.chain(draw(a, generator), k - 1, draw, generator), share
            else:
                fresh = units.sample(gd.broadcast_to(machine.base_bias(), self.chains.shape), generator)
                end = machine.chain(gd.where(self.updates == 0, fresh, self.chains), k, draw, generator)
                end_share = gd.broadcast_to(gd.sum(share) / len(end), (len(end),))
                self.chains.assign(end)
            self.updates.assign(self.updates + 1)
            data, model = statistics(machine, v, share), statistics(machine, end, end_share)
            return Lesson({w: data[w] - model[w] for w in data}, _squared_errors(machine, v, a), end)


def tied_autoencoder(machine: Machine, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> Lesson:
    """A rule to compare contrastive divergence with: descent on -log p(v | the hidden means of v)."""
    a = machine.down(machine.hidden.mean(machine.up(v)))
    loss = -gd.sum(share * machine.visible.log_probability(v, a))
    return Lesson(_downhill(loss, machine.parameters()), _squared_errors(machine, v, a))


class Momentum(nn.Module):
    """step = momentum * step + move, for each of some Variables."""

    def __init__(self, variables: Sequence[gd.Variable]) -> None:
        self.variables = tuple(variables)
        self.steps = tuple(gd.Variable(gd.zeros_like(w), trainable=False) for w in variables)

    def forward(self, moves: Moves, momentum: float) -> None:
        with gd.no_grad():
            for w, step in zip(self.variables, self.steps):
                step.assign(momentum * step + moves.get(w, 0))
                w.assign(w + step)


class Learner(nn.Module):
    """Moves a machine as its `rule` says, with momentum and weight decay.

    With a `target` it also learns to predict that: by its label units, or else by a `head` on its hidden means.
    """

    def __init__(
        self, machine: Machine, rule: Callable[..., Lesson] | None, target: Any = None, learn_variance: bool = False
    ) -> None:
        self.machine, self.rule, self.target = machine, rule, target
        has_head = target is not None and not isinstance(machine.visible, Labelled)
        self.head: Any = blank_layer(machine.hidden.size, target.size) if has_head else None
        self.weights = (*machine.parameters(), *(() if self.head is None else self.head.parameters()))
        self.momentum = Momentum(
            [*self.weights, *(units.d for units in machine.gaussians().values() if learn_variance)]
        )

    def step(self, g: gd.Tensor, share: gd.Tensor, settings: Settings, y: Any = None) -> Lesson:
        """One update on the visible values `g`. A row's `y` that is not known is the class -1, or the number NaN."""
        machine, head, W = self.machine, self.head, self.machine.weights
        v = machine.visible.attach(g, y)
        directions, losses, end = Lesson({}) if self.rule is None else self.rule(machine, v, share, settings)
        moves = {w: settings.rate * (d - settings.decay * w if w is W else d) for w, d in directions.items()}
        if self.target is not None:
            scores = machine.label_scores(g) if head is None else head(machine.hidden.mean(machine.up(v)))
            known = y >= 0 if y.ndim == 1 else ~gd.isnan(y)
            errors = known.reshape(len(y), -1)[:, 0] * self.target.losses(scores, gd.where(known, y, 0))
            losses = errors if losses is None else losses
            for w, d in _downhill(gd.sum(share * errors), self.weights).items():
                # A head's scores move in proportion to its width.
                damping = max(1, machine.hidden.size / 32) if head is not None and w is head.weight else 1
                moves[w] = moves.get(w, 0) + settings.supervised_rate / damping * d
        self.momentum(moves, settings.momentum)
        machine.constrain()
        machine.average.assign(machine.average + _AVERAGING * gd.sum(share[:, None] * (v - machine.average), 0))
        return Lesson(moves, losses.detach(), end)


class Pretraining(nn.Module):
    """Learners for the layers of `stack` from number `first` on. The layers below only pass the data up."""

    def __init__(
        self, stack: Stack, first: int, learners: Sequence[Learner], streams: Sequence[Generator], by_samples: bool
    ) -> None:
        self.stack, self.first, self.by_samples = stack, first, by_samples
        self.learners, self.streams = tuple(learners), tuple(streams)

    def step(self, x: Any, y: Any, share: gd.Tensor, stage: Stage) -> gd.Tensor:
        """One update of each layer from the bottom up, and their summed loss."""
        v, loss, depth, (settings, most) = self.stack.scale.states(x), gd.zeros((), gd.float32), 0, stage
        for layer, (learner, generator, setting) in enumerate(zip(self.learners, self.streams, settings), self.first):
            with gd.no_grad():
                if setting.has_gaps:  # like hidden units, they are drawn given the rest of the row
                    drawn = learner.machine.visible.sample(gap_inputs(learner.machine, v, generator), generator)
                    v = gd.where(gd.isnan(v), drawn, v)
                for below in self.stack.machines[depth:layer]:
                    a = below.up(v)
                    v = below.hidden.sample(a, generator) if self.by_samples else below.hidden.mean(a)
            depth = layer
            loss = loss + gd.sum(share * learner.step(v, gd.minimum(share, most), setting, y).losses)
        return loss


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

    def __init__(self, stack: Stack, target: Target | None, generator: Generator) -> None:
        self.stack, self.generator = stack, generator
        self.memory = Learner(stack.top, ContrastiveDivergence(generator), target)
        self.momenta = tuple(Momentum(machine.parameters()) for machine in stack.machines[:-1])

    def step(self, x: Any, y: Any, share: gd.Tensor, stage: Stage) -> gd.Tensor:
        """One update. The loss is the squared error of the visible means given the first hidden layer's sample."""
        *directed, top = self.stack.machines
        wake, weight, settings = [self.stack.scale.states(x)], gd.minimum(share, stage.most), stage.layers
        for machine in directed:
            wake.append(machine.hidden.sample(machine.up(wake[-1]), self.generator).detach())
        _, losses, end = self.memory.step(wake[-1], weight, settings[-1], y)
        with gd.no_grad():
            h = end[:, : top.visible.plain.size]
            for layer, machine in reversed(list(enumerate(directed))):
                a = machine.down(h)
                v = machine.visible.sample(a, self.generator) if layer else machine.visible.mean(a)
                rules = wake_rule(machine, wake[layer], wake[layer + 1], weight) | sleep_rule(machine, v, h, weight)
                losses = _squared_errors(machine, wake[layer], machine.down(wake[layer + 1]))
                self.momenta[layer]({w: settings[layer].rate * d for w, d in rules.items()}, settings[layer].momentum)
                h = v
            return gd.sum(share * losses)


class Backpropagation(Descent):
    """Its `target(stack, x, share)` needs no `y`. It gives the loss to descend on, and that for the history."""

    def step(self, x: Any, y: gd.Tensor, share: gd.Tensor, knobs: Knobs) -> gd.Tensor:
        loss, shown = self.target(self.network, x, share)
        self.descend(loss, self.penalised, knobs)
        return shown.detach()


def reconstruction_loss(stack: Stack, x: Any, share: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
    """-log p(x | code) by the means up and down an untied stack; and the squared error."""
    v, lowest, a = stack.scale.states(x), stack.machines[0], stack.bottom_input(stack.encode(x))
    return -gd.sum(share * lowest.visible.log_probability(v, a)), gd.sum(share * _squared_errors(lowest, v, a))


def _squared_errors(machine: Machine, v: gd.Tensor, a: gd.Tensor) -> gd.Tensor:
    return gd.sum(gd.square(v - machine.visible.mean(a)), 1)


def _downhill(loss: gd.Tensor, variables: Sequence[gd.Variable]) -> Moves:
    return {w: -slope for w, slope in zip(variables, gd.gradients(loss, list(variables)))}
