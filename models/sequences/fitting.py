"""WordModel: how the text, tagging and tree estimators are fitted and applied."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn

from ..base import EarlyStopping, Estimator, check_weights, class_weights, hold_out, host_generator, rules
from .corpus import Corpus, spans
from .forest import Forest
from .networks import Learner, Noise
from .words import look_up, make_vocabulary, spelling

Examples = Corpus | Forest
"""Rows that come in batches. Row i has `sizes[i]` outputs, and these are numbered through all the rows."""

_AUTO_EPOCHS, _AUTO_STEPS, _MOST_AUTO_EPOCHS = 5, 1000, 200


class Plan(NamedTuple):
    """The rows to train on, those held out, and each output's class and weight."""

    rows: np.ndarray
    held: np.ndarray | None
    codes: np.ndarray
    weights: np.ndarray


@dataclass(kw_only=True, repr=False, eq=False)
class WordModel(Estimator, ABC):
    """The arguments and methods that the three estimators share."""

    embedding_dim: int = 64
    lowercase: bool = True
    min_count: int = 1
    dropout: float = 0.3
    word_dropout: float = 0.1
    class_weight: dict[Any, float] | str | None = None
    learning_rate: float = 0.01
    epochs: int | str = "auto"
    batch_size: int = 32
    early_stopping: bool = False
    validation_fraction: float = 0.1
    patience: int = 3
    tol: float = 1e-4
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "embedding_dim": rules.integer(1),
        "lowercase": rules.FLAG,
        "min_count": rules.integer(1),
        "word_dropout": rules.number(0, 1),
        "epochs": rules.one_of("auto") | rules.integer(1),
    }

    @abstractmethod
    def _make_network(self) -> nn.Module:
        """A module from a batch to the scores of its outputs."""

    def _build(self) -> None:
        self._network = self._make_network()
        self._forward = gd.compile(self._network.forward)

    def _state(self) -> dict[str, Any]:
        return {"network": self._network}

    def _learn_words(self, words: Iterable[str]) -> None:
        self.vocabulary_ = make_vocabulary(self._spellings(words), self.min_count)
        if not self.vocabulary_:
            raise ValueError(f"X has no words to learn from, or none that occurs min_count={self.min_count} times")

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
        weights = check_weights(sample_weight, len(sizes))[owners] * (codes >= 0)
        weights *= class_weights(self.class_weight, classes, known, weights)[known]
        if len(np.unique(known[weights > 0])) < 2:
            raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")
        rows, held = np.unique(owners[weights > 0]), None
        if self.early_stopping:
            groups = known[rows] if (sizes == 1).all() else None
            rows, held = hold_out(rows, self.validation_fraction, self._generator, groups)
        return Plan(rows, held, known, weights)

    def _fit(self, examples: Examples, plan: Plan) -> None:
        self._build()
        (rows, held, codes, weights), stopping = plan, None
        if held is not None:
            stopping = EarlyStopping(lambda: self._mean_loss(examples, held, codes, weights), self.patience, self.tol)
        learner = Learner(self._network, Noise(float(self.dropout), float(self.word_dropout), self._generator))
        step, batch_size = gd.compile(learner.step), min(int(self.batch_size), len(rows))
        epochs = self._epochs(math.ceil(len(rows) / batch_size))
        # One divisor for all steps, or a word would count for more in a batch of short sentences. Padding comes last.
        shares = np.append(weights * len(rows) / (batch_size * weights[_outputs(examples, rows)].sum()), 0)
        shares, codes = shares.astype(np.float32), np.append(codes, 0)

        def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
            done = epoch * len(rows)
            for count, batch, places in examples.batches(rows, batch_size, host_generator(self._generator)):
                rate = float(self.learning_rate) * (1 - done / (epochs * len(rows)))
                loss = step(batch, codes[places], shares[places], rate).item()
                done += count
                yield count, loss * batch_size / count

        self._train(run_epoch, epochs=epochs, rows=len(rows), stopping=stopping)

    def _epochs(self, steps: int) -> int:
        if self.epochs != "auto":
            return int(self.epochs)
        return min(max(_AUTO_EPOCHS, math.ceil(_AUTO_STEPS / steps)), _MOST_AUTO_EPOCHS)

    def _mean_loss(self, examples: Examples, rows: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> float:
        outputs = _outputs(examples, rows)
        losses = nn.cross_entropy(self._scores(examples, rows)[outputs], codes[outputs], reduction="none")
        return float(np.average(losses.numpy(), weights=weights[outputs]))

    def _scores(self, examples: Examples, rows: np.ndarray | None = None) -> np.ndarray:
        """A score for each output and class. With `rows`, those of the other rows stay zero."""
        scores = np.zeros((examples.sizes.sum(), len(self.classes_)))
        with gd.no_grad():
            for _, batch, places in examples.batches(np.flatnonzero(examples.sizes) if rows is None else rows):
                scores[places[places >= 0]] = self._forward(batch).numpy()[places >= 0]
        return scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags


class RowClassifier(WordModel):
    """A model that gives each row one class."""

    @abstractmethod
    def _row_scores(self, X: Any) -> np.ndarray: ...

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        check_is_fitted(self)
        return self.classes_[self._row_scores(X).argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        check_is_fitted(self)
        return gd.softmax(self._row_scores(X), 1).numpy()


def _outputs(examples: Examples, rows: np.ndarray) -> np.ndarray:
    return spans((np.cumsum(examples.sizes) - examples.sizes)[rows], examples.sizes[rows])
