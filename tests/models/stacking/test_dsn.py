"""The deep stacking estimators on one machine, as users meet them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits, load_wine, make_friedman1
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GridSearchCV, GroupKFold, train_test_split

import graphdl as gd
from graphdl.models import RBM, DSNClassifier, DSNRanker, DSNRegressor, load
from graphdl.models.base.shards import Local
from graphdl.models.stacking import calibration, data, learning, starts
from graphdl.models.stacking.data import Chunk
from graphdl.models.stacking.metrics import ndcg
from graphdl.models.stacking.model import Coding
from graphdl.models.stacking.plots import plot_depth

QUICK = {"n_components": 12, "n_modules": 2, "n_steps": 4, "rbm": False, "random_state": 0}
rng = np.random.default_rng(0)
X = rng.normal(size=(600, 5))
LABELS = (X[:, 0] * X[:, 1] > 0).astype(int) + (X[:, 2] > 1)
QUERIES, GRADES = np.arange(600) // 12, np.digitize(X[:, 0] ** 2 + X[:, 1] + rng.normal(0, 0.3, 600), [1, 2.5])


def test_defaults_learn_from_unscaled_columns():
    a, b, labels, truth = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert DSNClassifier(random_state=0).fit(a, labels).score(b, truth) > 0.93
    a, b, y, truth = train_test_split(*make_friedman1(800, random_state=0), random_state=0)
    assert DSNRegressor(n_modules=4, random_state=0).fit(1e9 + 1e3 * a, 1e6 * y).score(1e9 + 1e3 * b, 1e6 * truth) > 0.9


def test_the_default_penalty_follows_the_noise():
    rows, noise = np.random.default_rng(1).normal(size=(1150, 12)), np.random.default_rng(2).normal(size=1150)
    clean, noisy = (
        DSNRegressor(n_modules=2, rbm=False, random_state=0).fit(rows[:150], y[:150])
        for y in (rows[:, 0], rows[:, 0] + 2 * noise)
    )
    assert noisy.history_[0]["alpha"] > 30 * clean.history_[0]["alpha"]
    assert clean.score(rows[150:], rows[150:, 0]) > 0.95 and noisy.score(rows[150:], (rows[:, 0] + 2 * noise)[150:]) > 0


@pytest.mark.parametrize("kind", [DSNClassifier, DSNRegressor, DSNRanker])
def test_a_weight_counts_as_repeated_rows_in_the_scaling_too(kind):
    repeats = 1 + 4 * (X[:, 0] > 0.5)
    weighted, repeated = (kind(**QUICK, validation_fraction=None) for _ in range(2))
    weighted.fit(X, LABELS, repeats), repeated.fit(X.repeat(repeats, 0), LABELS.repeat(repeats))
    outputs = "decision_function" if kind is DSNClassifier else "predict"
    np.testing.assert_allclose(getattr(weighted, outputs)(X), getattr(repeated, outputs)(X), atol=1e-8)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0}])
def test_class_weights_are_weights_of_rows_in_development_too(class_weight):
    own, factors = 1 + np.arange(600) % 2, np.array([5, 1, 1e-300])
    if class_weight == "balanced":
        factors = 1 / np.bincount(LABELS[:400], own[:400])
    by_class, by_row = (
        DSNClassifier(**QUICK, alpha=1e-3, weight_decay=0, class_weight=given).fit(
            X[:400], LABELS[:400], w[:400], X_val=X[400:], y_val=LABELS[400:], sample_weight_val=w[400:]
        )
        for given, w in ((class_weight, own), (None, own * factors[LABELS]))
    )
    np.testing.assert_allclose(by_class.decision_function(X), by_row.decision_function(X), atol=1e-8)
    assert by_class.history_[0]["validation_loss"] == pytest.approx(by_row.history_[0]["validation_loss"])


def test_an_rbm_that_learns_nothing_does_no_harm():
    tiny = 1e-5 * (5 + X)  # read as probabilities, these are all but constant
    assert DSNClassifier(30, 1, random_state=0).fit(tiny[:450], LABELS[:450]).score(tiny[450:], LABELS[450:]) > 0.8


def test_fine_tuning_improves_on_the_closed_form():
    a, b, labels, truth = train_test_split(*load_digits(return_X_y=True), random_state=0)
    options = {"weight_decay": 0, "random_state": 0}
    convex, tuned = (DSNClassifier(40, 1, n_steps=steps, **options).fit(a / 16, labels) for steps in (0, 15))
    assert convex.history_[0]["losses"] == tuned.history_[0]["losses"][:1]
    assert 0.75 < convex.score(b / 16, truth) < tuned.score(b / 16, truth) - 0.02


def test_tones_are_told_apart_from_their_samples():
    pitches = np.arange(600) % 3
    waves = np.sin(np.outer(0.5 + 0.4 * pitches, np.arange(16)) + 6 * X[:, :1])  # random phases: no linear rule
    assert DSNClassifier(30, 2, random_state=0).fit(waves[:400], pitches[:400]).score(waves[400:], pitches[400:]) > 0.97


def started(**options):
    """The lower weights of three modules that take no steps, without and with the rows for outputs."""
    model = DSNClassifier(30, 3, n_steps=0, validation_fraction=None, random_state=0, **options).fit(X, LABELS)
    return [np.r_[w[:5], w[-1:]] for w, _ in model.modules_], [w[5:-1] for w, _ in model.modules_]


@pytest.mark.parametrize("scale", [True, False])
def test_the_first_module_starts_as_the_rbm(monkeypatch, scale):
    monkeypatch.setattr(starts, "_LEAST_SPREAD", 1e-9)
    seen, fit = [], RBM.fit
    monkeypatch.setattr(RBM, "fit", lambda self, rows: seen.append((fit(self, rows), rows)) or self)
    raw, template = 100 + X * [1, 10, 100, 1, 1], RBM(epochs=2)
    options = {"rbm": template, "rbm_rows": 50, "validation_fraction": None, "scale": scale}
    model = DSNRegressor(7, 1, n_steps=0, **options).fit(raw, X[:, 0])
    ((rbm, rows),) = seen
    assert (rbm.epochs, rbm.n_components, len(np.unique(rows, axis=0))) == (2, 7, 50)
    assert rbm is not template
    Z = np.c_[(raw - raw.mean(0)) / (raw.std(0) if scale else 1), np.ones(600)]
    np.testing.assert_allclose(expit(Z @ model.modules_[0][0]), rbm.transform(raw), atol=1e-5)


def test_later_modules_start_from_the_tuned_weights_or_from_the_rbm(monkeypatch):
    runs, descend = [], learning.descend
    monkeypatch.setattr(learning, "descend", lambda f, start, steps: runs.append(start) or descend(f, start, steps))
    for init in "previous", "rbm", "random":
        model = DSNClassifier(6, 2, n_steps=2, init=init, validation_fraction=None, random_state=0).fit(X, LABELS)
        first, second = runs[-2:]
        own, for_outputs = np.r_[second[:5], second[-1:]], second[5:-1]
        assert np.array_equal(own, model.modules_[0][0]) == (init == "previous")
        assert np.array_equal(own, first) == (init == "rbm")
        assert len(np.unique(for_outputs)) == 3 * 6


def test_mixed_starts():
    (bottom, fresh, _), _ = started(init="random")
    blended, _ = started(init="mixed", mix=(1, 2, 1), mix_by="blend")
    np.testing.assert_allclose(blended[1], 0.75 * bottom + 0.25 * fresh, atol=1e-14)
    for by, counts in ("unit", range(5, 26)), ("module", (0, 30)):
        mixed = started(init="mixed", mix=(0, 1, 1), mix_by=by)[0][1]
        from_rbm = (mixed == bottom).all(0)
        assert (from_rbm ^ (mixed == fresh).all(0)).all()
        assert from_rbm.sum() in counts


def test_the_stack_is_cut_back_to_the_best_depth():
    noisy = np.where(np.random.default_rng(1).random(600) < 0.25, 0, LABELS)
    model = DSNClassifier(**QUICK | {"n_modules": 30}).fit(X[:400], noisy[:400], X_val=X[400:], y_val=noisy[400:])
    errors = [record["validation_error"] for record in model.history_]
    assert len(errors) == model.n_modules_ + model.patience < 30
    assert errors[model.n_modules_ - 1] == min(errors)
    for key, part in ("error", slice(400)), ("validation_error", slice(400, None)):
        staged = [(labels != noisy[part]).mean() for labels in model.staged_predict(X[part])]
        assert staged == pytest.approx([record[key] for record in model.history_[: model.n_modules_]])
    lines = plot_depth(model).lines
    assert list(lines[1].get_ydata()) == errors
    assert lines[2].get_xdata()[0] == model.n_modules_


def test_with_many_rows_the_steps_read_shares_and_the_upper_weights_fit_all(monkeypatch):
    monkeypatch.setattr(learning, "_FEWEST_TUNING_ROWS", 10)
    read, descend = [], learning.descend
    monkeypatch.setattr(learning, "descend", lambda f, *rest: read.append(f.shards.chunks[0].rows) or descend(f, *rest))
    errors = iter(np.repeat([3, 2, 2.5, 2.5, 1], 2))  # of the training and the development rows
    monkeypatch.setattr(DSNRegressor, "_errors", lambda *_: (0, next(errors)))
    y, options = np.sin(X[:, 0]), {"n_steps": 2, "alpha": 0.01, "patience": 3, "rbm": False, "random_state": 0}
    w, u = DSNRegressor(3, 5, **options).fit(X, y, X_val=X[:50], y_val=y[:50]).modules_[0]
    np.testing.assert_allclose(list(map(len, read)), [120, 120, 120, 240, 600], atol=3)
    assert not set(read[0]) & set(read[1])
    G = np.c_[expit(np.c_[(X - X.mean(0)) / X.std(0), np.ones(600)] @ w), np.ones(600)]
    expected = np.linalg.solve(G.T @ G + 600 * 0.01 * np.diag([1, 1, 1, 0]), G.T @ (y - y.mean()) / y.std())
    np.testing.assert_allclose(u[:, 0], expected, atol=1e-10)


@pytest.mark.parametrize("by", ["sample_weight", "class_weight"])
def test_the_steps_read_all_rows_if_a_few_carry_the_weight(monkeypatch, by):
    monkeypatch.setattr(learning, "_FEWEST_TUNING_ROWS", 100)
    read, descend = [], learning.descend
    monkeypatch.setattr(learning, "descend", lambda f, *rest: read.append(f.shards.chunks[0].rows) or descend(f, *rest))
    rare, model = X[:, 0] > 2, DSNClassifier(**QUICK | {"n_components": 3, "n_modules": 1, "weight_decay": 0})
    model.fit(X, rare, X_val=X, y_val=rare)
    model.set_params(class_weight="balanced" if by == "class_weight" else None)
    model.fit(X, rare, 1 + 50 * rare if by == "sample_weight" else None, X_val=X, y_val=rare)
    np.testing.assert_allclose(list(map(len, read)), [120, 600], atol=3)


def test_development_targets_of_another_width_are_refused():
    with pytest.raises(ValueError, match=r"y_val.*2 columns, but had 1"):
        DSNRegressor(**QUICK).fit(X, X[:, 0], X_val=X, y_val=X[:, :2])


def test_held_rows_are_a_share_of_each_class_whatever_the_chunks():
    labels, found = np.r_[np.arange(599) % 2, 2], []
    for cuts in (), (3, 3, 410):
        shards = Local(Chunk(X, i, labels[i], np.ones(len(i))) for i in np.split(np.arange(600), cuts))
        held = np.concatenate(data.hold_out(shards, 0.2, 0.3).collect(lambda chunk: chunk.rows))
        assert sorted([*held, *np.concatenate(shards.collect(lambda chunk: chunk.rows))]) == list(range(600))
        found.append((held, data.sample(shards, 50, np.random.default_rng(0))))
    np.testing.assert_equal(*found)
    np.testing.assert_allclose(np.bincount(labels[held], minlength=3), [60, 60, 0], atol=2)


def test_probabilities_are_calibrated_where_classes_overlap():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(6000, 2))
    truth = softmax(rows @ [[2, 0, -1], [0, 1.5, -1]] + [0, 0, -1.5], 1)
    labels = (truth.cumsum(1) < rng.random((6000, 1))).sum(1)
    model = DSNClassifier(**QUICK | {"n_steps": 10, "validation_fraction": 0.3}).fit(rows, labels)
    probabilities, outputs = model.predict_proba(rows), model.decision_function(rows)
    assert abs(probabilities - truth).mean() < 0.02
    assert abs(softmax(outputs, 1) - truth).mean() > 0.1
    np.testing.assert_array_equal(probabilities.argsort(1), outputs.argsort(1))


@pytest.mark.parametrize("noise", [0.01, 0.4, 30.0])
def test_calibration_finds_the_least_log_loss(noise):
    def loss(blend):
        logs = log_softmax(np.arcsinh(outputs[:, :, None] / calibration.KNEES) @ blend, 1)
        return -(np.where(np.eye(3)[LABELS], 601 / 602, 0.5 / 602) * logs).sum() / 600

    outputs = np.eye(3)[LABELS] + noise * X[:, 2:]
    shards = Local([Chunk(None, np.arange(600), LABELS, np.ones(600), None, (outputs,))])
    blend = calibration.calibrate([shards], Coding(None, None, np.zeros(3), np.ones(3)))
    assert blend.min() >= 0
    assert loss(blend) < minimize(loss, np.ones(3), bounds=[(0, None), (0, None), (0.01, None)]).fun + 1e-6


@pytest.mark.parametrize(
    "development_noise, enough, is_pooled", [(0.25, 51, True), (0.6, 51, False), (0.25, 50, False)]
)
def test_training_rows_join_few_and_similar_rows_in_the_calibration(monkeypatch, development_noise, enough, is_pooled):
    monkeypatch.setattr(calibration, "_ENOUGH_ROWS", enough)

    def part(rows, noise):
        outputs = np.eye(3)[LABELS] + noise * X[:, 2:]
        return Chunk(None, rows, LABELS[rows], np.ones(len(rows)), None, (outputs[rows],))

    training, held = part(np.arange(550), 0.25), part(np.arange(550, 600), development_noise)
    coding = Coding(None, None, np.zeros(3), np.ones(3))
    expected = calibration.calibrate([Local([training, held] if is_pooled else [held])], coding)
    np.testing.assert_allclose(calibration.calibrate([Local([training]), Local([held])], coding), expected)


def test_the_default_decay_is_strong_unless_held_rows_object():
    line, waves = (
        DSNClassifier(30, 1, rbm=False, random_state=0).fit(X[:, :2], y).history_[0]["weight_decay"]
        for y in (X[:, 0] + X[:, 2] > 0, np.sin(4 * X[:, 0]) > 0)
    )
    assert line == pytest.approx(2 / 480, rel=0.02) and waves < line / 5


def test_rows_of_weight_zero_are_left_out():
    weights = np.arange(600) % 3
    full = DSNRegressor(**QUICK).fit(X, np.where(weights, X[:, 0], 1e9), weights)
    kept = DSNRegressor(**QUICK).fit(X[weights > 0], X[weights > 0, 0], 1e-60 * weights[weights > 0])
    np.testing.assert_allclose(full.predict(X), kept.predict(X), atol=1e-8)


def test_constant_columns_and_targets():
    assert DSNRegressor(5).fit(X, np.full(600, 3.0)).predict(X) == pytest.approx(3)
    assert DSNRegressor(5, alpha=0, validation_fraction=None).fit(X * 0, LABELS).predict(X) == pytest.approx(
        LABELS.mean()
    )


@pytest.mark.parametrize("kind, method", [(DSNClassifier, "predict_proba"), (DSNRegressor, "predict")])
def test_the_graph_for_export_is_the_model(kind, method):
    model, rows = kind(**QUICK, early_stopping=False).fit(X, LABELS), X.astype(np.float32)
    np.testing.assert_allclose(model._dense_output(gd.tensor(rows)).numpy(), getattr(model, method)(rows), atol=1e-10)


def test_a_file_keeps_its_shape_when_arguments_change(tmp_path):
    model = DSNClassifier(5, 3, n_steps=1, n_stacked=1, dtype="float32", rbm=RBM(epochs=1), early_stopping=False)
    before = model.fit(X, LABELS).predict_proba(X)
    model.set_params(n_components=9, n_stacked=None, dtype="float64").save(tmp_path / "model")
    for twin in model, load(tmp_path / "model"):
        np.testing.assert_array_equal(twin.predict_proba(X), before)
        assert twin.rbm.epochs == 1


def test_memory_does_not_follow_a_mapped_file(tmp_path):
    def peak(rows):
        mapped = np.lib.format.open_memmap(tmp_path / f"{rows}.npy", "w+", np.float32, (rows, 200))
        mapped[:] = np.random.default_rng(0).random(mapped.shape, np.float32)
        model = DSNRegressor(4, 2, n_steps=1, rbm_rows=100, dtype="float32", random_state=0)
        tracemalloc.start()
        try:
            model.fit(mapped, mapped[:, 0]).predict(mapped)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert (peak(30_000) - peak(5000)) / 25_000 < 80  # bytes, where a row has 800


def test_wide_sparse_rows_stay_sparse():
    labels = np.arange(300) % 3
    words = sparse.csr_array(
        (np.ones(600), (np.arange(600) // 2, np.c_[labels, 3 + np.arange(300)].ravel())), (300, 10**5)
    )
    tracemalloc.start()
    model = DSNClassifier(4, 1, n_steps=2, rbm=False, random_state=0).fit(words, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.score(words, labels) > 0.95
    assert peak < 300 * 10**5 * 4


def test_ctrl_c_keeps_the_finished_modules(monkeypatch):
    expected = DSNClassifier(**QUICK | {"n_modules": 1}).fit(X, LABELS).predict_proba(X)
    model, descend = DSNClassifier(**QUICK), learning.descend

    def interrupted(f, start, steps):
        if model.history_:
            raise KeyboardInterrupt
        return descend(f, start, steps)

    monkeypatch.setattr(learning, "descend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, LABELS)
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_a_width_that_cannot_fit_is_refused_before_the_rows_are_read():
    with pytest.raises(MemoryError, match=r"n_components=3000000 needs .* Gram matrix"):
        DSNClassifier(3_000_000).fit("never read", None)


@pytest.mark.parametrize(
    "options, arguments, message",
    [
        ({"init": "rbm"}, {}, "needs rbm=True"),
        ({"init": "mixed", "mix": (0, 0, 0)}, {}, "mix must be three shares"),
        ({"rbm": RBM(hidden="gaussian")}, {}, "binary hidden units"),
        ({"class_weight": {"0": 2}}, {}, "class_weight names '0'"),
        ({"class_weight": {0: 0, 1: 0}}, {}, "at most one class"),
        ({}, {"y_val": LABELS}, "both X_val and y_val"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X, "y_val": LABELS + 1}, "y_val.*label 3, which is not among the classes"),
        ({}, {"X_val": X[:, :2], "y_val": LABELS}, "has 2 features"),
        ({}, {"X_val": X, "y_val": LABELS[1:]}, "development rows.* has 599"),
        ({}, {"sample_weight": np.zeros(600)}, "zero in every row"),
    ],
)
def test_bad_arguments_are_named(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        DSNClassifier(**QUICK | options).fit(X, LABELS, **arguments)


def test_development_targets_in_another_order_are_refused():
    y = pd.DataFrame(X[:, :2], columns=["height", "weight"])
    with pytest.raises(ValueError, match=r"y_val.*must be in the same order"):
        DSNRegressor(**QUICK).fit(X, y, X_val=X, y_val=y[["weight", "height"]])


@pytest.mark.parametrize("k", [1, 3, 20])
def test_ndcg_is_that_of_scikit_learn_also_with_ties_and_shuffled_rows(k):
    scores, grades, order = X[:, 1].round(), GRADES * (QUERIES > 3), X[:, 4].argsort()
    expected = ndcg_score(2.0 ** grades.reshape(50, 12) - 1, scores.reshape(50, 12), k=k)
    assert ndcg(grades[order], scores[order], QUERIES[order].astype(str), k) == pytest.approx(expected, abs=1e-12)


def test_the_ranker_ranks_and_holds_out_whole_queries(monkeypatch):
    parts, hold_out = [], data.hold_out
    monkeypatch.setattr(data, "hold_out", lambda *arguments: parts.append(hold_out(*arguments)) or parts[0])
    model = DSNRanker(20, 2, gamma=0.01, k=5, random_state=0).fit(X[:480], GRADES[:480], qid=QUERIES[:480])
    held = parts[0].chunks[0].rows
    assert set(np.bincount(QUERIES[held])) == {0, 12}
    error = model.history_[model.n_modules_ - 1]["validation_error"]
    assert 1 - error == pytest.approx(model.score(X[held], GRADES[held], qid=QUERIES[held]))
    assert model.score(X[480:], GRADES[480:], qid=QUERIES[480:]) > 0.9
    with pytest.raises(ValueError, match="score needs qid"):
        model.score(X, GRADES)
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.predict_click_rate(X)
    for gappy in pd.Series(QUERIES).where(QUERIES != 7), ["a"] * 599 + [np.nan]:
        with pytest.raises(ValueError, match="none missing"):
            model.fit(X, GRADES, qid=gappy)
    with pytest.raises(ValueError, match="cannot be negative"):
        model.fit(X, GRADES - 1, qid=QUERIES)


def test_rare_clicks_give_calibrated_rates():
    rng = np.random.default_rng(1)
    rows, shown = rng.normal(size=(4000, 2)), rng.integers(1, 60, 4000)
    truth = expit(rows[:, 0] - 4)
    model = DSNRanker(**QUICK | {"alpha": 1e-4, "validation_fraction": 0.3})
    rates = model.fit(rows, rng.binomial(shown, truth) / shown, shown).predict_click_rate(rows)
    assert rates.min() > 0
    assert rates.mean() == pytest.approx(truth.mean(), rel=0.1)
    assert abs(rates - truth).mean() < 0.2 * truth.mean()
    np.testing.assert_array_equal(rates.argsort(), model.predict(rows).argsort())


def test_width_by_grid_search_over_queries():
    with sklearn.config_context(enable_metadata_routing=True):
        model = DSNRanker(**QUICK | {"n_steps": 0}).set_fit_request(qid=True).set_score_request(qid=True)
        search = GridSearchCV(model, {"n_components": [1, 30]}, cv=GroupKFold(2), error_score="raise")
        assert search.fit(X, GRADES, qid=QUERIES, groups=QUERIES).best_params_ == {"n_components": 30}
