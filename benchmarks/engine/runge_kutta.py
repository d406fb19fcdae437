"""An adaptive Runge-Kutta solve (Dormand-Prince 5(4)), written once for graphdl, JAX and PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

_STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_RNG = np.random.default_rng(0)
_WEIGHTS = [(_RNG.normal(size=shape) / np.sqrt(shape[0])).astype("float32") for shape in ((16, 64), (64, 16))]


def lorenz(xp: Any) -> Callable[[Any], Any]:
    return lambda y: xp.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


def network(xp: Any) -> Callable[[Any], Any]:
    first, second = map(xp.asarray, _WEIGHTS)
    return lambda y: xp.tanh(y @ first) @ second


# The field, the first state, the last time and the tolerance.
PROBLEMS = {
    "lorenz": (lorenz, np.ones(3), 10.0, 1e-9),
    "neural-ode": (network, _RNG.normal(size=(32, 16)).astype("float32"), 20.0, 1e-5),
}


def solver(xp: Any, while_loop: Callable[..., Any], problem: str) -> Callable[[Any], Any]:
    """A function from the first state to the last, and the number of steps that it tried."""
    make_field, _, end, tolerance = PROBLEMS[problem]
    field = make_field(xp)

    def combined(weights: list[float], slopes: list[Any]) -> Any:
        first, *others = [weight * slope for weight, slope in zip(weights, slopes) if weight]
        return sum(others, first)

    def attempt(carry: Any) -> Any:
        t, h, y, slope, count = carry
        h, slopes = xp.minimum(h, end - t), [slope]
        for weights in _STAGES:
            new = y + h * combined(weights, slopes)
            slopes.append(field(new))
        scaled = h * combined(_ERROR, slopes) / (tolerance * (1 + xp.maximum(abs(y), abs(new))))
        error = xp.sqrt((scaled * scaled).mean())
        fits = error <= 1
        next_h = h * xp.clip(0.9 * error**-0.2, 0.2, 5.0)
        return xp.where(fits, t + h, t), next_h, xp.where(fits, new, y), xp.where(fits, slopes[-1], slope), count + 1

    def solve(y: Any) -> Any:
        t = xp.zeros((), dtype=y.dtype)
        _, _, y, _, count = while_loop(lambda carry: carry[0] < end, attempt, (t, t + 0.01, y, field(y), 0))
        return y, count

    return solve


def with_graphdl(problem: str) -> Callable[[], Any]:
    import graphdl as gd

    solve, start = gd.compile(solver(gd, gd.while_loop, problem)), PROBLEMS[problem][1]
    return lambda: solve(start)


def with_jax(problem: str) -> Callable[[], Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    solve, start = jax.jit(solver(jax.numpy, jax.lax.while_loop, problem)), jax.numpy.asarray(PROBLEMS[problem][1])
    return lambda: jax.block_until_ready(solve(start))


def with_torch(problem: str) -> Callable[[], Any]:
    import torch

    def python_loop(keep_going: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
        while keep_going(carry):
            carry = body(carry)
        return carry

    solve, start = torch.inference_mode()(solver(torch, python_loop, problem)), torch.asarray(PROBLEMS[problem][1])
    return lambda: solve(start)
