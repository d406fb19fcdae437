"""The networks of the three estimators. Model files keep the names of their attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import graphdl as gd
from graphdl import nn

from ..base.descent import QUIET, Noise
from .data import Padded
from .forest import Schedule, fold

LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


def _table(words: int, size: int, generator: gd.random.Generator) -> nn.Embedding:
    """Row 0, for unknown words, stays zero. The others start small, since a rare word's stays near its start."""
    table = nn.Embedding(words + 1, size, padding_idx=0, sparse=True, generator=generator)
    table.weight.assign(0.05 * table.weight.detach())
    return table


class Sizes(NamedTuple):
    words: int
    features: int  # such as affixes
    embedding: int
    layers: Sequence[int]
    classes: int


class Encoder(nn.Module):
    """A vector for each token: the sum of those of its word and its features, through any bidirectional layers."""

    def __init__(self, kind: str, sizes: Sizes, generator: gd.random.Generator) -> None:
        self.words, self.features = (_table(rows, sizes.embedding, generator) for rows in (sizes.words, sizes.features))
        self.layers, self.width = nn.ModuleList(), sizes.embedding
        for size in sizes.layers:
            self.layers.append(LAYERS[kind](self.width, size, bidirectional=True, generator=generator))
            self.width = 2 * size

    def forward(self, batch: Padded, noise: Noise) -> gd.Tensor:
        """A token's first id is its word, and any others are its features."""
        ids, lengths, gaps = batch
        x = self.words(ids[..., 0])
        if ids.shape[-1] > 1:
            x = x + gd.sum(self.features(ids[..., 1:]), 2)
        for layer in self.layers:
            x, _ = layer(noise.units(x), lengths=lengths, gaps=gaps)
        return x


class TextNetwork(nn.Module):
    """Scores for each text, from the mean and the maximum of its tokens' vectors."""

    def __init__(self, kind: str, sizes: Sizes, generator: gd.random.Generator) -> None:
        self.encoder = Encoder(kind, sizes, generator)
        self.output = nn.Linear(2 * self.encoder.width, sizes.classes, generator=generator)

    def forward(self, batch: Padded, noise: Noise = QUIET) -> gd.Tensor:
        ids = noise.words(batch.ids)
        x = self.encoder(batch._replace(ids=ids), noise)
        # In a sequence an unknown word has a place; in a bag it says nothing.
        counted = gd.arange(len(ids))[:, None] < batch.lengths if len(self.encoder.layers) else gd.any(ids != 0, 2)
        counts = gd.sum(gd.astype(counted, x.dtype), 0)[:, None]
        largest = gd.where(counts > 0, gd.max(gd.where(counted[..., None], x, -math.inf), 0), 0)
        return self.output(noise.units(gd.concat([gd.sum(x, 0) / gd.maximum(counts, 1), largest], 1)))


class TaggerNetwork(nn.Module):
    """Scores for each token."""

    def __init__(self, kind: str, sizes: Sizes, generator: gd.random.Generator) -> None:
        self.encoder = Encoder(kind, sizes, generator)
        self.output = nn.Linear(self.encoder.width, sizes.classes, generator=generator)

    def forward(self, batch: Padded, noise: Noise = QUIET) -> gd.Tensor:
        return self.output(noise.units(self.encoder(batch._replace(ids=noise.words(batch.ids)), noise)))


class TreeNetwork(nn.Module):
    """Scores for each node of a schedule, from a Tree-LSTM."""

    def __init__(self, words: int, embedding_dim: int, size: int, classes: int, generator: Any) -> None:
        self.words = _table(words, embedding_dim, generator)
        self.cell = nn.TreeLSTMCell(embedding_dim, size, generator=generator)
        self.output = nn.Linear(size, classes, generator=generator)

    def forward(self, batch: Schedule, noise: Noise = QUIET) -> gd.Tensor:
        leaves = self.cell.leaf(noise.units(self.words(noise.words(batch.words))))
        h, _ = fold(self.cell.combine, leaves, batch, self.cell.branch_weights())
        return self.output(noise.units(h))
