"""Rates and counters as numbers, so that one formula serves eager and traced code.

Eagerly they are Python numbers, which cost little and make no compiled function bind its state again. Traced, they
are weakly typed tensors, which promote as Python floats do.
"""

import math
from typing import Any

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray, modes, traced_float
from ..ops import elementwise
from ..ops.checks import check_argument

Scalar = Any
"""A Python number, or a traced tensor that stands for a Python float."""


def scalar(variable: Variable) -> Scalar:
    return traced_float(variable) if modes.trace else variable.item()


def advance(counter: Variable, by: Operand = 1) -> Scalar:
    """Add to it, and give the new count."""
    counter.assign(counter + by if modes.trace else counter.item() + by)
    return scalar(counter)


def is_set(option: Scalar) -> bool:
    """Whether an option is not 0. Only such a one is ever traced."""
    return isinstance(option, Tensor) or option != 0


def choose(condition: Any, a: Scalar, b: Scalar) -> Scalar:
    return traced_float(elementwise.where(condition, a, b)) if modes.trace else a if condition else b


def cos(x: Scalar) -> Scalar:
    return traced_float(elementwise.cos(x)) if modes.trace else math.cos(x)


def root(x: Scalar) -> Scalar:
    return traced_float(elementwise.sqrt(x)) if modes.trace else math.sqrt(x)


def number(name: str, value: Any, least: float = 0, below: float = math.inf) -> float:
    """A setting as a Python float, if it lies in [least, below)."""
    if value is None or isinstance(value, str | tuple | list):
        raise located(TypeError, f"{name} must be a number, not {value!r}")
    if not least <= float(value) < below:
        raise located(ValueError, f"{name} must lie in [{least}, {below}), not {float(value)}")
    return float(value)


def check_not_negative(name: str, value: Operand, finite: bool = True) -> None:
    """For a rate, limit or threshold, which may be traced: a compiled call refuses the values that eager code does."""
    x = asarray(value) if isinstance(value, np.ndarray) else value
    holds = (x >= 0) & (x < math.inf) if finite else x >= 0
    check_argument(holds, f"{name} must be {'finite and ' if finite else ''}at least 0", value)


def count(name: str, value: Any, least: int = 1) -> int:
    """A setting as a Python integer, if it is whole and at least `least`."""
    if not number(name, value, least).is_integer():
        raise located(ValueError, f"{name} must be a whole number, not {value}")
    return int(value)
