"""The flag that says that a stream's concept has changed."""

import pickle

import numpy as np
import pytest

from graphdl.models import HedgeClassifier, HedgeRegressor, load

drift = pytest.importorskip("river.drift")

X = np.random.default_rng(0).normal(size=(3200, 6))
CHANGE = 2600
SCORES = np.where(np.arange(len(X)) < CHANGE, X[:, 0] * X[:, 1], X[:, 2] * X[:, 3])
EACH = pytest.mark.parametrize("kind, y", [(HedgeClassifier, SCORES > 0), (HedgeRegressor, SCORES)])


def test_the_flag_is_adwins_on_rising_mistakes():
    model, detector, flags, expected = HedgeClassifier(random_state=0), drift.ADWIN(), [], []
    assert not model.drift_detected
    model.partial_fit(X[:1], [False], classes=[False, True], sample_weight=[0])
    for x, y in zip(X, (SCORES > 0).tolist()):
        before = detector.estimation
        detector.update(float(model.predict_one(x) != y))
        expected.append(detector.drift_detected and detector.estimation > before)
        model.learn_one(x, y)
        flags.append(model.drift_detected)
    assert flags == expected and CHANGE < flags.index(True) < CHANGE + 150


@EACH
def test_a_table_is_flagged_if_the_change_lies_in_it_also_after_loading(kind, y, tmp_path):
    model = kind(random_state=0)
    for start in range(0, CHANGE, 200):
        assert not model.partial_fit(X[start : start + 200], y[start : start + 200]).drift_detected
    model.save(tmp_path / "model")
    for twin in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model:
        assert not twin.drift_detected
        assert twin.partial_fit(X[CHANGE:], y[CHANGE:]).drift_detected and twin.drift_detected
        twin.learn_one(X[-1], y[-1])
        assert not twin.drift_detected
    assert not model.set_params(epochs=1, shuffle=False).fit(X, y).drift_detected
