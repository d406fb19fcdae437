"""Schedules for the learning rate, as `optim.lr_scheduler`.

Each takes the optimiser first. Call its `step` after each epoch or each batch; t counts those calls. Their state is in
Variables, so `step` works inside a compiled function or between its calls, and compiles nothing again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from ..base.errors import located
from ..core import AllOrNothing, Operand, Variable, asarray, modes
from ..nn.module import Parts
from ..node import serials
from ..state import Watched
from .optimizer import Optimizer, ParamGroup, schedules
from .scalars import Scalar, advance, choose, cos, count, number, scalar

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "InverseTimeLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

Line = tuple[Scalar, Scalar]
"""A rate, as (slope, intercept) in the base rate."""

Factor = Callable[[Scalar], Scalar]


def _state(value: float) -> Variable:
    return Variable(value, trainable=False)


class Schedule(Watched):
    """What all schedules share: an `optimizer` and a count of steps."""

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

    def _changing(self, *own: Variable) -> AllOrNothing:
        return AllOrNothing([self._steps, *own, *(group.rate for group in self.optimizer.param_groups)])

    def _parts(self) -> Parts:
        return [("last_epoch", self._steps)]


class LRScheduler(Schedule):
    """The base of the schedules that set each group's rate to its base rate times `factor(t)`.

    If anything else changes a rate, the base rate follows, so schedules on one optimiser multiply. A group that is
    added later goes on from the rate that it was given.

    Parameters
    ----------
    optimizer : Optimizer
        Whose rates to set.
    base_rates : sequence of float, optional
        One for each group, by default its present rate.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        schedule = super().__new__(cls)  # here, so that copies are listed too
        schedules.add(schedule)
        return schedule

    def __init__(self, optimizer: Optimizer, base_rates: Sequence[float] | None = None) -> None:
        super().__init__(optimizer)
        self._serial = next(serials)
        self._bases = tuple(map(_state, base_rates or self.get_last_lr()))
        self._written = tuple(_state(0.0) for _ in self._bases)
        with self._changing():
            self._write(0, [scalar(base) for base in self._bases])

    def _take_group(self, group: ParamGroup) -> None:
        # No rate is -1, so the next step works the base rate out from the group's.
        self._bases += (_state(group.lr),)
        self._written += (_state(-1.0),)

    def factor(self, t: Scalar) -> Scalar:
        """The share of the base rate after `t` steps."""
        raise NotImplementedError(f"{type(self).__name__} must define factor")

    def _lines(self, t: Scalar) -> list[Line]:
        """The rate of each group after `t` steps."""
        return [(self.factor(t), 0.0)] * len(self._bases)

    def step(self) -> None:
        """Move on by one, be that an epoch or a batch. Call it after the optimiser's step."""
        bases, lines = [], self._lines(self.last_epoch)
        for rate, base, written, (slope, intercept) in zip(self.get_last_lr(), self._bases, self._written, lines):
            implied = (rate - intercept) / choose(slope == 0, 1.0, slope)
            bases.append(choose((rate == scalar(written)) | (slope == 0), scalar(base), implied))
        with self._changing(*self._bases, *self._written):
            self._write(advance(self._steps), bases)

    def _write(self, t: Scalar, bases: list[Scalar]) -> None:
        for i, (group, (slope, intercept)) in enumerate(zip(self.optimizer.param_groups, self._lines(t), strict=True)):
            group["lr"] = bases[i] * slope + intercept
            self._bases[i].assign(bases[i])
            self._written[i].assign(group.lr)

    def _parts(self) -> Parts:
        return [*super()._parts(), ("base_lrs", self._bases), ("last_lrs", self._written)]


class LambdaLR(LRScheduler):
    """Sets the rates of `optimizer` to their base rates times a function of your own.

    `lr_lambda` is that function of t, or a list with one for each group. In a compiled function t is traced, so write
    `gd.where` and `gd.minimum` in place of `if` and `min`.
    """

    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Iterable[Factor]) -> None:
        self.lr_lambda = lr_lambda if callable(lr_lambda) else tuple(lr_lambda)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        """The share of its base rate that the first group has after `t` steps."""
        return self._lines(t)[0][0]

    def _lines(self, t: Scalar) -> list[Line]:
        groups = len(self._bases)
        factors = [self.lr_lambda(t)] * groups if callable(self.lr_lambda) else [f(t) for f in self.lr_lambda]
        if len(factors) != groups:
            raise located(
                ValueError,
                f"LambdaLR has {len(factors)} functions for {groups} groups; set schedule.lr_lambda to one function, "
                "or to a list with one for each group",
            )
        return [(x if modes.trace else float(x), 0.0) for x in factors]


