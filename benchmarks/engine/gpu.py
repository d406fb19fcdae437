"""Time a training step on a GPU in graphdl, PyTorch and JAX, each in a process of its own.

The data is on the device beforehand, and no product uses TF32. "products" is an MLP's matrix products alone.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from itertools import pairwise
from unittest import mock

import numpy as np
from workloads import MLP, WORKLOADS, Workload, measure, workload_named

LARGE = "4096x4096"
CONTENDERS = ["graphdl-scan", "graphdl-call", "graphdl-eager", "torch-eager", "jax-jit", "jax-scan", "products"]

Data = tuple[np.ndarray, ...]
Run = Callable[[], object]


def with_graphdl(task: Workload, data: Data, form: str) -> Run:
    import cupy
    from with_graphdl import prepare

    import graphdl as gd

    with gd.device("cuda"):
        run = prepare(task, tuple(map(gd.tensor, data)), form)  # type: ignore[arg-type]
    return lambda: (run(), cupy.cuda.runtime.deviceSynchronize())


def with_torch(task: Workload, data: Data, form: str) -> Run:
    import torch
    from with_torch import prepare

    # Only while it builds: a default device would slow every later op down.
    with torch.device("cuda"), mock.patch.object(torch, "from_numpy", lambda x: torch.tensor(x, device="cuda")):
        run = prepare(task, data, form)
    return lambda: (run(), torch.cuda.synchronize())


def with_jax(task: Workload, data: Data, form: str) -> Run:
    import jax
    from with_jax import prepare

    if jax.default_backend() != "gpu":
        raise SystemExit("JAX sees no GPU")
    jax.config.update("jax_default_matmul_precision", "highest")  # its default is TF32
    return prepare(task, data, form)


def with_products(task: Workload, data: Data, form: str) -> Run:
    import cupy

    assert isinstance(task, MLP)
    rng, products = np.random.default_rng(0), []
    for layer, (fan_in, fan_out) in enumerate(pairwise(task.sizes)):
        shapes = (task.batch, fan_in), (fan_in, fan_out), (task.batch, fan_out)
        x, w, g = (cupy.asarray(rng.random(shape).astype(task.dtype)) for shape in shapes)
        for a, b in [(x, w), (x.T, g), (g, w.T)][: 3 if layer else 2]:  # the input needs no gradient
            products.append((a, b, cupy.empty((len(a), b.shape[1]), task.dtype)))

    def run() -> None:
        for a, b, out in products * len(data[0]):
            a.dot(b, out=out)
        cupy.cuda.runtime.deviceSynchronize()

    return run


def measure_here(contender: str, workload: str, seconds: float) -> dict[str, float]:
    library, _, form = contender.partition("-")
    task = workload_named(workload)
    data = task.data()
    prepare = {"graphdl": with_graphdl, "torch": with_torch, "jax": with_jax, "products": with_products}[library]
    return measure(prepare(task, data, form), len(data[0]), seconds)


def compare(workload: str, contenders: list[str], seconds: float) -> bool:
    """Print a table, and say whether every contender ran. One that fails does not stop the others."""
    print(f"\n{workload:<16}{'step (us)':>12}{'compile (s)':>13}", flush=True)
    times = {}
    contenders = [name for name in contenders if name != "products" or isinstance(workload_named(workload), MLP)]
    for name in contenders:
        command = [sys.executable, __file__, workload, "--here", "--only", name, "--seconds", str(seconds)]
        process = subprocess.run(command, stdout=subprocess.PIPE)
        if process.returncode:
            print(f"{name:<16}{'failed':>12}", flush=True)
            continue
        figures = json.loads(process.stdout.splitlines()[-1])
        times[name] = figures["step_us"]
        print(f"{name:<16}{figures['step_us']:>12.1f}{figures['compile_s']:>13.2f}", flush=True)
    if {"graphdl-call", "torch-eager"} <= times.keys():
        print(f"  called once a step: {times['torch-eager'] / times['graphdl-call']:.2f}x as fast as torch-eager")
    if {"graphdl-call", "products"} <= times.keys():
        print(f"  {times['graphdl-call'] / times['products']:.2f}x the time of its products alone")
    return len(times) == len(contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, LARGE])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each process keeps timing")
    parser.add_argument("--here", action="store_true", help="measure one contender in this process, and print JSON")
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure_here(options.only[0], options.workloads[0], options.seconds)))
        return
    import graphdl as gd

    with gd.device("cuda"):  # says what is missing, if anything is
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    ran = [compare(workload, options.only, options.seconds) for workload in options.workloads]
    sys.exit(not all(ran))


if __name__ == "__main__":
    main()
