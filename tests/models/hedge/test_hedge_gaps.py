"""Streams with missing features, whose events are learned again."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification

import graphdl as gd
from graphdl.models import HedgeClassifier, HedgeRegressor, load
from graphdl.models.hedge.replay import REPLAYED, Replay

X, y = make_classification(2000, 12, n_informative=5, n_redundant=4, n_classes=4, random_state=7)
GAPPY = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)


def small(kind=HedgeClassifier, **arguments):
    return kind((8,), random_state=0, **arguments)


def kept_events(model):
    return np.count_nonzero(model._learner.replay.rings[-1].numpy())


def test_replay_makes_more_of_a_stream_with_gaps():
    without, replayed = (HedgeClassifier(replay=n, random_state=0).test_then_train(GAPPY, y) == y for n in (0, 256))
    assert replayed.mean() > without.mean() + 0.015


def test_a_stream_without_gaps_is_neither_kept_nor_replayed():
    model = small().partial_fit(X[:300], y[:300])
    assert kept_events(model) == 0
    np.testing.assert_array_equal(
        model.predict_proba(X), small(replay=0).partial_fit(X[:300], y[:300]).predict_proba(X)
    )


def test_a_category_that_is_not_named_is_no_gap():
    model = small()
    for label in y[:50].tolist():
        model.learn_one({f"colour {label}": 1}, label)
    assert kept_events(model) == 0


@pytest.mark.parametrize("kind", [HedgeClassifier, HedgeRegressor])
def test_events_tables_and_a_loaded_model_agree_when_gaps_come_and_go(kind, tmp_path):
    rows = np.vstack([X[:40], GAPPY[40:80], X[80:120], GAPPY[120:160]])
    by_event, by_table = small(kind, replay=50), small(kind, replay=50).partial_fit(rows[:160], y[:160])
    for t, row in enumerate(rows):
        if t == 80:
            by_event.save(tmp_path / "model")
            by_event = load(tmp_path / "model")
        by_event.learn_one(row, y[t])
    assert kept_events(by_event) == 50
    for name, value in by_table._variables().items():
        np.testing.assert_array_equal(by_event._variables()[name].numpy(), value.numpy(), name)


def test_a_gappy_event_of_weight_zero_is_neither_kept_nor_a_cause_for_replay():
    model = small().partial_fit(GAPPY[:40], y[:40])
    twin = copy.deepcopy(model).partial_fit(GAPPY[40:50], y[40:50], sample_weight=np.zeros(10))
    assert kept_events(twin) == kept_events(model)
    np.testing.assert_array_equal(twin.predict_proba(GAPPY), model.predict_proba(GAPPY))


def test_the_memory_holds_the_last_events_and_draws_each_in_turn():
    replay = Replay(2 * REPLAYED, 1)
    for t in range(100):
        replay.record((gd.zeros(1), gd.zeros(1), gd.tensor(t), gd.tensor(1)), gd.tensor(t), gd.tensor(True))
    drawn = [target for events in (100, 101) for target in replay.draw(gd.tensor(events))[2].tolist()]
    assert sorted(drawn) == list(range(100 - 2 * REPLAYED, 100))


@pytest.mark.parametrize("kind", [HedgeClassifier, HedgeRegressor])
def test_many_rows_are_read_as_their_events_are(kind):
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0, 3.0], "b": [5.0, pd.NA, 1.0, 0.0]}, index=[9, 7, 8, 6])
    model, y = kind((), random_state=0), [0, 1, 1, 0]
    assert model.predict_many(np.ones((2, 2))).tolist() == [model.predict_one([1, 1])] * 2
    model.learn_many(frame, y)
    named = frame.assign(id=list("wxyz"))
    predicted = model.predict_many(named)
    assert predicted.to_dict() == pytest.approx({i: model.predict_one(x) for i, x in named.iterrows()})
    rows = [[1.0, 5.0], [2.0, np.nan], [4.0, 1.0], [3.0, 0.0]]
    by_position = kind((), random_state=0).partial_fit(rows, y)
    assert by_position.predict_many(rows).to_dict() == dict(enumerate(predicted))
