"""Supervised training of any network on any examples, and trials that show how much it overfits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .batches import Batches, map_rows
from .blocks import Blocks, Epoch, Turn
from .descent import Descent, Knobs
from .estimator import Estimator
from .training import EarlyStopping, Snapshot, host_generator, pace
from .validation import Rows

Chosen = Any
"""Some rows: their numbers, or Blocks, of which a Table then holds only a sample."""

Scored = tuple[np.ndarray, np.ndarray, np.ndarray]

_FOLDS, _ENOUGH_HELD = 5, 400
_FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS = 40, 5000
_CLEAR_GAIN, _CLEAR_LOSS = 0.99, 1.1
_SHRINKAGES = np.geomspace(1, 0.02, 30).tolist()


class Examples(Protocol):
    """Numbered rows with their targets and weights."""

    def epoch(
        self, step: gd.Compiled, rows: np.ndarray, knobs_at: Callable[[float], Knobs], generator: Generator
    ) -> Epoch:
        """One pass of `Descent.step` over `rows`, with the knobs for the share of the pass that is done."""

    def scored(self, forward: gd.Compiled, rows: np.ndarray) -> Scored:
        """The network's scores for `rows`, with the target and the weight of each."""


class Table(NamedTuple):
    """Examples that are the rows of an array or a sparse matrix. The weights count in multiples of `unit`."""

    X: Rows
    y: np.ndarray
    weights: np.ndarray
    batch_size: int
    shuffle: bool = True
    unit: float = 1.0
    pack: Any = None

    def epoch(self, step: gd.Compiled, rows: Chosen, knobs_at: Callable[[float], Knobs], generator: Generator) -> Epoch:
        batches = partial(_weighted_batches, self.unit, batch_size=self.batch_size, pack=self.pack)
        if isinstance(rows, Blocks):
            return rows.run(batches, step, knobs_at(0), generator=generator, shuffle=self.shuffle)
        return batches(*self[:3], rows=rows).run(step, knobs_at(0), shuffle=generator if self.shuffle else None)

    def weight_of(self, rows: Chosen) -> float:
        return rows.total(lambda X, y, weights: weights.sum()) if isinstance(rows, Blocks) else self.weights[rows].sum()

    def scored(self, forward: gd.Compiled, rows: np.ndarray) -> Scored:
        return map_rows(forward, self.X, rows=rows), self.y[rows], self.weights[rows]


def _weighted_batches(unit: float, X: Rows, y: np.ndarray, weights: np.ndarray, **options: Any) -> Batches:
    return Batches(X, y, weights=weights / unit, **options)


def _loss_of_block(turn: Turn, X: Rows, y: np.ndarray, weights: np.ndarray) -> Epoch:
    forward, target = turn.objects
    losses = target.losses(gd.tensor(map_rows(forward, X)), gd.tensor(y))
    yield weights.sum(), np.average(losses.numpy(), weights=weights)


