"""Random nests of branches and loops, against Python's own on NumPy arrays and its finite differences."""

import random
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphdl as gd


def _while(keep_going, body, carry, max_steps):
    for _ in range(max_steps):
        carry = body(carry) if keep_going(carry) else carry
    return carry


def _scan(cell, carry, xs, length):
    for x in xs[:length]:
        carry, _ = cell(carry, x)
    return carry, None


PYTHON = types.SimpleNamespace(
    sin=np.sin, tanh=np.tanh, while_loop=_while, scan=_scan, cond=lambda p, f, g, x: f(x) if p else g(x)
)
LEAVES = ["v", "u", "xp.sin(v * u)", "xp.tanh(v @ w)", "v[::-1] * 0.5 + w[0]", "v * w[1, 2] - u"]
NESTS = [
    "xp.cond(v[0] > u[1], lambda v: {0}, lambda v: {1}, {2})",
    "xp.cond(n > 1, lambda v: {0}, lambda u: {1}, {2})",
    "xp.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, (lambda v, u: {0})(c[2], c[1]), c[1]), (0, {1}, u), 3)[1]",
    "xp.while_loop(lambda c: (c[0] < 4) & ((c[1] * c[1]).sum() > 0.7), "
    "lambda c: (c[0] + 1, (lambda v: 0.6 * xp.tanh({0}))(c[1])), (0, {1}), 4)[1]",
    "xp.scan(lambda v, u: ({0}, None), {1}, w, n)[0]",
]


def expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    return rng.choice(NESTS).format(*(expression(rng, depth - 1) for _ in range(3)))


@pytest.mark.parametrize("seed", range(12))
def test_values_and_two_orders_of_derivatives(run, seed):
    source = f"lambda v, u, w, n: (xp.sin({expression(random.Random(seed), 2)}) * v).sum()"
    ours, reference = (eval(source, {"xp": xp}) for xp in (gd, PYTHON))
    rng = np.random.default_rng(seed)
    point, direction = ([rng.normal(size=shape) for shape in (3, 3, (3, 3))] for _ in range(2))

    def along(f):
        return lambda t, n: f(*(x + t * d for x, d in zip(point, direction)), n)

    f = along(lambda *args: ours(*map(gd.asarray, args)))
    tested, h = run(lambda t, n: (f(t, n), *gd.value_and_grad(gd.grad(f))(t, n))), 1e-4
    for n in range(4):
        below, at, above = (along(reference)(t, n) for t in (-h, 0, h))
        expected = at, (above - below) / (2 * h), (above - 2 * at + below) / h**2
        assert_allclose([x.item() for x in tested(np.zeros(()), np.array(n))], expected, 1e-3, 1e-5, err_msg=source)
