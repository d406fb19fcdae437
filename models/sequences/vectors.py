"""The vectors of words: learned from nothing, or on top of pretrained ones."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn

from ..base import rules
from ..base.descent import QUIET, Noise
from .files import read_word_vectors
from .words import spelling

SOURCES = rules.Rule(
    "a path, a dict from words to vectors, a pair (words, vectors) or gensim's KeyedVectors",
    lambda x: (
        isinstance(x, str | os.PathLike | Mapping)
        or hasattr(x, "index_to_key")
        or (isinstance(x, tuple) and len(x) == 2)
    ),
)


class Vectors(nn.Embedding):
    """Row 0, for unknown words, stays zero. The others start small, since a rare word's stays near its start."""

    def __init__(self, rows: int, size: int, generator: gd.random.Generator) -> None:
        super().__init__(rows + 1, size, padding_idx=0, sparse=True, generator=generator)
        self.weight.assign(0.05 * self.weight.detach())

    def vectors(self, ids: gd.Tensor, noise: Noise = QUIET) -> gd.Tensor:
        return self(ids)


class PretrainedVectors(Vectors):
    """A word's vector is a learned map of its `fixed` one, plus for the first `rows` words a learned row.

    Tuning the pretrained vectors themselves would move the words of the training set away from all the others.
    """

    def __init__(self, rows: int, size: int, fixed: tuple[int, int], generator: gd.random.Generator) -> None:
        super().__init__(rows, size, generator)
        self.fixed = gd.Variable(gd.zeros(fixed, dtype=gd.float32), trainable=False)
        self.projection = nn.Linear(fixed[1], size, bias=False, generator=generator)

    def vectors(self, ids: gd.Tensor, noise: Noise = QUIET) -> gd.Tensor:
        # Without its learned row, a word looks like one that only the pretrained vectors know.
        learned = self(noise.words(gd.where(ids < self.num_embeddings, ids, 0)))
        return learned + self.projection(self.fixed[ids])


def words_and_vectors(source: Any) -> tuple[list[str], np.ndarray]:
    """Any of the `SOURCES`, as words and a float32 row for each."""
    if isinstance(source, str | os.PathLike):
        return read_word_vectors(source)
    if isinstance(source, Mapping):
        source = source.keys(), list(source.values())
    words, vectors = (source.index_to_key, source.vectors) if hasattr(source, "index_to_key") else source
    words = [str(word) for word in words]
    try:
        vectors = np.asarray(vectors, np.float32)
    except (TypeError, ValueError):
        raise ValueError("word_vectors must hold vectors of numbers, all of one size") from None
    if vectors.ndim != 2 or len(vectors) != len(words):
        raise ValueError(f"word_vectors needs a vector for each of its {len(words)} words, not shape {vectors.shape}")
    if not (is_finite := np.isfinite(vectors).all(1)).all():
        raise ValueError(f"word_vectors has NaN or infinity for {words[is_finite.argmin()]!r}")
    return words, vectors


def align(source: Any, vocabulary: dict[str, int], lowercase: bool) -> tuple[dict[str, int], np.ndarray]:
    """`vocabulary` followed by the other words of `source`, and their vectors, scaled to a typical length of 1."""
    words, vectors = words_and_vectors(source)
    found: dict[str, int] = {}
    for i, word in enumerate(words):
        key = spelling(word, lowercase)
        if key not in found or key == word != words[found[key]]:  # "the" wins over "The", else the first
            found[key] = i
    found.pop("", None)
    if vocabulary.keys().isdisjoint(found):
        raise ValueError(
            f"word_vectors has words such as {words[:3]}, but none of those in X, such as {list(vocabulary)[:3]}"
        )
    vocabulary = {word: row for row, word in enumerate(vocabulary | found, start=1)}
    table = np.zeros((len(vocabulary) + 1, vectors.shape[1]), np.float32)
    table[[vocabulary[word] for word in found]] = vectors[list(found.values())]
    table /= np.sqrt(np.einsum("ij,ij", table, table, dtype=np.float64) / len(found)) or 1
    return vocabulary, table
