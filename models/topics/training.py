"""The epochs of a topic model, over documents in memory or over the blocks of a Dask collection."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone

from ..base import host_generator, pace
from ..base.blocks import Blocks, Epoch, Turn
from .data import LengthBatches
from .learning import Recipe

_UPDATES_TO_HALF_RATE = 2000
_STEADY_STEPS = 8  # from so many batches on, the parts of one corpus need about the same padding


def descend(model: Any, rows: LengthBatches | Blocks, stage: str | None, epochs: int, partial: bool) -> None:
    """One stage of training, by the arguments of the estimator `model`."""
    # "auto" is a fixed prior on the weights, which counts for less as documents come in.
    decay = 0.1 / model.n_documents_seen_ if model.weight_decay == "auto" else model.weight_decay
    penalties = map(float, (decay, model.mode_penalty, model.sparsity_target, model.sparsity_cost))
    recipe = Recipe(model.algorithm, model.reconstruction == "sample", stage == "full", *penalties)
    first, last = np.broadcast_to(model.gibbs_steps, 2)
    rate, updates = (
        model._rate(rows.replicas if isinstance(rows, Blocks) else 1),
        getattr(model, "mean_field_steps", 0),
    )
    taken, reader = (
        model._learner.steps_taken(),
        clone(model),
    )  # it makes batches, and takes no weights to the workers
    reader._built_with, reader.batch_size_ = model._built_with, model.batch_size_

    def run(step: Any, batches: LengthBatches, generator: Any, epoch: int, start: float = 0, stop: float = 1) -> Epoch:
        sweeps, done = last if partial else first + (last - first + 1) * epoch // epochs, 0
        for batch in batches.chunks(host_generator(generator), coarse=partial and batches.steps < _STEADY_STEPS):
            steps = done + np.arange(len(batch.draws))
            if partial:
                paces = [pace("inverse", taken + i, _UPDATES_TO_HALF_RATE) for i in steps]
            else:
                paces = [pace("linear", epoch + start + (stop - start) * i / batches.steps, epochs) for i in steps]
            repeats = (np.full(len(steps), count, np.int64) for count in (sweeps, updates))
            gaps = step.scan(batch, rate * np.array(paces), *repeats, recipe).numpy()
            done += len(steps)
            yield int(np.count_nonzero(batch.lengths)), float(gaps.mean())

    def run_block(epoch: int, turn: Turn, counts: sparse.csr_array, *_: Any) -> Epoch:
        if counts.count_nonzero():
            batches = reader._batches(counts, stage == "full")
            yield from run(turn.replica.objects, batches, turn.generator, epoch, turn.start, turn.stop)

    def run_epoch(epoch: int) -> Epoch:
        if isinstance(rows, Blocks):
            return rows.epoch(functools.partial(run_block, epoch), model._step, model._generator)
        return run(model._step, rows, model._generator, epoch)

    cure = f"lower learning_rate from {rate:.3g}"
    model._train(run_epoch, epochs=epochs, rows=len(rows), stage=stage, cure=cure)
