"""Triangular solves and top-k beside PyTorch's:  python benchmarks/engine/library_ops.py [--seconds 0.3]

Each figure is the quickest call in that many seconds, in microseconds, on float32 data.
"""

import argparse
import time

import numpy as np
import torch

import graphdl as gd

SYSTEMS = [((), 64, 1), ((), 1024, 1), ((), 256, 256), ((), 1024, 64), ((32,), 64, 16), ((2048,), 8, 1)]
SELECTIONS = [((64, 100), 5), ((256, 1000), 10), ((256, 1000), 200), ((16, 50_000), 50), ((1_000_000,), 100)]


def quickest(call, seconds):
    call()
    best, end = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        best = min(best, time.perf_counter() - start)
    return best * 1e6


def compare(name, ours, theirs, arrays, seconds):
    tensors, peers = [gd.tensor(x) for x in arrays], [torch.from_numpy(x) for x in arrays]
    np.testing.assert_allclose(ours(*tensors).numpy(), theirs(*peers).numpy(), atol=1e-4)
    compiled = gd.compile(ours)
    calls = lambda: ours(*tensors), lambda: compiled(*tensors), lambda: theirs(*peers)
    eager, native, peer = (quickest(call, seconds) for call in calls)
    print(f"{name:36}{eager:10.0f}{native:10.0f}{peer:10.0f}{peer / eager:8.2f}x{peer / native:9.2f}x")


def main(seconds):
    rng = np.random.default_rng(0)
    print(f"{'':36}{'eager':>10}{'compiled':>10}{'PyTorch':>10}{'eager':>9}{'compiled':>10}")
    for batch, size, columns in SYSTEMS:
        a = np.tril(rng.normal(size=(*batch, size, size)) / size + np.eye(size)).astype("float32")
        b = rng.normal(size=(*batch, size, columns)).astype("float32")
        compare(
            f"solve_triangular {b.shape}",
            lambda a, b: gd.linalg.solve_triangular(a, b, lower=True),
            lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
            [a, b],
            seconds,
        )
    for shape, k in SELECTIONS:
        x = rng.normal(size=shape).astype("float32")
        compare(f"topk {k} of {shape}", lambda x, k=k: gd.topk(x, k)[0], lambda x, k=k: x.topk(k)[0], [x], seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3)
    main(parser.parse_args().seconds)
