"""What the three deep stacking estimators share: their arguments, the course of a fit, and running the stack."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.chunked import Encoder
from ..base.shards import Shards, is_dask
from ..base.validation import is_validated, prefixed
from ..boltzmann import RBM
from . import data, learning, model, passes
from .learning import Module
from .metrics import error_sums
from .model import Coding
from .starts import STRATEGIES, Starts


def _are_shares(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 3 and all(map(rules.number(0).accepts, x)) and sum(x) > 0


@dataclass(repr=False, eq=False)
class DeepStackingNetwork(base.Estimator, ABC):
    """A stack of modules, each of which sees the input and the outputs of the modules below.

    Parameters
    ----------
    n_components : int
        The number of hidden units in a module.
    n_modules : int
        The most modules that are trained.
    n_steps : int
        The most L-BFGS steps on a module's lower weights. 0 leaves only the closed form for the upper ones.
    alpha : float or "auto"
        The L2 penalty on the upper weights. With early stopping, "auto" picks one from 1e-4 to 100 by generalised
        cross-validation of the first module. Otherwise it is 1e-4.
    weight_decay : float or "auto"
        The L2 penalty on the lower weights. With early stopping, "auto" lets the first module try 2, 0.2 and 0 divided
        by the number of rows. Otherwise it is 0.
    gamma : float
        The weight of a term that asks the hidden units to give back the scaled `X` too, through a linear decoder that
        is then dropped. Sparse rows are made dense for it, a block at a time.
    rbm : bool or RBM
        Where the first module's lower weights come from. True trains an RBM for 15 epochs, and False draws random
        numbers. A given `RBM` is cloned, and trained with this model's width and seed.
    rbm_rows : int
        The size of the random sample on which the RBM trains.
    init : {"previous", "rbm", "random", "mixed"}
        Where later modules start: from the tuned weights of the module below, from the first module's RBM, from random
        numbers, or from a mix of the three. The weights on lower outputs are always random.
    mix : tuple of three floats
        The shares of "previous", "rbm" and "random" in `init="mixed"`.
    mix_by : {"blend", "module", "unit"}
        Whether the shares weigh an average, or are the odds of a draw for each module or for each hidden unit.
    n_stacked : int or None
        The number of the latest outputs that a module sees. None is all of them.
    early_stopping : bool
        Whether development rows choose the number of steps and the depth. Without such rows it has no effect. With
        them and at least 30,000 training rows, each module's steps may read only a share of those.
    validation_fraction : float, "auto" or None
        The share of each class, or of the queries, that is held out as development rows unless `fit` gets `X_val`.
        "auto" aims at 200 rows, but takes at least a tenth and at most a fifth. None holds out nothing.
    patience : int
        The number of modules without a gain after which the stack stops growing.
    scale : bool
        Whether to scale the columns, by statistics that follow `sample_weight`. They are centred in any case.
    dtype : {"float64", "float32"}
        The type of the weights and of the products within a block of rows. "float32" is about twice as fast. Sums
        over blocks and the linear solve are always in float64.

    Attributes
    ----------
    n_modules_ : int
        The depth that was kept.
    modules_ : list of (ndarray, ndarray)
        A copy of each module's lower weights, which apply to the scaled columns and then to the outputs below, and of
        its upper weights. The last row of each is the bias.
    n_outputs_ : int
        The number of outputs of a module: one for each class or target.
    history_ : list of dict
        One record for each `module` that was trained, cut ones included. `error` and `validation_error` are in the
        measure that chooses the depth, and `loss` and `validation_loss` are squared errors on the scaled targets.
        `losses` is the objective at the start and after each step that was kept, and `evaluations` says how often it
        was evaluated. `alpha` and `weight_decay` are the penalties that were used.
    n_features_in_
    feature_names_in_
    """

    n_components: int = 100
    n_modules: int = 10
    _: KW_ONLY
    n_steps: int = 20
    alpha: float | str = "auto"
    weight_decay: float | str = 0.0
    gamma: float = 0.0
    rbm: Any = True
    rbm_rows: int = 20_000
    init: str = "previous"
    mix: tuple[float, float, float] = (1.0, 1.0, 1.0)
    mix_by: str = "unit"
    n_stacked: int | None = None
    early_stopping: bool = True
    validation_fraction: float | str | None = "auto"
    patience: int = 2
    scale: bool = True
    dtype: Any = "float64"
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "n_modules": rules.integer(1),
        "n_steps": rules.integer(0),
        "alpha": rules.AUTO | rules.number(0),
        "weight_decay": rules.AUTO | rules.number(0),
        "gamma": rules.number(0),
        "rbm": rules.FLAG | rules.instance(RBM, "an RBM"),
        "rbm_rows": rules.integer(1),
        "init": rules.one_of(*STRATEGIES, "mixed"),
        "mix": rules.Rule("three shares of at least 0, for previous, rbm and random", _are_shares),
        "mix_by": rules.one_of("blend", "module", "unit"),
        "n_stacked": rules.one_of(None) | rules.integer(1),
        "validation_fraction": rules.one_of(None, "auto") | rules.number(0, 1, "()"),
        "dtype": rules.one_of("float64", "float32"),
    }
    _takes_dask = True
    _accepts_sparse = True
    _structure = ("n_components", "n_stacked", "dtype")

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train a new stack. Ctrl-C keeps the modules that are finished.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_rows, n_features)
            The training rows.
        y : array of shape (n_rows,) or (n_rows, n_targets)
            Their labels or targets.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts. Only the ratios matter.
        X_val, y_val, sample_weight_val : optional
            Development rows of your own, in place of `validation_fraction` of `X`.
        """
        return self._fit((X, y, sample_weight, None), (X_val, y_val, sample_weight_val, None))

    @abstractmethod
    def _encoder(self, shards: Shards) -> Encoder:
        """It checks the targets, and at first sets `n_outputs_` and its like."""

    @abstractmethod
    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the factor of each output."""

    @abstractmethod
    def _predictions(self, outputs: np.ndarray) -> np.ndarray:
        """What `predict` gives for these outputs of a module."""

    def _encode(self, shards: Shards, encoder: Encoder) -> None:
        data.encode(shards, encoder)

    def _errors(self, shards: Shards, coding: Coding) -> tuple[float, float]:
        """The mean squared error of the latest outputs, and the error by which the depth is chosen."""
        weight, squared, error = shards.total(partial(error_sums, coding=coding))
        return float(squared / weight), float(error / weight)

    def _calibrate(self, outputs: list[Shards], coding: Coding) -> None:
        """Fit what turns the last outputs into probabilities, if the estimator gives any."""

    def _build(self) -> None:
        columns, outputs, width = self.n_features_in_, self.n_outputs_, int(self.n_components)
        self._keep = int(self.n_stacked or 0)

        def state(*shape: int, dtype: Any = self.dtype) -> gd.Variable:
            return gd.Variable(gd.zeros(shape, dtype), trainable=False)

        self._coding = Coding(*(state(size, dtype=gd.float64) for size in (columns, columns, outputs, outputs)))
        self._lower = [state(columns + self._stacked(m) + 1, width) for m in range(self.n_modules_)]
        self._upper = [state(width + 1, outputs) for _ in range(self.n_modules_)]

    def _state(self) -> dict[str, Any]:
        return {"coding": self._coding._asdict(), "lower": self._lower, "upper": self._upper}

    def _input_scale(self) -> tuple[Any, Any]:
        return self._coding.mean.numpy(), self._coding.factor.numpy()

    def _stacked(self, modules: int) -> int:
        """How many columns of outputs lie under the module that follows so many."""
        return self.n_outputs_ * int(min(modules, self.n_stacked or modules))

    def _fit(self, training: tuple[Any, ...], validation: tuple[Any, ...]) -> Self:
        """Each tuple is X, y, sample_weight, qid."""
        with self._fitting():
            if not self.rbm and (self.init == "rbm" or (self.init == "mixed" and self.mix[1])):
                raise ValueError(f"init={self.init!r} copies the RBM, so it needs rbm=True, or no share for it in mix")
            has_own = is_validated(*validation)
            width, steps = int(self.n_components), int(self.n_steps)
            learning.require_memory(width, 0, steps, is_dask(training[0]))
            rows = data.open_shards(self, training, reset=True)
            self._encode(rows, encoder := self._encoder(rows))
            widened = self.n_outputs_ + (self.n_features_in_ if self.gamma else 0)
            inputs = self.n_features_in_ + self._stacked(self.n_modules - 1)
            learning.require_memory(width, inputs + widened, steps, is_dask(training[0]))
            host, held = base.host_generator(self._generator), None
            if has_own:
                with prefixed("in the development rows (X_val, y_val)"):
                    self._encoder(held := data.open_shards(self, validation, reset=False))
                    self._encode(held, encoder)  # the classes weigh what they do in the training rows
            elif self.validation_fraction:
                held = data.hold_out(rows, self.validation_fraction, host.random())
            columns = data.column_statistics(rows)
            factor = columns.factor() if self.scale else np.ones(self.n_features_in_)
            coding = Coding(columns.mean, factor, *self._target_scale(rows))
            spread = float(np.linalg.norm(np.sqrt(columns.variance) * factor))
            self._grow(rows, held, coding, Starts(self, rows, coding, spread, host))
        return self

    def _grow(self, rows: Shards, held: Shards | None, coding: Coding, starts: Starts) -> None:
        best: Any = None
        try:
            for best in learning.grow(self, rows, held, coding, starts):  # noqa: B007
                pass
        except KeyboardInterrupt:
            if best:
                self._adopt(coding, *best)
            raise
        self._adopt(coding, *best)

    def _adopt(self, coding: Coding, stack: list[Module], outputs: list[Shards]) -> None:
        self.n_modules_: int = len(stack)
        self._build()
        for variables, values in zip((self._coding, self._lower, self._upper), (coding, *zip(*stack))):
            for variable, value in zip(variables, values):
                variable.assign(value)
        self._calibrate(outputs, coding)
        self._trained = True

    @property
    def modules_(self) -> list[Module]:
        """Each module's lower weights, on the scaled columns and the outputs below, and upper ones; biases last."""
        check_is_fitted(self)
        return [(w.numpy(), u.numpy()) for w, u in zip(self._lower, self._upper)]

    def predict(self, X: Any) -> Any:
        """The label with the highest output, or the expected `y`, of each row. A Dask `X` gives a lazy Dask array."""
        return self._predictions(self._outputs(X))

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """An iterator over what `predict` would give after each module."""
        check_is_fitted(self)
        if is_dask(X):
            return iter([self._cut_to(depth + 1).predict(X) for depth in range(self.n_modules_)])
        return (self._predictions(outputs) for outputs in self._stages(X))

    def _cut_to(self, depth: int) -> Self:
        twin = copy.copy(self)
        twin.n_modules_, twin._lower, twin._upper = depth, self._lower[:depth], self._upper[:depth]
        return twin

    def _stages(self, X: Any) -> Iterator[np.ndarray]:
        """Each module's outputs, in the units of y."""
        check_is_fitted(self)
        X = base.check_rows(self, X, reset=False)
        chunk, coding = data.Chunk(X, np.arange(X.shape[0])), Coding(*(part.numpy() for part in self._coding))
        for w, u in zip(self._lower, self._upper):
            chunk = passes.advance(chunk, coding, w.numpy(), u.numpy(), self._keep)
            yield model.unscaled(chunk.lower[-1], coding)

    def _outputs(self, X: Any) -> np.ndarray:
        return deque(self._stages(X), maxlen=1).pop()

    def _dense_scores(self, x: gd.Tensor) -> gd.Tensor:
        """`_outputs` as one graph, for export."""
        lower: tuple[gd.Tensor, ...] = ()
        for w, u in zip(self._lower, self._upper):
            lower = (*lower, model.output(x, lower, self._coding, w, u))[-self._keep :]
        return model.unscaled(lower[-1], self._coding)
