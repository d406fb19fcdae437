"""The sizes, data and clock that every contender in `steps.py` shares."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

STEPS = 100
"""How many batches one timed run goes through."""

rng = np.random.default_rng(0)


class MLP(NamedTuple):
    """ReLU or tanh layers with dropout, cross-entropy and Adam."""

    sizes: tuple[int, ...]
    batch: int
    dropout: float = 0.0
    dtype: str = "float32"
    tanh: bool = False
    bfloat16: bool = False  # whether products take it, in each library's own way. The weights stay float32

    def data(self) -> tuple[np.ndarray, ...]:
        steps = max(4, min(STEPS, int(3e10 / (self.batch * max(self.sizes) ** 2)), int(1e9 / max(self.sizes) ** 2)))
        x = rng.random((steps, self.batch, self.sizes[0]), self.dtype)  # type: ignore[call-overload]
        return x, rng.integers(self.sizes[-1], size=(steps, self.batch))


class Hedge(NamedTuple):
    """A deep ReLU net with a head on every layer, one example a step, SGD, and the Hedge rule on the heads."""

    inputs: int = 50
    width: int = 100
    depth: int = 19
    classes: int = 2
    rate: float = 0.01
    beta: float = 0.99
    smoothing: float = 0.2

    def data(self) -> tuple[np.ndarray, ...]:
        return rng.random((STEPS, 1, self.inputs), np.float32), rng.integers(self.classes, size=(STEPS, 1))

    def layers(self) -> list[list[np.ndarray]]:
        """For each layer: its weight and bias, then its head's."""
        fan_ins = [self.inputs] + [self.width] * (self.depth - 1)
        return [[*dense(fan_in, self.width), *dense(self.width, self.classes)] for fan_in in fan_ins]


class RBM(NamedTuple):
    """One step of contrastive divergence on binary units."""

    visible: int = 784
    hidden: int = 500
    batch: int = 100
    rate: float = 0.05

    def data(self) -> tuple[np.ndarray, ...]:
        return ((rng.random((STEPS, self.batch, self.visible), np.float32) < 0.15).astype(np.float32),)

    def parameters(self) -> list[np.ndarray]:
        weight, hidden_bias = dense(self.visible, self.hidden)
        return [0.2 * weight, np.zeros(self.visible, np.float32), hidden_bias]


Workload = MLP | Hedge | RBM

WORKLOADS: dict[str, Workload] = {
    "mlp-small": MLP((64, 128, 10), 32),
    "mlp": MLP((784, 512, 512, 10), 128, 0.2),
    # Random labels leave most ReLU units at zero, which products skip. With tanh there is nothing to skip.
    "mlp-tanh": MLP((784, 512, 512, 10), 128, 0.2, tanh=True),
    "mlp-wide": MLP((1296, 1296, 1296, 10), 384, tanh=True),
    "mlp-bfloat16": MLP((1296, 1296, 1296, 10), 384, tanh=True, bfloat16=True),
    "hedge": Hedge(),
    "rbm": RBM(),
}


def workload_named(name: str) -> Workload:
    """One of WORKLOADS, or "WIDTHxBATCH" or "WIDTHxBATCHxDTYPE" for an MLP with two hidden layers of that width."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    width, batch, *dtype = name.split("x")
    return MLP((int(width),) * 3 + (10,), int(batch), 0.0, *dtype)


def dense(fan_in: int, fan_out: int, dtype: str = "float32") -> list[np.ndarray]:
    return [rng.normal(0, np.sqrt(2 / fan_in), (fan_in, fan_out)).astype(dtype), np.zeros(fan_out, dtype)]


def measure(run: Callable[[], object], steps: int, seconds: float) -> dict[str, float]:
    """The median time of a step, what the first run took beyond that, and the process's peak memory."""

    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    first, later = timed(), list[float]()
    while len(later) < 3 or sum(later) < seconds:
        later.append(timed())
    usual = statistics.median(later)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"step_us": 1e6 * usual / steps, "compile_s": max(first - usual, 0), "peak_mb": peak}
