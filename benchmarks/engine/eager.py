"""Time whole define-by-run training steps beside eager PyTorch.

python benchmarks/engine/eager.py                        every workload at both sizes
python benchmarks/engine/eager.py tree-small crf-large   some of them
"""

import importlib
import itertools

import contest
import numpy as np
from eager_workloads import WORKLOADS, batches

TASKS = {f"{name}-{size}": task for name, sizes in WORKLOADS.items() for size, task in sizes.items()}
BATCHES = 50  # made ahead of the timing. Both libraries go round the same ones, whose sizes may differ


def prepare(library: str, workload: str) -> contest.Entry:
    task = TASKS[workload]
    step = importlib.import_module(f"eager_{library}").prepare(task, task.weights(np.random.default_rng(0)))
    data = itertools.cycle(list(itertools.islice(batches(task), BATCHES)))
    return contest.Entry(lambda: step(*next(data)))


if __name__ == "__main__":
    contest.main(__doc__, TASKS, lambda workload: ["graphdl", "torch"], prepare)
