import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.gpu

LAYERS = [nn.RNN, nn.LSTM, nn.GRU]
rng = np.random.default_rng(0)


def weights_of(module, suffix=""):
    found = [getattr(module, name + suffix) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    return [0 if w is None else w.numpy() for w in found]


def numpy_step(module, weights, x, h, c):
    w_ih, w_hh, b_ih, b_hh = weights
    a, b = x @ w_ih + b_ih, h @ w_hh + b_hh
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        i, f, g, o = np.split(a + b, 4, -1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        return expit(o) * np.tanh(c), c
    if isinstance(module, nn.GRU | nn.GRUCell):
        (ar, az, an), (br, bz, bn) = np.split(a, 3, -1), np.split(b, 3, -1)
        z = expit(az + bz)
        return (1 - z) * np.tanh(an + expit(ar + br) * bn) + z * h, c
    return np.tanh(a + b) if module.nonlinearity == "tanh" else np.maximum(a + b, 0), c


def numpy_layer(layer, x, h0, c0):
    """One sequence through a bidirectional stack."""
    last = []
    for depth in range(layer.num_layers):
        outputs = np.zeros((2, len(x), layer.hidden_size))
        for side, suffix in enumerate([f"_l{depth}", f"_l{depth}_reverse"]):
            h, c = h0[len(last)], c0[len(last)]
            for t in range(len(x))[:: -1 if side else 1]:
                h, c = numpy_step(layer, weights_of(layer, suffix), x[t], h, c)
                outputs[side, t] = h
            last.append((h, c))
        x = np.hstack(outputs)
    return x, *map(np.array, zip(*last))


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def numeric_gradient(loss, w):
    start, found = w.numpy(), np.zeros(w.shape)
    for index in np.ndindex(w.shape):
        for sign in (1, -1):
            moved = start.copy()
            moved[index] += sign * 1e-6
            w.assign(moved)
            found[index] += sign * loss().item() / 2e-6
    w.assign(start)
    return found


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.RNNCell, {}), (nn.RNNCell, {"nonlinearity": "relu"}), (nn.LSTMCell, {}), (nn.GRUCell, {})]
)
def test_cells_follow_their_formulas(kind, options, bias):
    cell = kind(3, 4, bias, dtype="float64", **options)
    x, h, c = rng.normal(size=(2, 3)), rng.normal(size=(2, 4)), rng.normal(size=(2, 4))
    for found, expected in (
        (cell(x, (h, c) if kind is nn.LSTMCell else h), numpy_step(cell, weights_of(cell), x, h, c)),
        (cell(x[0]), numpy_step(cell, weights_of(cell), x[0], np.zeros(4), np.zeros(4))),
    ):
        for a, b in zip(parts(found), expected):
            assert_allclose(a.numpy(), b, atol=1e-12)


def test_weights_have_pytorchs_names_order_and_range():
    layer = nn.LSTM(30, 25, 2, bidirectional=True)
    names = [name for name, _ in layer.named_parameters()]
    assert names[:5] == ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0", "weight_ih_l0_reverse"]
    assert (len(names), layer.weight_ih_l0.shape, layer.weight_ih_l1_reverse.shape) == (16, (30, 100), (50, 100))
    for w in layer.parameters():  # the forget gate's bias too, which has no offset
        assert w.dtype == np.float32
        assert 0.18 < np.abs(w.numpy()).max() <= 0.2


@pytest.mark.parametrize("kind", LAYERS)
def test_a_padded_batch_equals_its_sentences_taken_singly(kind, run):
    layer = kind(3, 2, 2, bidirectional=True, dtype="float64")
    lengths = np.array([2, 0, 4, 1])
    x, (h0, c0), probe = rng.normal(size=(5, 4, 3)), rng.normal(size=(2, 4, 4, 2)), rng.normal(size=(5, 4, 4))
    x[np.arange(5)[:, None] >= lengths] = np.nan

    def apply(x, h0, c0, probe, lengths=None):
        def loss(x, h0, c0):
            output, state = layer(x, (h0, c0) if kind is nn.LSTM else h0, lengths)
            return gd.sum(output * probe) + sum(gd.sum(part**2) for part in parts(state)), (output, *parts(state))

        with_inputs, results = gd.grad(loss, (0, 1), has_aux=True)(x, h0, c0)
        return results, with_inputs, gd.gradients(loss(x, h0, c0)[0], layer.parameters())

    (output, *state), (to_x, to_h), to_weights = run(apply)(x, h0, c0, probe, lengths)
    totals = [0] * len(to_weights)
    for i, n in enumerate(lengths):
        expected = numpy_layer(layer, x[:n, i], h0[:, i], c0[:, i])
        for a, b in zip([output[:n, i], *(part[:, i] for part in state)], expected):
            assert_allclose(a.numpy(), b, atol=1e-12)
        assert not output[n:, i].numpy().any()
        assert not to_x[n:, i].numpy().any()
        if not n:
            assert_allclose(to_h[:, i].numpy(), 2 * h0[:, i])
            continue
        _, (alone_x, alone_h), alone_weights = apply(x[:n, i], h0[:, i], c0[:, i], probe[:n, i])
        assert_allclose(to_x[:n, i].numpy(), alone_x.numpy(), atol=1e-12)
        assert_allclose(to_h[:, i].numpy(), alone_h.numpy(), atol=1e-12)
        totals = [total + g.numpy() for total, g in zip(totals, alone_weights)]
    for g, total in zip(to_weights, totals):
        assert_allclose(g.numpy(), total, atol=1e-12)


