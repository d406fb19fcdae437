"""Gradients at ties, kinks, zeros and masks, where finite differences say nothing and a convention must hold."""

import math

import numpy as np
import pytest
import scipy.sparse

import graphdl as gd

pytestmark = pytest.mark.cuda_host

INF, NAN = math.inf, math.nan
norm = gd.linalg.vector_norm

# kind: [(function, whose results are summed; its arguments; their gradients)]
EDGES = {
    "broadcast axes": [
        (lambda a, b: a * b, [[[1], [2]], [[3, 4, 5]]], [[[12], [12]], [[3, 3, 3]]]),
        (lambda a, b: a - b, [1, [[[3, 4]], [[5, 6]]]], [4, [[[-1, -1]], [[-1, -1]]]]),
        (lambda a, b: gd.where([[True], [False]], a, b), [[1, 2, 3], 4], [[1, 1, 1], 3]),
        (lambda a, b: a * b, [[2], np.zeros((0, 3))], [[0], np.zeros((0, 3))]),
        (lambda a: gd.broadcast_to(a, (2, 3, 2)), [[[1], [2], [3]]], [[[4], [4], [4]]]),
    ],
    "repeated gather index": [
        (lambda x: x[[2, 0, 2]] * [1, 10, 100], [[1, 2, 3]], [[10, 0, 101]]),
        (lambda x: x[[2, -1, -3]] * [1, 10, 100], [[1, 2, 3]], [[100, 0, 11]]),
        (lambda x: x[:, [1, 1]] + x[[0, 0], [1, 1]], [[[1, 2], [3, 4]]], [[[0, 6], [0, 2]]]),
        (lambda x: gd.take_along_axis(x, [[1, 1, 0]], 1), [[[1, 2]]], [[[1, 2]]]),
        (lambda x: x[:2] + x[1:] + x[::-2] + x[0], [[1, 2, 3]], [[4, 2, 2]]),
        (lambda x: gd.pad(x, 2, "edge"), [[1, 2, 3]], [[3, 1, 3]]),
    ],
    "repeated scatter index": [
        (lambda v: gd.zeros(2).at[[1, 1]].set(v) * [3, 5], [[1, 2]], [[0, 5]]),
        (lambda x, v: x.at[[1, -1]].set(v) * [3, 5], [[1, 2], [1, 2]], [[3, 0], [0, 5]]),
        (lambda x, v: x.at[[1, -1]].add(v) * [3, 5], [[1, 2], [1, 2]], [[3, 5], [5, 5]]),
        (lambda x, v: x.at[[0, 0]].set(v) * [3, 5], [[1, 2], 7], [[0, 5], 3]),
        (lambda x, v: x.at[:, [1, 1]].set(v), [[[1, 2]], [[1, 2]]], [[[1, 0]], [[0, 1]]]),
    ],
    "ties": [
        (gd.max, [[4, 4, 1]], [[0.5, 0.5, 0]]),
        (lambda x: gd.min(x, 1), [[[1] * 4, [2, 3, 2, 3]]], [[[0.25] * 4, [0.5, 0, 0.5, 0]]]),
        (gd.max, [[-INF, -INF]], [[0.5, 0.5]]),
        (lambda x: gd.maximum(x, x) + gd.minimum(x, x), [[3, 0]], [[2, 2]]),
        (gd.maximum, [[1, 2, 3], 2], [[0, 0.5, 1], 1.5]),
        (lambda x: gd.sort(x) * [1, 10, 100], [[2, 2, 1]], [[10, 100, 1]]),
        (lambda x: gd.clip(x, 0, 1), [[-1, 0, 1, 2]], [[0, 1, 1, 0]]),
        (gd.abs, [[-1, 0, 1]], [[-1, 0, 1]]),
    ],
    "product with zeros": [
        (gd.prod, [[5, 0, 2]], [[0, 10, 0]]),
        (gd.prod, [[0, 0, 2]], [[0, 0, 0]]),
        (lambda x: gd.prod(x, 0), [[[0, 2], [3, 0], [4, 0]]], [[[12, 0], [0, 0], [0, 0]]]),
        (lambda x: gd.grad(gd.prod)(x)[0], [[0, 0, 2]], [[0, 2, 0]]),
    ],
    "1-d operand, zero-stride gradient": [
        (lambda m, v: m @ v, [[[1, 2], [3, 4], [5, 6]], [7, 8]], [[[7, 8]] * 3, [9, 12]]),
        (lambda v, m: v @ m, [[7, 8], [[1, 3, 5], [2, 4, 6]]], [[9, 12], [[7] * 3, [8] * 3]]),
        (lambda u, v: u @ v, [[1, 2], [3, 4]], [[3, 4], [1, 2]]),
        (lambda v, m: v @ m, [[7, 8], [[[1], [2]], [[3], [4]]]], [[4, 6], [[[7], [8]]] * 2]),
        (lambda v: scipy.sparse.csr_array([[1, 0], [3, 4]]) @ v, [[7, 8]], [[4, 4]]),
    ],
    "false kink in a stable formula": [
        (gd.softplus, [0], [0.5]),
        (gd.log_sigmoid, [0], [0.5]),
        (gd.sigmoid, [0], [0.25]),
        (gd.grad(gd.softplus), [0], [0.25]),
        (gd.logaddexp, [[2, -INF, INF], [2, -INF, 0]], [[0.5, 0.5, 1], [0.5, 0.5, 0]]),
        (gd.logsumexp, [[3, 3]], [[0.5, 0.5]]),
        (lambda x: gd.log_softmax(x)[0], [[3, 3]], [[0.5, -0.5]]),
        (lambda x: gd.nn.binary_cross_entropy_with_logits(x, gd.ones_like(x)), [[0]], [[-0.5]]),
    ],
    "power at base 0": [
        (lambda p: [0.0, 3.0] ** p, [[2, 2]], [[0, 9 * math.log(3)]]),
        (lambda p: 0**p, [[1, 2]], [[0, 0]]),
        (lambda x: x**0 + x**1 + x**2, [0], [1]),
        (lambda x: x ** gd.arange(4.0), [0], [1]),
        (gd.grad(lambda x: x**0 + x**1 + x**2 + x**3), [0], [2]),
        (gd.grad(lambda x: gd.sum(x ** gd.arange(4.0))), [0], [2]),
        (lambda x: x**3, [-2], [12]),
    ],
    "unselected branch": [
        (lambda x: gd.where(x > 0, gd.sqrt(x), 0), [[-1, 4]], [[0, 0.25]]),
        (lambda x: gd.where(x > 0, x * gd.log(x), 0), [0], [0]),
        (lambda x: gd.where(x != 0, gd.sin(x) / x, 1), [0], [0]),
        (lambda x: gd.where(x < 9, gd.exp(x) ** 2, x), [1000], [1]),
        (lambda x: gd.where(gd.isnan(x), 0, gd.tanh(x) * x + x**x + gd.erf(x) % x), [NAN], [0]),
        (lambda x: gd.log(x)[1], [[-1, 2]], [[0, 0.5]]),
        (lambda x: gd.maximum(gd.log(x), 0), [[0, 2]], [[0, 0.5]]),
        (gd.grad(lambda x: gd.sum(gd.where(x > 0, gd.sqrt(x), 0))), [[-1, 4]], [[0, -1 / 32]]),
        (gd.grad(lambda x: gd.sin(x) ** 2), [0], [2]),  # a cotangent that is zero, but has a slope
        *[
            (lambda x, f=f: f(x, axis=1)[0], [[[1, 3], [NAN, INF]]], [[slopes, [0, 0]]])
            for f, slopes in [(gd.max, [0, 1]), (gd.prod, [3, 1]), (gd.var, [-1, 1]), (gd.std, [-0.5, 0.5])]
        ],
    ],
    "zero spread": [
        (lambda x: norm(x) ** 2, [[0, 0]], [[0, 0]]),
        *[(lambda x, p=p: norm(x, ord=p), [[0, 0]], [[0, 0]]) for p in (1, 2, 3, 0.5, INF)],
        (lambda x: norm(x, axis=1), [[[0, 0], [3, 4]]], [[[0, 0], [0.6, 0.8]]]),
        (gd.std, [[3, 3, 3]], [[0, 0, 0]]),
        (gd.std, [[0.1] * 7], [[0] * 7]),
        (gd.std, [[5]], [[0]]),
    ],
    "fully masked row": [
        (lambda x: gd.logsumexp(x, axis=1)[0], [[[0, 0], [-INF, -INF]]], [[[0.5, 0.5], [0, 0]]]),
        (lambda x: gd.softmax(x, axis=1)[0, 0], [[[0, 0], [-INF, -INF]]], [[[0.25, -0.25], [0, 0]]]),
        (lambda x: gd.log_softmax(x, axis=1)[0, 0], [[[0, 0], [-INF, -INF]]], [[[0.5, -0.5], [0, 0]]]),
        (lambda x: gd.log_softmax(x)[0], [[0, 0, -INF]], [[0.5, -0.5, 0]]),
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", EDGES)
def test_gradient(kind, dtype, run):
    def gradients(points):
        return [gd.grad(lambda xs, f=f: gd.sum(f(*xs)))(xs) for (f, _, _), xs in zip(EDGES[kind], points)]

    found = run(gradients)([[np.array(x, dtype) for x in point] for _, point, _ in EDGES[kind]])
    for row, (actual, (_, _, expected)) in enumerate(zip(found, EDGES[kind])):
        for g, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(
                g.numpy(), np.array(wanted, dtype), 1e-6, 1e-7, err_msg=f"row {row}", strict=True
            )


def test_a_nan_that_matters_reaches_the_gradient(run):
    functions = [gd.sqrt, lambda x: gd.max(gd.sqrt(x)), lambda x: gd.maximum(gd.sqrt(x), 0), lambda x: gd.std(x**0.5)]
    found = run(lambda x: [gd.grad(lambda x, f=f: gd.sum(f(x)))(x) for f in functions])(np.array([-1.0, 4.0]))
    assert all(np.isnan(g[0].item()) for g in found)


def test_the_singular_values_of_lstsq_have_a_gradient(run):
    gradient = run(gd.grad(lambda a: gd.linalg.lstsq(a, [1.0, 2.0])[3][0]))(np.diag([1.0, -3.0]))
    assert gradient.tolist() == [[0, 0], [0, -1]]


def test_an_unselected_chain_of_nan_is_harmless_at_higher_orders(run):
    second = gd.grad(gd.grad(lambda x: gd.where(x > 0, gd.tanh(gd.log(gd.sqrt(x))), x**3)))
    assert [run(f)(np.array(-2.0)).item() for f in (second, gd.grad(second))] == [-12, 6]
