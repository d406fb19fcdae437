"""How tracing, compiling and the backward walk grow with the size of a graph.

    python benchmarks/engine/scaling.py [--sizes 1000 10000] [--shapes chain rnn]

Figures are microseconds of CPU time for each node, so linear growth keeps a column level. A size is the number of
nodes in the forward and backward graph before any rewrite. Machine code is shared between equal kernels, so every
measurement runs in a process of its own.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import graphdl as gd
from graphdl.backend import get_backend
from graphdl.core.trace import MAX_NODES

WIDTH = 8
Problem = tuple[Callable[[gd.Tensor], gd.Tensor], list[gd.Variable]]


def weights(*shape: int) -> gd.Variable:
    return gd.Variable(gd.random.normal(shape) / WIDTH)


def chain(steps: int) -> Problem:
    w = weights(WIDTH)

    def loss(x: gd.Tensor) -> gd.Tensor:
        h = x[0]
        for _ in range(steps):
            h = gd.tanh(h * w)
        return h.sum()

    return loss, [w]


def rnn(steps: int) -> Problem:
    u, w = weights(WIDTH, WIDTH), weights(WIDTH, WIDTH)

    def loss(x: gd.Tensor) -> gd.Tensor:
        h = x[:1]
        for t in range(steps):
            h = gd.tanh(x[t : t + 1] @ u + h @ w)
        return h.sum()

    return loss, [u, w]


def variables(steps: int) -> Problem:
    ws = [weights(WIDTH) for _ in range(steps)]
    return lambda x: gd.sum(sum(gd.tanh(x[0] * w) for w in ws)), ws


def indexing(steps: int) -> Problem:
    w = weights(steps, WIDTH)

    def loss(x: gd.Tensor) -> gd.Tensor:
        rows = x * w
        return gd.sum(sum(gd.tanh(rows[t]) for t in range(steps)))

    return loss, [w]


def stack(steps: int) -> Problem:
    w = weights(WIDTH)
    return lambda x: gd.sum(gd.stack([gd.tanh(x[t] * w) for t in range(steps)]) ** 2), [w]


SHAPES = {shape.__name__: shape for shape in (chain, rnn, variables, indexing, stack)}
STAGES = ("eager", "backward", "trace", "rewrite", "numpy", "llvm")


def trace(loss: Callable[[gd.Tensor], gd.Tensor], ws: list[gd.Variable], steps: int) -> gd.Graph:
    x = gd.placeholder((steps, WIDTH))
    return gd.Graph([x], [], {w: w - 0.1 * g for w, g in zip(ws, gd.gradients(loss(x), ws))})


def timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.process_time()
    return work(*args), time.process_time() - began


def measure(shape: str, size: int) -> tuple[int, list[float]]:
    """The number of nodes, and the seconds of each stage."""
    gd.compile(gd.tanh)(1.0)  # loads the backends
    steps = max(1, size * 100 // len(trace(*SHAPES[shape](100), 100)))
    loss, ws = SHAPES[shape](steps)
    value, eager = timed(loss, gd.tensor(np.ones((steps, WIDTH), np.float32)))
    _, backward = timed(value.backward)
    graph, tracing = timed(trace, loss, ws, steps)
    optimized, rewriting = timed(graph.optimized)
    building = [timed(get_backend(name).compile, optimized)[1] for name in ("numpy", "llvm")]
    return len(graph), [eager, backward, tracing, rewriting, *building]


def refusal() -> float:
    """The seconds until an endless Python loop is refused."""

    @gd.compile
    def endless(x: gd.Tensor) -> None:
        while True:
            x = x * 0.5 + 1

    began = time.process_time()
    try:
        endless(np.ones(WIDTH))
    except gd.TraceError:
        return time.process_time() - began
    raise AssertionError("the loop ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    options = parser.parse_args()
    print(f"{'shape':<10}{'nodes':>8}" + "".join(f"{stage:>10}" for stage in STAGES))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for shape in options.shapes:
            for size in options.sizes:
                nodes, seconds = pool.apply(measure, (shape, size))
                print(f"{shape:<10}{nodes:>8}" + "".join(f"{1e6 * s / nodes:10.1f}" for s in seconds), flush=True)
        print(f"a trace is refused past {MAX_NODES:,} ops, after {pool.apply(refusal):.1f} s")


if __name__ == "__main__":
    main()
