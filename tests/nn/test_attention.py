"""Attention against its formula, whole and in blocks."""

import tracemalloc

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.layers import assert_matches, attention, normal, standardized

pytestmark = pytest.mark.cuda_host


@pytest.fixture(params=["whole", "in blocks"])
def either_way(request, monkeypatch):
    if request.param == "in blocks":
        for name, value in ("_MOST_SCORES_A_HEAD", 0), ("_SCORES_A_BLOCK", 0), ("_FEWEST_QUERIES_A_BLOCK", 3):
            monkeypatch.setattr(nn.attention, name, value)
        monkeypatch.setattr(nn.attention, "_without_dropout", nn.attention._attention)  # which has no plans yet


def hiding(visible):
    return np.where(visible, 0, -np.inf)


def test_a_query_that_sees_nothing_gives_zeros(either_way):
    visible = normal(2, 1, 7, 5) > 0
    visible[:, :, 3] = False
    assert_matches(
        lambda q, k, v: nn.scaled_dot_product_attention(q, k, v, visible),
        lambda q, k, v: attention(q, k, v, hiding(visible)),
        normal(2, 3, 7, 4),
        normal(3, 5, 4),
        normal(2, 3, 5, 9),
    )


def test_a_causal_mask_a_learned_bias_and_shared_heads(either_way):
    assert_matches(
        lambda q, k, v, bias: nn.scaled_dot_product_attention(q, k, v, bias, is_causal=True, enable_gqa=True),
        lambda q, k, v, bias: attention(q, k.repeat(2, 0), v.repeat(2, 0), bias + hiding(np.tri(7, 9))),
        normal(4, 7, 3),
        normal(2, 9, 3),
        normal(2, 9, 5),
        normal(9),
    )


def test_the_backward_pass_drops_what_the_forward_pass_did(either_way):
    def run(q, v):
        out, pullback = gd.vjp(lambda v: nn.scaled_dot_product_attention(q, q, v, dropout_p=0.5), v)
        return out, pullback(gd.eye(7, dtype="float64"))[0]

    results = []
    for function in run, gd.compile(run):
        gd.random.seed(0)
        weights, transposed = (x.numpy() for x in function(normal(7, 3), np.eye(7)))
        np.testing.assert_allclose(transposed, weights.T)
        assert 0.25 < np.mean(weights == 0) < 0.75
        results.append(weights)
    np.testing.assert_allclose(*results)


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrap", [lambda f: f, gd.compile], ids=["eager", "compiled"])
def test_long_sequences_never_hold_all_their_scores(wrap):
    x = normal(4096, 4).astype("float32")
    gradient = wrap(gd.grad(lambda x: nn.scaled_dot_product_attention(x, x, x).sum()))
    tracemalloc.start()
    gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096**2 * 4 / 2


def heads_by_hand(x, p, bias, prefix=""):
    """For 3 heads, in PyTorch's layout of the weights."""
    packed = x @ p[prefix + "in_proj_weight"].T + p[prefix + "in_proj_bias"]
    mixed = [attention(*parts, bias) for parts in zip(*(np.split(third, 3, -1) for third in np.split(packed, 3, -1)))]
    return np.concatenate(mixed, -1) @ p[prefix + "out_proj.weight"].T + p[prefix + "out_proj.bias"]


def loaded(layer):
    arrays = {name: normal(*x.shape[::-1], seed=i) / 2 for i, (name, x) in enumerate(layer.state_dict().items())}
    return layer.load_torch_state_dict(arrays), arrays


PADDING = np.arange(5) >= np.array([[5], [2]])


@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(need_weights):
    (layer, p), x, later = loaded(nn.MultiheadAttention(6, 3, dtype="float64")), normal(5, 2, 6), np.tri(5) == 0
    expected = heads_by_hand(x.swapaxes(0, 1), p, hiding(~later & ~PADDING[:, None])).swapaxes(0, 1)
    for key in x, x.copy():
        out, weights = layer(x, key, key, PADDING, need_weights, later)
        np.testing.assert_allclose(out.numpy(), expected)
        assert np.allclose(weights.numpy().sum(-1), np.ones((2, 5))) if need_weights else weights is None
    with pytest.raises(ValueError, match="batch_first=False"):
        layer(x, x[:, :1], x[:, :1])


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer(norm_first):
    layer, p = loaded(nn.TransformerEncoderLayer(6, 3, 6, batch_first=True, norm_first=norm_first, dtype="float64"))

    def attended(x):
        return heads_by_hand(x, p, hiding(~PADDING[:, None]), "self_attn.")

    def fed_forward(x):
        return np.maximum(x @ p["linear1.weight"].T + p["linear1.bias"], 0) @ p["linear2.weight"].T + p["linear2.bias"]

    def norm(x, name):
        return standardized(x, -1) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def reference(x):
        for part, name in (attended, "norm1"), (fed_forward, "norm2"):
            x = x + part(norm(x, name)) if norm_first else norm(x + part(x), name)
        return x

    layer.eval()
    assert_matches(lambda x: layer(x, src_key_padding_mask=PADDING), reference, normal(2, 5, 6), compiled=norm_first)
