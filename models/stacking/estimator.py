"""DSNClassifier and DSNRegressor, and what they share with DSNRanker."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.labels import distinct_labels
from ..base.scores import accuracy, r_squared
from ..base.shards import Shards, is_dask
from ..boltzmann import RBM
from . import calibration, data, learning, model, passes, starts
from .learning import Module
from .metrics import error_sums
from .model import Coding

_RBM_EPOCHS = 15

ARGUMENTS = """

    n_components, n_modules, n_steps: the hidden units of a module, the most modules, and the most L-BFGS steps of each.
    alpha: the L2 penalty on the upper weights. "auto" estimates the best one if early stopping is at work.
    weight_decay: the L2 penalty on the lower weights. "auto" tries up to three if early stopping is at work.
    gamma: the weight of a term that asks the hidden units to give back X too.
    rbm, rbm_rows: whether an RBM, or which, gives the first lower weights; and on how many rows it trains.
    init: later modules start from the "previous" one, the "rbm", at "random", or "mixed".
    mix, mix_by: the shares of those three in "mixed", as a "blend" or as odds for each "module" or "unit".
    n_stacked: a module sees only so many of the latest outputs.
    early_stopping, validation_fraction, patience: whether held-out rows choose the steps and the depth, their share,
        and after how many modules without a gain the stack ends.
    scale, dtype: whether to scale the columns, and "float64" or "float32".
    random_state, device, verbose: the seed, where to compute, and whether to show progress.
