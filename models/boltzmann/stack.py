"""Stack: machines on top of one another, with the scaling of the input. An RBM is a stack of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .data import InputScale, dense
from .model import Machine
from .units import Labelled


class Stack(nn.Module):
    """The top machine is the associative memory. The others infer on the way up and generate on the way down.

    `x` is always a batch of rows as users hold them, dense or sparse.
    """

    def __init__(self, scale: InputScale, machines: Sequence[Machine]) -> None:
        self.scale, self.machines = scale, tuple(machines)

    @property
    def top(self) -> Machine:
        return self.machines[-1]

    def state(self) -> dict[str, Any]:
        return {"input_scaler": self.scale, "layers": [machine.state() for machine in self.machines]}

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

        def sample(a: gd.Tensor) -> gd.Tensor:
            v = top.visible.sample(a, generator)
            if isinstance(top.visible, Labelled):
                return gd.where(labels[:, None] < 0, v, top.visible.attach(v[:, : top.visible.plain.size], labels))
            return v

        start = gd.broadcast_to(top.base_bias(), (len(labels), top.visible.size))
        v, _ = gd.scan(lambda v, _: (sample(top.sweep(v, generator)), None), sample(start), length=steps - 1)
        a = self.bottom_input(top.hidden.sample(top.up(v), generator), generator)
        return self.scale.inverse(lowest.mean(a) if mean else lowest.sample(a, generator))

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
