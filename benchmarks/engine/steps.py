"""Time a training step in graphdl, PyTorch and JAX. Only a scan is compared with a scan.

python benchmarks/engine/steps.py               every workload, every contender
python benchmarks/engine/steps.py mlp 300x64    some workloads; see `workloads.workload_named`
"""

import importlib

import contest
from workloads import WORKLOADS, workload_named

CONTENDERS = ["graphdl-scan", "graphdl-call", "graphdl-eager", "torch-eager", "torch-compile", "jax-jit", "jax-scan"]


def prepare(contender: str, workload: str) -> contest.Entry:
    library, form = contender.split("-")
    task = workload_named(workload)
    data = task.data()
    steps = importlib.import_module(f"with_{library}").prepare(task, data, form)

    def run() -> None:
        steps()  # each library draws its own weights, so there is nothing to compare

    return contest.Entry(run, len(data[0]))


if __name__ == "__main__":
    contest.main(__doc__, WORKLOADS, lambda workload: CONTENDERS, prepare)
