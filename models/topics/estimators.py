"""ReplicatedSoftmax and OverReplicatedSoftmax."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import make_generator, map_rows, rules
from . import sampling
from .batches import MAX_BATCH_WORDS
from .chains import Annealer
from .counts import check_lengths
from .energy import Parameters, numbered_states
from .fitting import AUTO, Trainable
from .partition import MAX_EXACT_UNITS, AnnealedPartition, ExactPartition

_CHEAP_TABLE = 1 << 27
_TYPICAL_LENGTHS = (16, 512)
_BOUND_UPDATES = 20
_SCORE_BLOCK = 128


@dataclass(kw_only=True, repr=False, eq=False)
class TopicModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Trainable):
    """What a fitted model of either kind can do."""

    likelihood: str = "auto"
    ais_steps: int = 1000
    ais_chains: int = 64

    _rules = {
        "likelihood": rules.one_of("auto", "exact", "ais", "ais_per_length"),
        "ais_steps": rules.integer(1),
        "ais_chains": rules.integer(1),
    }

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, as float32."""
        self._check_ready()
        counts, lengths = self._counts(X)
        return map_rows(self._features, counts, lengths, self._extra(lengths), *self._inference(len(lengths)))

    def score_samples(self, X: Any) -> np.ndarray:
        """For each document, the log-probability of one ordering of its words, given their number."""
        self._check_ready()
        return self._log_probabilities(*self._counts(X))

    def perplexity(self, X: Any, average: str = "document") -> float:
        """exp of minus the log-probability of a word, averaged within each "document" first or over the "corpus"."""
        return float(np.exp(-self._mean_log_probability(X, average)))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the logarithm of `perplexity(X)`, so that higher is better."""
        return self._mean_log_probability(X, "document")

    def log_partition(self, lengths: Any) -> np.ndarray:
        """log Z for documents of each length."""
        self._check_ready()
        lengths = check_lengths(lengths, 2**53)
        totals, positions = np.unique(lengths + self._extra(lengths), return_inverse=True)
        partition = self._partition()
        if self.likelihood != "ais_per_length":
            return partition(totals)[positions]
        runs = [self._annealed_alone(int(total)) for total in check_lengths(totals, MAX_BATCH_WORDS)]
        return np.maximum(runs, partition.from_modes(totals))[positions]

    def sample(self, lengths: Any, *, steps: int = 200, random_state: Any = None) -> sparse.csr_array:
        """The counts of one new document for each of `lengths`. Unless the likelihood is exact, each takes `steps`."""
        self._check_ready()
        rules.check("steps", steps, rules.integer(1))
        rules.check("random_state", random_state, rules.COMMON["random_state"])
        lengths, generator = check_lengths(lengths, MAX_BATCH_WORDS), make_generator(random_state)
        totals = lengths + self._extra(lengths)
        if self._is_exact():
            states = sampling.exact_states(self._partition(), totals, generator)
        else:
            states = sampling.annealed_states(self._annealer(generator), totals, steps)
        return sampling.documents(self._parameters(), states, lengths, generator)

    def top_words(self, vocabulary: Any = None, n_words: int = 10, *, off: bool = False) -> np.ndarray:
        """For each unit, the words that gain most when it is on; or, with `off`, when it is off.

        `vocabulary` is `vectorizer.get_feature_names_out()`. Without it, words are column names or numbers.
        """
        check_is_fitted(self)
        rules.check("n_words", n_words, rules.integer(1))
        if vocabulary is None:
            vocabulary = getattr(self, "feature_names_in_", np.arange(self.n_features_in_))
        if (names := np.asarray(vocabulary)).shape != (self.n_features_in_,):
            raise ValueError(
                f"vocabulary must list the {self.n_features_in_} words in the order of the columns, "
                "as vectorizer.get_feature_names_out() does"
            )
        return names[gd.argsort(self._learner.weights.detach().T, 1, descending=not off)[:, :n_words].numpy()]

    @property
    def components_(self) -> np.ndarray:
        """The weights, with a row for each unit."""
        return self._parameters().weights.numpy().T

    @property
    def intercept_visible_(self) -> np.ndarray:
        return self._parameters().word_bias.numpy()

    @property
    def intercept_hidden_(self) -> np.ndarray:
        """The hidden biases for each word of a document."""
        return self._parameters().hidden_bias.numpy()

    @property
    def _n_features_out(self) -> int:
        return len(self._learner.hidden_shift)

    def _check_ready(self) -> None:
        check_is_fitted(self)
        self._check_arguments()  # some of them may be set after fitting

    def _parameters(self) -> Parameters:
        check_is_fitted(self)
        return self._learner.current(gd.float64)

    def _inference(self, rows: int) -> list[np.ndarray]:
        """Further arguments of `Learner.features`."""
        return []

    def _is_exact(self) -> bool:
        units = self._n_features_out
        cheap = units <= MAX_EXACT_UNITS and max(self.n_features_in_, 1024) << units <= _CHEAP_TABLE
        return self.likelihood == "exact" or (self.likelihood == "auto" and cheap)

    def _evaluation_generator(self) -> gd.random.Generator:
        """The same stream until the model trains on, so that scores repeat and leave training as it would be."""
        return gd.random.Generator(int(self._generator.state.item()))

    def _annealer(self, generator: gd.random.Generator) -> Annealer:
        length = np.array([round(self._mean_length())])
        typical = np.clip(length + self._extra(length), *_TYPICAL_LENGTHS)
        return Annealer(self._parameters(), float(typical[0]), generator)

    def _partition(self) -> Any:
        """log Z as a function of the total length. It is worked out once for each state of the weights."""
        annealer = self._annealer(self._evaluation_generator())
        key = None if self._is_exact() else (annealer.typical, self.ais_steps, self.ais_chains)
        if key not in self._partitions:
            if key is None:
                self._partitions[key] = ExactPartition(annealer.model)
            else:
                starts = gd.astype(self._learner.chains[-self.ais_chains :], gd.float64)
                self._partitions[key] = AnnealedPartition(annealer, starts, self.ais_steps, self.ais_chains)
        return self._partitions[key]

    def _annealed_alone(self, total: int) -> float:
        """log Z from a run for one length. Its stream is its own, so the other lengths make no difference."""
        sizes = total, self.ais_steps, self.ais_chains
        if (key := ("alone", *sizes)) not in self._partitions:
            self._partitions[key] = self._annealer(self._evaluation_generator()).log_partition(*sizes)
        return self._partitions[key]

    def _log_weights(self, counts: sparse.csr_array, lengths: np.ndarray) -> np.ndarray:
        """log p + log Z."""
        return map_rows(gd.compile(self._parameters().log_weight), counts, lengths)

    def _log_probabilities(self, counts: sparse.csr_array, lengths: np.ndarray) -> np.ndarray:
        log_partitions = self.log_partition(lengths)
        # Where one document has nearly all the probability, its own term is a better floor for log Z.
        return np.minimum(self._log_weights(counts, lengths) - log_partitions, 0) * (lengths > 0) + 0.0

    def _mean_log_probability(self, X: Any, average: str) -> float:
        self._check_ready()
        rules.check("average", average, rules.one_of("document", "corpus"))
        counts, lengths = self._counts(X)
        if not (used := lengths > 0).any():
            raise ValueError("all the documents of X are empty, and perplexity is an average over words")
        each = self._log_probabilities(counts, lengths)[used] / lengths[used]
        return float(np.average(each, weights=lengths[used] if average == "corpus" else None))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # `categorical` is scikit-learn's only way to say that the values must be whole.
        tags.input_tags.sparse = tags.input_tags.positive_only = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


@dataclass(repr=False, eq=False)
class ReplicatedSoftmax(TopicModel):
    """An undirected topic model of word counts, with binary hidden units (Salakhutdinov and Hinton, 2009).

    The arguments are described in docs/topics.md.
    """

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more pass, over these documents."""
        return self._fit(X, None, partial=True)


