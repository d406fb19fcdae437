"""HedgeRegressor on streams."""

import copy

import numpy as np
import pandas as pd
import pytest

from graphdl.models import HedgeRegressor

rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 3))
Y = X[:, 0] + X[:, 1] * X[:, 2]
TABLE = pd.DataFrame(X[:80], range(100, 180), list("abc"))


def small():
    return HedgeRegressor((8, 8), random_state=0)


def test_events_frames_and_arrays_give_the_same_bits():
    one, many, expected = small(), small(), []
    assert many.predict_many(TABLE).to_dict() == dict.fromkeys(TABLE.index, 0)
    for x, y in zip(TABLE.to_dict("records"), Y):
        expected.append(one.predict_one(x))
        one.learn_one(x, y)
    many.learn_many(TABLE[list("cab")], pd.Series(Y[:80]))
    assert small().test_then_train(X[:80], Y[:80]).tolist() == expected and expected[:2] == [0, Y[0]]
    assert many.predict_many(TABLE).to_dict() == {i: one.predict_one(x) for i, x in TABLE.iterrows()}


@pytest.mark.parametrize("level, unit", [(0, 1), (1e9, 1e-2), (0, 1e-30), (-1e30, 1e30)])
def test_the_defaults_learn_a_product_in_any_unit(level, unit):
    predictions = HedgeRegressor(random_state=0).test_then_train(X, level + unit * Y)
    assert abs((predictions - level) / unit - Y)[2000:].mean() < 0.25


@pytest.mark.parametrize("when", [1, 1000])
def test_a_wild_target_is_soon_forgotten(when):
    spoiled = np.where(np.arange(3000) == when, 1e200, X[:, 0])
    assert abs(small().test_then_train(X, spoiled) - X[:, 0])[when + 500 :].mean() < 0.15


def test_a_constant_target_and_a_new_level():
    y = np.where(np.arange(3000) < 1000, 7, 100 + X[:, 0])
    predictions = small().test_then_train(X, y)
    assert (predictions[1:1000] == 7).all() and abs(predictions - y)[1200:].mean() < 2


def test_a_feature_may_arrive_later():
    model = small()
    model.learn_many(TABLE[["b"]], X[:80, 0])
    for a, b, _ in X[:500]:
        model.learn_one({"a": a, "b": b}, a)
    assert model.predict_one({"a": 1, "b": 0}) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "y", [None, np.nan, np.inf, "much", [1, 2], pd.NA, np.timedelta64(3, "ns"), pytest.param(10**400, id="huge")]
)
def test_an_unusable_target_leaves_no_trace(y):
    model = small().partial_fit(X[:20], Y[:20])
    twin = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"\by\b"):
        model.learn_one(X[0], y)
    assert model.n_samples_seen_ == 20 and model.predict_one(X[0]) == twin.predict_one(X[0])


@pytest.mark.cpu_only
@pytest.mark.slow
def test_rivers_own_checks():
    model = HedgeRegressor((4,), random_state=0)
    checks = {check.__name__: check for check in pytest.importorskip("river.checks").yield_checks(model)}
    assert "check_learn_many_matches_learn_one" in checks
    for check in checks.values():
        check(model.clone())
