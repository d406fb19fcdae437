"""TopicModel: the arguments and methods of both estimators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Estimator, FeatureNamesOut, make_generator, map_rows, rules
from ..base.shards import is_dask
from . import themes, training
from .data import MAX_BATCH_WORDS, check_counts, check_lengths, lengths_of, unobserved
from .learning import Learner
from .likelihood import Likelihood
from .model import Parameters

_TYPICAL_LENGTHS = (16, 512)
_BOUND_UPDATES = 20


def _is_rising(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2 and all(map(rules.integer(1).accepts, x)) and x[0] <= x[1]


@dataclass(repr=False, eq=False)
class TopicModel(FeatureNamesOut, TransformerMixin, Estimator):
    """The arguments and methods that both estimators share.

    Parameters
    ----------
    n_components : int
        The number of hidden units.
    log_counts : bool
        Whether each count becomes round(log(1 + count)), as in the papers. Lengths, scores and samples are then on
        that scale.
    algorithm : {"pcd", "cd", "exact"}
        Chains that persist from update to update; chains that start at the data; or a sum over all hidden states,
        for at most 2^26 states times words.
    gibbs_steps : int or pair of int
        The sweeps of the chains for each update. A pair such as (1, 5) rises over the epochs, and `partial_fit`
        takes the second.
    reconstruction : {"sample", "mean"}
        Whether the chains draw words, or use their expected counts.
    weighting : {"document", "word"}
        Whether each document counts alike, or each word, which matches the perplexity of the corpus.
    center : bool
        Whether to train relative to the mean document and the mean hidden state. Without it the units become alike.
    weight_decay : float or "auto"
        The L2 penalty, beside the loss of one word. "auto" is 0.1 over the number of documents seen.
    mode_penalty : float
        The strength of the penalty on hidden states that give one word nearly all the probability.
    sparsity_target : float
        The mean activity to which `sparsity_cost` draws each unit.
    sparsity_cost : float
        The strength of a cross-entropy penalty on the units' mean activities. Try 0.1 to 1.
    learning_rate : float or "auto"
        Adam's first rate. "auto" is 0.003, times sqrt(100 / mean length) for longer documents. It falls linearly
        to 0 in `fit`, and as 1 / (1 + updates / 2000) in `partial_fit`. The hidden biases take a tenth of it.
    epochs : int or "auto"
        The number of passes over the documents. "auto" takes 4 to 100, so as to make about 4,000 updates.
    batch_size : int
        The number of documents in an update, and of chains. `partial_fit` pads a smaller part to a whole batch.
    likelihood : {"auto", "exact", "ais", "ais_per_length"}
        How log Z is found: by a sum over all states of up to 20 units; by one run of annealed importance sampling
        (AIS) for all lengths; or by a slow run for each. "auto" is exact where that is cheap. This and the next two
        may be changed after `fit`.
    ais_steps : int
        The number of steps in a run of AIS.
    ais_chains : int
        The number of chains in a run of AIS.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        The weights, with a row for each unit.
    intercept_visible_ : ndarray of shape (n_features_in_,)
        The bias of each word.
    intercept_hidden_ : ndarray of shape (n_components,)
        The bias of each unit, for each word of a document.
    word_counts_ : ndarray of shape (2 * n_components + 1, n_features_in_)
        In how many documents each word occurs: of each unit's most active ones, then of its least active, then of all.
    n_documents_seen_ : int
        The number of training documents that were not empty.
    n_words_seen_ : int
        The number of words in them.
    batch_size_ : int
        The batch size in use, which is less than `batch_size` if that is far more than the documents.
    n_features_in_
    feature_names_in_
    history_ : list of dict
        One record an epoch, with its number `epoch` and any `stage`. Its `loss` is the root mean square gap between
        the units' mean activities in the data and in the chains.
    """

    n_components: int = 50
    _: KW_ONLY
    log_counts: bool = False
    algorithm: str = "pcd"
    gibbs_steps: int | tuple[int, int] = 1
    reconstruction: str = "sample"
    weighting: str = "document"
    center: bool = True
    weight_decay: float | str = "auto"
    mode_penalty: float = 1.0
    sparsity_target: float = 0.2
    sparsity_cost: float = 0.0
    learning_rate: float | str = "auto"
    epochs: int | str = "auto"
    batch_size: int = 128
    likelihood: str = "auto"
    ais_steps: int = 1000
    ais_chains: int = 64
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _accepts_sparse = _takes_dask = True
    _rules = {
        "log_counts": rules.FLAG,
        "algorithm": rules.one_of("pcd", "cd", "exact"),
        "gibbs_steps": rules.integer(1) | rules.Rule("a rising pair of them, such as (1, 5)", _is_rising),
        "reconstruction": rules.one_of("sample", "mean"),
        "weighting": rules.one_of("document", "word"),
        "center": rules.FLAG,
        "weight_decay": rules.AUTO | rules.number(0),
        "mode_penalty": rules.number(0),
        "sparsity_target": rules.number(0, 1, "()"),
        "sparsity_cost": rules.number(0),
        "learning_rate": rules.AUTO | rules.POSITIVE,
        "epochs": rules.AUTO | rules.integer(1),
        "likelihood": rules.one_of("auto", "exact", "ais", "ais_per_length"),
        "ais_steps": rules.integer(1),
        "ais_chains": rules.integer(1),
    }
    _structure: ClassVar[tuple[str, ...]] = ("n_components", "log_counts", "center", "batch_size")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new model on a matrix of counts, with a row for each document. `y` is ignored."""
        return training.fit(self, X)

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, as float32. A row does not depend on the rows beside it."""
        check_is_fitted(self)
        self._check_arguments()
        lengths = lengths_of(counts := self._counts(X))
        return map_rows(self._features, counts, lengths, self._extra(lengths), constants=[self._updates()])

    def score_samples(self, X: Any) -> np.ndarray:
        """For each document, the log-probability of one ordering of its words, given their number."""
        return self._log_probabilities(X)[0]

    def perplexity(self, X: Any, average: str = "document") -> float:
        """The number of equally likely words that would be as hard to guess as those of `X`. Lower is better.

        With `average="document"` it is exp(-mean(log p / length)) over the documents, and with "corpus"
        exp(-sum(log p) / sum(length)).
        """
        rules.check("average", average, rules.one_of("document", "corpus"))
        log_probabilities, lengths = self._log_probabilities(X)
        if not (used := lengths > 0).any():
            raise ValueError("all the documents of X are empty, and perplexity is an average over words")
        each = log_probabilities[used] / lengths[used]
        return float(np.exp(-np.average(each, weights=lengths[used] if average == "corpus" else None)))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the logarithm of `perplexity(X)`, so that higher is better."""
        return -math.log(self.perplexity(X))

    def log_partition(self, lengths: Any) -> np.ndarray:
        """log Z for documents of each length."""
        lengths = check_lengths(lengths, 2**53)
        return self._likelihood().log_partition(lengths + self._extra(lengths))

    def sample(self, lengths: Any, *, steps: int = 200, random_state: Any = None) -> sparse.csr_array:
        """The counts of one new document for each of `lengths`.

        The draws are exact if the likelihood is. Otherwise each comes from a chain that is annealed for `steps`.
        """
        rules.check("steps", steps, rules.integer(1))
        lengths, generator = check_lengths(lengths, MAX_BATCH_WORDS), make_generator(random_state)
        return self._likelihood().sample(lengths, lengths + self._extra(lengths), steps, generator)

    def top_words(self, vocabulary: Any = None, n_words: int = 10, *, off: bool = False) -> np.ndarray:
        """For each unit, the words that stand out in the training documents that turn it on most; with `off`, least.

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
        return names[self._top_columns(n_words, off)]

    def coherence(self, X: Any, n_words: int = 10) -> float:
        """How often a unit's `top_words` share a document of `X`: their mean NPMI, from -1 to 1, where chance is 0."""
        topics = self._top_columns(rules.check("n_words", n_words, rules.integer(2)))
        return themes.coherence(self._counts(X), topics)

    @property
    def components_(self) -> np.ndarray:
        """The weights, with a row for each unit."""
        return self._parameters().weights.numpy().T

    @property
    def intercept_visible_(self) -> np.ndarray:
        """The bias of each word."""
        return self._parameters().word_bias.numpy()

    @property
    def intercept_hidden_(self) -> np.ndarray:
        """The hidden biases for each word of a document."""
        return self._parameters().hidden_bias.numpy()

    def _n_outputs(self) -> int:
        return len(self._learner.hidden_shift)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        """`transform` in engine ops."""
        counts = gd.round(gd.log1p(x)) if self._built_with["log_counts"] else x
        lengths = gd.sum(counts, 1).astype(gd.float64)
        return self._learner.features(counts, lengths, self._extra(lengths), self._updates())

    def _parameters(self) -> Parameters:
        check_is_fitted(self)
        return self._learner.current(gd.float64)

    def _updates(self) -> int:
        """The updates of mean field in `transform`."""
        return int(self.mean_field_steps) if getattr(self, "inference", None) == "mean_field" else 0

    @property
    def _extra(self) -> Callable[[Any], Any]:
        """From the lengths of documents to their numbers of unobserved words."""
        value, mode = self._built_with.get("hidden_words", 0), self._built_with.get("hidden_words_mode", "fixed")
        return functools.partial(unobserved, float(value), mode)

    def _build(self) -> None:
        sizes = self.n_features_in_, int(self.n_components), self.batch_size_
        self._learner = Learner(*sizes, bool(self.center), self._generator)
        self._word_totals = gd.Variable(gd.zeros(self.n_features_in_, gd.float64), trainable=False)
        self._step, self._features = gd.compile(self._learner.step), gd.compile(self._learner.features)
        self._likelihoods: dict[Any, Likelihood] = {}

    def _state(self) -> dict[str, Any]:
        names = "weights", "word_shift", "hidden_shift", "unigram", "hidden_mean", "chains", "optimizer"
        return {name: getattr(self._learner, name) for name in names} | {"word_totals": self._word_totals}

    def _counts(self, X: Any) -> sparse.csr_array:
        return check_counts(self, X, reset=False, logarithm=self._built_with["log_counts"])

    def _mean_length(self) -> float:
        return max(1.0, self.n_words_seen_ / max(self.n_documents_seen_, 1))

    def _likelihood(self) -> Likelihood:
        check_is_fitted(self)
        self._check_arguments()  # some of them may be set after fitting
        if (key := (self.likelihood, self.ais_steps, self.ais_chains)) not in self._likelihoods:
            length = np.array([round(self._mean_length())])
            typical = float(np.clip(length + self._extra(length), *_TYPICAL_LENGTHS)[0])
            ends, seed = gd.astype(self._learner.chains[-self.ais_chains :], gd.float64), self._generator.state.item()
            self._likelihoods[key] = Likelihood(self._parameters(), ends, typical, seed, *key)
        return self._likelihoods[key]

    def _log_probabilities(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Of each document, with its length."""
        if is_dask(X):
            from ..base.cluster import map_lazily

            return tuple(map_lazily(lambda rows: np.column_stack(self._log_probabilities(rows)), X).compute().T)
        likelihood, lengths = self._likelihood(), lengths_of(counts := self._counts(X))
        updates = max(self.mean_field_steps, _BOUND_UPDATES) if hasattr(self, "mean_field_steps") else None
        return likelihood.log_probabilities(counts, lengths, self._extra(lengths), updates), lengths

    def _top_columns(self, n_words: int, off: bool = False) -> np.ndarray:
        weights = self.components_
        if not hasattr(self, "word_counts_"):  # training has not been finished, or the file does not hold them
            return np.argsort(weights if off else -weights, 1, kind="stable")[:, :n_words]
        return themes.pick_words(themes.prominence(self.word_counts_, off), n_words)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # `categorical` is scikit-learn's only way to say that the values must be whole.
        tags.input_tags.positive_only = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
