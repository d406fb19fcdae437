"""The weights from which a machine starts: random ones, those of another machine, or biases that suit the data."""

from __future__ import annotations

import math

import numpy as np
from scipy import sparse

import graphdl as gd
from graphdl.random import Generator

from ..base import Rows, map_rows, spaced_rows
from ..base.blocks import Data
from .data import column_means
from .model import Machine, Stack, assign_first
from .units import Binary, Labelled

_ROWS_FOR_MEAN, _ROWS_FOR_SPREAD, _LEAST_SPREAD = 1024, 256, 0.1
_MOST_ON = 50


def randomize(machine: Machine, generator: Generator, spread: float | None = None) -> None:
    bounded = machine.visible.plain.support == machine.hidden.support == (0, 1)
    spread = spread or (0.1 if bounded else min(0.1, 0.3 / math.sqrt(max(machine.weights.shape))))
    machine.weights.assign(generator.normal(machine.weights.shape, 0, spread, dtype=machine.weights.dtype))
    if isinstance(machine.visible, Labelled) and isinstance(machine.hidden, Binary):
        # Units that are seldom on each stand for few classes, and a wide layer of them does not overshoot.
        on = gd.full_like(machine.hidden_bias, min(0.5, _MOST_ON / machine.hidden.size))
        machine.hidden_bias.assign(machine.hidden.input_for(on))
    machine.constrain()


def center(stack: Stack, layer: int, data: Data) -> None:
    """Give the visible biases of a layer the mean of what it will see, or all its hidden units would learn it."""
    X, y, machine = data.sample.X, data.sample.y, stack.machines[layer]
    rows = spaced_rows(np.arange(len(y)), _ROWS_FOR_MEAN if layer else len(y))
    with gd.no_grad():
        if layer:
            mean = gd.mean(map_rows(gd.compile(lambda x: stack.means(x, layer)), X, rows=rows), 0)
        else:
            mean = stack.scale(column_means(X))
        if isinstance(machine.visible, Labelled):
            mean = gd.concat([mean, (np.bincount(y, minlength=machine.visible.classes) / len(y)).astype(np.float32)])
        machine.average.assign((len(rows) * mean + machine.resting_mean()) / (len(rows) + 1))
        machine.visible_bias.assign(machine.visible.input_for(machine.average))
        machine.constrain()


def mirror(machine: Machine, below: Machine) -> None:
    """Make `machine` into `below` upside down, which leaves the distribution of the layer between them as it was.

    Extra hidden units and label units keep a tenth of their weights: with none, the extra ones would stay alike.
    """
    with gd.no_grad():
        machine.weights.assign(
            (machine.weights / 10).at[: below.hidden.size, : below.visible.size].set(below.weights.T)
        )
        assign_first(machine.visible_bias, below.hidden_bias)
        assign_first(machine.hidden_bias, below.visible_bias)
        for side, units in machine.gaussians().items():
            assign_first(units.d, below.gaussians()["hidden" if side == "visible" else "visible"].d)
    machine.constrain()


def copy_upward(machine: Machine, source: Machine) -> None:
    """Copy the way from the visible to the hidden units of `source`. Its labels count with their mean."""
    n = machine.visible.size
    theirs = {name: gd.tensor(w.numpy()) for name, w in source.state().items()}  # it may be on another device
    machine.weights.assign(theirs["weights"][:n])
    machine.hidden_bias.assign(theirs["hidden_bias"] + theirs["average"][n:] @ theirs["weights"][n:])
    for side, units in machine.gaussians().items():
        units.d.assign(theirs[f"{side}_d"])


def revive(stack: Stack, X: Rows, generator: Generator) -> None:
    """A layer that found no structure has nearly constant units, from which fine-tuning could not get away."""
    rows = spaced_rows(X, _ROWS_FOR_SPREAD)
    x = gd.SparseMatrix.from_scipy(rows) if sparse.issparse(rows) else gd.tensor(rows)

    def spread(depth: int, weights: gd.Tensor) -> float:
        inputs = stack.means(x, depth) @ weights if depth else stack.scale.product(x, weights)
        return gd.mean(gd.var(inputs, 0)).item() ** 0.5

    with gd.no_grad():
        for depth, machine in enumerate(stack.machines):
            if spread(depth, machine.weights) < _LEAST_SPREAD:
                noise = generator.normal(machine.weights.shape, dtype=gd.float32)
                machine.weights.assign(machine.weights + noise / max(spread(depth, noise), 1))  # this bends the units
                machine.constrain()
