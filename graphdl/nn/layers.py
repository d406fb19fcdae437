"""Dense layers and dropout."""

import functools
import math
from typing import Any

from .. import random
from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..devices.discovery import accelerators
from ..eager.fusing import fused
from ..eager.native import large_products
from ..ops.elementwise import floating, where
from ..ops.products import matmul
from ..ops.shapes import normalize_axes, reshape
from ..ops.sparse import is_sparse
from .arguments import fraction
from .module import Module


class Linear(Module):
    """A dense layer: x @ weight + bias.

    The input may have any leading axes, or be a SciPy sparse matrix. It is cast to the dtype of the weights.

    Parameters
    ----------
    in_features, out_features : int
        The size of the last axis of the input and of the result.
    bias : bool
        Whether to learn a bias.
    device : {"cpu", "cuda"}, optional
        Where the weights live. The default is `gd.default_device`.
    dtype : dtype
        The float dtype of the weights.
    generator : gd.random.Generator, optional
        The stream for the layer's draws. The default is that of `gd.random`.

    Attributes
    ----------
    weight : Variable of shape (in_features, out_features)
        It starts uniform within ±1 / sqrt(in_features). It is the transpose of PyTorch's.
    bias : Variable of shape (out_features,), or None
        It starts in the same range.

    Examples
    --------
    >>> nn.Linear(4, 3)(np.ones((10, 4))).shape
    (10, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        uniform, bound = (generator or random.default_generator).uniform, float(max(in_features, 1)) ** -0.5
        self.weight = Variable(uniform((in_features, out_features), -bound, bound, dtype=dtype, device=device))
        self.bias = Variable(uniform((out_features,), -bound, bound, dtype=dtype, device=device)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        return _linear(x, self.weight, self.bias, type(self).__name__)

    def _from_torch(self, name: str, value: Tensor) -> Tensor:
        return value.T if name == "weight" else value


def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """A dense layer as a function: `input` times a `weight` of shape (in_features, out_features), plus any `bias`."""
    return _linear(input, weight if isinstance(weight, Tensor) else asarray(weight), bias, "linear")


@functools.partial(fused, native=large_products)
def _linear(x: Operand, weight: Tensor, bias: Operand | None, layer: str) -> Tensor:
    x = x.astype(weight.dtype) if is_sparse(x) else asarray(x, weight.dtype)
    if x.shape[-1:] != weight.shape[:1]:
        raise located(
            ValueError,
            f"{layer}: an input of shape {x.shape} does not fit a weight of shape {weight.shape}; "
            f"its last axis must hold the {len(weight)} features",
        )
    y = matmul(x, weight)
    return y if bias is None else y + bias


def maxout(x: Operand, pieces: int) -> Tensor:
    """The largest of every `pieces` neighbours along the last axis. Ties share the gradient."""
    x = asarray(x)
    if not x.ndim or pieces < 1 or x.shape[-1] % pieces:
        raise located(ValueError, f"maxout: the last axis of shape {x.shape} does not split into groups of {pieces}")
    return reshape(x, (*x.shape[:-1], x.shape[-1] // pieces, pieces)).max(-1)


class Maxout(Linear):
    """A layer in which each output is the largest of several affine functions. Ties share the gradient.

    Parameters
    ----------
    pieces : int
        The number of functions for each output. They are neighbouring columns of `weight`.
    in_features, out_features, bias, device, dtype, generator
        As in `Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pieces: int = 2,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        if pieces < 1:
            raise located(ValueError, f"Maxout: pieces must be at least 1, not {pieces}")
        super().__init__(in_features, out_features * pieces, bias, device, dtype, generator=generator)
        self.out_features, self.pieces = out_features, pieces

    def forward(self, x: Operand) -> Tensor:
        return maxout(super().forward(x), self.pieces)


class Identity(Module):
    """A layer that gives its input as it is, to stand in for an optional one."""

    def forward(self, x: Operand) -> Tensor:
        return asarray(x)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one. An image's channels are last, so they vary fastest."""

    _loaded_channels: frozenset[int] = frozenset()  # what `load_torch_state_dict` has taken the last axis to hold

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Tensor:
        if self._loaded_channels and (x := asarray(x)).shape[-1] not in self._loaded_channels:
            raise located(
                ValueError,
                f"Flatten: load_torch_state_dict ordered the next weights for {min(self._loaded_channels)} channels "
                f"along the last axis, but the input has shape {x.shape}. In place of this layer write "
                "x.reshape(len(x), -1), with the channels moved to axis 1 first, and load again",
            )
        return _flatten(x, self.start_dim, self.end_dim)


@fused
def _flatten(x: Operand, start_dim: int, end_dim: int) -> Tensor:
    x = asarray(x)
    (first,), (last,) = (normalize_axes(axis, x.ndim, "Flatten") for axis in (start_dim, end_dim))
    if first > last:
        raise located(ValueError, f"Flatten: start_dim={start_dim} comes after end_dim={end_dim} in shape {x.shape}")
    return reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def _drop_probability(p: float | Tensor) -> Any:
    return fraction(p, "dropout: p is the probability of dropping")


def dropout(
    x: Operand, p: float | Tensor = 0.5, training: bool = True, generator: random.Generator | None = None
) -> Tensor:
    """Set elements to zero at random, and scale the others so that the mean stays the same.

    Parameters
    ----------
    x : array
        The input.
    p : float or tensor
        The probability of dropping an element. The others are divided by 1 - p. At 0 nothing is drawn.
    training : bool
        If false, `x` is returned as it is.
    generator : gd.random.Generator, optional
        The stream to draw from.
    """
    p = _drop_probability(p)
    if not training:
        return asarray(x)
    x = floating(x)
    counts = (p != 0).any() if isinstance(p, Tensor) else p != 0
    if counts is False:
        return x
    device = x.device if accelerators else None
    dropped = (generator or random.default_generator)._unit(x.shape, dtypes.float32, device, counts) < p
    return where(dropped, 0, x * (asarray(1 / (1 - p), x.dtype) if isinstance(p, Tensor) or p < 1 else 0))


class Dropout(Module):
    """`dropout` as a layer, which drops with probability `p` and draws from `generator`. `eval()` turns it off."""

    def __init__(self, p: float = 0.5, generator: random.Generator | None = None) -> None:
        self.p, self.generator = _drop_probability(p), generator

    def forward(self, x: Operand) -> Tensor:
        return dropout(x, self.p, self.training, self.generator)
