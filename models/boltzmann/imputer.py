"""RBMImputer: a machine that is trained to fill gaps, as a step of a Pipeline."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn, optim

from ..base import Batches, Estimator, check_rows, pace, rules
from . import gaps
from .data import InputScale, binary_columns, column_means, column_range
from .model import Machine
from .units import Binary, Mixed

_NOISE = 0.25
_MOST_HIDDEN = 0.5  # of a row's values
_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 2000, 10, 500
_PRIOR = 3.0


@dataclass(repr=False, eq=False)
class RBMImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fills missing values by mean field in a machine of binary and Gaussian units, which learns by doing just that.

    n_components
        The number of hidden units.
    epochs, learning_rate, batch_size, alpha
        Of Adam, and the L2 penalty on the weights. "auto" suits them to the number of rows.
    random_state, device, verbose
        The seed, where to compute, and whether to show progress.
    """

    n_components: int = 100
    _: KW_ONLY
    epochs: int | str = "auto"
    learning_rate: float = 0.01
    batch_size: int = 64
    alpha: float | str = "auto"
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _accepts_sparse = True
    _structure = ("n_components",)
    _rules = {"epochs": rules.AUTO | rules.integer(1), "alpha": rules.AUTO | rules.number(0)}

    def _build(self) -> None:
        self._scale = InputScale(self.n_features_in_, "mixed", _NOISE, self.binary_columns_)
        self._machine = Machine(Mixed(self.binary_columns_), Binary(int(self.n_components)))
        self._guess = gaps.filler(self._scale, functools.partial(gaps.mean_field, self._machine))

    def _state(self) -> dict[str, Any]:
        return {"input_scaler": self._scale, "machine": self._machine.state()}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from rows that may have gaps themselves. `y` is not used."""
        with self._fitting():
            X = check_rows(self, X, reset=True, allow_nan=True)
            whole, rows = gaps.with_stand_ins(X), X.shape[0]
            self.binary_columns_, (self.data_min_, self.data_max_) = binary_columns(whole), column_range(whole)
            self._build()
            self._scale.learn(whole)
            self._machine.randomize(self._generator)
            self._machine.center_on(self._scale(column_means(whole)), rows)

            batches, optimizer = Batches(X, batch_size=self.batch_size), optim.Adam(self._machine.parameters())
            step = gd.compile(_Practice(self._scale, self._machine, optimizer, self._generator).step)
            alpha = _PRIOR / rows if self.alpha == "auto" else float(self.alpha)
            enough = np.clip(_STEPS // -(-rows // self.batch_size), _FEWEST_EPOCHS, _MOST_EPOCHS)
            epochs = int(enough if self.epochs == "auto" else self.epochs)

            def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
                optimizer.lr = self.learning_rate * pace("cosine", epoch, epochs)
                return batches.run(step, alpha, shuffle=self._generator)

            self._train(run_epoch, epochs=epochs, rows=rows)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`X` as float64 with each NaN replaced by its expected value, within the range of its column in `fit`."""
        check_is_fitted(self)
        X = check_rows(self, X, reset=False, allow_nan=True)
        return gaps.filled(X, self._guess, self.data_min_, self.data_max_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class _Practice(nn.Module):
    """Descent on -log p of some known values, as mean field gives it from the others."""

    def __init__(
        self, scale: InputScale, machine: Machine, optimizer: optim.Optimizer, generator: gd.random.Generator
    ) -> None:
        self.scale, self.machine, self.optimizer, self.generator = scale, machine, optimizer, generator

    def step(self, x: Any, share: gd.Tensor, alpha: float) -> gd.Tensor:
        v, units, uniform = self.scale.states(x), self.machine.visible, self.generator.uniform
        withheld = (uniform(v.shape) < _MOST_HIDDEN * uniform((len(v), 1))) & ~gd.isnan(v)
        a, wanted = gaps.gap_inputs(self.machine, gd.where(withheld, np.nan, v)), gd.where(withheld, v, 0)
        surprise = units.log_partition(a) + units.energy(wanted) - a * wanted
        loss = gd.sum(share[:, None] * gd.where(withheld, surprise, 0))
        (loss + nn.l2_penalty([self.machine.weights], alpha)).backward()
        self.optimizer.step()
        return loss
