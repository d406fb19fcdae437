"""vmap against a Python loop over the examples."""

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.transforms import assert_close, looped

pytestmark = pytest.mark.cuda_host

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 3))


def test_axes_of_containers(run):
    def function(pair, table, label):
        assert label == "plain"
        return {"sum": pair["a"] + pair["b"] * table[0], "same": table * 2}

    mapped = gd.vmap(function, ({"b": -1, "a": 0}, None, None), {"sum": -1, "same": None})
    found = run(lambda a, b: mapped({"a": a, "b": b}, W, "plain"))(X, X.T)
    assert_close(found, {"sum": (X + X * W[0]).T, "same": W * 2})


def test_keywords_constants_and_empty_batches(run):
    mapped = gd.vmap(lambda x, *, y, power: (x * y**power, 1.5))
    assert_close(run(lambda x: mapped(x, y=x, power=2))(X), (X**3, np.full(5, 1.5)))
    assert_close(run(gd.grad(lambda w, x: gd.vmap(lambda row: row @ w)(x).sum()))(W, X[:0]), W * 0)


def test_nested_maps_see_the_outer_example(run):
    distances = gd.vmap(lambda a: gd.vmap(lambda b: gd.sum((a - b) ** 2))(W))
    assert_close(run(distances)(X), ((X[:, None] - W) ** 2).sum(-1))


straight_through = gd.custom_gradient(lambda g, out, x: 3 * g)(gd.floor)

