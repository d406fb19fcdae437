"""Layers of units. Given its input a, a unit has the density p(y | a) = exp(a y - energy(y) - log_partition(a))."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator

MARGIN = 0.02
"""How far below 0 the input of an exponential unit is kept."""

ON = 4.0
"""The value of a bit that is on, among mixed units. Model files depend on it."""


class Units(nn.Module):
    """A layer of `size` units. Methods take rows, and those that give a logarithm give one term for each unit."""

    name: ClassVar[str]
    support: ClassVar[tuple[float, float]] = (0, 1)
    rest: ClassVar[float] = 0.0
    """The bias of an untrained unit."""

    def __init__(self, size: int, dtype: Any = gd.float32) -> None:
        self.size = size

    @property
    def plain(self) -> Units:
        """The layer without its label units."""
        return self

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        raise NotImplementedError

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        """The derivative of `log_partition`."""
        raise NotImplementedError

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        raise NotImplementedError

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        """An input that gives about this mean."""
        raise NotImplementedError

    def energy(self, y: gd.Tensor) -> gd.Tensor:
        return gd.zeros_like(y)

    def limit(self, a: gd.Tensor) -> gd.Tensor:
        """The nearest input at which the units have a distribution."""
        return a

    def fantasy(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        """The next state in the negative phase of learning."""
        return self.sample(a, generator)

    def attach(self, y: gd.Tensor, labels: Any) -> gd.Tensor:
        """States of the whole layer, from those of the plain units and the number of each row's class."""
        return y

    def log_probability(self, y: gd.Tensor, a: gd.Tensor) -> gd.Tensor:
        """log p(y | a) of each row."""
        return gd.sum(a * y - self.energy(y) - self.log_partition(a), -1)


class Binary(Units):
    name = "binary"

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        return gd.softplus(a)

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        return gd.sigmoid(a)

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        return generator.bernoulli(gd.sigmoid(a))

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        mean = gd.clip(mean, 1e-5, 1 - 1e-5)
        return gd.log(mean / (1 - mean))


class Gaussian(Units):
    """The energy is d² y², so the variance is 1 / (2 d²). It starts at 1."""

    name, support = "gaussian", (-math.inf, math.inf)

    def __init__(self, size: int, dtype: Any = gd.float32) -> None:
        self.size = size
        self.d = gd.Variable(gd.full((size,), math.sqrt(0.5), dtype=dtype), trainable=False)

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        variance = self.variance(a.dtype)
        return (a * a * variance + gd.log(2 * math.pi * variance)) / 2

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        return a * self.variance(a.dtype)

    def variance(self, dtype: Any) -> gd.Tensor:
        return 0.5 / gd.square(gd.astype(self.d, dtype))

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        return generator.normal(a.shape, self.mean(a), gd.sqrt(self.variance(a.dtype)), dtype=a.dtype)

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        return mean / self.variance(mean.dtype)

    def energy(self, y: gd.Tensor) -> gd.Tensor:
        return gd.square(self.d * y)


class Mixed(Gaussian):
    """Gaussian units, except that those marked in `bits` are 0 or `ON`.

    A bit that is 0 or 1 would vary too little to count beside Gaussian columns, and would learn slowly at their rate.
    """

    name = "mixed"

    def __init__(self, bits: np.ndarray, dtype: Any = gd.float32) -> None:
        super().__init__(len(bits), dtype)
        self.bits, self.binary = gd.tensor(bits), Binary(len(bits))

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        return gd.where(self.bits, self.binary.log_partition(ON * a), super().log_partition(a))

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        return gd.where(self.bits, ON * self.binary.mean(ON * a), super().mean(a))

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        return gd.where(self.bits, ON * self.binary.sample(ON * a, generator), super().sample(a, generator))

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        return gd.where(self.bits, self.binary.input_for(mean / ON) / ON, super().input_for(mean))

    def energy(self, y: gd.Tensor) -> gd.Tensor:
        return gd.where(self.bits, 0, super().energy(y))


