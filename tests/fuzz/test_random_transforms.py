"""Transforms nested in random orders, against NumPy with Python's own loops and branches, and finite differences.

Every layer turns a function f(x, w), from a vector and a matrix to a vector, into another such function.
"""

import random
import types

import numpy as np
import pytest
from hypothesis import settings

import graphdl as gd

pytestmark = pytest.mark.cuda_host

MOST_DERIVATIVES = 2  # beyond that, finite differences are too coarse


def slope(f, x, direction, h=2e-3):
    near, far = (f(x + k * h * direction) - f(x - k * h * direction) for k in (1, 2))
    return (8 * near - far) / (12 * h)


def differences(f):
    def jacobian(x):
        columns = [slope(f, x, unit.reshape(x.shape)) for unit in np.eye(x.size)]
        return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)

    return jacobian


def python_scan(cell, carry, xs, length=None, reverse=False):
    ys, steps = np.zeros_like(xs), range(len(xs) if length is None else length)
    for i in steps[:: -1 if reverse else 1]:
        carry, ys[i] = cell(carry, xs[i])
    return carry, ys


def python_while(keep_going, body, carry, most):
    for _ in range(most):
        carry = body(carry) if keep_going(carry) else carry
    return carry


def python_vmap(f, axis=0, out_axis=0):
    return lambda *batches: np.stack([f(*row) for row in zip(*(np.moveaxis(x, axis, 0) for x in batches))], out_axis)


def signs(x, decisions):
    """What branches go by. The reference notes them, so that a case is dropped if one lies at an edge."""
    decisions.append(np.min(np.abs(x)))
    return x > 0


def reference(decisions):
    return types.SimpleNamespace(
        **{name: getattr(np, name) for name in ("sin", "tanh", "stack", "sum")},
        **dict.fromkeys(("compile", "rematerialize", "batched"), lambda f: f),
        **dict.fromkeys(("grad", "jacobian"), differences),
        positive=lambda x: signs(x, decisions),
        hessian=lambda f: differences(differences(f)),
        jvp=lambda f, x, v: (f(*x), slope(f, *x, *v)),
        cond=lambda pred, if_true, if_false, *operands: (if_true if pred else if_false)(*operands),
        vmap=python_vmap,
        scan=python_scan,
        while_loop=python_while,
    )


def ours(backend):
    changes = {"positive": lambda x: x > 0, "compile": lambda f: gd.compile(f, backend=backend)}
    return types.SimpleNamespace(**vars(gd) | changes)


def mapped(m, f, x, w):
    return m.sum(m.vmap(lambda row: f(row, w), 1, -1)(m.stack([x, -x, w[0]], 1)) * np.array([1, 0.5, -1]), 1)


def mapped_weights(m, f, x, w):
    return m.sum(m.vmap(lambda v: f(x, v))(m.stack([w, -w.T])), 0)


def scanned(m, f, x, w):
    last, ys = m.scan(lambda c, row: (f(c + row, w), m.sin(c)), x, w)
    return last + ys[1]


def unevenly_scanned(m, f, x, w):
    last, ys = m.scan(lambda c, row: (f(c, w) + row, c), x, w, m.sum(m.positive(x)), reverse=True)
    return last + m.sum(ys, 0)


def branched(m, f, x, w):
    return m.cond(m.positive(x[0]), lambda y: f(y, w), lambda y: m.sin(y @ w), x)


def repeated(m, f, x, w):
    def keep_going(carry):
        return (carry[0] < 2) & m.positive(carry[1][1] + 0.3)

    return m.while_loop(keep_going, lambda carry: (carry[0] + 1, f(carry[1], w) - 0.4), (0, x), 2)[1]


def compiled(m, f, x, w):
    return m.compile(f)(x, w)


def rematerialized(m, f, x, w):
    return m.rematerialize(lambda y: f(y, w))(x)


def batched(m, f, x, w):
    cell = m.batched(f)
    return cell(cell(x, w), w) - cell(-x, w)


def gradient(m, f, x, w):
    return m.grad(lambda v: m.sum(m.sin(f(x, v))))(w)[0]


def tangent(m, f, x, w):
    return m.jvp(lambda y: f(y, w), (x,), (m.tanh(w[1]),))[1]


def jacobian(m, f, x, w):
    return m.jacobian(lambda y: f(y, w))(x) @ m.tanh(x)


def hessian(m, f, x, w):
    return m.hessian(lambda y: m.sum(f(y, w)))(x)[1]


ORDERS = {gradient: 1, tangent: 1, jacobian: 1, hessian: 2}
LAYERS = [mapped, mapped, mapped_weights, scanned, unevenly_scanned, branched, repeated, compiled, rematerialized]
LAYERS += [batched, *ORDERS]


def built(m, layers):
    if not layers:
        return lambda x, w: m.tanh(x @ w) * m.sin(x + 1)
    inner = built(m, layers[1:])
    return lambda x, w: layers[0](m, inner, x, w)


def drawn(seed):
    """Layers, arguments and the right answer."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    while True:
        layers, decisions = rng.choices(LAYERS, k=rng.choice([2, 3, 3, 4])), [1.0]
        x, w = numbers.normal(size=2), numbers.normal(size=(2, 2)) * 0.6
        if sum(ORDERS.get(layer, 0) for layer in layers) <= MOST_DERIVATIVES:
            expected = built(reference(decisions), layers)(x, w)
            if min(decisions) > 0.02:
                return layers, x, w, expected


@pytest.mark.parametrize("seed", range(settings().max_examples))
def test_any_nesting_equals_plain_python(seed):
    layers, x, w, expected = drawn(seed)
    function, names = built(ours("numpy"), layers), " of ".join(layer.__name__ for layer in layers)
    for way in function, gd.compile(function, backend="llvm" if seed % 2 else "numpy"):
        found = way(gd.tensor(x), gd.tensor(w)).numpy()
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=names)