class StepLR(LRScheduler):
    """Multiplies the rates of `optimizer` by `gamma` once in every `step_size` steps."""

    _settings = ("step_size", "gamma")

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = count("step_size", step_size), number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return self.gamma ** (t // self.step_size)


class MultiStepLR(LRScheduler):
    """Multiplies the rates of `optimizer` by `gamma` whenever t reaches one of the `milestones`."""

    _settings = ("milestones", "gamma")

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = tuple(count("a milestone", x, 0) for x in milestones), number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return math.prod((choose(t >= milestone, self.gamma, 1.0) for milestone in self.milestones), start=1.0)


class ExponentialLR(LRScheduler):
    """Multiplies the rates of `optimizer` by `gamma` at every step."""

    _settings = ("gamma",)

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = number("gamma", gamma)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return self.gamma**t


class InverseTimeLR(LRScheduler):
    """Divides the base rates of `optimizer` by 1 + t / `decay_steps`, raised to `power`."""

    _settings = ("decay_steps", "power")

    def __init__(self, optimizer: Optimizer, decay_steps: float, power: float = 1.0) -> None:
        self.decay_steps, self.power = number("decay_steps", decay_steps, 1e-300), number("power", power)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return (1 + t / self.decay_steps) ** -self.power


class CosineAnnealingLR(LRScheduler):
    """Lowers the rates of `optimizer` along half a cosine wave, to `eta_min` at step `T_max`. Then they rise again."""

    _settings = ("T_max", "eta_min")

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = count("T_max", T_max), number("eta_min", eta_min)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        return (1 + cos(math.pi * (t / self.T_max))) / 2

    def _lines(self, t: Scalar) -> list[Line]:
        factor = self.factor(t)
        return [(factor, (1 - factor) * self.eta_min)] * len(self._bases)


class LinearLR(LRScheduler):
    """A warm-up or a linear decay of the rates of `optimizer`.

    Their share of the base rates goes from `start_factor` to `end_factor` in `total_iters` steps, and then stays.
    """

    _settings = ("start_factor", "end_factor", "total_iters")

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor = number("start_factor", start_factor), number("end_factor", end_factor)
        self.total_iters = count("total_iters", total_iters, 0)
        super().__init__(optimizer)

    def factor(self, t: Scalar) -> Scalar:
        on_the_way = self.start_factor + (self.end_factor - self.start_factor) * (t / max(self.total_iters, 1))
        return choose(t < self.total_iters, on_the_way, self.end_factor)


class SequentialLR(LRScheduler):
    """Runs several `schedulers` of one `optimizer`, one after another. Call `step` on this one only.

    Each of the `milestones` is the step at which the next schedule takes over, from its own t = 0.

    Examples
    --------
    >>> from graphdl.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
    >>> opt = optim.SGD([gd.Variable(0.0)], lr=1.0)
    >>> schedule = SequentialLR(opt, [LinearLR(opt, 0.25, total_iters=3), CosineAnnealingLR(opt, 10)], [3])
    >>> schedule.step()
    >>> opt.lr
    0.5
    """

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

    def _lines(self, t: Scalar) -> list[Line]:
        lines = self.schedulers[0]._lines(t)
        for schedule, start in zip(self.schedulers[1:], self.milestones):
            begun = t >= start
            later = schedule._lines(choose(begun, t - start, 0))
            lines = [(choose(begun, b[0], a[0]), choose(begun, b[1], a[1])) for a, b in zip(lines, later)]
        return lines

    def _parts(self) -> Parts:
        return [*super()._parts(), ("schedulers", self.schedulers)]


class ReduceLROnPlateau(Schedule):
    """Lowers the rates when a metric stops improving. Pass the metric to `step`.

    Parameters
    ----------
    optimizer : Optimizer
        Whose rates to lower.
    mode : {"min", "max"}
        Whether a better metric is smaller or larger.
    factor : float
        What the rates are multiplied by.
    patience : int
        How many steps in a row may fail to improve. The next failure lowers the rates.
    threshold : float
        By how much a metric must beat the best one so far.
    threshold_mode : {"rel", "abs"}
        Whether the threshold is a share of the best metric, or a plain difference.
    cooldown : int
        How many steps after a lowering do not count as failures.
    min_lr : float
        The lowest rate.
    eps : float
        A change of a rate that is smaller than this is not made.
    """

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
        with self._changing(self._best, self._bad, self._resting):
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
