"""DeepStackingNetwork: how modules are trained in turn, how the depth is chosen, and how the stack is applied."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

import graphdl as gd

from ..base import Estimator, Rows, check_rows, host_generator, is_reordered, rules
from ..boltzmann import RBM
from . import blocks, intake, starts
from .blocks import Chunk, Coding
from .metrics import error_sums
from .shards import Shards, is_dask, local_memory
from .tuning import HISTORY, Objective, Point, descend

_RBM_EPOCHS = 15
_STEPS_WITHOUT_GAIN = 5


def _are_shares(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 3 and all(map(rules.number(0).accepts, x)) and sum(x) > 0


Module = tuple[np.ndarray, np.ndarray]
"""Lower and upper weights."""


@dataclass(repr=False, eq=False)
class DeepStackingNetwork(Estimator, ABC):
    """The arguments and methods that the three estimators share. See docs/stacking.md."""

    n_components: int = 100
    n_modules: int = 10
    _: KW_ONLY
    n_steps: int = 20
    alpha: float = 1e-4
    gamma: float = 0.0
    rbm: Any = True
    rbm_rows: int = 20_000
    init: str = "previous"
    mix: tuple[float, float, float] = (1.0, 1.0, 1.0)
    mix_by: str = "unit"
    n_stacked: int | None = None
    early_stopping: bool = True
    validation_fraction: float | None = 0.1
    patience: int = 2
    scale: bool = True
    dtype: Any = "float64"
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "n_modules": rules.integer(1),
        "n_steps": rules.integer(0),
        "gamma": rules.number(0),
        "rbm": rules.FLAG | rules.instance(RBM, "an RBM"),
        "rbm_rows": rules.integer(1),
        "init": rules.one_of(*starts.STRATEGIES, "mixed"),
        "mix": rules.Rule("three shares of at least 0, for previous, rbm and random", _are_shares),
        "mix_by": rules.one_of("blend", "module", "unit"),
        "n_stacked": rules.one_of(None) | rules.integer(1),
        "validation_fraction": rules.one_of(None) | rules.number(0, 1, "()"),
        "dtype": rules.one_of("float64", "float32"),
    }
    _structure = ("n_components", "n_stacked", "dtype")

    @abstractmethod
    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        """The labels or the table of targets of one chunk."""

    @abstractmethod
    def _encode(self, shards: Shards, reset: bool) -> Shards:
        """The shards with labels and queries as positions. With `reset`, also set `n_outputs_` and its like."""

    @abstractmethod
    def predict(self, X: Any) -> Any:
        """A result for each row."""

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        return intake.target_scale(shards)

    def _errors(self, shards: Shards, coding: Coding) -> tuple[float, float]:
        """The mean squared error of the latest outputs, and the error by which the depth is chosen."""
        weight, squared, error = shards.total(partial(error_sums, coding=coding))
        return float(squared / weight), float(error / weight)

    def _calibrate(self, shards: Shards, coding: Coding) -> None:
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
            self._require_memory(training[0], 0, 0)
            self.n_outputs_: int = 0
            rows = self._encode(intake.open_shards(self, training, reset=True), reset=True)
            widened = self.n_outputs_ + (self.n_features_in_ if self.gamma else 0)
            self._require_memory(training[0], self.n_features_in_ + self._stacked(self.n_modules - 1), widened)
            host, held = host_generator(self._generator), None
            if validation[0] is not None:
                held = self._open_development(validation, training[1])
            elif self.validation_fraction:
                held = intake.hold_out(rows, float(self.validation_fraction), host.random())
            mean, factor, spread = intake.column_scale(rows, self.scale)
            coding = Coding(mean, factor, *self._target_scale(rows))
            fresh = partial(starts.at_random, len(mean), int(self.n_components), spread, self._generator)
            bottom = starts.from_rbm(*self._fit_rbm(rows, host), coding, fresh) if self.rbm else fresh()
            self._grow(rows, held, coding, partial(self._start, bottom, fresh))
        return self

    def _open_development(self, validation: tuple[Any, ...], y: Any) -> Shards:
        if is_reordered(validation[1], known := list(getattr(y, "columns", ()))):
            raise ValueError(f"the columns of y_val must be in the same order as those of y, {known}")
        try:
            return self._encode(intake.open_shards(self, validation, reset=False), reset=False)
        except ValueError as error:
            raise ValueError(f"in the development rows (X_val, y_val): {error}") from None

    def _require_memory(self, X: Any, inputs: int, outputs: int) -> None:
        """Refuse a model whose sums, with the copies that a solve and the optimiser make, cannot fit."""
        width = int(self.n_components)
        gram, weights = 8 * width**2, 8 * width * (inputs + outputs)
        needs = {"this machine": (5 * gram + (3 * min(int(self.n_steps), HISTORY) + 8) * weights, local_memory())}
        if is_dask(X):
            from .cluster import worker_memory

            needs["a thread of the smallest worker"] = (2 * gram + 4 * weights, worker_memory())
        for place, (needed, memory) in needs.items():
            if needed > memory:
                cause, cure = ("Gram matrix", "") if gram > weights else ("weights", ", or select fewer columns")
                raise MemoryError(
                    f"n_components={width} needs about {needed / 1e9:,.1f} GB, mostly for the {cause}, and {place} "
                    f"has {memory / 1e9:,.1f} GB; lower n_components{cure}"
                )

    def _fit_rbm(self, rows: Shards, host: np.random.Generator) -> tuple[RBM, Rows]:
        rbm = clone(self.rbm) if isinstance(self.rbm, RBM) else RBM(epochs=_RBM_EPOCHS, noise=1)
        if rbm.hidden != "binary":
            raise ValueError(f"rbm must have binary hidden units, as the modules are sigmoids, not {rbm.hidden!r} ones")
        seed = int(host.integers(2**63))
        rbm.set_params(n_components=self.n_components, random_state=seed, device=self.device, verbose=self.verbose)
        sample = intake.sample(rows, int(self.rbm_rows), host)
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

    def _grow(
        self, rows: Shards, held: Shards | None, coding: Coding, start: Callable[[list[Module]], np.ndarray]
    ) -> None:
        """Add modules until the development error has turned. Ctrl-C keeps those that are finished."""
        stack: list[Module] = []
        depth, lowest, outputs = 0, (np.inf, np.inf), rows
        try:
            while len(stack) < min(self.n_modules, depth + self.patience):
                objective = Objective(rows, coding, float(self.alpha), float(self.gamma))
                point, losses = self._tune(objective, held, start(stack), len(stack) + 1)
                stack.append(self._module(point))
                record: dict[str, Any] = {"module": len(stack), "losses": losses, "alpha": point.solution.alpha}
                record["evaluations"] = objective.evaluations
                for prefix, shards in ("", rows), ("validation_", held):
                    if shards:
                        shards.update(self._advance(stack[-1], coding))
                        record[f"{prefix}loss"], record[f"{prefix}error"] = self._errors(shards, coding)
                self.history_.append(record)
                errors = record.get("validation_error", 0), record.get("validation_loss", 0)
                if errors < lowest or not (held and self.early_stopping):
                    depth, lowest, outputs = len(stack), errors, (held or rows).copy().update(_outputs_only)
            self._adopt(stack[:depth], coding, outputs)
        except KeyboardInterrupt:
            if depth:
                self._adopt(stack[:depth], coding, outputs)
            raise

    def _tune(
        self, objective: Objective, held: Shards | None, start: np.ndarray, number: int
    ) -> tuple[Point, list[float]]:
        """A module's last point, or with early stopping its best; and the objective at each step up to there."""
        coding, losses, lowest, chosen = objective.coding, [], np.inf, 0
        with tqdm(total=self.n_steps, desc=f"module {number}", unit=" steps", disable=not self.verbose) as bar:
            for step, point in enumerate(descend(objective, start, int(self.n_steps))):
                losses.append(point.solution.loss)
                shown = {"objective": losses[-1]}
                if held and (self.early_stopping or self.verbose):
                    advance = self._advance(self._module(point), coding)
                    weight, squared, _ = held.total(partial(_errors_after, advance, coding))
                    shown["validation_loss"] = squared / weight
                if not (step and held and self.early_stopping) or shown["validation_loss"] < lowest:
                    best, chosen, lowest = point, step, shown.get("validation_loss", lowest)
                bar.set_postfix(shown, refresh=False)
                bar.update(step > 0)
                if step - chosen >= _STEPS_WITHOUT_GAIN:
                    break
        return best, losses[: chosen + 1]

    def _module(self, point: Point) -> Module:
        return point.lower, point.solution.upper[:, : self.n_outputs_].astype(self.dtype)  # the rest is the decoder

    def _advance(self, module: Module, coding: Coding) -> Callable[[Chunk], Chunk]:
        return partial(blocks.advance, coding=coding, w=module[0], u=module[1], keep=int(self.n_stacked or 0))

    def _adopt(self, stack: list[Module], coding: Coding, outputs: Shards) -> None:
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
        X = check_rows(self, X, reset=False)
        chunk, coding = Chunk(X, np.arange(X.shape[0])), Coding(*(part.numpy() for part in self._coding))
        for w, u in zip(self._lower, self._upper):
            chunk = blocks.advance(chunk, coding, w.numpy(), u.numpy(), self._keep)
            yield blocks.unscaled(gd.tensor(chunk.lower[-1]), coding).numpy()

    def _dense_scores(self, x: gd.Tensor) -> gd.Tensor:
        lower: tuple[gd.Tensor, ...] = ()
        for w, u in zip(self._lower, self._upper):
            lower = (*lower, blocks.output(x, lower, self._coding, w, u))[-self._keep :]
        return blocks.unscaled(lower[-1], self._coding)

    def _apply(self, finish: Callable[[Any, np.ndarray], np.ndarray], X: Any, depth: int | None = None) -> Any:
        """`finish(self, outputs)` at some depth, by default the full one. A Dask input gives a lazy Dask array."""
        check_is_fitted(self)
        if is_dask(X):
            from .cluster import map_lazily

            # The copy holds on to this fit, whatever happens to the estimator before the result is computed.
            return map_lazily(partial(copy.copy(self)._apply, finish, depth=depth), X)
        stages = self._stages(X)
        for _ in range(depth or self.n_modules_):
            outputs = next(stages)
        return finish(self, outputs)

    def _staged(self, finish: Callable[[Any, np.ndarray], np.ndarray], X: Any) -> Iterator[Any]:
        check_is_fitted(self)
        if is_dask(X):
            return (self._apply(finish, X, depth + 1) for depth in range(self.n_modules_))
        return (finish(self, outputs) for outputs in self._stages(X))

    def _predictions_beside(self, X: Any, *columns: Any) -> list[Any]:
        """`predict(X)` and the columns that a score compares it with, on this machine."""
        if not is_dask(X):
            return [self.predict(X), *columns]
        from .cluster import fetch

        return fetch(self.predict(X), *columns)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _errors_after(advance: Callable[[Chunk], Chunk], coding: Coding, chunk: Chunk) -> np.ndarray:
    return error_sums(advance(chunk), coding)


def _outputs_only(chunk: Chunk) -> Chunk:
    return chunk._replace(X=None, lower=chunk.lower[-1:])
