"""The distributions of a restricted Boltzmann machine, and of a stack of them: a deep belief network."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .data import InputScale, dense
from .units import MARGIN, Exponential, Gaussian, Labelled, Units

_LARGEST_COUPLING = 0.998
_LEAST_D = 0.2
_SQUARINGS, _NEWTON_STEPS = 8, 3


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
        self.average = gd.Variable(self.resting_mean(), trainable=False)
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

    def base_bias(self) -> gd.Tensor:
        """The biases of independent visible units with about the data's mean, under which no state is too rare."""
        return self.visible.input_for(0.998 * self.average + 0.002 * self.resting_mean())

    def resting_mean(self) -> gd.Tensor:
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

    def chain(self, v: gd.Tensor, steps: int, draw: Callable[..., gd.Tensor], generator: Generator) -> gd.Tensor:
        """Where so many Gibbs steps lead from `v`. `draw(a, generator)` gives the visible values for their input."""

        def step(v: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
            return draw(self.sweep(v, generator), generator), None

        return gd.scan(step, v, length=steps)[0] if steps else v

    def free_energy(self, v: gd.Tensor) -> gd.Tensor:
        """-log p(v) - log Z of each row."""
        own = gd.sum(self.visible.energy(v) - v * self.visible_bias, -1)
        return own - gd.sum(self.hidden.log_partition(self.up(v)), -1)

    def hidden_free_energy(self, h: gd.Tensor) -> gd.Tensor:
        own = gd.sum(self.hidden.energy(h) - h * self.hidden_bias, -1)
        return own - gd.sum(self.visible.log_partition(self.down(h)), -1)

    def label_scores(self, g: gd.Tensor) -> gd.Tensor:
        """log p(g, y) + log Z for each class y, where `g` holds the visible units that are not labels."""
        n = self.visible.plain.size
        own = gd.sum(g * self.visible_bias[:n] - self.visible.plain.energy(g), -1, keepdims=True)
        inputs = self.hidden.limit((g @ self.weights[:n] + self.hidden_bias)[:, None, :] + self.weights[n:])
        return own + self.visible_bias[n:] + gd.sum(self.hidden.log_partition(inputs), -1)

    def constrain(self) -> None:
        """Move to the nearest parameters at which Z is finite. Only unbounded units ever need it."""
        visible, hidden, n = self.visible.plain, self.hidden, self.visible.plain.size
        with gd.no_grad():
            for units in self.gaussians().values():
                units.d.assign(gd.maximum(units.d, _LEAST_D))
            if isinstance(visible, Exponential):
                weights, bias = _kept_negative(self.weights[:n].T, self.visible_bias[:n], hidden)
                assign_first(self.weights, weights.T)
                assign_first(self.visible_bias, bias)
            if isinstance(hidden, Exponential):
                weights, bias = _kept_negative(self.weights, self.hidden_bias, visible)
                self.weights.assign(weights)
                self.hidden_bias.assign(bias)
            if isinstance(visible, Gaussian) and isinstance(hidden, Gaussian):
                coupling = _spectral_bound(self.weights[:n] / (2 * visible.d[:, None] * hidden.d))
                assign_first(self.weights, self.weights[:n] / gd.maximum(coupling / _LARGEST_COUPLING, 1))


class Stack(nn.Module):
    """The top machine is the associative memory. The others infer on the way up and generate on the way down.

    `x` is always a batch of rows as users hold them, dense or sparse.
    """

    def __init__(self, scale: InputScale, machines: Sequence[Machine]) -> None:
        self.scale, self.machines = scale, tuple(machines)

    @property
    def top(self) -> Machine:
        return self.machines[-1]

    def means(self, x: Any, depth: int) -> gd.Tensor:
        """The mean-field values of hidden layer number `depth`, where 0 is the visible layer."""
        first = self.machines[0]
        if not depth or isinstance(first.visible, Labelled):
            g, done = self.scale(x), 0
        else:  # sparse rows stay sparse
            g, done = first.hidden.mean(first.hidden.limit(self.scale.product(x, first.weights) + first.hidden_bias)), 1
        for machine in self.machines[done:depth]:
            if isinstance(machine.visible, Labelled):
                g = gd.concat([g, gd.softmax(machine.label_scores(g), 1)], axis=1)
            g = machine.hidden.mean(machine.up(g))
        return g

    def encode(self, x: Any) -> gd.Tensor:
        return self.means(x, len(self.machines))

    def bottom_input(self, g: gd.Tensor, generator: Generator | None = None) -> gd.Tensor:
        """The input of the visible units, from the top layer's values `g`; by means unless a generator is given."""
        for machine in reversed(self.machines[1:]):
            a, units = machine.down(g)[:, : machine.visible.plain.size], machine.visible.plain
            g = units.mean(a) if generator is None else units.sample(a, generator)
        return self.machines[0].down(g)[:, : self.machines[0].visible.plain.size]

    def decode(self, code: gd.Tensor) -> gd.Tensor:
        return self.scale.inverse(self.machines[0].visible.plain.mean(self.bottom_input(code.astype(gd.float32))))

    def reconstruct(self, x: Any) -> gd.Tensor:
        return self.decode(self.encode(x))

    def squared_errors(self, x: Any) -> gd.Tensor:
        return gd.sum(gd.square(dense(x) - self.reconstruct(x)), 1)

    def label_log_probabilities(self, x: Any) -> gd.Tensor:
        return gd.log_softmax(self.top.label_scores(self.means(x, len(self.machines) - 1)).astype(gd.float64), 1)

    def generate(self, labels: gd.Tensor, steps: int, mean: bool, generator: Generator) -> gd.Tensor:
        """A row from a chain of its own for each of `labels`, where -1 leaves the class free."""
        top, lowest = self.top, self.machines[0].visible.plain

        def draw(a: gd.Tensor, generator: Generator) -> gd.Tensor:
            v = top.visible.sample(a, generator)
            return gd.where(labels[:, None] < 0, v, top.visible.attach(v[:, : top.visible.plain.size], labels))

        start = draw(gd.broadcast_to(top.base_bias(), (len(labels), top.visible.size)), generator)
        v = top.chain(start, steps - 1, draw, generator)
        a = self.bottom_input(top.hidden.sample(top.up(v), generator), generator)
        return self.scale.as_data(lowest.mean(a) if mean else lowest.sample(a, generator))

    def log_weight(self, x: Any, generator: Generator | None = None) -> gd.Tensor:
        """log p(x, g) - log q(g | x) + log Z in float64, for one draw g of all hidden layers but the top one.

        Its expectation, less log Z, is a lower bound on log p(x); for one machine it is log p(x) itself.
        """
        g, total = self.scale.states(x).astype(gd.float64), self.scale.log_jacobian()
        for machine in self.machines[:-1]:
            assert generator is not None
            a = machine.up(g)
            h = machine.hidden.sample(a, generator)
            total = total + machine.visible.log_probability(g, machine.down(h)) - machine.hidden.log_probability(h, a)
            g = h
        labelled = isinstance(self.top.visible, Labelled)
        total = total + (gd.logsumexp(self.top.label_scores(g), 1) if labelled else -self.top.free_energy(g))
        return gd.where(self.scale.is_supported(x), total, -float("inf"))


def assign_first(w: gd.Variable, rows: gd.Tensor) -> None:
    """Replace as many rows of `w` as there are `rows`."""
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
