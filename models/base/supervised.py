"""Supervised training of any network on any examples, and trials that show how much it overfits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

import graphdl as gd
from graphdl.random import Generator

from .batches import Batches, map_rows
from .descent import Descent, Knobs
from .estimator import Estimator
from .training import EarlyStopping, Snapshot, host_generator, pace
from .validation import Rows

Epoch = Iterator[tuple[int, float]]
Scored = tuple[np.ndarray, np.ndarray, np.ndarray]

_FOLDS, _MOST_TRIALS, _ENOUGH_HELD = 5, 3, 400
_FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS, _FEWEST_TRIAL_EPOCHS = 40, 5000, 10
_CLEAR_GAIN, _CLEAR_LOSS = 0.99, 1.1
_SHARPNESSES = np.geomspace(1, 0.01, 50)


class Examples(Protocol):
    """Numbered rows with their targets and weights."""

    def epoch(
        self, step: gd.Compiled, rows: np.ndarray, knobs_at: Callable[[float], Knobs], generator: Generator
    ) -> Epoch:
        """One pass of `Descent.step` over `rows`, with the knobs for the share of the pass that is done."""

    def scored(self, forward: gd.Compiled, rows: np.ndarray) -> Scored:
        """The network's scores for `rows`, with the target and the weight of each."""


class Table(NamedTuple):
    """Examples that are the rows of an array or a sparse matrix. The weights have a mean of about 1."""

    X: Rows
    y: np.ndarray
    weights: np.ndarray
    batch_size: int
    shuffle: bool = True

    def epoch(
        self, step: gd.Compiled, rows: np.ndarray, knobs_at: Callable[[float], Knobs], generator: Generator
    ) -> Epoch:
        batches = Batches(self.X, self.y, batch_size=self.batch_size, rows=rows, weights=self.weights)
        return batches.run(step, knobs_at(0), shuffle=generator if self.shuffle else None)

    def scored(self, forward: gd.Compiled, rows: np.ndarray) -> Scored:
        return map_rows(forward, self.X, rows=rows), self.y[rows], self.weights[rows]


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

    def run(self, rows: np.ndarray, held: np.ndarray | None = None, stage: str | None = None) -> None:
        """Train on `rows`. The loss of any `held` rows stops it early, by the model's `patience` and `tol`."""

        def run_epoch(epoch: int) -> Epoch:
            def knobs_at(done: float) -> Knobs:
                return self.knobs._replace(rate=self.knobs.rate * pace(self.schedule, epoch + done, self.epochs))

            return self.examples.epoch(self.step, rows, knobs_at, self.descent.generator)

        stopping = None
        if held is not None:
            stopping = EarlyStopping(lambda: self.loss(held), self.model.patience, self.model.tol)
        self.model._train(run_epoch, epochs=self.epochs, rows=len(rows), stopping=stopping, stage=stage, cure=self.cure)

    def loss(self, rows: np.ndarray) -> float:
        return self._mean_loss(*self.examples.scored(self.forward, rows))

    def _mean_loss(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        losses = self.descent.target.losses(gd.tensor(scores), gd.tensor(y))
        return float(np.average(losses.numpy(), weights=weights))

    def choose_prior(self, rows: np.ndarray, priors: Sequence[float], knobs_for: Callable[..., Knobs]) -> float:
        """The first of the rising `priors`, unless held-out rows clearly favour another.

        `knobs_for(prior, rows)` gives the penalties of a prior on so many rows.
        """
        totals = np.zeros(len(priors))
        for kept, held in self._trials(rows) if self.epochs >= _FEWEST_TRIAL_EPOCHS else ():
            totals += self._losses_under([knobs_for(prior, len(kept)) for prior in priors], kept, held)
        return priors[int(totals.argmin()) if totals.min() < _CLEAR_GAIN * totals[0] else 0]

    def _losses_under(self, penalties: list[Knobs], kept: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The held-out losses after training under the first penalty, and then briefly under each of the others."""
        replace(self, knobs=penalties[0]).run(kept, stage="trial")
        closest_fit, losses = self.loss(kept), np.full(len(penalties), self.loss(held))
        for i, knobs in enumerate(penalties[1:], 1):
            replace(self, knobs=knobs, epochs=self.epochs // 4).run(kept, stage="trial")
            fit, losses[i:] = self.loss(kept), self.loss(held)
            if fit < closest_fit:  # the penalty holds nothing back yet, so any gain is that of longer training
                closest_fit, losses[:i] = fit, np.minimum(losses[:i], losses[i])
            elif losses[i] > max(losses[i - 1], _CLEAR_LOSS * losses.min()):
                break
        return losses

    def choose_sharpness(self, rows: np.ndarray) -> float:
        """The factor, at most 1, by which the scores of a trial give the best probabilities on held-out rows."""
        totals = np.zeros(len(_SHARPNESSES))
        for kept, held in self._trials(rows):
            self.run(kept, stage="trial")
            scores, y, weights = self.examples.scored(self.forward, held)
            totals += [self._mean_loss(sharpness * scores, y, weights) for sharpness in _SHARPNESSES]
        return float(_SHARPNESSES[totals.argmin()])

    def _trials(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Splits of a sample of `rows` into training and held-out ones. What is learned from each is then undone."""
        if len(rows) < _FEWEST_TRIAL_ROWS:
            return
        start, records = Snapshot(gd.checkpoint.variables(self.descent).values()), len(self.model.history_)
        rows = host_generator(self.descent.generator).permutation(rows)[:_MOST_TRIAL_ROWS]
        for fold in range(np.clip(round(_ENOUGH_HELD * _FOLDS / len(rows)), 1, _MOST_TRIALS)):
            held = np.arange(len(rows)) % _FOLDS == fold
            yield np.sort(rows[~held]), np.sort(rows[held])
            start.restore()
            del self.model.history_[records:]
