"""HedgeClassifier as a user of streams meets it."""

import copy
import enum
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, load_iris, make_moons
from sklearn.metrics import log_loss

import graphdl as gd
from graphdl.models import DivergenceError, HedgeClassifier, load
from graphdl.models.hedge import plot_alpha


def small(**arguments):
    return HedgeClassifier(**{"hidden_layer_sizes": (8, 8), "random_state": 0} | arguments)


def stream(rows=200, classes=3):
    rng = np.random.default_rng(0)
    y = rng.integers(0, classes, rows)
    return rng.normal(size=(rows, 3)) + 3 * np.eye(classes, 3)[y], y


def dicts(X):
    return [dict(zip("abc", row)) for row in X.tolist()]


def replay(model, events, labels):
    predictions = []
    for x, y in zip(events, labels):
        predictions.append(model.predict_one(x))
        model.learn_one(x, y)
    return predictions


def state(model):
    variables = {name: w.numpy().tobytes() for name, w in model._variables().items()}
    return variables, model.features_, model.labels_.tolist(), model.capacity_


@pytest.fixture(scope="module")
def trained():
    model, (X, y) = small(), stream()
    replay(model, dicts(X), y.tolist())
    return model


def test_nothing_is_predicted_before_any_learning():
    model = small()
    assert (model.predict_one({"a": 1}), model.predict_proba_one([1.0])) == (None, {})
    model.learn_one({"a": 1}, "no", w=0)
    assert (model.predict_one({"a": 1}), model.predict_proba_one({})) == (None, {})
    model.learn_one({"a": 1}, "yes")
    assert model.predict_proba_one({"a": 5}) == {"no": 0.0, "yes": 1.0}


def test_dicts_arrays_and_tables_give_the_same_bits_while_classes_arrive():
    X, y = stream(300, 7)
    y[:100] %= 2
    X[::7, 1] = np.nan
    by_dict, by_row, by_table = small(), small(), small()
    backwards = [{name: x[name] for name in "cba" if x[name] == x[name]} if i else x for i, x in enumerate(dicts(X))]
    expected = replay(by_dict, backwards, y.tolist())
    assert expected[0] is None and replay(by_row, X, y) == expected
    by_table.partial_fit(sparse.csr_array(X[:50]), y[:50])
    assert by_table.test_then_train(X[50:], y[50:]).tolist() == expected[50:]
    assert state(by_dict)[0] == state(by_row)[0] == state(by_table)[0]
    shares = by_row.predict_proba_one(X[0])
    assert [shares[label] for label in by_table.classes_] == by_table.predict_proba(X[:1])[0].tolist()


def test_the_order_of_keys_and_the_spelling_of_labels_do_not_matter(trained):
    X, y = stream()
    model = small()
    replay(model, [dict(reversed(x.items())) for x in dicts(X)], np.array(["z", "y", "x"])[y].tolist())
    assert state(model)[0] == state(trained)[0]
    assert model.classes_.tolist() == ["x", "y", "z"]


@pytest.mark.parametrize("label", [0, 3])
def test_a_label_changes_no_prediction_up_to_its_own(label):
    X, y = stream()
    y[120] = 1
    changed = np.where(np.arange(len(y)) == 120, label, y)
    first, second = (small().test_then_train(X, labels, proba=True) for labels in (y, changed))
    np.testing.assert_array_equal(first[1:121], second[1:121, :3])
    assert not np.array_equal(first[121], second[121, :3])
    np.testing.assert_allclose(second.sum(1), 1)


def test_the_first_guess_is_not_the_first_label():
    X, y = stream()
    assert {small().test_then_train(X, np.append(first, y[1:]))[0] for first in (0, 2)} == {0}


def test_one_ordered_epoch_of_fit_is_partial_fit():
    X, y = stream()
    assert state(small(epochs=1, shuffle=False).fit(X, y)) == state(small().partial_fit(X, y, classes=[0, 1, 2]))


def test_the_defaults_learn_short_streams():
    digits, moons = load_digits(return_X_y=True), make_moons(1000, noise=0.15, random_state=1)
    for (X, y), least in ((digits, 0.85), (moons, 0.92)):
        assert (HedgeClassifier(random_state=0).test_then_train(X[:1000], y[:1000]) == y[:1000]).mean() > least


