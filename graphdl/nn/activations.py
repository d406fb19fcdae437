"""Activation functions and their layers. At a kink the slope is PyTorch's, and NaN stays NaN."""

import math
from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..eager.functions import sigmoid, tanh
from ..eager.functions import softplus as plain_softplus
from ..eager.fusing import elementwise
from ..ops.checks import check_argument
from ..ops.creation import full
from ..ops.elementwise import erf, expm1, floating, where
from .arguments import number
from .module import Module


@elementwise
def relu(x: Operand) -> Tensor:
    """The rectifier max(x, 0). Its slope at 0 is 0."""
    x = asarray(x)
    return where(x <= 0, 0, x)


@elementwise
def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Tensor:
    """`x` where it is positive, and elsewhere `x` times `negative_slope`."""
    x = floating(x)
    return where(x > 0, x, negative_slope * x)


def prelu(x: Operand, weight: Operand) -> Tensor:
    """`leaky_relu` whose slope is `weight`: one number, or one for each entry of the last axis."""
    x, weight = floating(x), asarray(weight)
    if weight.size != 1 and weight.shape != x.shape[-1:]:
        raise located(ValueError, f"prelu: slopes of shape {weight.shape} do not fit the last axis of {x.shape}")
    return leaky_relu(x, weight.reshape(()) if weight.size == 1 else weight)


@elementwise
def elu(x: Operand, alpha: Operand = 1.0) -> Tensor:
    """`x` where it is positive, and elsewhere exp(x) - 1 times `alpha`."""
    x = floating(x)
    return where(x > 0, x, alpha * expm1(x))


@elementwise
def hardtanh(x: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`x` limited to the range from `min_val` to `max_val`. Its slope at both ends is 0."""
    check_argument(min_val <= max_val, "hardtanh: min_val must be at most max_val", min_val)
    x = floating(x)
    return where(x <= min_val, number(min_val), where(x >= max_val, number(max_val), x))


@elementwise
def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """`x` times the standard normal distribution function of `x`.

    `approximate` is "none" for the exact function, or "tanh" for the usual approximation by a hyperbolic tangent.
    """
    x = floating(x)
    if approximate not in ("none", "tanh"):
        raise located(ValueError, f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@elementwise
def silu(x: Operand) -> Tensor:
    """The sigmoid linear unit, x * sigmoid(x), which is also called swish."""
    x = floating(x)
    return x * sigmoid(x)


@elementwise
def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """A smooth rectifier, log(1 + exp(beta * x)) / beta.

    A larger `beta` makes the bend sharper. Where beta * x is above `threshold`, the result is `x` itself.
    """
    x = floating(x)
    return where(beta * x > threshold, x, plain_softplus(beta * x) / beta)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return tanh(x)


class ReLU(Module):
    """`relu` as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return relu(x)


class SiLU(Module):
    """`silu` as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return silu(x)


class Hardtanh(Module):
    """`hardtanh` as a layer, which limits its input to the range from `min_val` to `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val, self.max_val = number(min_val), number(max_val)

    def forward(self, x: Operand) -> Tensor:
        return hardtanh(x, self.min_val, self.max_val)


class LeakyReLU(Module):
    """`leaky_relu` as a layer, which multiplies negative inputs by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = number(negative_slope)

    def forward(self, x: Operand) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class PReLU(Module):
    """`prelu` as a layer, which learns its slopes for negative inputs.

    Parameters
    ----------
    num_parameters : int
        1 for a single slope, or the size of the last axis for a slope for each channel.
    init : float
        The first value of the slopes.
    device, dtype
        As in `Linear`.
    """

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: str | None = None, dtype: Any = "float32"
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Variable(full(num_parameters, init, dtype), device=device)

    def forward(self, x: Operand) -> Tensor:
        return prelu(asarray(x, self.weight.dtype), self.weight)


class ELU(Module):
    """`elu` as a layer. Its results approach minus `alpha` for very negative inputs."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = number(alpha)

    def forward(self, x: Operand) -> Tensor:
        return elu(x, self.alpha)


class GELU(Module):
    """`gelu` as a layer. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return gelu(x, self.approximate)


class Softplus(Module):
    """`softplus` as a layer, with the same `beta` and `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = number(beta), number(threshold)

    def forward(self, x: Operand) -> Tensor:
        return softplus(x, self.beta, self.threshold)
