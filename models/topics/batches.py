"""Minibatches in which every position always holds a document of about the same length.

Each batch takes one document from each band of lengths. So a persistent chain keeps its length, neighbouring chains
have neighbouring lengths, and all batches hold about as many words, which lets one program with little padding serve.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd

MAX_BATCH_WORDS = 1 << 24
_CHUNK_SLOTS = 1 << 18
_HEADROOM = 1.1


class Batch(NamedTuple):
    """One step's documents, shortest first. Rows of length 0 are padding."""

    counts: gd.SparseMatrix
    lengths: gd.Tensor
    extra: gd.Tensor  # the number of unobserved words
    share: gd.Tensor  # the row's weight in the gradient
    owners: gd.Tensor  # for each word that a chain draws, its row; then padding
    draws: gd.Tensor  # how many of `owners` are not padding


class LengthBatches:
    """The documents that have words. A chain draws `draws` words for each; `weights` have a mean of about 1."""

    def __init__(
        self,
        counts: sparse.csr_array,
        lengths: np.ndarray,
        extra: np.ndarray,
        draws: np.ndarray,
        weights: np.ndarray,
        size: int,
    ) -> None:
        self.counts, self.lengths, self.extra, self.draws, self.weights = counts, lengths, extra, draws, weights
        self.rows, self.size, self.entries = np.flatnonzero(lengths), size, np.diff(counts.indptr)
        self.steps = -(-len(self.rows) // size)

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self, random: np.random.Generator, coarse: bool = False) -> Iterator[Batch]:
        """One pass, as stacks of batches for `step.scan`. `coarse` pads more, so that unlike parts share programs."""
        index = self._deal(random)
        entries, slots = ((x[index] * (index >= 0)).sum(1) for x in (self.entries, self.draws))
        if slots.max() > MAX_BATCH_WORDS:
            raise ValueError(
                f"a batch holds {slots.max():,} words, and the limit is {MAX_BATCH_WORDS:,}; "
                "set log_counts=True, lower batch_size, or split the longest documents"
            )
        usual = _usual_capacity(entries, coarse), _usual_capacity(slots, coarse)
        # Only the batch with a huge document pays for it.
        doublings = np.ceil(np.log2(np.maximum(np.maximum(entries / usual[0], slots / usual[1]), 1))).astype(int)
        for doubled, run in itertools.groupby(range(self.steps), doublings.tolist().__getitem__):
            steps, capacities = list(run), (usual[0] << doubled, usual[1] << doubled)
            most = max(1, _CHUNK_SLOTS // max(capacities))
            for start in range(0, len(steps), most):
                yield self._stack(index[steps[start : start + most]], *capacities)

    def _deal(self, random: np.random.Generator) -> np.ndarray:
        """Row numbers of shape (steps, size), with -1 for padding."""
        rows = random.permutation(self.rows)
        rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        bands = np.pad(rows, (self.steps * self.size - len(rows), 0), constant_values=-1).reshape(self.size, self.steps)
        return random.permuted(bands, axis=1).T

    def _stack(self, index: np.ndarray, entries: int, slots: int) -> Batch:
        real = index >= 0
        lengths, extra, weights, draws = (x[index] * real for x in (self.lengths, self.extra, self.weights, self.draws))
        picked = self.counts[index[real]]
        rows, used = _spread(self.entries[index] * real, entries)
        values, columns = np.zeros(used.shape, np.float32), np.zeros(used.shape, np.int64)
        values[used], columns[used] = picked.data, picked.indices
        counts = gd.SparseMatrix(values, rows, columns, (self.size, self.counts.shape[1]))
        share = weights / real.sum(1, keepdims=True)
        floats = (x.astype(np.float32) for x in (lengths, extra, share))
        return Batch(counts, *floats, _spread(draws, slots)[0], draws.sum(1))  # type: ignore[arg-type, call-arg]


def _spread(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """For each step, every row's number repeated `sizes` times and padded to `capacity`; and what is not padding."""
    totals = sizes.sum(1, keepdims=True)
    numbers = np.tile(np.append(np.arange(sizes.shape[1]), 0), len(sizes))
    rows = np.repeat(numbers, np.hstack([sizes, capacity - totals]).ravel())
    return rows.reshape(len(sizes), capacity), np.arange(capacity) < totals


def _usual_capacity(totals: np.ndarray, coarse: bool) -> int:
    """A little more than most batches need, and one of 4, 5, 6, 7, 8, 10, 12 ... x 256; if `coarse`, a power of 2."""
    least = max(1024, int(_HEADROOM * np.median(totals)))
    unit = 1 << (least.bit_length() - (1 if coarse else 3))
    return -(-least // unit) * unit
