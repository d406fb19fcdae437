"""The pieces of graphdl.models.base, one by one."""

import datetime
import enum
import json
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import models, nn, optim
from graphdl.models import base
from graphdl.models.base import batches as batching
from graphdl.models.base.storage import Decoder, Encoder


class Learner(nn.Module):
    def __init__(self, columns):
        self.centre = gd.Variable(gd.zeros(columns))
        self.optimizer = optim.SGD([self.centre], lr=0.1)

    def step(self, x, share):
        loss = gd.sum(share * gd.sum((x - self.centre) ** 2, 1))
        loss.backward()
        self.optimizer.step()
        return loss

    def forward(self, x):
        return x - self.centre


@dataclass(repr=False, eq=False)
class Centre(TransformerMixin, base.Estimator):
    epochs: int = 50
    random_state: int | None = None

    def _build(self):
        self._learner = Learner(self.n_features_in_)
        self._step, self._forward = gd.compile(self._learner.step), gd.compile(self._learner.forward)

    def _state(self):
        return {"centre": self._learner.centre, "optimizer": self._learner.optimizer}

    def fit(self, X, y=None):
        with self._fitting():
            X = base.check_rows(self, X, reset=True)
            self._build()
            batches = base.Batches(X, batch_size=64)
            self._train(lambda _: batches.run(self._step, shuffle=self._generator), epochs=self.epochs, rows=len(X))
        return self

    def transform(self, X):
        check_is_fitted(self)
        return base.map_rows(self._forward, base.check_rows(self, X, reset=False))


