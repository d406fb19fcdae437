"""The learning rules: contrastive divergence, wake and sleep, and the tied autoencoder that they are compared with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .model import Machine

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


class Lesson(NamedTuple):
    """What a rule makes of a batch: where to move, the loss of each row, and where its chain ended."""

    directions: Moves
    losses: gd.Tensor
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

    def __init__(self, machine: Machine, generator: Generator, chains: int = 0, must_sample: bool = False) -> None:
        self.machine, self.generator, self.must_sample = machine, generator, bool(must_sample or chains)
        self.chains = gd.Variable(gd.zeros((chains, machine.visible.size), gd.float32), False) if chains else None
        self.updates = gd.Variable(0, trainable=False)

    def forward(self, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> Lesson:
        """The loss is the squared error of a reconstruction from sampled hidden units."""
        machine, generator = self.machine, self.generator
        with gd.no_grad():
            a = machine.relabelled_sweep(v, generator)
            if self.chains is None:
                end, end_share = self._gibbs(self._visible(a, settings), settings.gibbs_steps - 1, settings), share
            else:
                fresh = machine.visible.sample(gd.broadcast_to(machine.base_bias(), self.chains.shape), generator)
                end = self._gibbs(gd.where(self.updates == 0, fresh, self.chains), settings.gibbs_steps, settings)
                end_share = gd.broadcast_to(gd.sum(share) / len(end), (len(end),))
                self.chains.assign(end)
            self.updates.assign(self.updates + 1)
            data, model = statistics(machine, v, share), statistics(machine, end, end_share)
            return Lesson({w: data[w] - model[w] for w in data}, gd.sum(gd.square(v - machine.visible.mean(a)), 1), end)

    def _gibbs(self, v: gd.Tensor, steps: int, settings: Settings) -> gd.Tensor:
        def step(v: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
            return self._visible(self.machine.sweep(v, self.generator), settings), None

        return gd.scan(step, v, length=steps)[0] if steps else v

    def _visible(self, a: gd.Tensor, settings: Settings) -> gd.Tensor:
        units = self.machine.visible
        return units.fantasy(a, self.generator) if settings.sample_visible or self.must_sample else units.mean(a)


class TiedAutoencoder(nn.Module):
    """Descent on -log p(v | the hidden means of v)."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def forward(self, v: gd.Tensor, share: gd.Tensor, settings: Settings) -> Lesson:
        machine = self.machine
        a = machine.down(machine.hidden.mean(machine.up(v)))
        loss = -gd.sum(share * machine.visible.log_probability(v, a))
        parameters = machine.weights, machine.visible_bias, machine.hidden_bias
        return Lesson(downhill(loss, parameters), gd.sum(gd.square(v - machine.visible.mean(a)), 1))


def wake_rule(machine: Machine, v: gd.Tensor, h: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of sum(share * log p(v | h)) for an untied machine."""
    error = share[:, None] * (v - machine.visible.mean(machine.down(h)))
    return {machine.generative: error.T @ h, machine.visible_bias: gd.sum(error, 0)}


def sleep_rule(machine: Machine, v: gd.Tensor, h: gd.Tensor, share: gd.Tensor) -> Moves:
    """The gradient of sum(share * log q(h | v))."""
    error = share[:, None] * (h - machine.hidden.mean(machine.up(v)))
    return {machine.weights: v.T @ error, machine.hidden_bias: gd.sum(error, 0)}


def downhill(loss: gd.Tensor, parameters: Sequence[gd.Variable]) -> Moves:
    return {w: -g for w, g in zip(parameters, gd.gradients(loss, list(parameters)))}
