"""Infinities, zero weights, extreme scales, and data or arguments that must be refused."""

import numpy as np
import pytest
import scipy.sparse

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.gpu

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("order", [2, 3, 0.5, -2])
@pytest.mark.parametrize("dtype, scale", [("f", 1e30), ("f", 1e-30), ("d", 1e200), ("d", 1e-200)])
def test_a_norm_scales_with_its_argument(run, order, dtype, scale):
    x = np.array([1.0, -2.0, 2.0])
    norm = np.linalg.norm(x, order)
    value, slope = run(gd.value_and_grad(lambda x: gd.linalg.vector_norm(x, ord=order)))((x * scale).astype(dtype))
    assert value.dtype == dtype
    expected = [norm, *np.sign(x) * (abs(x) / norm) ** (order - 1)]
    np.testing.assert_allclose([value.item() / scale, *slope.numpy()], expected, rtol=1e-5)


def test_norms_of_zeros_and_infinities(run):
    rows = np.array([[0, 0], [INF, 1], [NAN, 1], [3, 4]])
    np.testing.assert_array_equal(run(lambda x: gd.linalg.vector_norm(x, axis=1))(rows).numpy(), [0, INF, NAN, 5])
    slope = run(gd.grad(lambda x: gd.linalg.vector_norm(x, ord=0.5, axis=1).sum()))(np.array([[0.0, 9], [0, 0]]))
    np.testing.assert_allclose(slope.numpy(), [[0, 1], [0, 0]])


@pytest.mark.parametrize("pair", [[INF, 1], [INF, INF], [-INF, -INF], [-INF, INF], [-INF, 2]])
def test_logsumexp_agrees_with_logaddexp_at_infinities(run, pair):
    ours = run(gd.value_and_grad(gd.logsumexp))(np.array(pair))
    expected = gd.value_and_grad(lambda x: gd.logaddexp(x[0], x[1]))(np.array(pair))
    assert [x.tolist() for x in ours] == [x.tolist() for x in expected]


@pytest.mark.parametrize(
    "loss, logits",
    [
        (lambda z: nn.binary_cross_entropy_with_logits(z, [1, 0]), [INF, -INF]),
        (lambda z: nn.binary_cross_entropy_with_logits(z, [0, 1], [0, 0]), [INF, -INF]),
        (lambda z: nn.binary_cross_entropy_with_logits(z, [1], pos_weight=0), [-INF]),
        (lambda z: nn.cross_entropy(z, [0]), [[INF, 1]]),
        (lambda z: nn.cross_entropy(z, [[1.0, 0.0]]), [[INF, 1]]),
        (lambda z: nn.cross_entropy(z, [0, 1], [0, 1]), [[-INF, 1], [-INF, 1]]),
        (lambda z: nn.elastic_net_penalty(z, 0.0), [INF, 1]),
    ],
)
def test_infinite_logits_that_are_right_or_have_no_weight_cost_nothing(run, loss, logits):
    value, slope = run(gd.value_and_grad(loss))(np.float32(logits))
    assert value.item() == 0
    assert not slope.numpy().any()


def test_logits_that_are_wrong_or_meaningless_show_in_the_loss(run):
    losses = run(lambda z: nn.cross_entropy(z, [1, 1, 1], reduction="none"))([[INF, 0], [NAN, 0], [-INF, -INF]])
    np.testing.assert_array_equal(losses.numpy(), [INF, NAN, NAN])


@pytest.mark.parametrize("number", [0.0, 1.0, 0.25, -0.5])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: nn.cross_entropy(gd.where(x > 0, x, -INF), 2, label_smoothing=s),
        lambda x, s: nn.cross_entropy(gd.where(x > 0, x, -INF), 0, label_smoothing=s),
        lambda x, s: nn.dropout(x, s) + gd.random.uniform(3),
        lambda x, s: nn.dropout(gd.arange(3), s),
        lambda x, s: nn.hardtanh(x, 0.0, s),
        lambda x, s: nn.LeakyReLU(s)(x) + nn.ELU(s)(x),
        lambda x, s: nn.softplus(x, s),
        lambda x, s: nn.hinge_loss(x, [1, 1, 0], margin=s),
        lambda x, s: nn.elastic_net_penalty(x, 0.5, s),
        lambda x, s: gd.random.uniform(3, 0.1, s),
    ],
)
def test_a_number_passed_as_an_argument_acts_as_one_written_in_place(backend, f, number):
    def outcome(f):
        gd.random.seed(1)
        try:
            return f(gd.tensor([-1, 0.5, 2], "float32"), number).numpy()
        except ValueError:
            return np.array(-12345)

    np.testing.assert_allclose(outcome(gd.compile(f, backend=backend)), outcome(f), rtol=1e-5, strict=True)


def test_a_layers_own_argument_gets_its_gradient(run):
    assert run(gd.grad(lambda slope: nn.LeakyReLU(slope)([-3.0, 1.0]).sum()))(np.array(0.5)).item() == -3


@pytest.mark.parametrize("value", [NAN, INF, 3e9, np.array(NAN), np.float32(-INF)])
@pytest.mark.parametrize(
    "write", [lambda x, v: x.at[:1].set(v), gd.full_like, lambda x, v: gd.pad(x, 1, constant_values=v)]
)
def test_integers_take_no_float_that_they_cannot_hold(run, write, value):
    with pytest.raises(ValueError, match="cannot hold"):
        run(write)(gd.tensor([1, 2], "int32"), value)
    assert run(write)(gd.tensor([1, 2], "int32"), -7.5).tolist()[0] == -7


@pytest.mark.parametrize(
    "data",
    [
        np.array([[1, "NaT"]], "m8[s]"),
        np.array([["2020", "2021"]], "M8[ns]"),
        [[np.timedelta64(1, "ns"), 2.0]],
        np.array([[1j, 2]]),
        [np.ma.array([1.0, 2.0], mask=[0, 1])],
        [[1.0, np.ma.masked]],
    ],
)
def test_layers_refuse_what_is_no_number(data):
    with pytest.raises(TypeError, match=r"not numbers|complex|mask"):
        nn.Linear(2, 1)(data)


def test_a_repeated_true_of_a_sparse_matrix_counts_once(run):
    matrix = scipy.sparse.coo_array(([True] * 3, ([0, 0, 1], [1, 1, 0])), shape=(2, 2))
    assert run(lambda a: a @ gd.tensor([2.0, 3.0]))(matrix).tolist() == [3, 2]
    assert matrix.nnz == 3


def test_a_shape_too_large_to_count_is_refused(run):
    with pytest.raises(ValueError, match=r"more elements|too"):
        run(lambda x: gd.broadcast_to(x, (2**40, 2**24)).sum())(np.ones(1))


def test_misleading_indices_name_their_cure():
    with pytest.raises(TypeError, match=r"x\.at\[i, j\]"):
        gd.eye(2).at[0][1]
    with pytest.raises(gd.TraceError, match="arange"):
        gd.compile(lambda x, i: x[:, i : i + 2])(np.eye(4), np.array(1))


@pytest.mark.parametrize("f", [gd.softmax, gd.log_softmax])
def test_softmax_of_a_matrix_needs_an_axis(f):
    with pytest.raises(ValueError, match="axis=-1"):
        f(np.eye(2))
    np.testing.assert_allclose(f(np.eye(2), axis=None).numpy().ravel(), f([1, 0, 0, 1]).numpy())
