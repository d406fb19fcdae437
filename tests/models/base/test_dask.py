"""Training on Dask collections: without a cluster, and on workers in this process that listen on loopback."""

import gc
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, wait
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import log_loss

import graphdl as gd
from graphdl import models, nn, optim
from graphdl.models import DivergenceError, LinearClassifier, MLPClassifier, MLPRegressor, train_on_chunks
from graphdl.models.base import blocks
from graphdl.models.base.cluster import open_rows
from graphdl.models.base.replicas import Original
from support.estimators import each, sample, small

rng = np.random.default_rng(0)
CODES = np.sort(rng.integers(3, size=1200))  # so that no chunk has every class
X = (rng.normal(size=(1200, 4)) + 2 * np.eye(3, 4)[CODES]) * [1, 10, 100, 1] + 5
LABELS = np.array(["p", "qq", "rrr"])[CODES]
UNEQUAL = (1, 350, 0, 449, 400)
ROWS = da.from_array(X, (UNEQUAL, (3, 1)))
MLP = MLPClassifier((16,), epochs=6, batch_size=16, random_state=0)


def replicas(count):
    return dask.config.set({"graphdl.replicas": count})


@pytest.fixture
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **options) as workers,
        Client(workers) as client,
    ):
        yield client


def kill(client, address):
    """Drop a worker with all that it holds."""
    client.run_on_scheduler(_remove, address)


async def _remove(address, dask_scheduler):
    await dask_scheduler.remove_worker(address, stimulus_id="killed")


@pytest.mark.parametrize("count", [None, 4])
def test_chunks_sorted_by_label_score_like_one_machine(count):
    expected = clone(MLP).fit(X, LABELS)
    with replicas(count):
        model = clone(MLP).fit(ROWS, da.from_array(LABELS, 170))
    assert model.score(ROWS, LABELS) > expected.score(X, LABELS) - 0.01
    assert model.classes_.tolist() == ["p", "qq", "rrr"] and model.n_samples_seen_ == 1200
    np.testing.assert_allclose(model._network.scaler.mean.numpy(), X.mean(0))
    np.testing.assert_allclose(model._network.scaler.variance.numpy(), X.var(0))


def test_averaged_steps_of_plain_descent_are_one_step_on_all_rows():
    weights = np.arange(1200) % 3 * 1e6
    options = {"optimizer": "sgd", "learning_rate": 0.5, "batch_size": 1200, "epochs": 4, "class_weight": "balanced"}
    for y in LABELS, X[:, :2] > 6:
        expected = LinearClassifier(**options).fit(X, y, weights)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks, "_plan", lambda *_: (3, 1, 1))
            model = clone(expected).fit(ROWS, y, da.from_array(weights, 500))
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)
        assert [r["loss"] for r in model.history_] == pytest.approx([r["loss"] for r in expected.history_], 1e-5)


def test_mixing_keeps_every_row_once_and_gives_each_block_a_fair_share():
    numbers = da.arange(6000, chunks=300)[:, None]
    with replicas(10):
        mixed = blocks.Blocks.mixed(open_rows(lambda X: (X,), numbers), 8, 5, gd.random.Generator(0))
    parts = mixed.total(lambda part: [part[0][:, 0]])
    assert len(parts) == 20 and sorted(np.concatenate(parts)) == list(range(6000))
    assert all(abs(len(part) - 300) < 15 and abs(part.mean() - 3000) < 400 for part in parts)


def test_frames_and_sparse_blocks_give_the_model_of_an_array():
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")).assign(label=LABELS), chunksize=400)
    rows, model = da.from_array(X, (400, 4)), LinearClassifier(epochs=2, random_state=0)
    expected = clone(model).fit(rows, LABELS).predict_proba(X)
    for form, y in (frame[list("abcd")], frame["label"]), (rows.map_blocks(sparse.csr_matrix), LABELS):
        lazy = model.fit(form, y).predict_proba(form)
        assert isinstance(lazy, da.Array) and lazy.shape == (1200, 3)
        model.fit(X[::2], CODES[::2])
        np.testing.assert_allclose(lazy.compute(), expected, atol=1e-4)


def test_without_shuffling_the_chunks_are_taken_in_order():
    model = LinearClassifier(epochs=2, batch_size=20, shuffle=False)
    np.testing.assert_allclose(clone(model).fit(da.from_array(X, 400), CODES).coef_, model.fit(X, CODES).coef_, 1e-4)


def test_validation_covers_all_chunks():
    model = clone(MLP).set_params(early_stopping=True, epochs=3).fit(ROWS, LABELS, X_val=ROWS, y_val=LABELS)
    best = min(record["validation_loss"] for record in model.history_)
    assert best == pytest.approx(log_loss(LABELS, model.predict_proba(X)), 1e-5)
    regressor = MLPRegressor((16,), early_stopping=True, epochs=5, random_state=0).fit(ROWS, 1e3 * X[:, 1])
    assert regressor.n_samples_seen_ == 1080 and regressor.score(ROWS, 1e3 * X[:, 1]) > 0.95


def test_one_machine_holds_a_few_chunks_and_leaves_no_files(tmp_path):
    def fit(chunks):
        rows = da.random.default_rng(0).normal(size=(2000 * chunks, 400), chunks=(2000, 400))
        LinearClassifier(epochs=1).fit(rows, rows[:, 0] > 0)
        return rows.nbytes

    with dask.config.set(temporary_directory=str(tmp_path)):
        fit(1)
        tracemalloc.start()
        size, peak = fit(12), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    gc.collect()
    assert peak < size / 2 and not list(tmp_path.iterdir())


