"""Initial weights, as `nn.init`. Each function assigns to a Variable and returns it.

Weights have shape (in, out), so the fan-in is the number of rows. Any further leading axes multiply both fans.
"""

import math

from ..base.errors import located
from ..core import Variable
from ..random import Generator, default_generator

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the spread of a signal through `nonlinearity`. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise located(ValueError, f"no gain is known for {nonlinearity!r}; choose from {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def constant_(tensor: Variable, val: float) -> Variable:
    """Fill a Variable with `val`."""
    return _variable(tensor).assign(val)


def zeros_(tensor: Variable) -> Variable:
    """Fill a Variable with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Variable) -> Variable:
    """Fill a Variable with 1."""
    return constant_(tensor, 1)


def uniform_(tensor: Variable, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Variable:
    """Fill a Variable with uniform draws from `a` up to `b`, taken from `generator` or the default stream."""
    return _variable(tensor).assign((generator or default_generator).uniform(tensor.shape, a, b, dtype=tensor.dtype))


def normal_(tensor: Variable, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Variable:
    """Fill a Variable with Gaussian draws of this `mean` and `std`, taken from `generator` or the default stream."""
    return _variable(tensor).assign(
        (generator or default_generator).normal(tensor.shape, mean, std, dtype=tensor.dtype)
    )


def xavier_uniform_(tensor: Variable, gain: float = 1.0, generator: Generator | None = None) -> Variable:
    """Fill a weight by Glorot's rule, with uniform draws of variance gain**2 * 2 / (fan_in + fan_out).

    `calculate_gain` gives the `gain` for an activation. The draws come from `generator` or the default stream.
    """
    bound = math.sqrt(3) * _glorot_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Variable, gain: float = 1.0, generator: Generator | None = None) -> Variable:
    """`xavier_uniform_` with Gaussian draws, and the same `gain` and `generator`."""
    return normal_(tensor, 0.0, _glorot_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Variable,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Variable:
    """Fill a weight by He's rule, with uniform draws of variance gain**2 / fan. By default that is 2 / fan_in.

    Parameters
    ----------
    tensor : Variable
        The weight.
    a : float
        The negative slope, if the activation is "leaky_relu".
    mode : {"fan_in", "fan_out"}
        Whether to keep the spread of the forward or of the backward pass.
    nonlinearity : str
        The activation that follows, from which `calculate_gain` gives the gain.
    generator : gd.random.Generator, optional
        The stream to draw from.
    """
    bound = math.sqrt(3) * _he_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Variable,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Variable:
    """`kaiming_uniform_` with Gaussian draws, and the same `a`, `mode`, `nonlinearity` and `generator`."""
    return normal_(tensor, 0.0, _he_std(tensor, a, mode, nonlinearity), generator)


def _variable(tensor: Variable) -> Variable:
    if not isinstance(tensor, Variable):
        raise located(TypeError, f"nn.init fills a Variable, such as layer.weight, not a {type(tensor).__name__}")
    return tensor


def _fans(tensor: Variable) -> dict[str, int]:
    if _variable(tensor).ndim < 2:
        raise located(ValueError, f"shape {tensor.shape} has no fan-in and fan-out; for a bias use nn.init.zeros_")
    *field, rows, columns = tensor.shape
    return {"fan_in": max(math.prod(field) * rows, 1), "fan_out": max(math.prod(field) * columns, 1)}


def _glorot_std(tensor: Variable, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _he_std(tensor: Variable, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise located(ValueError, f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(tensor)[mode])
