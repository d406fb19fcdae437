"""Time a training step in graphdl, PyTorch and JAX, each in a process of its own.

python benchmarks/engine/steps.py                        every workload, every contender
python benchmarks/engine/steps.py mlp 300x64 --runs 3    some workloads; see `workloads.workload_named`
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys

from workloads import WORKLOADS, measure, workload_named

CONTENDERS = ["graphdl-scan", "graphdl-call", "graphdl-eager", "torch-eager", "torch-compile", "jax-jit", "jax-scan"]
Figures = dict[str, float]


def measure_here(contender: str, workload: str, seconds: float) -> Figures:
    library, form = contender.split("-")
    task = workload_named(workload)
    data = task.data()
    return measure(importlib.import_module(f"with_{library}").prepare(task, data, form), len(data[0]), seconds)


def measure_apart(contender: str, workload: str, seconds: float) -> Figures:
    command = [sys.executable, __file__, workload, "--here", "--only", contender, "--seconds", str(seconds)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def report(workload: str, results: dict[str, Figures]) -> None:
    print(f"\n{workload:<16}{'step (us)':>12}{'compile (s)':>13}{'peak (MB)':>11}")
    for contender, figures in results.items():
        print(f"{contender:<16}{figures['step_us']:>12.1f}{figures['compile_s']:>13.2f}{figures['peak_mb']:>11.0f}")
    peers = [name for name in results if not name.startswith("graphdl")]
    for ours, rivals, figure, what in (
        ("graphdl-scan", peers, "step_us", "looping"),
        ("graphdl-call", [name for name in peers if name != "jax-scan"], "step_us", "called once a step"),
        ("graphdl-scan", [name for name in peers if name.startswith("jax")], "compile_s", "compiling"),
    ):
        if ours in results and rivals:
            best = min(rivals, key=lambda name: results[name][figure])
            print(
                f"  {what}: {results[best][figure] / max(results[ours][figure], 1e-9):.2f}x as fast as {best}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many processes")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each process keeps timing")
    parser.add_argument("--here", action="store_true", help="measure one contender in this process, and print JSON")
    options = parser.parse_args()
    for workload in options.workloads:
        if options.here:
            print(json.dumps(measure_here(options.only[0], workload, options.seconds)))
            continue
        runs = [
            {name: measure_apart(name, workload, options.seconds) for name in options.only} for _ in range(options.runs)
        ]
        medians = {
            name: {k: statistics.median(run[name][k] for run in runs) for k in runs[0][name]} for name in options.only
        }
        report(workload, medians)


if __name__ == "__main__":
    main()
