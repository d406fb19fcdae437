"""Hedge backpropagation against its formulas, in float64."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import log_softmax, logsumexp, softmax

import graphdl as gd
from graphdl.models.hedge.history import WINDOWS, AlphaLog
from graphdl.models.hedge.learning import ClassLearner, NumberLearner, Settings, initial_layers
from graphdl.models.hedge.model import HedgeNetwork, hedge_rule, scaled_losses
from graphdl.models.hedge.standardizer import Standardizer

SIZES, CLASSES = (4, 6, 5, 6), 3


def network(input_head=True, loss_scaling="raw"):
    layers, heads = initial_layers(SIZES, CLASSES, input_head, "glorot", None, gd.random.Generator(1))
    for part in layers + heads:
        part.weight = gd.Variable(part.weight.numpy().astype(np.float64))
        part.bias = gd.Variable(np.full(part.out_features, 0.1))  # off the kink, where a dead layer would put the next
    learner = ClassLearner(HedgeNetwork(layers, heads, loss_scaling), None)
    learner.known.assign(True)
    return learner


def stream(rows):
    X = np.random.default_rng(0).normal(size=(rows, SIZES[0]))
    return X, (X[:, 0] > 0) + (X[:, 1] * X[:, 2] > 0).astype(int)


def event(x, y, learning_rate=0.1, input_boost=0, beta=0.8, floor=0):
    return np.array([*x, y, 1, *Settings(learning_rate, input_boost, beta, floor)], np.float64)


def arrays(net):
    return [
        [[part.weight.numpy(), part.bias.numpy()] for part in parts]
        for parts in (net.network.layers, net.network.heads)
    ]


def flat(layers, heads):
    return [array for pair in layers + heads for array in pair]


def forward(layers, heads, x):
    """The activations, and each head's log-probabilities."""
    hidden = [x]
    for weight, bias in layers:
        hidden.append(np.maximum(hidden[-1] @ weight + bias, 0))
    return hidden, np.array([log_softmax(h @ w + b) for h, (w, b) in zip(hidden[-len(heads) :], heads)])


def alpha_of(net):
    return np.exp(net.network.log_alpha.numpy())


def trace(net, rows, **settings):
    """For each event: alpha before it, the losses of the heads by NumPy, and the mixture's probability of the label."""
    step, records = gd.compile(net.step), []
    for x, y in zip(*stream(rows)):
        alpha, losses = alpha_of(net), -forward(*arrays(net), x)[1][:, y]
        records.append((alpha, losses, step(event(x, y, **settings)).numpy()[y]))
    return map(np.array, zip(*records))


@pytest.mark.parametrize("input_head", [True, False])
def test_a_step_follows_central_differences_of_the_weighted_loss(run, input_head):
    net, x = network(input_head), stream(1)[0][0]
    alpha = softmax(np.arange(len(net.network.heads), dtype=float))
    net.network.log_alpha.assign(np.log(alpha))
    before = arrays(net)
    prediction = run(net.step)(event(x, 1, learning_rate=1)).numpy()
    np.testing.assert_allclose(prediction, alpha @ np.exp(forward(*before, x)[1]), atol=1e-14)
    for old, new in zip(flat(*before), flat(*arrays(net))):
        for index, value in np.ndenumerate(old.copy()):
            objectives = []
            for shift in (1e-5, -1e-5, 0):
                old[index] = value + shift
                objectives.append(-alpha @ forward(*before, x)[1][:, 1])
            assert value - new[index] == pytest.approx((objectives[0] - objectives[1]) / 2e-5, abs=2e-10)


@pytest.mark.parametrize("y, slope", [(11.0, 0.5), (50.0, 1), (-1e300, -1)])
def test_a_regression_head_follows_hubers_loss_on_the_z_score(run, y, slope):
    net, x = (
        NumberLearner(HedgeNetwork(*initial_layers([4], 1, True, "sparse", None, gd.random.Generator(1)), "raw"), None),
        stream(1)[0][0],
    )
    net.target.mean.assign(np.full((2, 1), 10.0)), net.target.variance.assign(np.full((2, 1), 4.0))
    assert run(net.step)(event(x, y)).tolist() == [10]
    np.testing.assert_allclose(net.network.heads[0].weight.numpy()[:, 0], 0.1 * slope * x, rtol=1e-6)


