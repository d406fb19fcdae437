import copy

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from graphdl.models import DBN, RBM, DBNClassifier, DBNRegressor, DivergenceError, load
from graphdl.models.boltzmann.plots import plot_filters, plot_learning_curves, plot_samples

DIGITS, LABELS = load_digits(return_X_y=True)
X, y, X_TEST, Y_TEST = DIGITS[::2] / 16, LABELS[::2], DIGITS[1::2] / 16, LABELS[1::2]
SMALL = {"hidden_layer_sizes": (32, 32), "random_state": 0}


@pytest.fixture(scope="module")
def plain():
    return DBN(**SMALL, ais_steps=200).fit(X)


@pytest.fixture(scope="module")
def labelled():
    return DBN((64, 64), label_units=True, batch_size=20, ais_steps=200, random_state=0).fit(X, y)


def stages(model):
    return list(dict.fromkeys(record["stage"] for record in model.history_))


def test_features_are_the_mean_field_of_the_public_weights():
    model = DBN((8, 5), hidden=("binary", "gaussian"), epochs=2, random_state=0).fit(DIGITS)
    (first, second), (first_bias, second_bias) = model.coefs_, model.intercepts_
    expected = special.expit(DIGITS @ first + first_bias) @ second + second_bias
    np.testing.assert_allclose(model.transform(DIGITS), expected, atol=1e-5)
    assert model.units_ == ("gaussian", "binary", "gaussian")


@pytest.mark.parametrize("propagate", ["mean", "sample"])
def test_the_first_layer_is_the_same_greedy_or_simultaneous(propagate):
    greedy, together = (DBN(**SMALL, epochs=3, propagate=propagate, simultaneous=s).fit(X) for s in (False, True))
    np.testing.assert_allclose(greedy.coefs_[0], together.coefs_[0], atol=1e-6)
    assert not np.allclose(greedy.coefs_[1], together.coefs_[1], atol=1e-3)
    assert (stages(greedy), stages(together)) == (["layer 1", "layer 2"], ["all layers"])


@pytest.mark.parametrize("arguments", [{"propagate": "sample"}, {"simultaneous": True, "propagate": "sample"}])
def test_every_way_of_stacking_learns(plain, arguments):
    model = DBN(**SMALL, ais_steps=200, **arguments).fit(X)
    assert not np.allclose(model.coefs_[1], plain.coefs_[1], atol=1e-3)
    assert model.score(X_TEST) > RBM(1, epochs=1, random_state=0).fit(X).score(X_TEST) + 1


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
def test_a_transposed_layer_keeps_the_likelihood(visible):
    rows = X[:, 18:22] > 0.5 if visible == "binary" else DIGITS[::2, 18:22]
    model = DBN(6, visible=visible, learn_variance=True, random_state=0).fit(rows)
    before = model.lower_bound(rows)
    np.testing.assert_allclose(
        model.add_layer(rows, 4, init="transpose", epochs=0).lower_bound(rows), before, atol=1e-4
    )
    assert model.units_ == (visible, "binary", visible)


def test_training_an_added_layer_raises_the_bound_and_leaves_the_others(plain):
    untrained, trained = (copy.deepcopy(plain).add_layer(X, 12, epochs=epochs) for epochs in (0, 30))
    assert trained.score(X) > untrained.score(X) + 0.5
    np.testing.assert_array_equal(trained.coefs_[1], plain.coefs_[1])


def test_up_down_improves_labels_and_draws_each_class(labelled):
    model = copy.deepcopy(labelled).wake_sleep(X, y, learning_rate=0.05)
    assert np.mean(model.predict(X_TEST) == Y_TEST) > max(0.9, np.mean(labelled.predict(X_TEST) == Y_TEST))
    np.testing.assert_allclose(model.predict_proba(X_TEST).sum(1), 1)
    drawn = model.sample(10, y=range(10), steps=100, mean=True, random_state=0)
    judge = LogisticRegression(max_iter=300).fit(X, y)
    assert judge.score(drawn, np.arange(10).repeat(10)) > 0.8
    assert len(set(judge.predict(model.sample(100, steps=100, mean=True, random_state=0)))) >= 8
    below = model._stack.machines[0]
    assert not np.allclose(below.weights.numpy(), below.generative.numpy(), atol=0.01)


