"""Time the transforms in graphdl and its peers, each in a process of its own.

python benchmarks/engine/transforms.py                      everything
python benchmarks/engine/transforms.py hessian --seconds 1  one row

Times are the best of several rounds. "check" sums the results' magnitudes, which should agree. "blocks" compares
graphdl with itself, with and without `rematerialize`. "trees" is a training step on 32 trees, on one core.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import transform_tasks as tasks

from graphdl.base import tree

CONTENDERS = {
    "clipped_gradients": ["graphdl", "jax", "torch"],
    "jacobian": ["graphdl", "jax", "jax-forward", "torch"],
    "hessian": ["graphdl", "jax", "torch"],
    "hmc": ["graphdl", "jax", "torch"],
    "blocks": ["graphdl", "graphdl-rematerialize", "graphdl-eager", "graphdl-eager-rematerialize"],
    "trees": ["graphdl", "dynet", "torch"],
}
Run = Callable[[], Any]


def with_graphdl(name: str, form: str) -> Run:
    import graphdl as gd

    def repeat(step: Any, carry: Any, count: int) -> Any:
        return gd.scan(lambda carry, _: (step(carry), None), carry, length=count)[0]

    library = tasks.Library(gd, gd.grad, gd.vmap, gd.jacobian, gd.hessian, repeat, gd.rematerialize)
    function, arguments = (tasks.rematerialized_blocks if "rematerialize" in form else getattr(tasks, name))(library)
    function, arguments = function if "eager" in form else gd.compile(function), tree.map_leaves(gd.tensor, arguments)
    return lambda: function(*arguments)


def with_jax(name: str, form: str) -> Run:
    import jax

    def repeat(step: Any, carry: Any, count: int) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, carry: step(carry), carry)

    jacobian = jax.jacfwd if form == "forward" else jax.jacrev
    library = tasks.Library(jax.numpy, jax.grad, jax.vmap, jacobian, jax.hessian, repeat, jax.checkpoint)
    function, arguments = getattr(tasks, name)(library)
    function, arguments = jax.jit(function), tree.map_leaves(jax.numpy.asarray, arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def with_torch(name: str, form: str) -> Run:
    import torch
    from torch import func

    def repeat(step: Any, carry: Any, count: int) -> Any:
        for _ in range(count):
            carry = step(carry)
        return carry

    library = tasks.Library(torch, func.grad, func.vmap, func.jacrev, func.hessian, repeat, lambda block: block)
    function, arguments = getattr(tasks, name)(library)
    arguments = tree.map_leaves(torch.asarray, arguments)
    return lambda: function(*arguments)


def on_trees(library: str) -> tuple[Run, int]:
    """A pass over some batches, and their number."""
    import transform_trees
    from sequence_tasks import sentiment

    batches = np.arange(192).reshape(-1, 32)
    train = getattr(transform_trees, f"in_{library}")(sentiment(batches.size))
    return lambda: sum(map(train, batches)), len(batches)


def measure(name: str, contender: str, seconds: float) -> dict[str, float]:
    library, _, form = contender.partition("-")
    run, count = on_trees(library) if name == "trees" else (globals()[f"with_{library}"](name, form), 1)
    if name == "blocks":
        tracemalloc.start()
    check = sum(float(abs(x).sum() if hasattr(x, "sum") else x) for x in tree.flatten(run())[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rounds, end = [], time.perf_counter() + seconds
    while not rounds or time.perf_counter() < end:
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - start < 0.01:
            run()
            calls += 1
        rounds.append((time.perf_counter() - start) / calls / count)
    return {"us": min(rounds) * 1e6, "check": check, "mb": peak / 1e6}


def measure_apart(name: str, contender: str, seconds: float) -> dict[str, float]:
    command = [sys.executable, __file__, name, "--here", contender, "--seconds", str(seconds)]
    environment = os.environ | ({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if name == "trees" else {})
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout.splitlines()[-1]
    )


def report(name: str, results: dict[str, dict[str, float]]) -> None:
    print(f"\n{name:<30}{'time (us)':>12}{'/ graphdl':>11}{'check':>12}" + f"{'peak (MB)':>11}" * (name == "blocks"))
    for contender, figures in results.items():
        ratio = figures["us"] / results.get("graphdl", figures)["us"]
        memory = f"{figures['mb']:>11.0f}" * (name == "blocks")
        print(f"{contender:<30}{figures['us']:>12.1f}{ratio:>11.2f}{figures['check']:>12.5g}{memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--only", nargs="+", help="some of the contenders")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each process keeps timing")
    parser.add_argument("--here", help="measure this contender in this process, and print JSON")
    options = parser.parse_args()
    for name in options.rows:
        if options.here:
            print(json.dumps(measure(name, options.here, options.seconds)))
        else:
            chosen = [x for x in CONTENDERS[name] if not options.only or x in options.only]
            report(name, {contender: measure_apart(name, contender, options.seconds) for contender in chosen})


if __name__ == "__main__":
    main()
