"""Many trees at once: their nodes in rounds of equal width, so that one loop serves trees of every shape."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import graphdl as gd

from ..base import bucket
from .data import cut, ranges
from .trees import Tree

State = tuple[gd.Tensor, ...]

_WIDE, _NARROW = 16, 2
_TREES_A_PREDICTION = 32


class Schedule(NamedTuple):
    """The work of one batch. Nodes are numbered with the leaves first, and then round by round."""

    words: Any  # (leaves,)
    children: Any  # (capacity, width, 2): the two nodes that each node of each round joins
    rounds: Any  # how many of the rounds are in use


class Forest:
    """Trees made binary, as arrays with one entry a node. A tree's nodes lie together, and its root is the last.

    A node with more than two children joins them from the left. One with a single child is that child, and the
    outer label wins. A tree without words is one unknown word.
    `look_up` gives the ids of a list of words. Without it there are only the `labels`, `roots` and `sizes`.
    """

    def __init__(self, trees: Sequence[Tree], look_up: Callable[[list[str]], Any] | None = None) -> None:
        self._words: list[str] = []
        self.labels: list[Any] = []
        self._nodes: list[tuple[int, int, int]] = []  # left child, right child and height; for a leaf its word, twice
        roots = [self._add_tree(tree) for tree in trees]
        self.roots = np.array(roots, np.int64)
        self.sizes = np.diff(self.roots, prepend=-1)
        nodes = np.array(self._nodes, np.int64).reshape(-1, 3)
        self._children, self._heights = nodes[:, :2], nodes[:, 2]
        self._ids = np.asarray(look_up(self._words) if look_up else (), np.int64)
        del self._nodes

    def _add_tree(self, tree: Tree) -> int:
        stack: list[int | None] = []  # None stands for a phrase without words
        for item in tree.walk():
            if isinstance(item, str):
                stack.append(self._add_leaf(item))
                continue
            start, node = len(stack) - len(item.children), None
            for child in stack[start:]:
                node = child if node is None else node if child is None else self._add_node(node, child)
            if node is None and item is tree:
                node = self._add_leaf("")
            if node is not None and item.label is not None:
                self.labels[node] = item.label
            stack[start:] = [node]
        return len(self._nodes) - 1

    def _add_leaf(self, word: str) -> int:
        self._words.append(word)
        return self._add_node(len(self._words) - 1, len(self._words) - 1, 0)

    def _add_node(self, left: int, right: int, height: int | None = None) -> int:
        height = 1 + max(self._nodes[left][2], self._nodes[right][2]) if height is None else height
        self._nodes.append((left, right, height))
        self.labels.append(None)
        return len(self._nodes) - 1

    def batches(
        self, rows: np.ndarray, batch_size: int | None = None, shuffler: np.random.Generator | None = None
    ) -> Iterator[tuple[int, Schedule, np.ndarray]]:
        """For each batch of the trees `rows`: their number, and what `schedule` gives."""
        for chosen in cut(rows if shuffler is None else shuffler.permutation(rows), batch_size or _TREES_A_PREDICTION):
            yield len(chosen), *self.schedule(chosen)

    def schedule(self, rows: np.ndarray) -> tuple[Schedule, np.ndarray]:
        """The rounds for these trees, and for each node of the schedule its place in the forest, or -1 for padding."""
        sizes = self.sizes[rows]
        starts = self.roots[rows] + 1 - sizes
        nodes = ranges(starts, sizes)
        heights = self._heights[nodes]
        order, counts = np.argsort(heights, kind="stable"), np.bincount(heights)
        leaves, branches, levels = order[: counts[0]], order[counts[0] :], counts[1:]
        # Nodes of one height are independent. Wide rounds pay only if they are mostly full.
        width = _WIDE if len(branches) > _WIDE // 2 * len(levels) else _NARROW
        rounds = -(-levels // width)
        capacity = bucket(max(int(rounds.sum()) * width, len(leaves)), least=32)

        numbers = np.empty(len(nodes), np.int64)
        numbers[leaves] = np.arange(len(leaves))
        numbers[branches] = capacity + ranges((np.cumsum(rounds) - rounds) * width, levels)
        shifts = np.repeat(np.cumsum(sizes) - sizes - starts, sizes)[branches, None]
        words, children = np.zeros(capacity, np.int64), np.zeros((capacity, 2), np.int64)
        words[: len(leaves)] = self._ids[self._children[nodes[leaves], 0]]
        children[numbers[branches] - capacity] = numbers[self._children[nodes[branches]] + shifts]
        places = np.full(2 * capacity, -1)
        places[numbers] = nodes
        return Schedule(words, children.reshape(-1, width, 2), np.asarray(rounds.sum())), places


def fold(combine: Callable[..., State], leaves: State, schedule: Schedule, weights: Sequence[gd.Tensor]) -> State:
    """The state of every node, where a phrase's is `combine(left, right, *weights)` and acts on rows.

    A state is a tuple of (nodes, size) tensors. Compiled, time and memory are linear in the number of nodes.
    """
    parts = len(leaves)

    def join(pairs: gd.Tensor, weights: Sequence[gd.Tensor]) -> gd.Tensor:
        left, right = (tuple(gd.split(pairs[:, side], parts, 1)) for side in (0, 1))
        return gd.concat(combine(left, right, *weights), 1)

    table = _fill(gd.concat(leaves, 1), schedule.children, schedule.rounds, *weights, join=join)
    return tuple(gd.split(table, parts, 1))


def _targets(leaves: gd.Tensor, children: gd.Tensor) -> gd.Tensor:
    return len(leaves) + gd.arange(children.size // 2).reshape(children.shape[:2])


def _drain(g: gd.Tensor, table: gd.Tensor, *inputs: gd.Tensor, join: Callable[..., gd.Tensor]) -> list[Any]:
    """The rounds in reverse. The gradient of a plain loop would keep a copy of the table for every round.

    No copy is needed, since each row is written once: the finished table holds what every round read.
    """
    leaves, children, rounds, *weights = inputs
    pull_back = gd.grad(lambda pairs, weights, seed: gd.sum(join(pairs, weights) * seed), (0, 1))

    def one_round(carry: Any, item: tuple[gd.Tensor, gd.Tensor]) -> tuple[Any, None]:
        (g, totals), (sources, targets) = carry, item
        to_pairs, to_weights = pull_back(table[sources], weights, g[targets])
        return (g.at[sources].add(to_pairs), [a + b for a, b in zip(totals, to_weights)]), None

    start = g, [gd.zeros_like(w) for w in weights]
    (g, totals), _ = gd.scan(one_round, start, (children, _targets(leaves, children)), rounds, reverse=True)
    return [g[: len(leaves)], None, None, *totals]


@gd.custom_gradient(_drain)
def _fill(*inputs: gd.Tensor, join: Callable[..., gd.Tensor]) -> gd.Tensor:
    leaves, children, rounds, *weights = inputs

    def one_round(table: gd.Tensor, item: tuple[gd.Tensor, gd.Tensor]) -> tuple[gd.Tensor, None]:
        sources, targets = item
        return table.at[targets].set(join(table[sources], weights)), None

    start = gd.pad(leaves, ((0, children.size // 2), (0, 0)))
    return gd.scan(one_round, start, (children, _targets(leaves, children)), rounds)[0]
