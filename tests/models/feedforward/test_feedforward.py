"""LinearClassifier, MLPClassifier and MLPRegressor, against NumPy and scikit-learn."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import graphdl as gd
from graphdl.backends.llvm import jit
from graphdl.models import DivergenceError, LinearClassifier, MLPClassifier, MLPRegressor, load
from graphdl.models.base.descent import OPTIMIZERS
from graphdl.models.feedforward.model import ACTIVATIONS

X, y = load_iris(return_X_y=True)
STANDARD = (X - X.mean(0)) / X.std(0)
CLASSIC = {"optimizer": "sgd", "schedule": "constant", "shuffle": False, "scale": False}


@pytest.fixture(autouse=True)
def seeded():
    """A model with no random_state takes its seed from here."""
    np.random.seed(0)


def test_weighted_minibatch_descent_matches_numpy():
    weights = np.linspace(0.5, 3, len(X))
    model = LinearClassifier(**CLASSIC, learning_rate=0.05, alpha=0.1, epochs=2).fit(X, y, weights)
    w, b = np.zeros((4, 3)), np.zeros(3)
    for rows in 2 * np.split(np.arange(150), [64, 128]):
        slopes = (softmax(X[rows] @ w + b, 1) - np.eye(3)[y[rows]]) * weights[rows, None] / weights.mean() / len(rows)
        w, b = w - 0.05 * (X[rows].T @ slopes + 0.1 * w), b - 0.05 * slopes.sum(0)
    np.testing.assert_allclose(model.coef_, w.T, atol=1e-6)
    np.testing.assert_allclose(model.intercept_, b, atol=1e-6)


def test_the_perceptron_rule():
    points, signs = np.round(10 * STANDARD), np.where(y == 1, 1, -1)
    model = LinearClassifier("perceptron", **CLASSIC, penalty=None, learning_rate=1, batch_size=1, epochs=3)
    w, b = np.zeros(4), 0
    for x, sign in 3 * list(zip(points, signs)):
        if sign * (x @ w + b) <= 0:
            w, b = w + sign * x, b + sign
    model.fit(points, signs)
    assert (model.coef_.tolist(), model.intercept_.tolist()) == ([w.tolist()], [b])
    assert not hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    ("loss", "exact", "labels"),
    [("logistic", LogisticRegression(C=1 / 7.5, tol=1e-8), y), ("hinge", SVC(C=1 / 7.5, kernel="linear"), y == 2)],
)
def test_convex_losses_reach_their_optimum(loss, exact, labels):
    model = LinearClassifier(loss, alpha=0.05, scale=False, batch_size=150, epochs=300).fit(STANDARD, labels)
    np.testing.assert_allclose(model.coef_, exact.fit(STANDARD, labels).coef_, atol=0.01)


@pytest.mark.parametrize(("penalty", "ratio", "optimizer"), [("l1", 1, "adam"), ("elasticnet", 0.6, "momentum")])
def test_l1_finds_the_exact_zeros(penalty, ratio, optimizer):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(640, 12))
    target = features[:, :3] @ [3, -2, 1] + rng.normal(size=640)
    target /= target.std()
    model = MLPRegressor((), penalty=penalty, alpha=0.1, l1_ratio=ratio, optimizer=optimizer, scale=False)
    found = model.set_params(random_state=0).fit(features, target).coefs_[0][:, 0]
    exact = ElasticNet(alpha=0.1, l1_ratio=ratio).fit(features, target).coef_
    np.testing.assert_allclose(found, exact, atol=0.005)
    assert np.flatnonzero(found).tolist() == np.flatnonzero(exact).tolist() == [0, 1, 2]


def test_xor_needs_a_hidden_layer():
    corners, parity = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert LinearClassifier().fit(corners, parity).score(corners, parity) <= 0.75
    assert MLPClassifier(random_state=0).fit(corners, parity).score(corners, parity) == 1


def test_defaults_learn_digits_in_any_units():
    digits, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(digits * np.logspace(-6, 6, 64), labels, random_state=0)
    assert MLPClassifier(random_state=0).fit(train, train_labels).score(test, test_labels) > 0.97


@pytest.mark.parametrize(("optimizer", "activation"), list(zip(2 * list(OPTIMIZERS), ACTIVATIONS)))
def test_every_optimizer_and_activation_learns(optimizer, activation):
    model = MLPClassifier(16, activation, optimizer=optimizer, epochs=20, batch_size=8, random_state=0)
    assert model.fit(X, y).score(X, y) > 0.9


def test_coefs_apply_to_raw_columns_and_dropout_is_off_in_prediction():
    inputs, targets = 1000 + 50 * X[:, :2], X[:, 2:] * [1e6, 1e-6] + [1e9, 0]
    model = MLPRegressor((8, 8), dropout=0.2, random_state=0).fit(inputs, targets)
    h = inputs
    for w, b in zip(model.coefs_, model.intercepts_):
        z = h @ w + b
        h = np.maximum(z, 0)
    np.testing.assert_allclose((model.predict(inputs) - z) / targets.std(0), 0, atol=1e-4)
    assert model.score(inputs, targets) > 0.7
    assert model.history_[-1]["loss"] > clone(model).set_params(dropout=0).fit(inputs, targets).history_[-1]["loss"]


def test_weights():
    def scores(rows=slice(None), weights=None, **arguments):
        return MLPClassifier(epochs=5, random_state=0, **arguments).fit(X[rows], y[rows], weights).decision_function(X)

    kept = np.arange(150) % 50 < np.array([50, 20, 10])[y]
    np.testing.assert_array_equal(scores(weights=kept * 4), scores(kept))
    np.testing.assert_array_equal(scores(class_weight={1: 5}), scores(weights=np.where(y == 1, 5, 1)))
    np.testing.assert_allclose(
        scores(kept, class_weight="balanced"), scores(kept, np.array([2, 5, 10])[y[kept]]), atol=1e-5
    )
    with pytest.raises(ValueError, match="class_weight names '1'"):
        scores(class_weight={"1": 5})
    with pytest.raises(ValueError, match="not negative"):
        scores(weights=y - 1)


def test_a_stream_of_single_weighted_rows():
    model = LinearClassifier(learning_rate=0.02)
    for label in [0, 1] * 150:
        model.partial_fit([[1.0]], [label], classes=[0, 1], sample_weight=[4 if label else 1])
    assert model.predict_proba([[1.0]])[0, 1] == pytest.approx(0.8, abs=0.03)


def test_partial_fit_continues_as_fit_would():
    model = MLPClassifier(dropout=0.1, schedule="constant", epochs=3, random_state=0)
    stream = clone(model)
    for _ in range(3):
        stream.partial_fit(X, y)
    np.testing.assert_allclose(stream.predict_proba(X), model.fit(X, y).predict_proba(X), atol=1e-5)
    assert [record["epoch"] for record in stream.history_] == [1, 2, 3]
    with pytest.raises(ValueError, match=r"label 7.*classes="):
        stream.partial_fit(X[:1], [7])
    with pytest.raises(ValueError, match=r"hidden_layer_sizes was \(100,\)"):
        stream.set_params(hidden_layer_sizes=(5, 5)).partial_fit(X, y)


def test_early_stopping_keeps_the_best_epoch():
    noise = np.random.default_rng(0).normal(size=(100, 30))
    model = MLPClassifier(early_stopping=True, patience=4, schedule="constant", random_state=0).fit(noise, y[:100])
    best = np.argmin([record["validation_loss"] for record in model.history_]) + 1
    assert len(model.history_) == best + 4
    shorter = clone(model).set_params(epochs=best).fit(noise, y[:100])
    np.testing.assert_array_equal(model.predict_proba(noise), shorter.predict_proba(noise))


def test_wide_sparse_input_stays_sparse():
    rows, columns = 20_000, 200_000  # 16 GB if dense
    labels = np.arange(rows) % 2
    words = np.column_stack([labels, np.random.default_rng(0).integers(2, columns, rows)]).ravel()
    counts = sparse.csr_array((np.ones(2 * rows, np.float32), words, 2 * np.arange(rows + 1)), (rows, columns))
    assert LinearClassifier(epochs=2, batch_size=512).fit(counts, labels).score(counts, labels) == 1


def test_new_rows_and_numbers_compile_nothing():
    model = MLPClassifier(7, dropout=0.1, penalty="elasticnet", epochs=2, early_stopping=True).fit(X, y)
    model.predict_proba(X.repeat(20, 0))  # an eager softmax of many rows has native code of its own
    built = jit.modules_built()
    for rows in 17, 64, 149, 3000:
        picked = np.arange(rows) * 37 % 150
        twin = clone(model).set_params(alpha=1 / rows, learning_rate=0.1 / rows, dropout=5 / rows, l1_ratio=1 / rows)
        twin.fit(X[picked], y[picked]).partial_fit(X[:1], y[:1]).predict_proba(X[picked])
        assert (twin._step.compilations, twin._forward.compilations) == (1, 1)
    assert jit.modules_built() == built


def test_grid_search_over_a_text_pipeline_in_two_processes():
    texts, moods = ["good fine day", "bad sad day", "fine and good", "sad and bad"] * 3, ["up", "down"] * 6
    pipeline = make_pipeline(CountVectorizer(), MLPClassifier(8, random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [100, 1e-4]}, cv=2, n_jobs=2, scoring="neg_log_loss")
    assert search.fit(texts, moods).best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert search.predict(["a good one", "so sad"]).tolist() == ["up", "down"]


def test_a_bad_step_leaves_no_trace(tmp_path):
    model = MLPRegressor(dropout=0.1, scale=False, epochs=2, random_state=0).fit(X, y)
    model.save(tmp_path / "before")
    for method in model.partial_fit, model.fit:
        with pytest.raises(DivergenceError, match="set scale=True, or lower learning_rate"):
            method(X * 1e30, y + 5)
    model.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    with pytest.raises(ValueError, match="row 1 of X"):
        model.predict([X[0], X[1] * 1e300])


def test_divergence_is_reported():
    model = MLPRegressor(optimizer="sgd", learning_rate=100)
    with pytest.raises(DivergenceError, match="lower learning_rate from 100"):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.warns(ConvergenceWarning, match="lower learning_rate from 1e"):
        MLPRegressor(learning_rate=1e4, epochs=5, random_state=0).fit(X, y)


@pytest.mark.parametrize("chunks", [0, 20])
def test_ctrl_c_leaves_a_usable_model(chunks, monkeypatch, tmp_path):
    model, scan, left = MLPClassifier(epochs=1, random_state=0).fit(X[:100], y[:100]), gd.Compiled.scan, [chunks]

    def interrupted(*arguments):
        left[0] -= 1
        if left[0] == -1:
            raise KeyboardInterrupt
        return scan(*arguments)

    monkeypatch.setattr(gd.Compiled, "scan", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(epochs=100).fit(X, y)
    model.save(tmp_path / "model")
    if chunks:
        assert len(model.history_) == chunks
        assert load(tmp_path / "model").score(X, y) > 0.9
    else:  # nothing was learned yet, so the earlier model is worth more
        assert load(tmp_path / "model").predict_proba(X).shape == (150, 2)


def test_progress_is_shown_on_request(capsys):
    LinearClassifier(epochs=2).fit(X, y)
    assert capsys.readouterr() == ("", "")
    LinearClassifier(epochs=2, verbose=True).fit(X, y)
    assert re.search(r"LinearClassifier: 100%.*epoch=2, loss=0\.", capsys.readouterr().err)


@pytest.mark.parametrize(
    "labels",
    [
        *(y > 0, y.astype(np.int8) - 1, y.astype(np.float32), y.astype(np.uint64) + 2**63, y.astype("M8[D]")),
        *(y.astype(bytes), pd.Categorical(np.array(["é", "b", ""])[y]), pd.Series(y.astype(str), dtype="string")),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_files_keep_labels_and_column_names(labels, tmp_path):
    table = pd.DataFrame(X, columns=["ä", "b.c", "d/e", ""])
    model = LinearClassifier(epochs=30, class_weight={np.asarray(labels)[0]: 2}).fit(table, labels)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.predict(table).dtype == model.classes_.dtype
    assert np.mean(loaded.partial_fit(table[:1], labels[:1]).predict(table) == np.asarray(labels)) > 0.8
    assert loaded.feature_names_in_.tolist() == list(table.columns)


def test_arguments_changed_after_fitting_do_not_spoil_a_file(tmp_path):
    model = MLPClassifier(epochs=2, random_state=np.random.RandomState(0)).fit(X, y)
    model.set_params(hidden_layer_sizes=(3, 3), activation="tanh", optimizer="sgd").save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.activation == "tanh"
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update({"class": "os.system"}), "no estimator called 'os.system'"),
        (lambda header: header["arguments"].update(novel=1), "novel.*newer graphdl"),
        (lambda header: header["state"].pop("weights.0"), "weights.0"),
        (lambda header: header["attributes"].update(n_features_in_=5), "shape"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message, tmp_path):
    LinearClassifier(epochs=1).fit(X, y).save(tmp_path / "model")
    header, arrays = gd.checkpoint.read(tmp_path / "model", "model")
    change(header)
    gd.checkpoint.write(tmp_path / "model", "model", header, arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "value"),
    [("epochs", 0), ("dropout", 1), ("learning_rate", np.nan), ("hidden_layer_sizes", (5, 0)), ("device", "tpu")],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        MLPClassifier(**{name: value}).fit(X, y)


def test_a_large_offset_costs_sparse_rows_no_digits():
    X = (np.random.default_rng(0).normal(size=(200, 2)) + [1e6, 0]).astype(np.float32)
    model = MLPClassifier(epochs=20, random_state=0).fit(X, X[:, 0] > 1e6)
    np.testing.assert_allclose(model.predict_proba(sparse.csr_array(X)), model.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_row_of_almost_no_weight_does_not_set_the_scale(form):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y, weights = X[:, 0] > 0, np.ones(200)
    X[0, 0], weights[0] = 1e5, 1e-12
    assert MLPClassifier(epochs=20, random_state=0).fit(form(X), y, weights).score(X[1:], y[1:]) > 0.95
