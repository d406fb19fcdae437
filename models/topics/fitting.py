"""How the two estimators are trained."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import Estimator, host_generator, rules
from .batches import LengthBatches
from .counts import check_counts
from .learner import Learner, Recipe

_AUTO_UPDATES, _AUTO_EPOCHS = 4000, (4, 100)
_UPDATES_TO_HALF_RATE = 2000
_MAX_EXACT_TABLE = 1 << 26
_ALWAYS_PADDED = 256
_STEADY_STEPS = 8  # from so many batches on, the parts of one corpus need about the same padding

AUTO = rules.one_of("auto")


def _is_rising(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2 and all(map(rules.integer(1).accepts, x)) and x[0] <= x[1]


@dataclass(repr=False, eq=False)
class Trainable(Estimator):
    """The arguments and methods of training that both estimators share."""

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
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "log_counts": rules.FLAG,
        "algorithm": rules.one_of("pcd", "cd", "exact"),
        "gibbs_steps": rules.integer(1) | rules.Rule("a rising pair of them, such as (1, 5)", _is_rising),
        "reconstruction": rules.one_of("sample", "mean"),
        "weighting": rules.one_of("document", "word"),
        "center": rules.FLAG,
        "weight_decay": AUTO | rules.number(0),
        "mode_penalty": rules.number(0),
        "sparsity_target": rules.number(0, 1, "()"),
        "sparsity_cost": rules.number(0),
        "learning_rate": AUTO | rules.POSITIVE,
        "epochs": AUTO | rules.integer(1),
    }
    _structure: ClassVar[tuple[str, ...]] = ("n_components", "log_counts", "center", "batch_size")

    def _extra(self, lengths: np.ndarray) -> np.ndarray:
        """The number of unobserved words in documents of these lengths."""
        return np.zeros_like(lengths)

    def _stages(self, budget: int) -> list[tuple[str | None, Any]]:
        """The name and epochs of each stage of `fit`, where "auto" has a `budget`. The stage "full" uses mean field."""
        return [(None, budget if self.epochs == "auto" else self.epochs)]

    def _build(self) -> None:
        sizes = self.n_features_in_, int(self.n_components), self.batch_size_
        self._learner = Learner(*sizes, bool(self.center), self._generator)
        self._word_totals = gd.Variable(gd.zeros(self.n_features_in_, gd.float64), trainable=False)
        self._step, self._features = gd.compile(self._learner.step), gd.compile(self._learner.features)
        self._partitions: dict[Any, Any] = {}

    def _state(self) -> dict[str, Any]:
        names = "weights", "word_shift", "hidden_shift", "unigram", "hidden_mean", "chains", "optimizer"
        return {name: getattr(self._learner, name) for name in names} | {"word_totals": self._word_totals}

    def _counts(self, X: Any, reset: bool = False) -> tuple[sparse.csr_array, np.ndarray]:
        return check_counts(self, X, reset=reset, logarithm=self._built_with["log_counts"])

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new model on a matrix of counts, with a row for each document. `y` is ignored."""
        return self._fit(X, None, partial=False)

    def _fit(self, X: Any, stage: str | None, partial: bool) -> Self:
        with self._fitting(resume=partial) as fresh:
            counts, lengths = self._counts(X, reset=fresh)
            documents = int(np.count_nonzero(lengths))
            if not documents and not partial:
                raise ValueError(f"all {len(lengths)} sample(s) of X are empty documents, so there is nothing to learn")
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
            self._partitions = {}
            if documents:
                self._observe(counts, lengths)
                budget = int(np.clip(round(_AUTO_UPDATES / math.ceil(documents / self.batch_size_)), *_AUTO_EPOCHS))
                for name, epochs in [(stage, 1)] if partial else self._stages(budget):
                    self._descend(self._batches(counts, lengths, name == "full"), name, int(epochs), partial)
        return self

    def _observe(self, counts: sparse.csr_array, lengths: np.ndarray) -> None:
        """Bring the unigram up to date: the add-one estimate, with the documents weighted as in training."""
        self.n_documents_seen_ += int(np.count_nonzero(lengths))
        self.n_words_seen_ += int(lengths.sum())
        weights = self._mean_length() / np.maximum(lengths, 1) if self.weighting == "document" else lengths > 0
        self._word_totals.assign(self._word_totals + counts.T @ weights)
        self._learner.unigram.assign((self._word_totals + 1) / gd.sum(self._word_totals + 1))

    def _mean_length(self) -> float:
        return max(1.0, self.n_words_seen_ / max(self.n_documents_seen_, 1))

    def _batches(self, counts: sparse.csr_array, lengths: np.ndarray, full: bool) -> LengthBatches:
        extra = self._extra(lengths)
        draws = lengths + extra if full else lengths
        weights = np.ones(len(lengths)) if self.weighting == "document" else draws / draws[lengths > 0].mean()
        return LengthBatches(counts, lengths, extra, draws, weights, self.batch_size_)

    def _descend(self, batches: LengthBatches, stage: str | None, epochs: int, partial: bool) -> None:
        # "auto" is a fixed prior on the weights, which counts for less as documents come in.
        decay = 0.1 / self.n_documents_seen_ if self.weight_decay == "auto" else self.weight_decay
        penalties = map(float, (decay, self.mode_penalty, self.sparsity_target, self.sparsity_cost))
        recipe = Recipe(self.algorithm, self.reconstruction == "sample", stage == "full", *penalties)
        first, last = np.broadcast_to(self.gibbs_steps, 2)
        rate, updates = self._rate(), getattr(self, "mean_field_steps", 0)
        coarse = partial and batches.steps < _STEADY_STEPS

        def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
            sweeps = last if partial else first + (last - first + 1) * epoch // epochs
            done = self._learner.steps_taken() if partial else epoch * batches.steps
            for batch in batches.chunks(host_generator(self._generator), coarse):
                steps = done + np.arange(len(batch.draws))
                pace = 1 / (1 + steps / _UPDATES_TO_HALF_RATE) if partial else 1 - steps / (epochs * batches.steps)
                repeats = (np.full(len(steps), count, np.int64) for count in (sweeps, updates))
                gaps = self._step.scan(batch, rate * pace, *repeats, recipe).numpy()
                done += len(steps)
                yield int(np.count_nonzero(batch.lengths)), float(gaps.mean())

        cure = f"lower learning_rate from {rate:.3g}"
        self._train(run_epoch, epochs=epochs, rows=len(batches), stage=stage, cure=cure)

    def _rate(self) -> float:
        if self.learning_rate != "auto":
            return float(self.learning_rate)
        # A step moves a unit's input in proportion to the length.
        return 0.003 * min(1, math.sqrt(100 / self._mean_length()))
