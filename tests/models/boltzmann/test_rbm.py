import pickle

import numpy as np
import pytest
from scipy import sparse, special, stats
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from graphdl.models import RBM, DivergenceError
from graphdl.models.boltzmann import likelihood

UNITS = "binary", "gaussian", "exponential", "truncated_exponential"
PAIRS = [(v, h) for v in UNITS for h in UNITS if {v, h} != {"gaussian", "exponential"}]
DIGITS, LABELS = load_digits(return_X_y=True)
EVERY_ROW = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(float)


def noisy_patterns(rows=640):
    """Two opposite patterns of six bits, each flipped one time in ten."""
    random = np.random.default_rng(0)
    return ((random.random((rows, 1)) < 0.5) ^ (np.arange(6) < 3) ^ (random.random((rows, 6)) < 0.1)).astype(float)


@pytest.fixture(scope="module")
def bits():
    return RBM(3, random_state=0).fit(noisy_patterns())


@pytest.mark.parametrize("arguments", [{}, {"gibbs_steps": 3}, {"persistent": True, "epochs": 100}])
def test_it_learns_a_distribution_that_sums_to_one(arguments):
    flips = np.abs(EVERY_ROW - (np.arange(6) < 3)).sum(1)
    truth = (0.1**flips * 0.9 ** (6 - flips) + 0.9**flips * 0.1 ** (6 - flips)) / 2
    scores, error = RBM(3, random_state=0, **arguments).fit(noisy_patterns()).score_samples(EVERY_ROW, return_std=True)
    assert (np.exp(scores).sum(), error) == (pytest.approx(1, abs=1e-12), 0)
    assert truth @ (np.log(truth) - scores) < 0.05  # independent bits are 1.5 nats off


@pytest.mark.parametrize(("visible", "hidden"), PAIRS)
def test_every_pairing_learns_at_the_default_rate(visible, hidden):
    X = np.abs(np.tile(noisy_patterns(), 2) - np.random.default_rng(1).uniform(0, 0.1, (640, 12)))
    model = RBM(8, visible=visible, hidden=hidden, epochs=1, ais_steps=300, random_state=0)
    before = model.fit(X[:64]).score(X)
    assert model.set_params(epochs=80).fit(X).score(X) > before + 0.5


@pytest.mark.parametrize("visible", UNITS[1:])
def test_densities_are_in_the_units_of_the_data(visible):
    X = np.random.default_rng(0).gamma(3, 40, (200, 1))
    model = RBM(3, visible=visible, learn_variance=True, epochs=5, random_state=0).fit(X)
    low, high = {"gaussian": (-900, 1100), "exponential": (0, 9000)}.get(visible, (X.min(), X.max()))
    x, measure = special.roots_legendre(100)
    density = np.exp(model.score_samples(low + (high - low) * (x[:, None] + 1) / 2))
    assert density @ measure * (high - low) / 2 == pytest.approx(1, abs=1e-5)


def test_public_weights_describe_the_machine_on_raw_columns():
    X = DIGITS[:200, 18:26] * 16 + 1000
    model = RBM(3, learn_variance=True, epochs=5, random_state=0).fit(X)
    inputs = X @ model.components_.T + model.intercept_hidden_
    np.testing.assert_allclose(model.transform(X), special.expit(inputs), atol=1e-5)
    energy = X**2 @ (0.5 / model.visible_variance_) - X @ model.intercept_visible_ - np.logaddexp(0, inputs).sum(1)
    assert np.ptp(model.free_energy(X) - energy) < 1e-3
    means = (model.transform(X) @ model.components_ + model.intercept_visible_) * model.visible_variance_
    np.testing.assert_allclose(model.reconstruct(X), means, rtol=1e-5)
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), means, rtol=1e-5)
    assert not hasattr(model, "hidden_variance_")


def test_variances_are_learned():
    random = np.random.default_rng(0)
    X = 10 * (random.random((1280, 1)) < 0.5) + random.normal(0, [2, 3, 4, 5], (1280, 4))
    model = RBM(3, learn_variance=True, epochs=200, random_state=0).fit(X)
    np.testing.assert_allclose(np.sqrt(model.visible_variance_), [2, 3, 4, 5], rtol=0.25)


