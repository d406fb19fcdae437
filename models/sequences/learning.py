"""Sentences and trees as examples for the shared supervised training, and the estimator that runs it."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import optim

from ..base import check_weights, host_generator, rules
from ..base.descent import Classes, Descent, Knobs
from ..base.predictors import Predictor, weigh_classes
from ..base.supervised import Epoch, Scored, Training
from .data import Corpus, ranges
from .forest import Forest
from .vectors import SOURCES, PretrainedTable, Table, align, words_and_vectors
from .words import look_up, make_vocabulary, spelling

Source = Corpus | Forest
"""Rows that come in batches. Row i has `sizes[i]` outputs, and these are numbered through all the rows."""

_AUTO_EPOCHS, _AUTO_STEPS, _MOST_AUTO_EPOCHS = 5, 1000, 200
_MAX_NORM = 5.0


def all_scores(forward: gd.Compiled, source: Source, classes: int, rows: np.ndarray | None = None) -> np.ndarray:
    """A score for each output and class. With `rows`, those of the other rows stay zero."""
    scores = np.zeros((source.sizes.sum(), classes))
    with gd.no_grad():
        for _, batch, places in source.batches(np.flatnonzero(source.sizes) if rows is None else rows):
            scores[places[places >= 0]] = forward(batch).numpy()[places >= 0]
    return scores


class Plan(NamedTuple):
    """The rows to train on, those held out, and each output's class and weight."""

    rows: np.ndarray
    held: np.ndarray | None
    codes: np.ndarray
    weights: np.ndarray


class Labelled(NamedTuple):
    """Examples whose outputs each have a class and a weight. With `judged`, only those outputs are scored."""

    source: Source
    codes: np.ndarray
    weights: np.ndarray
    classes: int
    batch_size: int
    judged: np.ndarray | None = None

    def epoch(
        self, step: gd.Compiled, rows: np.ndarray, knobs_at: Callable[[float], Knobs], generator: gd.random.Generator
    ) -> Epoch:
        size, done = min(self.batch_size, len(rows)), 0
        # One divisor for all steps, or a word would count for more in a batch of short sentences. Padding comes last.
        shares = np.append(self.weights * len(rows) / (size * self.weights[self._outputs(rows)].sum()), 0)
        shares, codes = shares.astype(np.float32), np.append(self.codes, 0)
        for count, batch, places in self.source.batches(rows, size, host_generator(generator)):
            loss = step(batch, codes[places], shares[places], knobs_at(done / len(rows))).item()
            done += count
            yield count, loss * size / count

    def scored(self, forward: gd.Compiled, rows: np.ndarray) -> Scored:
        outputs = self._outputs(rows)
        if self.judged is not None and self.weights[self.judged[rows]].any():
            outputs = self.judged[rows]
        return all_scores(forward, self.source, self.classes, rows)[outputs], self.codes[outputs], self.weights[outputs]

    def _outputs(self, rows: np.ndarray) -> np.ndarray:
        sizes = self.source.sizes
        return ranges((np.cumsum(sizes) - sizes)[rows], sizes[rows])


