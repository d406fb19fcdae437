"""The norms, and the losses that take log probabilities, against their formulas."""

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.layers import assert_matches, normal, standardized

pytestmark = pytest.mark.cuda_host

NORMS = {
    "layer": (lambda x, w, b: nn.layer_norm(x, 6, w, b), lambda x: standardized(x, -1)),
    "rms": (lambda x, w, b: nn.rms_norm(x, [6], w) + b, lambda x: x / np.sqrt((x**2).mean(-1, keepdims=True))),
    "batch": (lambda x, w, b: nn.batch_norm(x, None, None, w, b, True), lambda x: standardized(x, (0, 1, 2))),
    "group": (
        lambda x, w, b: nn.group_norm(x, 2, w, b),
        lambda x: np.concatenate([standardized(half, (1, 2, 3)) for half in np.split(x, 2, -1)], -1),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    norm, reference = NORMS[name]
    assert_matches(norm, lambda x, w, b: reference(x) * w + b, normal(5, 7, 9, 6) + 3, normal(6), normal(6, seed=5))


def test_a_large_mean_costs_no_accuracy():
    x = (normal(9, 33) + 1000).astype("float32")
    np.testing.assert_allclose(nn.LayerNorm(33)(x).numpy(), standardized(x.astype(float), -1), atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, gd.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("momentum", "shares"), [(0.25, (0.5625, 0.1875, 0.25)), (None, (0, 0.5, 0.5))])
def test_running_statistics(wrap, momentum, shares):
    layer, a, b = nn.BatchNorm1d(3, momentum=momentum), normal(5, 7, 3), 2 * normal(5, 7, 3, seed=1) + 1
    run = wrap(layer)
    run(a), run(b)
    mean = shares[1] * a.mean((0, 1)) + shares[2] * b.mean((0, 1))
    variance = shares[0] + shares[1] * a.var((0, 1), ddof=1) + shares[2] * b.var((0, 1), ddof=1)
    layer.eval()
    np.testing.assert_allclose(run(a).numpy(), (a - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    assert layer.num_batches_tracked.item() == 2 and len(layer.parameters()) == 2


def test_training_on_one_example_is_refused_and_changes_nothing():
    layer = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        layer(np.ones((1, 3)))
    assert layer.num_batches_tracked.item() == 0 and not layer.running_mean.numpy().any()


def test_losses_and_silu():
    labels, weight, shares = np.array([2, -100, 0, 4, 2]), np.arange(1.0, 6), np.abs(normal(5, 5, seed=3)) * np.tri(5)
    kept = labels >= 0

    def reference(x):
        nll = -(x[kept, labels[kept]] * weight[labels[kept]]).sum() / weight[labels[kept]].sum()
        kl = (shares * (np.log(shares + (shares == 0)) - x)).sum() / 5
        huber = np.where(abs(x - shares) < 0.7, (x - shares) ** 2 / 2, 0.7 * (abs(x - shares) - 0.35)).mean()
        return np.array([nll, kl, huber, (x / (1 + np.exp(-x))).sum()])

    def losses(x):
        kl, huber = nn.kl_div(x, shares, reduction="batchmean"), nn.huber_loss(x, shares, delta=0.7)
        return gd.stack([nn.nll_loss(x, labels, weight), kl, huber, nn.SiLU()(x).sum()])

    assert_matches(losses, reference, normal(5, 5))


def test_classes_that_are_ruled_out_cost_nothing():
    x = np.array([[0, -np.inf]])
    assert nn.nll_loss(x, [0]).item() == nn.kl_div(x, [[1, 0]]).item() == 0


def test_one_hot():
    np.testing.assert_array_equal(nn.one_hot([[2], [0]]).numpy(), np.array([[[0, 0, 1]], [[1, 0, 0]]]), strict=True)
    with pytest.raises(IndexError, match="label"):
        nn.one_hot([3], 3)
    with pytest.raises(gd.TraceError, match="num_classes"):
        nn.one_hot(gd.placeholder((2,), "int64"))
