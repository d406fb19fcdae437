"""WordModel: the arguments, the vocabulary and the course of a fit, for all three estimators."""

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import check_weights, find_classes, hold_out, rules, weigh_classes
from ..base.descent import Classes
from ..base.labels import refuse_missing
from ..base.predictors import Predictor
from ..base.validation import is_validated, prefixed
from .forest import Forest
from .learning import Examples, all_scores, training_for
from .trees import Tree
from .vectors import SOURCES, PretrainedVectors, Vectors, align, words_and_vectors
from .words import look_up, make_vocabulary, spelling


class Targets(NamedTuple):
    """Row i has `sizes[i]` outputs. Those at `places`, counted through all the rows, have the `labels`."""

    sizes: np.ndarray
    labels: np.ndarray
    places: Any = slice(None)


@dataclass(kw_only=True, repr=False, eq=False)
class WordModel(Predictor):
    """What the three estimators share. Each has `_read`, `_targets`, `_source` and `_make_network`.

    Parameters
    ----------
    embedding_dim : int
        The size of a word's vector.
    word_vectors : path, dict, tuple or KeyedVectors
        Pretrained vectors: a text file, a dict from words to vectors, a pair (words, vectors), or gensim's class.
    lowercase : bool
        Whether words are looked up in lower case.
    min_count : int
        How often a word must occur to get a vector. Rarer words are unknown.
    dropout : float
        The chance that a step drops a unit, before each recurrent or recursive layer and before the output layer.
    word_dropout : float
        The chance that a step treats a word, a pair of words or an affix as unknown.
    class_weight : dict or "balanced"
        A weight for each label. It counts for each labelled text, token or phrase, times the weight of its row.
    learning_rate : float
        Adam's first rate, which falls linearly to 0.
    epochs : int or "auto"
        The number of passes over the rows. "auto" takes 5, or with few rows more, until the loss has vanished.
    calibrate : bool
        Whether to soften the probabilities by as much as a trial on held-out rows shows them to be too sure. The
        predictions stay the same. False saves the time of the trial, and there is none with `early_stopping`.

    Attributes
    ----------
    classes_
    vocabulary_ : dict
        The number of each known word, from 1 on. Unknown words share the number 0.
    word_vectors_ : dict
        The learned vector of each word of `vocabulary_`.
    n_trained_words_ : int
        With `word_vectors`, how many of the words occurred in training. They come first.
    pretrained_dim_ : int
        With `word_vectors`, their size.
    """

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

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Learn a vocabulary and a new model.

        Parameters
        ----------
        X, y : list, array or Series
            The rows and their targets, as the class describes them.
        sample_weight : array-like
            A weight for each row.
        X_val, y_val, sample_weight_val : list, array or Series
            Validation rows, whose loss is recorded after each epoch. With `early_stopping` they replace held-out rows.
            Their words are not learned, and labels that `y` lacks do not count.
        """
        with self._fitting():
            data = self._read(X, fresh=True)
            targets = self._targets(data, y, fresh=True)
            self.classes_ = find_classes(targets.labels)
            codes, weights, rows = self._weighed(targets, sample_weight, complete=True)
            has_own, held = is_validated(X_val, y_val, sample_weight_val, needs_y=False), None
            if self.early_stopping and not has_own:
                classes = codes[rows] if (targets.sizes == 1).all() else None
                rows, held = hold_out(rows, self.validation_fraction, self._generator, classes)
            # Only these rows give words: those of others would keep their random vectors.
            self._start([data[i].words() if isinstance(data[i], Tree) else data[i] for i in rows])
            examples = self._examples(data, codes, weights, rows)
            validation = None if held is None else examples.taking(held)
            if has_own:
                validation = self._validation(X_val, y_val, sample_weight_val)
            training = training_for(self, examples, validation)
            if self.calibrate and not self.early_stopping:  # for the outputs that `predict` reads
                training = replace(training, examples=replace(examples, roots_only=True))
                training.run_with_trial(getattr(self._network, "softening", self._network.output))
            else:
                training.run()
        return self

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
            self._table: Any = PretrainedVectors(self.n_trained_words_, size, fixed, self._generator)
        else:
            self._table = Vectors(words, size, self._generator)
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

    def _learn_features(self, sentences: list[list[str]]) -> None:
        """Find what the network sees of a token beside its word."""

    def _start(self, sentences: list[list[str]]) -> None:
        """Make the vocabulary and a new network."""
        spellings = (spelling(word, self.lowercase) for word in chain(*sentences))
        self.vocabulary_ = make_vocabulary(spellings, self.min_count)
        if not self.vocabulary_:
            raise ValueError(f"X has no words to learn from, or none that occurs min_count={self.min_count} times")
        if self.word_vectors is not None:
            self.n_trained_words_ = len(self.vocabulary_)
            self.vocabulary_, pretrained = align(self.word_vectors, self.vocabulary_, self.lowercase)
            self.pretrained_dim_ = pretrained.shape[1]
        self._learn_features(sentences)
        self._build()
        if self.word_vectors is not None:
            self._table.fixed.assign(pretrained)

    def _word_ids(self, words: Iterable[str]) -> np.ndarray:
        lowercase = self._built_with["lowercase"]
        return look_up((spelling(word, lowercase) for word in words), self.vocabulary_)

    def _weighed(self, targets: Targets, sample_weight: Any, complete: bool) -> tuple[np.ndarray, ...]:
        """The class and the weight of each output, and the rows that count. Without a known label the weight is 0."""
        refuse_missing(targets.labels)
        owners = np.repeat(np.arange(len(targets.sizes)), targets.sizes)
        known, codes = {label: code for code, label in enumerate(self.classes_.tolist())}, np.full(len(owners), -1)
        codes[targets.places] = [known.get(label, -1) for label in targets.labels.tolist()]
        weights, codes = check_weights(sample_weight, len(targets.sizes))[owners] * (codes >= 0), codes.clip(0)
        weights = weigh_classes(self, codes, weights, complete)
        return codes, weights, np.unique(owners[weights > 0])

    def _examples(self, data: list[Any], codes: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> Examples:
        source = self._source(data, codes)
        return Examples(source, codes, weights, rows, int(self.batch_size), classes=len(self.classes_))

    def _validation(self, X: Any, y: Any, sample_weight: Any) -> Examples:
        with prefixed("in the validation rows"):
            data = self._read(X)
            codes, weights, rows = self._weighed(self._targets(data, y), sample_weight, complete=False)
            if not len(rows):
                raise ValueError(f"none has one of the labels of y, such as {self.classes_[:3].tolist()}")
        return self._examples(data, codes, weights, rows)

    def _scores(self, X: Any) -> np.ndarray:
        """Those of each text, token or tree."""
        check_is_fitted(self)
        scores = all_scores(self._forward, source := self._source(self._read(X)), len(self.classes_))
        return scores[source.roots] if isinstance(source, Forest) else scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        tags.target_tags.required = True
        return tags
