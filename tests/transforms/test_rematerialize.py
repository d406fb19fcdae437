"""rematerialize changes memory, and nothing else."""

import tracemalloc

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.transforms import assert_close

pytestmark = pytest.mark.cuda_host

X = np.random.default_rng(0).normal(size=(4, 3))


def test_results_draws_state_and_two_orders_of_gradients(run):
    layer, dropout, calls = nn.Linear(3, 3, dtype="float64"), nn.Dropout(0.5), gd.Variable(0, trainable=False)

    def outcome(wrap, x):
        x = gd.tensor(x, requires_grad=True)
        outside = gd.sin(x)

        def block(parts, power):
            calls.assign(calls + 1)
            return {"y": dropout(gd.tanh(layer(parts[0]) * outside)) ** power + parts[0].detach()}

        y = wrap(block)([wrap(wrap(block))([x], power=2)["y"]], 3)["y"]
        first = gd.gradients(y.sum(), [x, layer.weight])
        return y, first, gd.gradients(sum(gd.sum(g * g) for g in first), [x, layer.weight])

    expected = outcome(lambda f: f, X)
    gd.random.seed(0)
    nn.Linear(3, 3, dtype="float64")  # the same draws as before
    assert_close(run(lambda x: outcome(gd.rematerialize, x))(X), expected)
    assert calls.item() == 4


def test_the_backward_pass_uses_the_weights_that_the_forward_pass_saw():
    w = gd.Variable(2.0)
    y = gd.rematerialize(lambda: w**3)()
    w.assign(5.0)
    y.backward()
    assert w.grad.item() == 12


def test_an_assignment_that_cuts_a_gradient_is_still_refused(run):
    w = gd.Variable(X, trainable=False)
    with pytest.raises(gd.GradientError, match="through assign"):
        run(gd.grad(lambda x: gd.rematerialize(lambda x: w.assign(x * 2).sum() * 0)(x).detach() + w.sum()))(X)


def test_plain_values_pass_through():
    y, *others = gd.rematerialize(lambda x, name: (x * 2, len(x), name, None))(X, "name")
    assert others == [4, "name", None] and y.tolist() == (2 * X).tolist()


def test_an_unused_check_still_raises(run):
    with pytest.raises(ValueError, match="negative"):
        run(gd.rematerialize(lambda x: gd.check(x > 0, "negative") or x))(X)


@pytest.mark.cpu_only
def test_it_saves_memory(run):
    # An even number of rows would be cut into parts, which saves memory by itself.
    weights, x = [gd.Variable(np.eye(16)) for _ in range(12)], np.ones((2047, 16))

    def block(x, w):
        for _ in range(4):
            x = gd.tanh(x @ w)
        return x

    def peak(block):
        def step(x):
            for w in weights:
                x = block(x, w)
            return gd.gradients(x.sum(), weights)

        step = run(step)
        tracemalloc.start()
        try:
            with gd.no_compile() if not isinstance(step, gd.Compiled) else gd.device(None):
                step(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(gd.rematerialize(block)) < 0.6 * peak(block)