def test_alpha_frozen_on_one_head_is_plain_descent_at_that_depth():
    net = network()
    net.network.log_alpha.assign(np.array([-np.inf, -np.inf, 0, -np.inf]))
    layers, heads = arrays(net)
    plain = [*layers[:2], heads[2]]
    for x, y in zip(*stream(40)):
        hidden, (log_p,) = forward(plain[:2], plain[2:], x)
        delta = np.exp(log_p) - np.eye(CLASSES)[y]
        for h, (weight, bias) in zip(hidden[::-1], plain[::-1]):
            below = (weight @ delta) * (h > 0)
            weight -= 0.1 * np.outer(h, delta)
            bias -= 0.1 * delta
            delta = below
    gd.compile(net.step).scan(np.array([event(x, y, beta=1) for x, y in zip(*stream(40))]))
    for actual, expected in zip(flat(*arrays(net)), flat(layers, heads)):
        np.testing.assert_allclose(actual, expected, atol=1e-13)


def test_the_boost_replaces_alpha_for_the_input_head_alone():
    plain, boosted, x = network(), network(), stream(1)[0][0]
    start = flat(*arrays(plain))
    plain.step(gd.tensor(event(x, 0)))
    boosted.step(gd.tensor(event(x, 0, input_boost=3)))
    for i, (old, usual, new) in enumerate(zip(start, flat(*arrays(plain)), flat(*arrays(boosted)))):
        np.testing.assert_allclose(new - old, (usual - old) * (3 * 4 if i in (6, 7) else 1), atol=1e-14)


@pytest.mark.parametrize(
    ("scaling", "losses", "expected"),
    [
        ("raw", [0, 1, 4], [5 / 9, 5 / 18, 1 / 6]),
        ("minmax", [0, 1, 4], [0.42718678, 0.35921983, 0.21359339]),
        ("clip", [0, 1, 4], [1 / 2, 1 / 4, 1 / 4]),
        ("minmax", [2, 2, 2], [1 / 3, 1 / 3, 1 / 3]),
    ],
)
def test_discount_floor_and_normalisation(run, scaling, losses, expected):
    update = run(lambda log_alpha, losses: hedge_rule(log_alpha, scaled_losses(losses, scaling), 0.5, 0.1))
    log_alpha = update(gd.tensor(np.log(np.full(3, 1 / 3))), gd.tensor(losses, "float64"))
    np.testing.assert_allclose(np.exp(log_alpha.numpy()), expected, atol=1e-8)


def test_alpha_sums_to_one_and_keeps_near_its_floor():
    alphas, losses, _ = trace(network(), 150, beta=0.5, floor=0.1)
    floored = np.maximum(alphas * 0.5**losses, 0.1)[:-1]
    np.testing.assert_allclose(alphas[1:], floored / floored.sum(1, keepdims=True), atol=1e-14)
    np.testing.assert_allclose(alphas.sum(1), 1, atol=1e-14)
    assert (floored == 0.1).any() and alphas.min() >= 0.1 / (1 + 4 * 0.1)


def test_alpha_stays_uniform_without_a_discount():
    alphas, _, _ = trace(network(), 20, beta=1, floor=1 / 4)
    np.testing.assert_allclose(alphas, 1 / 4, atol=1e-15)


@pytest.mark.parametrize("scaling", ["clip", "minmax"])
def test_without_a_floor_alpha_is_a_softmax_and_meets_the_regret_bound(scaling):
    net, beta = network(loss_scaling=scaling), 0.8
    alphas, losses, _ = trace(net, 150, beta=beta)
    above = losses - losses.min(1, keepdims=True)
    costs = np.minimum(losses, 1) if scaling == "clip" else above / above.max(1, keepdims=True)
    np.testing.assert_allclose(alpha_of(net), softmax(np.log(beta) * costs.sum(0)), atol=1e-13)
    assert (alphas * costs).sum() <= (np.log(1 / beta) * costs.sum(0).min() + np.log(4)) / (1 - beta)


