"""A MNIST epoch of MLPClassifier (512, 512) in float32, beside scikit-learn's: time, accuracy and peak memory.

Both use Adam and the same batch size, each in its own process. Times are those of a whole `fit` of one epoch, with
validation and scaling; the first includes compilation. Memory is the growth of the peak resident size during the
fits, which needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

from graphdl.models import MLPClassifier
from graphdl.models.datasets import load_mnist

SIZES = (512, 512)
MODELS = {
    "graphdl": lambda batch: MLPClassifier(SIZES, epochs=1, batch_size=batch, random_state=0),
    "scikit-learn": lambda batch: neural_network.MLPClassifier(SIZES, max_iter=1, batch_size=batch, random_state=0),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(library, batch, repeats):
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    (X, y), test = load_mnist()
    if linux := sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak that loading made
        before = megabytes("VmRSS")
    seconds = []
    for _ in range(1 + repeats):
        model, start = MODELS[library](batch), time.perf_counter()
        model.fit(X, y)
        seconds.append(time.perf_counter() - start)
    memory = megabytes("VmHWM") - before if linux else float("nan")
    accuracy = model.score(*test)
    return {"first": seconds[0], "best": min(seconds[1:]), "memory": memory, "data": X.nbytes / 1e6, "score": accuracy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[200, 64], help="the two libraries' defaults")
    parser.add_argument("--repeats", type=int, default=2, help="fits after the first; the fastest counts")
    parser.add_argument("--worker", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options.worker, options.batch_sizes[0], options.repeats)))
        return
    print(f"{'':14}{'batch':>6}{'first fit':>12}{'later fit':>12}{'accuracy':>10}{'peak memory':>14}")
    for batch in options.batch_sizes:
        results = []
        for library in MODELS:
            arguments = f"--worker {library} --batch-sizes {batch} --repeats {options.repeats}".split()
            results.append(r := json.loads(subprocess.check_output([sys.executable, __file__, *arguments])))
            print(
                f"{library:14}{batch:6}{r['first']:10.2f} s{r['best']:10.2f} s{r['score']:10.2%}"
                f"{r['memory']:+11.0f} MB ({r['memory'] / r['data']:.2f} copies of the data)"
            )
        ours, theirs = results
        print(f"{'speed-up':20}{theirs['first'] / ours['first']:10.1f} x{theirs['best'] / ours['best']:10.1f} x")


if __name__ == "__main__":
    main()
