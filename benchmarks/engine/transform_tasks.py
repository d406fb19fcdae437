"""The work of `transforms.py`, written once for graphdl, JAX and PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    xp: Any
    grad: Callable[..., Any]
    vmap: Callable[..., Any]
    jacobian: Callable[..., Any]
    hessian: Callable[..., Any]
    repeat: Callable[..., Any]  # (step, carry, count) -> carry
    rematerialize: Callable[..., Any]


Task = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments."""


def _normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype("float32")


def _layers(*sizes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(_normal(m, n, scale=m**-0.5), _normal(n, scale=0.1)) for m, n in pairwise(sizes)]


def _mlp(xp: Any, layers: list[Any], x: Any) -> Any:
    for w, b in layers[:-1]:
        x = xp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def clipped_gradients(lib: Library) -> Task:
    """The sum of 64 examples' gradients for a 784-128-10 network, each clipped to norm 1."""
    xp = lib.xp

    def loss(layers: list[Any], x: Any, target: Any) -> Any:
        scores = _mlp(xp, layers, x)
        return xp.log(xp.exp(scores).sum()) - (scores * target).sum()

    def clipped(layers: list[Any], x: Any, target: Any) -> list[Any]:
        gradients = [g for layer in lib.grad(loss)(layers, x, target) for g in layer]
        scale = 1 / xp.clip(xp.sqrt(sum((g * g).sum() for g in gradients)), 1.0, None)
        return [g * scale for g in gradients]

    def total(*arguments: Any) -> list[Any]:
        return [g.sum(0) for g in lib.vmap(clipped, (None, 0, 0))(*arguments)]

    return total, (_layers(784, 128, 10), _normal(64, 784), np.eye(10, dtype="float32")[np.arange(64) % 10])


def jacobian(lib: Library) -> Task:
    """Of a 64-128-128-64 network, for its input."""
    return lib.jacobian(lambda x, layers: _mlp(lib.xp, layers, x)), (_normal(64), _layers(64, 128, 128, 64))


def hessian(lib: Library) -> Task:
    """Of a 64-128-128-1 network, for its input."""
    return lib.hessian(lambda x, layers: _mlp(lib.xp, layers, x).sum()), (_normal(64), _layers(64, 128, 128, 1))


def hmc(lib: Library) -> Task:
    """A transition of 64 chains, with 16 leapfrog steps, for a logistic regression on 256 rows of 32 columns."""
    xp, size = lib.xp, 0.02

    def transition(rows: Any, start: Any, momentum: Any, threshold: Any) -> Any:
        def energy(q: Any) -> Any:
            return xp.log1p(xp.exp(-(rows @ q))).sum() + 0.5 * (q * q).sum()

        def leapfrog(carry: Any) -> Any:
            q, p, force = carry
            p = p - 0.5 * size * force
            q = q + size * p
            force = lib.grad(energy)(q)
            return q, p - 0.5 * size * force, force

        q, p, _ = lib.repeat(leapfrog, (start, momentum, lib.grad(energy)(start)), 16)
        gain = energy(start) - energy(q) + 0.5 * ((momentum * momentum).sum() - (p * p).sum())
        return xp.where(gain > threshold, q, start)

    arguments = _normal(256, 32), _normal(64, 32, scale=0.1), _normal(64, 32)[::-1].copy(), -1 - abs(_normal(64))
    return lib.vmap(transition, (None, 0, 0, 0)), arguments


def blocks(lib: Library, wrap: Callable[..., Any] = lambda block: block) -> Task:
    """The gradient of 32 residual blocks of 64-256-64, on 2,048 rows."""

    def block(x: Any, layers: list[Any]) -> Any:
        return x + 0.1 * _mlp(lib.xp, layers, x)

    def loss(weights: list[Any], x: Any) -> Any:
        for layers in weights:
            x = wrap(block)(x, layers)
        return (x * x).mean()

    return lib.grad(loss), ([_layers(64, 256, 64) for _ in range(32)], _normal(2048, 64))


def rematerialized_blocks(lib: Library) -> Task:
    return blocks(lib, lib.rematerialize)
