"""Schedules for the rate, as `optim.lr_scheduler`.

Their state is in Variables, so `step()` works inside a compiled function or between its calls, and never recompiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from ..base.errors import located
from ..core import Operand, Variable, asarray, modes
from ..nn.module import Parts
from ..node import serials
from ..state import Watched
from .optimizer import Optimizer
from .scalars import Scalar, advance, choose, cos, count, number, scalar


def _state(value: float) -> Variable:
    return Variable(value, trainable=False)


class Schedule(Watched):
    """What all schedules share: an optimiser and a count of steps."""

    _settings: tuple[str, ...] = ()  # the attributes that a checkpoint stores

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise located(TypeError, f"a schedule takes an optimiser first, not a {type(optimizer).__name__}")
        self.optimizer, self._steps = optimizer, _state(0)

    @property
    def last_epoch(self) -> Scalar:
        """How often `step` has been called."""
        return scalar(self._steps)

    def get_last_lr(self) -> list[Scalar]:
        """The rate of each group."""
        return [group.lr for group in self.optimizer.param_groups]

    def _parts(self) -> Parts:
        return [("last_epoch", self._steps)]


class LRScheduler(Schedule):
    """Sets each group's rate to its base rate times `factor(t)`, where t counts the calls of `step`.

    If anything else changes a rate, the base rate follows. So schedules on one optimiser multiply.
    """

    def __init__(self, optimizer: Optimizer, base_rates: Sequence[float] | None = None) -> None:
        super().__init__(optimizer)
        self._serial = next(serials)
        self._bases = tuple(map(_state, base_rates or self.get_last_lr()))
        self._written = tuple(_state(0.0) for _ in self._bases)
        self._write(0, [scalar(base) for base in self._bases])

    def factor(self, t: Scalar) -> Scalar:
        """The share of the base rate after `t` steps."""
        raise NotImplementedError(f"{type(self).__name__} must define factor")

    def _line(self, t: Scalar) -> tuple[Scalar, Scalar]:
        """The rate after `t` steps, as (slope, intercept) in the base rate."""
        return self.factor(t), 0.0

    def step(self) -> None:
        """Move on by one, be that an epoch or a batch. Call it after the optimiser's step."""
        if len(self.optimizer.param_groups) != len(self._bases):
            raise located(ValueError, "the optimiser has gained a group since this schedule was made; make a new one")
        slope, intercept = self._line(self.last_epoch)
        bases = []
        for rate, base, written in zip(self.get_last_lr(), self._bases, self._written):
            implied = (rate - intercept) / choose(slope == 0, 1.0, slope)
            bases.append(choose((rate == scalar(written)) | (slope == 0), scalar(base), implied))
        self._write(self.last_epoch + 1, bases)
        advance(self._steps)

    def _write(self, t: Scalar, bases: list[Scalar]) -> None:
        slope, intercept = self._line(t)
        for group, base, kept, written in zip(self.optimizer.param_groups, bases, self._bases, self._written):
            group["lr"] = base * slope + intercept
            kept.assign(base)
            written.assign(group.lr)

    def _parts(self) -> Parts:
        return [*super()._parts(), ("base_lrs", self._bases), ("last_lrs", self._written)]