FUNCTIONS = {
    "layer": lambda w, x: gd.tanh(gd.tanh(x @ w) @ w.T + w[0]),
    "left factor": lambda w, x: gd.sin(w @ (x[:, None] * x)),
    "detach": lambda w, x: x * (x @ w).detach() + w[1],
    "custom gradient": lambda w, x: straight_through(x @ w) * x,
    "lookup": lambda w, x: w[gd.argmax(x)] * gd.sort(x),
    "solve": lambda w, x: gd.linalg.solve(w @ w.T + gd.eye(3) * (1 + x * x), x),
    "least squares": lambda w, x: gd.linalg.lstsq(w + x, x)[0],
    "loop": lambda w, x: gd.scan(lambda c, z: (gd.tanh(c @ w + z), c), gd.ones(3), x)[1],
    "uneven loop": lambda w, x: gd.scan(lambda c, z: (gd.tanh(c @ w + z), c), x, w, gd.sum(x > 0))[1],
    "uneven reversed loop": lambda w, x: gd.scan(lambda c, z: (gd.sin(c) * z, c), x, w, gd.sum(x > 0), reverse=True)[0],
    "branch": lambda w, x: gd.cond(x[0] > 0, lambda: gd.sqrt(x[0]) * x @ w, lambda: gd.log(-x[0]) * w[0]),
    "while": lambda w, x: gd.while_loop(lambda c: gd.sum(c * c) < 30, lambda c: 2 * c + gd.tanh(c @ w), x, 6),
    "gradient": lambda w, x: gd.grad(lambda v: gd.sum(gd.sin(x @ v)))(w),
    "compiled": lambda w, x: gd.compile(lambda a, b: gd.cos(a @ b))(x, w),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_orders_of_gradients(name, run):
    def derivatives(mapping, w, xs):
        def cost(w, xs):
            return gd.sum(gd.sin(mapping(lambda x: FUNCTIONS[name](w, x))(xs)))

        second = gd.grad(lambda w, xs: sum(gd.sum(g * g) for g in gd.grad(cost, (0, 1))(w, xs)), (0, 1))
        return gd.value_and_grad(cost, (0, 1))(w, xs), second(w, xs)

    assert_close(run(lambda w, xs: derivatives(gd.vmap, w, xs))(W, X), derivatives(looped, W, X))


def test_variables_get_their_summed_gradient_and_never_go_stale(run):
    w = gd.Variable(W)
    mapped = run(gd.vmap(lambda x: gd.tanh(x @ w)))
    for _ in range(2):
        assert_close(gd.gradients(mapped(X).sum(), [w]), gd.gradients(gd.tanh(X @ w).sum(), [w]))
        w.assign(w * 2)


@pytest.mark.parametrize(
    "within",
    [
        lambda i, f: f(),
        lambda i, f: gd.cond(i > 1, f, lambda: gd.zeros(())),
        lambda i, f: gd.scan(lambda c, x: (f(c), None), gd.zeros(()), gd.ones(2))[0],
        lambda i, f: gd.scan(lambda c, x: (f(c), None), gd.zeros(()), gd.ones(2), i % 3)[0],
    ],
)
def test_no_gradient_of_a_shared_weight_is_made_for_each_example(within):
    w, table = gd.Variable(np.ones((17, 19))), gd.Variable(np.ones((23, 17)))

    def loss(i):
        return within(i, lambda shift=0: gd.tanh((table[i] + shift) @ w).sum())

    step = gd.compile(lambda i: gd.gradients(gd.vmap(loss)(i).sum(), [w, table]))
    assert max(np.prod(kind.shape) for node in step.graph(np.arange(5)).nodes for kind in node.types) == table.size


def test_each_example_draws_for_itself(run):
    def draws(x):
        inner = gd.vmap(lambda y: gd.random.uniform(2))(x)
        return gd.concat([inner.reshape(-1), gd.scan(lambda c, _: (c, gd.random.uniform()), None, length=2)[1]])

    mapped = run(gd.vmap(draws))
    found = np.stack([mapped(X).numpy(), mapped(X).numpy()])
    assert len(np.unique(found)) == found.size
    gd.random.seed(0)
    np.testing.assert_array_equal(gd.vmap(draws)(X).numpy(), found[0])


def test_the_gradient_sees_the_same_draws(run):
    def both(x):
        y, pullback = gd.vjp(gd.vmap(nn.Dropout(0.5)), x)
        return y, pullback(x)[0]

    assert_close(*run(both)(X))


def test_checks_count_only_for_steps_that_an_example_takes(run):
    def countdown(x, steps):
        def step(c, _):
            gd.check(c > 0, "too far")
            return c - 1, None

        gd.scan(step, x, length=steps)
        return x

    mapped = run(gd.vmap(countdown))
    assert mapped(np.array([1, 4, -5]), np.array([1, 4, 0])).tolist() == [1, 4, -5]
    with pytest.raises(ValueError, match="too far"):
        mapped(np.array([1, 4, -5]), np.array([2, 4, 0]))


def test_only_the_branch_that_an_example_takes_can_fail_or_run_for_ever(run):
    def factor_or_count(x):
        def count():
            return gd.while_loop(lambda c: c[0] != 0, lambda c: (c[0] + 1, c[1] + 1), (x, 0 * x))[1]

        return gd.cond(x > 0, lambda: gd.linalg.cholesky(x.reshape(1, 1))[0, 0], count)

    assert run(gd.vmap(factor_or_count))(np.array([4.0, -3.0, 0.0, 9.0, -1.0])).tolist() == [2, 3, 0, 3, 1]
    assert run(gd.vmap(factor_or_count))(np.zeros(0)).tolist() == []


def test_rejection_sampling_draws_until_each_example_is_content(run):
    def sample(bound):
        return gd.while_loop(lambda u: u > bound, lambda u: gd.random.uniform(dtype="float64"), 1.0)

    found = run(gd.vmap(sample))(np.full(200, 0.2)).numpy()
    assert found.max() <= 0.2 and len(set(found)) == 200 and abs(found.mean() - 0.1) < 0.02


def test_the_stop_at_nan_sees_the_results():
    with gd.stop_at_non_finite(), pytest.raises(FloatingPointError, match=__file__):
        gd.vmap(gd.log)(X)


def test_placeholders():
    w, xs = gd.Variable(W), gd.placeholder((5, 3), "float64")
    cost = gd.vmap(lambda x: x @ w)(xs).sum() + gd.vmap(lambda row: row * xs[0])(W).sum()
    graph = gd.Graph([xs], gd.gradients(cost, [w]) + [cost]).compile()
    w.assign(2 * W)
    assert_close(list(graph(X)), [X.T @ np.ones((5, 3)), (2 * X @ W).sum() + (W * X[0]).sum()])


STATE = gd.Variable(0.0)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: gd.vmap(gd.add)(X, W), ValueError, r"\(5, 3\) has 5 .* \(3, 3\) has 3"),
        (lambda: gd.vmap(gd.add, (0,))(X, X), ValueError, "in_axes"),
        (lambda: gd.vmap(gd.add)(X, 2.0), ValueError, "float has no axis 0"),
        (lambda: gd.vmap(gd.sin, 2)(X), ValueError, "no axis 2"),
        (lambda: gd.vmap(gd.sin, None)(X), ValueError, "at least one"),
        (lambda: gd.vmap(gd.sin, out_axes=None)(X), ValueError, "differs"),
        (lambda: gd.vmap(gd.sin, out_axes=2)(X), ValueError, "out_axes"),
        (lambda: gd.vmap(lambda x: STATE.assign(x[0]))(X), gd.TraceError, "assigns a Variable"),
        (lambda: gd.vmap(lambda x: (x[0] * STATE).backward())(X), gd.GradientError, "gd.grad"),
        (lambda: gd.vmap(lambda x: x + np.random.rand())(X), gd.TraceError, "gd.random"),
    ],
)
def test_refusals_name_the_users_line(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert __file__ in str(caught.value) and STATE.item() == 0 and STATE.grad is None


@pytest.mark.parametrize("scale", [2.0, np.float64(2), np.array(2.0)])
def test_a_scalar_that_is_passed_by_keyword_is_shared(run, scale):
    scaled = gd.vmap(lambda x, scale: x * scale)
    assert run(lambda x, scale: scaled(x, scale=scale))(np.arange(2.0), scale).tolist() == [0, 2]


def test_no_examples_have_no_result_to_share():
    with pytest.raises(ValueError, match="no examples"):
        gd.vmap(lambda x: gd.ones(2), out_axes=None)(np.ones(0))