"""


def _are_shares(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 3 and all(map(rules.number(0).accepts, x)) and sum(x) > 0


@dataclass(repr=False, eq=False)
class DeepStackingNetwork(base.Estimator, ABC):
    """The arguments and methods that the three estimators share."""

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
        "init": rules.one_of(*starts.STRATEGIES, "mixed"),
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
        """Train a new stack. Development rows are `X_val` if given, else `validation_fraction` of `X`."""
        return self._fit((X, y, sample_weight, None), (X_val, y_val, sample_weight_val, None))

    @abstractmethod
    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        """The labels or the table of targets of one chunk."""

    @abstractmethod
    def _encode(self, shards: Shards, reset: bool) -> Shards:
        """The shards with labels and queries as positions. With `reset`, also set `n_outputs_` and its like."""

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        targets = data.target_statistics(shards)
        return targets.mean, np.where(factor := targets.factor(damp_rare=False), factor, 1)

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
            if validation[0] is None and any(x is not None for x in validation):
                raise ValueError("the other validation arguments need X_val")
            if validation[0] is not None and validation[1] is None:
                raise ValueError("X_val needs its targets, as y_val")
            width, steps = int(self.n_components), int(self.n_steps)
            learning.require_memory(width, 0, steps, is_dask(training[0]))
            self.n_outputs_: int = 0
            rows = self._encode(data.open_shards(self, training, reset=True), reset=True)
            widened = self.n_outputs_ + (self.n_features_in_ if self.gamma else 0)
            inputs = self.n_features_in_ + self._stacked(self.n_modules - 1)
            learning.require_memory(width, inputs + widened, steps, is_dask(training[0]))
            host, held = base.host_generator(self._generator), None
            if validation[0] is not None:
                held = self._open_development(validation, training[1])
            elif self.validation_fraction:
                held = data.hold_out(rows, self.validation_fraction, host.random())
            columns = data.column_statistics(rows)
            factor = columns.factor() if self.scale else np.ones(self.n_features_in_)
            coding = Coding(columns.mean, factor, *self._target_scale(rows))
            spread = float(np.linalg.norm(np.sqrt(columns.variance) * factor))
            fresh = partial(starts.at_random, len(factor), width, spread, self._generator)
            bottom = starts.from_rbm(*self._fit_rbm(rows, host), coding, fresh) if self.rbm else fresh()
            self._grow(rows, held, coding, partial(self._start, bottom, fresh))
        return self

    def _grow(self, rows: Shards, held: Shards | None, coding: Coding, start: Callable[..., np.ndarray]) -> None:
        """Ctrl-C keeps the modules that are finished."""
        patience, best = int(self.patience) if held and self.early_stopping else None, None
        alpha = float(self.alpha) if self.alpha != "auto" else None if patience else learning.LEAST_AUTO_ALPHA
        tried = [prior / rows.total(data.count) for prior in learning.AUTO_PRIORS] if patience and self.n_steps else [0]
        decays = tuple(map(float, tried if self.weight_decay == "auto" else [self.weight_decay]))
        sizes, stacked = (int(self.n_modules), int(self.n_steps)), int(self.n_stacked or 0)
        recipe = learning.Recipe(*sizes, alpha, decays, float(self.gamma), stacked, patience, self.verbose)
        try:
            for best in learning.grow(rows, held, coding, recipe, start, self._errors, self.history_):  # noqa: B007
                pass
        except KeyboardInterrupt:
            if best:
                self._adopt(coding, *best)
            raise
        assert best
        self._adopt(coding, *best)

    def _open_development(self, validation: tuple[Any, ...], y: Any) -> Shards:
        if base.is_reordered(validation[1], known := list(getattr(y, "columns", ()))):
            raise ValueError(f"the columns of y_val must be in the same order as those of y, {known}")
        try:
            return self._encode(data.open_shards(self, validation, reset=False), reset=False)
        except ValueError as error:
            raise ValueError(f"in the development rows (X_val, y_val): {error}") from None

    def _fit_rbm(self, rows: Shards, host: np.random.Generator) -> tuple[RBM, base.Rows]:
        rbm = clone(self.rbm) if isinstance(self.rbm, RBM) else RBM(epochs=_RBM_EPOCHS, noise=1)
        if rbm.hidden != "binary":
            raise ValueError(f"rbm must have binary hidden units, as the modules are sigmoids, not {rbm.hidden!r} ones")
        seed = int(host.integers(2**63))
        rbm.set_params(n_components=self.n_components, random_state=seed, device=self.device, verbose=self.verbose)
        sample = data.sample(rows, int(self.rbm_rows), host)
        return rbm.fit(sample), sample

    def _start(self, bottom: gd.Tensor, fresh: Callable[[], gd.Tensor], below: list[Module]) -> np.ndarray:
        weights = bottom
        if below:
            candidates = [starts.without_outputs(below[-1][0], self.n_features_in_), bottom, fresh()]
            if self.init == "mixed":
                weights = starts.mix(candidates, self.mix, self.mix_by, self._generator)
            else:
                weights = candidates[starts.STRATEGIES.index(self.init)]
            weights = starts.with_outputs(weights, self._stacked(len(below)), self._generator)
        return gd.astype(weights, self.dtype).numpy()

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

    def _stages(self, X: Any) -> Iterator[np.ndarray]:
        """Each module's outputs, in the units of y."""
        X = base.check_rows(self, X, reset=False)
        chunk, coding = data.Chunk(X, np.arange(X.shape[0])), Coding(*(part.numpy() for part in self._coding))
        for w, u in zip(self._lower, self._upper):
            chunk = passes.advance(chunk, coding, w.numpy(), u.numpy(), self._keep)
            yield model.unscaled(gd.tensor(chunk.lower[-1]), coding).numpy()

    def _dense_scores(self, x: gd.Tensor) -> gd.Tensor:
        lower: tuple[gd.Tensor, ...] = ()
        for w, u in zip(self._lower, self._upper):
            lower = (*lower, model.output(x, lower, self._coding, w, u))[-self._keep :]
        return model.unscaled(lower[-1], self._coding)

    def _apply(self, finish: Callable[[Any, np.ndarray], np.ndarray], X: Any, depth: int | None = None) -> Any:
        """`finish(self, outputs)` at some depth, by default the full one. A Dask input gives a lazy Dask array."""
        check_is_fitted(self)
        if is_dask(X):
            from ..base.cluster import map_lazily

            # The copy holds on to this fit, whatever happens to the estimator before the result is computed.
            return map_lazily(partial(copy.copy(self)._apply, finish, depth=depth), X)
        return finish(self, next(islice(self._stages(X), (depth or self.n_modules_) - 1, None)))

    def _staged(self, finish: Callable[[Any, np.ndarray], np.ndarray], X: Any) -> Iterator[Any]:
        check_is_fitted(self)
        if is_dask(X):
            return (self._apply(finish, X, depth + 1) for depth in range(self.n_modules_))
        return (finish(self, outputs) for outputs in self._stages(X))

    def _predictions_beside(self: Any, X: Any, *columns: Any) -> list[Any]:
        """`predict(X)` and the columns that a score compares it with, on this machine."""
        if not is_dask(X):
            return [self.predict(X), *columns]
        from ..base.cluster import fetch

        return fetch(self.predict(X), *columns)


