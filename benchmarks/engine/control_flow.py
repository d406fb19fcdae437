"""Adaptive Runge-Kutta solves in `gd.while_loop`, beside `jax.jit` and PyTorch.

python benchmarks/engine/control_flow.py [--seconds 1]

Each contender runs in a process of its own. PyTorch loops in Python, since its compiled loop is a prototype.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import runge_kutta

CONTENDERS = {"graphdl": runge_kutta.with_graphdl, "jax": runge_kutta.with_jax, "torch": runge_kutta.with_torch}


def measure(contender: str, problem: str, seconds: float) -> dict[str, float]:
    solve = CONTENDERS[contender](problem)
    state, steps = solve()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        solve()
        times.append(time.perf_counter() - start)
    return {"us": 1e6 * statistics.median(times), "steps": int(steps), "size": float(abs(state).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "PROBLEM"))
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*options.only, options.seconds)))
        return
    for problem in runge_kutta.PROBLEMS:
        times = {}
        for contender in CONTENDERS:
            command = [sys.executable, __file__, "--seconds", str(options.seconds), "--only", contender, problem]
            found = json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
            times[contender] = found["us"]
            print(
                f"{problem:11}{contender:8}{found['us']:11.1f} us{found['steps']:6} steps  mean |y| {found['size']:.5f}"
            )
        print(f"{problem}: {min(times['jax'], times['torch']) / times['graphdl']:.2f} times the faster peer's speed")


if __name__ == "__main__":
    main()
