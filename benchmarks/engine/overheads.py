"""The costs around the kernels: a compiled call, an eager op, subnormal numbers, and too many processes."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphdl as gd
from graphdl import nn, optim


def microseconds(run: Callable[[], Any], calls: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return time.perf_counter() - start

    return 1e6 * statistics.median(once() for _ in range(11)) / calls


def call_overhead(variables: int) -> float:
    """A training step called from Python, less the same step inside a native loop."""
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(variables // 2)))
    opt = optim.SGD(net.parameters(), lr=0.0)

    @gd.compile
    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = ((net(x) - y) ** 2).sum()
        loss.backward()
        opt.step()
        return loss

    xs = np.ones((5000, 1, 2), np.float32)
    x = xs[0]
    return microseconds(lambda: step(x, x), len(xs)) - microseconds(lambda: step.scan(xs, xs), 1) / len(xs)


def eager_op(library: Any) -> float:
    """Forward and backward through a chain of 300 ops on 16 numbers."""
    x, w, b = (library.tensor(np.full(16, 0.5, np.float32), requires_grad=True) for _ in range(3))

    def chain() -> None:
        h = x
        for _ in range(100):
            h = library.tanh(h * w + b)
        h.sum().backward()

    return microseconds(chain, 20) / 300


def adam_under_zero_gradient() -> tuple[float, float]:
    """The time of a step just after one gradient, and at its worst while the moments decay through the subnormals."""
    w = gd.Variable(np.ones(4096, np.float32))
    opt = optim.Adam([w])

    @gd.compile
    def step(scale: gd.Tensor) -> None:
        (w * scale).sum().backward()
        opt.step()

    step.scan(np.ones(100, np.float32))
    times = [microseconds(lambda: step.scan(np.zeros(20, np.float32)), 1) / 20 for _ in range(10)]
    return times[0], max(times)


def slowdown_with(processes: int) -> float:
    def step_times(count: int) -> list[float]:
        command = [sys.executable, str(Path(__file__).with_name("steps.py")), "mlp", "--here", "--seconds", "4"]
        running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
        return [json.loads(process.communicate()[0])["step_us"] for process in running]

    return max(step_times(processes)) / step_times(1)[0]


if __name__ == "__main__":
    for count in (4, 400):
        print(f"a compiled call's overhead, {count} variables: {call_overhead(count):.1f} us")
    ours, theirs = eager_op(gd), eager_op(torch)
    print(f"an eager op, forward and backward: {ours:.1f} us; PyTorch {theirs:.1f} us; {theirs / ours:.2f}x as fast")
    print(
        "Adam over 2,200 steps of zero gradient: {:.1f} us a step at first, {:.1f} at worst".format(
            *adam_under_zero_gradient()
        )
    )
    print(f"`mlp` in four processes at once: the slowest takes {slowdown_with(4):.1f}x the time of one alone")
