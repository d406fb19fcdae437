"""Normalisation by batch, layer and group. Channels lie along the last axis."""

import math
from typing import Any, ClassVar

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..core import AllOrNothing, Operand, Tensor, Variable, asarray
from ..eager.fusing import composite, fused
from ..node import Shape
from ..ops.elementwise import floating, sqrt
from ..ops.joining import stack
from ..ops.shapes import as_shape, reshape
from .arguments import number, of_shape
from .module import Module
from .patches import Sizes, check_channels


def _centred(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations from the mean, the mean and the variance."""
    mean = x.mean(axes, keepdims=True)
    deviations = x - mean
    return deviations, mean, (deviations**2).mean(axes, keepdims=True)


def _standardized(x: Tensor, axes: Shape, eps: float) -> Tensor:
    deviations, _, variance = _centred(x, axes)
    return deviations * (1 / sqrt(variance + eps))


def _affine(y: Tensor, weight: Operand | None, bias: Operand | None, shape: Shape, caller: str) -> Tensor:
    if weight is not None:
        y = y * of_shape(weight, shape, y, "weight", caller)
    return y if bias is None else y + of_shape(bias, shape, y, "bias", caller)


def _trailing_axes(x: Tensor, shape: Shape, caller: str) -> Shape:
    if x.ndim > 2 and shape == x.shape[1:2]:
        check_channels(x, shape[0], caller)
    if not shape or x.shape[-len(shape) :] != shape:
        raise located(ValueError, f"{caller}: an input of shape {x.shape} must end in normalized_shape {shape}")
    return tuple(range(-len(shape), 0))


def _check_images(x: Tensor, per_channel: list[Operand | None], caller: str) -> None:
    if x.ndim < 2:
        raise located(ValueError, f"{caller}: an input is (batch, ..., channels), not of shape {x.shape}")
    for values in per_channel:
        if values is not None:
            check_channels(x, asarray(values).size, caller)


@composite
def layer_norm(
    input: Operand,
    normalized_shape: Sizes,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each example over its last axes: (x - mean) / sqrt(variance + eps) * weight + bias.

    Parameters
    ----------
    input : array
        Its shape ends in `normalized_shape`.
    normalized_shape : int or tuple of int
        The sizes of the axes over which the mean and the variance are taken.
    weight, bias : arrays of that shape, optional
        The scale and the shift that follow.
    eps : float
        Keeps the divisor above zero.
    """
    x, shape = floating(input), as_shape(normalized_shape)
    return _affine(_standardized(x, _trailing_axes(x, shape, "layer_norm"), eps), weight, bias, shape, "layer_norm")


@composite
def rms_norm(
    input: Operand, normalized_shape: Sizes, weight: Operand | None = None, eps: float | None = None
) -> Tensor:
    """Scale each example by its root mean square: x / sqrt(mean(x**2) + eps) * weight.

    `normalized_shape` and `weight` are as in `layer_norm`. `eps` defaults to the precision of the dtype.
    """
    x, shape = floating(input), as_shape(normalized_shape)
    power = (x**2).mean(_trailing_axes(x, shape, "rms_norm"), keepdims=True)
    scale = 1 / sqrt(power + (float(np.finfo(x.dtype).eps) if eps is None else eps))
    return _affine(x * scale, weight, None, shape, "rms_norm")


@composite
def group_norm(
    input: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each example over all its positions, within each of `num_groups` runs of channels.

    The input is (batch, ..., channels). `weight` and `bias` have an entry a channel, and `eps` is as in `layer_norm`.
    """
    x = floating(input)
    _check_images(x, [weight, bias], "group_norm")
    if num_groups < 1 or x.shape[-1] % num_groups:
        raise located(ValueError, f"group_norm: the last axis of {x.shape} does not split into {num_groups} groups")
    grouped = reshape(x, (len(x), math.prod(x.shape[1:-1]), num_groups, x.shape[-1] // num_groups))
    return _affine(reshape(_standardized(grouped, (1, 3), eps), x.shape), weight, bias, x.shape[-1:], "group_norm")


def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel, over all axes but the last.

    Parameters
    ----------
    input : array of shape (batch, ..., channels)
        What to standardise.
    running_mean, running_var : arrays of shape (channels,), or None
        The statistics to use outside training. Training assigns them, so there they must be Variables or None.
    weight, bias : arrays of shape (channels,), optional
        The scale and the shift that follow.
    training : bool
        Whether to use the statistics of this batch.
    momentum : float
        The share by which training moves the running statistics towards those of the batch.
    eps : float
        Added to the variance.
    """
    if not training:
        if running_mean is None or running_var is None:
            raise located(ValueError, "batch_norm: pass running_mean and running_var, or training=True")
        return _by_statistics(input, running_mean, running_var, weight, bias, eps)
    x = floating(input)
    y = _by_batch(x, weight, bias, eps)
    if running_mean is None and running_var is None:
        return y
    if not (isinstance(running_mean, Variable) and isinstance(running_var, Variable)):
        raise located(TypeError, "batch_norm: training assigns running_mean and running_var, so they must be Variables")
    check_channels(x, running_mean.size, "batch_norm")
    mean, variance = _moved(_statistics(x.detach()), running_mean, running_var, momentum).detach()
    with AllOrNothing([running_mean, running_var]):
        running_mean.assign(mean)
        running_var.assign(variance)
    return y


@composite
def _by_statistics(
    input: Operand, mean: Operand, variance: Operand, weight: Operand | None, bias: Operand | None, eps: float
) -> Tensor:
    x = floating(input)
    _check_images(x, [mean, variance, weight, bias], "batch_norm")
    scale = _affine(1 / sqrt(asarray(variance, x.dtype) + eps), weight, None, x.shape[-1:], "batch_norm")
    return _affine(x - asarray(mean, x.dtype), scale, bias, x.shape[-1:], "batch_norm")


@composite
def _by_batch(x: Tensor, weight: Operand | None, bias: Operand | None, eps: float) -> Tensor:
    _check_images(x, [weight, bias], "batch_norm")
    if math.prod(x.shape[:-1]) < 2:
        raise located(
            ValueError,
            f"batch_norm: training needs more than one value a channel, which shape {x.shape} lacks; "
            "to predict, call .eval() first",
        )
    deviations, _, variance = _centred(x, tuple(range(x.ndim - 1)))
    scale = _affine(1 / sqrt(reshape(variance, -1) + eps), weight, None, x.shape[-1:], "batch_norm")
    return _affine(deviations, scale, bias, x.shape[-1:], "batch_norm")


@composite
def _statistics(x: Tensor) -> Tensor:
    """Each channel's mean and unbiased variance."""
    _, mean, variance = _centred(x, tuple(range(x.ndim - 1)))
    count = math.prod(x.shape[:-1])
    return reshape(stack([mean, variance * (count / (count - 1))]), (2, -1))


@fused
def _moved(statistics: Tensor, mean: Tensor, variance: Tensor, momentum: float | Tensor) -> Tensor:
    return asarray((1 - momentum) * stack([mean, variance]) + momentum * statistics, mean.dtype)


def _filled(shape: Sizes, value: int, device: str | None, dtype: Any, trainable: bool = True) -> Variable:
    return Variable(np.full(shape, value, dtypes.supported(dtype)), trainable=trainable, device=device)


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        self.num_features, self.eps = num_features, number(eps)
        self.momentum = None if momentum is None else number(momentum)
        self.weight = _filled(num_features, 1, device, dtype) if affine else None
        self.bias = _filled(num_features, 0, device, dtype) if affine else None
        self.running_mean = _filled(num_features, 0, device, dtype, False) if track_running_stats else None
        self.running_var = _filled(num_features, 1, device, dtype, False) if track_running_stats else None
        self.num_batches_tracked = _filled((), 0, device, dtypes.int64, False) if track_running_stats else None

    def forward(self, x: Operand) -> Tensor:
        x, name, count = _like(x, self.weight), type(self).__name__, self.num_batches_tracked
        if x.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise located(ValueError, f"{name}: an input has {ranks} axes, with the channels last, not shape {x.shape}")
        check_channels(x, self.num_features, name)
        state = self.running_mean, self.running_var, self.weight, self.bias
        if count is None or not self.training:
            return batch_norm(x, *state, training=count is None, eps=self.eps)
        y = batch_norm(x, *state, True, 1 / (count + 1) if self.momentum is None else self.momentum, self.eps)
        count.assign(count + 1)
        return y


class BatchNorm1d(_BatchNorm):
    """`batch_norm` as a layer, for inputs of shape (batch, channels) or (batch, length, channels).

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats, device, dtype
        As in `BatchNorm2d`.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` as a layer, for inputs of shape (batch, height, width, channels).

    After `eval()` it uses its running statistics. They are Variables that do not train, and `gd.save` stores them.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps, momentum
        As in `batch_norm`. With a momentum of None, all batches so far count alike.
    affine : bool
        Whether to learn a scale and a shift for each channel.
    track_running_stats : bool
        If false, evaluation uses the statistics of the batch too.
    device, dtype
        As in `Linear`.
    """

    _ranks = (4,)


class LayerNorm(Module):
    """`layer_norm` as a layer.

    Parameters
    ----------
    normalized_shape, eps
        As in `layer_norm`.
    elementwise_affine : bool
        Whether to learn a scale and a shift.
    bias : bool
        If false, it learns the scale alone.
    device, dtype
        As in `Linear`.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), number(eps)
        self.weight = _filled(normalized_shape, 1, device, dtype) if elementwise_affine else None
        self.bias = _filled(normalized_shape, 0, device, dtype) if elementwise_affine and bias else None

    def forward(self, x: Operand) -> Tensor:
        return layer_norm(_like(x, self.weight), self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` as a layer.

    Parameters
    ----------
    normalized_shape, eps
        As in `rms_norm`.
    elementwise_affine : bool
        Whether to learn a scale.
    device, dtype
        As in `Linear`.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), None if eps is None else number(eps)
        self.weight = _filled(normalized_shape, 1, device, dtype) if elementwise_affine else None

    def forward(self, x: Operand) -> Tensor:
        return rms_norm(_like(x, self.weight), self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`group_norm` as a layer.

    Parameters
    ----------
    num_groups, eps
        As in `group_norm`.
    num_channels : int
        The size of the last axis, which must divide into the groups.
    affine : bool
        Whether to learn a scale and a shift for each channel.
    device, dtype
        As in `Linear`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise located(ValueError, f"GroupNorm: {num_channels} channels do not split into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, number(eps)
        self.weight = _filled(num_channels, 1, device, dtype) if affine else None
        self.bias = _filled(num_channels, 0, device, dtype) if affine else None

    def forward(self, x: Operand) -> Tensor:
        x = _like(x, self.weight)
        check_channels(x, self.num_channels, "GroupNorm")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def _like(x: Operand, weight: Variable | None) -> Tensor:
    """A layer computes in the dtype of its weights."""
    return floating(x) if weight is None else asarray(x, weight.dtype)
