"""Tables as users hold them: flags beside measurements, and gaps."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from graphdl.models import DBN, RBM, DBNClassifier, RBMImputer, load

RANDOM = np.random.default_rng(0)
GROUP = RANDOM.random(600) < 0.4
FLAG, SEX = GROUP ^ (RANDOM.random(600) < 0.05), 1 + (GROUP ^ (RANDOM.random(600) < 0.1))
X = np.c_[FLAG, RANDOM.normal(170 + 30 * GROUP, 5), SEX, RANDOM.normal(-2.0 * GROUP, 0.4)]
MISSING = RANDOM.random(X.shape) < 0.25
GAPPY = np.where(MISSING, np.nan, X)
FRAME = pd.DataFrame(GAPPY, index=range(900, 1500), columns=["flag", "height", "sex", "level"])


def error(filled):
    return np.mean(((np.asarray(filled) - X) / X.std(0))[MISSING] ** 2) ** 0.5


@pytest.fixture(scope="module")
def machine():
    return RBM(8, epochs=60, random_state=0).fit(GAPPY)


def test_flags_are_drawn_as_flags_and_gaps_do_not_bias_the_fit(machine):
    assert machine.binary_columns_.tolist() == [True, False, True, False]
    drawn = machine.sample(1000, steps=100, random_state=0)
    assert (set(drawn[:, 0]), set(drawn[:, 2])) == ({0, 1}, {1, 2})
    of_whole_rows = clone(machine).fit(X).sample(1000, steps=100, random_state=0)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.corrcoef(of_whole_rows.T), atol=0.1)
    assert error(machine.impute(GAPPY)) < 0.65


def test_a_mixed_likelihood_sums_to_one_and_follows_the_public_weights():
    model = RBM(3, learn_variance=True, epochs=10, random_state=0).fit(X[:, 1:3])
    x, measure = special.roots_legendre(100)
    grid = np.c_[np.tile(180 + 150 * x, 2), np.repeat([1, 2], 100)]
    scores = model.score_samples(grid)
    assert np.exp(scores) @ np.tile(150 * measure, 2) == pytest.approx(1, abs=1e-5)
    hidden = np.logaddexp(0, grid @ model.components_.T + model.intercept_hidden_).sum(1)
    own = grid @ model.intercept_visible_ - grid[:, 0] ** 2 / (2 * model.visible_variance_[0])
    assert np.ptp(scores - hidden - own) < 1e-3
    assert np.isnan(model.visible_variance_[1])


def test_a_third_value_counts_as_the_nearer_one(machine):
    with pytest.warns(UserWarning, match="column 0 of X holds 7, .* nearer of the two"):
        scores = machine.score_samples([[7, 200, 2, -2], [1, 200, 2, -2]])
    assert scores[0] == scores[1]


def test_each_kind_of_table_gets_its_units():
    lone_one = np.c_[X[:, 1], np.arange(600) == 0]
    fractions = special.expit(4 * X[:, [3, 3]] + 4)
    for rows, units in (sparse.csr_array(X), "mixed"), (lone_one, "gaussian"), (fractions, "gaussian"):
        assert RBM(2, epochs=1).fit(rows).units_[0] == units


def test_a_later_batch_may_lack_a_whole_column_and_keeps_the_flags():
    model = RBM(8, random_state=0).partial_fit(GAPPY).partial_fit(GAPPY[:3] * [1, np.nan, np.nan, 1])
    assert set(model.gibbs(X)[:, 2]) == {1, 2}


def test_features_of_a_row_with_gaps_depend_on_that_row_alone(machine):
    features = machine.transform(GAPPY)
    np.testing.assert_array_equal(machine.transform(GAPPY[5:9]), features[5:9])
    assert LogisticRegression().fit(features, GROUP).score(features, GROUP) > 0.95
    with pytest.raises(ValueError, match="NaN in row"):
        machine.score(GAPPY)


def test_a_mixed_stack_is_saved_and_reused(tmp_path):
    DBN((8, 8), epochs=20, random_state=0).fit(X).save(tmp_path / "model")
    stack = load(tmp_path / "model")
    assert set(stack.sample(50, steps=2)[:, 2]) == {1, 2}
    assert DBNClassifier(epochs=8, random_state=0).fit(X, GROUP, pretrained=stack).score(X, GROUP) > 0.95


def test_the_imputer_beats_neighbours_and_keeps_the_frame():
    pipeline = make_pipeline(RBMImputer(random_state=0), LogisticRegression(max_iter=500))
    assert pipeline.set_output(transform="pandas").fit(FRAME, GROUP).score(FRAME, GROUP) > 0.95
    filled = pipeline[0].transform(FRAME)
    pd.testing.assert_frame_equal(filled.mask(MISSING), FRAME, check_exact=True)
    pd.testing.assert_frame_equal(pipeline[0].transform(FRAME.astype("Float64")[7:20]), filled[7:20], check_exact=True)
    assert error(filled) < error(KNNImputer().fit_transform(GAPPY / X.std(0)) * X.std(0))
    assert filled["sex"].between(1, 2).all()


def test_impute_keeps_the_frame():
    filled = RBM(2, epochs=1).fit(FRAME).impute(FRAME, steps=4)
    pd.testing.assert_frame_equal(filled.mask(MISSING), FRAME, check_exact=True)
    assert filled.notna().all(axis=None)


@pytest.mark.parametrize("kind", [RBM, RBMImputer])
def test_infinity_and_an_empty_column_are_refused(kind):
    with pytest.raises(ValueError, match="infinity in row 0, column 1"):
        kind().fit([[np.nan, np.inf], [1, 2]])
    with pytest.raises(ValueError, match="column 1 of X is missing in every row"):
        kind().fit(GAPPY * [1, np.nan, 1, 1])


def test_an_upper_layer_keeps_the_detail_of_a_narrow_table():
    rows, species = load_iris(return_X_y=True)
    fits = [DBN(epochs=200, propagate=propagate, random_state=0).fit_transform(rows) for propagate in ("auto", "mean")]
    sampled, averaged = (LogisticRegression().fit(h, species).predict_log_proba(h)[range(150), species] for h in fits)
    assert sampled.mean() > averaged.mean()


def test_the_noise_of_a_stack_keeps_a_small_difference_of_correlated_columns():
    random = np.random.default_rng(0)
    level, difference = random.normal(size=(2, 1000))
    rows = np.c_[level, level + 0.25 * difference, random.normal(size=1000)]
    of_a_stack = DBN((100, 100), epochs=1).fit(rows).noise_
    models = [RBM(noise=noise, random_state=0).fit(rows) for noise in (of_a_stack, "auto")]
    chosen, blind = (Ridge().fit(h := model.transform(rows), difference).score(h, difference) for model in models)
    assert chosen > max(blind, 0.8)


@pytest.mark.parametrize("visible", ["mixed", "gaussian"])
def test_a_constant_column_is_drawn_and_filled_with_its_value(visible):
    table = np.c_[np.full(600, 2024.0), 1000 * X[:, 1], FLAG]
    model = RBM(4, visible=visible, epochs=2, random_state=0).fit(table)
    filled = model.impute(np.where(MISSING[:, :3], np.nan, table), steps=4)
    for rows in filled, model.sample(20, steps=2), model.gibbs(table):
        assert (rows[:, 0] == 2024).all()
        assert rows[:, 1].std() > 1000


def test_a_label_weight_that_diverges_is_named():
    with pytest.warns(ConvergenceWarning, match="lower label_weight"):
        DBN((30,), label_units=True, label_weight=1e6, epochs=5, random_state=0).fit(X, GROUP)
