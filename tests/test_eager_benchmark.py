"""graphdl's side of benchmarks/engine/eager.py, which needs no other library."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("name", ["mlp", "tree", "crf", "pinn", "transformer", "cnn", "lstm", "gru", "factorisation"])
def test_steps_on_one_batch_lower_its_loss(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks" / "engine")
    workloads, library = map(importlib.import_module, ["eager_workloads", "eager_graphdl"])
    task = workloads.WORKLOADS[name]["small"]
    step = library.prepare(task, task.weights(np.random.default_rng(0)))
    batch = next(workloads.batches(task))
    assert step(*batch) > step(*batch) > step(*batch) > 0