def test_the_defaults_tell_two_alternating_points_apart():
    predictions = replay(HedgeClassifier(random_state=0), [{"a": 1, "b": 5}, {"a": 2, "b": 5}] * 15, [True, False] * 15)
    assert predictions[10:] == [True, False] * 10


def test_fit_learns_rows_that_are_sorted_by_class():
    X, y = load_iris(return_X_y=True)
    model = small().fit(X, y)
    assert model.score(X, y) > 0.94
    assert model.history_[-1]["loss"] < model.history_[0]["loss"]


def test_fit_does_not_learn_noise_by_heart():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 30))
    y = X[:, 0] + 3 * rng.normal(size=1500) > 0
    auto, long = (HedgeClassifier(epochs=n, random_state=0).fit(X[:500], y[:500]) for n in ("auto", 10))
    assert auto.n_samples_seen_ == 4 * 500 and long.n_samples_seen_ == 10 * 500
    assert log_loss(y[500:], auto.predict_proba(X[500:])) < 0.9 * log_loss(y[500:], long.predict_proba(X[500:]))


def test_alpha_moves_to_the_depth_that_the_concept_needs():
    X = np.random.default_rng(0).normal(size=(6000, 2))
    model = HedgeClassifier(random_state=0).partial_fit(X, X[:, 0] * X[:, 1] > 0)
    events, alpha = model.alpha_history_
    assert model.depths_.tolist() == [0, 1, 2, 3] and events[-1] == model.n_samples_seen_ == 6000
    assert alpha[-20:, 0].mean() < 0.1 and model.alpha_.sum() == pytest.approx(1)


def test_the_floor_is_smoothing_over_the_hidden_layers():
    X, y = stream()
    model = small(beta=1e-9, smoothing=0.1).partial_fit(X, y, classes=[0, 1, 2])
    assert 0.05 / 1.15 <= model.alpha_history_.alpha.min() < 0.06


def test_a_feature_that_appears_is_learned_and_one_that_vanishes_is_not_missed():
    rng, model = np.random.default_rng(0), small()
    y = rng.integers(0, 2, 900).tolist()
    names = ["old"] * 300 + ["new"] * 600
    events = [{name: 1000 + label + 0.1 * rng.normal(), "void": np.nan} for name, label in zip(names, y)]
    predictions = replay(model, events[:300], y)
    assert model.predict_proba_one(events[0] | {"unheard of": 3}) == model.predict_proba_one(events[0])
    predictions += replay(model, events[300:], y[300:])
    assert predictions[200:300] == y[200:300] and predictions[400:] == y[400:]
    assert model.features_ == ["old", "void", "new"]


def test_a_gap_is_told_from_a_value_at_the_mean():
    rng = np.random.default_rng(0)
    X, is_missing = rng.normal(size=(3000, 2)), rng.random(3000) < 0.3
    y = (X[:, 1] > 0) ^ is_missing
    X[is_missing, 0] = np.nan
    assert (HedgeClassifier(random_state=0).test_then_train(X, y) == y)[1000:].mean() > 0.93


def test_features_that_are_only_ever_named_with_a_one():
    words = np.random.default_rng(0).integers(0, 12, 600).tolist()
    labels = [word % 3 for word in words]
    assert replay(small(), [{f"word {word}": 1} for word in words], labels)[300:] == labels[300:]


def test_growing_keeps_what_was_learned(trained):
    model, x = copy.deepcopy(trained), {"a": 1, "b": 2, "c": 0}
    for label in (7, 8):
        model.learn_one(x | {"d": 1}, label, w=0)
    assert model.capacity_ == (4, 16)
    assert model.predict_proba_one(x) == pytest.approx(trained.predict_proba_one(x) | {7: 0, 8: 0}, abs=1e-6)


def test_all_rows_at_once_equal_one_at_a_time(trained):
    model, X = copy.deepcopy(trained), stream(6)[0]
    model.learn_one({"d": 1, "e": 2}, -1)
    table = pd.DataFrame(X, columns=list("abc")).assign(d=3.0, e=np.nan)
    at_once = model._dense_output(gd.tensor(table.to_numpy())).numpy()
    np.testing.assert_allclose(at_once, model.predict_proba(table), atol=1e-6)


