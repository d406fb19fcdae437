"""What the arguments of estimators may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rule:
    """A set of values, in words and as a test. `a | b` accepts the values of both."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: Rule) -> Rule:
        return Rule(f"{self.description} or {other.description}", lambda x: self.accepts(x) or other.accepts(x))


def check(name: str, value: Any, rule: Rule) -> Any:
    """`value`, if `rule` accepts it."""
    if not rule.accepts(value):
        raise ValueError(f"{name} must be {rule.description}, not {value!r}")
    return value


def integer(least: int) -> Rule:
    return Rule(f"an integer of at least {least}", lambda x: _is_number(x, Integral) and x >= least)


def number(low: float, high: float = math.inf, ends: str = "[)") -> Rule:
    """A number in an interval, whose `ends` are written as in mathematics."""

    def accepts(x: Any) -> bool:
        return _is_number(x, Real) and (low < x < high or (x == low and "[" in ends) or (x == high and "]" in ends))

    return Rule(f"a number in {ends[0]}{low}, {high}{ends[1]}", accepts)


def one_of(*choices: str | None) -> Rule:
    description = ("one of " if len(choices) > 1 else "") + ", ".join(map(repr, choices))
    return Rule(description, lambda x: isinstance(x, str | None) and x in choices)


def instance(kind: Any, description: str) -> Rule:
    return Rule(description, lambda x: isinstance(x, kind))


def _is_number(x: Any, kind: Any) -> bool:
    return isinstance(x, kind) and not isinstance(x, bool)


def _are_sizes(x: Any) -> bool:
    is_sequence = isinstance(x, tuple | list | range) or (isinstance(x, np.ndarray) and x.ndim == 1)
    return all(map(integer(1).accepts, x if is_sequence else [x]))


AUTO = one_of("auto")
FLAG = instance(bool | np.bool_, "True or False")
POSITIVE = number(0, ends="()")

COMMON = {
    "alpha": number(0),
    "batch_size": integer(1),
    "class_weight": one_of(None, "balanced") | instance(Mapping, "a dict from labels to weights"),
    "device": one_of(None) | instance(str, "the name of a device"),
    "dropout": number(0, 1),
    "early_stopping": FLAG,
    "epochs": integer(1),
    "hidden_layer_sizes": Rule("positive integers, such as (100, 50)", _are_sizes),
    "l1_ratio": number(0, 1, "[]"),
    "learning_rate": POSITIVE,
    "n_components": integer(1),
    "patience": integer(1),
    "random_state": one_of(None) | integer(0) | instance(np.random.RandomState | np.random.Generator, "a generator"),
    "scale": FLAG,
    "shuffle": FLAG,
    "tol": number(0),
    "validation_fraction": number(0, 1, "()"),
    "verbose": FLAG | integer(0),
}
"""The rule for each argument whose name means the same in every model."""
