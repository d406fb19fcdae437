"""What a compiled function pays for ever new sizes, in units of its first call.

python benchmarks/engine/new_sizes.py               every case, each in a process of its own
python benchmarks/engine/new_sizes.py batches       one case, in this process
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable

import numpy as np

import graphdl as gd
from graphdl import nn, optim
from graphdl.backends.llvm.jit import modules_built

rng = np.random.default_rng(0)
Case = tuple[Callable[[int], object], Iterable[int]]


def mlp_step() -> Callable[[int], object]:
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    opt = optim.Adam(net.parameters())
    x, y = rng.normal(size=(2100, 64)).astype("float32"), rng.integers(10, size=2100)

    @gd.compile
    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = nn.cross_entropy(net(x), y)
        loss.backward()
        opt.step()
        return loss

    return lambda size: step(x[:size], y[:size])


def attention(trains: bool) -> Callable[[int], object]:
    table = gd.Variable(rng.normal(size=(100, 64)).astype("float32"))
    project, out = nn.Linear(64, 3 * 64), nn.Linear(64, 100)
    opt = optim.Adam([table, *project.parameters(), *out.parameters()])
    tokens = rng.integers(100, size=200)

    def logits(tokens: gd.Tensor) -> gd.Tensor:
        x, length = table[tokens], len(tokens)
        q, k, v = gd.permute_dims(project(x).reshape(length, 3, 4, 16), (1, 2, 0, 3))
        earlier = gd.arange(length)[:, None] >= gd.arange(length)
        weights = gd.softmax(gd.where(earlier, q @ k.mT / 4, -np.inf), -1)
        return out(x + gd.permute_dims(weights @ v, (1, 0, 2)).reshape(length, 64))

    def step(tokens: gd.Tensor) -> None:
        nn.cross_entropy(logits(tokens), tokens).backward()
        opt.step()

    compiled = gd.compile(step if trains else lambda tokens: gd.softmax(logits(tokens)[-1]))
    return lambda size: compiled(tokens[:size])


CASES: dict[str, Callable[[], Case]] = {
    "batches": lambda: (mlp_step(), range(32, 132)),
    "small-batches": lambda: (mlp_step(), range(1, 101)),
    "context": lambda: (attention(trains=False), range(1, 65)),
    "sentences": lambda: (attention(trains=True), rng.permutation(np.arange(3, 96)).tolist()),
    "many": lambda: (mlp_step(), range(32, 2032)),
}


def measure(name: str) -> None:
    call, sizes = CASES[name]()
    gd.compile(lambda x: x + 1)(np.ones(3))  # loads the backend, which would flatter the ratio
    seconds, megabytes, before = [], [], modules_built()
    for size in sizes:
        began = time.thread_time()
        call(size)
        seconds.append(time.thread_time() - began)
        megabytes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(
        f"{name}: {len(seconds)} sizes cost {sum(seconds) / seconds[0]:.1f} first calls of {seconds[0] * 1e3:.0f} ms,"
        f" the median one {np.median(seconds) * 1e3:.1f} ms; {modules_built() - before} needed new code;"
        f" peak {megabytes[len(megabytes) // 2]:.0f} MB halfway and {megabytes[-1]:.0f} MB at the end"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=CASES)
    if case := parser.parse_args().case:
        measure(case)
        return
    for name in CASES:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