def test_the_weight_of_the_labels_lowers_the_error():
    models = [DBN(**SMALL, label_units=True, **weight).fit(X, y) for weight in ({}, {"label_weight": 0})]
    weighted, published = (np.mean(model.predict(X_TEST) != Y_TEST) for model in models)
    assert weighted < 0.8 * published


def test_wake_sleep_raises_the_bound_of_a_network_without_labels():
    rows = X > 0.5
    model = DBN((24, 16, 12), epochs=10, random_state=0).fit(rows)
    before = model.score(rows)
    assert model.wake_sleep(rows, epochs=30).score(rows) > before + 1


@pytest.mark.parametrize("unit", ["gaussian", "exponential", "truncated_exponential"])
def test_other_units_serve_in_every_stage(unit):
    arguments = SMALL | {"visible": unit, "hidden": ("binary", unit)}
    model = DBN(**arguments, epochs=10, fine_tuning="wake_sleep", fine_tune_epochs=5).fit(X)
    before = np.mean((model.reconstruct(X) - X) ** 2)
    assert np.isfinite(model.sample(2, steps=5)).all()
    assert np.mean((model.fine_tune_autoencoder(X, epochs=20).reconstruct(X) - X) ** 2) < before
    assert DBNClassifier(**arguments, pretrain_epochs=10, epochs=50).fit(X, y).score(X_TEST, Y_TEST) > 0.8


def test_the_autoencoder_beats_pca():
    model = DBN((64, 4), hidden=("binary", "gaussian"), fine_tuning="autoencoder", random_state=0).fit(X)
    error, pca = np.sum((model.reconstruct(X_TEST) - X_TEST) ** 2, 1).mean(), PCA(4).fit(X)
    assert error < 0.75 * np.sum((pca.inverse_transform(pca.transform(X_TEST)) - X_TEST) ** 2, 1).mean()
    assert model.score(X_TEST) == pytest.approx(-error)
    for call in model.sample, lambda: model.lower_bound(X), lambda: model.wake_sleep(X), lambda: model.add_layer(X, 3):
        with pytest.raises(ValueError, match="an autoencoder has no associative memory"):
            call()


def test_a_grown_and_fine_tuned_network_survives_a_file(plain, tmp_path):
    names = np.array(list("abcdefghij"))[y]
    model = copy.deepcopy(plain).add_layer(X, 8, y=names, epochs=2).wake_sleep(X, names, epochs=1)
    model.save(tmp_path / "model")
    twin = load(tmp_path / "model")
    np.testing.assert_array_equal(twin.sample(2, y="c", steps=3), model.sample(2, y="c", steps=3))
    np.testing.assert_array_equal(*(m.wake_sleep(X, names, epochs=1).predict_proba(X) for m in (model, twin)))
    assert not hasattr(plain, "predict")
    assert not hasattr(model.set_params(epochs=1).fit(X, names), "predict")


def test_a_failed_call_changes_nothing(plain, labelled):
    faults = [
        (plain, lambda m: m.add_layer(X, 8, init="transpose"), "needs at least 32 binary units"),
        (plain, lambda m: m.add_layer(X, 8, y=y[:5]), "inconsistent numbers of samples"),
        (plain, lambda m: m.add_layer(X * 16, 8), "column 1 of X holds"),
        (plain, lambda m: m.add_layer(X, 8, y=y, hidden="gaussian", learning_rate=1e4), "diverged"),
        (plain, lambda m: m.wake_sleep(X, y), "no label units"),
        (plain, lambda m: m.sample(y=3), "no label units"),
        (plain, lambda m: m.fine_tune_autoencoder(X, learning_rate=1e38), "diverged"),
        (labelled, lambda m: m.add_layer(X, 8), "nothing can go above"),
        (labelled, lambda m: m.wake_sleep(X), "requires y"),
        (labelled, lambda m: m.sample(y=11), r"label 11, which is not among the classes \[0, .*9\]$"),
        (labelled, lambda m: m.fine_tune_autoencoder(X), "no use for labels"),
    ]
    for model, call, message in faults:
        before, records, methods = model.reconstruct(X[:5]), len(model.history_), dir(model)
        with pytest.raises(ValueError, match=message):
            call(model)
        np.testing.assert_array_equal(model.reconstruct(X[:5]), before)
        assert (len(model.history_), model.n_untied_, dir(model)) == (records, 0, methods)


