"""A deep stacking network on one and on two one-thread Dask workers, and the bytes that a step moves.

Bytes are read from the loopback interface's counter, so run this on an otherwise quiet machine.
"""

import argparse
import itertools
import time

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, wait

from graphdl.models import DSNClassifier

CHUNKS, COLUMNS, CLASSES = 10, 200, 10


def local_cluster(workers):
    """On loopback, with no dashboard. Dask starts each worker process with OMP_NUM_THREADS=1."""
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", **quiet)


def loopback_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return (counters.get("lo") or counters["lo0"]).bytes_sent


def load_chunk(seed, shape):
    return np.random.default_rng(seed).normal(size=shape)


def measure(client, rows, options):
    """The seconds of a whole fit, and the bytes for each further evaluation of the loss and its gradient."""
    workers, shape = itertools.cycle(client.nthreads()), (rows // CHUNKS, COLUMNS)
    chunks = [client.submit(load_chunk, seed, shape, workers=[next(workers)]) for seed in range(CHUNKS)]
    y = np.concatenate([abs(load_chunk(seed, shape)[:, :CLASSES]).argmax(1) for seed in range(CHUNKS)])
    X = da.concatenate([da.from_delayed(chunk, shape, float) for chunk in chunks])
    wait(chunks)

    def fit(steps):
        model = DSNClassifier(options.width, 1, n_steps=steps, rbm=False, early_stopping=False, random_state=0)
        start, sent = time.perf_counter(), loopback_bytes()
        model.fit(X, y)
        return time.perf_counter() - start, loopback_bytes() - sent, model.history_[0]["evaluations"]

    # The shorter fit also has the workers compile.
    (_, few_bytes, few), (seconds, many_bytes, many) = fit(1), fit(options.steps)
    return seconds, (many_bytes - few_bytes) / (many - few)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--width", type=int, default=500)
    parser.add_argument("--steps", type=int, default=5, help="at least 2")
    options = parser.parse_args()
    rows = options.rows

    with local_cluster(1) as cluster, Client(cluster) as client:
        one, _ = measure(client, rows, options)
    with local_cluster(2) as cluster, Client(cluster) as client:
        two, traffic = measure(client, rows, options)
        _, tenth_traffic = measure(client, rows // 10, options)
    print(f"a fit of {options.steps} steps on {rows:,} x {COLUMNS} at width {options.width}")
    print(f"one worker {one:.1f} s, two workers {two:.1f} s: {one / two:.2f}x")
    print(
        f"moved a step: {tenth_traffic / 1e6:.2f} MB with {rows // 10:,} rows, {traffic / 1e6:.2f} MB with {rows:,}: "
        f"{traffic / tenth_traffic:.2f}x (the rows are {rows * COLUMNS * 8 / 1e6:.0f} MB)"
    )


if __name__ == "__main__":
    main()