@pytest.mark.parametrize("kind", LAYERS)
def test_layer_gradients_match_finite_differences(kind):
    layer, x = kind(2, 2, dtype="float64"), rng.normal(size=(3, 2, 2))

    def loss():
        return gd.sum(layer(x, lengths=[3, 2])[0] ** 2)

    for w, g in zip(layer.parameters(), gd.gradients(loss(), layer.parameters())):
        assert_allclose(g.numpy(), numeric_gradient(loss, w), atol=1e-7)


@pytest.mark.parametrize("kind", LAYERS)
def test_sentences_between_gaps_equal_those_taken_singly(kind, run):
    layer = kind(3, 2, 2, batch_first=True, bidirectional=True, dtype="float64")
    sentences = [np.s_[0, :2], np.s_[0, 3:6], np.s_[1, 1:2], np.s_[1, 4:5]]
    x, gaps = np.full((2, 6, 3), np.nan), np.ones((2, 6), bool)
    for place in sentences:
        x[place], gaps[place] = rng.normal(size=x[place].shape), False

    def apply(x, gaps=None):
        output, _ = layer(x, gaps=gaps)
        return output, gd.gradients(gd.sum(output**2), layer.parameters())

    (output, gradients), alone = run(apply)(x, gaps), [apply(x[place]) for place in sentences]
    assert not output.numpy()[gaps].any()
    for place, (expected, _) in zip(sentences, alone):
        assert_allclose(output.numpy()[place], expected.numpy(), atol=1e-12)
    for i, g in enumerate(gradients):
        assert_allclose(g.numpy(), sum(found[i].numpy() for _, found in alone), atol=1e-12)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_wide_layer_runs_define_by_run_in_native_stretches_with_the_same_gradients(kind):
    layer, rng = kind(3, 24, bidirectional=kind is nn.GRU, dtype="float64"), np.random.default_rng(0)
    x = gd.tensor(rng.standard_normal((7, 2, 3)), requires_grad=True)

    def results():
        output, state = layer(x, lengths=[6, 3])
        loss = (output**2).sum() + sum((part**3).sum() for part in state)
        return [output, *gd.gradients(loss, [x, *layer.parameters()])]

    with gd.no_compile():
        expected = results()
    for actual, value in zip(results(), expected, strict=True):
        np.testing.assert_allclose(actual.numpy(), value.numpy(), atol=1e-12)


def test_native_stretches_have_second_derivatives():
    layer, x = nn.GRU(8, 24, dtype="float64"), np.random.default_rng(0).normal(size=(2, 3, 8))
    slope = gd.grad(lambda x: (layer(x, lengths=[2, 1, 0])[0] ** 2).sum())
    curvature = gd.grad(lambda x: (slope(x) ** 2).sum())
    with gd.no_compile():
        expected = curvature(x).numpy()
    np.testing.assert_allclose(curvature(x).numpy(), expected, atol=1e-12)


def test_batch_first_moves_the_steps_but_not_the_state():
    plain, swapped = nn.GRU(3, 4, bidirectional=True), nn.GRU(3, 4, batch_first=True, bidirectional=True)
    swapped.load_state_dict(plain.state_dict())
    x = rng.integers(3, size=(5, 2, 3))
    (a, h), (b, k) = plain(x, lengths=[5, 3]), swapped(x.swapaxes(0, 1), lengths=[5, 3])
    assert a.dtype == np.float32
    assert_allclose(a.numpy(), b.numpy().swapaxes(0, 1), atol=1e-6)
    assert_allclose(h.numpy(), k.numpy(), atol=1e-6)
    assert_allclose(swapped(x[:, 0])[0].numpy(), b[0].numpy(), atol=1e-6)


