"""Deep stacking networks on a real cluster: two worker processes on loopback."""

import os
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin, get_worker, wait
from scipy import sparse
from sklearn.base import clone

from graphdl.models import RBM, DSNClassifier, DSNRanker, DSNRegressor
from graphdl.models.base import cluster
from graphdl.models.stacking import learning

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 4)) * [1, 10, 100, 1]
LABELS = np.array(["p", "q", "r"])[(X[:, 0] * X[:, 1] > 0).astype(int) + (X[:, 3] > 1)]
UNEQUAL = (1, 250, 0, 32, 117)
SMALL = {"n_components": 8, "n_modules": 2, "n_steps": 3, "rbm": RBM(epochs=2), "rbm_rows": 150, "random_state": 0}


@pytest.fixture(scope="module")
def running():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, memory_limit="4GB", **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(running):
    with Client(running.scheduler.address) as client:
        yield client


def spread(client, pieces):
    """A Dask array whose chunks lie on the workers in turn."""
    workers = sorted(client.nthreads())
    arrays = [
        client.persist(da.from_array(piece, -1, name=False) + 0, workers=[workers[i % 2]], allow_other_workers=True)
        for i, piece in enumerate(pieces)
    ]
    wait(arrays)
    return da.concatenate(arrays)


def assert_same_model(model, expected):
    assert model.n_modules_ == expected.n_modules_
    for module, twin in zip(model.modules_, expected.modules_):
        for actual, wanted in zip(module, twin):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-8)
    for record, twin in zip(model.history_, expected.history_, strict=True):
        for key in twin:
            assert record[key] == pytest.approx(twin[key], abs=1e-9)


@pytest.mark.slow
def test_unequal_chunks_give_the_model_of_one_machine(client):
    rows, weights = da.from_array(X, (UNEQUAL, (3, 1))), (np.arange(400) % 4).astype(float)
    expected = DSNClassifier(**SMALL, gamma=0.01, init="mixed").fit(X, LABELS, weights)
    model = clone(expected).fit(rows, da.from_array(LABELS, 170), weights)
    assert_same_model(model, expected)
    probabilities, labels, stages = model.predict_proba(rows), model.predict(rows), list(model.staged_predict(rows))
    assert model.score(rows, LABELS) == expected.score(X, LABELS)
    model.fit(X[:50], LABELS[:50] == "p")  # results are lazy, but belong to the earlier fit
    assert isinstance(labels, da.Array)
    np.testing.assert_allclose(probabilities.compute(), expected.predict_proba(X), atol=1e-7)
    np.testing.assert_array_equal(labels.compute(), expected.predict(X))
    np.testing.assert_array_equal(da.stack(stages).compute(), list(expected.staged_predict(X)))


@pytest.mark.slow
def test_a_data_frame_with_queries_that_span_partitions(client):
    columns, queries = list("abcd"), [f"query {i // 9}" for i in range(400)]
    table = pd.DataFrame(X, columns=columns).assign(clicked=LABELS == "q", query=queries)
    frame, table = (t[t.a > -1] for t in (dd.from_pandas(table, npartitions=3), table))
    expected = DSNRanker(**SMALL, validation_fraction=0.4).fit(table[columns], table.clicked, qid=table["query"])
    model = clone(expected).fit(frame[columns], frame.clicked, qid=frame["query"])
    assert_same_model(model, expected)
    assert model.feature_names_in_.tolist() == columns
    rates = model.predict_click_rate(frame[columns])
    np.testing.assert_allclose(rates.compute(), expected.predict_click_rate(table[columns]), atol=1e-7)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[columns[::-1]])
    with pytest.raises(ValueError, match="different orders"):
        model.fit(frame[columns], frame.clicked.map_partitions(lambda part: part[::-1]))


def test_columns_of_a_sorted_frame_keep_their_rows_together(client):
    def in_any_order(part):  # as Dask's sorts and joins leave rows with equal keys
        return part.sample(frac=1, ignore_index=True)

    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": X[:, 0] > 0, "user": np.arange(400) % 5})
    frame = dd.from_pandas(table, npartitions=2).map_partitions(in_any_order).sort_values("user").reset_index(drop=True)
    here, there = ((rows[["a", "b"]], rows.label) for rows in (table, frame))
    options = SMALL | {"n_modules": 1, "n_steps": 0, "rbm": False, "validation_fraction": None}
    classifier, regressor = (kind(**options).fit(*here) for kind in (DSNClassifier, DSNRegressor))
    assert_same_model(clone(classifier).fit(*there), classifier)
    for model in classifier, regressor:
        assert model.score(*there) == pytest.approx(model.score(*here))


def test_sparse_chunks_with_development_rows_on_this_machine(client):
    rows, y = X * (abs(X) > 1), X[:, :2] ** 2
    options = SMALL | {"n_modules": 1, "rbm": False}
    expected = DSNRegressor(**options).fit(rows, y, X_val=rows[:40], y_val=y[:40])
    chunks = da.from_array(rows, (150, 4)).map_blocks(sparse.csr_matrix)
    assert_same_model(DSNRegressor(**options).fit(chunks, y, X_val=rows[:40], y_val=y[:40]), expected)


