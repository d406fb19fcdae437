"""The networks of the three estimators. Model files keep the names of their attributes."""

import math
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from ..base.descent import QUIET, Noise
from .crf import CRF
from .data import Padded
from .forest import Schedule, fold
from .vectors import Vectors

LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


class Encoder(nn.Module):
    """A vector for each token: the sum of those of its word and its features, through any bidirectional layers."""

    def __init__(self, words: Vectors, features: int, kind: str, sizes: Any, generator: Generator) -> None:
        self.words, self.features = words, Vectors(features, words.embedding_dim, generator)
        self.layers, self.width = nn.ModuleList(), words.embedding_dim
        for size in np.atleast_1d(sizes).tolist():
            self.layers.append(LAYERS[kind](self.width, size, bidirectional=True, generator=generator))
            self.width = 2 * size

    def forward(self, batch: Padded, noise: Noise) -> gd.Tensor:
        """A token's first id is its word, and any others are its features, such as affixes."""
        x = self.words.vectors(batch.ids[..., 0], noise)
        if batch.ids.shape[-1] > 1:
            x = x + gd.sum(self.features(batch.ids[..., 1:]), 2)
        for layer in self.layers:
            x, _ = layer(noise.units(x), lengths=batch.lengths, gaps=batch.gaps)
        return x


class TextNetwork(nn.Module):
    """Scores for each text, from the mean and the maximum of its tokens' vectors."""

    def __init__(self, encoder: Encoder, classes: int, generator: Generator) -> None:
        self.encoder = encoder
        self.output = nn.Linear(2 * self.encoder.width, classes, generator=generator)

    def forward(self, batch: Padded, noise: Noise = QUIET) -> gd.Tensor:
        ids = noise.words(batch.ids)
        x = self.encoder(batch._replace(ids=ids), noise)
        # In a sequence an unknown word has a place; in a bag it says nothing.
        counted = ~_padding(batch) if len(self.encoder.layers) else gd.any(ids != 0, 2)
        counts = gd.sum(gd.astype(counted, x.dtype), 0)[:, None]
        largest = gd.where(counts > 0, gd.max(gd.where(counted[..., None], x, -math.inf), 0), 0)
        return self.output(noise.units(gd.concat([gd.sum(x, 0) / gd.maximum(counts, 1), largest], 1)))


class TaggerNetwork(nn.Module):
    """Scores for each token."""

    def __init__(self, encoder: Encoder, classes: int, generator: Generator) -> None:
        self.encoder = encoder
        self.output = nn.Linear(self.encoder.width, classes, generator=generator)

    def forward(self, batch: Padded, noise: Noise = QUIET) -> gd.Tensor:
        return self.output(noise.units(self.encoder(batch._replace(ids=noise.words(batch.ids)), noise)))

    def best_tags(self, batch: Padded) -> gd.Tensor:
        return gd.argmax(self(batch), -1, keepdims=True)


class CRFNetwork(TaggerNetwork):
    """A tagger whose scores are those of a CRF. They are given the tags before, if the batch has tags."""

    def __init__(self, encoder: Encoder, allowed: np.ndarray, generator: Generator) -> None:
        super().__init__(encoder, len(allowed) - 1, generator)
        self.crf, self.softening = CRF(allowed), Factor()

    def forward(self, batch: Padded, noise: Noise = QUIET) -> gd.Tensor:
        scores = super().forward(batch, noise)
        if batch.tags is not None:
            return self.crf.conditionals(scores, batch.gaps, batch.tags)
        return self.softening.factor * self.crf.marginals(scores, _padding(batch))

    def best_tags(self, batch: Padded) -> gd.Tensor:
        return self.crf.best_path(super().forward(batch), _padding(batch))[..., None]


class Factor(nn.Module):
    """What calibration shrinks in a CRF. To shrink its output layer would change the best path."""

    def __init__(self) -> None:
        self.factor = gd.Variable(np.float32(1))


def _padding(batch: Padded) -> gd.Tensor:
    return gd.arange(len(batch.ids))[:, None] >= batch.lengths


class TreeNetwork(nn.Module):
    """Scores for each node of a schedule, from a Tree-LSTM."""

    def __init__(self, words: Vectors, size: int, classes: int, generator: Generator) -> None:
        self.words = words
        self.cell = nn.TreeLSTMCell(words.embedding_dim, size, generator=generator)
        self.output = nn.Linear(size, classes, generator=generator)

    def forward(self, batch: Schedule, noise: Noise = QUIET) -> gd.Tensor:
        leaves = self.cell.leaf(noise.units(self.words.vectors(noise.words(batch.words), noise)))
        h, _ = fold(self.cell.combine, leaves, batch, self.cell.branch_weights())
        return self.output(noise.units(h))
