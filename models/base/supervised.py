"""Supervised training of any network on any examples, and trials that show how much it overfits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

from .blocks import Data
from .descent import Descent, Knobs
from .estimator import Estimator
from .table import Epoch, Table, Turn
from .training import EarlyStopping, Snapshot, host_generator, pace

_FOLDS, _ENOUGH_HELD = 5, 400
_FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS = 40, 5000
_CLEAR_GAIN, _CLEAR_LOSS = 0.99, 1.1
_SHRINKAGES = np.geomspace(1, 0.02, 30).tolist()


@dataclass
class Training:
    """Epochs of a `descent`, whose compiled `step` this is, on `examples`. They go into the history of `model`."""

    model: Estimator
    descent: Descent
    step: gd.Compiled
    examples: Data
    knobs: Knobs
    schedule: str
    epochs: int
    cure: str = "lower learning_rate"
    opening: Knobs | None = None
    """Other knobs for the first quarter of the epochs."""
    validation: Data | None = None
    """Their loss is recorded. With the model's `early_stopping` it ends the training, by its `patience` and `tol`."""
    most_rate: float = 0.0
    """Averaging cancels noise, so replicas may take larger steps, up to this rate."""
    trial_share: float = 1.0
    """The share of the epochs that a trial gets."""
    most_trials: int = 3
    shortened: Callable[[list[float]], int] | None = None
    """The number of epochs in place of `epochs`, given the losses of those so far. The schedule follows it."""

    def run(self, stage: str | None = None) -> None:
        start, examples = len(self.model.history_), self.examples

        def run_epoch(epoch: int) -> Epoch:
            losses = [record["loss"] for record in self.model.history_[start:]]
            if epoch >= (end := min(self.epochs, self.shortened(losses)) if self.shortened else self.epochs):
                return iter(())
            knobs = self.opening if self.opening and epoch < self.epochs // 4 else self.knobs
            rate = max(knobs.rate, min(knobs.rate * examples.replicas**0.5, self.most_rate))

            def knobs_at(done: float) -> Knobs:
                return knobs._replace(rate=rate * pace(self.schedule, epoch + done, end))

            return examples.run(self.step, knobs_at, self.descent.generator)

        options = {"stopping": self._stopping(), "stage": stage, "cure": self.cure}
        self.model._train(run_epoch, epochs=self.epochs, rows=len(examples), **options)

    def _stopping(self) -> EarlyStopping | None:
        if (held := self.validation) is None:
            return None
        only_watch = not self.model.early_stopping
        return EarlyStopping(lambda: self.losses(held)[0], self.model.patience, self.model.tol, only_watch)

    def run_with_trial(
        self,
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
        for kept, held in self._trials(self.examples.sample):
            totals += self._losses_under([knobs_for(prior, len(kept)) for prior in priors], kept, held)
        best = int(totals.argmin()) if totals.min() < _CLEAR_GAIN * totals[0, 0] else 0
        prior, shrinkage = priors[best // len(_SHRINKAGES)], _SHRINKAGES[best % len(_SHRINKAGES)]
        # As in the trial, a strong penalty comes later: from the start it could flatten weights that know nothing yet.
        replace(self, opening=self.knobs, knobs=knobs_for(prior, len(self.examples))).run(stage)
        for w in output.parameters():
            w.assign(shrinkage * w.detach())
        return prior

    def losses(self, examples: Data, factors: Sequence[float] = (1.0,)) -> np.ndarray:
        """The mean loss of `examples`, with the scores multiplied by each of the `factors`."""

        def work(turn: Turn, table: Table) -> Iterator[tuple[Any, Any]]:
            forward, target = turn.objects
            scores, y, weights = table.scored(forward)
            each = [target.losses(factor * gd.tensor(scores), gd.tensor(y)).numpy() for factor in factors]
            yield weights.sum(), np.average(each, 1, weights)

        weights, losses = zip(*examples.epoch(work, (self.model._forward, self.descent.target), Generator(0)))
        return np.average(losses, 0, weights)

    def _losses_under(self, penalties: list[Knobs], kept: Table, held: Table) -> np.ndarray:
        """The held-out losses after training under the first penalty, and then briefly under each of the others."""
        losses, closest_fit = np.zeros((len(penalties), len(_SHRINKAGES))), np.inf
        for i, knobs in enumerate(penalties):
            epochs = int(self.trial_share * self.epochs) // (4 if i else 1)
            replace(self, examples=kept, knobs=knobs, epochs=epochs, validation=None).run("trial")
            fit, losses[i:] = self.losses(kept)[0], self.losses(held, _SHRINKAGES)
            if fit < closest_fit:  # the penalty holds nothing back yet, so any gain is that of longer training
                closest_fit, losses[:i] = fit, np.minimum(losses[:i], losses[i])
            elif losses[i].min() > _CLEAR_LOSS * losses.min() and fit > losses[i, 0] / 2:  # it underfits by now
                break
        return losses

    def _trials(self, table: Table) -> Iterator[tuple[Table, Table]]:
        """Splits of a sample of `table` into training and held-out rows. What is learned from each is then undone."""
        if len(table) < _FEWEST_TRIAL_ROWS:
            return
        start, records = Snapshot(gd.checkpoint.variables(self.descent).values()), len(self.model.history_)
        rows = host_generator(self.descent.generator).permutation(table.rows)[:_MOST_TRIAL_ROWS]
        for fold in range(np.clip(round(_ENOUGH_HELD * _FOLDS / len(rows)), 1, self.most_trials)):
            held = np.arange(len(rows)) % _FOLDS == fold
            yield table.taking(np.sort(rows[~held])), table.taking(np.sort(rows[held]))
            start.restore()
            del self.model.history_[records:]