class Exponential(Units):
    """The rate is -a, so a must be negative."""

    name, support, rest = "exponential", (0, math.inf), -1.0

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        return -gd.log(-a)

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        return -1 / a

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        return gd.log1p(-generator.uniform(a.shape, dtype=a.dtype)) / a

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        return self.limit(-1 / gd.maximum(mean, 1e-2))

    def limit(self, a: gd.Tensor) -> gd.Tensor:
        return gd.where(a > -MARGIN, -MARGIN, a)


class TruncatedExponential(Units):
    """A density on [0, 1]. The closed forms cancel near a = 0, where training starts, so series take over there."""

    name = "truncated_exponential"

    @staticmethod
    def _terms(a: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor, gd.Tensor, gd.Tensor]:
        """Where the series holds, a², and for elsewhere q = |a| and 1 - exp(-q)."""
        near = gd.abs(a) < (0.05 if a.dtype == gd.float64 else 0.5)
        q = gd.where(near, 1, gd.abs(a))
        return near, a * a, q, -gd.expm1(-q)

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        near, s, q, e = self._terms(a)
        return gd.where(near, a / 2 + s * (1 / 24 - s * (1 / 2880 - s / 181440)), gd.maximum(a, 0) + gd.log(e / q))

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        near, s, q, e = self._terms(a)
        lower = 1 / q - gd.exp(-q) / e
        return gd.where(near, 0.5 + a * (1 / 12 - s * (1 / 720 - s / 30240)), gd.where(a > 0, 1 - lower, lower))

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        u, q = generator.uniform(a.shape, dtype=a.dtype), gd.maximum(gd.abs(a), 1e-20)
        distance = -gd.log1p(gd.where(a > 0, 1 - u, u) * gd.expm1(-q)) / q  # from the likelier end
        return gd.clip(gd.where(a > 0, 1 - distance, distance), 0, 1)

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        x = gd.clip(2 * mean - 1, -0.98, 0.98)  # the Langevin function of a / 2, whose inverse this approximates
        return 2 * x * (3 - x * x) / (1 - x * x)


class Labelled(Units):
    """Other units, and after them a group of `classes` units of which exactly one is on."""

    def __init__(self, units: Units, classes: int) -> None:
        self.units, self.classes, self.size = units, classes, units.size + classes

    @property
    def plain(self) -> Units:
        return self.units

    def _joined(self, x: gd.Tensor, of_units: Any, of_labels: Any) -> gd.Tensor:
        return gd.concat([of_units(x[..., : -self.classes]), of_labels(x[..., -self.classes :])], axis=-1)

    def log_partition(self, a: gd.Tensor) -> gd.Tensor:
        def shared_out(a: gd.Tensor) -> gd.Tensor:
            return gd.broadcast_to(gd.logsumexp(a, -1, keepdims=True) / self.classes, a.shape)

        return self._joined(a, self.units.log_partition, shared_out)

    def mean(self, a: gd.Tensor) -> gd.Tensor:
        return self._joined(a, self.units.mean, lambda a: gd.softmax(a, -1))

    def sample(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        n = self.units.size
        return self.attach(self.units.sample(a[..., :n], generator), generator.categorical(a[..., n:]))

    def fantasy(self, a: gd.Tensor, generator: Generator) -> gd.Tensor:
        return self._joined(a, lambda a: self.units.sample(a, generator), lambda a: gd.softmax(a, -1))

    def input_for(self, mean: gd.Tensor) -> gd.Tensor:
        return self._joined(mean, self.units.input_for, lambda p: gd.log(gd.maximum(p, 1e-5)))

    def energy(self, y: gd.Tensor) -> gd.Tensor:
        return self._joined(y, self.units.energy, gd.zeros_like)

    def limit(self, a: gd.Tensor) -> gd.Tensor:
        return self._joined(a, self.units.limit, gd.asarray) if isinstance(self.units, Exponential) else a

    def attach(self, y: gd.Tensor, labels: Any) -> gd.Tensor:
        return gd.concat([y, gd.astype(labels[..., None] == gd.arange(self.classes), y.dtype)], axis=-1)


UNITS: dict[str, type[Units]] = {kind.name: kind for kind in (Binary, Gaussian, Exponential, TruncatedExponential)}
