"""What the shared training must do at the defaults, on data that is noisy, sparse or comes a few rows at a time."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine, make_circles
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from graphdl import models
from graphdl.models import base

RANDOM = np.random.default_rng(0)
NOISY = RANDOM.normal(size=(2000, 20))
TARGET = NOISY[:, 0] + RANDOM.normal(size=2000)


@pytest.mark.parametrize("kind", [models.MLPClassifier, models.DBNClassifier])
def test_noisy_labels_do_not_make_a_network_sure_of_itself(kind):
    X, y = NOISY[:400], TARGET[:400] > 0
    model, peer = kind(random_state=0).fit(X, y), LogisticRegression().fit(X, y)
    ours, theirs = (log_loss(TARGET[400:] > 0, m.predict_proba(NOISY[400:])) for m in (model, peer))
    assert ours < 1.15 * theirs
    assert "trial" not in {record.get("stage") for record in model.history_}


def test_a_noisy_target_gets_a_stronger_prior():
    X, y = NOISY[:400], TARGET[:400]
    model = models.MLPRegressor(random_state=0).fit(X, y)
    assert model.prior_ > 3
    assert model.score(NOISY[400:], TARGET[400:]) > Ridge().fit(X, y).score(NOISY[400:], TARGET[400:]) - 0.07


def test_a_trial_that_changes_nothing_leaves_no_trace():
    X, y = make_circles(300, noise=0.05, factor=0.3, random_state=0)
    tried, told = (models.MLPClassifier(alpha=alpha, random_state=0).fit(X, y) for alpha in ("auto", 3 / 1000))
    np.testing.assert_array_equal(tried.predict_proba(X), told.predict_proba(X))
    assert tried.history_ == told.history_


def test_calibration_softens_probabilities_and_keeps_predictions():
    random = np.random.default_rng(0)
    texts, labels = random.integers(300, size=(400, 6)).tolist(), random.integers(2, size=400)
    model = models.TextClassifier("bag", embedding_dim=8, epochs=30, random_state=0).fit(texts[:200], labels[:200])
    raw = clone(model).set_params(calibrate=False).fit(texts[:200], labels[:200])
    np.testing.assert_array_equal(model.predict(texts), raw.predict(texts))
    soft, sure = (log_loss(labels[200:], m.predict_proba(texts[200:])) for m in (model, raw))
    assert soft < 0.75 < 1 < sure


@pytest.mark.parametrize("rows", [1, 10])
@pytest.mark.parametrize("kind", [models.LinearClassifier, models.MLPClassifier])
def test_a_few_more_rows_do_not_undo_a_fit(kind, rows):
    X, y = load_digits(return_X_y=True)
    model = kind(epochs=30, random_state=0).fit(X[:800], y[:800])
    before = model.score(X[1000:], y[1000:])
    for start in range(800, 1000, rows):
        model.partial_fit(X[start : start + rows], y[start : start + rows])
    assert model.score(X[1000:], y[1000:]) > before - 0.03


@pytest.mark.parametrize("as_bits", [False, True])
@pytest.mark.parametrize("kind", [models.RBM, models.DBN])
def test_features_of_a_narrow_table_serve_a_linear_model(kind, as_bits):
    X, y = load_wine(return_X_y=True)
    X = np.median(X, 0) < X if as_bits else X
    pipeline = make_pipeline(kind(random_state=0), LogisticRegression()).fit(X[::2], y[::2])
    assert pipeline.score(X[1::2], y[1::2]) > 0.9
    assert np.median(pipeline[0].transform(X).std(0)) > 0.1


def test_a_belief_network_learns_a_shape_that_pretraining_cannot_see():
    X, y = make_circles(600, noise=0.1, factor=0.4, random_state=1)
    assert models.DBNClassifier(random_state=1).fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.95


def test_scaling_keeps_the_weights_of_terms_and_not_the_units_of_other_columns():
    present = np.random.default_rng(0).random((1000, 500)) < np.r_[np.full(10, 0.3), np.full(490, 0.01)]
    tfidf, tiny = TfidfTransformer().fit_transform(present), 1e-6 * NOISY[:1000, :1]
    factor = base.Statistics.of(sparse.hstack([tfidf, tiny], "csr")).factor()
    assert factor[:10].max() < 1.3 * np.median(factor[10:500])
    assert factor[500] * tiny.std() == pytest.approx(1)
    units = np.logspace(-6, 6, 500)
    np.testing.assert_allclose(*(base.Statistics.of(present * u).factor() * u for u in (units, 1.0)))


@pytest.mark.parametrize(("origin", "dtype"), [(0, "float"), (1.7e9, "double")])
@pytest.mark.parametrize("kind", [models.MLPRegressor, models.DBNRegressor])
def test_an_export_takes_float64_if_float32_would_blur_a_column(kind, origin, dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X = NOISY[:50, :2] + [origin, 0]
    model = kind(4, epochs=5, random_state=0).fit(X, TARGET[:50])
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_inputs()[0].type == f"tensor({dtype})"
    (output,) = session.run(None, {"input0": X.astype(np.float64 if origin else np.float32)})
    np.testing.assert_allclose(output, model.predict(X), atol=1e-4)
