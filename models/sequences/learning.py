"""Sentences and trees as examples for the shared supervised training, and the length of that training."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import optim

from ..base import host_generator
from ..base.descent import Descent, Knobs
from ..base.supervised import Training
from ..base.table import Epoch, Table
from .data import Corpus, ranges
from .forest import Forest

Source = Corpus | Forest
"""Rows that come in batches. Row i has `sizes[i]` outputs, and these are numbered through all the rows."""

_AUTO_EPOCHS, _AUTO_STEPS, _MOST_AUTO_EPOCHS = 5, 1000, 200
_VANISHED, _FEWEST_EPOCHS = 0.1, 8
_MAX_NORM = 5.0
_AMPLE_OUTPUTS = 2000  # a held-out fifth of so many shows enough for calibration


def all_scores(forward: gd.Compiled, source: Source, classes: int, rows: np.ndarray | None = None) -> np.ndarray:
    """A score for each output and class. With `rows`, those of the other rows stay zero."""
    scores = np.zeros((source.sizes.sum(), classes))
    with gd.no_grad():
        for _, batch, places in source.batches(np.flatnonzero(source.sizes) if rows is None else rows):
            scores[places[places >= 0]] = forward(batch).numpy()[places >= 0]
    return scores


def _epochs_needed(fewest: int, labels_a_row: float, losses: list[float]) -> int:
    """Once the loss of whole rows has vanished, as many epochs again let the rate fall. More would only cost time."""
    ends = (2 * epoch for epoch, loss in enumerate(losses, start=1) if loss * labels_a_row < _VANISHED)
    return max(next(ends, _MOST_AUTO_EPOCHS), fewest)


@dataclass(frozen=True)
class Examples(Table):
    """`X` is a `Source`. With `roots_only`, trees are scored by their roots.

    `y` and `weights` go by output and not by row, so only the methods of `Table` that `Training` calls are valid.
    """

    classes: int = 0
    roots_only: bool = False

    def run(self, step: gd.Compiled, settings_at: Callable[[float], Any], generator: gd.random.Generator) -> Epoch:
        size, done = min(self.batch_size, len(self)), 0
        # One divisor for all steps, or a word would count for more in a batch of short sentences. Padding comes last.
        shares = np.append(self.weights * len(self) / (size * self.weights[self._outputs()].sum()), 0)
        shares, codes = shares.astype(np.float32), np.append(self.y, 0)
        for count, batch, places in self.X.batches(self.rows, size, host_generator(generator)):
            loss = step(batch, codes[places], shares[places], settings_at(done / len(self))).item()
            done += count
            yield count, loss * size / count

    def scored(self, forward: gd.Compiled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        outputs = self._outputs()
        if self.roots_only and isinstance(self.X, Forest) and self.weights[self.X.roots[self.rows]].any():
            outputs = self.X.roots[self.rows]
        return all_scores(forward, self.X, self.classes, self.rows)[outputs], self.y[outputs], self.weights[outputs]

    def _outputs(self) -> np.ndarray:
        sizes = self.X.sizes
        return ranges((np.cumsum(sizes) - sizes)[self.rows], sizes[self.rows])


def training_for(model: Any, examples: Examples, validation: Examples | None) -> Training:
    """Adam at a falling rate, as the arguments of the estimator `model` ask."""
    optimizer, rows = optim.Adam(model._network.parameters()), len(examples)
    descent = Descent(model._network, model._target, optimizer, model._generator, max_norm=_MAX_NORM)
    noise = float(model.dropout) or None, float(model.word_dropout) or None
    knobs = Knobs(float(model.learning_rate), dropout=noise[0], word_dropout=noise[1])
    scored = rows if isinstance(examples.X, Forest) else len(examples.y)
    options: dict[str, Any] = {"validation": validation, "most_trials": min(math.ceil(_AMPLE_OUTPUTS / scored), 3)}
    if (epochs := model.epochs) == "auto":
        steps = math.ceil(rows / model.batch_size)
        epochs = min(max(_AUTO_EPOCHS, math.ceil(_AUTO_STEPS / steps)), _MOST_AUTO_EPOCHS)
        fewest = max(math.ceil(epochs / 3), _FEWEST_EPOCHS)  # the loss of a few rows can dip by chance
        options["shortened"] = partial(_epochs_needed, fewest, np.count_nonzero(examples.weights) / rows)
    return Training(model, descent, gd.compile(descent.step), examples, knobs, "linear", int(epochs), **options)
