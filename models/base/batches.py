"""Rows cut into batches of one shape, so that one program serves any number of them.

Which rows go together is a plan: row numbers of shape (steps, size), with -1 for padding. `gather` carries it out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd

from .training import host_generator
from .validation import Rows, row_name

_CHUNK_BYTES = 4 << 20
_CHUNK_STEPS = 512
_ALWAYS_PADDED = 256
_ENTRY_BYTES = 24


class Batches:
    """Minibatches of the same `rows` (by default all) of several arrays or CSR matrices.

    Nothing is copied but the chunk of steps that is about to run. A step gets a batch of each array and then the
    share of each row: its weight divided by the number of rows in the batch. So `gd.sum(share * losses)` is the
    batch's mean loss. The last batch is filled up with rows whose share is 0. `pack` stands in for `gather` on the
    first array.
    """

    def __init__(
        self, *arrays: Rows, batch_size: int, rows: Any = None, weights: np.ndarray | None = None, pack: Any = None
    ) -> None:
        self.arrays, self.weights, self.pack = arrays, weights, pack or gather
        self.rows = np.arange(arrays[0].shape[0]) if rows is None else rows
        # A huge batch_size asks for full-batch training, not for that much padding.
        self.batch_size = min(int(batch_size), max(_ALWAYS_PADDED, bucket(len(self.rows))))

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.rows)

    def chunks(self, shuffle: gd.random.Generator | None = None) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """One pass: the number of rows in each step of a chunk, and the chunk's arguments for `step.scan`."""
        order = self.rows if shuffle is None else host_generator(shuffle).permutation(self.rows)
        for index in split_plan(self.arrays, plan_rows(order, self.batch_size)):
            real = index >= 0
            counts = real.sum(1)
            shares = (real if self.weights is None else real * self.weights[index]) / counts[:, None]
            first, *others = self.arrays
            yield counts, [self.pack(first, index), *(gather(x, index) for x in others), shares.astype(np.float32)]

    def run(
        self, step: gd.Compiled, *constants: Any, shuffle: gd.random.Generator | None = None
    ) -> Iterator[tuple[int, float]]:
        """One pass of `step(*batches, share, *constants)`, which returns its loss; an epoch as `train` takes it."""
        for counts, arguments in self.chunks(shuffle):
            losses = step.scan(*arguments, *constants).numpy()
            yield int(counts.sum()), float(np.average(losses, weights=counts))


def map_rows(step: gd.Compiled, *arrays: Rows, rows: Any = None, block: int | None = None, constants: Any = ()) -> Any:
    """`step(*arrays, *constants)`, which gives one result a row (or a tuple of them), as NumPy arrays.

    Every call sees `block` rows, so a row's result is the same to the bit whatever rows come with it.
    """
    rows = np.arange(arrays[0].shape[0]) if rows is None else rows
    # A sparse product may pass over all its weights once a block, so it needs more rows to be worth it.
    block = block or (512 if sparse.issparse(arrays[0]) else 32)
    outputs: list[np.ndarray] = []
    done, steps = 0, 1
    while done < len(rows):
        # The first block shows how large the results are, and so how many blocks a chunk can hold.
        for index in split_plan(arrays, plan_rows(rows[done : done + steps * block], block)):
            with gd.no_grad():
                results = step.scan(*(gather(x, index) for x in arrays), *constants)
            parts = [x.numpy()[index >= 0] for x in (results if isinstance(results, tuple) else [results])]
            outputs = outputs or [np.empty((len(rows), *x.shape[1:]), x.dtype) for x in parts]
            for output, part in zip(outputs, parts):
                output[done : done + len(part)] = part
            done += len(parts[0])
        steps = max(1, _CHUNK_BYTES // max(1, block * sum(output[:1].nbytes for output in outputs)))
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


def map_finite(function: Callable[..., gd.Tensor], X: Rows, block: int | None = None) -> np.ndarray:
    """`map_rows` for a prediction: a row whose result is not finite is refused."""
    results = map_rows(function if isinstance(function, gd.Compiled) else gd.compile(function), X, block=block)
    if not (finite := np.isfinite(results).reshape(len(results), -1).all(1)).all():
        raise ValueError(f"the values in {row_name(finite.argmin())} of X are so large that the model overflows")
    return results


def bucket(size: int, least: int = 1) -> int:
    """The power of two to which `size` is padded, so that few shapes occur."""
    return max(least, 1 << (int(size) - 1).bit_length())


def plan_rows(order: np.ndarray, size: int) -> np.ndarray:
    """The plan that takes the rows `order` in turn, `size` at a time."""
    return np.pad(order, (0, -len(order) % size), constant_values=-1).reshape(-1, size)


def gather(x: Rows, plan: np.ndarray, capacity: int | None = None) -> Any:
    """The batches `x[plan]` as an argument of `step.scan`; or of `step`, if the plan has one axis.

    Dense padding repeats a real row. Sparse padding is empty, and each batch has room for `capacity` entries.
    Dense int64 stays as it is, since it may index; other numbers become floats that hold them.
    """
    real, precision = plan >= 0, np.float32 if np.can_cast(x.dtype, np.float32) else np.float64
    if not sparse.issparse(x):
        batches = x[np.where(real, plan, plan.max())]
        return batches if x.dtype == np.int64 else batches.astype(precision, copy=False)
    lengths, picked = _lengths(x, plan), x[plan[real]]
    rows, used = spread(lengths, capacity or _capacity(lengths))
    values, columns = np.zeros(used.shape, precision), np.zeros(used.shape, np.int64)
    values[used], columns[used] = picked.data, picked.indices
    return gd.SparseMatrix(values, rows, columns, (plan.shape[-1], x.shape[1]))


def spread(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """For each batch, every row's number repeated `sizes` times and padded to `capacity`; and what is not padding."""
    used = np.arange(capacity) < sizes.sum(-1, keepdims=True)
    rows = np.zeros(used.shape, np.int64)
    rows[used] = np.repeat(np.arange(sizes.size) % sizes.shape[-1], sizes.ravel())
    return rows, used


def split_plan(arrays: tuple[Rows, ...], plan: np.ndarray) -> Iterator[np.ndarray]:
    """The plan in pieces whose batches take a few megabytes."""
    step_bytes = sum(
        _ENTRY_BYTES * _capacity(_lengths(x, plan))
        if sparse.issparse(x)
        else plan.shape[1] * x[:1].size * max(4, x.itemsize)
        for x in arrays
    )
    steps = min(max(1, _CHUNK_BYTES // max(1, step_bytes)), _CHUNK_STEPS)
    return (plan[start : start + steps] for start in range(0, len(plan), steps))


def _lengths(x: Rows, plan: np.ndarray) -> np.ndarray:
    """The number of stored entries in each row."""
    return np.where(plan < 0, 0, x.indptr[plan + 1] - x.indptr[plan])


def _capacity(lengths: np.ndarray) -> int:
    return bucket(max(lengths.sum(-1).max(), 16 * lengths.shape[-1]))


def spaced_rows(X: Any, most: int) -> Any:
    """At most `most` rows, evenly spread, for a quick look at the data."""
    return X[:: -(-X.shape[0] // most)]
