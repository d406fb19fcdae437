"""Random draws: the same bits everywhere, and the right distributions. Seeds are fixed, so no test is flaky."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import scipy.stats

import graphdl as gd
from graphdl import random

pytestmark = pytest.mark.gpu

N = 20_000
SIGNIFICANCE = 1e-3


def assert_frequencies(counts, probabilities):
    counts, probabilities = np.asarray(counts), np.asarray(probabilities) / np.sum(probabilities)
    possible = probabilities > 0
    assert not counts[~possible].any()
    assert scipy.stats.chisquare(counts[possible], counts.sum() * probabilities[possible]).pvalue > SIGNIFICANCE


def test_every_backend_draws_the_bits_of_eager_mode(backend):
    def draws(p):
        uniform = [random.uniform(shape, dtype=dtype) for shape in [(), 33, (3, 0), (5, 7, 9)] for dtype in "fd"]
        views = [random.uniform((9, 17)).T[::-2], gd.max(random.uniform((40, 3)), 0)]
        looped = gd.scan(lambda _, x: (None, random.uniform(3)), None, length=4)[1]
        return [*uniform, *views, looped, random.bernoulli(p), random.multinomial(70, p)]

    outcomes = []
    for f in (draws, gd.compile(draws, backend=backend)):
        random.seed(7)
        results = [x for _ in range(3) for x in f(np.linspace(0, 1, 5))] + [random.uniform(2)]
        outcomes.append([(x.dtype, x.shape, x.numpy().tobytes()) for x in results])
    assert outcomes[0] == outcomes[1]


def test_a_seed_restarts_a_stream_and_streams_leave_each_other_alone(run):
    own = random.Generator(0)
    draw = run(lambda: own.uniform(4))
    first, second = draw().tolist(), draw().tolist()
    assert first != second
    assert random.uniform(4).tolist() == first
    own.seed(0)
    assert draw().tolist() == first
    assert random.Generator().uniform(4).tolist() != random.Generator().uniform(4).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_and_normal_distributions(run, dtype):
    u, z = run(lambda: (random.uniform(N, -1, 3, dtype=dtype), random.normal(N, 2, 0.5, dtype=dtype)))()
    assert u.dtype == z.dtype == dtype
    assert scipy.stats.kstest(u.numpy(), scipy.stats.uniform(-1, 4).cdf).pvalue > SIGNIFICANCE
    assert scipy.stats.kstest(z.numpy(), scipy.stats.norm(2, 0.5).cdf).pvalue > SIGNIFICANCE


def test_neighbouring_elements_draws_and_seeds_are_independent():
    first, second, other = random.uniform(N), random.uniform(N), random.Generator(1).uniform(N)
    for a, b in [(first[::2], first[1::2]), (first, second), (first[1:], second[:-1]), (first, other)]:
        assert_frequencies(np.histogram2d(a.numpy(), b.numpy(), 8, [(0, 1)] * 2)[0].ravel(), np.ones(64))


def test_each_element_of_a_parameter_gets_its_own_draw(run):
    def draws(x):
        return random.normal(loc=x), random.uniform(high=x + 1), random.normal(1, x), random.bernoulli(x + 0.5, 1)

    *continuous, coins = run(draws)(np.zeros(100))
    assert [len(set(x.tolist())) for x in continuous] == [100] * 3
    assert 30 < coins.sum().item() < 70
    with pytest.raises(ValueError, match="do not broadcast"):
        random.normal(3, np.zeros(2))


def test_the_dtype_of_a_draw(run):
    def draws(number, array):
        narrow = [random.uniform(2, -number, number), random.normal(2, np.sqrt(2)), random.bernoulli(number, 2)]
        return [*narrow, random.normal(2, array, dtype="float32"), random.normal(2, array), random.bernoulli(array)]

    assert [x.dtype for x in run(draws)(0.5, np.ones(2))] == [gd.float32] * 4 + [gd.float64] * 2


def test_gradients_reach_the_parameters(run):
    (_, z), (for_loc, for_scale) = run(
        gd.value_and_grad(lambda loc, scale: (gd.sum(z := random.normal(5, loc, scale)), z), (0, 1), has_aux=True)
    )(np.ones(5), np.full(5, 2.0))
    np.testing.assert_allclose([for_loc.numpy(), for_scale.numpy()], [np.ones(5), (z.numpy() - 1) / 2])


def test_bernoulli(run):
    ones = run(lambda p: gd.sum(random.bernoulli(p, (N, 4)), 0))(np.array([0, 1, np.nan, 0.3])).numpy()
    np.testing.assert_array_equal(ones[:3], [0, N, np.nan])
    assert_frequencies([ones[3], N - ones[3]], [0.3, 0.7])


def test_categorical(run):
    logits = np.float32([1000, -np.inf, 1001, 998])
    drawn = run(random.categorical)(np.tile(logits, (N, 1)))
    assert_frequencies(np.bincount(drawn.numpy(), minlength=4), np.exp(logits.astype(float) - 1000))


@pytest.mark.parametrize("weights", [[1, 3], [0, 2, 0, 1, 5, 0], list(range(17))])
def test_multinomial(run, weights):
    n = np.arange(200)
    counts = run(random.multinomial)(n, np.float32(weights)).numpy()
    np.testing.assert_array_equal(counts.sum(1), n, strict=True)
    assert_frequencies(counts.sum(0), weights)


def test_the_draws_of_a_multinomial_are_independent(run):
    heads = run(lambda p: random.multinomial(40, p))(np.ones((2000, 2))).numpy()[:, 0]
    bins = np.diff(scipy.stats.binom.cdf([-1, *range(14, 26), 40], 40, 0.5))
    assert_frequencies(np.bincount(np.clip(heads, 14, 26) - 14), bins)


def test_multinomial_with_nothing_to_draw(run):
    draw = run(random.multinomial)
    assert draw(np.array(5), np.array([[0, 0], [np.nan, 1], [0, 1]])).tolist() == [[0, 0], [0, 0], [0, 5]]
    assert draw(np.array(5), np.ones((0, 2))).shape == (0, 2)
    with pytest.raises(ValueError, match="number of draws"):
        draw(np.array(-1), np.ones(2))


def test_uniform_keeps_within_its_bounds(run):
    draw = run(lambda low, high: random.uniform(N, low, high))
    assert_frequencies(np.bincount((draw(2.0**23, 2.0**23 + 4) - 2**23).astype(int).numpy()), np.ones(4))
    assert abs(draw(-3e38, 3e38).numpy()).max() <= 3e38


def test_a_probability_below_the_spacing_of_float32_is_not_rounded_up(run):
    u = random.uniform(N, dtype="float64").numpy()
    random.seed(0)
    just_below = np.nextafter(u.astype("float32"), np.float32(0))
    assert not run(random.bernoulli)(np.where(u.astype("float32") < u, u.astype("float32"), just_below)).numpy().any()


@pytest.mark.parametrize("top", [1e30, -1e30, np.inf])
def test_equal_logits_of_any_size_are_equally_likely(run, top):
    drawn = run(random.categorical)(np.tile(np.float32([top, -np.inf, top]), (2000, 1)))
    assert_frequencies(np.bincount(drawn.numpy()), [1, 0, 1])


@pytest.mark.parametrize("row", [[np.nan, 0], [-np.inf, -np.inf]])
def test_logits_with_no_distribution_are_refused_and_take_no_draw(run, row):
    before = random.default_generator.state.item()
    with pytest.raises(ValueError, match="no probabilities"):
        run(random.categorical)(np.array([[0, 0], row]))
    assert random.default_generator.state.item() == before


@pytest.mark.parametrize("draw", [random.normal, random.uniform])
@pytest.mark.parametrize("arguments", [(0, 1), (0, 1, 3), (0, 1, (3,)), (-1, 1, 3), (2, 5, (1,)), (0.0, 1.0, 3)])
def test_numpys_order_of_arguments_is_refused(draw, arguments):
    with pytest.raises(TypeError, match="shape comes first"):
        draw(*arguments)


def test_the_default_stream_is_never_copied():
    draws = [random.normal, copy.deepcopy(random.normal), pickle.loads(pickle.dumps(random.normal))]
    assert len({draw().item() for draw in draws}) == 3
    own = random.Generator(3)
    assert copy.deepcopy(own).normal().item() == own.normal().item()


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", [None, 5])
def test_only_a_seeded_stream_goes_on_in_a_forked_child(seed):
    context, own = multiprocessing.get_context("fork"), random.Generator(seed)
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(own.uniform(4).tolist()))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (results.get() == own.uniform(4).tolist()) == (seed is not None)
