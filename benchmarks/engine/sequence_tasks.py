"""The sizes and data that every contender in `sequences.py` shares. The two models are those of DyNet's benchmark."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphdl.models.datasets import load_ewt, load_sst
from graphdl.models.sequences import Tree

EMBEDDING, LSTM_UNITS, MLP_UNITS, TREE_UNITS, SENTIMENTS = 128, 50, 32, 128, 5
RARE = 5

Step = Callable[[np.ndarray], float]
"""Trains on the examples with these numbers, and gives their summed loss."""


class Tagging(NamedTuple):
    """A BiLSTM, then a tanh layer and scores without biases. Rare words share row 0."""

    sentences: list[list[int]]
    tags: list[list[int]]
    words: int
    classes: int


class Sentiment(NamedTuple):
    """A binary Tree-LSTM with a loss at every node."""

    trees: list[Tree]
    vocabulary: dict[str, int]


def tagging(count: int) -> Tagging:
    sentences, tags = load_ewt()[0]
    counts = Counter(word for sentence in sentences for word in sentence)
    rows = {word: row for row, word in enumerate((word for word in counts if counts[word] > RARE), start=1)}
    classes, chosen = sorted({tag for row in tags for tag in row}), _sample(len(sentences), count)
    ids = [[rows.get(word, 0) for word in sentences[i]] for i in chosen]
    return Tagging(ids, [list(map(classes.index, tags[i])) for i in chosen], len(rows) + 1, len(classes))


def sentiment(count: int) -> Sentiment:
    trees, _ = load_sst()[0]
    words = sorted({word for tree in trees for word in tree.words()})
    return Sentiment([trees[i] for i in _sample(len(trees), count)], {word: row for row, word in enumerate(words)})


def _sample(rows: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:count]
