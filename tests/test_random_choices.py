"""Whole numbers, shuffles, and gamma and beta draws, against their exact distributions."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

import graphdl as gd

pytestmark = pytest.mark.cuda_host


@pytest.fixture
def rng():
    return gd.random.Generator(0)


def test_integers_are_uniform_over_any_range(rng):
    assert stats.chisquare(np.bincount(rng.integers(-3, 4, 7000).numpy() + 3, minlength=7)).pvalue > 1e-3
    assert set(rng.integers(250, 255, 200, "uint8", endpoint=True).tolist()) == set(range(250, 256))
    assert rng.integers([0, 10], [1, 11], (3, 2)).tolist() == [[0, 10]] * 3
    for low, high, dtype in [(0, 3 * 2**62, "uint64"), (-(2**63), 2**63, "int64")]:
        draws = rng.integers(low, high, 4000, dtype).numpy()
        assert stats.kstest(draws.astype(float), stats.uniform(float(low), float(high - low)).cdf).pvalue > 1e-3
        assert stats.chisquare(np.bincount((draws % 3).astype(int))).pvalue > 1e-3


def test_every_order_is_as_likely_and_rows_stay_whole(rng):
    orders = gd.vmap(lambda _: rng.permutation(3))(np.zeros(1200)).tolist()
    counts = Counter(map(tuple, orders))
    assert stats.chisquare([counts[order] for order in itertools.permutations(range(3))]).pvalue > 1e-3
    table = np.arange(12.0).reshape(2, 6)
    assert sorted(rng.permutation(table, axis=1).T.tolist()) == table.T.tolist()


def test_choice_follows_its_weights_with_and_without_replacement(rng):
    p = np.array([0.5, 0, 0.3, 0.2])
    counts = np.bincount(rng.choice(4, 5000, p=10 * p).numpy(), minlength=4)
    assert counts[1] == 0 and stats.chisquare(counts[p > 0], 5000 * p[p > 0]).pvalue > 1e-3
    pairs = Counter(map(tuple, gd.vmap(lambda _: rng.choice(4, 2, replace=False, p=p))(np.zeros(3000)).tolist()))
    chances = {(i, j): p[i] * p[j] / (1 - p[i]) for i, j in itertools.permutations([0, 2, 3], 2)}
    assert stats.chisquare([pairs[pair] for pair in chances], 3000 * np.array([*chances.values()])).pvalue > 1e-3
    assert rng.choice(np.ones((5, 3)), (2, 4)).shape == (2, 4, 3)


@pytest.mark.parametrize("a", [0.05, 0.9, 1, 4.5, 1e6])
def test_gamma_and_beta_have_their_distributions(rng, a):
    assert stats.kstest(rng.gamma(a, 2, 5000, dtype="float64").numpy(), stats.gamma(a, scale=2).cdf).pvalue > 1e-3
    assert stats.kstest(rng.beta(a, 2, 5000, dtype="float64").numpy(), stats.beta(a, 2).cdf).pvalue > 1e-3


def test_tiny_concentrations_give_no_nan(rng):
    assert abs(rng.beta(1e-5, 3e-5, 4000).mean().item() - 0.25) < 0.03


def test_a_gamma_draw_moves_with_its_quantile(rng):
    a = gd.tensor(np.repeat([1.0, 2.5, 40, 1e4], 200), requires_grad=True)
    draws = rng.gamma(a)
    (found,), a = gd.gradients(gd.sum(draws), [a]), a.numpy()
    quantiles = special.gammainc(a, draws.numpy())
    ahead, behind = (special.gammaincinv(a * (1 + step), quantiles) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(found.numpy(), (ahead - behind) / (2e-5 * a), rtol=1e-6)


def test_the_gradient_of_a_mean_is_unbiased(rng):
    gradients = gd.grad(lambda a, b: gd.mean(rng.beta(a, b, 8000)), (0, 1))(np.array(0.5), np.array(1.5))
    np.testing.assert_allclose([g.item() for g in gradients], [1.5 / 4, -0.5 / 4], rtol=0.05)


def test_compiled_draws_equal_eager_ones(backend):
    def draws(rng, high, a):
        return rng.integers(high, size=5), rng.permutation(a), rng.choice(a, 4, p=a), rng.gamma(a)

    compiled, generators = gd.compile(draws, backend=backend), [gd.random.Generator(3) for _ in "ab"]
    for high in (np.array(7), np.array(2**40)):
        results = [f(rng, high, np.array([0.3, 2, 9])) for f, rng in zip((draws, compiled), generators)]
        for eager, actual in zip(*results):
            np.testing.assert_allclose(actual.numpy(), eager.numpy(), rtol=1e-13, strict=True)


def test_bad_arguments_are_refused_and_take_no_draw(rng):
    state = rng.state.item()
    for kind, call in [
        *((ValueError, lambda: rng.integers(3, 3)), (ValueError, lambda: rng.integers(300, dtype="uint8"))),
        *((TypeError, lambda: rng.integers(0, 2.5)), (ValueError, lambda: rng.permutation(2.5))),
        *((ValueError, lambda: rng.choice(0)), (ValueError, lambda: rng.choice(3, 4, replace=False))),
        *((ValueError, lambda: rng.choice(2, p=[1, -1])), (ValueError, lambda: rng.choice(2, 2, False, [1, 0]))),
        *((ValueError, lambda: rng.gamma(0)), (ValueError, lambda: rng.beta(1, np.nan))),
    ]:
        with pytest.raises(kind):
            call()
    assert rng.state.item() == state
