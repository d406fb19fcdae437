import copy
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.gpu


class Tied(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 2)
        self.rest = {"blocks": [nn.Dropout(), self.first], "heads": nn.ModuleList([nn.Linear(2, 1, bias=False)])}
        self.seen = gd.Variable(0, trainable=False)
        self.itself = self


def test_a_module_finds_each_variable_once():
    net = Tied()
    assert [name for name, _ in net.named_parameters()] == ["first.weight", "first.bias", "rest.heads.0.weight"]
    assert list(net.state_dict())[-1] == "seen"
    assert [name for name, _ in net.named_children()] == ["first", "rest.blocks.0", "rest.heads"]
    assert not any(module.training for module in net.eval().modules())
    assert "(first): Linear(in_features=2, out_features=2)" in repr(net)


def test_a_state_dict_is_a_snapshot_and_loads_whole_or_not_at_all():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    best, before = net.state_dict(), net[0].weight.numpy()
    net.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.zeros_(layer.weight))
    with pytest.raises(ValueError, match=r"1\.bias"):
        net.load_state_dict(best | {"1.bias": np.zeros(4)})
    with pytest.raises(ValueError, match="missing"):
        net.load_state_dict({"0.weight": before})
    assert not net[0].weight.numpy().any()
    net.load_state_dict(best)
    np.testing.assert_array_equal(net[0].weight.numpy(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_and_mode_and_shares_nothing(clone):
    net = Tied().eval()
    other = clone(net)
    nn.init.zeros_(net.first.weight)
    assert other.rest["blocks"][1] is other.first and other.first.weight.numpy().all() and not other.first.training


def test_mistakes_with_modules_are_named():
    layer = nn.Linear(3, 2)
    with pytest.raises(TypeError, match=r"weight\.assign"):
        layer.weight = layer.weight * 2
    with pytest.raises(ValueError, match="3 features"):
        layer(np.ones((3, 2)))
    with pytest.raises(TypeError, match=r"nn\.ReLU\(\)"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(ValueError, match="cpu"):
        layer.to("abacus")
    with pytest.raises(ValueError, match="probability"):
        nn.Dropout(20)


def test_linear_casts_dense_and_sparse_input(run):
    layer, x = nn.Linear(3, 2), np.array([[1, 0, 2], [0, 0, 3]])
    for form in (x, scipy.sparse.csr_array(x)):
        y = run(layer)(form)
        assert y.dtype == np.float32
        np.testing.assert_allclose(y.numpy(), x @ layer.weight.numpy() + layer.bias.numpy(), atol=1e-6)


def test_a_generator_of_its_own_leaves_the_default_alone():
    before = gd.random.default_generator.state.item()

    def output():
        own = gd.random.Generator(3)
        net = nn.Sequential(nn.Embedding(4, 3, generator=own), nn.Maxout(3, 8, generator=own), nn.Dropout(0.5, own))
        nn.init.kaiming_normal_(net[1].weight, generator=own)
        return net([1, 2]).tolist()

    assert output() == output() and gd.random.default_generator.state.item() == before


ACTIVATIONS = [
    (nn.Sigmoid(), scipy.special.expit),
    (nn.Tanh(), np.tanh),
    (nn.Hardtanh(), lambda x: np.clip(x, -1, 1)),
    (nn.ReLU(), lambda x: np.maximum(x, 0)),
    (nn.LeakyReLU(0.1), lambda x: np.maximum(x, 0.1 * x)),
    (nn.PReLU(dtype="float64"), lambda x: np.maximum(x, 0.25 * x)),
    (nn.ELU(0.5), lambda x: np.maximum(x, 0) + 0.5 * np.expm1(np.minimum(x, 0))),
    (nn.GELU(), lambda x: x * scipy.special.ndtr(x)),
    (nn.GELU("tanh"), lambda x: x * scipy.special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    (nn.Softplus(2), lambda x: np.logaddexp(2 * x, 0) / 2),
]


def value_and_slope(f, x):
    return f(x), gd.grad(lambda x: f(x).sum())(x)


def test_activations_and_their_slopes(run):
    x = np.array([-1000, -3, -0.4, 0.2, 2, 1000])
    results = run(lambda x: [value_and_slope(layer, x) for layer, _ in ACTIVATIONS])(x)
    for (value, slope), (layer, f) in zip(results, ACTIVATIONS):
        np.testing.assert_allclose(value.numpy(), f(x), atol=1e-12, err_msg=repr(layer))
        np.testing.assert_allclose(slope.numpy(), (f(x + 1e-5) - f(x - 1e-5)) / 2e-5, atol=1e-7, err_msg=repr(layer))


def test_activations_keep_float32_and_nan():
    for layer, _ in ACTIVATIONS:
        y = (nn.PReLU() if isinstance(layer, nn.PReLU) else layer)(np.float32([np.nan]))
        assert y.dtype == np.float32 and math.isnan(y.item())


def test_slopes_at_kinks():
    kinks = [(nn.relu, 0), (nn.leaky_relu, 0), (nn.ELU(0.5), 0), (nn.hardtanh, -1), (nn.hardtanh, 1), (nn.softplus, 0)]
    assert [gd.grad(f)(float(x)).item() for f, x in kinks] == [0, 0.01, 0.5, 0, 0, 0.5]


def test_prelu_learns_a_slope_a_feature():
    layer = nn.PReLU(2)
    layer([[-1, 2], [-3, -5]]).sum().backward()
    assert layer.weight.grad.tolist() == [-4, -5]


def test_maxout_over_x_and_zero_is_relu():
    layer = nn.Maxout(2, 2, bias=False)
    layer.weight.assign([[1, 0, 0, 0], [0, 0, 1, 0]])
    assert layer([[-1, 2], [3, -4]]).tolist() == [[0, 2], [3, 0]]


def test_dropout_follows_the_mode_without_compiling_again(run):
    layer, x = nn.Dropout(0.25), np.ones((100, 100), "float32")
    f = run(layer)
    first, second = f(x).numpy(), f(x).numpy()
    assert set(np.unique(first)) == {0, np.float32(4 / 3)} and abs((first == 0).mean() - 0.25) < 0.02
    assert (first != second).any() and (first[0] != first[1]).any()
    layer.eval()
    np.testing.assert_array_equal(f(x).numpy(), x)
    layer.train()
    assert not f(x).numpy().all() and getattr(f, "compilations", 2) == 2
    assert not nn.dropout(x * np.inf, 1).numpy().any()


@pytest.mark.parametrize(
    "fill, variance",
    [
        (nn.init.xavier_uniform_, 2 / 450),
        (lambda w: nn.init.xavier_normal_(w, nn.init.calculate_gain("tanh")), 25 / 9 * 2 / 450),
        (nn.init.kaiming_normal_, 2 / 400),
        (lambda w: nn.init.kaiming_uniform_(w, 0.5, "fan_out"), 2 / 1.25 / 50),
        (lambda w: w, 1 / 3 / 400),
    ],
)
def test_initial_variance(fill, variance):
    assert np.mean(fill(nn.Linear(400, 50).weight).numpy() ** 2) == pytest.approx(variance, rel=0.04)


def test_an_embedding_is_one_hot_rows_times_the_table(run):
    layer, indices = nn.Embedding(4, 2, padding_idx=-1), np.array([[2, 0], [2, 3]])

    def lookup(indices):
        vectors = layer(indices)
        vectors.sum().backward()
        return vectors

    lookup = run(lookup)
    np.testing.assert_array_equal(lookup(indices).numpy(), np.eye(4)[indices] @ layer.weight.numpy())
    assert layer.weight.grad.numpy()[:, 0].tolist() == [1, 0, 2, 0] and not layer.weight.numpy()[3].any()
    for bad in (4, -1):
        with pytest.raises(IndexError, match=f"embedding index {bad}"):
            lookup(indices * 0 + bad)


def test_pretrained_vectors_are_frozen_unless_asked():
    assert [w.trainable for w in nn.Embedding.from_pretrained(np.eye(2)).parameters()] == [False]
    layer = nn.EmbeddingBag.from_pretrained(np.eye(2), freeze=False, mode="sum", sparse=True)
    assert layer([[0, 1, 1]]).tolist() == [[1, 2]] and layer.parameters()[0].sparse


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_leave_out_padding_and_may_be_empty(run, mode):
    bags = [[], [1, 0, 5, 5, 2], [0, 0], [3], []]
    layer = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=0)
    flat, offsets = np.concatenate(bags).astype(int), np.cumsum([0, *map(len, bags[:-1])])
    padded = np.array([bag + [0] * (5 - len(bag)) for bag in bags])

    def pooled(table):
        rows = [table[[i for i in bag if i]] for bag in bags]
        return np.array([getattr(x, mode)(0) if len(x) else np.zeros(3) for x in rows])

    def with_gradient(*args):
        y = layer(*args)
        return y, gd.gradients(y.sum(), [layer.weight])[0]

    table = layer.weight.numpy().astype(float)
    slopes = [(pooled(table + step) - pooled(table)).sum() / 1e-6 for step in 1e-6 * np.eye(18).reshape(18, 6, 3)]
    for y, gradient in run(lambda a, b, c: [with_gradient(a, b), with_gradient(c)])(flat, offsets, padded):
        np.testing.assert_allclose(y.numpy(), pooled(table), atol=1e-6)
        np.testing.assert_allclose(gradient.numpy().ravel(), slopes, atol=1e-5)


def test_bag_offsets_and_weights():
    table = np.eye(3)
    options = {"mode": "sum", "per_sample_weights": [2, 3, 4, 5], "include_last_offset": True}
    assert nn.embedding_bag([0, 1, 1, 2], table, [0, 1, 3], **options).tolist() == [[2, 0, 0], [0, 7, 0]]
    assert nn.embedding_bag(np.zeros(0, int), table, [0, 0], mode="max").tolist() == [[0, 0, 0]] * 2
    for offsets in ([1, 2], [0, 3, 2], [0, 5]):
        with pytest.raises(IndexError if max(offsets) > 4 else ValueError, match="offset"):
            nn.embedding_bag([0, 1, 1, 2], table, offsets)
