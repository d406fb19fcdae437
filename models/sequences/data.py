"""Sentences of any length as batches of a few shapes."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..base import bucket, plan_rows

_FEWEST_STEPS = 16
_POSITIONS_A_STEP = 1 << 15
_POSITIONS_A_PREDICTION = 1 << 8


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges [start, start + size), one after another."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Padded(NamedTuple):
    ids: Any  # (steps, columns, ...), with 0 where there is no token
    lengths: Any  # (columns,)
    gaps: Any = None  # (steps, columns), if sentences share a column
    tags: Any = None  # (steps, columns), for a network that learns each tag given the one before


class Corpus:
    """Sentences whose tokens lie end to end in `ids`. A model has an output for each token, or one a sentence.

    With every batch come the places of its outputs among those of all the sentences, with -1 for padding.
    """

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, by_token: bool, tags: np.ndarray | None = None) -> None:
        self._ids = np.concatenate([ids, np.zeros((1, *ids.shape[1:]), ids.dtype)])  # place -1 is the padding
        self._tags = tags
        self._lengths, self._starts, self._by_token = lengths, np.cumsum(lengths) - lengths, by_token
        self._buckets = np.array([bucket(length, _FEWEST_STEPS) for length in lengths.tolist()], np.int64)
        self.sizes = lengths if by_token else np.ones_like(lengths)
        """The number of outputs of each sentence."""

    def batches(
        self, rows: np.ndarray, batch_size: int | None = None, shuffler: np.random.Generator | None = None
    ) -> Iterator[tuple[int, Padded, np.ndarray]]:
        """For each batch of the sentences `rows`: their number, the batch and its places.

        Without a `batch_size` the shape depends on a sentence's bucket alone, so its result does not depend on others.
        """
        order = rows if shuffler is None else shuffler.permutation(rows)
        if batch_size and self._by_token:
            yield from ((len(chosen), *self.pack(chosen)) for chosen in cut(order, batch_size))
            return
        plan = []
        for steps in np.unique(self._buckets[order]).tolist():
            members = order[self._buckets[order] == steps]
            if batch_size is None:
                width = max(1, _POSITIONS_A_PREDICTION // steps)
            else:
                width = max(1, min(batch_size, _POSITIONS_A_STEP // steps, bucket(len(members))))
            plan += list(plan_rows(members, width))
        for i in range(len(plan)) if shuffler is None else shuffler.permutation(len(plan)):
            yield int(np.sum(plan[i] >= 0)), *self.pad(plan[i])

    def pad(self, members: np.ndarray) -> tuple[Padded, np.ndarray]:
        """These sentences of one bucket, each in a column of its own. Those that are -1 leave theirs empty."""
        lengths = np.where(members < 0, 0, self._lengths[members])
        steps = np.arange(self._buckets[members[0]])[:, None]
        tokens = np.where(steps < lengths, self._starts[members] + steps, -1)
        return Padded(self._ids[tokens], lengths), tokens if self._by_token else members

    def pack(self, rows: np.ndarray) -> tuple[Padded, np.ndarray]:
        """These sentences end to end in few columns, with a gap between two. The places are those of the tokens.

        One long sentence would otherwise make the whole batch mostly padding.
        """
        sentences = sorted(zip(self._lengths[rows].tolist(), self._starts[rows].tolist()), reverse=True)
        steps = bucket(sentences[0][0], _FEWEST_STEPS)
        for width in _widths(least=sum(length + 1 for length, _ in sentences) / (steps + 1)):
            tokens, free = np.full((steps, width), -1), [(0, column) for column in range(width)]
            for length, start in sentences:  # the longest first, each into the emptiest column
                top, column = free[0]
                if top + length > steps:
                    break
                tokens[top : top + length, column] = np.arange(start, start + length)
                heapq.heapreplace(free, (top + length + 1, column))
            else:
                break
        tags = None if self._tags is None else self._tags[tokens]
        return Padded(self._ids[tokens], np.full(width, max(free)[0] - 1), tokens < 0, tags), tokens


def _widths(least: float) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 ..., from `least` on."""
    return (width for i in itertools.count() if (width := ((2 + i % 2) << i // 2) // 2) >= least)
