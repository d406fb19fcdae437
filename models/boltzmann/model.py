"""Machine: the parameters and the distribution of one restricted Boltzmann machine."""

from __future__ import annotations

import copy
import math
from typing import Any

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .units import MARGIN, Exponential, Gaussian, Labelled, Units

_LARGEST_COUPLING = 0.998
_SQUARINGS = 8
_NEWTON_STEPS = 3


class Machine(nn.Module):
    """p(v, h) is proportional to exp(v W h + v b + h c - energy(v) - energy(h))."""

    def __init__(self, visible: Units, hidden: Units, dtype: Any = gd.float32) -> None:
        if all(isinstance(visible.plain, kind) or isinstance(hidden, kind) for kind in (Exponential, Gaussian)):
            raise ValueError(
                f"{visible.plain.name} units cannot face {hidden.name} units, since no such distribution exists; "
                "make one of the two layers 'binary' or 'truncated_exponential'"
            )
        self.visible, self.hidden = visible, hidden
        self.weights = gd.Variable(gd.zeros((visible.size, hidden.size), dtype))
        self.visible_bias = gd.Variable(gd.full((visible.size,), visible.plain.rest, dtype=dtype))
        self.hidden_bias = gd.Variable(gd.full((hidden.size,), hidden.rest, dtype=dtype))
        self.generative = self.weights
        """The downward weights: a Variable of their own once the machine is untied."""
        self.average = gd.Variable(self._resting_mean(), trainable=False)
        """A running mean of the data, from which chains start."""

    def state(self) -> dict[str, gd.Variable]:
        state = {name: getattr(self, name) for name in ("weights", "visible_bias", "hidden_bias", "average")}
        state |= {f"{side}_d": units.d for side, units in self.gaussians().items()}
        return state | ({} if self.generative is self.weights else {"generative": self.generative})

    def gaussians(self) -> dict[str, Gaussian]:
        sides = {"visible": self.visible.plain, "hidden": self.hidden}
        return {side: units for side, units in sides.items() if isinstance(units, Gaussian)}

    def untied(self) -> Machine:
        """A pair of directed layers that takes over this machine's Variables."""
        pair = copy.copy(self)
        pair.generative = gd.Variable(self.generative.detach())
        return pair

    def copy_upward(self, source: Machine) -> None:
        """Take on the way from the visible to the hidden units of `source`. Its labels count with their mean."""
        n = self.visible.size
        theirs = {name: gd.tensor(w.numpy()) for name, w in source.state().items()}  # it may be on another device
        self.weights.assign(theirs["weights"][:n])
        self.hidden_bias.assign(theirs["hidden_bias"] + theirs["average"][n:] @ theirs["weights"][n:])
        for side, units in self.gaussians().items():
            units.d.assign(theirs[f"{side}_d"])

    def mirror(self, below: Machine) -> None:
        """Become `below` upside down, which leaves the distribution of the layer between the two as it was.

        Extra hidden units and label units keep a tenth of their weights: with none, the extra ones would stay alike.
        """
        n, m = below.hidden.size, below.visible.size
        with gd.no_grad():
            self.weights.assign((self.weights / 10).at[:n, :m].set(below.weights.T))
            _assign_first(self.visible_bias, below.hidden_bias)
            _assign_first(self.hidden_bias, below.visible_bias)
            for side, units in self.gaussians().items():
                _assign_first(units.d, below.gaussians()["hidden" if side == "visible" else "visible"].d)
        self.constrain()

    def randomize(self, generator: Generator) -> None:
        bounded = self.visible.plain.support == self.hidden.support == (0, 1)
        spread = 0.1 if bounded else min(0.1, 0.3 / math.sqrt(max(self.weights.shape)))
        self.weights.assign(generator.normal(self.weights.shape, 0, spread, dtype=self.weights.dtype))
        self.constrain()

    def center_on(self, mean: gd.Tensor, rows: int) -> None:
        """Give the visible biases the data's mean, or the hidden units would all have to learn it."""
        self.average.assign(gd.astype((rows * mean + self._resting_mean()) / (rows + 1), self.average.dtype))
        self.visible_bias.assign(self.visible.input_for(self.average))
        self.constrain()

    def base_bias(self) -> gd.Tensor:
        """The biases of independent visible units with about the data's mean, under which no state is too rare."""
        return self.visible.input_for(0.998 * self.average + 0.002 * self._resting_mean())

    def _resting_mean(self) -> gd.Tensor:
        return self.visible.mean(gd.full_like(self.visible_bias, self.visible.plain.rest))

    def up(self, v: gd.Tensor) -> gd.Tensor:
        """The input of the hidden units."""
        return self.hidden.limit(v @ self.weights + self.hidden_bias)

    def down(self, h: gd.Tensor) -> gd.Tensor:
        """The input of the visible units."""
        return self.visible.limit(h @ self.generative.T + self.visible_bias)

    def sweep(self, v: gd.Tensor, generator: Generator) -> gd.Tensor:
        """The input of the visible units after the hidden ones are sampled from `v`."""
        return self.down(self.hidden.sample(self.up(v), generator))

    def relabelled_sweep(self, v: gd.Tensor, generator: Generator) -> gd.Tensor:
        """`sweep`, after any label is drawn anew given the other visible units. That too is a Gibbs step.

        The hidden units would hand the label straight back, and a short chain would learn nothing from a wrong guess.
        """
        if not isinstance(self.visible, Labelled):
            return self.sweep(v, generator)
        n = self.visible.plain.size
        unlabelled = self.up(v) - v[:, n:] @ self.weights[n:]
        logits = self._label_logits(unlabelled)
        labels = generator.categorical(gd.where(gd.isfinite(logits), logits, 0))  # training reports a divergence
        a = unlabelled + self.weights[n:][labels]
        return self.down(self.hidden.sample(self.hidden.limit(a), generator))

    def free_energy(self, v: gd.Tensor) -> gd.Tensor:
        """-log p(v) - log Z of each row."""
        own = gd.sum(self.visible.energy(v) - v * self.visible_bias, -1)
        return own - gd.sum(self.hidden.log_partition(self.up(v)), -1)

    def hidden_free_energy(self, h: gd.Tensor) -> gd.Tensor:
        own = gd.sum(self.hidden.energy(h) - h * self.hidden_bias, -1)
        return own - gd.sum(self.visible.log_partition(self.down(h)), -1)

    def label_scores(self, g: gd.Tensor) -> gd.Tensor:
        """log p(g, y) + log Z for each class y, where `g` holds the visible units that are not labels."""
        assert isinstance(self.visible, Labelled)
        n = self.visible.plain.size
        own = gd.sum(g * self.visible_bias[:n] - self.visible.plain.energy(g), -1, keepdims=True)
        return own + self._label_logits(g @ self.weights[:n] + self.hidden_bias)

    def _label_logits(self, unlabelled: gd.Tensor) -> gd.Tensor:
        """The terms of `label_scores` that depend on the class, from the hidden units' input without a label."""
        n = self.visible.plain.size
        inputs = self.hidden.limit(unlabelled[:, None, :] + self.weights[n:])
        return self.visible_bias[n:] + gd.sum(self.hidden.log_partition(inputs), -1)

    def constrain(self) -> None:
        """Move to the nearest parameters at which Z is finite. Only unbounded units ever need it."""
        visible, hidden, n = self.visible.plain, self.hidden, self.visible.plain.size
        with gd.no_grad():
            if isinstance(visible, Exponential):
                weights, bias = _kept_negative(self.weights[:n].T, self.visible_bias[:n], hidden)
                _assign_first(self.weights, weights.T)
                _assign_first(self.visible_bias, bias)
            if isinstance(hidden, Exponential):
                weights, bias = _kept_negative(self.weights, self.hidden_bias, visible)
                self.weights.assign(weights)
                self.hidden_bias.assign(bias)
            if isinstance(visible, Gaussian) and isinstance(hidden, Gaussian):
                coupling = _spectral_bound(self.weights[:n] / (2 * visible.d[:, None] * hidden.d))
                _assign_first(self.weights, self.weights[:n] / gd.maximum(coupling / _LARGEST_COUPLING, 1))


