"""RBMImputer: a machine that is trained to fill gaps, as a step of a Pipeline."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import Estimator, check_rows, rules
from ..base.chunked import open_table
from ..base.descent import Knobs
from ..base.scaling import column_range
from . import auto, gaps, starts
from .data import InputScale
from .model import Machine, Stack
from .training import backpropagate
from .units import Binary, Mixed

_NOISE = 0.25
_MOST_HIDDEN = 0.5  # of a row's values
_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 2000, 10, 500
_PRIOR = 3.0


@dataclass(repr=False, eq=False)
class RBMImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fills missing values by mean field in a machine of binary and Gaussian units.

    It learns by withholding up to half of each row's known values and predicting them, so it gives no samples or
    likelihoods. It assumes that whether a value is missing says nothing about the value.

    Parameters
    ----------
    n_components : int
        The number of binary hidden units.
    epochs : int or "auto"
        The number of passes over the rows. "auto" is enough for 2,000 steps, and from 10 to 500.
    learning_rate : float
        The rate of Adam at the start. It falls on a cosine schedule.
    alpha : float or "auto"
        The strength of an L2 penalty on the weights. "auto" is 3 / rows.

    Attributes
    ----------
    binary_columns_ : ndarray of shape (n_features_in_,)
        Whether each column is taken for a bit.
    data_min_ : ndarray of shape (n_features_in_,)
        The least value of each column in `fit`. No gap gets a smaller one.
    data_max_ : ndarray of shape (n_features_in_,)
        The greatest value of each column in `fit`. No gap gets a larger one.
    n_features_in_
    feature_names_in_

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import RBMImputer
    >>> X = [[25, 0], [30, 0], [70, 1], [np.nan, 1], [75, 1]] * 20  # age, and whether retired
    >>> RBMImputer(8, random_state=0).fit(X).transform([[72, np.nan], [28, np.nan]]).round().tolist()
    [[72.0, 1.0], [28.0, 0.0]]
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

    _accepts_sparse = _accepts_nan = True
    _structure = ("n_components",)
    _rules = {"epochs": rules.AUTO | rules.integer(1), "alpha": rules.AUTO | rules.number(0)}

    def _build(self) -> None:
        scale = InputScale(self.n_features_in_, "mixed", _NOISE, self.binary_columns_)
        self._stack = Stack(scale, [Machine(Mixed(self.binary_columns_), Binary(int(self.n_components)))])
        self._guess = gd.compile(functools.partial(gaps.mean_field, self._stack))

    def _state(self) -> dict[str, Any]:
        return {"input_scaler": self._stack.scale, "machine": self._stack.top.state()}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from rows that may have gaps themselves. `y` is not used."""
        with self._fitting():
            data = open_table(self, X, has_targets=False)
            whole, rows = gaps.with_stand_ins(data.sample), len(data)
            self.binary_columns_, (self.data_min_, self.data_max_) = auto.binary_columns(whole.X), column_range(whole.X)
            self._build()
            self._stack.scale.learn(whole)
            starts.randomize(self._stack.top, self._generator)
            starts.center(self._stack, 0, whole)
            alpha = _PRIOR / rows if self.alpha == "auto" else float(self.alpha)
            enough = np.clip(_STEPS // -(-rows // self.batch_size), _FEWEST_EPOCHS, _MOST_EPOCHS)
            epochs = int(enough if self.epochs == "auto" else self.epochs)
            surprise = functools.partial(_surprise, self._generator)
            backpropagate(self, surprise, data, epochs, Knobs(float(self.learning_rate), l2=alpha))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`X` as float64 with each NaN replaced by its expected value: in a 0/1 column, the probability of a 1."""
        check_is_fitted(self)
        X = check_rows(self, X, reset=False, allow_nan=True)
        return gaps.filled(X, self._guess, self.data_min_, self.data_max_)


def _surprise(generator: Generator, stack: Stack, x: Any, share: gd.Tensor) -> tuple[Any, Any]:
    """-log p of some known values, as mean field gives it from the others; to descend on, and to show."""
    v, units, uniform = stack.scale.states(x), stack.top.visible, generator.uniform
    withheld = (uniform(v.shape) < _MOST_HIDDEN * uniform((len(v), 1))) & ~gd.isnan(v)
    a, wanted = gaps.gap_inputs(stack.top, gd.where(withheld, np.nan, v)), gd.where(withheld, v, 0)
    loss = gd.sum(share[:, None] * gd.where(withheld, units.log_partition(a) + units.energy(wanted) - a * wanted, 0))
    return loss, loss