def test_a_model_of_named_features_matches_tables_by_name(trained):
    X, _ = stream(5)
    table = pd.DataFrame(X, columns=list("abc")).assign(other=1.0)[["c", "other", "a"]]
    expected = [trained.predict_proba_one({"a": a, "c": c}) for a, _, c in X]
    assert trained.predict_proba(table).tolist() == [[shares[label] for label in range(3)] for shares in expected]
    assert trained.predict_proba_one(table.iloc[0]) == expected[0]
    for call, x in ((trained.predict, X), (trained.predict_one, X[0])):
        with pytest.raises(ValueError, match="by name"):
            call(x)


def test_rows_of_a_nullable_table_in_another_order(trained):
    table = pd.DataFrame(stream(4)[0], columns=list("abc"))
    table.loc[1, "b"] = np.nan
    expected, held = (
        [trained.predict_proba_one(x) for x in dicts(table.to_numpy())],
        table[list("cba")].astype("Float64"),
    )
    assert [trained.predict_proba_one(row) for _, row in held.iterrows()] == expected
    assert [trained.predict_proba_one(row) for row in held.itertuples(index=False)] == expected
    with pytest.raises(ValueError, match=r"1-d array, not an array of shape \(1, 3\)"):
        trained.predict_one(table[:1])
    with pytest.raises(ValueError, match="none of the model's features"):
        trained.predict(table.rename(columns=str.upper))


@pytest.mark.parametrize(
    "labels", [[5, 2**63 + 1, 2**63 + 2], list(enum.Enum("Side", {"A": "a", "B": "b", "C": "c"}, type=str))]
)
def test_labels_that_numpy_would_alter_come_back_as_they_were(trained, labels, tmp_path):
    model, (X, y) = small(), stream()
    replay(model, dicts(X), [labels[i] for i in y])
    model.save(tmp_path / "model")
    for twin in model, load(tmp_path / "model"):
        assert [twin.predict_one(x) for x in dicts(X)] == [labels[trained.predict_one(x)] for x in dicts(X)]


def test_a_model_of_arrays_refuses_what_it_cannot_place():
    model = small().partial_fit(*stream())
    for x, message in (({"a": 1}, "no feature 'a'"), ([1, 2], "2 features.*expecting 3"), (np.ones((1, 3)), "1-d")):
        with pytest.raises(ValueError, match=message):
            model.predict_one(x)


@pytest.mark.parametrize(
    ("x", "y", "w", "message"),
    [
        ({"a": 1, "b": np.inf, "c": 0}, 0, 1, "feature 'b' is infinite"),
        ({"a": 1, "b": "red", "c": 0}, 0, 1, "feature 'b' must be a number.*'red'"),
        ({"a": [1, 2]}, 0, 1, "feature 'a' must be a number"),
        ({"a": 10**400}, 0, 1, "feature 'a' must be a number"),
        ({"new": 1, "newer": -np.inf}, 9, 1, "feature 'newer' is infinite"),
        ({"a": np.timedelta64(5, "ns")}, 0, 1, "feature 'a' must be a number"),
        ({"a": 1, "b": np.datetime64("NaT", "ns"), "c": 0}, 0, 1, "feature 'b' must be a number"),
        (pd.Series([1.0, 2.0], ["a", "a"]), 0, 1, "'a' occurs 2 times"),
        ("text", 0, 1, "an event is a dict"),
        ({"new": 1}, None, 1, "no label"),
        ({"a": 1}, np.nan, 1, "no label"),
        ({"a": 1}, 0.5, 1, "continuous"),
        ({"a": 1}, "0", 1, "of one type"),
        ({"a": 1}, [0], 1, "one string or integer"),
        ({"a": 1}, 0, -1, "weight"),
        ({"a": 1}, 9, np.nan, "weight"),
        ({"a": 1}, 0, 1e200, "weight"),
    ],
)
def test_an_unusable_event_is_named_and_leaves_no_trace(trained, x, y, w, message):
    before = state(trained)
    with pytest.raises(ValueError, match=message):
        trained.learn_one(x, y, w)
    assert state(trained) == before


