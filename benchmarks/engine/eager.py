"""Time whole define-by-run training steps beside eager PyTorch, each library in a process of its own.

python benchmarks/engine/eager.py                                      every workload at both sizes
python benchmarks/engine/eager.py tree crf --sizes small --seconds 5   some of them
python benchmarks/engine/eager.py mlp --only graphdl --here            in this process, as a profiler needs
"""

import argparse
import contextlib
import importlib
import itertools
import json
import math
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from eager_workloads import WORKLOADS, Workload, batches

LIBRARIES = ["graphdl", "torch"]
SIZES = ["small", "large"]
ROUND = 10
"""How many steps are timed together. Both libraries see the same batches, whose sizes may differ."""

COLUMNS = {
    "step_us": ("step (us)", ".1f"),
    "cpu_us": ("CPU (us)", ".1f"),
    "first_s": ("first (s)", ".3f"),
    "peak_mb": ("peak (MB)", ".0f"),
    "growth_mb": ("growth (MB)", ".1f"),
}
Figures = dict[str, float]


def memory_mb(field: str) -> float:
    """A line of Linux's account of this process: VmRSS is its memory now, and VmHWM the most that it has had."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else math.nan


def measure_here(library: str, task: Workload, seconds: float) -> Figures:
    """The median step by the clock and in CPU time of all threads, the first step, and the memory."""
    step = importlib.import_module(f"eager_{library}").prepare(task, task.weights(np.random.default_rng(0)))
    data = batches(task)
    first_batch, before, peak_before = next(data), memory_mb("VmRSS"), memory_mb("VmHWM")
    with contextlib.suppress(OSError):  # where the mark cannot be reset, the growth includes that of the setting up
        Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    step(*first_batch)
    first = time.perf_counter() - start
    loss = step(*next(data))
    wall, cpu = list[float](), list[float]()
    while len(wall) < 3 or sum(wall) < seconds:
        coming = list(itertools.islice(data, ROUND))
        start, cpu_start = time.perf_counter(), time.process_time()
        for batch in coming:
            step(*batch)
        wall.append(time.perf_counter() - start)
        cpu.append(time.process_time() - cpu_start)
    peak = memory_mb("VmHWM")
    memory = {"peak_mb": max(peak, peak_before), "growth_mb": peak - before}
    times = {"step_us": 1e6 * statistics.median(wall) / ROUND, "cpu_us": 1e6 * statistics.median(cpu) / ROUND}
    return {**times, **memory, "first_s": first, "second_loss": loss}


def measure_apart(library: str, workload: str, size: str, seconds: float) -> Figures:
    options = ["--here", "--only", library, "--sizes", size, "--seconds", str(seconds)]
    done = subprocess.run([sys.executable, __file__, workload, *options], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def report(title: str, results: dict[str, Figures]) -> None:
    for library, figures in results.items():
        cells = "".join(f"{figures[key]:>13{form}}" for key, (_, form) in COLUMNS.items())
        print(f"{title:<22}{library:<9}{cells}", flush=True)
    if len(results) == len(LIBRARIES):
        ours, theirs = (results[library] for library in LIBRARIES)
        ratios = "".join(f"{theirs[key] / ours[key]:>12.2f}x" for key in ("step_us", "cpu_us"))
        print(f"{title:<22}{'ratio':<9}{ratios}\n", flush=True)
        if not math.isclose(ours["second_loss"], theirs["second_loss"], rel_tol=1e-3):
            sys.exit(f"the losses after one step differ: {ours['second_loss']} and {theirs['second_loss']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many processes")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each process keeps timing")
    parser.add_argument("--here", action="store_true", help="measure one library in this process, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}; there are {', '.join(WORKLOADS)}")
    if not options.here:
        print(" " * 31 + "".join(f"{heading:>13}" for heading, _ in COLUMNS.values()))
    for workload, size in itertools.product(options.workloads, options.sizes):
        if options.here:
            print(json.dumps(measure_here(options.only[0], WORKLOADS[workload][size], options.seconds)))
            continue
        runs = [
            {name: measure_apart(name, workload, size, options.seconds) for name in options.only}
            for _ in range(options.runs)
        ]
        medians = {
            name: {k: statistics.median(run[name][k] for run in runs) for k in runs[0][name]} for name in options.only
        }
        report(f"{workload} {size}", medians)


if __name__ == "__main__":
    main()