def test_rows_stay_on_their_workers_and_traffic_does_not_follow_them(client):
    def received(dask_worker):
        return sum(record["total"] for record in dask_worker.transfer_incoming_log)

    def traffic(rows):
        pieces = np.split(np.random.default_rng(0).normal(size=(rows, 40)), 8)
        array = spread(client, pieces)
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        DSNRegressor(4, 1, n_steps=1, rbm=False, early_stopping=False, random_state=0).fit(array, np.arange(rows) % 7)
        return sum(client.run(received).values()), pieces[0].nbytes

    (few, _), (many, chunk_bytes) = traffic(2000), traffic(20_000)
    assert 0 < many < 2 * few
    assert many < chunk_bytes


def test_rows_that_are_not_persisted_are_shared_out_evenly(client):
    with dask.annotate(workers=[min(client.nthreads())], allow_other_workers=True):
        rows = da.ones((400, 2), chunks=((200, 50, 50, 50, 50), 2))
    shards, loads = cluster.open_rows(len, rows), Counter()
    for worker, length in shards.collect(lambda length: (get_worker().address, length)):
        loads[worker] += length
    assert list(loads.values()) == [200, 200]


def test_many_sums_are_added_on_the_cluster(client, monkeypatch):
    monkeypatch.setattr(cluster.Cluster, "_groups", lambda self, _: [(None, [i]) for i in range(len(self.chunks))])
    shards = cluster.Cluster(client, client.map(int, range(18)))
    assert shards.total(lambda n: (n, (np.ones(1), [n]))) == (153, (18, list(range(18))))


def test_faults_are_named(client):
    model, bad = DSNClassifier(**SMALL), X.copy()
    bad[260, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 260, column 2"):
        model.fit(da.from_array(bad, (UNEQUAL, 4)), LABELS)
    with pytest.raises(ValueError, match="X has 400 rows, but y has 399"):
        model.fit(da.from_array(X), da.from_array(LABELS[1:]))
    assert not hasattr(model, "classes_")


def test_a_width_too_large_for_a_worker_is_refused(client, monkeypatch):
    monkeypatch.setattr(learning, "local_memory", lambda: 1e15)
    with pytest.raises(MemoryError, match=r"smallest worker has 4\.0 GB"):
        DSNClassifier(20_000).fit(da.from_array(X), LABELS)


def test_without_a_cluster_the_chunks_are_read_in_turn(monkeypatch):
    monkeypatch.setattr(learning, "_FEWEST_TUNING_ROWS", 100)  # the shares must not depend on the chunks either
    monkeypatch.setattr(learning, "_ROWS_A_WEIGHT", 0)
    model = DSNClassifier(**SMALL).fit(X, LABELS)
    assert_same_model(clone(model).fit(da.from_array(X, (UNEQUAL, 4)), LABELS), model)
    np.testing.assert_array_equal(model.predict(da.from_array(X, (150, 4))).compute(), model.predict(X))


@pytest.mark.slow
def test_a_killed_worker_changes_nothing(client, monkeypatch):
    class Crash(WorkerPlugin):
        """Ends the process of one worker as it starts on a sum."""

        def __init__(self, address):
            self.address = address

        def setup(self, worker):
            self.is_victim = worker.address == self.address

        def transition(self, key, start, finish, **details):
            if self.is_victim and finish == "executing" and "total" in str(key):
                os._exit(1)

    expected = DSNClassifier(**SMALL, early_stopping=False).fit(X, LABELS)
    model, descend, victim = clone(expected), learning.descend, min(client.nthreads())

    def crashing(f, start, steps):
        if model.history_:  # so that the outputs of the first module are lost too
            assert (victim,) in map(tuple, client.who_has(f.shards.chunks).values())
            client.register_plugin(Crash(victim))
        return descend(f, start, steps)

    monkeypatch.setattr(learning, "descend", crashing)
    model.fit(spread(client, np.split(X, [1, 251, 283])), LABELS)
    assert victim not in client.nthreads()
    assert_same_model(model, expected)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("kind", [DSNClassifier, DSNRanker])
def test_shares_of_sorted_and_weighted_rows_do_not_depend_on_the_chunks(client, monkeypatch, kind):
    monkeypatch.setattr(learning, "_FEWEST_TUNING_ROWS", 10)
    order, weights = LABELS.argsort(), np.r_[0, 1 + np.arange(399) % 2]  # the first chunk counts for nothing
    y, options = np.unique(LABELS, return_inverse=True)[1][order], SMALL | {"n_components": 3, "rbm": False}
    queries = {"qid": np.arange(400) % 30} if kind is DSNRanker else {}
    model = kind(**options).fit(da.from_array(X[order], (UNEQUAL, -1)), y, weights, **queries)
    assert_same_model(model, kind(**options).fit(X[order], y, weights, **queries))