class LambdaLR(LRScheduler):
    """The factor is `lr_lambda(t)`. In a compiled function t is traced: use gd.where and gd.minimum, not if and min."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Scalar], Scalar]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return self.lr_lambda(t) if modes.trace else float(self.lr_lambda(t))


class StepLR(LRScheduler):
    """The factor is gamma ** (t // step_size)."""

    _settings = ("step_size", "gamma")

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = count("step_size", step_size), number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return self.gamma ** (t // self.step_size)


class MultiStepLR(LRScheduler):
    """The rate is multiplied by gamma at each of the milestones."""

    _settings = ("milestones", "gamma")

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = tuple(count("a milestone", x, 0) for x in milestones), number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return math.prod((choose(t >= milestone, self.gamma, 1.0) for milestone in self.milestones), start=1.0)


class ExponentialLR(LRScheduler):
    """The factor is gamma ** t."""

    _settings = ("gamma",)

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return self.gamma**t


class InverseTimeLR(LRScheduler):
    """The factor is 1 / (1 + t / decay_steps) ** power."""

    _settings = ("decay_steps", "power")

    def __init__(self, optimizer: Optimizer, decay_steps: float, power: float = 1.0) -> None:
        self.decay_steps, self.power = number("decay_steps", decay_steps, 1e-300), number("power", power)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return (1 + t / self.decay_steps) ** -self.power


class CosineAnnealingLR(LRScheduler):
    """Half a cosine wave from the base rate down to `eta_min` at t = T_max. After that it rises again."""

    _settings = ("T_max", "eta_min")

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = count("T_max", T_max), number("eta_min", eta_min)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return (1 + cos(math.pi * (t / self.T_max))) / 2

    def _line(self, t: Scalar) -> tuple[Scalar, Scalar]:
        factor = self.factor(t)
        return factor, (1 - factor) * self.eta_min


class LinearLR(LRScheduler):
    """A warm-up, or a linear decay: the factor goes from `start_factor` to `end_factor` in `total_iters` steps."""

    _settings = ("start_factor", "end_factor", "total_iters")

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor = number("start_factor", start_factor), number("end_factor", end_factor)
        self.total_iters = count("total_iters", total_iters)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        on_the_way = self.start_factor + (self.end_factor - self.start_factor) * (t / self.total_iters)
        return choose(t < self.total_iters, on_the_way, self.end_factor)


class SequentialLR(LRScheduler):
    """One schedule after another, each starting from its own t = 0 at a milestone. Step only this one."""

    _settings = ("milestones",)

    def __init__(self, optimizer: Optimizer, schedulers: Iterable[LRScheduler], milestones: Iterable[int]) -> None:
        self.schedulers, self.milestones = tuple(schedulers), tuple(count("a milestone", x, 0) for x in milestones)
        if len(self.schedulers) != len(self.milestones) + 1 or list(self.milestones) != sorted(self.milestones):
            raise located(ValueError, "SequentialLR needs one milestone between each two schedules, in rising order")
        if any(not isinstance(x, LRScheduler) or x.optimizer is not optimizer for x in self.schedulers):
            raise located(ValueError, "SequentialLR takes schedules of its own optimiser, and no ReduceLROnPlateau")
        # Each schedule has scaled the rates when it was made, so only the first knows what they were.
        first = min(self.schedulers, key=lambda x: x._serial)
        super().__init__(optimizer, [scalar(base) for base in first._bases])
        self._serial = first._serial

    def _line(self, t: Scalar) -> tuple[Scalar, Scalar]:
        slope, intercept = self.schedulers[0]._line(t)
        for schedule, start in zip(self.schedulers[1:], self.milestones):
            later = schedule._line(choose(t >= start, t - start, 0))
            slope, intercept = choose(t >= start, later[0], slope), choose(t >= start, later[1], intercept)
        return slope, intercept

    def _parts(self) -> Parts:
        return [*super()._parts(), ("schedulers", self.schedulers)]


class ReduceLROnPlateau(Schedule):
    """Multiplies the rates by `factor` once a metric has failed to improve more than `patience` times in a row."""

    _settings = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr", "eps")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise located(ValueError, "mode must be 'min' or 'max', and threshold_mode 'rel' or 'abs'")
        super().__init__(optimizer)
        self.mode, self.threshold_mode = mode, threshold_mode
        self.factor = number("factor", factor, below=1)
        self.patience, self.cooldown = count("patience", patience, 0), count("cooldown", cooldown, 0)
        self.threshold, self.min_lr = number("threshold", threshold), number("min_lr", min_lr)
        self.eps = number("eps", eps)
        self._best = _state(math.inf if mode == "min" else -math.inf)
        self._bad, self._resting = _state(0.0), _state(0.0)

    def step(self, metrics: Operand) -> None:
        """Take note of the latest value of the metric. NaN is no improvement."""
        metric = asarray(metrics, "float64").reshape(())
        value, best, resting = metric if modes.trace else metric.item(), scalar(self._best), scalar(self._resting)
        relative = self.threshold_mode == "rel"
        margin = self.threshold * (choose(abs(best) < math.inf, abs(best), 0.0) if relative else 1.0)
        improved = value < best - margin if self.mode == "min" else value > best + margin
        bad = choose(improved | (resting > 0), 0.0, scalar(self._bad) + 1)
        fires = bad > self.patience
        for group in self.optimizer.param_groups:
            lowered = choose(group.lr * self.factor < self.min_lr, self.min_lr, group.lr * self.factor)
            group["lr"] = choose(fires & (group.lr - lowered > self.eps), lowered, group.lr)
        self._best.assign(choose(improved, value, best))
        self._bad.assign(choose(fires, 0.0, bad))
        self._resting.assign(choose(fires, self.cooldown, choose(resting > 0, resting - 1, 0.0)))
        advance(self._steps)

    def _parts(self) -> Parts:
        own = {"best": self._best, "num_bad_epochs": self._bad, "cooldown_counter": self._resting}
        return [*super()._parts(), *own.items()]
