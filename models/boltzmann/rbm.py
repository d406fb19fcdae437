"""RBM: one restricted Boltzmann machine as an estimator."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Rows, check_rows, map_finite, rules
from ..base.shards import is_dask
from . import gaps
from .data import Data
from .estimator import GENERATIVE_ARGUMENTS, Generative
from .steps import Pretraining
from .training import center, contrastive_learner, epochs_for, run_stage, settings_for


@dataclass(repr=False, eq=False)
class RBM(Generative):
    __doc__ = f"""A restricted Boltzmann machine trained by contrastive divergence.

    n_components
        The number of hidden units.
    {GENERATIVE_ARGUMENTS}
    """

    n_components: int = 100

    _structure = ("n_components", "visible", "hidden", "scale", "noise", "persistent", "n_chains", "learn_variance")

    def _build(self) -> None:
        super()._build()
        self._learner: Any = contrastive_learner(self, self._stack.top, self._generator)
        self._step = gd.compile(Pretraining(self._stack, 0, [self._learner]).step)
        self._guess = gaps.filler(self._stack.scale, functools.partial(gaps.mean_field, self._stack.top))

    def _state(self) -> dict[str, Any]:
        steps, rule = self._learner.momentum.steps, self._learner.rule
        return super()._state() | {"steps": steps, "chains": rule.chains, "updates": rule.updates}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new machine for `epochs` passes over the rows, which may have gaps. `y` is not used."""
        return self._fit(X, partial=False)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more pass, over these rows, in batches of `batch_size`."""
        return self._fit(X, partial=True)

    def _fit(self, X: Any, partial: bool) -> Self:
        with self._fitting(resume=partial) as fresh:
            read = functools.partial(check_rows, allow_nan=True)
            if is_dask(X) and not partial:
                data = self._spread(X, read_rows=read, has_targets=False)
            else:
                data = Data.of(read(self, X, reset=fresh))
            X, blocks = data.X, data.blocks
            has_gaps = blocks.total(lambda X, *_: gaps.has_gaps(X), max) if blocks else gaps.has_gaps(X)
            if fresh:
                whole_blocks = blocks and blocks.viewed(lambda part: (gaps.with_stand_ins(part[0]), *part[1:]))
                whole = gaps.with_stand_ins(X)
                self._start(whole, [self.n_components], [self.hidden], whole_blocks)
                center(self._stack, 0, Data.of(whole))
            else:
                self._observe(gaps.with_stand_ins(X, self._stack.scale.inverse(self._stack.top.average).numpy()))
            settings = [settings_for(self, self._stack.top, self.learning_rate)._replace(has_gaps=has_gaps)]
            epochs = 1 if partial else epochs_for(self, self.epochs, data.rows)
            run_stage(self, self._step, data, settings, epochs, self._generator, done=len(self.history_))
        return self

    def free_energy(self, X: Any) -> np.ndarray:
        """F(x) of each row, where log p(x) = -F(x) - log Z. Unlike the likelihood it is always exact and cheap."""
        X = self._rows(X)
        return -self._log_weights(self._stack.log_weight, X)

    def score_samples(self, X: Any, return_std: bool = False) -> Any:
        """log p(x) of each row in nats; with `return_std` also the standard error of log Z, which all rows share."""
        scores, partition = -self.free_energy(X), self.log_partition()
        return (scores - partition.value, partition.error) if return_std else scores - partition.value

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of a row."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, *, steps: int = 1000, mean: bool = False, random_state: Any = None) -> Any:
        """Rows from independent chains of `steps` Gibbs steps. With `mean` the last draw is replaced by its mean."""
        return self._generate(
            np.full(rules.check("n_samples", n_samples, rules.integer(1)), -1), steps, mean, random_state
        )

    def gibbs(self, X: Any, *, steps: int = 1, random_state: Any = None) -> np.ndarray:
        """Where `steps` Gibbs steps lead from each row."""
        X, steps = self._rows(X), int(rules.check("steps", steps, rules.integer(1)))
        machine, scale, generator = self._stack.top, self._stack.scale, self._draws(random_state)

        def step(v: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
            return machine.visible.sample(machine.sweep(v, generator), generator), None

        return map_finite(lambda x: scale.inverse(gd.scan(step, scale.states(x), length=steps)[0]), X, 32)

    def impute(self, X: Any, *, steps: int = 200, random_state: Any = None) -> Any:
        """`X` as float64, with each NaN replaced by its mean given the rest of its row. A data frame stays one.

        The mean is over `steps` Gibbs steps with the known values held, after a quarter as many to settle.
        """
        generator, steps = self._draws(random_state), int(rules.check("steps", steps, rules.integer(1)))
        guess = gaps.filler(self._stack.scale, lambda v: gaps.gibbs_average(self._stack.top, v, steps, generator))
        rows = gaps.filled(check_rows(self, X, reset=False, allow_nan=True), guess)
        return type(X)(rows, X.index, X.columns) if hasattr(X, "iloc") else rows

    def _whole_rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        X = check_rows(self, X, reset=False, allow_nan=True)
        return gaps.filled(X, self._guess) if gaps.has_gaps(X) else X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def n_updates_(self) -> int:
        """The number of batches that the machine has learned from."""
        check_is_fitted(self)
        return int(self._learner.rule.updates.item())

    @property
    def components_(self) -> np.ndarray:
        """One row of weights for each hidden unit, whose input is `X @ components_.T + intercept_hidden_`."""
        return self._raw_layers()[0][0].T

    @property
    def intercept_hidden_(self) -> np.ndarray:
        return self._raw_layers()[0][1]

    @property
    def intercept_visible_(self) -> np.ndarray:
        """The visible biases of the same energy function, written in the columns as they were given."""
        check_is_fitted(self)
        scale, machine = self._stack.scale, self._stack.top
        bias = machine.visible_bias.numpy() * scale.factor.numpy()
        if not self._has_real_columns():
            return bias
        return bias + np.where(scale.bits, 0, scale.mean.numpy() / self.visible_variance_)

    @property
    def visible_variance_(self) -> np.ndarray:
        """The variance of each Gaussian visible unit given the hidden ones, in the units of the data; NaN for a bit."""
        scale = self._stack.scale
        return np.where(scale.bits, np.nan, self._variance("visible") / scale.factor.numpy() ** 2)

    @property
    def hidden_variance_(self) -> np.ndarray:
        return self._variance("hidden")

    def _variance(self, side: str) -> np.ndarray:
        check_is_fitted(self)
        if (units := self._stack.top.gaussians().get(side)) is None:
            raise AttributeError(f"only gaussian {side} units have a variance of their own")
        return units.own_variance(gd.float64).numpy()
