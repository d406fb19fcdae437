"""ReplicatedSoftmax and OverReplicatedSoftmax."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Estimator, make_generator, map_rows, rules
from ..base.blocks import Blocks
from ..base.chunked import open_table
from ..base.shards import is_dask
from . import themes
from .data import MAX_BATCH_WORDS, LengthBatches, check_counts, check_lengths, lengths_of, tally
from .learning import Learner
from .likelihood import Likelihood
from .model import Parameters
from .training import descend

_TYPICAL_LENGTHS = (16, 512)
_BOUND_UPDATES = 20
_AUTO_UPDATES, _AUTO_EPOCHS = 4000, (4, 100)
_MAX_EXACT_TABLE = 1 << 26
_ALWAYS_PADDED = 256

_ARGUMENTS = """n_components: the number of hidden units.
    log_counts: whether each count becomes round(log(1 + count)), as in the papers.
    algorithm, gibbs_steps, reconstruction: "pcd", "cd" or "exact"; sweeps an update; words by "sample" or "mean".
    weighting: whether each "document" counts alike, or each "word".
    center: whether to train relative to the mean document and the mean hidden state.
    weight_decay, mode_penalty: the L2 penalty, and that on states which give one word nearly all the probability.
    sparsity_target, sparsity_cost: the mean activity that units are drawn to, and how strongly.
    learning_rate, epochs, batch_size: of Adam. "auto" gives about 4,000 updates.
    likelihood, ais_steps, ais_chains: log Z is "exact", or from "ais" or "ais_per_length" runs of this size.
    random_state, device, verbose: the seed, where to compute, and whether to show progress."""


def _is_rising(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2 and all(map(rules.integer(1).accepts, x)) and x[0] <= x[1]


@dataclass(repr=False, eq=False)
class TopicModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The arguments and methods that both estimators share."""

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

    _takes_dask = True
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
        return self._fit(X, None, partial=False)

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, as float32."""
        check_is_fitted(self)
        self._check_arguments()
        counts, lengths = self._counts(X)
        return map_rows(self._features, counts, lengths, self._extra(lengths), *self._inference(len(lengths)))

    def score_samples(self, X: Any) -> np.ndarray:
        """For each document, the log-probability of one ordering of its words, given their number."""
        return self._log_probabilities(X)[0]

    def perplexity(self, X: Any, average: str = "document") -> float:
        """exp of minus the log-probability of a word, averaged within each "document" first or over the "corpus"."""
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
        """The counts of one new document for each of `lengths`. Unless the likelihood is exact, each takes `steps`."""
        rules.check("steps", steps, rules.integer(1))
        rules.check("random_state", random_state, rules.COMMON["random_state"])
        lengths, generator = check_lengths(lengths, MAX_BATCH_WORDS), make_generator(random_state)
        return self._likelihood().sample(lengths, self._extra(lengths), steps, generator)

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
        return themes.coherence(self._counts(X)[0], topics)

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

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        """`transform` in engine ops."""
        counts = gd.floor(gd.log(1 + x) + 0.5) if self._built_with["log_counts"] else x
        model, lengths = self._learner.current(), gd.sum(counts, 1)
        extra = self._extra(gd.astype(lengths, gd.float64)).astype(gd.float32)
        logits, observed = model.fast_logits(counts, lengths, extra), model.hidden_logits(counts, lengths + extra)
        for _ in range(self.mean_field_steps if self._inference(1) else 0):  # a scan cannot be exported
            logits = model.refined(logits, observed, extra)
        return gd.sigmoid(logits)

    def _parameters(self) -> Parameters:
        check_is_fitted(self)
        return self._learner.current(gd.float64)

    def _inference(self, rows: int) -> list[np.ndarray]:
        """Further arguments of `Learner.features`."""
        return []

    def _extra(self, lengths: Any) -> Any:
        """The number of unobserved words in documents of these lengths, which are an array or a tensor."""
        return 0 * lengths

    def _stages(self, budget: int) -> list[tuple[str | None, Any]]:
        """The name and epochs of each stage of `fit`, where "auto" has a `budget`. The stage "full" uses mean field."""
        return [(None, budget if self.epochs == "auto" else self.epochs)]

    def _build(self) -> None:
        sizes = self.n_features_in_, int(self.n_components), self.batch_size_
        self._learner = Learner(*sizes, bool(self.center), self._generator)
        self._word_totals = gd.Variable(gd.zeros(self.n_features_in_, gd.float64), trainable=False)
        self._step, self._features = gd.compile(self._learner.step), gd.compile(self._learner.features)
        self._likelihoods: dict[Any, Likelihood] = {}

    def _state(self) -> dict[str, Any]:
        names = "weights", "word_shift", "hidden_shift", "unigram", "hidden_mean", "chains", "optimizer"
        return {name: getattr(self._learner, name) for name in names} | {"word_totals": self._word_totals}

    def _counts(self, X: Any, reset: bool = False) -> tuple[sparse.csr_array, np.ndarray]:
        return check_counts(self, X, reset=reset, logarithm=self._built_with["log_counts"])

    def _fit(self, X: Any, stage: str | None, partial: bool) -> Self:
        with self._fitting(resume=partial) as fresh:
            blocks = self._blocks(X) if is_dask(X) and not partial else None
            counts = blocks.sample()[0] if blocks else self._counts(X, reset=fresh)[0]
            by_document = self.weighting == "document"
            documents, words, totals = (
                blocks.total(lambda x, *_: tally(x, by_document)) if blocks else tally(counts, by_document)
            )
            if not documents and not partial:
                rows = len(blocks) if blocks else counts.shape[0]
                raise ValueError(f"all {rows} sample(s) of X are empty documents, so there is nothing to learn")
            if self.algorithm == "exact" and self.n_features_in_ << int(self.n_components) > _MAX_EXACT_TABLE:
                raise ValueError(
                    f"algorithm='exact' holds 2**n_components x {self.n_features_in_} probabilities, and the limit is "
                    f"{_MAX_EXACT_TABLE:,}; lower n_components, or use algorithm='pcd'"
                )
            if fresh:
                # A huge batch_size asks for full-batch training, not for that much padding.
                self.batch_size_ = int(
                    self.batch_size if partial else min(self.batch_size, max(_ALWAYS_PADDED, documents))
                )
                self.n_documents_seen_ = self.n_words_seen_ = 0
                self._build()
            self._likelihoods = {}
            if documents:
                self._observe(documents, words, totals)
                for name, epochs in [(stage, 1)] if partial else self._stages(self._budget(documents)):
                    descend(self, blocks or self._batches(counts, name == "full"), name, int(epochs), partial)
                earlier = getattr(self, "word_counts_", None)
                self.word_counts_ = themes.count_words(counts, self._learner.weights.numpy(), earlier)
        return self

    def _blocks(self, X: Any) -> Blocks:
        def read(model: Any, X: Any, reset: bool) -> sparse.csr_array:
            return check_counts(model, X, reset=reset, logarithm=model.log_counts)[0]

        shards = open_table(self, X, read_rows=read, has_targets=False)
        stages = self._stages(self._budget(shards.total(lambda part: part[0].shape[0])))
        return Blocks.mixed(shards, self.batch_size, sum(epochs for _, epochs in stages), self._generator)

    def _budget(self, documents: int) -> int:
        return int(np.clip(round(_AUTO_UPDATES / math.ceil(documents / self.batch_size)), *_AUTO_EPOCHS))

    def _observe(self, documents: int, words: int, totals: np.ndarray) -> None:
        """Bring the unigram up to date: the add-one estimate, with the documents weighted as in training."""
        self.n_documents_seen_ += documents
        self.n_words_seen_ += words
        self._word_totals.assign(
            self._word_totals + totals * (self._mean_length() if self.weighting == "document" else 1)
        )
        self._learner.unigram.assign((self._word_totals + 1) / gd.sum(self._word_totals + 1))

    def _mean_length(self) -> float:
        return max(1.0, self.n_words_seen_ / max(self.n_documents_seen_, 1))

    def _batches(self, counts: sparse.csr_array, full: bool) -> LengthBatches:
        extra = self._extra(lengths := lengths_of(counts))
        draws = lengths + extra if full else lengths
        weights = np.ones(len(lengths)) if self.weighting == "document" else draws / draws[lengths > 0].mean()
        return LengthBatches(counts, lengths, extra, draws, weights, self.batch_size_)

    def _rate(self, replicas: int = 1) -> float:
        if self.learning_rate != "auto":
            return float(self.learning_rate)
        # A step moves a unit's input in proportion to the length. Averaging replicas cancels noise.
        return 0.003 * min(1, math.sqrt(100 / self._mean_length())) * math.sqrt(replicas)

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
        likelihood, (counts, lengths) = self._likelihood(), self._counts(X)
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
        tags.input_tags.sparse = tags.input_tags.positive_only = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


@dataclass(repr=False, eq=False)
class ReplicatedSoftmax(TopicModel):
    __doc__ = f"""An undirected topic model of word counts, with binary hidden units (Salakhutdinov and Hinton, 2009).

    {_ARGUMENTS}
    """

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more pass, over these documents."""
        return self._fit(X, None, partial=True)