@dataclass(kw_only=True, repr=False, eq=False)
class OverReplicatedSoftmax(TopicModel):
    """The Replicated Softmax with a second layer of unobserved words (Srivastava, Salakhutdinov and Hinton, 2013).

    Unless the likelihood is exact, `score_samples` is a lower bound and `perplexity` an upper one. The arguments are
    described in docs/topics.md.
    """

    hidden_words: float = 10
    hidden_words_mode: str = "fixed"
    full_epochs: int | str = "auto"
    mean_field_steps: int = 5
    inference: str = "fast"

    _rules = {
        "hidden_words": rules.number(0, MAX_BATCH_WORDS),
        "hidden_words_mode": rules.one_of("fixed", "ratio", "total"),
        "full_epochs": AUTO | rules.integer(0),
        "mean_field_steps": rules.integer(1),
        "inference": rules.one_of("fast", "mean_field"),
    }
    _structure = (*TopicModel._structure, "hidden_words", "hidden_words_mode")

    def partial_fit(self, X: Any, y: Any = None, *, stage: str | None = None) -> Self:
        """One more pass of "pretraining" or "full" training. By default it goes on with the last stage."""
        rules.check("stage", stage, rules.one_of("pretraining", "full", None))
        history = getattr(self, "history_", None)
        return self._fit(X, stage or (history[-1]["stage"] if history else "pretraining"), partial=True)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.hidden_words_mode != "ratio" and self.hidden_words != math.floor(self.hidden_words):
            raise ValueError(f"hidden_words={self.hidden_words} is no whole number; set hidden_words_mode='ratio'")

    def _extra(self, lengths: np.ndarray) -> np.ndarray:
        value, mode = float(self._built_with["hidden_words"]), self._built_with["hidden_words_mode"]
        extra = {"fixed": np.full(len(lengths), value), "ratio": value * lengths, "total": value - lengths}[mode]
        return np.maximum(np.round(extra), 0).astype(np.int64)

    def _stages(self, budget: int) -> list[tuple[str | None, Any]]:
        full = budget - budget // 4 if self.full_epochs == "auto" else self.full_epochs
        first = self.epochs if self.epochs != "auto" else budget // 4 if full else budget
        return [("pretraining", first), ("full", full)] if full else [("pretraining", first)]

    def _inference(self, rows: int) -> list[np.ndarray]:
        return [np.full(rows, self.mean_field_steps, np.int64)] if self.inference == "mean_field" else []

    def _log_weights(self, counts: sparse.csr_array, lengths: np.ndarray) -> np.ndarray:
        model, block = self._parameters(), _SCORE_BLOCK
        if self._is_exact():
            scores = self._partition().scores
            states = numbered_states(gd.arange(len(scores)), self._n_features_out, gd.float64)
            function = functools.partial(model.log_weight_within, states=states, scores=scores)
            block = max(1, min(block, (1 << 22) // len(scores)))
        else:
            function = functools.partial(model.log_weight_bound, steps=max(self.mean_field_steps, _BOUND_UPDATES))
        return map_rows(gd.compile(function), counts, lengths, self._extra(lengths), block=block)
