"""Blocks: the rows of Dask collections, mixed once and then trained on in rounds. See docs/models/dask.md.

In a round each replica of a step runs on its own blocks, and then they are averaged. The plan follows from the chunks
and the length of training, never from the workers, so every cluster gives the same model.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from graphdl.random import Generator

from . import rules
from .batches import spaced_rows
from .scaling import column_range
from .shards import Shards, add, concatenate, length, loaded
from .table import Epoch, Table, Turn
from .training import host_generator, too_few_to_hold_out

Part = tuple[Any, ...]
"""The same rows of several arrays. For an estimator they are X, the targets and the weights."""

_STEPS_PER_REPLICA_SQUARED = 500
_FEWEST_STEPS_AN_EPOCH, _MOST_STEPS_A_ROUND, _FEWEST_ROUNDS = 8, 1000, 10
_LEAST_BLOCK_BYTES = 4 << 20
_SAMPLE_ROWS, _SAMPLE_BYTES = 5000, 64 << 20
_FAN_OUT = 8


@dataclass(frozen=True)
class Blocks:
    """Each of `rounds` has one chunk for each replica: a list of blocks. `views` act on a block as it is read.

    For an estimator the first view makes a `Table` of it, and the methods of that name mean the same here.
    """

    rounds: list[Shards]
    rows: int
    row_bytes: float
    views: tuple[Callable[[Any], Any], ...] = ()

    @classmethod
    def in_order(cls, shards: Shards) -> Blocks:
        """The chunks as they are, for one replica."""
        rows, size = shards.total(_measure)
        bundles = shards.copy().update(lambda part: [part]).chunks
        return cls([shards.of([bundle]) for bundle in bundles], rows, size / max(rows, 1))

    @classmethod
    def mixed(cls, shards: Shards, batch_size: int, epochs: int, generator: Generator) -> Blocks:
        """Equal blocks, each a fair sample of all the rows, however those were ordered. `shards` are used up."""
        (rows, size), chunks = shards.total(_measure), len(shards.chunks)
        replicas, rounds, depth = _plan(math.ceil(rows / batch_size), epochs, chunks, size)
        # Block number (turn * replicas + replica) belongs to one of that replica's rounds.
        turns = np.array_split(np.arange(depth), rounds)
        seats = [i * replicas + replica for i, run in enumerate(turns) for _ in run for replica in range(replicas)]
        blocks = _mix(shards, shards.chunks, seats, host_generator(generator))
        groups: list[list[Any]] = [[] for _ in range(rounds * replicas)]
        for seat, block in zip(seats, blocks):
            groups[seat].append(block)
        bundles = shards.bundled(groups).chunks
        return cls([shards.of(bundles[i : i + replicas]) for i in range(0, len(bundles), replicas)], rows, size / rows)

    def __len__(self) -> int:
        """The number of rows."""
        return self.rows

    @property
    def replicas(self) -> int:
        return len(self.rounds[0].chunks)

    @functools.cached_property
    def sample(self) -> Table:
        """A few thousand rows from all blocks, on this machine."""
        share = min(_SAMPLE_ROWS, _SAMPLE_BYTES / self.row_bytes) / self.rows
        tables = self.total(lambda x: [x.taking(spaced_rows(x.rows, math.ceil(share * len(x)))).compact()])
        X, y, weights = _joined(*((x.X, x.y, x.weights) for x in tables))
        return replace(tables[0], X=X, y=y, weights=weights, rows=np.arange(len(y)))

    @functools.cached_property
    def with_extremes(self) -> Any:
        """The sample and two more rows, the least and the greatest value of each column in all blocks."""
        ends = self.total(lambda x: column_range(x.X), lambda a, b: column_range(np.vstack(a + b)))
        return concatenate([self.sample.X, np.vstack(ends)])

    def total(self, function: Callable[[Any], Any], combine: Callable[[Any, Any], Any] = add) -> Any:
        """`function` of all blocks that have rows, combined in a fixed order. None if there are none."""
        views = self.views

        def each(blocks: list[Any]) -> Any:
            return _reduce(combine, (function(table) for block in blocks if (table := _read(views, block))))

        return _reduce(combine, (result for shards in self.rounds for result in shards.collect(each)))

    def viewed(self, view: Callable[[Any], Any], rows: int = 0) -> Blocks:
        return replace(self, views=(*self.views, view), rows=rows or self.rows)

    def hold_out(self, fraction: float, generator: Generator) -> tuple[Blocks, Blocks]:
        """The blocks are in random order already, so each gives up its first rows."""
        kept, held = (self.viewed(partial(_cut, fraction, side)) for side in (False, True))
        if not (count := held.total(len)):
            raise too_few_to_hold_out(self.rows)
        return replace(kept, rows=self.rows - count), replace(held, rows=count)

    def epoch(self, work: Callable[..., Epoch], objects: Any, generator: Generator) -> Epoch:
        """One pass of `work(turn, block)` over the blocks, which trains `turn.objects`, copies of `objects`.

        After each round `objects` hold the average.
        """
        from .replicas import Original  # it needs Dask's cloudpickle

        original, random = Original(objects), host_generator(generator)
        for i, shards in enumerate(self.rounds):
            span = i / len(self.rounds), (i + 1) / len(self.rounds)
            task = partial(_round, original.outline, original.state(), self.views, work, span)
            sums, states = zip(*shards.collect(task, random.integers(2**63, size=len(shards.chunks)).tolist()))
            counts, losses = zip(*sums)
            if sum(counts):
                original.merge(states, counts)
                yield sum(counts), sum(losses) / sum(counts)

    def run(self, step: Any, settings_at: Callable[[float], Any], generator: Generator) -> Epoch:
        settings = settings_at(0)
        return self.epoch(lambda turn, x: x.run(turn.objects, lambda _: settings, turn.generator), step, generator)


Data = Table | Blocks


def _plan(steps: int, epochs: int, chunks: int, size: int) -> tuple[int, int, int]:
    """The replicas, the rounds of an epoch and the blocks of a replica, for `size` bytes that make so many `steps`."""
    import dask

    replicas = dask.config.get("graphdl.replicas", None)
    rules.check("Dask's setting graphdl.replicas", replicas, rules.one_of(None) | rules.integer(1))
    if replicas is None:
        # Averaged replicas get about as far as one does in its share of the steps, so only long training gets many.
        most = min(math.sqrt(steps * epochs / _STEPS_PER_REPLICA_SQUARED), steps / _FEWEST_STEPS_AN_EPOCH, chunks)
        replicas = 1 << int(math.log2(max(most, 1)))
    replicas = min(int(replicas), steps)
    fewest = min(math.ceil(_FEWEST_ROUNDS / epochs), steps // replicas) if replicas > 1 else 1
    depth = max(fewest, math.ceil(min(chunks, size // _LEAST_BLOCK_BYTES) / replicas))
    return replicas, min(max(fewest, math.ceil(steps / replicas / _MOST_STEPS_A_ROUND)), depth), depth


def _mix(shards: Shards, chunks: list[Any], seats: Sequence[int], random: np.random.Generator) -> list[Any]:
    """A block for each of `seats`, with an equal share of every chunk. The list `chunks` is emptied.

    Many blocks are reached in several stages, since a piece for each pair of a chunk and a block would be too many.
    """
    groups = np.array_split(np.array(seats), min(len(seats), _FAN_OUT))
    is_last, sizes = len(groups) == len(seats), [len(group) for group in groups]
    dealt: list[list[Any]] = [[] for _ in groups]
    while chunks:
        batch = [chunks.pop() for _ in range(len(chunks) if is_last else min(len(chunks), _FAN_OUT))]
        pieces = []
        while batch:
            pieces.append(shards.split(partial(_deal, sizes, random.integers(2**63)), batch.pop(), len(sizes)))
        for pile, group, column in zip(dealt, groups, zip(*pieces)):
            pile.append(shards.join(partial(_shuffled, random.integers(2**63)), column, group[len(pile) % len(group)]))
    if is_last:
        return [block for (block,) in dealt]
    return [block for pile, group in zip(dealt, groups) for block in _mix(shards, pile, group.tolist(), random)]


def _deal(sizes: list[int], seed: Any, part: Part) -> list[Part]:
    """The rows at random, in proportion to `sizes`. Rounding favours none of the piles."""
    random, rows = np.random.default_rng(seed), length(*part)
    edges = np.cumsum(sizes[:-1]) / sum(sizes) * rows + random.uniform()
    return [tuple(x[pile] for x in part) for pile in np.split(random.permutation(rows), edges.astype(int))]


def _shuffled(seed: Any, *parts: Part) -> Part:
    part = _joined(*parts)
    order = np.random.default_rng(seed).permutation(length(*part))
    return tuple(x[order] for x in part)


def _joined(*parts: Part) -> Part:
    return tuple(map(concatenate, zip(*parts)))


def _measure(part: Part) -> tuple[int, int]:
    return length(*part), sum(x.data.nbytes + x.indices.nbytes if sparse.issparse(x) else x.nbytes for x in part)


def _cut(fraction: float, held: bool, table: Table) -> Table:
    edge = min(math.ceil(fraction * len(table)), len(table) - 1)
    return table.taking(table.rows[:edge] if held else table.rows[edge:])


def _read(views: Iterable[Callable[[Any], Any]], block: Any) -> Any:
    """A block as its views show it. Without rows it is false."""
    part = loaded(block)
    return length(*part) and functools.reduce(lambda seen, view: view(seen), views, part)


def _reduce(combine: Callable[[Any, Any], Any], results: Iterator[Any]) -> Any:
    results = (result for result in results if result is not None)
    return functools.reduce(combine, results, next(results, None))


def _round(outline: bytes, state: Any, views: Any, work: Any, span: Any, blocks: list[Any], seed: int) -> Any:
    """One replica's round, which is that `span` of the epoch: its rows and their summed loss, and its state."""
    from .replicas import run_replica

    random, edges = np.random.default_rng(seed), np.linspace(span[0], span[1], len(blocks) + 1).tolist()

    def run(objects: Any) -> tuple[Any, float]:
        rows, total, generator = 0, 0.0, Generator(int(random.integers(2**63)))
        for block, ends in zip(blocks, itertools.pairwise(edges)):
            if table := _read(views, block):
                for count, loss in work(Turn(objects, generator, *ends), table):
                    rows, total = rows + count, total + count * loss
        return rows, total

    return run_replica(outline, state, random, run)