def test_samples_follow_the_likelihood(bits):
    probabilities = np.exp(bits.score_samples(EVERY_ROW))
    start = EVERY_ROW[np.random.default_rng(0).choice(64, 20_000, p=probabilities)]
    for rows in bits.sample(20_000, steps=200, random_state=0), bits.gibbs(start, steps=2, random_state=0):
        counts = np.bincount((rows @ 2 ** np.arange(6)).astype(int), minlength=64)
        assert stats.chisquare(counts, 20_000 * probabilities).pvalue > 1e-3
    assert not np.array_equal(bits.sample(20), bits.sample(20))
    np.testing.assert_array_equal(bits.sample(20, random_state=1), bits.sample(20, random_state=1))


def test_missing_values_get_their_conditional_mean(bits):
    row = np.array([1, np.nan, 1, np.nan, 0, np.nan])
    fitting = EVERY_ROW[((row == EVERY_ROW) | np.isnan(row)).all(1)]
    expected = special.softmax(bits.score_samples(fitting)) @ fitting
    given = np.array([row, EVERY_ROW[5]])
    filled = bits.impute(given, steps=4000, random_state=0)
    np.testing.assert_allclose(filled[0], expected, atol=0.02)
    np.testing.assert_array_equal(filled[~np.isnan(given)], given[~np.isnan(given)])
    assert np.isnan(given).sum() == 3
    np.testing.assert_array_equal(bits.impute(sparse.csr_array(given), steps=4000, random_state=0), filled)


def test_annealing_agrees_with_enumeration_on_a_trained_machine():
    model = RBM(14, epochs=20, ais_steps=500, random_state=0).fit(DIGITS > 8)
    exact, estimate = model.log_partition(), model.log_partition("ais")
    assert (exact.method, estimate.method) == ("exact", "ais")
    assert abs(estimate.value - exact.value) < 3 * estimate.error < 0.2
    with pytest.warns(ConvergenceWarning, match="raise ais_steps") as caught:
        model.set_params(ais_steps=1, ais_chains=1000).log_partition("ais")
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_annealing_slows_down_by_default_until_enough_chains_count(monkeypatch):
    model = RBM(14, epochs=20, ais_chains=1000, random_state=0).fit(DIGITS > 8)
    monkeypatch.setattr(likelihood, "_AUTO_STEPS", (1, 2))
    with pytest.warns(ConvergenceWarning, match="raise ais_steps from 2$"):
        pickle.loads(pickle.dumps(model)).log_partition("ais")
    monkeypatch.setattr(likelihood, "_AUTO_STEPS", (1, 300, 1))
    estimate = model.log_partition("ais")
    assert abs(estimate.value - model.log_partition("exact").value) < 3 * estimate.error < 0.1


def test_a_large_machine_is_scored_by_annealing_and_never_from_a_stale_log_z():
    X = DIGITS[:300] > 8
    model = RBM(30, epochs=2, ais_steps=100, random_state=0).fit(X)
    twin = pickle.loads(pickle.dumps(model))
    scores, error = model.score_samples(X, return_std=True)
    assert 0 < error < 0.2
    np.testing.assert_array_equal(model.score_samples(X[7:9]), scores[7:9])
    assert model.partial_fit(X).score(X) == twin.partial_fit(X).score(X) != scores.mean()
    with pytest.raises(ValueError, match="at most 20 binary units"):
        model.log_partition("exact")


def test_partial_fit_keeps_to_the_batch_size():
    model = RBM(3, batch_size=10).partial_fit(noisy_patterns(500))
    assert model.n_updates_ == 50
    assert model.partial_fit(noisy_patterns(25)).n_updates_ == 53


def test_wide_sparse_rows_get_different_features():
    X = sparse.random_array((1000, 20_000), density=5e-4, format="csr", dtype=np.float32, random_state=0) > 0
    features = RBM(16, epochs=1, random_state=0).fit(X).transform(X)
    assert len(np.unique(features, axis=0)) > 990
    assert np.median(features.std(0)) > 0.02