@pytest.mark.parametrize("pretraining", ["rbm", "autoencoder", "supervised", None])
def test_every_kind_of_pretraining_learns_on_raw_columns(pretraining):
    model = DBNClassifier(**SMALL, pretraining=pretraining, epochs=30).fit(X * 255, y)
    assert model.score(X_TEST * 255, Y_TEST) > 0.92
    assert stages(model) == ["layer 1", "layer 2"] * bool(pretraining) + ["fine-tuning"]
    for stage in stages(model):
        losses = [record["loss"] for record in model.history_ if record["stage"] == stage]
        assert losses[-1] < 0.8 * losses[0]


def test_partial_supervision_acts_on_the_named_layers_and_vanishes_at_rate_zero():
    def layers(**arguments):
        model = DBNClassifier(**SMALL, pretrain_epochs=15, epochs=1, learning_rate=1e-12, **arguments)
        return model.fit(X, y).coefs_[:2]

    unsupervised = layers()
    for arguments, same in (
        ({"partial_supervision": "all", "supervised_rate": 0}, [True, True]),
        ({"partial_supervision": (2,)}, [True, False]),
        ({"partial_supervision": "first"}, [False, False]),
    ):
        assert [np.allclose(a, b, atol=1e-5) for a, b in zip(layers(**arguments), unsupervised)] == same


def test_partial_supervision_finds_a_target_unrelated_to_the_inputs():
    random = np.random.default_rng(0)
    pair = random.normal(size=(3000, 2))
    rows = np.hstack([random.normal(size=(3000, 4)) @ random.normal(size=(4, 20)), pair])
    model = DBNRegressor(**SMALL, pretrain_rate=0.002, optimizer="momentum", epochs=20, batch_size=32)
    errors = [
        1 - model.set_params(partial_supervision=p).fit(rows[:2000], pair[:2000].prod(1)).score(rows, pair.prod(1))
        for p in (None, "first")
    ]
    assert errors[1] < errors[0] / 2


def test_unlabelled_rows_are_pretrained_on_like_the_others():
    model = DBNClassifier(**SMALL, pretrain_epochs=3, epochs=1, learning_rate=1e-12)
    expected = model.fit(X, y).coefs_[0]
    for more in X[50:], sparse.csr_array(X[50:]):
        np.testing.assert_allclose(model.fit(X[:50], y[:50], X_unlabeled=more).coefs_[0], expected, atol=1e-4)
    with pytest.raises(ValueError, match="in X_unlabeled: X has 3 features"):
        model.fit(X, y, X_unlabeled=X[:, :3])


def test_held_out_targets_stay_out_of_partial_supervision():
    model = DBNRegressor(8, pretrain_epochs=2, epochs=1, partial_supervision="all", early_stopping=True, random_state=0)
    rows, target = X[:4], y[:4].astype(float)
    before = model.fit(rows, target).coefs_[0]
    unmoved = [np.array_equal(model.fit(rows, target + (np.arange(4) == i)).coefs_[0], before) for i in range(4)]
    assert sum(unmoved) == 1


def test_a_fitted_network_is_copied_and_left_alone(plain, labelled):
    features = plain.transform(X)
    model = DBNClassifier(epochs=1, learning_rate=1e-12).fit(X, y, pretrained=plain)
    np.testing.assert_allclose(model.coefs_[1], plain.coefs_[1], atol=1e-6)
    assert stages(model) == ["fine-tuning"]
    for source in plain, labelled, RBM(32, epochs=5, random_state=0).fit(X):
        model = DBNClassifier(epochs=30, dropout=0.1, label_smoothing=0.1, alpha=1e-5, random_state=0)
        assert cross_val_score(model, X, y, cv=2, params={"pretrained": source}).mean() > 0.8
    np.testing.assert_array_equal(plain.transform(X), features)


