"""Define-then-run: placeholders, gradients and Graph."""

import networkx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphdl as gd
from graphdl import nn
from graphdl.base.source import BACKWARD_MARK

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 2))


@pytest.mark.parametrize("penalty_first", [False, True])
def test_momentum_and_penalties_follow_their_variables(backend, penalty_first):
    w, velocity = gd.Variable(W), gd.Variable(np.zeros((3, 2)), trainable=False)
    rate = gd.Variable(0.1, trainable=False)
    p = None if penalty_first else gd.placeholder(X.shape, "float64")
    penalty, decayed = 0.5 * gd.sum(w * w) + 0.01 * gd.sum(abs(w)), 0.9 * velocity
    p = gd.placeholder(X.shape, "float64") if penalty_first else p
    cost = gd.mean((p @ w) ** 2) + penalty
    (g,) = gd.gradients(cost, [w])
    new = decayed - rate * g
    step = gd.Graph([p], [cost], {w: w + new, velocity: new, rate: rate * 0.5}).compile(backend)
    a, v = W, 0
    for i in range(4):
        assert step(X)[0].item() == pytest.approx(np.mean((X @ a) ** 2) + 0.5 * np.sum(a * a) + 0.01 * abs(a).sum())
        v = 0.9 * v - 0.1 * 0.5**i * (X.T @ X @ a / 5 + a + 0.01 * np.sign(a))
        a = a + v
        assert_allclose(w.numpy(), a)


def through_loop(p, w):
    square = w * w
    return gd.scan(lambda c, x: (c * square + x * w, None), 1.0, p)[0]


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize(
    "f",
    [
        lambda p, w: p * gd.where(w > 2, gd.floor(w), -w),
        lambda p, w: p * gd.grad(lambda v: v**3)(w),
        lambda p, w: gd.grad(lambda v: gd.sum(p * v**3))(w),
        lambda p, w: gd.grad(lambda x: gd.sum(x * x * w))(p),
        lambda p, w: p * gd.custom_gradient(lambda g, out, x: g)(gd.sin)(w),
        lambda p, w: gd.no_grad()(lambda: w * w)() * p,
        lambda p, w: gd.compile(lambda x: x * w)(p),
        through_loop,
        lambda p, w: gd.grad(lambda x: through_loop(x, w))(p),
    ],
)
def test_no_expression_of_a_variable_freezes(f, trainable):
    w, p, x = gd.Variable(1.5, trainable), gd.placeholder(2, "float64"), gd.tensor([1.0, 2.0])
    run = gd.Graph([p], [f(p, w)]).compile("numpy")
    w.assign(2.5)
    assert_allclose(run(x)[0].numpy(), f(x, w).numpy())


@pytest.mark.parametrize("trainable", [True, False])
def test_what_cannot_follow_its_variable_is_refused(trainable):
    w, p = gd.Variable(1.0, trainable), gd.placeholder((), "float64")
    with pytest.raises(gd.TraceError, match="freeze"):
        p * gd.compile(lambda: w * 2)()
    fixed = gd.Graph([p], [p * w.detach()]).compile()
    w.assign(5.0)
    assert fixed(2.0)[0].item() == 2


def test_updates_are_simultaneous(backend):
    a, b = gd.Variable(np.zeros(3)), gd.Variable(np.ones(3))
    (before,) = gd.Graph([], [a], {a: b, b: a}).compile(backend)()
    assert (before.tolist(), a.tolist(), b.tolist()) == ([0] * 3, [1] * 3, [0] * 3)


def test_draws_are_fresh_at_each_call(backend):
    net, p = nn.Sequential(nn.Linear(3, 50), nn.Dropout(0.5)), gd.placeholder((5, 3))
    run = gd.Graph([p], [net(p), net(p)]).compile(backend)
    gd.random.seed(1)
    got = [y.numpy() for _ in range(2) for y in run(X)]
    gd.random.seed(1)
    assert_allclose(got, [net(X).numpy() for _ in range(4)], atol=1e-5)


