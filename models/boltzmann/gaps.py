"""Missing values: a machine fills them by passes up and down in which the known units are held."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd
from graphdl.random import Generator

from ..base import Rows, map_rows
from ..base.table import Table
from ..base.validation import row_name
from .model import Machine, Stack

_PASSES = 5


def has_gaps(X: Rows) -> bool:
    return bool(np.isnan(X.min()))


def gap_inputs(machine: Machine, v: gd.Tensor, generator: Generator | None = None) -> gd.Tensor:
    """The input of the visible units given those of `v` that are not NaN: by mean field, or else by Gibbs steps."""

    def value(units: Any, a: gd.Tensor) -> gd.Tensor:
        return units.mean(a) if generator is None else units.sample(a, generator)

    def inputs(guess: gd.Tensor) -> gd.Tensor:
        return machine.down(value(machine.hidden, machine.up(gd.where(gd.isnan(v), guess, v))))

    def step(a: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
        return inputs(value(machine.visible, a)), None

    return gd.scan(step, inputs(machine.average), length=_PASSES - 1)[0]


def mean_field(stack: Stack, x: Any) -> gd.Tensor:
    """A guess at every value of the raw rows `x`, by a stack of one machine."""
    return stack.scale.as_data(stack.top.visible.mean(gap_inputs(stack.top, stack.scale.states(x))))


def gibbs_average(stack: Stack, x: Any, steps: int, generator: Generator) -> gd.Tensor:
    """The same from the visible means over `steps` Gibbs steps, after a quarter as many to settle."""
    machine, v = stack.top, stack.scale.states(x)
    missing, nothing = gd.isnan(v), gd.zeros(v.shape, gd.float64)

    def step(state: tuple[gd.Tensor, gd.Tensor], _: None) -> tuple[Any, None]:
        a = machine.sweep(state[0], generator)
        return (gd.where(missing, machine.visible.sample(a, generator), v), state[1] + machine.visible.mean(a)), None

    (settled, _), _ = gd.scan(step, (gd.where(missing, machine.average, v), nothing), length=steps // 4)
    return stack.scale.as_data(gd.scan(step, (settled, nothing), length=steps)[0][1] / steps)


def filled(X: Rows, guess: gd.Compiled, low: Any = -np.inf, high: Any = np.inf) -> np.ndarray:
    """A dense float64 copy of `X`, in which each NaN is replaced by what `guess` makes of its row."""
    X = _dense_copy(X)
    missing = np.isnan(X)
    if (rows := np.flatnonzero(missing.any(1))).size:
        X[missing] = map_rows(guess, X, rows=rows).clip(low, high)[missing[rows]]
    if (wrong := np.flatnonzero(np.isnan(X).any(1))).size:
        raise ValueError(f"the values in {row_name(wrong[0])} of X are so large that the model overflows")
    return X


def with_stand_ins(table: Table, usual: np.ndarray | None = None) -> Table:
    """The table with known values of each column in its gaps, so that it has their range and about their statistics.

    A column with none takes its `usual` value.
    """
    if not has_gaps(table.X):
        return table
    X = _dense_copy(table.X)
    for i, column in enumerate(X.T):
        missing = np.isnan(column)
        if missing.all() and usual is None:
            raise ValueError(f"column {i} of X is missing in every row, so there is nothing to learn of it; drop it")
        known = np.sort(column[~missing]) if usual is None or not missing.all() else usual[i : i + 1]
        quantiles = (np.arange(missing.sum()) + 0.5) / max(missing.sum(), 1)
        column[missing] = known[(quantiles * len(known)).astype(int)]
    return replace(table, X=X)


def _dense_copy(X: Rows) -> np.ndarray:
    return (X.toarray() if sparse.issparse(X) else X).astype(np.float64)
