"""Boltzmann machines on Dask arrays, and the weights of rows and classes in the supervised ones."""

import dask
import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone

from graphdl.models import DBN, RBM, DBNClassifier, DBNRegressor
from graphdl.models.base import blocks

rng = np.random.default_rng(0)
CODES = np.arange(900) // 300
BITS = (rng.uniform(size=(900, 9)) < 0.1 + 0.8 * np.eye(3).repeat(3, 1)[CODES]).astype(float)
ROWS = da.from_array(BITS, ((250, 0, 350, 300), 9))
SMALL = {"batch_size": 16, "random_state": 0}


@pytest.fixture(autouse=True)
def two_replicas():
    with dask.config.set({"graphdl.replicas": 2}):
        yield


def test_replicas_reach_the_likelihood_of_one_machine():
    model = RBM(4, persistent=True, n_chains=16, learning_rate=0.05, epochs=15, **SMALL)
    assert clone(model).fit(ROWS).score(ROWS) == pytest.approx(model.fit(BITS).score(BITS), 0.03)


def test_scaling_covers_rows_that_the_sample_lacks(monkeypatch):
    monkeypatch.setattr(blocks, "_SAMPLE_ROWS", 10)
    X = rng.normal(size=(900, 9))
    for visible, gap in ("gaussian", 0), ("binary", 0), ("gaussian", np.nan):
        X[5, 5] = gap
        model = RBM(4, visible=visible, epochs=1, **SMALL)
        found, expected = clone(model).fit(da.from_array(X, 300))._input_scale(), model.fit(X)._input_scale()
        np.testing.assert_allclose(found, expected, atol=0.005 if gap else 1e-12)


def test_classes_are_learned_from_chunks_sorted_by_label():
    classifier = DBNClassifier((8,), pretrain_epochs=2, epochs=10, **SMALL)
    assert clone(classifier).fit(ROWS, CODES).score(ROWS, CODES) > classifier.fit(BITS, CODES).score(BITS, CODES) - 0.01
    labelled = DBN((8,), label_units=True, epochs=5, **SMALL).fit(ROWS, da.from_array(CODES, 200))
    assert (labelled.predict(ROWS).compute() == CODES).mean() > 0.95


def test_weights_move_the_answer_to_the_weighted_mean():
    X, y, options = BITS[:300], np.arange(300) % 4 == 0, {"pretraining": None, "alpha": 1.0, "epochs": 40, **SMALL}
    for class_weight, weights, share in ("balanced", None, 0.5), ({True: 3}, 1e3 + 2e3 * y, 0.75):
        model = DBNClassifier((8,), class_weight=class_weight, **options).fit(X, y, sample_weight=weights)
        assert model.predict_proba(X)[:, 1].mean() == pytest.approx(share, abs=0.03)
    regressor, kept = DBNRegressor((8,), **options), np.arange(300) % 3 > 0
    expected = clone(regressor).fit(X[kept], y[kept]).predict(X)
    np.testing.assert_array_equal(regressor.fit(X, np.where(kept, y, 99), sample_weight=kept).predict(X), expected)


def test_held_out_rows_count_in_pretraining_as_they_do_in_memory():
    model = DBNClassifier((4,), visible="gaussian", pretrain_epochs=1, epochs=1, early_stopping=True)
    for rows in BITS, ROWS:
        scale = model.fit(rows, CODES, sample_weight=1.0 + CODES)._stack.scale
        assert scale.count.item() == len(BITS)
        np.testing.assert_allclose(scale.mean.numpy(), BITS.mean(0), atol=1e-6)
