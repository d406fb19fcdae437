"""gd.scan against Python loops and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphdl as gd
from graphdl import nn, optim

pytestmark = pytest.mark.cuda_host

RNG = np.random.default_rng(0)
W, H, XS = RNG.normal(size=(3, 3)) / 2, RNG.normal(size=(2, 3)), RNG.normal(size=(4, 2, 3))


def rnn(w, h, xs, length=None, reverse=False):
    def cell(h, x):
        h = gd.tanh(h @ w + x)
        return h, h * x

    return gd.scan(cell, h, xs, length, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_values_at_every_run_time_length(run, reverse):
    f = run(lambda n: rnn(W, H, XS, n, reverse))
    for n in range(5):
        h, ys = H, np.zeros_like(XS)
        for t in range(n)[:: -1 if reverse else 1]:
            h = np.tanh(h @ W + XS[t])
            ys[t] = h * XS[t]
        for got, expected in zip(f(np.array(n)), (h, ys)):
            assert_allclose(got, expected, atol=1e-12)
    assert getattr(f, "compilations", 1) == 1
    for n in (-1, 5):
        with pytest.raises(IndexError, match="scan length"):
            f(np.array(n))


def total(result):
    carry, ys = result
    return gd.sum(gd.sin(carry)) + gd.sum(ys * ys)


def nested(w, h, xs, n):
    def outer(h, x):
        h, ys = gd.scan(lambda c, row: (gd.tanh(c @ w * row + h), c), h, x)
        return h, ys[1]

    return total(gd.scan(outer, h, xs, n))


def several_carries(w, h, xs, n):
    def cell(state, x):
        a, b, count = state["a"], state["b"], state["count"]
        return {"a": b, "b": gd.sin(a * x) @ w.T, "count": count + 1}, (gd.argmax(x), a * count)

    state, (_, ys) = gd.scan(cell, {"a": gd.ones((2, 3)), "b": h, "count": 0}, xs, n)
    return total((state["a"], ys))


def captured(w, h, xs, n):
    squared = w @ w
    return total(gd.scan(lambda c, t: (c * xs[t] @ squared, h), h, gd.arange(4), n))


def library_op(w, h, xs, n):
    return total(gd.scan(lambda c, x: (gd.linalg.solve(w + 3 * np.eye(3), (c + x).T).T, gd.sort(c)), h, xs, n))


def grad_in_the_body(w, h, xs, n):
    return total(gd.scan(lambda c, x: (c - gd.grad(lambda c: gd.sum(gd.sin(c @ w) * x))(c), c), h, xs, n))


LOSSES = {
    "rnn": lambda w, h, xs, n: total(rnn(w, h, xs, n)),
    "reverse": lambda w, h, xs, n: total(rnn(w, h, xs, n, reverse=True)),
    "carry only": lambda w, h, xs, n: gd.sum(rnn(w, h, xs, n)[0] ** 2),
    "ys only": lambda w, h, xs, n: gd.sum(rnn(w, h, xs, n)[1] ** 2),
    "no xs": lambda w, h, xs, n: total(gd.scan(lambda c, _: (gd.sin(c @ w), c), h, length=3)),
    "no carry": lambda w, h, xs, n: gd.sum(gd.scan(lambda _, x: (None, gd.sin(x @ w * h)), None, xs, n)[1]),
    **{f.__name__: f for f in (nested, several_carries, captured, library_op, grad_in_the_body)},
}


@pytest.mark.parametrize("name", LOSSES)
def test_first_and_second_derivatives(run, name):
    loss, point = LOSSES[name], (W, H, XS)
    direction = [np.cos(3 * x) for x in point]

    def slope(*args):
        return sum(gd.sum(g * d) for g, d in zip(gd.grad(loss, (0, 1, 2))(*args), direction))

    both = run(gd.value_and_grad(slope, (0, 1, 2)))
    for n in map(np.array, (0, 3, 4)):
        ahead, behind = ([gd.tensor(x + e * d) for x, d in zip(point, direction)] + [n] for e in (1e-6, -1e-6))
        first, second = both(*point, n)
        assert first.item() == pytest.approx((loss(*ahead) - loss(*behind)).item() / 2e-6, rel=1e-5, abs=1e-7)
        for got, a, b in zip(second, *(gd.grad(loss, (0, 1, 2))(*args) for args in (ahead, behind))):
            assert_allclose(got, (a - b) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["rnn", "nested", "captured"])
def test_a_compiled_loop_on_an_eager_tape(backend, name):
    def derivatives(loss):
        w = gd.Variable(W)
        (g,) = gd.gradients(loss(lambda n: LOSSES[name](w, gd.tensor(H), gd.tensor(XS), n))(np.array(3)), [w])
        return g.numpy(), gd.gradients(gd.sum(g * g), [w])[0].numpy()

    assert_allclose(derivatives(lambda f: gd.compile(f, backend=backend)), derivatives(lambda f: f), rtol=1e-9)


def test_empty_xs(run):
    (value, g), (h, ys) = run(lambda xs: (gd.value_and_grad(lambda w: total(rnn(w, H, xs)))(W), rnn(W, H, xs)))(XS[:0])
    assert (ys.shape, h.tolist(), g.numpy().any()) == ((0, 2, 3), H.tolist(), False)
    assert value.item() == pytest.approx(np.sin(H).sum())


def test_steps_not_taken_neither_fail_nor_leak_nan(run):
    xs = np.concatenate([XS[:2], np.full_like(XS[:2], np.nan)])
    gradient = gd.grad(lambda w, xs, n: total(rnn(w, H, xs, n)))
    assert_allclose(run(gradient)(W, xs, np.array(2)), gradient(W, XS[:2], 2))


def test_a_check_in_the_body_runs_only_with_the_body(backend):
    lookup = gd.compile(lambda i, n: gd.scan(lambda c, _: (c + gd.ones(2)[i], None), 0.0, length=n)[0], backend=backend)
    assert lookup(np.array(5), np.array(0)).item() == 0
    with pytest.raises(IndexError):
        lookup(np.array(5), np.array(1))


def test_no_steps_give_a_gradient_of_zero(run):
    w, h = gd.Variable(2.0), gd.Variable(3.0)
    run(lambda: gd.scan(lambda c, x: (c * w, c), h, gd.zeros(3), 0)[0].backward())()
    assert (w.grad.item(), h.grad.item()) == (0, 1)


def test_a_length_with_no_bound(run):
    f = run(lambda n: gd.scan(lambda c, _: (c * 2, None), 1, length=n)[0])
    assert [f(np.array(n)).item() for n in (0, 1, 40)] == [1, 2, 2**40]


def test_variables_and_draws_in_the_body(backend):
    def results(wrap):
        gd.random.seed(0)
        w, seen = gd.Variable(W), gd.Variable(np.zeros((2, 3)), trainable=False)

        def cell(h, x):
            seen.assign(seen + x)
            return gd.tanh(h @ w + seen) * gd.random.uniform((2, 3)), gd.random.uniform()

        @wrap
        def step(xs, n):
            h, draws = gd.scan(cell, H, xs, n)
            h.sum().backward()
            return h, draws, gd.random.uniform()

        out = [x for n in (3, 0, 4) for x in (*step(XS, np.array(n)), w.grad, seen.detach())]
        return [x.numpy() for x in out]

    for got, expected in zip(results(lambda f: gd.compile(f, backend=backend)), results(lambda f: f)):
        assert_allclose(got, expected, rtol=1e-9)


def test_training_steps_in_the_body(backend):
    def trained(wrap):
        gd.random.seed(0)
        net = nn.Linear(3, 1)
        opt = optim.Adam(net.parameters(), lr=0.1)

        def cell(_, x):
            loss = gd.mean(net(x) ** 2)
            loss.backward()
            opt.step()
            return None, loss

        losses = wrap(lambda xs: gd.scan(cell, None, xs)[1])(XS)
        return np.concatenate([losses.numpy(), net.weight.numpy().ravel()])

    assert_allclose(trained(lambda f: gd.compile(f, backend=backend)), trained(lambda f: f), rtol=1e-4)


@pytest.mark.parametrize("product", [lambda h, w: h @ w, lambda h, w: h @ w.T, lambda h, w: (w @ h[0])[None] + h])
def test_a_weights_gradient_is_one_product_after_the_loop(product):
    gradient = gd.grad(lambda w, xs: gd.scan(lambda h, x: (gd.tanh(product(h, w) + x), None), xs[0], xs)[0].sum())
    w, xs = RNG.normal(size=(8, 8)), RNG.normal(size=(5, 2, 8))
    compiled = gd.compile(gradient)
    assert_allclose(compiled(w, xs), gradient(w, xs))
    nodes = compiled.graph(w, xs).nodes
    inside = [inner for node in nodes if node.op.name == "scan" for inner in node.attrs["body"].nodes]
    assert [node.types[0].shape for node in nodes if node.op.name == "matmul"] == [(8, 8)]
    assert not [node for node in inside if node.op.name in ("matmul", "add") and node.types[0].shape == (8, 8)]


def test_the_graph_does_not_grow_with_the_length():
    compiled = gd.compile(gd.grad(lambda w, xs: total(rnn(w, H, xs))))
    assert len(compiled.graph(W, np.ones((5000, 2, 3)))) == len(compiled.graph(W, np.ones((5, 2, 3))))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: gd.scan(lambda c, x: (x, None), 0.0, XS), TypeError, "carry must keep"),
        (lambda: gd.scan(lambda c, x: c, 0.0, XS), TypeError, r"return \(carry, y\)"),
        (lambda: gd.scan(lambda c, x: (c, None), 0.0, (XS, H)), ValueError, "leading axis"),
        (lambda: gd.scan(lambda c, x: (c, None), 0.0), ValueError, "length"),
        (lambda: gd.scan(lambda c, x: (c, None), 0.0, length=2.5), TypeError, "integer"),
    ],
)
def test_misuse(run, call, error, text):
    with pytest.raises(error, match=text):
        run(call)()


def test_gradients_that_a_traced_loop_cannot_give_are_refused():
    w = gd.Variable(1.0)
    for f in (
        gd.grad(lambda x, n: gd.scan(lambda c, _: (c * c, None), x, length=n)[0]),
        gd.grad(lambda x, n: gd.scan(lambda c, _: (c * w.assign(w + 1), None), x, length=2)[0]),
        lambda x, n: gd.scan(lambda c, _: (c, (w * w).backward()), x, length=2),
    ):
        with pytest.raises(gd.GradientError):
            gd.compile(f)(1.0, np.array(2))
