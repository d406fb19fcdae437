"""Units, gradients, likelihoods and bounds of tiny machines in float64, against quadrature and enumeration."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

import graphdl as gd
from graphdl.models.base.descent import Classes
from graphdl.models.boltzmann import likelihood, starts
from graphdl.models.boltzmann.data import InputScale
from graphdl.models.boltzmann.learning import (
    ContrastiveDivergence,
    Learner,
    Settings,
    sleep_rule,
    statistics,
    wake_rule,
)
from graphdl.models.boltzmann.model import Machine, Stack
from graphdl.models.boltzmann.units import MARGIN, UNITS, Labelled
from graphdl.random import Generator

PAIRS = [pair for pair in itertools.product(UNITS, repeat=2) if set(pair) != {"gaussian", "exponential"}]
each_unit, each_pair = pytest.mark.parametrize("name", UNITS), pytest.mark.parametrize(("visible", "hidden"), PAIRS)


def close(actual, expected, tolerance=1e-12):
    actual, expected = (x.numpy() if isinstance(x, gd.Tensor) else x for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def nodes(name, count):
    """Values of one unit, and the measure of each in a sum or an integral."""
    if name == "binary":
        return np.array([0.0, 1.0]), np.ones(2)
    low, high = {"gaussian": (-12, 12), "exponential": (0, 60), "truncated_exponential": (0, 1)}[name]
    x, w = special.roots_legendre(count)
    return low + (high - low) * (x + 1) / 2, w * (high - low) / 2


def states(units, count=60):
    """Every state of a layer, or a grid of them, and the measure of each."""
    values, measures = nodes(units.plain.name, 10 if units.plain.name == "truncated_exponential" else count)
    index = np.array(list(itertools.product(range(len(values)), repeat=units.plain.size)))
    y, measure = values[index], measures[index].prod(1)
    if isinstance(units, Labelled):
        y = np.hstack([y.repeat(units.classes, 0), np.tile(np.eye(units.classes), (len(y), 1))])
        measure = measure.repeat(units.classes)
    return y, measure


def machine_of(visible="binary", hidden="binary", sizes=(2, 2), classes=0, seed=0, spread=0.4):
    random = np.random.default_rng(seed)
    units = UNITS[visible](sizes[0], gd.float64)
    machine = Machine(Labelled(units, classes) if classes else units, UNITS[hidden](sizes[1], gd.float64), gd.float64)
    machine.weights.assign(random.normal(0, spread, machine.weights.shape))
    for bias in machine.visible_bias, machine.hidden_bias:
        bias.assign(2 * bias.numpy() + random.normal(0, spread, bias.shape))
    for units in machine.gaussians().values():
        units.d.assign(random.uniform(0.6, 0.8, units.size))
    if visible == hidden == "exponential":
        machine.weights.assign(-0.01 - np.abs(machine.weights.numpy()) / 8)
    machine.constrain()
    return machine


def joint(machine, v, h):
    """-E(v, h) for every pair of rows, straight from the definition."""
    total = v @ machine.weights.numpy() @ h.T + (v @ machine.visible_bias.numpy())[:, None]
    for side, units in machine.gaussians().items():
        squares = ((v[:, : units.size] if side == "visible" else h) ** 2) @ units.d.numpy() ** 2
        total = total - (squares[:, None] if side == "visible" else squares)
    return total + h @ machine.hidden_bias.numpy()


def log_marginal(machine, v):
    h, measure = states(machine.hidden)
    return special.logsumexp(joint(machine, v, h), 1, measure)


def log_z(machine):
    v, measure = states(machine.visible)
    return special.logsumexp(-machine.free_energy(gd.tensor(v)).numpy(), b=measure)


def draws(units, rows, seed=0):
    return units.sample(gd.full((rows, units.size), units.plain.rest, dtype=gd.float64), Generator(seed)).detach()


def differences(function, w, step=1e-5):
    start, found = w.numpy(), np.zeros(w.shape)
    for index in np.ndindex(w.shape):
        for sign in 1, -1:
            w.assign(gd.tensor(start).at[index].add(sign * step))
            found[index] += sign * function() / (2 * step)
    w.assign(start)
    return found


class Given:
    """A generator whose uniform draws are chosen."""

    def __init__(self, u):
        self.u = u

    def uniform(self, shape, dtype):
        return gd.tensor(self.u, dtype=dtype)


@each_unit
def test_moments_match_quadrature(name):
    units, (y, measure) = UNITS[name](1, gd.float64), nodes(name, 100)
    a = np.array([-3.0, -1, -0.7] if name == "exponential" else [-2.0, -0.051, -0.049, 0, 1e-9, 0.04, 0.3, 2])[:, None]
    density = measure * np.exp(a * y - (y * y / 2 if name == "gaussian" else 0))
    total = density.sum(1, keepdims=True)
    mean = (density * y).sum(1, keepdims=True) / total
    variance = (density * (y - mean) ** 2).sum(1, keepdims=True) / total
    a = gd.tensor(a, requires_grad=True)
    close(units.log_partition(a), np.log(total))
    close(units.mean(a), mean)
    close(gd.gradients(gd.sum(units.mean(a)), [a])[0], variance, 1e-10)


def test_truncated_exponential_values(run):
    units = UNITS["truncated_exponential"](2)
    values = run(lambda a: (units.log_partition(a), units.mean(a), units.sample(a, Given(0.5))))
    expected = [[1.1614393616, 0], [0.6565176427, 1 / 2], [0.7168904152, 1 / 2]]
    close([x.numpy() for x in values(gd.tensor(np.array([2.0, 0.0])))], expected, 1e-10)

    a = np.logspace(-9, 4, 200, dtype=np.float32)
    close(units.mean(gd.tensor(a, dtype=gd.float64)) + units.mean(gd.tensor(-a, dtype=gd.float64)), 1)
    a = np.concatenate([a, -a])
    for single, double in zip(values(gd.tensor(a)), values(gd.tensor(a, dtype=gd.float64))):
        assert single.dtype == gd.float32
        np.testing.assert_allclose(single.numpy(), double.numpy(), rtol=2e-5)


@pytest.mark.parametrize("a", [-1e4, -30, -1, -1e-9, 1e-9, 0.3, 30, 1e4])
def test_samples_invert_the_distribution_function(a):
    u, inputs = np.linspace(0, 0.999, 20), gd.full((20,), a, dtype=gd.float64)
    y = UNITS["truncated_exponential"](20).sample(inputs, Given(u)).numpy()
    close(np.expm1(a * y) / np.expm1(a) if a < 0 else 1 - np.expm1(a * (y - 1)) / np.expm1(-a), u, 2e-12)
    if a < 0:
        close(stats.expon(scale=-1 / a).cdf(UNITS["exponential"](20).sample(inputs, Given(u)).numpy()), u)


@each_unit
def test_samples_have_the_right_moments(name):
    units, a = UNITS[name](1), gd.full((40_000, 1), -0.8, dtype=gd.float32)
    if name == "gaussian":
        units.d.assign([1.3])
    y = units.sample(a, Generator(0)).numpy()
    mean, variance = gd.value_and_grad(lambda a: gd.sum(units.mean(a)))(a[0])
    np.testing.assert_allclose([y.mean(), y.var()], [mean.item(), variance.item()], rtol=0.04)


@each_pair
def test_free_energy_sums_out_the_hidden_units(visible, hidden):
    machine = machine_of(visible, hidden)
    v = draws(machine.visible, 5)
    close(-machine.free_energy(v), log_marginal(machine, v.numpy()), 1e-9)


@each_pair
@pytest.mark.parametrize("classes", [0, 2])
def test_statistics_give_the_gradient_of_the_likelihood(visible, hidden, classes):
    machine = machine_of(visible, hidden, (1 if classes else 2, 2), classes)
    for w in machine.visible_bias, machine.hidden_bias:
        w.assign(w - 0.1)  # off the edge of the valid set, where the differences would be one-sided
    data, (v, measure) = draws(machine.visible, 5), states(machine.visible, 40)
    probabilities = measure * np.exp(-machine.free_energy(gd.tensor(v)).numpy() - log_z(machine))
    positive = statistics(machine, data, gd.full((5,), 0.2, dtype=gd.float64))
    negative = statistics(machine, gd.tensor(v), gd.tensor(probabilities / probabilities.sum()))
    assert len(positive) == 3 + [visible, hidden].count("gaussian")

    def log_likelihood():
        energies = machine.free_energy(gd.tensor(v)).numpy()
        return -machine.free_energy(data).numpy().mean() - special.logsumexp(-energies, b=measure)

    for w in positive:
        close(positive[w] - negative[w], differences(log_likelihood, w), 1e-8)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("sample_visible", [False, True])
def test_a_step_is_cd_k_with_momentum_and_decay(steps, sample_visible, run):
    machine = machine_of(sizes=(4, 3))
    W, b, c = (w.numpy() for w in machine.parameters())
    v0, settings = draws(machine.visible, 6).numpy(), Settings(0.1, 0.5, 0.01, steps, sample_visible)
    learner = Learner(machine, ContrastiveDivergence(Generator(1)))
    step, twin, moved = run(lambda *arguments: learner.step(*arguments).losses), Generator(1), [0, 0, 0]

    def flip(p):
        return (twin.uniform(p.shape, dtype=gd.float64).numpy() < p).astype(float)

    for _ in range(2):
        step(gd.tensor(v0), gd.full((6,), 1 / 6, dtype=gd.float64), settings)
        v = v0
        for _ in range(steps):
            v = special.expit(flip(special.expit(v @ W + c)) @ W.T + b)
            v = flip(v) if sample_visible else v
        m0, mk = special.expit(v0 @ W + c), special.expit(v @ W + c)
        slopes = (v0.T @ m0 - v.T @ mk) / 6 - 0.01 * W, (v0 - v).mean(0), (m0 - mk).mean(0)
        moved = [0.5 * old + 0.1 * slope for old, slope in zip(moved, slopes)]
        W, b, c = (x + move for x, move in zip((W, b, c), moved))
    for actual, expected in zip(machine.parameters(), (W, b, c)):
        close(actual, expected)


@each_pair
def test_log_z_by_enumeration_and_by_annealing(visible, hidden):
    machine = machine_of(visible, hidden, spread=0.6)
    estimate = likelihood.by_annealing(machine, 200, 100, Generator(0))
    assert abs(estimate.value - log_z(machine)) < 4 * estimate.error < 0.1
    if "binary" in (visible, hidden):
        close(likelihood.by_enumeration(machine).value, log_z(machine), 1e-9)


def test_the_error_bar_of_annealing_is_its_spread():
    machine = machine_of(sizes=(30, 9), classes=3, spread=0.7)
    exact = likelihood.by_enumeration(machine).value
    runs = [likelihood.by_annealing(machine, 64, 200, Generator(seed)) for seed in range(16)]
    scores = np.array([(run.value - exact) / run.error for run in runs])
    assert abs(scores.mean()) < 0.8
    assert 0.5 < scores.std() < 1.7


@each_pair
def test_constraints_restore_validity_and_leave_valid_machines_alone(visible, hidden):
    machine = machine_of(visible, hidden, (7, 5), spread=3.0)
    W, b, c = (w.numpy() for w in machine.parameters())
    for name, facing, weights, bias in (visible, hidden, W.T, b), (hidden, visible, W, c):
        if name == "exponential":
            assert (bias + weights.clip(0).sum(0)).max() <= -MARGIN + 1e-12
            assert facing != name or weights.max() <= 0
    if visible == hidden == "gaussian":
        assert 1.98 < np.linalg.norm(W / np.outer(machine.visible.d.numpy(), machine.hidden.d.numpy()), 2) < 2
    machine.constrain()
    close(machine.weights, W)


def stack_of(*machines):
    return Stack(InputScale(machines[0].visible.size, machines[0].visible.name), machines)


def exact_likelihood(below, top, x):
    """log p(x) of two machines with a binary layer g between them, and log p(x, g) for every g."""
    g, _ = states(below.hidden)
    v, measure = states(below.visible)
    downward = joint(below, x, g) - special.logsumexp(joint(below, v, g), 0, measure[:, None])
    both = downward + log_marginal(top, g) - log_z(top)
    return special.logsumexp(both, 1), both


@each_unit
@pytest.mark.parametrize("extra", [0, 1])
def test_a_transposed_layer_keeps_the_likelihood_and_makes_the_bound_tight(name, extra):
    below = machine_of(name, sizes=(1, 3))
    top = Machine(UNITS["binary"](3), UNITS[name](1 + extra, gd.float64), gd.float64)
    starts.mirror(top, below)
    x = draws(below.visible, 6).astype(gd.float32).numpy().astype(float)
    before = log_marginal(below, x) - log_z(below)
    close(exact_likelihood(below, top, x)[0], before, 1e-9)
    close(stack_of(below, top).log_weight(x, Generator(0)) - log_z(top), before, 1e-9)


def test_the_bound_lies_below_the_likelihood():
    below, top = machine_of(sizes=(3, 3), spread=1.0), machine_of(sizes=(3, 2), seed=1, spread=1.0)
    x, g = states(below.visible)[0], states(below.hidden)[0]
    exact, both = exact_likelihood(below, top, x)
    log_q = special.log_softmax(joint(below, x, g), 1)
    bound = (np.exp(log_q) * (both - log_q)).sum(1)
    assert (bound < exact).all()
    estimate = stack_of(below, top).log_weight(x.repeat(5000, 0), Generator(0)).numpy().reshape(8, -1).mean(1)
    np.testing.assert_allclose(estimate - log_z(top), bound, atol=0.06)


@each_pair
def test_label_scores_sum_out_the_top_layer(visible, hidden):
    machine = machine_of(visible, hidden, classes=3)
    g = draws(machine.visible.plain, 4).numpy()
    expected = log_marginal(machine, np.hstack([g.repeat(3, 0), np.tile(np.eye(3), (4, 1))])).reshape(4, 3)
    close(machine.label_scores(gd.tensor(g)), expected, 1e-9)


@pytest.mark.parametrize("hidden", ["binary", "gaussian"])
def test_label_units_learn_by_the_gradient_of_the_label_s_probability(hidden):
    machine = machine_of(hidden=hidden, classes=3)
    g, y = draws(machine.visible.plain, 4), np.array([0, 2, 1, 2])
    pairs = np.hstack([g.numpy().repeat(3, 0), np.tile(np.eye(3), (4, 1))])

    def log_probability():
        return special.log_softmax(log_marginal(machine, pairs).reshape(4, 3), 1)[range(4), y].mean()

    expected = [w.numpy() + 0.3 * differences(log_probability, w) for w in machine.parameters()]
    share, settings = gd.full((4,), 0.25, dtype=gd.float64), Settings(0, 0, 0, supervised_rate=0.3)
    Learner(machine, None, Classes(3)).step(g, share, settings, gd.tensor(y))
    for actual, wanted in zip(machine.parameters(), expected):
        close(actual, wanted, 1e-8)


@each_pair
def test_wake_and_sleep_rules_are_gradients(visible, hidden):
    machine = machine_of(visible, hidden, (3, 2), spread=0.2).untied()
    machine.generative.assign(machine.generative * 0.5)
    assert not np.allclose(machine.generative.numpy(), machine.weights.numpy())
    v, h, share = draws(machine.visible, 4), draws(machine.hidden, 4, seed=1), gd.full((4,), 0.25, dtype=gd.float64)
    for rule, units, y, inputs in (
        (wake_rule, machine.visible, v, lambda: machine.down(h)),
        (sleep_rule, machine.hidden, h, lambda: machine.up(v)),
    ):
        for w, slope in rule(machine, v, h, share).items():
            close(slope, differences(lambda: gd.mean(units.log_probability(y, inputs())).item(), w), 1e-9)  # noqa: B023


@pytest.mark.parametrize("label", [-1, 1])
def test_generated_frequencies_match_enumeration(label):
    below, top = machine_of(sizes=(3, 2), spread=1.0), machine_of(sizes=(2, 3), classes=2, seed=1, spread=1.0)
    x, g, v = states(below.visible)[0], states(below.hidden)[0], states(top.visible)[0]
    prior = np.exp(log_marginal(top, v)).reshape(4, 2)
    prior = prior.sum(1) if label < 0 else prior[:, label]
    expected = special.softmax(joint(below, x, g), 0) @ prior / prior.sum()
    rows = stack_of(below, top).generate(gd.full((10_000,), label), 15, False, Generator(0)).numpy()
    assert stats.chisquare(np.bincount((rows @ [4, 2, 1]).astype(int)), 10_000 * expected).pvalue > 1e-3


def test_gaussian_layers_have_the_gaussian_log_z():
    machine = machine_of("gaussian", "gaussian", (6, 4), spread=0.15)
    W, b, c = (w.numpy() for w in machine.parameters())
    d, bias = np.concatenate([u.d.numpy() for u in (machine.visible, machine.hidden)]), np.concatenate([b, c])
    precision = np.diag(2 * d * d) - np.block([[np.zeros((6, 6)), W], [W.T, np.zeros((4, 4))]])
    exact = (10 * math.log(2 * math.pi) - np.linalg.slogdet(precision)[1] + bias @ np.linalg.solve(precision, bias)) / 2
    estimate = likelihood.by_annealing(machine, 200, 100, Generator(0))
    assert abs(estimate.value - exact) < 4 * estimate.error < 0.1