def test_a_refused_first_event_leaves_the_model_untrained():
    model = small()
    with pytest.raises(ValueError, match="feature 'a'"):
        model.learn_one({"a": "red"}, 1)
    assert model.predict_one({"a": 1}) is None and not hasattr(model, "classes_")


def test_divergence_and_huge_unscaled_values_are_refused_whole():
    X, y = stream()
    model = small(scale=False).partial_fit(X, y)
    before = state(model)
    with pytest.raises(ValueError, match=r"row 150: feature 2 is 1e\+30.*scale=True"):
        model.partial_fit(np.where((np.arange(200) == 150)[:, None] & (np.arange(3) == 2), 1e30, X), y)
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        model.set_params(learning_rate=1e4).partial_fit(X, y)
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        model.set_params(learning_rate=1e40).learn_one(X[0], 0)
    assert state(model) == before


def test_class_weights_are_event_weights_and_favour_a_rare_class():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.03).astype(int)
    X = rng.normal(size=(4000, 3)) + y[:, None]
    models = [small(class_weight=weights) for weights in (None, {1: 30}, "balanced")]
    plain, weighted, balanced = (model.test_then_train(X, y)[y == 1].mean() for model in models)
    assert min(weighted, balanced) > plain + 0.2
    by_event, by_class = small(), small(class_weight={1: 30})
    for x, label in zip(X[:200], y):
        by_event.learn_one(x, label, w=4 * (30 if label else 1))
        by_class.learn_one(x, label)
    np.testing.assert_array_equal(by_event.predict_proba(X), by_class.predict_proba(X))


def test_a_very_heavy_event_makes_a_bounded_step():
    X, y = stream(2000)
    base = small().partial_fit(X, y)
    moves = []
    for w in (1, 1e6):
        model = copy.deepcopy(base)
        model.learn_one(X[0], (y[0] + 1) % 3, w)
        moves.append((model._learner.network.heads[0].bias - base._learner.network.heads[0].bias).numpy())
    np.testing.assert_allclose(moves[1], 10 * moves[0], atol=1e-5)


def test_an_event_of_weight_zero_teaches_nothing(trained):
    before = state(trained)
    trained.learn_one({"a": 50, "b": 1, "c": 1}, 0, w=0)
    assert state(trained) == before


def test_settings_change_on_a_live_model(trained):
    by_attribute, by_table, (X, y) = copy.deepcopy(trained), copy.deepcopy(trained), stream(20)
    for i, x in enumerate(dicts(X)):
        by_attribute.learning_rate = 0.1 / (1 + i)
        by_attribute.learn_one(x, y[i])
        by_table.set_params(learning_rate=0.1 / (1 + i)).partial_fit(pd.DataFrame([x]), y[i : i + 1])
    assert state(by_attribute) == state(by_table)
    alpha = by_attribute.alpha_
    by_attribute.set_params(learning_rate=1e-30, beta=1, smoothing=0).learn_one({"a": 9}, 1)
    np.testing.assert_allclose(by_attribute.alpha_, alpha)
    assert state(by_attribute)[0]["heads.0.weight"] == state(by_table)[0]["heads.0.weight"]
    assert by_attribute._runner.learn.compilations == 1
    for change, message in (({"learning_rate": -1}, "learning_rate must"), ({"clip": 3}, "clip was 4")):
        with pytest.raises(ValueError, match=message):
            copy.deepcopy(trained).set_params(**change).learn_one({"a": 1}, 0)


def test_save_and_resume_are_exact_through_later_growth(trained, tmp_path):
    trained.save(tmp_path / "model")
    twins = [copy.deepcopy(trained), load(tmp_path / "model"), pickle.loads(pickle.dumps(trained))]
    X, y = stream(100)
    events = [x | {("late", 1): x["a"]} for x in dicts(X)]
    first, *others = [(replay(twin, events, (y + 1).tolist()), state(twin)) for twin in twins]
    assert others == [first, first]


