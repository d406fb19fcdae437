"""One epoch of a 784-500 RBM on MNIST in batches of 100: `RBM` against scikit-learn's `BernoulliRBM`.

Each time is that of a whole `fit` on the same float32 array. Ours includes checking the data, and the first of its
runs also compiling. `BernoulliRBM` runs persistent CD without momentum or decay, and has no CD-1.
"""

import argparse
import statistics
import time

from sklearn.neural_network import BernoulliRBM

from graphdl.models import RBM
from graphdl.models.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=60_000)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; set OMP_NUM_THREADS=1 too")
options = parser.parse_args()

X = load_mnist()[0][0][: options.rows]
clock = time.process_time if options.cpu_time else time.perf_counter
contenders = {
    "BernoulliRBM": BernoulliRBM(500, n_iter=1, batch_size=100, random_state=0),
    "RBM": RBM(500, epochs=1, batch_size=100, random_state=0),
    "RBM, persistent": RBM(500, epochs=1, batch_size=100, persistent=True, random_state=0),
}
seconds: dict[str, list[float]] = {name: [] for name in contenders}
for _ in range(options.runs):
    for name, model in contenders.items():
        start = clock()
        model.fit(X)
        seconds[name].append(clock() - start)

print(f"{len(X)} rows\n{'':18}{'first (s)':>10}{'median (s)':>12}{'times as fast':>15}")
for name, times in seconds.items():
    median = statistics.median(times)
    print(f"{name:18}{times[0]:10.2f}{median:12.2f}{statistics.median(seconds['BernoulliRBM']) / median:15.2f}")