@each(lambda model: not model._takes_dask if isinstance(model, models.Estimator) else False)
def test_what_cannot_be_spread_is_refused(kind):
    _, y, options = sample(kind)
    with pytest.raises(TypeError, match=r"pass X\.compute\(\)"):
        small(kind).fit(ROWS, y, **options)


def test_a_cluster_gives_the_same_model_even_if_a_worker_is_lost(request, monkeypatch):
    model, merge, rounds = clone(MLP).set_params(dropout=0.1, epochs=2), Original.merge, []

    def merge_and_kill(self, states, sizes):
        rounds.append(len(states))
        if len(rounds) == 3:
            kill(client, min(client.nthreads()))
        merge(self, states, sizes)

    with replicas(2):
        expected, client = clone(model).fit(ROWS, LABELS).predict_proba(X), request.getfixturevalue("client")
        monkeypatch.setattr(Original, "merge", merge_and_kill)
        model.fit(ROWS, LABELS)
    assert rounds == [2] * 10 and len(client.nthreads()) == 1
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_errors_on_workers_read_as_they_do_locally_and_lose_nothing(client):
    model, bad = clone(MLP).fit(X, LABELS), X.copy()
    before, bad[700, 2] = model.predict_proba(X), np.nan
    with pytest.raises(ValueError, match=r"^Input X contains NaN in row 700, column 2"):
        model.fit(da.from_array(bad, (UNEQUAL, 4)), LABELS)
    with pytest.raises(ValueError, match="no label in row 700"):
        model.fit(ROWS, bad[:, 2].round())
    with pytest.raises(DivergenceError, match="lower learning_rate"), replicas(2):
        model.set_params(learning_rate=1e30).fit(ROWS, LABELS)
    with pytest.raises(TypeError, match="one chunk at a time"):
        model.partial_fit(ROWS, LABELS)
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_lost_scattered_rows_get_a_cure(client, monkeypatch):
    victim, merge = min(client.nthreads()), Original.merge
    wait(future := client.scatter(X, workers=[victim]))

    def merge_and_kill(*arguments):
        kill(client, victim)
        merge(*arguments)

    monkeypatch.setattr(Original, "merge", merge_and_kill)
    with pytest.raises(RuntimeError, match="let the workers load them"), replicas(2):
        clone(MLP).fit(da.from_delayed(dask.delayed(future), X.shape, X.dtype), LABELS)


def own_step(rate=0.02):
    gd.random.seed(0)
    net = nn.Sequential(
        nn.Flatten(), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
    )
    optimizer = optim.Adam(net.parameters(), lr=rate)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 350)

    @gd.compile
    def step(x, y):
        loss = nn.cross_entropy(net(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    return net, schedule, step


IMAGES = ((X - X.mean(0)) / X.std(0)).astype(np.float32).reshape(-1, 2, 2)


def test_a_step_of_ones_own_trains_all_that_it_reaches():
    scores = []
    for _ in range(2):
        net, schedule, step = own_step()
        stream = gd.random.default_generator.state.item()
        with replicas(2):
            history = train_on_chunks(
                step, da.from_array(IMAGES, (300, 1, 2)), CODES, epochs=5, batch_size=16, random_state=0
            )
        assert len(history) == 5 and 340 <= schedule.last_epoch <= 375
        assert gd.random.default_generator.state.item() == stream
        scores.append(net.eval()(IMAGES).numpy())
    np.testing.assert_array_equal(*scores)
    assert (scores[0].argmax(1) == CODES).mean() > 0.84


def test_a_step_that_diverges_changes_nothing():
    net, schedule, step = own_step()
    before = [w.numpy() for w in net.parameters()]
    with pytest.raises(DivergenceError):
        train_on_chunks(step, da.from_array(IMAGES) * np.nan, CODES, batch_size=16)
    assert schedule.last_epoch == 0 and all(map(np.array_equal, before, (w.numpy() for w in net.parameters())))


LAYER = nn.Linear(4, 3)


def through_a_global(x):
    return LAYER(x)


def test_weights_that_would_not_travel_are_refused():
    optimizer = optim.SGD(LAYER.parameters(), lr=0.1)

    @gd.compile
    def step(x, y):
        (loss := nn.cross_entropy(through_a_global(x), y)).backward()
        optimizer.step()
        return loss

    with pytest.raises(ValueError, match="not sent to the workers"):
        train_on_chunks(step, ROWS.astype(np.float32), CODES)


def test_rows_whose_order_changes_between_computations_are_never_matched_by_position():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=300), "key": rng.integers(9, size=300)})
    table = dd.from_pandas(rows.assign(label=rows.x > 0), npartitions=3).sort_values("key")
    model = models.LinearClassifier(random_state=0).fit(table[["x"]], table.label)
    assert model.score(rows[["x"]], rows.x > 0) > 0.9
    for X, y in [(table[["x"]].values, table.label.values), (table[["x"]], table.label.compute())]:
        with pytest.raises(ValueError, match="persist"):
            model.fit(X, y)
    with pytest.raises(ValueError, match="persist"):
        model.predict(table[["x"]])
    kept = table.persist()
    assert np.mean(model.predict(kept[["x"]]).compute() == kept.label.compute()) > 0.9
