"""`fit` and `partial_fit` of a topic estimator, over documents in memory or over the blocks of a Dask collection."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import graphdl as gd

from ..base import host_generator, pace
from ..base.blocks import Data
from ..base.chunked import open_table
from ..base.table import Epoch, Table, Turn
from . import themes
from .data import LengthBatches, check_counts, tally
from .learning import Recipe

_AUTO_UPDATES, _AUTO_EPOCHS = 4000, (4, 100)
_MAX_EXACT_TABLE = 1 << 26
_ALWAYS_PADDED = 256
_UPDATES_TO_HALF_RATE = 2000
_STEADY_STEPS = 8  # from so many batches on, the parts of one corpus need about the same padding


def fit(model: Any, X: Any, partial: bool = False, stage: str | None = None) -> Any:
    """Train `model` anew; or if `partial`, for one more pass of that `stage`."""
    with model._fitting(resume=partial) as fresh:
        read = functools.partial(check_counts, logarithm=model.log_counts)
        options = {"reset": fresh, "is_part": partial, "read_rows": read, "has_targets": False}
        data = open_table(model, X, epochs=lambda rows: sum(_stages(model, rows).values()), **options)
        documents, words, totals = data.total(functools.partial(tally, model.weighting == "document"))
        if not documents and not partial:
            raise ValueError(f"all {len(data)} sample(s) of X are empty documents, so there is nothing to learn")
        if model.algorithm == "exact" and model.n_features_in_ << int(model.n_components) > _MAX_EXACT_TABLE:
            raise ValueError(
                f"algorithm='exact' holds 2**n_components x {model.n_features_in_} probabilities, and the limit is "
                f"{_MAX_EXACT_TABLE:,}; lower n_components, or use algorithm='pcd'"
            )
        if fresh:
            # A huge batch_size asks for full-batch training, not for that much padding.
            most = math.inf if partial else max(_ALWAYS_PADDED, documents)
            model.batch_size_, model.n_documents_seen_, model.n_words_seen_ = int(min(model.batch_size, most)), 0, 0
            model._build()
        model._likelihoods = {}
        if documents:
            _observe(model, documents, words, totals)
            for name, epochs in ({stage: 1} if partial else _stages(model, documents)).items():
                _descend(model, data, documents, name, int(epochs), partial)
            earlier = getattr(model, "word_counts_", None)
            model.word_counts_ = themes.count_words(data.sample.X, model._learner.weights.numpy(), earlier)
    return model


def _stages(model: Any, documents: int) -> dict[str | None, int]:
    """The epochs of each stage of `fit`. The stage "full" uses mean field."""
    budget = int(np.clip(round(_AUTO_UPDATES / math.ceil(documents / model.batch_size)), *_AUTO_EPOCHS))
    if not hasattr(model, "full_epochs"):
        return {None: budget if model.epochs == "auto" else model.epochs}
    full = budget - budget // 4 if model.full_epochs == "auto" else model.full_epochs
    first = model.epochs if model.epochs != "auto" else budget // 4 if full else budget
    return {"pretraining": first, "full": full} if full else {"pretraining": first}


def _observe(model: Any, documents: int, words: int, totals: np.ndarray) -> None:
    """Bring the unigram up to date: the add-one estimate, with the documents weighted as in training."""
    model.n_documents_seen_ += documents
    model.n_words_seen_ += words
    seen = model._word_totals
    seen.assign(seen + totals * (model._mean_length() if model.weighting == "document" else 1))
    model._learner.unigram.assign((seen + 1) / gd.sum(seen + 1))


def _descend(model: Any, data: Data, documents: int, stage: str | None, epochs: int, partial: bool) -> None:
    """One stage of training. The functions in here go to the workers, so they hold nothing of `model`."""
    # "auto" is a fixed prior on the weights, which counts for less as documents come in.
    decay = 0.1 / model.n_documents_seen_ if model.weight_decay == "auto" else model.weight_decay
    penalties = map(float, (decay, model.mode_penalty, model.sparsity_target, model.sparsity_cost))
    recipe = Recipe(model.algorithm, model.reconstruction == "sample", stage == "full", *penalties)
    (first, last), updates = np.broadcast_to(model.gibbs_steps, 2), getattr(model, "mean_field_steps", 0)
    rate, taken = _rate(model, data.replicas), model._learner.steps_taken()
    batching = model.batch_size_, model._extra, model.weighting == "document", stage == "full"

    def run(epoch: int, turn: Turn, table: Table) -> Epoch:
        if not table.X.data.any():
            return
        (step, generator, start, stop), batches = turn, LengthBatches(table.X, *batching)
        sweeps, done = last if partial else first + (last - first + 1) * epoch // epochs, 0
        for batch in batches.chunks(host_generator(generator), coarse=partial and batches.steps < _STEADY_STEPS):
            steps = range(done, done + len(batch.draws))
            if partial:
                paces = [pace("inverse", taken + i, _UPDATES_TO_HALF_RATE) for i in steps]
            else:
                paces = [pace("linear", epoch + start + (stop - start) * i / batches.steps, epochs) for i in steps]
            repeats = (np.full(len(steps), count, np.int64) for count in (sweeps, updates))
            gaps = step.scan(batch, rate * np.array(paces), *repeats, recipe).numpy()
            done = steps.stop
            yield int(np.count_nonzero(batch.lengths)), float(gaps.mean())

    def run_epoch(epoch: int) -> Epoch:
        return data.epoch(functools.partial(run, epoch), model._step, model._generator)

    model._train(run_epoch, epochs=epochs, rows=documents, stage=stage, cure=f"lower learning_rate from {rate:.3g}")


def _rate(model: Any, replicas: int) -> float:
    if model.learning_rate != "auto":
        return float(model.learning_rate)
    # A step moves a unit's input in proportion to the length. Averaging replicas cancels noise.
    return 0.003 * min(1, math.sqrt(100 / model._mean_length())) * math.sqrt(replicas)