@dataclass(repr=False, eq=False)
class DSNClassifier(ClassifierMixin, DeepStackingNetwork):
    __doc__ = f"""A deep stacking network on one-hot targets.{ARGUMENTS}\
    class_weight: a dict from labels to weights, or "balanced".
    """

    _: KW_ONLY
    weight_decay: float | str = "auto"
    class_weight: dict[Any, float] | str | None = None

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        distinct_labels(y := base.check_labels(self, y, rows))  # names the row of a missing label
        return y

    def _encode(self, shards: Shards, reset: bool) -> Shards:
        if reset:
            self.classes_ = base.find_classes(data.distinct(shards, "y"))
            self.n_outputs_ = len(self.classes_)
        shards = data.encode(shards, "y", self.classes_)
        if reset:
            totals = shards.total(lambda chunk, size=self.n_outputs_: np.bincount(chunk.y, chunk.weights, size))
            self.class_weight_ = base.class_weights(self.class_weight, self.classes_, np.arange(len(totals)), totals)
            if np.count_nonzero(self.class_weight_) < 2:
                raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")
        return shards if self.class_weight is None else data.weigh_classes(shards, self.class_weight_)

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.n_outputs_), np.ones(self.n_outputs_)

    def _calibrate(self, outputs: list[Shards], coding: Coding) -> None:
        self.calibration_ = calibration.calibrate(outputs, coding)

    def _labels(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes_[outputs.argmax(1)]

    def _margins(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 1] - outputs[:, 0] if self.n_outputs_ == 2 else outputs

    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return gd.softmax(calibration.logits(gd.tensor(outputs), self.calibration_), 1).numpy()

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return gd.softmax(calibration.logits(self._dense_scores(x), self.calibration_), 1)

    def predict(self, X: Any) -> Any:
        """The label with the highest output."""
        return self._apply(DSNClassifier._labels, X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The labels after each module."""
        return self._staged(DSNClassifier._labels, X)

    def decision_function(self, X: Any) -> Any:
        """The last module's outputs; for two classes their difference, which is positive for the second."""
        return self._apply(DSNClassifier._margins, X)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each of `classes_`, calibrated on the development rows."""
        return self._apply(DSNClassifier._probabilities, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that get their label."""
        return accuracy(self, *self._predictions_beside(X, y, sample_weight))


class RealOutputs(RegressorMixin, DeepStackingNetwork):
    def _values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._dense_scores(x)[:, 0] if self.n_outputs_ == 1 else self._dense_scores(x)

    def predict(self, X: Any) -> Any:
        """The expected y of each row; with several targets, one column for each."""
        return self._apply(RealOutputs._values, X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """What `predict` would give after each module."""
        return self._staged(RealOutputs._values, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2, averaged over the targets."""
        return r_squared(self, *self._predictions_beside(X, y, sample_weight))


@dataclass(repr=False, eq=False)
class DSNRegressor(MultiOutputMixin, RealOutputs):
    __doc__ = "A deep stacking network on standardised real targets." + ARGUMENTS

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        return base.check_targets(self, y, rows).reshape(rows, -1)

    def _encode(self, shards: Shards, reset: bool) -> Shards:
        outputs = shards.collect(lambda chunk: chunk.y.shape[1])[0]
        if not reset and outputs != self.n_outputs_:
            raise ValueError(f"y_val has {outputs} columns, but y has {self.n_outputs_}")
        self.n_outputs_ = outputs
        return shards
