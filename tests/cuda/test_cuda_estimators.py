"""`device="cuda"` is all that a user of an estimator changes."""

import inspect

import pytest
from test_estimators import SAMPLES, assert_close, each, outputs, sample, small

import graphdl as gd
from graphdl import models
from graphdl.backend import get_backend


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
