"""Time compiled networks beside JAX, PyTorch, torch.compile and ONNX Runtime, each in a process of its own.

python benchmarks/engine/layers.py                            everything
python benchmarks/engine/layers.py cnn-small minilm-1         some workloads

The small and large workloads are training steps of `eager.py`. The others are forward passes of the pretrained models
in examples/, at a batch size, and are downloaded. Every contender must give the same numbers.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from eager_workloads import WORKLOADS, batches

sys.path.append(str(Path(__file__).parents[2] / "examples" / "engine"))

TRAINING = [f"{name}-{size}" for name in ("cnn", "transformer", "lstm", "gru", "pinn") for size in ("small", "large")]
FORWARD = ["minilm-1", "minilm-16", "resnet-1", "resnet-16"]
TRAINERS = ["graphdl", "jax", "torch", "torch.compile"]
PREDICTORS = ["graphdl", "onnxruntime", "torch", "torch.compile"]
TOKENS = 80


def training_step(contender: str, name: str, size: str) -> Callable[[], Any]:
    task = WORKLOADS[name][size]
    weights, batch = task.weights(np.random.default_rng(0)), next(batches(task))
    if contender == "jax":
        step = importlib.import_module("layers_jax").prepare(task, weights)
    else:
        library = importlib.import_module(f"eager_{contender.partition('.')[0]}")
        step = library.prepare(task, weights, compiled=contender != "torch")
    return lambda: step(*batch)


def forward_pass(contender: str, name: str, count: int) -> Callable[[], Any]:
    example, rng = importlib.import_module(f"pretrained_{name}"), np.random.default_rng(0)
    tokens = rng.integers(1000, 20_000, (count, TOKENS)) * (np.arange(TOKENS) < TOKENS - 3)
    inputs = (tokens, tokens == 0) if name == "minilm" else (rng.standard_normal((count, 224, 224, 3), np.float32),)
    if contender != "graphdl":
        return importlib.import_module("layers_torch").prepare(name, example.download(), inputs, contender)
    net = importlib.import_module("graphdl").compile(example.pretrained().requires_grad_(False))
    return lambda: net(*inputs).numpy()


def measure_here(contender: str, workload: str, seconds: float) -> dict[str, Any]:
    """The median call by the clock and in CPU time of all threads, and the start of the second result."""
    name, size = workload.split("-")
    run = training_step(contender, name, size) if workload in TRAINING else forward_pass(contender, name, int(size))
    _, result = run(), np.ravel(run())[:1000].tolist()
    wall, cpu = list[float](), list[float]()
    end = time.perf_counter() + seconds
    while len(wall) < 3 or time.perf_counter() < end:
        start, cpu_start, calls = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - start < 0.1:
            run()
            calls += 1
        wall.append((time.perf_counter() - start) / calls)
        cpu.append((time.process_time() - cpu_start) / calls)
    return {"ms": 1e3 * statistics.median(wall), "cpu_ms": 1e3 * statistics.median(cpu), "result": result}


def measure_apart(contender: str, workload: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, __file__, workload, "--here", "--only", contender, "--seconds", str(seconds)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def report(workload: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{workload:<20}{'call (ms)':>11}{'CPU (ms)':>11}")
    for contender, figures in results.items():
        print(f"{contender:<20}{figures['ms']:>11.2f}{figures['cpu_ms']:>11.2f}")
    if (ours := results.pop("graphdl", None)) and results:
        ratios = "".join(f"{min(x[key] for x in results.values()) / ours[key]:>10.2f}x" for key in ("ms", "cpu_ms"))
        gap = max(np.abs(np.subtract(ours["result"], x["result"])).max() for x in results.values())
        print(f"{'against the fastest':<20}{ratios}   results differ by {gap:.1e}", flush=True)
        if not gap < (1e-3 if workload in TRAINING else 1e-4):
            sys.exit("the contenders do not compute the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=TRAINING + FORWARD)
    parser.add_argument("--only", nargs="+", choices=sorted({*TRAINERS, *PREDICTORS}))
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each process keeps timing")
    parser.add_argument("--here", action="store_true", help="measure one contender in this process, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*TRAINING, *FORWARD}:
        parser.error(f"there is no workload {unknown.pop()!r}; there are {', '.join(TRAINING + FORWARD)}")
    for workload in options.workloads:
        names = [x for x in (TRAINERS if workload in TRAINING else PREDICTORS) if x in (options.only or [x])]
        if options.here:
            print(json.dumps(measure_here(names[0], workload, options.seconds)))
        else:
            report(workload, {name: measure_apart(name, workload, options.seconds) for name in names})


if __name__ == "__main__":
    main()