def test_a_model_does_not_grow_with_its_stream():
    X, y = stream(20_000)
    model = small().partial_fit(X[:1000], y[:1000])
    size = len(pickle.dumps(model))
    for start in range(1000, 20_000, 500):
        model.partial_fit(X[start : start + 500], y[start : start + 500])
    assert len(pickle.dumps(model)) == pytest.approx(size, abs=50)


def test_no_hidden_layers_need_the_input_head():
    X, y = stream()
    assert small(hidden_layer_sizes=()).fit(X, y).alpha_.tolist() == [1]
    with pytest.raises(ValueError, match="no head"):
        small(hidden_layer_sizes=(), input_head=False).fit(X, y)


def test_the_plot_shows_the_history(trained):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = plot_alpha(trained, figure.subplots())
    np.testing.assert_array_equal(ax.collections[0].get_array(), trained.alpha_history_.alpha.T)


def test_in_a_river_pipeline():
    pytest.importorskip("river")
    from river import evaluate, metrics, preprocessing

    X, y = stream(300, 2)
    events = list(zip(dicts(X), (y == 1).tolist()))
    pipeline = preprocessing.MinMaxScaler() | small()
    fresh = pipeline.clone({"HedgeClassifier": {"beta": 0.5}})
    scores = metrics.Accuracy() + metrics.ROCAUC()
    (report,) = evaluate.iter_progressive_val_score(events, pipeline, scores, step=300, measure_memory=True)
    assert min(scores.get()) > 0.9 and report["Memory"] > 0
    assert fresh["HedgeClassifier"].beta == 0.5 and fresh.predict_one(events[0][0]) is None
    assert evaluate.progressive_val_score(events, small(), metrics.LogLoss(), delay=5).get() < 1


def test_a_river_wrapper_clones_it_untrained():
    pytest.importorskip("river")
    from river import multiclass

    wrapper = multiclass.OneVsRestClassifier(small(hidden_layer_sizes=()))
    wrapper.classifier.learn_one({"a": 1}, True)
    twin = wrapper.clone().classifier
    assert twin.predict_one({"a": 1}) is None and twin.get_params() == wrapper.classifier.get_params()


@pytest.mark.cpu_only
@pytest.mark.slow
def test_rivers_own_checks():
    model = small(hidden_layer_sizes=(4,))
    on_the_last_stream = {check.__name__: check for check in pytest.importorskip("river.checks").yield_checks(model)}
    assert len(on_the_last_stream) > 25 and not model._unit_test_skips()
    for check in on_the_last_stream.values():
        check(model.clone())


def test_frames_whose_columns_come_and_go_equal_their_events():
    X, y = stream(60)
    table, many, one = pd.DataFrame(X, range(100, 160), list("cab")), small(), small()
    assert many.predict_many(table).tolist() == [None] * 60 and many.predict_proba_many(table).shape == (60, 0)
    for start, columns in zip(range(0, 60, 20), ["ca", "bac", "b"]):
        part, labels = table.iloc[start : start + 20][list(columns)], y[start : start + 20]
        many.learn_many(part, pd.Series(labels))
        replay(one, part.to_dict("records"), labels.tolist())
    assert state(many) == state(one)
    assert many.predict_many(table).to_dict() == {i: one.predict_one(x) for i, x in table.iterrows()}
    assert many.predict_proba_many(table).iloc[0].to_dict() == one.predict_proba_one(table.iloc[0])


def test_rounding_of_a_constant_feature_is_no_news():
    X, y = stream()
    shares = np.random.default_rng(1).dirichlet([1, 1, 1], len(X)).sum(1)
    for column, later in (np.full(len(X), 0.1), np.float32(0.1)), (shares, 1 - 1e-9):
        model, rounded = small().partial_fit(np.c_[X, column], y), np.c_[X, np.full(len(X), later)]
        np.testing.assert_array_equal(model.predict_proba(rounded), model.predict_proba(np.c_[X, column]))
    first, second = (small().partial_fit(np.c_[X, X[:, 0] * 0 + 0.1], y) for _ in range(2))
    np.testing.assert_array_equal(
        first.test_then_train(np.c_[X, X[:, 0] * 0 + np.float32(0.1)], y, proba=True),
        second.test_then_train(np.c_[X, X[:, 0] * 0 + 0.1], y, proba=True),
    )