def test_an_unsupervised_model_on_the_base(tmp_path, monkeypatch):
    X = np.random.default_rng(0).normal(3, size=(20, 2))
    model = Centre(epochs=100).fit(X)
    np.testing.assert_allclose(model.transform(X), X - X.mean(0), atol=1e-5)
    with pytest.raises(TypeError, match="not Centre; use pickle"):
        model.save(tmp_path / "model")
    monkeypatch.setitem(models.ESTIMATORS, "Centre", Centre)
    model.inner_ = [Centre(epochs=7), Centre().fit(X + 1)]
    model.save(tmp_path / "model")
    unfitted, nested = models.load(tmp_path / "model").inner_
    assert unfitted.epochs == 7
    np.testing.assert_array_equal(nested.transform(X), model.inner_[1].transform(X))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_scaler_matches_numpy_however_the_rows_arrive(form):
    rng = np.random.default_rng(0)
    rare = 255.0 * (np.arange(200) == 150)
    X = np.column_stack([rng.normal(5, 3, 200), 1.7e9 + rng.normal(0, 10, 200), np.full(200, 0.1), rare, 0 * rare])
    scaler = base.Scaler(5)
    for rows in np.split(np.arange(200), [1, 60]):
        scaler.update(form(X), rows)
    expected = np.zeros_like(X)
    expected[:, [0, 1, 3]] = ((X - X.mean(0))[:, [0, 1, 3]] / X.std(0)[[0, 1, 3]]) * [1, 1, np.sqrt(1 / 200)]
    product = gd.compile(scaler.product)(form(X), np.eye(5, dtype=np.float32))
    np.testing.assert_allclose(product.numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(scaler.inverse(expected).numpy(), X, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="column 0 are too large"):
        scaler.update(form(X * 1e200))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_merged_statistics_are_those_of_repeated_rows(form):
    rng = np.random.default_rng(0)
    X, weights = rng.poisson(1, (60, 3)) * [1, 1e6, -0.5], rng.integers(0, 4, 60)
    parts = [base.Statistics.of(form(X), rows, weights[rows]) for rows in np.split(np.arange(60), [0, 1, 20])]
    whole, repeated = parts[0].merge(parts[1]).merge(parts[2].merge(parts[3])), X.repeat(weights, 0)
    assert whole.weight == len(repeated)
    np.testing.assert_allclose(whole[1:4], [repeated.mean(0), repeated.var(0), (repeated != 0).mean(0)])


@pytest.mark.parametrize("calls", [1, 100])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_rounding_is_not_variation(form, calls):
    rng = np.random.default_rng(0)
    shares, bit = rng.dirichlet(np.ones(5), 100), np.arange(100) % 2
    noise = [shares.sum(1), (1e9 * shares).sum(1), shares.astype(np.float32).sum(1)]
    signal = [1.7e9 + rng.normal(size=100), 1e7 + bit, 1e-30 * bit, 1 + 1e-9 * bit]
    X, scaler = form(np.column_stack(noise + signal)), base.Scaler(7)
    for rows in np.split(np.arange(100), calls):
        scaler.update(X, rows)
    assert all(column.std() > 0 for column in noise)
    assert (scaler.factor.numpy() > 0).tolist() == [False] * 3 + [True] * 4


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_batches_hold_each_row_once(form, monkeypatch):
    monkeypatch.setattr(batching, "_CHUNK_STEPS", 2)
    X, rows = np.diag(np.arange(1.0, 24)), np.arange(1, 23)
    batches = base.Batches(form(X), np.arange(23), batch_size=5, rows=rows, weights=np.arange(23) + 1.0)
    step = gd.compile(lambda x, number, share: (x @ gd.ones(23), number, share))
    generator, orders = gd.random.Generator(0), []
    for shuffle in None, generator, generator:
        results = [step.scan(*arguments) for _, arguments in batches.chunks(shuffle)]
        sums, numbers, shares = (np.concatenate([x.numpy().ravel() for x in column]) for column in zip(*results))
        np.testing.assert_array_equal(sums[:22], numbers[:22] + 1)
        np.testing.assert_allclose(shares, np.r_[sums[:20] / 5, sums[20:22] / 2, 0, 0, 0])
        assert sorted(numbers[:22]) == list(rows)
        orders.append(tuple(numbers[:22]))
    assert orders[0] == tuple(rows)
    assert len(set(orders)) == 3
    assert step.compilations == 1


def test_map_rows_uses_one_program():
    function = gd.compile(lambda x, n: (x * 2, x.sum(1) + n))
    for count in 1, 32, 33, 20_000:
        X = np.arange(3.0 * count).reshape(count, 3)
        doubled, sums = base.map_rows(function, X, np.arange(count))
        np.testing.assert_array_equal(doubled, 2 * X)
        np.testing.assert_array_equal(sums, X.sum(1) + np.arange(count))
    assert function.compilations == 1


def test_a_pass_copies_only_a_chunk():
    X = np.ones((100_000, 400), np.uint8)
    tracemalloc.start()
    base.Scaler(400).update(base.check_rows(Centre(), X, reset=True))
    rows = sum(counts.sum() for counts, _ in base.Batches(X, batch_size=64).chunks(gd.random.Generator(0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == len(X)
    assert peak < X.nbytes / 2


def test_early_stopping_restores_the_best_epoch():
    w, history, losses = gd.Variable(0.0), [], [5, 3, 2.95, 4, 3.5, 1]

    def run_epoch(epoch):
        w.assign(float(epoch))
        yield from [(3, 1.0), (1, 5.0)]

    stopping = base.EarlyStopping(lambda: losses[int(w.item())], patience=3, tol=0.1)
    base.train(run_epoch, [w], history, epochs=6, rows=4, stopping=stopping, stage="second")
    assert w.item() == 2
    assert history == [{"stage": "second", "epoch": i + 1, "loss": 2, "validation_loss": losses[i]} for i in range(5)]


def test_hold_out_keeps_proportions_and_every_group():
    groups = np.repeat([0, 1, 2], [80, 20, 1])
    kept, held = base.hold_out(np.arange(101), 0.2, gd.random.Generator(0), groups)
    assert sorted([*kept, *held]) == list(range(101))
    assert np.bincount(groups[held]).tolist() == [16, 4]
    with pytest.raises(ValueError, match="too few"):
        base.hold_out(np.arange(2), 0.2, gd.random.Generator(0), np.arange(2))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**70, -0.5, float("inf"), "é\0\ud800", b"\xff", (1, [2, (3,)]), {1: "a", (2, 3): None}),
        *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), np.datetime64("2020-01-02"), {"array": "x"}),
        *(np.array(["a", "bé"]), np.array([b"a"]), np.array([1, "a", None], object), np.array([[True], [False]])),
        *(np.array([1, 2], np.int8), np.array([1, 2], np.float16), np.array(["2020-01"], "M8[M]"), np.zeros((0, 2))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_survive_a_file(value, tmp_path):
    encoder = Encoder()
    header = {"value": encoder.encode(value, "value")}
    json.dumps(header, allow_nan=False)
    gd.checkpoint.write(tmp_path / "file", "model", header, encoder.arrays)
    header, arrays = gd.checkpoint.read(tmp_path / "file", "model")
    assert repr(Decoder(arrays, None).decode(header["value"])) == repr(value)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "a"], "only one class"),
        (["a", None, "b"], "no label in row 1"),
        (["a", "b", float("nan")], "no label in row 2"),
        (pd.array(["a", "b", None], "string"), "no label in row 2"),
        (["1", 1, 2], "mixes int and str"),
        ([0.5, 1.0], "continuous"),
    ],
)
def test_unusable_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        base.find_classes(base.check_labels(None, labels, len(labels)))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.csr_array([[0, 0], [0, 0], [1, np.inf]]), "infinity in row 2, column 1"),
        (np.ma.masked_equal([[1, 2], [-999, 3]], -999), "NaN in row 1, column 0"),
        ([[1, None], [2, 3]], "NaN in row 0, column 1"),
        (pd.DataFrame({"n": pd.array([1, None], "Int64"), "s": ["1", "2"]}), "NaN in row 1, column 'n'"),
        (pd.DataFrame({"n": [1, pd.NA]}, dtype=object), "NaN in row 1, column 'n'"),
        (pd.DataFrame({"n": [1], "day": pd.to_datetime(["2020-01-01"])}), "row 0, column 'day'"),
        (pd.DataFrame({"n": [1], "sex": pd.Categorical(["F"])}), "'F' in row 0, column 'sex'.*OneHotEncoder"),
    ],
)
def test_unusable_cells_are_named(X, message):
    with pytest.raises(ValueError, match=message):
        base.check_rows(Centre(), X, reset=True)


def test_numbered_columns_in_another_order_are_refused():
    model, table = Centre(), pd.DataFrame(np.eye(3))
    base.check_rows(model, table, reset=True)
    with pytest.raises(ValueError, match="same order"):
        base.check_rows(model, table[[2, 0, 1]], reset=False)


@pytest.mark.parametrize(
    "labels",
    [
        list(enum.Enum("Move", {"DOWN": "down", "UP": "up"}, type=str)),
        [-1, 2**63 + 1],
        pd.Series([False, True], dtype="boolean"),
        pd.Series([3, 2**53 + 1], dtype="Int64"),
    ],
)
def test_labels_come_back_as_they_were(labels):
    expected = labels if isinstance(labels, list) else labels.tolist()
    found = models.LinearClassifier(random_state=0).fit([[0], [1]], labels).predict([[0], [1]]).tolist()
    assert [(label, type(label)) for label in found] == [(label, type(label)) for label in expected]
