"""Each rewrite makes the graph that it promises, and none changes a result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl.backend import rewrite
from graphdl.devices.discovery import cpu_kernels
from graphdl.ir.rewrites import simplifications

EDGES = np.array([[np.inf, np.nan, 2.0], [-0.0, -3.0, 0.0]])


def ops(graph):
    return [node.op.name for node in graph.nodes if node.inputs and node.op.name != "broadcast_to"]


def summed_products(x):
    """x.T @ x, as the gradient of a weight that a loop uses at every step."""

    def total(w):
        return gd.scan(lambda c, row: (c + gd.sum((row[None] @ w) * row), None), 0.0, x)[0]

    return gd.grad(total)(gd.ones((x.shape[1],) * 2))


CASES = {
    "dead code": (lambda x: (gd.exp(x), -x)[1], ["negative"]),
    "common subexpressions": (lambda x: gd.sin(x + 1) * gd.sin(x + 1), ["add", "sin", "multiply"]),
    "double negation": (lambda x: gd.negative(-x), []),
    "neutral operands": (lambda x: (1 * x / 1 - 0) ** 1, []),
    "constant condition": (lambda x: gd.where(True, x, gd.exp(x)), []),
    "two transposes": (lambda x: x.T.T, []),
    "two reshapes": (lambda x: x.reshape(6).reshape(3, 2), ["reshape"]),
    "square": (lambda x: x**2, ["multiply"]),
    "slope of a sum": (gd.grad(lambda x: gd.sum(gd.sin(x))), ["cos"]),
    "transposed product": (lambda x: (x.T @ gd.exp(x)).T, ["exp", "permute_dims", "matmul"]),
    "root of a square": (lambda x: gd.sqrt(x**2), ["multiply", "sqrt"]),
    "square of a root": (lambda x: gd.sqrt(x) ** 2, ["sqrt", "multiply"]),
    "times zero": (lambda x: x * 0, ["multiply"]),
    "plus zero": (lambda x: x + 0, ["add"]),
    "minus itself": (lambda x: x - x, ["subtract"]),
    "over itself": (lambda x: x / x, ["divide"]),
    "log of exp": (lambda x: gd.log(gd.exp(x)), ["exp", "log"]),
    "zeros of both signs": (lambda x: 1 / (x * 0.0) + 1 / (x * -0.0), ["multiply", "divide"] * 2 + ["add"]),
    "narrowing cast": (lambda x: (x / 3).astype("float32").astype("float64"), ["divide", "astype", "astype"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_graph_and_its_results(backend, case):
    f, expected = CASES[case]
    compiled = gd.compile(f, backend=backend)
    assert sorted(ops(compiled.graph(EDGES))) == sorted(expected)
    got, eager = compiled(EDGES).numpy(), f(gd.tensor(EDGES)).numpy()
    assert_allclose(got, eager, rtol=1e-12)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(eager[got == 0]))


def test_constants_are_folded():
    p = gd.placeholder(3)
    graph = gd.Graph([p], [gd.exp(gd.where(True, np.zeros(3, np.float32), p)) + np.ones(3)])
    assert "exp" in ops(graph)
    assert ops(graph.optimized()) == []
    assert graph.compile()(np.ones(3))[0].tolist() == [2, 2, 2]


def test_work_on_a_broadcast_is_done_once():
    graph = gd.compile(lambda x: gd.exp(gd.broadcast_to(x, (1000, 3)))).graph(np.ones(3))
    assert [node.types[0].shape for node in graph.nodes if node.op.name == "exp"] == [(3,)]


def test_an_update_that_changes_nothing_is_dropped():
    w = gd.Variable(np.ones(2))
    assert not gd.Graph([], [], {w: w * 1}).optimized().updates


def test_loops_lose_what_nothing_uses_and_what_never_changes():
    def f(xs, k):
        return gd.scan(lambda c, x: ((c[0] + x * gd.exp(k) * 1, gd.sin(c[1])), gd.cos(x)), (k, k), xs)[0][0]

    graph = gd.compile(f).graph(np.ones(4), np.ones(()))
    assert ops(graph) == ["exp", "scan"]
    assert ops(graph.outputs[0].node.attrs["body"]) == ["multiply", "add"]


def test_summed_products_leave_the_loop(backend):
    compiled, x = gd.compile(summed_products, backend=backend), np.arange(12.0).reshape(4, 3)
    assert "matmul" in ops(compiled.graph(x))
    assert_allclose(compiled(x), x.T @ x)


@pytest.mark.parametrize(
    "rule", simplifications(cpu_kernels), ids=lambda rule: getattr(rule.replace, "func", rule.replace).__name__
)
def test_each_rule_is_safe_by_itself(rule):
    p = gd.placeholder(EDGES.shape, "float64")
    graph = gd.Graph([p], [f(p) for f, _ in CASES.values()] + [summed_products(p)])
    program = gd.backend.get_backend("numpy").compile
    for got, expected in zip(program(rewrite(graph, [rule])).run([EDGES]), program(graph).run([EDGES])):
        assert_allclose(got, expected, rtol=1e-12)
