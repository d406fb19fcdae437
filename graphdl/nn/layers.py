"""Dense layers and containers."""

from collections.abc import Iterator
from typing import Any

from .. import random
from ..backend import check_device
from ..errors import located
from ..ops.elementwise import floating, where
from ..ops.sparse import is_sparse
from ..tensor import Operand, Tensor, Variable, asarray
from .module import Module


class Linear(Module):
    """x @ weight + bias, where `weight` has shape (in_features, out_features). `x` may be sparse."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: str | None = None, dtype: Any = "float32"
    ) -> None:
        check_device(device)
        self.in_features, self.out_features = in_features, out_features
        bound = max(in_features, 1) ** -0.5
        self.weight = Variable(random.uniform((in_features, out_features), -bound, bound, dtype=dtype))
        self.bias = Variable(random.uniform(out_features, -bound, bound, dtype=dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        y = (x.astype(self.weight.dtype) if is_sparse(x) else asarray(x, self.weight.dtype)) @ self.weight
        return y if self.bias is None else y + self.bias


class Sequential(Module):
    """Layers applied one after another."""

    def __init__(self, *layers: Any) -> None:
        self.layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


def dropout(x: Operand, p: float = 0.5, training: bool = True, generator: random.Generator | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    if not 0 <= p <= 1:
        raise located(ValueError, f"dropout: p is the probability of dropping, in [0, 1], not {p}")
    if not training or p == 0:
        return asarray(x)
    x = floating(x)
    dropped = (generator or random.default_generator).uniform(x.shape) < p
    return where(dropped, 0, x * (1 / (1 - p) if p < 1 else 0))


class Dropout(Module):
    """`dropout` in training mode, the identity in evaluation mode."""

    def __init__(self, p: float = 0.5, generator: random.Generator | None = None) -> None:
        self.p, self.generator = p, generator

    def forward(self, x: Operand) -> Tensor:
        return dropout(x, self.p, self.training, self.generator)
