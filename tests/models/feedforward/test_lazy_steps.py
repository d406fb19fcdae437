"""Wide rows that are mostly 0, on which a step touches only the columns in its batch."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from graphdl.models import LinearClassifier, MLPRegressor, load

rng = np.random.default_rng(0)
ROWS, COLUMNS = 400, 6000
y = rng.integers(3, size=ROWS)
WORDS = np.c_[rng.integers(30, size=(ROWS, 2)) + 20 * y[:, None], rng.integers(70, 1000, size=(ROWS, 6))]
X = sparse.csr_array((rng.uniform(0.5, 1, WORDS.size), (np.arange(ROWS).repeat(8), WORDS.ravel())), (ROWS, COLUMNS))


def test_the_optimum_is_that_of_the_whole_penalty():
    model = LinearClassifier(alpha=0.01, scale=False, learning_rate=0.02, epochs=150, random_state=0).fit(X, y)
    exact = LogisticRegression(C=1 / (ROWS * 0.01), tol=1e-8).fit(X, y)
    assert model.lazy_
    assert np.linalg.norm(model.coef_ - exact.coef_) < 0.1 * np.linalg.norm(exact.coef_)


@pytest.mark.parametrize("scale", [True, False])
def test_other_columns_keep_their_weights_and_a_file_goes_on_alike(scale, tmp_path):
    model = LinearClassifier(scale=scale, epochs=3, random_state=0).fit(X, y)
    model.save(tmp_path / "model")
    before = model._network.weights[0].numpy()
    moved = model.partial_fit(X[:5], y[:5])._network.weights[0].numpy() != before
    assert np.flatnonzero(moved.any(1)).tolist() == np.unique(WORDS[:5]).tolist()
    np.testing.assert_array_equal(load(tmp_path / "model").partial_fit(X[:5], y[:5]).coef_, model.coef_)
    assert model.partial_fit(sparse.csr_array((1, COLUMNS)), [0]).score(X, y) > 0.9


def test_a_dense_column_beside_the_terms_is_centred_in_any_form_of_table():
    times = 1.7e9 + rng.normal(size=(ROWS, 1))
    table, target = sparse.hstack([times, X], "csr"), times[:, 0] - 1.7e9
    model = MLPRegressor(4, epochs=20, learning_rate=0.03, alpha=0.1, random_state=0).fit(table[:300], target[:300])
    assert model.lazy_ and model.score(table[300:], target[300:]) > 0.9
    dense = clone(model).fit(table[:300].toarray(), target[:300])
    np.testing.assert_allclose(dense.predict(table.toarray()), model.predict(table), atol=1e-3)
    hidden = np.maximum(table @ model.coefs_[0] + model.intercepts_[0], 0)
    np.testing.assert_allclose((hidden @ model.coefs_[1] + model.intercepts_[1])[:, 0], model.predict(table), atol=1e-3)


def test_chunks_of_such_rows_train_in_the_same_way():
    chunks = da.from_array(sparse.csr_matrix(X), (150, COLUMNS), asarray=False)
    model = LinearClassifier(epochs=3, random_state=0).fit(chunks, y)
    assert model.lazy_ and model.score(X, y) > 0.9


def test_epochs_follow_the_rows():
    rows = rng.normal(size=(2000, 2))
    assert len(LinearClassifier(batch_size=2).fit(rows, rows[:, 0] > 0).history_) == 10