def _assign_first(w: gd.Variable, rows: gd.Tensor) -> None:
    w.assign(rows if len(rows) == len(w) else gd.concat([rows, w[len(rows) :]]))


def _kept_negative(weights: gd.Tensor, bias: gd.Tensor, facing: Units) -> tuple[gd.Tensor, gd.Tensor]:
    """Weights (a column for each exponential unit) and biases with which no state of `facing` lifts an input to 0."""
    if isinstance(facing, Exponential):
        return gd.minimum(weights, 0), gd.minimum(bias, -MARGIN)
    # A projection takes as much off each positive weight as off the bias. If the bias alone gave way, every
    # rise in a weight would lower the unit's mean, against the gradient that asked for it.
    for _ in range(_NEWTON_STEPS):
        excess = gd.maximum(bias + gd.sum(gd.maximum(weights, 0), 0) + MARGIN, 0)
        cut = excess / (1 + gd.sum(gd.astype(weights > 0, bias.dtype), 0))
        weights, bias = weights - gd.clip(weights, 0, cut), bias - cut
    return weights, gd.minimum(bias, -MARGIN - gd.sum(gd.maximum(weights, 0), 0))


def _spectral_bound(matrix: gd.Tensor) -> gd.Tensor:
    """A close upper bound on the largest singular value, from a high power. Power iteration would give a lower one."""
    power = matrix.T @ matrix if len(matrix) > matrix.shape[1] else matrix @ matrix.T
    logarithm: Any = 0
    for i in range(_SQUARINGS + 1):
        norm = gd.sqrt(gd.sum(power * power)) + 1e-20
        logarithm = logarithm + gd.log(norm) / 2 ** (i + 1)
        power = (power / norm) @ (power / norm)
    return gd.exp(logarithm)
