"""RBM: one restricted Boltzmann machine as an estimator."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Rows, map_finite
from . import auto, gaps, starts
from .generative import Generative, count
from .learning import Pretraining
from .training import contrastive_learner, run_stage, settings_for


@dataclass(repr=False, eq=False)
class RBM(Generative):
    """A restricted Boltzmann machine, trained by contrastive divergence.

    It learns a distribution over rows, and gives features, samples, likelihoods and guesses at missing values.

    Parameters
    ----------
    n_components : int
        The number of hidden units.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        The weights for unscaled columns: the hidden units' input is `X @ components_.T + intercept_hidden_`.
    intercept_hidden_ : ndarray of shape (n_components,)
        The hidden biases for unscaled columns.
    intercept_visible_ : ndarray of shape (n_features_in_,)
        The visible biases of the same energy function.
    visible_variance_ : ndarray of shape (n_features_in_,)
        The variance of each Gaussian visible unit given the hidden ones, in the units of the data. It is NaN for a bit
        among mixed units, and does not exist for other types.
    hidden_variance_ : ndarray of shape (n_components,)
        The variance of each hidden unit given the visible ones, if they are Gaussian.
    n_updates_ : int
        The number of batches that the machine has learned from.

    Examples
    --------
    >>> from graphdl.models import RBM
    >>> X = [[1, 1, 0, 0], [0, 0, 1, 1]] * 200
    >>> model = RBM(3, random_state=0).fit(X)
    >>> model.transform(X).shape
    (400, 3)
    >>> usual, odd = model.score_samples([[1, 1, 0, 0], [1, 0, 1, 0]])
    >>> bool(usual > odd)
    True
    """

    n_components: int = 100

    _accepts_nan = True
    _structure = ("n_components", "visible", "hidden", "scale", "noise", "persistent", "n_chains", "learn_variance")

    def _build(self) -> None:
        super()._build()
        self._learner: Any = contrastive_learner(self, self._stack.top, self._generator)
        self._step = gd.compile(Pretraining(self._stack, 0, [self._learner], [self._generator], False).step)
        self._guess = gd.compile(functools.partial(gaps.mean_field, self._stack))

    def _state(self) -> dict[str, Any]:
        steps, rule = self._learner.momentum.steps, self._learner.rule
        return super()._state() | {"steps": steps, "chains": rule.chains, "updates": rule.updates}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new machine for `epochs` passes over the rows, which may have gaps. `y` is not used."""
        return self._fit(X, partial=False)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more pass, over these rows, in batches of `batch_size` and at the full rate. `y` is not used.

        The first call fixes the type and the range of the visible units. Only the statistics of Gaussian ones run on.
        """
        return self._fit(X, partial=True)

    def _fit(self, X: Any, partial: bool) -> Self:
        with self._fitting(resume=partial) as fresh:
            data = self._open(X, reset=fresh, is_part=partial, has_targets=False)
            if fresh:
                self._start(whole := data.viewed(gaps.with_stand_ins), [self.n_components], [self.hidden])
                starts.center(self._stack, 0, whole)
            else:
                usual = self._stack.scale.inverse(self._stack.top.average).numpy()
                self._observe(gaps.with_stand_ins(data.sample, usual))
            has_gaps = data.total(lambda table: gaps.has_gaps(table.X), max)
            settings = [settings_for(self, self._stack.top, self.learning_rate, has_gaps=has_gaps)]
            epochs = 1 if partial else auto.epochs(self, self.epochs, len(data))
            run_stage(self, self._step, data, settings, epochs, self._generator, done=len(self.history_))
        return self

    def free_energy(self, X: Any) -> np.ndarray:
        """F(x) of each row, where log p(x) = -F(x) - log Z. Unlike the likelihood it is always exact and cheap."""
        X = self._rows(X)
        return -self._log_weights(self._compiled(self._stack.log_weight), X)

    def score_samples(self, X: Any, return_std: bool = False) -> Any:
        """log p(x) of each row in nats. For continuous units it is a log density of the columns as given.

        Parameters
        ----------
        return_std : bool
            Whether to return a pair of the scores and the standard error of log Z, which all rows share.
        """
        scores, partition = -self.free_energy(X), self.log_partition()
        return (scores - partition.value, partition.error) if return_std else scores - partition.value

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of a row, in nats. `y` is not used."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, *, steps: int = 1000, mean: bool = False, random_state: Any = None) -> Any:
        """Draw rows from the machine, in the units of the data.

        Parameters
        ----------
        n_samples : int
            The number of rows, each from a chain of its own.
        steps : int
            The number of Gibbs steps in a chain.
        mean : bool
            Whether to give the means of the visible units in place of their last draw.
        random_state : int or NumPy generator
            The seed. None draws from the model's own stream, which later training also uses.
        """
        return self._generate(-1, n_samples, steps, mean, random_state)

    def gibbs(self, X: Any, *, steps: int = 1, random_state: Any = None) -> np.ndarray:
        """Where `steps` Gibbs steps lead from each row of `X`. `random_state` is as in `sample`."""
        X, steps, generator = self._rows(X), count("steps", steps), self._draws(random_state)
        top, scale, draw = self._stack.top, self._stack.scale, self._stack.top.visible.sample
        return map_finite(lambda x: scale.as_data(top.chain(scale.states(x), steps, draw, generator)), X, 32)

    def impute(self, X: Any, *, steps: int = 200, random_state: Any = None) -> Any:
        """`X` as float64, with each NaN replaced by its mean given the rest of its row. A data frame stays one.

        Parameters
        ----------
        steps : int
            The mean is over so many Gibbs steps with the known values held, after a quarter as many to settle.
        random_state : int or NumPy generator
            As in `sample`.
        """
        generator, steps = self._draws(random_state), count("steps", steps)
        guess = gd.compile(functools.partial(gaps.gibbs_average, self._stack, steps=steps, generator=generator))
        rows = gaps.filled(self._rows(X, allow_nan=True), guess)
        return type(X)(rows, X.index, X.columns) if hasattr(X, "iloc") else rows

    def _whole_rows(self, X: Any) -> Rows:
        X = self._rows(X, allow_nan=True)
        return gaps.filled(X, self._guess) if gaps.has_gaps(X) else X

    @property
    def n_updates_(self) -> int:
        check_is_fitted(self)
        return int(self._learner.rule.updates.item())

    @property
    def components_(self) -> np.ndarray:
        return self._raw_layers()[0][0].T

    @property
    def intercept_hidden_(self) -> np.ndarray:
        return self._raw_layers()[0][1]

    @property
    def intercept_visible_(self) -> np.ndarray:
        check_is_fitted(self)
        scale, machine = self._stack.scale, self._stack.top
        bias = machine.visible_bias.numpy() * scale.factor.numpy()
        if not auto.has_real_columns(self):
            return bias
        return bias + np.where(scale.bits, 0, scale.mean.numpy() / self.visible_variance_)

    @property
    def visible_variance_(self) -> np.ndarray:
        scale = self._stack.scale
        return np.where(scale.bits, np.nan, self._variance("visible") / scale.factor.numpy() ** 2)

    @property
    def hidden_variance_(self) -> np.ndarray:
        return self._variance("hidden")

    def _variance(self, side: str) -> np.ndarray:
        check_is_fitted(self)
        if (units := self._stack.top.gaussians().get(side)) is None:
            raise AttributeError(f"only gaussian {side} units have a variance of their own")
        return units.variance(gd.float64).numpy()
