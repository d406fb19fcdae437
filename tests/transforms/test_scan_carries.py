"""Carries that have no cotangent at some steps, and carries that start as Python numbers."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.cuda_host

RNG = np.random.default_rng(0)
W, A, B, XS = RNG.normal(size=(2, 2)), RNG.normal(size=2), RNG.normal(size=2), RNG.normal(size=(4, 2))


@gd.custom_gradient(lambda g, out, x: g * gd.cos(x) / gd.any(g != 0))
def wary(x):
    """Its rule turns a zero cotangent into NaN."""
    return gd.sin(x)


# Each gives the new (a, b) and y.
CELLS = {
    "last carry unused": lambda a, b, x, w: ((wary(a @ w + x), b), a),
    "alive one by one": lambda a, b, x, w: ((wary(b * x), wary(a @ w + b)), a),
    "alive in turns": lambda a, b, x, w: ((wary(b @ w), wary(a * x)), x),
    "alive in turns, plain rules": lambda a, b, x, w: ((gd.sin(b @ w), gd.sin(a * x)), x),
    "alive at the end only": lambda a, b, x, w: ((wary(x @ w), b), b * x),
}


def python_loop(cell, carry, xs, length, reverse):
    ys = [gd.zeros(2)] * len(xs)
    for t in range(int(length))[:: -1 if reverse else 1]:
        carry, ys[t] = cell(carry, xs[t])
    return carry, gd.stack(ys)


def derivatives(loop, name, reverse, order):
    def loss(w, a, b, xs, n):
        (last, _), ys = loop(lambda c, x: CELLS[name](*c, x, w), (a, b), xs, n, reverse=reverse)
        return gd.sum(gd.sin(ys)) + (gd.sum(last * A) if "turns" in name or "end" in name else 0)

    def slope(*args):
        return sum(gd.sum(g * gd.cos(x)) for g, x in zip(gd.grad(loss, (0, 1, 2, 3))(*args), args))

    return lambda n: gd.grad(loss if order == 1 else slope, (0, 1, 2, 3))(W, A, B, XS, n)


@pytest.mark.parametrize(
    ("name", "order", "reverse"),
    [
        *((name, 1, reverse) for name in CELLS if "plain" not in name for reverse in (False, True)),
        *((name, 2, False) for name in CELLS if name != "alive in turns"),
    ],
)
def test_a_carry_gets_no_cotangent_where_a_python_loop_gives_none(backend, name, order, reverse):
    expected, scanned = (derivatives(loop, name, reverse, order) for loop in (python_loop, gd.scan))
    at_run_time = gd.compile(scanned, backend=backend)
    for n in range(5):
        for got, value in zip(at_run_time(np.array(n)), expected(n)):
            assert np.isfinite(value.numpy()).all()
            assert_allclose(got, value, atol=1e-12)
    for n in (1, 3):
        for got, value in zip(gd.compile(lambda n=n: scanned(n), backend=backend)(), expected(n)):
            assert_allclose(got, value, atol=1e-12)


def test_an_infinity_that_only_the_last_carry_meets_stays_out_of_the_gradient(run):
    gradient = run(gd.grad(lambda h, xs, n: gd.scan(lambda h, x: (h @ x, h), h, xs, n)[1].sum()))
    assert gradient(np.ones(1), np.array([2, np.inf, np.nan]).reshape(3, 1, 1), np.array(2)).tolist() == [3]


def test_a_weight_that_only_the_last_carry_uses_gets_no_gradient(run):
    w, h = gd.Variable(2.0), gd.Variable(3.0)
    run(lambda: gd.scan(lambda c, _: (c + w, c), h, length=1)[1].sum().backward())()
    assert (w.grad, h.grad.item()) == (None, 1)


@pytest.mark.parametrize("lengths", [None, np.array([2, 3])])
@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_need_one_loop_each_way(layer, lengths):
    net, x = layer(3, 4), np.ones((3, 2, 3), "float32")
    for part in (lambda result: result[0], lambda result: result[1][0]):
        step = gd.compile(lambda x, lengths, part=part: part(net(x, lengths=lengths)).sum().backward())
        assert [node.op.name for node in step.graph(x, lengths).nodes].count("scan") == 2


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize(
    ("first", "dtype"), [(0.5, "float32"), (1, "float32"), (1, "int32"), (1, "uint8"), (0.5, "int64"), (1, "float64")]
)
def test_a_number_as_first_carry_takes_the_dtype_that_it_meets(run, first, dtype, steps):
    xs = np.arange(1, 4, dtype=dtype)
    total, ys = run(lambda xs: gd.scan(lambda c, x: (c + x, c), first, xs, steps))(xs)
    assert total.dtype == ys.dtype == (first + xs).dtype
    assert total.item() == first + xs[:steps].sum()
    assert ys.tolist()[:steps] == [first, first + 1, first + 3][:steps]


@pytest.mark.parametrize("steps", [1, 3])
def test_numbers_stay_numbers_until_they_meet_a_tensor(run, steps):
    def cell(carry, x):
        count, time, _, total = carry
        return (count + 1, time + 0.5, total, total + x * time), x * count

    carry, ys = run(lambda xs, start: gd.scan(cell, (0, start, 0.0, 0), xs))(np.ones(steps, "float32"), 1.0)
    assert [str(x.dtype) for x in (*carry, ys)] == ["int64", "float64", "float32", "float32", "float32"]
    assert [x.item() for x in carry] == {1: [1, 1.5, 0, 1], 3: [3, 2.5, 2.5, 4.5]}[steps]


def test_a_gradient_passes_through_a_carry_that_was_a_number(run):
    gradient = run(gd.grad(lambda xs: gd.scan(lambda c, x: (c * x, None), 1.0, xs)[0]))(np.array([2, 3], "float32"))
    assert (gradient.dtype, gradient.tolist()) == (gd.float32, [3, 2])


def test_a_counter_never_wraps_round_to_fit_a_narrow_dtype(run):
    xs = np.array([200, 200], "uint8")
    assert run(lambda xs: gd.scan(lambda i, x: (i + 256, x < i), 0, xs)[1])(xs).tolist() == [False, True]
    with pytest.raises((OverflowError, ValueError), match="out of bounds"):
        run(lambda xs: gd.scan(lambda i, x: (i + 256, x + i), 0, xs)[1])(xs)


def test_a_float_is_not_cut_down_to_an_integer_carry(run):
    with pytest.raises(TypeError, match="carry must keep"):
        run(lambda xs: gd.scan(lambda c, x: (x, None), 0.5, xs))(np.arange(2))


@pytest.mark.parametrize("first", [3, 1.5])
def test_a_counter_acts_as_its_number_in_element_wise_ops(run, first):
    operators = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
    operators += [operator.pow, operator.lt, operator.le, operator.eq, operator.ne]
    functions = [gd.add, gd.less, gd.equal, gd.maximum, gd.logaddexp, lambda a, b: gd.where(a > b, a, b)]
    others = [2, 0.5, True, *(gd.ones((), dtype=dtype) for dtype in ("float32", "int32", "uint8", "bool"))]

    def results(n):
        pairs = [f(n, other) for f in operators + functions for other in [*others, n]]
        return [*pairs, -n, abs(n), gd.sin(n), gd.floor(n), gd.clip(gd.ones(()), 0, n), gd.sum(n)]

    _, found = run(lambda: gd.scan(lambda n, _: (n + 1, results(n)), first, length=1))()
    for got, expected in zip(found, map(gd.asarray, results(first)), strict=True):
        assert got.dtype == expected.dtype
        assert_allclose(got.numpy().astype(float), expected.item(), rtol=1e-6)