def test_a_carried_state_continues_a_sequence():
    layer, x = nn.LSTM(3, 4, 2), rng.normal(size=(6, 2, 3))
    assert_allclose(layer(x[4:], layer(x[:4])[1])[0].numpy(), layer(x)[0][4:].numpy(), atol=1e-6)


def test_dropout_acts_between_layers_and_only_in_training():
    x = rng.normal(size=(4, 2, 3))
    single, stacked = nn.RNN(3, 8, dropout=0.5), nn.RNN(3, 8, 2, dropout=0.5)
    assert_array_equal(single(x)[0].numpy(), single(x)[0].numpy())
    first, second = stacked(x)[0].numpy(), stacked(x)[0].numpy()
    assert first.all()
    assert (first != second).any()
    assert_array_equal(stacked.eval()(x)[0].numpy(), stacked(x)[0].numpy())


def test_one_program_serves_every_length_of_a_bucket():
    layer, x = nn.LSTM(2, 3), rng.normal(size=(8, 1, 2))
    last = gd.compile(lambda x, lengths: layer(x, lengths=lengths)[1][0])
    for n in range(9):
        assert_allclose(last(x, np.array([n])).numpy(), layer(x[:n])[1][0].numpy(), atol=1e-6)
    assert last.compilations == 1
    for wrong in -1, 9:
        with pytest.raises(IndexError, match="sequence length"):
            last(x, np.array([wrong]))


def test_tree_cell_follows_its_formulas():
    cell = nn.TreeLSTMCell(3, 2, dtype="float64")
    w = {name: x.numpy() for name, x in cell.state_dict().items()}
    x, (hl, cl, hr, cr) = rng.normal(size=(5, 3)), rng.normal(size=(4, 5, 2))
    kept = expit(hl @ w["weight_forget_left"] + w["bias_forget"]) * cl
    kept += expit(hr @ w["weight_forget_right"] + w["bias_forget"]) * cr
    for state, gates, inherited in (
        (cell.leaf(x), x @ w["weight_leaf"], 0),
        (cell((hl, cl), (hr, cr)), np.hstack([hl, hr]) @ w["weight_children"], kept),
    ):
        i, o, u = np.split(gates + w["bias"], 3, 1)
        c = expit(i) * np.tanh(u) + inherited
        assert_allclose([part.numpy() for part in state], [expit(o) * np.tanh(c), c], atol=1e-12)


def test_a_compiled_tree_cell_has_the_gradients_of_finite_differences():
    cell, (a, b, c) = nn.TreeLSTMCell(2, 2, dtype="float64"), rng.normal(size=(3, 2))

    def loss(leaf=cell.leaf, join=cell):
        return gd.sum(join(leaf(a), join(leaf(b), leaf(c)))[0] ** 2)

    found = gd.gradients(loss(gd.compile(cell.leaf), gd.compile(cell.forward)), cell.parameters())
    for w, g in zip(cell.parameters(), found):
        assert_allclose(g.numpy(), numeric_gradient(loss, w), atol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(3, 0), "hidden_size must be a positive integer"),
        (lambda: nn.GRU(3, 4, 1.5), "num_layers must be a positive integer"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda: nn.LSTM(3, 4)(np.ones((5, 2, 7))), "must hold the 3 features"),
        (lambda: nn.LSTM(3, 4)(np.ones(3)), "a sequence with 2 axes"),
        (lambda: nn.LSTM(3, 4)(np.ones((5, 2, 3)), np.ones((2, 1, 2, 4))), r"a pair \(h, c\)"),
        (lambda: nn.GRU(3, 4)(np.ones((5, 2, 3)), np.ones((2, 4))), r"must have shape \(1, 2, 4\)"),
        (lambda: nn.GRU(3, 4)(np.ones((5, 2, 3)), lengths=[5]), r"lengths must have shape \(2,\)"),
        (lambda: nn.GRU(3, 4)(np.ones((5, 2, 3)), gaps=np.ones((5, 2))), "gaps must be booleans"),
        (lambda: nn.GRUCell(3, 4)(np.ones((2, 3)), np.ones(4)), r"must have shape \(2, 4\)"),
        (lambda: nn.TreeLSTMCell(3, 4)(np.ones(3), np.ones(3)), r"cell.leaf\(x\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