@dataclass
class Training:
    """Epochs of a `descent` on `examples`, recorded in the history of `model`.

    `step` and `forward` are the compiled `descent.step` and `descent.network.forward`.
    """

    model: Estimator
    descent: Descent
    step: gd.Compiled
    forward: gd.Compiled
    examples: Examples
    knobs: Knobs
    schedule: str
    epochs: int
    cure: str = "lower learning_rate"
    opening: Knobs | None = None
    """Other knobs for the first quarter of the epochs."""
    validation: tuple[Examples, Chosen] | None = None
    """The user's own examples and rows, in place of held ones. Without `early_stopping` their loss is only recorded."""
    trial_share: float = 1.0
    """The share of the epochs that a trial gets."""
    most_trials: int = 3
    shortened: Callable[[list[float]], int] | None = None
    """The number of epochs in place of `epochs`, given the losses of those so far. The schedule follows it."""

    def run(self, rows: Chosen, held: Chosen = None, stage: str | None = None) -> None:
        """Train on `rows`. The loss of any `held` rows stops it early, by the model's `patience` and `tol`."""
        start = len(self.model.history_)

        def run_epoch(epoch: int) -> Epoch:
            losses = [record["loss"] for record in self.model.history_[start:]]
            if epoch >= (end := min(self.epochs, self.shortened(losses)) if self.shortened else self.epochs):
                return iter(())
            knobs = self.opening if self.opening and epoch < self.epochs // 4 else self.knobs
            if isinstance(rows, Blocks):
                knobs = knobs._replace(rate=self.model._rate_of_replicas(knobs.rate, rows.replicas))

            def knobs_at(done: float) -> Knobs:
                return knobs._replace(rate=knobs.rate * pace(self.schedule, epoch + done, end))

            return self.examples.epoch(self.step, rows, knobs_at, self.descent.generator)

        stopping = self._stopping(held)
        self.model._train(run_epoch, epochs=self.epochs, rows=len(rows), stopping=stopping, stage=stage, cure=self.cure)

    def _stopping(self, held: Chosen) -> EarlyStopping | None:
        examples, rows = self.validation or (self.examples, held)
        if rows is None:
            return None

        def validate() -> float:
            if not isinstance(rows, Blocks):
                return replace(self, examples=examples).losses(rows)[0]
            weights, losses = zip(*rows.epoch(_loss_of_block, (self.forward, self.descent.target), Generator(0)))
            return float(np.average(losses, weights=weights))

        only_watch = bool(self.validation) and not self.model.early_stopping
        return EarlyStopping(validate, self.model.patience, self.model.tol, only_watch)

    def run_with_trial(
        self,
        rows: Chosen,
        output: nn.Linear,
        priors: Sequence[float] = (0.0,),
        knobs_for: Callable[[float, int], Knobs] | None = None,
        stage: str | None = None,
    ) -> float:
        """`run`, under the one of the rising `priors` that suits held-out rows, which it returns.

        `knobs_for(prior, rows)` gives the penalties. The `output` layer is then shrunk by as much as the trial was too
        sure of itself. Without a clear gain, the first prior is taken and nothing shrinks.
        """
        knobs_for = knobs_for or (lambda prior, rows: self.knobs)
        totals = np.zeros((len(priors), len(_SHRINKAGES)))
        at_hand = np.arange(len(cast(Table, self.examples).y)) if isinstance(rows, Blocks) else rows
        for kept, held in self._trials(at_hand):
            totals += self._losses_under([knobs_for(prior, len(kept)) for prior in priors], kept, held)
        best = int(totals.argmin()) if totals.min() < _CLEAR_GAIN * totals[0, 0] else 0
        prior, shrinkage = priors[best // len(_SHRINKAGES)], _SHRINKAGES[best % len(_SHRINKAGES)]
        # As in the trial, a strong penalty comes later: from the start it could flatten weights that know nothing yet.
        replace(self, opening=self.knobs, knobs=knobs_for(prior, len(rows))).run(rows, stage=stage)
        for w in output.parameters():
            w.assign(shrinkage * w.detach())
        return prior

    def losses(self, rows: np.ndarray, factors: Sequence[float] = (1.0,)) -> np.ndarray:
        """The mean loss of `rows`, with the scores multiplied by each of the `factors`."""
        scores, y, weights = self.examples.scored(self.forward, rows)
        each = [self.descent.target.losses(factor * gd.tensor(scores), gd.tensor(y)).numpy() for factor in factors]
        return np.average(each, 1, weights)

    def _losses_under(self, penalties: list[Knobs], kept: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The held-out losses after training under the first penalty, and then briefly under each of the others."""
        losses, closest_fit = np.zeros((len(penalties), len(_SHRINKAGES))), np.inf
        for i, knobs in enumerate(penalties):
            epochs = int(self.trial_share * self.epochs) // (4 if i else 1)
            replace(self, knobs=knobs, epochs=epochs, validation=None).run(kept, stage="trial")
            fit, losses[i:] = self.losses(kept)[0], self.losses(held, _SHRINKAGES)
            if fit < closest_fit:  # the penalty holds nothing back yet, so any gain is that of longer training
                closest_fit, losses[:i] = fit, np.minimum(losses[:i], losses[i])
            elif losses[i].min() > _CLEAR_LOSS * losses.min() and fit > losses[i, 0] / 2:  # it underfits by now
                break
        return losses

    def _trials(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Splits of a sample of `rows` into training and held-out ones. What is learned from each is then undone."""
        if len(rows) < _FEWEST_TRIAL_ROWS:
            return
        start, records = Snapshot(gd.checkpoint.variables(self.descent).values()), len(self.model.history_)
        rows = host_generator(self.descent.generator).permutation(rows)[:_MOST_TRIAL_ROWS]
        for fold in range(np.clip(round(_ENOUGH_HELD * _FOLDS / len(rows)), 1, self.most_trials)):
            held = np.arange(len(rows)) % _FOLDS == fold
            yield np.sort(rows[~held]), np.sort(rows[held])
            start.restore()
            del self.model.history_[records:]
