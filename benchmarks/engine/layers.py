"""Time compiled networks beside JAX, PyTorch, torch.compile and ONNX Runtime.

python benchmarks/engine/layers.py                            everything
python benchmarks/engine/layers.py cnn-small minilm-1         some workloads
python benchmarks/engine/layers.py lstm-large-float64         a training step in float64

The small and large workloads are training steps of `eager.py`. The others are forward passes of the pretrained models
in examples/, at a batch size, and are downloaded. Every contender must give the same numbers.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contest
import numpy as np
from eager_workloads import WORKLOADS, batches

sys.path.append(str(Path(__file__).parents[2] / "examples" / "engine"))

TRAINING = [f"{name}-{size}" for name in ("cnn", "transformer", "lstm", "gru", "pinn") for size in ("small", "large")]
FORWARD = ["minilm-1", "minilm-16", "resnet-1", "resnet-16"]
TRAINERS = ["graphdl", "jax", "torch", "torch.compile"]
PREDICTORS = ["graphdl", "onnxruntime", "torch", "torch.compile"]
TOKENS = 80


def training_step(contender: str, name: str, size: str, dtype: str = "float32") -> Callable[[], Any]:
    task = WORKLOADS[name][size]
    weights = {key: x.astype(dtype) for key, x in task.weights(np.random.default_rng(0)).items()}
    batch = [x.astype(dtype) if x.dtype.kind == "f" else x for x in next(batches(task))]
    if contender == "jax":
        step = importlib.import_module("layers_jax").prepare(task, weights)
    else:
        library = importlib.import_module(f"eager_{contender.partition('.')[0]}")
        step = library.prepare(task, weights, compiled=contender != "torch")
    return lambda: step(*batch)


def forward_pass(contender: str, name: str, size: str) -> Callable[[], Any]:
    example, rng, count = importlib.import_module(f"pretrained_{name}"), np.random.default_rng(0), int(size)
    tokens = rng.integers(1000, 20_000, (count, TOKENS)) * (np.arange(TOKENS) < TOKENS - 3)
    inputs = (tokens, tokens == 0) if name == "minilm" else (rng.standard_normal((count, 224, 224, 3), np.float32),)
    if contender != "graphdl":
        return importlib.import_module("layers_torch").prepare(name, example.download(), inputs, contender)
    net = importlib.import_module("graphdl").compile(example.pretrained().requires_grad_(False))
    return lambda: net(*inputs).numpy()


def is_forward(workload: str) -> bool:
    return workload.startswith(("minilm", "resnet"))


def prepare(contender: str, workload: str) -> contest.Entry:
    return contest.Entry((forward_pass if is_forward(workload) else training_step)(contender, *workload.split("-")))


if __name__ == "__main__":
    contest.main(__doc__, TRAINING + FORWARD, lambda name: PREDICTORS if is_forward(name) else TRAINERS, prepare)
