"""The logarithm of a machine's partition function Z, by enumeration or by annealed importance sampling."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import graphdl as gd
from graphdl.random import Generator

from ..base import warn
from .model import Machine
from .units import Binary

MOST_ENUMERATED = 20
"""The most binary units whose states are summed over."""

_BLOCK_BITS = 7
_AUTO_STEPS = 5000, 40_000, 320_000


class LogPartition(NamedTuple):
    """log Z in nats, its standard error, and whether it is "exact" or from "ais"."""

    value: float
    error: float
    method: str


def can_enumerate(machine: Machine) -> bool:
    return any(isinstance(u, Binary) and u.size <= MOST_ENUMERATED for u in (machine.visible, machine.hidden))


def by_enumeration(machine: Machine) -> LogPartition:
    """Sum over the states of the smaller binary layer, in float64. The other layer is summed out in closed form."""
    if not can_enumerate(machine):
        raise ValueError(f"an exact log Z needs a layer of at most {MOST_ENUMERATED} binary units; use method='ais'")
    units = min((u for u in (machine.visible, machine.hidden) if isinstance(u, Binary)), key=lambda u: u.size)
    free_energy = machine.free_energy if units is machine.visible else machine.hidden_free_energy
    block = 2 ** min(units.size, _BLOCK_BITS)
    places = 2 ** np.arange(units.size)

    @gd.compile
    def block_total(first: gd.Tensor) -> gd.Tensor:
        states = gd.bitwise_and((first + gd.arange(block))[:, None], places) > 0
        return gd.logsumexp(-free_energy(gd.astype(states, gd.float64)))

    with gd.no_grad():
        return LogPartition(gd.logsumexp(block_total.scan(np.arange(0, 2**units.size, block))).item(), 0.0, "exact")


def by_annealing(machine: Machine, chains: int, steps: int | str, generator: Generator) -> LogPartition:
    """Estimate log Z. With `steps="auto"` the run is repeated more slowly while a few chains carry all the weight."""
    for length in _AUTO_STEPS if steps == "auto" else [int(steps)]:
        value, spread = _anneal(machine, chains, length, generator)
        if spread <= 10:
            break
    else:
        message = (
            f"only {chains / spread:.1f} of {chains} annealing chains count, so log Z may be too low, and likelihoods "
            f"too high, by more than the error bar; raise ais_steps from {length}"
        )
        warn(message, ConvergenceWarning)
    return LogPartition(value, math.sqrt(max(spread - 1, 0) / (chains - 1)), "ais")


def _anneal(machine: Machine, chains: int, steps: int, generator: Generator) -> tuple[float, float]:
    """log Z from one run, and the mean square of the chains' weights when their mean is 1.

    The chains follow the straight line of parameters from independent units to the machine.
    Valid parameters form a convex set for every pairing of units, so each point on the way is a distribution.
    """
    visible, hidden = machine.visible, machine.hidden
    with gd.no_grad():
        base, rest = machine.base_bias(), gd.full_like(machine.hidden_bias, hidden.rest)
        v = gd.Variable(visible.sample(gd.broadcast_to(base, (chains, visible.size)), generator), trainable=False)
        start = gd.sum(visible.log_partition(base.astype(gd.float64)))
        start = start + gd.sum(hidden.log_partition(rest.astype(gd.float64)))
        log_weights = gd.Variable(gd.broadcast_to(start, (chains,)), trainable=False)

        @gd.compile
        def step(before: gd.Tensor, now: gd.Tensor) -> None:
            rise = machine.up(v) - rest
            gain = hidden.log_partition(rest + now * rise) - hidden.log_partition(rest + before * rise)
            log_weights.assign(log_weights + (gd.sum(gain, 1) + (now - before) * (v @ (machine.visible_bias - base))))
            h = hidden.sample(rest + now * rise, generator)
            v.assign(visible.sample(base + now * (machine.down(h) - base), generator))

        # Most of the change in the distribution comes near the end, so the steps get shorter.
        path = (1 - np.linspace(1, 0, steps + 1) ** 2).astype(base.dtype)
        step.scan(path[:-1], path[1:])
        value = gd.logsumexp(log_weights) - math.log(chains)
        weights = gd.exp(log_weights - value)
        return value.item(), gd.mean(weights * weights).item()