def test_raw_losses_give_bayes_rule_and_the_mixture_beats_its_average_head():
    alphas, losses, probabilities = trace(network(), 150, beta=np.exp(-1))
    assert -np.log(probabilities).sum() == pytest.approx(np.log(4) - logsumexp(-losses.sum(0)), abs=1e-11)
    assert (-np.log(probabilities) <= (alphas * losses).sum(1) + 1e-14).all()


def test_a_head_that_is_always_right_gets_all_but_the_floors():
    log_alpha, costs = np.full(19, -np.log(19)), 1.0 * (np.arange(19) > 0)
    for _ in range(200):
        log_alpha = hedge_rule(log_alpha, costs, 0.5, 0.2 / 19).numpy()
    assert np.exp(log_alpha[0]) == pytest.approx(0.81052632, abs=1e-8)


def test_without_a_floor_a_head_comes_back_from_below_the_smallest_float():
    behind = hedge_rule(np.log([0.5, 0.5]), np.array([0.0, 5000]), 0.5, 0.0)
    np.testing.assert_allclose(np.exp(hedge_rule(behind, np.array([5000, 0.0]), 0.5, 0.0).numpy()), 0.5)


def test_the_log_holds_the_mean_of_every_window():
    log, alphas = AlphaLog(2), np.random.default_rng(0).uniform(size=(5000, 2))
    record, done = gd.compile(log.record), 0
    for events in (1, 255, 256, 257, 512, 513, 1500, 4096, 4097, 5000):
        record.scan(alphas[done:events], np.arange(done, events) + 1)
        (ends, means), done = log.read(events), events
        assert ends[-1] == events and min(events, WINDOWS // 2) <= len(ends) <= WINDOWS
        np.testing.assert_allclose(means, [part.mean(0) for part in np.split(alphas[:events], ends[:-1])], atol=1e-10)


def standardized(X, clip=4.0):
    standardizer = Standardizer(X.shape[1], clip)

    def step(x, events):
        z = standardizer(x, events)
        for variable, value in standardizer.updates(x, events).items():
            variable.assign(value)
        return z

    return gd.compile(step).scan(X, np.arange(len(X))).numpy()


def test_z_scores_use_the_events_so_far_and_no_later_ones():
    X = 1e9 + np.random.default_rng(0).uniform(size=(8, 2))
    expected = [(X[t] - X[: t + 1].mean(0)) / X[: t + 1].std(0) for t in range(1, 8)]
    np.testing.assert_allclose(standardized(X), [[0, 0], *expected], atol=1e-4)


@pytest.mark.parametrize("when", [0, 1, 3000])
@pytest.mark.parametrize("wild", [1e9, -1.7e308])
def test_a_wild_value_is_clipped_and_soon_forgotten(when, wild):
    X = np.random.default_rng(0).normal(size=(when + 300, 2))
    spoiled = X.copy()
    spoiled[when, 0] = wild
    z = standardized(spoiled)
    assert np.linalg.norm(z, axis=1).max() <= 4 + 1e-12
    assert np.abs(z - X)[-100:].mean() < 0.2


@pytest.mark.parametrize("persistence", [0, 0.9])
def test_a_missing_value_is_forecast_from_the_last(persistence):
    noise = np.random.default_rng(0).normal(size=(4000, 1))
    X = lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise, axis=0)
    X[-3], X[-2:] = 2, np.nan
    z = standardized(X)[-3:, 0]
    np.testing.assert_allclose(z[1:], z[0] * persistence ** np.arange(1, 3), atol=0.1)


def test_a_new_level_and_spread_take_over():
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    moved = np.vstack([X[:20_000], 1e6 + 1e-3 * X[20_000:]])
    assert np.abs(standardized(moved) - X)[-5000:].mean() < 0.05
