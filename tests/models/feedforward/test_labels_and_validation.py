"""Several labels a row, and validation rows of the user's own."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss

from graphdl.models import LinearClassifier, MLPClassifier, MLPRegressor, load

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 4))
Y = (X[:, :3] + rng.normal(size=(200, 3)) > [0, 0.5, 1.5]).astype(np.int64)


@pytest.mark.parametrize("class_weight", [None, {1: 3.0}, "balanced"])
def test_each_label_gets_its_own_logistic_regression(class_weight):
    model = LinearClassifier(alpha=0.01, scale=False, batch_size=200, epochs=200, class_weight=class_weight).fit(X, Y)
    for label, y in enumerate(Y.T):
        weight = (1 - y.mean()) / y.mean() if class_weight == "balanced" else (class_weight or {}).get(label, 1)
        expected = LogisticRegression(C=0.5, class_weight={0: 1, 1: weight}).fit(X, y).predict_proba(X)[:, 1]
        np.testing.assert_allclose(model.predict_proba(X)[:, label], expected, atol=0.005)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert model.score(X, Y) == accuracy_score(Y, model.predict_proba(X) > 0.5)


def test_tables_of_labels_as_users_hold_them(tmp_path):
    model = LinearClassifier("hinge", epochs=5, random_state=0).fit(X, Y)
    assert (model.predict(X) == Y).mean() > 0.7
    for form in Y.tolist(), Y == 1, sparse.csr_matrix(Y), pd.DataFrame(Y).astype("boolean"):
        np.testing.assert_array_equal(clone(model).fit(X, form).coef_, model.coef_)
        assert model.score(X, form) == model.score(X, Y)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").partial_fit(X, Y).coef_, model.partial_fit(X, Y).coef_)
    assert clone(model).partial_fit(X, Y).predict(X).shape == Y.shape
    for wrong, message in (2 * Y, "has 2 in row"), (Y[:, :2], "has 2 columns"), (Y[:, 0], "several labels a row"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(X, wrong)
    assert model.fit(X, Y[:, 0]).predict(X).shape == (200,)


def test_the_users_validation_rows_stop_training_and_none_are_held_out():
    y, weights = Y[:, 0], rng.uniform(size=150)
    model = MLPClassifier(early_stopping=True, patience=3, random_state=0)
    model.fit(X[:50], y[:50], X_val=X[50:], y_val=y[50:], sample_weight_val=weights)
    losses = [record["validation_loss"] for record in model.history_]
    assert model.n_samples_seen_ == 50 and len(losses) < 100
    assert min(losses) == pytest.approx(log_loss(y[50:], model.predict_proba(X[50:]), sample_weight=weights), 1e-5)


def test_without_early_stopping_validation_rows_are_only_watched():
    model, y = MLPClassifier(epochs=12, patience=1, random_state=0), Y[:, 0]
    watched = clone(model).fit(X[:50], y[:50], X_val=X[50:], y_val=1 - y[50:])
    assert ["validation_loss" in record for record in watched.history_] == [True] * 12
    np.testing.assert_array_equal(watched.predict_proba(X), model.fit(X[:50], y[:50]).predict_proba(X))
    for wrong, message in ({}, "both X_val and y_val"), ({"y_val": y + 5}, r"validation rows.*classes \[0, 1\]$"):
        with pytest.raises(ValueError, match=message):
            model.fit(X, y, X_val=X, **wrong)


def test_validation_rows_that_class_weight_leaves_no_weight_are_refused():
    y = Y[:, 0] + Y[:, 1].astype(int)
    with pytest.raises(ValueError, match="validation rows: class_weight is zero in every row"):
        MLPClassifier(class_weight={0: 0}).fit(X, y, X_val=X[y == 0], y_val=y[y == 0])


@pytest.mark.parametrize("kind", [LinearClassifier, MLPRegressor])
def test_target_columns_in_another_order_are_refused(kind, tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 2))
    targets = pd.DataFrame(rows > 0, columns=["p", "q"])
    kind(epochs=1).fit(rows, targets).save(tmp_path / "model")
    model, swapped = load(tmp_path / "model"), targets[["q", "p"]]
    assert model.score(rows, swapped[model.target_names_in_]) == model.score(rows, targets.to_numpy())
    for call in model.score, model.partial_fit, lambda X, y: model.fit(X, targets, X_val=X, y_val=y):
        with pytest.raises(ValueError, match="columns of y must be in the same order"):
            call(rows, swapped)


@pytest.mark.parametrize("form", [list, pd.Series, lambda rows: list(map(set, rows))])
def test_lists_of_labels_get_the_way_to_a_table(form):
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        LinearClassifier().fit([[0], [1], [2]], form([["a", "b"], ["a"], []]))