def test_a_pretrained_network_must_have_seen_the_same_columns():
    table = pd.DataFrame(X[:, 20:23], columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        DBNClassifier().fit(table[list("cab")], y, pretrained=DBN(3, epochs=1).fit(table))
    with pytest.raises(ValueError, match="column 0 of X holds 255, and the binary visible units"):
        DBNClassifier().fit(table * 255, y, pretrained=DBN(3, visible="binary", epochs=1).fit(table))


def test_arguments_that_would_do_nothing_are_refused(plain):
    for arguments, options, message in (
        ({"hidden_layer_sizes": (9,)}, {"pretrained": plain}, r"pretrained model has the layers \(32, 32\)"),
        ({"visible": "gaussian"}, {"pretrained": plain}, "pretrained model has the units"),
        ({"hidden": ("binary", "gaussian")}, {"pretrained": plain}, "pretrained model has the units"),
        ({}, {"pretrained": plain, "X_unlabeled": X}, "X_unlabeled belongs to unsupervised pre-training"),
        ({"pretraining": None, "partial_supervision": "first"}, {}, "partial_supervision belongs to"),
        ({"partial_supervision": (3,)}, {}, "names layer 3, but there are only 2"),
        ({"hidden": ("binary",)}, {}, "there are 2 hidden layers"),
        ({"hidden_layer_sizes": ()}, {}, "at least one hidden layer"),
    ):
        with pytest.raises(ValueError, match=message):
            DBNClassifier(**arguments).fit(X, y, **options)
    with pytest.raises(DivergenceError, match=r"\(layer 1\) diverged.*lower pretrain_rate"):
        DBNClassifier(**SMALL, pretrain_rate=50).fit(DIGITS, LABELS)


def test_the_regressor_keeps_the_units_of_several_targets():
    targets = np.stack([1e6 + 1e3 * X[:, 20], X[:, 30] / 1e3], 1)
    model = DBNRegressor(32, random_state=0).fit(X, targets)
    assert model.score(X, targets) > 0.95
    hidden = special.expit(X @ model.coefs_[0] + model.intercepts_[0])
    np.testing.assert_allclose(model.predict(X), hidden @ model.coefs_[1] + model.intercepts_[1], rtol=1e-6, atol=1e-8)


def test_plots_show_the_data(plain):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    grid = plot_samples(X[:5], columns=3).images[0].get_array()
    assert grid.shape == (17, 26)
    np.testing.assert_array_equal(grid[9:, 9:17], X[4].reshape(8, 8))
    first = plain.coefs_[0][:, 0].reshape(4, 16)
    np.testing.assert_allclose(
        plot_filters(plain, (4, 16)).images[0].get_array()[:4, :16], first / abs(first).max(), 1e-6
    )
    panels = plot_learning_curves(plain).axes
    assert [ax.get_title() for ax in panels] == stages(plain)
    assert list(panels[1].lines[0].get_ydata()) == [record["loss"] for record in plain.history_[50:]]
    with pytest.raises(ValueError, match=r"pass shape=\(height, width\)"):
        plot_samples(X[:, :10])
    pyplot.close("all")


def test_fine_tuning_gets_away_from_layers_that_pretraining_left_dead():
    dead = DBN(**SMALL, epochs=10, weight_decay=5, momentum=0, learning_rate=0.1).fit(X)
    assert dead.transform(X).std(0).max() < 1e-3
    fresh = DBNClassifier(**SMALL, epochs=40, pretraining=None).fit(X, y)
    assert DBNClassifier(**SMALL, epochs=40).fit(X, y, pretrained=dead).score(X, y) > fresh.score(X, y) - 0.1 > 0.6
