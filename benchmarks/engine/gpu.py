"""Time a training step on a GPU in graphdl, PyTorch and JAX, each in a process of its own. No product uses TF32.

python benchmarks/engine/gpu.py                  everything
python benchmarks/engine/gpu.py mlp cnn-large    some workloads

The CNN and the transformer take each batch from the host and read each loss. The others have their data on the GPU.
"torch-graph" replays all of a run's steps as one CUDA graph, and "products" is an MLP's matrix products alone.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, pairwise
from typing import Any
from unittest import mock

import eager_workloads
import numpy as np
from workloads import MLP, WORKLOADS, measure, workload_named

NETWORKS = ["cnn-large", "transformer-large"]
LARGE = "4096x4096"
FOR_NETWORKS = ["graphdl-call", "graphdl-eager", "torch-eager", "jax-jit"]
CONTENDERS = [*FOR_NETWORKS, "graphdl-scan", "torch-graph", "jax-scan", "products"]
NETWORK_STEPS = 10

Run = Callable[[], object]


def network_run(workload: str, prepare: Callable[..., Any]) -> tuple[Run, int]:
    name, size = workload.split("-")
    task = eager_workloads.WORKLOADS[name][size]
    step = prepare(task, task.weights(np.random.default_rng(0)))
    batches = list(islice(eager_workloads.batches(task), NETWORK_STEPS))
    return lambda: [step(*batch) for batch in batches], NETWORK_STEPS


def with_graphdl(workload: str, form: str) -> tuple[Run, int]:
    import cupy
    import eager_graphdl
    from with_graphdl import prepare

    import graphdl as gd

    with gd.device("cuda"):
        if workload in NETWORKS:
            return network_run(workload, functools.partial(eager_graphdl.prepare, compiled=form == "call"))
        task = workload_named(workload)
        data = tuple(map(gd.tensor, task.data()))
        run = prepare(task, data, form)
    return lambda: (run(), cupy.cuda.runtime.deviceSynchronize()), len(data[0])


def with_torch(workload: str, form: str) -> tuple[Run, int]:
    import eager_torch
    import torch
    from with_torch import prepare

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    torch.from_numpy = functools.partial(torch.as_tensor, device="cuda")
    if workload in NETWORKS:
        return network_run(workload, eager_torch.prepare)
    task = workload_named(workload)
    data, adam = task.data(), functools.partial(torch.optim.Adam, capturable=form == "graph")
    # Only while it builds: a default device would slow every later op down.
    with torch.device("cuda"), mock.patch.object(torch.optim, "Adam", adam):
        run = prepare(task, data, "eager")
    if form == "graph":
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            run()
        # The graph holds only the addresses of what `run` keeps alive.
        return lambda keep=run: (graph.replay(), torch.cuda.synchronize()), len(data[0])
    return lambda: (run(), torch.cuda.synchronize()), len(data[0])


def with_jax(workload: str, form: str) -> tuple[Run, int]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other contenders need memory too
    import jax
    from with_jax import prepare

    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX sees no GPU")
    jax.config.update("jax_default_matmul_precision", "highest")  # its default is TF32
    if workload in NETWORKS:
        return network_run(workload, importlib.import_module("layers_jax").prepare)
    task = workload_named(workload)
    data = task.data()
    return prepare(task, data, form), len(data[0])


def with_products(workload: str, form: str) -> tuple[Run, int]:
    import cupy

    task, rng, products = workload_named(workload), np.random.default_rng(0), []
    assert isinstance(task, MLP)
    for layer, (fan_in, fan_out) in enumerate(pairwise(task.sizes)):
        shapes = (task.batch, fan_in), (fan_in, fan_out), (task.batch, fan_out)
        x, w, g = (cupy.asarray(rng.random(shape).astype(task.dtype)) for shape in shapes)
        for a, b in [(x, w), (x.T, g), (g, w.T)][: 3 if layer else 2]:  # the input needs no gradient
            products.append((a, b, cupy.empty((len(a), b.shape[1]), task.dtype)))

    def run() -> None:
        for a, b, out in products * 4:
            a.dot(b, out=out)
        cupy.cuda.runtime.deviceSynchronize()

    return run, 4


LIBRARIES = {"graphdl": with_graphdl, "torch": with_torch, "jax": with_jax, "products": with_products}
ready: list[tuple[Run, int]] = []
"""In a contender's process, the run that it has compiled last."""


def get_ready(contender: str, workload: str) -> float:
    """Gives the time of the first run."""
    library, _, form = contender.partition("-")
    ready[:] = [LIBRARIES[library](workload, form)]
    start = time.perf_counter()
    ready[0][0]()
    return time.perf_counter() - start


def step_time(seconds: float) -> float:
    return measure(*ready[0], seconds)["step_us"]


def takes_part(contender: str, workload: str) -> bool:
    if workload in NETWORKS:
        return contender in FOR_NETWORKS
    return contender != "products" or (workload not in WORKLOADS and isinstance(workload_named(workload), MLP))


def compare(workload: str, processes: dict[str, ProcessPoolExecutor], seconds: float) -> bool:
    """All compile at once, and are then timed one at a time. Says whether every contender ran."""
    print(f"\n{workload:<20}{'step (us)':>12}{'first run (s)':>15}", flush=True)
    firsts = {name: x.submit(get_ready, name, workload) for name, x in processes.items() if takes_part(name, workload)}
    errors, times = {name: first.exception() for name, first in firsts.items()}, {}
    for name, error in errors.items():
        if error:
            print(f"{name:<20}failed: {error!r:.200}", flush=True)
        else:
            times[name] = processes[name].submit(step_time, seconds).result()
            print(f"{name:<20}{times[name]:>12.1f}{firsts[name].result():>15.2f}", flush=True)
    for ours, theirs in (("call", "torch-eager"), ("call", "jax-jit"), ("scan", "jax-scan"), ("scan", "torch-graph")):
        if {f"graphdl-{ours}", theirs} <= times.keys():
            print(f"  graphdl-{ours} is {times[theirs] / times[f'graphdl-{ours}']:.2f}x as fast as {theirs}")
    if {"graphdl-call", "products"} <= times.keys():
        print(f"  graphdl-call takes {times['graphdl-call'] / times['products']:.2f}x the time of its products alone")
    return not any(errors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, *NETWORKS, LARGE])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each contender is timed")
    options = parser.parse_args()
    import graphdl as gd

    with gd.device("cuda"):  # says what is missing, if anything is
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in options.only}
    ran = [compare(workload, processes, options.seconds) for workload in options.workloads]
    sys.exit(not all(ran))


if __name__ == "__main__":
    main()
