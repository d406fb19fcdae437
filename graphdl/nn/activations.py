"""Activation functions and their layers."""

from ..ops.elementwise import where
from ..tensor import Operand, Tensor, asarray
from .module import Module


def relu(x: Operand) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    x = asarray(x)
    return where(x <= 0, 0, x)


class ReLU(Module):
    def forward(self, x: Operand) -> Tensor:
        return relu(x)
