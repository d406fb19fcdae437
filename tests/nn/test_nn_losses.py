import math

import numpy as np
import pytest
from scipy.special import log_softmax

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.gpu

LOGITS = np.random.default_rng(0).normal(size=(5, 3))
LABELS = np.array([0, 2, -100, 2, 1])
WEIGHTS = np.array([0.5, 2, 3])


def slopes(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)


def row_losses(logits, weight, smoothing):
    shares = (1 - smoothing) * (LABELS[:, None] == np.arange(3)) + smoothing / 3
    return -(shares * weight * log_softmax(logits, 1)).sum(1) * (LABELS >= 0)


@pytest.mark.parametrize("weight, smoothing", [(None, 0), (WEIGHTS, 0.2)])
def test_cross_entropy(run, weight, smoothing):
    def losses(x, y):
        def loss(x, reduction="mean"):
            return nn.cross_entropy(x, y, weight, label_smoothing=smoothing, reduction=reduction)

        return loss(x, "none"), loss(x, "sum"), loss(x), gd.grad(loss)(x)

    full = np.ones(3) if weight is None else weight
    rows, total = row_losses(LOGITS, full, smoothing), full[LABELS[LABELS >= 0]].sum()
    expected = (
        rows,
        rows.sum(),
        rows.sum() / total,
        slopes(lambda x: row_losses(x, full, smoothing).sum() / total, LOGITS),
    )
    for found, wanted in zip(run(losses)(LOGITS, LABELS), expected):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-8)


def test_cross_entropy_at_the_edges(run):
    both = run(gd.value_and_grad(nn.cross_entropy))
    loss, gradient = both(np.float32([[1000, -1000, -np.inf], [np.nan] * 3]), np.array([1, -100]))
    assert loss.dtype == np.float32 and loss.item() == 2000 and gradient.tolist() == [[1, -1, 0], [0, 0, 0]]
    zeros = np.zeros((2, 3), "float32")
    assert both(zeros, np.array([0, 2]))[0].item() == pytest.approx(math.log(3))
    loss, gradient = both(zeros, np.array([-100, -100]))
    assert loss.item() == 0 and not gradient.numpy().any()
    for bad in (3, -1):
        with pytest.raises(IndexError, match=f"label {bad}"):
            both(zeros, np.array([0, bad]))


def test_labels_as_users_hold_them():
    logits, labels = LOGITS[:, :2], np.array([0, 1, 1, 0, 1])
    expected = -log_softmax(logits, 1)[np.arange(5), labels].mean()
    for form in (
        labels.tolist(),
        labels.astype(bool),
        labels.astype("uint8"),
        labels.astype("int8"),
        np.eye(2)[labels],
    ):
        assert nn.cross_entropy(logits, form).item() == pytest.approx(expected)
    assert nn.cross_entropy(logits[None], labels[None], ignore_index=None).item() == pytest.approx(expected)
    assert nn.cross_entropy([[0, -np.inf]], [[1.0, 0.0]]).item() == 0
    with pytest.raises(ValueError, match=r"labels of shape \(5,\)"):
        nn.cross_entropy(logits, labels[:, None])
    with pytest.raises(TypeError, match="label must be an integer"):
        nn.cross_entropy(logits, labels + 0.5)


def test_binary_cross_entropy(run):
    both = run(gd.value_and_grad(lambda x, y: nn.binary_cross_entropy_with_logits(x, y, reduction="sum")))
    loss, gradient = both(np.float32([-60, 0, 1000]), np.array([1, 0, 1]))
    assert loss.item() == pytest.approx(60 + math.log(2))
    np.testing.assert_allclose(gradient.numpy(), [-1, 0.5, 0], atol=1e-7)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        both(np.float32([0, 0, 0]), np.array([1, -1, 1]))


