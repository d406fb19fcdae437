"""Rows cut into batches of one shape, so that one program serves any number of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd

from .training import host_generator
from .validation import Rows

_CHUNK_BYTES = 4 << 20
_CHUNK_STEPS = 512
_ALWAYS_PADDED = 256
_ENTRY_BYTES = 24


class Batches:
    """Minibatches of the same `rows` (by default all) of several arrays or CSR matrices.

    Nothing is copied but the chunk of steps that is about to run. A step gets a batch of each array and then the
    share of each row: its weight divided by the number of rows in the batch. So `gd.sum(share * losses)` is the
    batch's mean loss. The last batch is filled up with rows whose share is 0.
    """

    def __init__(
        self, *arrays: Rows, batch_size: int, rows: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> None:
        self.arrays, self.weights = arrays, weights
        self.rows = np.arange(arrays[0].shape[0]) if rows is None else rows
        # A huge batch_size asks for full-batch training, not for that much padding.
        self.batch_size = min(int(batch_size), max(_ALWAYS_PADDED, _power_of_two(len(self.rows))))

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.rows)

    def chunks(self, shuffle: gd.random.Generator | None = None) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """One pass: the number of rows in each step of a chunk, and the chunk's arguments for `step.scan`."""
        order = self.rows if shuffle is None else host_generator(shuffle).permutation(self.rows)
        for index, real in _chunks(self.arrays, order, self.batch_size):
            counts = real.sum(1)
            shares = (real if self.weights is None else real * self.weights[index]) / counts[:, None]
            yield counts, [*(_gather(x, index, real) for x in self.arrays), shares.astype(np.float32)]

    def run(
        self, step: gd.Compiled, *constants: Any, shuffle: gd.random.Generator | None = None
    ) -> Iterator[tuple[int, float]]:
        """One pass of `step(*batches, share, *constants)`, which returns its loss; an epoch as `train` takes it."""
        for counts, arguments in self.chunks(shuffle):
            losses = step.scan(*arguments, *constants).numpy()
            yield int(counts.sum()), float(np.average(losses, weights=counts))


def map_rows(function: gd.Compiled, *arrays: Rows, rows: np.ndarray | None = None, block: int | None = None) -> Any:
    """`function(*arrays)`, which gives one result a row (or a tuple of them), as NumPy arrays.

    Every call sees `block` rows, so a row's result is the same to the bit whatever rows come with it.
    """
    rows = np.arange(arrays[0].shape[0]) if rows is None else rows
    # A sparse product may pass over all its weights once a block, so it needs more rows to be worth it.
    block = block or (512 if sparse.issparse(arrays[0]) else 32)
    outputs: list[np.ndarray] = []
    done, steps = 0, 1
    while done < len(rows):
        # The first block shows how large the results are, and so how many blocks a chunk can hold.
        for index, real in _chunks(arrays, rows[done : done + steps * block], block):
            with gd.no_grad():
                results = function.scan(*(_gather(x, index, real) for x in arrays))
            parts = [x.numpy()[real] for x in (results if isinstance(results, tuple) else [results])]
            outputs = outputs or [np.empty((len(rows), *x.shape[1:]), x.dtype) for x in parts]
            for output, part in zip(outputs, parts):
                output[done : done + len(part)] = part
            done += len(parts[0])
        steps = max(1, _CHUNK_BYTES // max(1, block * sum(output[:1].nbytes for output in outputs)))
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


def _chunks(arrays: tuple[Rows, ...], order: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row numbers of shape (steps, size), and which of them are not padding."""
    index = np.concatenate([order, np.full(-len(order) % size, order[-1])]).reshape(-1, size)
    real = (np.arange(index.size) < len(order)).reshape(index.shape)
    step_bytes = sum(
        _ENTRY_BYTES * _capacity(_lengths(x, index, real))
        if sparse.issparse(x)
        else size * x[:1].size * max(4, x.itemsize)
        for x in arrays
    )
    steps = min(max(1, _CHUNK_BYTES // max(1, step_bytes)), _CHUNK_STEPS)
    for start in range(0, len(index), steps):
        yield index[start : start + steps], real[start : start + steps]


def _gather(x: Rows, index: np.ndarray, real: np.ndarray) -> Any:
    """The batches `x[index]`. int64 stays as it is, since it may index; other numbers become floats that hold them."""
    precision = np.float32 if np.can_cast(x.dtype, np.float32) else np.float64
    if not sparse.issparse(x):
        return x[index] if x.dtype == np.int64 else x[index].astype(precision, copy=False)
    lengths, picked = _lengths(x, index, real), x[index[real]]
    used = np.arange(_capacity(lengths)) < lengths.sum(1, keepdims=True)
    values, rows, columns = (
        np.zeros(used.shape, precision),
        np.zeros(used.shape, np.int64),
        np.zeros(used.shape, np.int64),
    )
    values[used], columns[used] = picked.data, picked.indices
    rows[used] = np.repeat(np.arange(index.size) % index.shape[1], lengths.ravel())
    return gd.SparseMatrix(values, rows, columns, (index.shape[1], x.shape[1]))


def _lengths(x: Rows, index: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The number of stored entries in each row. Padding is empty."""
    return (x.indptr[index + 1] - x.indptr[index]) * real


def _capacity(lengths: np.ndarray) -> int:
    return _power_of_two(max(int(lengths.sum(1).max()), 16 * lengths.shape[1]))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def spaced_rows(X: Any, most: int) -> Any:
    """At most `most` rows, evenly spread, for a quick look at the data."""
    return X[:: -(-X.shape[0] // most)]
