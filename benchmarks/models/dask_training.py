"""Training from Dask arrays: the gain from a second worker, what moves and is held, and what averaging costs.

`speed` and `traffic` start clusters on loopback and read its byte counter, so run them on an otherwise quiet machine.
`replicas` needs no cluster, since the model does not depend on the workers.
"""

import argparse
import time
import tracemalloc
from functools import partial
from unittest import mock

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait
from dsn_cluster import local_cluster, loopback_bytes

from graphdl.models import MLPClassifier, ReplicatedSoftmax
from graphdl.models.base.replicas import Original
from graphdl.models.datasets import load_mnist, load_newsgroups_counts

CHUNKS, COLUMNS, CLASSES = 8, 100, 10


def load_chunk(seed, rows):
    """Noisy rows around four centres a class. Odd and even chunks share no class."""
    centres, random = np.random.default_rng(0).normal(size=(4 * CLASSES, COLUMNS)), np.random.default_rng(seed + 1)
    which = 2 * random.integers(2 * CLASSES, size=rows) + seed % 2
    return (0.35 * centres[which] + random.normal(size=(rows, COLUMNS))).astype(np.float32), which % CLASSES


def made_by_workers(rows):
    size = rows // CHUNKS
    chunks = [dask.delayed(load_chunk)(seed, size) for seed in range(CHUNKS)]
    X = da.concatenate([da.from_delayed(chunk[0], (size, COLUMNS), np.float32) for chunk in chunks])
    return X, da.concatenate([da.from_delayed(chunk[1], (size,), np.int64) for chunk in chunks])


def network(options, epochs):
    return MLPClassifier((options.width,) * 2, alpha=1e-5, epochs=epochs, random_state=0)


def speed(options):
    """Every cluster gives the same model, so the time of a fit is the time to its test score."""
    test = [np.concatenate(x) for x in zip(*(load_chunk(seed, 5000) for seed in (CHUNKS, CHUNKS + 1)))]

    def timed(name, load):
        network(options, 1).fit(*load(CHUNKS * 64))  # imports and machine code
        rows, start = load(options.rows), time.perf_counter()
        model = network(options, options.epochs).fit(*rows)
        seconds = time.perf_counter() - start
        print(f"{name}: {seconds:.1f} s to a test accuracy of {model.score(*test):.2%}")
        return seconds

    def persisted(rows):
        wait(arrays := dask.persist(*made_by_workers(rows)))
        return arrays

    def on(workers):
        with local_cluster(workers) as cluster, Client(cluster):
            with dask.config.set({"graphdl.replicas": workers}):  # so that each worker compiles
                network(options, 10).fit(*made_by_workers(CHUNKS * 64))
            return timed(f"{workers} worker(s)", persisted)

    print(f"{options.epochs} epochs of {options.rows:,} x {COLUMNS}, two layers of {options.width}")
    if options.in_memory:
        timed("in memory, without Dask", lambda rows: dask.compute(*made_by_workers(rows)))
    else:
        print(f"two workers are {on(1) / on(2):.2f}x as fast as one")


def traffic(options):
    with local_cluster(2) as cluster, Client(cluster), dask.config.set({"graphdl.replicas": 2}):
        network(options, 10).fit(*made_by_workers(CHUNKS * 64))
        for rows in options.rows // 10, options.rows:
            sent, (X, y) = [], made_by_workers(rows)
            merge = Original.merge
            with mock.patch.object(Original, "merge", lambda *a: (sent.append(loopback_bytes()), merge(*a))):  # noqa: B023
                tracemalloc.start()
                network(options, 2).fit(X, y)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            print(
                f"{rows:,} rows ({X.nbytes / 1e6:.0f} MB): {np.median(np.diff(sent)) / 1e6:.2f} MB moved a round, "
                f"and at most {peak / 1e6:.0f} MB allocated in the client"
            )


def replicas(options):
    if options.topics:
        (X, y), (X_test, _), _ = load_newsgroups_counts()
        make = partial(ReplicatedSoftmax, 12, random_state=0)  # few enough units for an exact likelihood
        result = lambda model: f"test perplexity {model.perplexity(X_test):.1f}"  # noqa: E731
    else:
        (X, y), test = load_mnist()
        make = partial(MLPClassifier, (100,), alpha=1e-5, epochs=options.epochs, random_state=0)
        result = lambda model: f"test error {1 - model.score(*test):.2%}"  # noqa: E731
    order = np.argsort(y[: options.rows], kind="stable")
    X, y = X[order], y[order]
    print(f"{len(y):,} rows sorted by label, in memory: {result(make().fit(X, y))}", flush=True)
    for count in options.counts:
        with dask.config.set({"graphdl.replicas": count or None}):
            model = make().fit(da.from_array(X, (-(-len(y) // 32), -1), name=False, asarray=False), y)
        print(f"{count or 'the default number of'} replicas: {result(model)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "traffic", "replicas"])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--in-memory", action="store_true", help="time the same fit on NumPy arrays instead")
    parser.add_argument("--counts", type=int, nargs="+", default=[0, 2, 8, 32], help="of replicas; 0 is the default")
    parser.add_argument("--topics", action="store_true", help="a topic model on 20 Newsgroups, not an MLP on MNIST")
    options = parser.parse_args()
    {"speed": speed, "traffic": traffic, "replicas": replicas}[options.what](options)


if __name__ == "__main__":
    main()