@dataclass(kw_only=True, repr=False, eq=False)
class WordModel(Predictor):
    """What the three estimators share. Each makes its network around a table of words, in `_make_network`."""

    embedding_dim: int = 64
    word_vectors: Any = None
    lowercase: bool = True
    min_count: int = 1
    dropout: float = 0.3
    word_dropout: float = 0.1
    class_weight: dict[Any, float] | str | None = None
    learning_rate: float = 0.01
    epochs: int | str = "auto"
    batch_size: int = 32
    calibrate: bool = True
    patience: int = 3

    _rules = {
        "embedding_dim": rules.integer(1),
        "word_vectors": rules.one_of(None) | SOURCES,
        "lowercase": rules.FLAG,
        "min_count": rules.integer(1),
        "word_dropout": rules.number(0, 1),
        "epochs": rules.AUTO | rules.integer(1),
        "calibrate": rules.FLAG,
    }

    @property
    def word_vectors_(self) -> dict[str, np.ndarray]:
        """The learned vector of each word of `vocabulary_`."""
        check_is_fitted(self)
        with gd.no_grad():
            vectors = self._table.vectors(gd.arange(1, len(self.vocabulary_) + 1)).numpy()
        return dict(zip(self.vocabulary_, vectors))

    def _build(self) -> None:
        words, size = len(self.vocabulary_), self.embedding_dim
        if hasattr(self, "pretrained_dim_"):
            fixed = words + 1, self.pretrained_dim_
            self._table: Any = PretrainedTable(self.n_trained_words_, size, fixed, self._generator)
        else:
            self._table = Table(words, size, self._generator)
        self._use(self._make_network(self._table), Classes(len(self.classes_)))

    def _describe(self, encoder: Any, prefix: str) -> dict[str, Any]:
        """A file holds `word_vectors` as a string or as one array, whatever form it was given in."""
        plain = copy.copy(self)
        if isinstance(self.word_vectors, os.PathLike):
            plain.word_vectors = os.fspath(self.word_vectors)
        elif not isinstance(self.word_vectors, str | None):
            plain.word_vectors = words_and_vectors(self.word_vectors)
        return super(WordModel, plain)._describe(encoder, prefix)

    def _state(self) -> dict[str, Any]:
        return {"network": self._network}

    def _learn_words(self, words: Iterable[str]) -> np.ndarray | None:
        """Make the vocabulary, and give any pretrained vectors of its words."""
        self.vocabulary_ = make_vocabulary(self._spellings(words), self.min_count)
        if not self.vocabulary_:
            raise ValueError(f"X has no words to learn from, or none that occurs min_count={self.min_count} times")
        if self.word_vectors is None:
            return None
        self.n_trained_words_ = len(self.vocabulary_)
        self.vocabulary_, pretrained = align(self.word_vectors, self.vocabulary_, self.lowercase)
        self.pretrained_dim_ = pretrained.shape[1]
        return pretrained

    def _word_ids(self, words: Iterable[str]) -> np.ndarray:
        return look_up(self._spellings(words), self.vocabulary_)

    def _spellings(self, words: Iterable[str]) -> Iterator[str]:
        lowercase = self._built_with["lowercase"]
        return (spelling(word, lowercase) for word in words)

    def _plan(self, sizes: np.ndarray, classes: np.ndarray, codes: np.ndarray, sample_weight: Any) -> Plan:
        """Row i has `sizes[i]` outputs. `codes` holds the class of each output, or -1 if it has none.

        Learn words from the plan's `rows` alone: those of other rows would keep their random vectors.
        """
        self.classes_ = classes
        owners, known = np.repeat(np.arange(len(sizes)), sizes), np.maximum(codes, 0)
        weights = weigh_classes(self, known, check_weights(sample_weight, len(sizes))[owners] * (codes >= 0))
        rows, held = self._hold_out(np.unique(owners[weights > 0]), known if (sizes == 1).all() else None)
        return Plan(rows, held, known, weights)

    def _fit(self, source: Source, plan: Plan, pretrained: np.ndarray | None, judged: np.ndarray | None = None) -> None:
        """Train a new network. `judged` names the output that `predict` reads for each row, if it has several."""
        self._build()
        if pretrained is not None:
            self._table.fixed.assign(pretrained)
        network, (rows, held, codes, weights) = self._network, plan
        descent = Descent(network, self._target, optim.Adam(network.parameters()), self._generator, max_norm=_MAX_NORM)
        examples = Labelled(source, codes, weights, len(self.classes_), int(self.batch_size))
        noise = float(self.dropout) or None, float(self.word_dropout) or None
        knobs = Knobs(float(self.learning_rate), dropout=noise[0], word_dropout=noise[1])
        step, epochs = gd.compile(descent.step), self._epochs(math.ceil(len(rows) / self.batch_size))
        training = Training(self, descent, step, self._forward, examples, knobs, "linear", epochs)
        if self.calibrate and held is None:
            softened = getattr(network, "softening", network.output)
            replace(training, examples=examples._replace(judged=judged)).run_with_trial(rows, softened)
        else:
            training.run(rows, held)

    def _epochs(self, steps: int) -> int:
        if self.epochs != "auto":
            return int(self.epochs)
        return min(max(_AUTO_EPOCHS, math.ceil(_AUTO_STEPS / steps)), _MOST_AUTO_EPOCHS)

    def _output_scores(self, source: Source) -> np.ndarray:
        return all_scores(self._forward, source, len(self.classes_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        tags.target_tags.required = True
        return tags
