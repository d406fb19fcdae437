"""`device="cuda"` is all that a user of an estimator changes."""

import inspect

import pytest

import graphdl as gd
from graphdl import models
from graphdl.backend import get_backend
from support.estimators import assert_close, each, outputs, sample, small
from support.settings import SAMPLES

pytestmark = pytest.mark.cuda_host


@pytest.fixture
def compiled_for(monkeypatch):
    """The backends that have built a program."""
    names = set()
    for name in ("llvm", "numpy", "cupy"):
        backend = get_backend(name)
        build = backend.compile
        monkeypatch.setattr(backend, "compile", lambda graph, n=name, build=build: names.add(n) or build(graph))
    return names


def devices_of(model):
    return {w.device for w in model._variables().values() if w.ndim}


def test_a_model_fitted_under_the_default_device_stays_there():
    X, y, _ = sample(models.MLPClassifier)
    with gd.device("cuda"):
        model = small(models.MLPClassifier).fit(X, y)
    assert model.partial_fit(X, y).predict(X).shape == y.shape and devices_of(model) == {"cuda"}
    assert devices_of(model.fit(X, y)) == {"cpu"}


def test_a_file_from_a_gpu_names_the_way_to_open_it_without_one(tmp_path, monkeypatch):
    X, y, _ = sample(models.MLPClassifier)
    expected = small(models.MLPClassifier).set_params(device="cuda").fit(X, y)
    expected.save(tmp_path / "model")
    labels = expected.predict(X)

    def missing(name):
        if name == "cupy":
            raise gd.DeviceError("no GPU")
        return get_backend(name)

    monkeypatch.setattr("graphdl.devices.discovery.get_backend", missing)
    with pytest.raises(gd.DeviceError, match="device='cpu'"):
        models.load(tmp_path / "model")
    assert_close(models.load(tmp_path / "model", device="cpu").predict(X), labels)


@each(lambda model: hasattr(model, "staged_predict"))
def test_results_that_are_yielded_come_from_the_gpu(kind, compiled_for):
    X, y, extra = sample(kind)
    model = small(kind).set_params(device="cuda").fit(X, y, **extra)
    stages = [(stage, gd.default_device()) for stage in model.staged_predict(X)]
    assert_close(stages[-1][0], model.predict(X))
    assert {device for _, device in stages} == {"cpu"} and compiled_for <= {"cupy"}


@each()
def test_a_model_trains_on_the_gpu_and_moves_both_ways(kind, compiled_for, tmp_path):
    X, y, extra = sample(kind)
    if kind.__name__ not in SAMPLES:
        X, y = X[4:], y[4:]  # balanced classes give a bias no gradient but rounding, which Adam would blow up
    model = small(kind).set_params(device="cuda").fit(X, y, **extra)
    on_gpu = outputs(model, X)
    for name, _ in inspect.getmembers(kind, lambda member: isinstance(member, property)):
        getattr(model, name, None)
    assert devices_of(model) <= {"cuda"} and compiled_for <= {"cupy"} and gd.default_device() == "cpu"
    assert_close(on_gpu, outputs(small(kind).fit(X, y, **extra), X), 1e-2)

    model.save(tmp_path / "model")
    loaded = models.load(tmp_path / "model", device="cpu")
    assert_close(outputs(loaded, X), on_gpu, 1e-3)
    assert loaded.device == "cpu" and devices_of(loaded) <= {"cpu"}
    assert_close(outputs(loaded.set_params(device="cuda"), X), on_gpu, 0)
    assert devices_of(loaded) | devices_of(models.load(tmp_path / "model")) <= {"cuda"}