def test_binary_cross_entropy_with_weights():
    p, y = 1 / (1 + np.exp(-LOGITS)), np.linspace(0, 1, 15).reshape(5, 3)
    expected = -WEIGHTS * (4 * y * np.log(p) + (1 - y) * np.log(1 - p))
    found = nn.binary_cross_entropy_with_logits(LOGITS, y, WEIGHTS, pos_weight=4, reduction="none")
    np.testing.assert_allclose(found.numpy(), expected)
    with pytest.raises(ValueError, match="broadcast"):
        nn.binary_cross_entropy_with_logits(LOGITS[:, :1], y[:, :1], np.ones(5))


def test_hinge(run):
    hinge = run(lambda s, y: nn.hinge_loss(s, y, reduction="none"))
    scores = np.array([2, 0.5, 0.5])
    assert hinge(scores, np.array([1, 1, -1])).tolist() == hinge(scores, np.array([1, 1, 0])).tolist() == [0, 0.5, 1.5]
    assert hinge(np.array([[3, 1, 2.5], [3, 1, 2], [3, 1, 1]]), np.array([0, 1, 0])).tolist() == [0.5, 3, 0]
    with pytest.raises(ValueError, match="-1 or 0"):
        hinge(scores, np.array([1, 2, 1]))


def test_the_perceptron_leaves_zero_and_keeps_its_mistake_bound():
    x = np.random.default_rng(1).uniform(-1, 1, (80, 2))
    x = x[abs(x @ [0.6, 0.8]) > 0.2]
    y, w, mistakes = np.sign(x @ [0.6, 0.8]), gd.Variable(np.zeros(2)), 0
    for row, label in list(zip(x, y)) * 3:
        (g,) = gd.gradients(nn.perceptron_loss(row @ w, label), [w])
        w -= g
        mistakes += g.numpy().any()
    assert 0 < mistakes <= 2 / 0.2**2 and (np.sign(x @ w.numpy()) == y).all()
    assert gd.grad(nn.perceptron_loss)(np.zeros(3), 1).tolist() == [0.5, -1, 0.5]


def test_regression_losses_refuse_to_broadcast():
    x = np.float32([1, 4])
    assert nn.mse_loss(x, [0.0, 1.0]).item() == 5 and nn.mse_loss(x, [0.0, 1.0]).dtype == np.float32
    assert nn.l1_loss(x, [2, 1], reduction="sum").item() == 4
    for loss in (nn.mse_loss, nn.l1_loss, nn.binary_cross_entropy_with_logits, nn.hinge_loss):
        with pytest.raises(ValueError, match="shape"):
            loss(x[:, None], [0, 1])
    with pytest.raises(ValueError, match="reduction"):
        nn.mse_loss(x, x, reduction="average")


def test_penalties(run):
    a, b = gd.Variable(np.float32([3, -4, 0])), gd.Variable(np.float32([[1]]))

    def penalties(alpha):
        net = nn.elastic_net_penalty(iter([a, b]), alpha, 0.25)
        return nn.l1_penalty(a, alpha), nn.l2_penalty([a, b], alpha), net, gd.gradients(net, [a])[0]

    results = run(penalties)(2.0)
    assert [x.tolist() for x in results] == [14, 26, 23.5, [5, -6.5, 0]]
    assert {x.dtype for x in results} == {np.dtype("float32")}


def test_a_loss_as_a_module_holds_its_options():
    criterion = nn.HuberLoss(reduction="sum", delta=2)
    compiled, x, y = gd.compile(criterion), np.array([1.0, 5]), np.zeros(2)
    assert criterion(x, y).item() == compiled(x, y).item() == 0.5 + 8
    criterion.delta = 1
    assert compiled(x, y).item() == 0.5 + 4.5
    assert nn.NLLLoss([1, 3])(-np.array([[1.0, 2], [3, 4]]), [0, 1]).item() == (1 + 3 * 4) / 4
    with pytest.raises(TypeError, match=r"MSELoss: .*'delta'"):
        nn.MSELoss(delta=1)
