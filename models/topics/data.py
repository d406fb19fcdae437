"""Checked word counts, and minibatches in which every position always holds a document of about the same length.

Each batch takes one document from each band of lengths. So a persistent chain keeps its length, neighbouring chains
have neighbouring lengths, and all batches hold about as many words, which lets one program with little padding serve.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import check_rows, gather, spread
from ..base.table import Table
from ..base.validation import first_wrong

MAX_COUNT, MAX_BATCH_WORDS = 2**31, 1 << 24
_CHUNK_SLOTS = 1 << 18
_HEADROOM = 1.1


def check_counts(estimator: Any, X: Any, *, reset: bool, logarithm: bool) -> sparse.csr_array:
    """The counts as float64; with `logarithm`, as round(log(1 + count))."""
    rows = check_rows(estimator, X, reset=reset)
    if not sparse.issparse(rows):  # SciPy's matrices hold neither float16 nor a foreign byte order
        rows = rows.astype(np.float32 if rows.dtype == np.float16 else rows.dtype.newbyteorder("="), copy=False)
    rows = sparse.csr_array(rows)  # a new object, so that its `data` may be replaced
    values, name = rows.data.astype(np.float64, copy=False), type(estimator).__name__

    def refuse(wrong: np.ndarray, fault: str, cure: str) -> None:
        if wrong.any():
            value, place = first_wrong(rows, wrong, list(getattr(X, "columns", ())))
            raise ValueError(f"{fault} in data passed to {name}: {float(value)} in {place}. {cure}")

    raw = "It models word counts as CountVectorizer gives them"
    refuse(values < 0, "Negative values", f"{raw}: do not centre them, and give HashingVectorizer alternate_sign=False")
    if rows.dtype.kind == "f":
        cure = f"{raw}, not TF-IDF or normalised rows; to damp frequent words set log_counts=True"
        refuse(values != np.round(values), "Fractional values", cure)
    refuse(values > MAX_COUNT, "Huge values", f"A count may be at most {MAX_COUNT:,}")
    rows.data = np.round(np.log1p(values)) if logarithm else values
    return rows


def lengths_of(counts: sparse.csr_array) -> np.ndarray:
    return counts.sum(1).astype(np.int64)


def tally(by_document: bool, table: Table) -> tuple[int, int, np.ndarray]:
    """The documents that have words, their words, and each word's total: of its counts, or of its shares of them."""
    lengths = lengths_of(table.X)
    weights = 1 / np.maximum(lengths, 1) if by_document else lengths > 0
    return int(np.count_nonzero(lengths)), int(lengths.sum()), table.X.T @ weights


def check_lengths(lengths: Any, most: int) -> np.ndarray:
    values = np.atleast_1d(np.asarray(lengths))
    if values.shape[1:] == (1,):  # X.sum(1) of what CountVectorizer gives
        values = values[:, 0]
    numeric = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    if not numeric or not ((values >= 0) & (values <= most) & (values == np.round(values))).all():
        raise ValueError(f"lengths must be one or more whole numbers from 0 to {most:,}, not {lengths!r}")
    return values.astype(np.int64)


class Batch(NamedTuple):
    """One step's documents, shortest first. Rows of length 0 are padding."""

    counts: gd.SparseMatrix
    lengths: gd.Tensor
    extra: gd.Tensor  # the number of unobserved words
    share: gd.Tensor  # the row's weight in the gradient
    owners: gd.Tensor  # for each word that a chain draws, its row; then padding
    draws: gd.Tensor  # how many of `owners` are not padding


def unobserved(value: float, mode: str, lengths: Any) -> Any:
    """The number of unobserved words in documents of these lengths, which are an array or a tensor."""
    extra = {"fixed": value + 0 * lengths, "ratio": value * lengths, "total": value - lengths}[mode]
    return np.maximum(np.round(extra), 0).astype(np.int64)


class LengthBatches:
    """The documents that have words, `size` at a time. `extra_for(lengths)` gives the numbers of unobserved words.

    In `full` training a chain draws those too. Documents count alike if `by_document`, and else by what is drawn.
    """

    def __init__(self, counts: sparse.csr_array, size: int, extra_for: Any, by_document: bool, full: bool) -> None:
        self.counts, self.size, self.entries = counts, size, np.diff(counts.indptr)
        self.lengths = lengths_of(counts)
        self.extra, self.rows = extra_for(self.lengths), np.flatnonzero(self.lengths)
        self.draws = self.lengths + self.extra if full else self.lengths
        self.weights = np.ones(len(self.draws)) if by_document else self.draws / self.draws[self.rows].mean()
        self.steps = -(-len(self.rows) // size)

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
        counts = gather(self.counts, index, entries).astype(gd.float32)
        share = weights / real.sum(1, keepdims=True)
        floats = (x.astype(np.float32) for x in (lengths, extra, share))
        return Batch(counts, *floats, spread(draws, slots)[0], draws.sum(1))  # type: ignore[arg-type, call-arg]


def _usual_capacity(totals: np.ndarray, coarse: bool) -> int:
    """A little more than most batches need, and one of 4, 5, 6, 7, 8, 10, 12 ... x 256; if `coarse`, a power of 2."""
    least = max(1024, int(_HEADROOM * np.median(totals)))
    unit = 1 << (least.bit_length() - (1 if coarse else 3))
    return -(-least // unit) * unit