@dataclass(kw_only=True, repr=False, eq=False)
class OverReplicatedSoftmax(TopicModel):
    __doc__ = f"""The Replicated Softmax with a layer of unobserved words (Srivastava, Salakhutdinov and Hinton, 2013).

    Unless the likelihood is exact, `score_samples` is a lower bound and `perplexity` an upper one.

    hidden_words, hidden_words_mode: how many words are unobserved; "fixed", as a "ratio", or up to a "total" length.
    full_epochs, mean_field_steps: the epochs of full training after `epochs` of pre-training, and its updates.
    inference: `transform` is "fast", or uses "mean_field".
    {_ARGUMENTS}
    """

    hidden_words: float = 10
    hidden_words_mode: str = "fixed"
    full_epochs: int | str = "auto"
    mean_field_steps: int = 5
    inference: str = "fast"

    _rules = {
        "hidden_words": rules.number(0, MAX_BATCH_WORDS),
        "hidden_words_mode": rules.one_of("fixed", "ratio", "total"),
        "full_epochs": rules.AUTO | rules.integer(0),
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

    def _extra(self, lengths: Any) -> Any:
        value, mode = float(self._built_with["hidden_words"]), self._built_with["hidden_words_mode"]
        extra = {"fixed": value + 0 * lengths, "ratio": value * lengths, "total": value - lengths}[mode]
        rounded = np.floor(extra + 0.5) - (
            extra - 2 * np.floor(extra / 2) == 0.5
        )  # as `round` does, in ops that ONNX has
        return np.maximum(rounded, 0).astype(np.int64)

    def _stages(self, budget: int) -> list[tuple[str | None, Any]]:
        full = budget - budget // 4 if self.full_epochs == "auto" else self.full_epochs
        first = self.epochs if self.epochs != "auto" else budget // 4 if full else budget
        return [("pretraining", first), ("full", full)] if full else [("pretraining", first)]

    def _inference(self, rows: int) -> list[np.ndarray]:
        return [np.full(rows, self.mean_field_steps, np.int64)] if self.inference == "mean_field" else []