def small_graph():
    p, w = gd.placeholder((4, 3), name="p"), gd.Variable(np.ones(3, np.float32))
    y = p * w + 1
    return gd.Graph([p], [gd.tanh(y * y)], {w: w * 0.5})


@pytest.mark.parametrize("method", ["kahn", "dfs"])
def test_orders_put_every_node_after_its_inputs(method):
    graph = small_graph()
    place = {node: i for i, node in enumerate(graph.order(method))}
    assert place.keys() == set(graph.nodes)
    assert all(place[value.node] < place[node] for node in graph.nodes for value in node.inputs)
    leaves_first = [not node.inputs for node in place] == sorted((not node.inputs for node in place), reverse=True)
    assert leaves_first == (method == "kahn")
    assert gd.Graph([], []).order(method) == []


def test_to_networkx_has_an_edge_for_each_use():
    graph = small_graph()
    exported = graph.to_networkx()
    assert networkx.is_directed_acyclic_graph(exported)
    assert exported.number_of_edges() == sum(len(node.inputs) for node in graph.nodes)
    assert exported.nodes[graph.outputs[0].node] == {"op": "tanh", "shape": (4, 3), "dtype": "float32"}


def test_print_shows_one_line_an_op():
    assert str(small_graph()).splitlines() == [
        "graph(p: float32[4, 3]):",
        "  variable w0: float32[3]",
        "  %0: float32[4, 3] = multiply(p, w0)",
        "  %1: float32[4, 3] = add(%0, 1.0)",
        "  %2: float32[4, 3] = multiply(%1, %1)",
        "  %3: float32[4, 3] = tanh(%2)",
        "  %4: float32[3] = multiply(w0, 0.5)",
        "  w0 <- %4",
        "  return %3",
    ]
    loop = str(gd.compile(lambda xs: gd.scan(lambda c, x: (c + x, None), 0.0, xs[::-1])[0]).graph(np.ones(3)))
    assert "window=[2::-1]" in loop
    assert "\n    body(" in loop


def test_nodes_know_their_line_and_their_pass():
    graph = gd.compile(gd.value_and_grad(lambda x: gd.sin(x))).graph(1.0)
    forward, backward = (value.node.source for value in graph.outputs)
    assert forward.startswith(__file__)
    assert (forward.endswith(BACKWARD_MARK), backward.endswith(BACKWARD_MARK)) == (False, True)


def test_feeds_are_converted_or_refused(backend):
    p, i = gd.placeholder(2), gd.placeholder((), "int64")
    run = gd.Graph([p, i], [p[i]]).compile(backend)
    assert run([1, 2], 1)[0].item() == run(np.array([1.0, 2.0]), np.int32(-1))[0].item() == 2
    for feeds, error in [(([1], 0), ValueError), (([1, 2], 0.5), ValueError), (([1, 2],), TypeError)]:
        with pytest.raises(error, match="input"):
            run(*feeds)
    with pytest.raises(IndexError):
        run([1, 2], 2)


def test_misuse():
    p, q, w = gd.placeholder(2), gd.placeholder(2), gd.Variable([1.0, 2.0])
    for call, error, text in [
        (lambda: gd.Graph([p], [p + q]), gd.TraceError, "not among its inputs"),
        (lambda: gd.Graph([p, p], [p]), TypeError, "distinct placeholders"),
        (lambda: gd.Graph([p], [], {p: p}), TypeError, "Variables"),
        (lambda: gd.Graph([p], [], {w: p[:1]}), ValueError, "shape"),
        (lambda: w.assign(p), gd.TraceError, "updates="),
        (lambda: p.sum().backward(), gd.GradientError, "gd.gradients"),
        (lambda: gd.placeholder((None, 2)), ValueError, "static"),
        (lambda: gd.compile(gd.Graph([], [], {w: w + 1}).compile())(), gd.TraceError, "outside"),
        (lambda: gd.compile(gd.sin).scan(p), gd.TraceError, "placeholders"),
        (lambda: setattr(gd.Graph([p], [p]), "outputs", ()), AttributeError, "immutable"),
    ]:
        with pytest.raises(error, match=text):
            call()