def test_raw_columns_learn_and_a_lone_row_is_like_any_other():
    X = DIGITS * 255 / 16
    model = RBM(random_state=0, epochs=20).fit(X)
    assert model.units_ == ("gaussian", "binary")
    assert np.mean((model.reconstruct(X) - X) ** 2) < X.var(0).mean() / 2
    np.testing.assert_array_equal(model.transform(X[5:6]), model.transform(X)[5:6])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_small_measurements_are_not_taken_for_grey_levels(form):
    centimetres = load_iris().data
    features = [RBM(4, random_state=0).fit_transform(form(X)) for X in (centimetres, centimetres / 100)]
    np.testing.assert_allclose(*features, atol=1e-4)
    for grey in DIGITS[:100] / 16, DIGITS[:1] / 16:
        assert RBM(4).partial_fit(form(grey)).units_[0] == "binary"


@pytest.mark.parametrize(("off", "on"), [(0, 255), (-1, 1), (0, 0.125)])
def test_two_values_are_bits_however_they_are_spelled(bits, off, on):
    model, rows = RBM(3, random_state=0).fit(np.where(noisy_patterns(), on, off)), np.where(EVERY_ROW, on, off)
    np.testing.assert_allclose(model.score_samples(rows), bits.score_samples(EVERY_ROW), atol=1e-4)
    np.testing.assert_allclose(np.unique(model.sample(10, steps=2)), [off, on])


def test_values_that_the_units_cannot_take_are_named(bits):
    wrong = EVERY_ROW[:3] * [1, 255, 1, 1, 1, 1]
    message = "column 1 of X holds 255, and the binary visible units take values from 0 to 1"
    with pytest.raises(ValueError, match=message):
        bits.partial_fit(wrong)
    with pytest.raises(ValueError, match=message):
        RBM(visible="binary", scale=False).fit(wrong)
    with pytest.warns(UserWarning, match=message) as caught:
        assert np.isneginf(bits.score_samples(wrong)).tolist() == [False, False, True]
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="column 0 of X holds -1, and the exponential"):
        RBM(visible="exponential").fit(-wrong)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"visible": "gaussian", "hidden": "exponential"}, "gaussian units cannot face exponential units"),
        ({"visible": "exponential", "hidden": "gaussian"}, "exponential units cannot face gaussian units"),
        ({"hidden": "relu"}, "hidden must be one of 'binary'"),
        ({"gibbs_steps": 0}, "gibbs_steps must be an integer of at least 1"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        RBM(**arguments).fit(EVERY_ROW)


@pytest.mark.parametrize("method", ["score_samples", "free_energy", "gibbs", "impute", "reconstruct", "sample"])
def test_an_unfitted_machine_says_so(method):
    with pytest.raises(NotFittedError):
        getattr(RBM(), method)(1 if method == "sample" else EVERY_ROW)


@pytest.mark.parametrize("rate", [1.0, 50.0])
def test_divergence_names_its_cure(rate):
    with pytest.raises(DivergenceError, match=f"lower learning_rate from {rate:g}"):
        RBM(random_state=0, learning_rate=rate).fit(DIGITS[:640])


def test_a_blow_up_that_stays_finite_is_reported():
    with pytest.warns(ConvergenceWarning, match="diverged: the loss rose to .* lower learning_rate from 0.3") as caught:
        make_pipeline(RBM(random_state=0, learning_rate=0.3, epochs=2), "passthrough").fit(DIGITS[:640])
    assert caught[0].filename == __file__


def test_features_in_a_table_go_back_down_only_in_their_order(bits):
    model = pickle.loads(pickle.dumps(bits)).set_output(transform="pandas")
    features = model.transform(EVERY_ROW)
    np.testing.assert_allclose(model.inverse_transform(features), bits.reconstruct(EVERY_ROW), rtol=1e-5)
    with pytest.raises(ValueError, match="same order"):
        model.inverse_transform(features.iloc[:, ::-1])


def test_it_serves_in_pipelines_and_searches():
    pipeline = make_pipeline(RBM(epochs=20, random_state=0), LogisticRegression(C=10, max_iter=500))
    assert pipeline.fit(DIGITS[::2] / 16, LABELS[::2]).score(DIGITS[1::2] / 16, LABELS[1::2]) > 0.9
    search = GridSearchCV(RBM(3, random_state=0), {"learning_rate": [1e-4, 0.1]}, cv=2).fit(noisy_patterns())
    assert search.best_params_ == {"learning_rate": 0.1}
