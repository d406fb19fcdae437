import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from graphdl.ir.rounding import ROUND
from support.bfloat16 import EDGES, assert_close, normal, rounded

pytestmark = pytest.mark.cuda_host


def bfloat16():
    return gd.matmul_precision("bfloat16")


def test_operands_round_to_the_nearest_and_ties_to_even(run):
    with bfloat16():
        got = run(lambda x: x[:, None] @ gd.ones((1, 1), "float32"))(gd.tensor(EDGES))
    np.testing.assert_array_equal(got.numpy()[:, 0], rounded(EDGES).astype("float32"), strict=True)


SHAPES = [((5, 9), (9, 4)), ((9,), (9,)), ((5, 9), (9,)), ((2, 5, 9), (9, 4)), ((5, 9), (3, 9, 4)), ((40, 1), (1, 30))]


@pytest.mark.parametrize("left, right", SHAPES)
def test_products_of_every_shape(run, left, right):
    a, b = normal(*left), normal(*right)
    with bfloat16():
        assert_close(run(lambda a, b: a @ b)(gd.tensor(a), gd.tensor(b)), rounded(a) @ rounded(b))


def test_contractions_round_and_other_dtypes_do_not(run):
    a, b = normal(5, 9), normal(9, 4)

    def products(a, b):
        return gd.einsum("ij,jk->ik", a, b), gd.tensordot(a, b, 1), gd.dot(a, b), a.astype("float64") @ b

    with bfloat16():
        *narrow, wide = run(products)(gd.tensor(a), gd.tensor(b))
    for got in narrow:
        assert_close(got, rounded(a) @ rounded(b))
    np.testing.assert_allclose(wide.numpy(), a.astype("float64") @ b, rtol=1e-12)


@gd.custom_gradient(lambda g, out, a, b: (g @ b.T, a.T @ g))
def with_own_rule(a, b):
    return a @ b


@gd.batched
def batched_cell(row, b):
    return row @ b


WAYS = {
    "operator": gd.matmul,
    "compiled": gd.compile(lambda a, b: a @ b),
    "linear": nn.linear,
    "custom gradient": with_own_rule,
    "rematerialize": gd.rematerialize(lambda a, b: a @ b),
    "vmap": lambda a, b: gd.vmap(lambda row: row @ b)(a),
    "scan": lambda a, b: gd.scan(lambda carry, row: (carry, row @ b), 0.0, a)[1],
    "batched": lambda a, b: gd.stack([batched_cell(row, b) for row in a]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_has_the_precision_of_its_product_wherever_it_is_taken(run, way):
    a, b, g = normal(3, 40), normal(40, 30), normal(3, 30)

    def passes(a, b, g, forward, backward):
        with gd.matmul_precision(forward):
            y, pull_back = gd.vjp(WAYS[way], a, b)
        with gd.matmul_precision(backward):
            return y, *pull_back(g)

    for forward, backward in [("float32", "bfloat16"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]:
        x, w, h = (rounded(x) if forward == "bfloat16" else x for x in (a, b, g))
        results = run(passes)(gd.tensor(a), gd.tensor(b), gd.tensor(g), forward, backward)
        for got, wanted in zip(results, [x @ w, h @ w.T, x.T @ h], strict=True):
            assert_close(got, wanted)


def test_second_derivatives_round_too(run):
    a, b, g, h = normal(3, 8), normal(8, 5), normal(3, 5), normal(3, 8)

    def slope(b):
        return gd.sum(gd.grad(lambda a: gd.sum(a @ b * g))(gd.tensor(a)) * h)

    with bfloat16():
        assert_close(run(gd.grad(slope))(gd.tensor(b)), rounded(h).T @ rounded(g))


def test_compiled_and_fused_functions_follow_the_block(backend):
    x, w = normal(64, 128), gd.Variable(normal(128, 64))
    step = gd.compile(lambda x: x @ w, backend=backend)
    for function in (step, lambda x: step.scan(x[None])[0], lambda x: nn.linear(x, w)):
        for _ in range(2):
            assert_close(function(x), x @ w.numpy())
            with bfloat16():
                assert_close(function(x), rounded(x) @ rounded(w.numpy()))
    assert step.compilations == 2


@pytest.mark.parametrize("channels", [3, 64])
def test_a_convolution_is_that_of_rounded_operands(run, channels):
    x, w, g = normal(2, 16, 16, channels), normal(3, 3, channels, channels), normal(2, 16, 16, channels)

    def passes(x, w, g):
        y, pull_back = gd.vjp(lambda x, w: nn.conv2d(x, w, padding=1), x, w)
        return y, *pull_back(g)

    expected = passes(*(gd.tensor(rounded(x)) for x in (x, w, g)))
    with bfloat16():
        for got, wanted in zip(run(passes)(*map(gd.tensor, (x, w, g))), expected):
            assert_close(got, wanted.numpy())


def test_solvers_and_factorisations_keep_their_accuracy(run):
    def results(a):
        answers = gd.linalg.lstsq(a, a[0])[0], gd.linalg.pinv(a), gd.linalg.det(a), gd.linalg.solve(a, a[0])
        return sum(gd.sum(x) for x in (*answers, gd.linalg.svdvals(a)))

    a = gd.tensor(normal(5, 5))
    expected = run(gd.value_and_grad(results))(a)
    with bfloat16():
        for got, wanted in zip(run(gd.value_and_grad(results))(a), expected):
            np.testing.assert_array_equal(got.numpy(), wanted.numpy())


def test_each_tensor_is_rounded_once_and_every_product_says_so():
    def loss(w, kernel, x):
        rows = nn.conv2d(x, kernel, padding=1).reshape(-1, 8)
        return gd.sum(gd.sin(gd.vmap(lambda row: row @ w.T)(rows)))

    with bfloat16():
        graph = gd.compile(gd.grad(loss, (0, 1))).graph(normal(5, 8), normal(3, 3, 2, 8), normal(2, 6, 6, 2))
    assert {node.attrs["precision"] for node in graph.nodes if node.op.name == "matmul"} == {"bfloat16"}
    sizes = [np.prod(node.types[0].shape) for node in graph.nodes if node.op.name == ROUND]
    assert sorted(sizes) == [40, 144, 144, 360, 576, 576]  # and not the 1,296 of the patches


@pytest.mark.parametrize("precision", ["float16", "high", None, np.float32])
def test_other_precisions_are_refused(precision):
    with pytest.raises(ValueError, match='needs "float32" or "bfloat16"'):
        gd.matmul_precision(precision)


def test_attention_rounds_alike_with_and_without_its_weights():
    layer, x = nn.MultiheadAttention(8, 2), normal(5, 3, 8)
    with gd.matmul_precision("bfloat16"):
        with_weights, without = (layer(x, x, x, need_weights=need)[0].numpy() for need in (True, False))
    np.testing.assert_allclose(with_weights, without, atol=1e-6)


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="generator"):
        gd.matmul_precision("bfloat16")(lambda: (yield))
