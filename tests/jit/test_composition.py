"""Parts of the engine used together: compiled layers, frozen weights, two optimisers, threads and long loops."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import graphdl as gd
from graphdl import nn, optim
from graphdl.backends.lowering import Launch, Loop, lower

X = np.ones((3, 2), "float32")


def test_a_compiled_layer_still_belongs_to_its_model():
    for wrap in (gd.compile, lambda layer: gd.compile(layer.forward)):
        inner = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        net = nn.Sequential(wrap(inner), nn.Linear(2, 1)).eval()
        assert [name for name, _ in net.named_parameters()] == ["0.0.weight", "0.0.bias", "1.weight", "1.bias"]
        assert not inner[1].training


def test_frozen_weights_stay_put_until_they_are_thawed(run):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    opt = optim.SGD(net.parameters(), lr=0.1)
    step = run(lambda x: (gd.sum(net(x)).backward(), opt.step())[0])
    for frozen in (False, True, False):
        net[0].requires_grad_(not frozen)
        before = [layer.weight.numpy() for layer in net]
        step(X)
        assert [np.array_equal(layer.weight.numpy(), old) for layer, old in zip(net, before)] == [frozen, False]


def test_backward_can_be_kept_to_some_leaves(run):
    a, b = gd.Variable(2.0), gd.Variable(3.0)
    run(lambda: (a * b).backward(inputs=[a]))()
    assert a.grad.item() == 3 and b.grad is None


def test_rates_of_dropout_and_smoothing_may_be_traced(run):
    def f(x, p):
        return nn.dropout(x, p), nn.cross_entropy(x * [1, 2], np.array([0, 1, 1]), label_smoothing=p)

    for p in (0.0, 0.25, 1.0):
        gd.random.seed(0)
        expected = f(gd.tensor(X), p)
        gd.random.seed(0)
        for got, wanted in zip(run(f)(gd.tensor(X), p), expected):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-6, strict=True)
    with pytest.raises((ValueError, IndexError), match=r"must lie in \[0, 1\]"):
        run(f)(X, 1.5)


def test_scalars_are_the_same_at_every_step_of_a_scan(backend):
    step = gd.compile(lambda x, i, s: x[i] * s, backend=backend)
    assert step.scan(np.eye(3), np.int64(1), np.float64(2)).tolist() == [0, 2, 0]


def test_a_compiled_function_gets_tensors_inside_a_trace_too():
    inner = gd.compile(lambda a, v: a.at[0].set(v))
    assert gd.compile(lambda v: inner(np.zeros(2), v))(1.0).tolist() == [1, 0]


def test_a_feed_that_does_not_fit_its_placeholder_is_refused():
    p = gd.placeholder(1, "int32")
    with pytest.raises(OverflowError, match="int32"):
        gd.Graph([p], [p + 1]).compile()(np.array([2**32 + 1]))


def test_guards_see_patterns_dispatch_and_the_labels_of_a_series():
    class Box:
        __match_args__ = ("held",)

    box, series = Box(), pd.Series([1.0, 2.0], ["a", "b"])
    vars(box)["held"] = 1
    scale = functools.singledispatch(lambda value: 1)

    @gd.compile
    def f(x):
        match box:
            case Box(value):
                return x * value * scale(value) * series["a"]

    results = [f(1.0).item()]
    for change in (
        lambda: vars(box).update(held=3),
        lambda: scale.register(int, lambda value: 5),
        lambda: setattr(series, "index", ["b", "a"]),
    ):
        change()
        results.append(f(1.0).item())
    assert results == [1, 3, 15, 30]


def test_threads_never_get_the_same_draw():
    with ThreadPoolExecutor(2) as pool:
        draws = pool.map(lambda _: [gd.random.uniform(dtype="float64").item() for _ in range(1500)], range(2))
    assert len({x for some in draws for x in some}) == 3000


def test_a_large_product_runs_on_a_small_stack():
    program = """
import threading, numpy as np, graphdl as gd
a, f = np.ones((256, 2048), "float32"), gd.compile(lambda a: a @ a.T)
f(a)
threading.stack_size(128 * 1024)
threading.Thread(target=lambda: print(f(a).numpy().min())).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "2048.0\n"


def test_gradients_in_parts_do_not_pile_up():
    w = gd.Variable(np.zeros(4))
    for _ in range(200):
        (w[0] + w[1] + w[2]).backward()
    assert len(getattr(w._grad, "parts", ())) < 16 and w.grad.tolist() == [200, 200, 200, 0]


def test_a_loop_that_sums_products_keeps_its_memory():
    def f(w):
        return gd.scan(lambda c, _: (c + w @ gd.random.normal((16, 16)), None), w, length=100_000)[0]

    assert lower(gd.compile(f).graph(np.ones((16, 16), "float32"))).arena_size < 20_000


def test_the_gradient_of_a_lookup_in_a_loop_costs_a_row_a_step():
    def f(table, ids):
        return gd.scan(lambda c, i: (gd.tanh(c + table[i]), None), gd.zeros(4), ids)[0].sum()

    table, ids, compiled = np.ones((1000, 4)), np.array([3, 7, 3]), gd.compile(gd.grad(f))
    np.testing.assert_allclose(compiled(table, ids).numpy(), gd.grad(f)(table, ids).numpy())
    loops = [step for step in lower(compiled.graph(table, ids)).steps if isinstance(step, Loop)]
    assert max(np.prod(x.kernel.shape) for loop in loops for x in loop.body if isinstance(x, Launch)) == 4


def test_a_scan_that_runs_define_by_run_matches_results_by_key():
    step = gd.compile(lambda x: {"a": x, "b": -x} if x > 1 else {"b": -x, "a": x})
    with gd.no_compile():
        assert step.scan(np.arange(4.0))["a"].tolist() == [0, 1, 2, 3]
        with pytest.raises(ValueError, match="nested differently"):
            gd.compile(lambda x: (x, x) if x > 1 else (x,)).scan(np.arange(4.0))
