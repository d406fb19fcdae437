"""Convolutions, with the channels last. A weight is (*kernel_size, in_channels / groups, out_channels)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from .. import random
from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..eager.fusing import composite
from ..ops.elementwise import floating
from ..ops.joining import pad
from ..ops.shapes import permute_dims
from .arguments import of_shape
from .correlation import correlate, spread
from .module import Module
from .patches import Sizes, Sweep, as_batch, check_channels, per_axis, sweep_over

_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters along a batch of signals.

    Parameters
    ----------
    input : array of shape (batch, length, channels)
        The batch axis may be left out.
    weight : array of shape (kernel, channels / groups, out)
        The filters.
    bias, stride, padding, dilation, groups
        As in `conv2d`.
    """
    return _convolve(input, weight, bias, stride, padding, dilation, groups, "zeros", 1, "conv1d")


def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over a batch of images, whose channels come last.

    Parameters
    ----------
    input : array of shape (batch, height, width, channels)
        The batch axis may be left out.
    weight : array of shape (kernel height, kernel width, channels / groups, out)
        The filters. As in PyTorch, they are not flipped.
    bias : array of shape (out,), optional
        Added to every position.
    stride : int or one for each axis
        How far the window moves between two results.
    padding : int, one for each axis, "valid" or "same"
        The number of zeros on each side. "valid" is none. "same" gives ceil(size / stride) results, and puts an odd
        zero at the end.
    dilation : int or one for each axis
        The distance between the positions that a filter reads.
    groups : int
        Splits the input and output channels into so many groups, each of which is convolved by itself.

    Examples
    --------
    >>> nn.conv2d(gd.ones((8, 28, 28, 3)), gd.ones((5, 5, 3, 16)), stride=2, padding="same").shape
    (8, 14, 14, 16)
    """
    return _convolve(input, weight, bias, stride, padding, dilation, groups, "zeros", 2, "conv2d")


@composite
def _convolve(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: str,
    rank: int,
    caller: str,
) -> Tensor:
    w = _checked_weight(weight, groups, rank, caller)
    given = asarray(input, w.dtype)
    x = as_batch(given, rank, caller)
    is_given_a_weight = caller == f"conv{rank}d"
    if is_given_a_weight and groups * w.shape[1] == x.shape[-1] and groups * w.shape[-2] not in x.shape[1:]:
        raise located(
            ValueError,
            f"{caller}: a weight of shape {w.shape} does not fit an input of shape {given.shape}. A weight is "
            "(*kernel_size, channels / groups, out), and PyTorch's becomes that by gd.moveaxis(w, (0, 1), (-1, -2))",
        )
    check_channels(given, groups * w.shape[-2], caller, first=given.ndim - rank - 1)
    strides, dilations = per_axis(stride, rank, "stride", caller), per_axis(dilation, rank, "dilation", caller)
    if padding == "same":
        totals = [
            max((size - 1) // step * step + (taps - 1) * apart + 1 - size, 0)
            for size, taps, step, apart in zip(x.shape[1:], w.shape, strides, dilations)
        ]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(n, n) for n in _padding(padding, rank, caller)]
    if padding_mode != "zeros":
        x, margins = pad(x, [(0, 0), *margins, (0, 0)], _PADDING_MODES[padding_mode]), [(0, 0)] * rank
    sweeps = tuple(sweep_over(*axis, caller) for axis in zip(x.shape[1:], w.shape, strides, margins, dilations))
    y = _biased(correlate(x, w, sweeps=sweeps, groups=groups), bias, caller)
    return y if given.ndim == x.ndim else y[0]


@composite
def conv_transpose2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, which makes images larger.

    Parameters
    ----------
    input : array of shape (batch, height, width, channels)
        The batch axis may be left out.
    weight : array of shape (kernel height, kernel width, out / groups, channels)
        The weight of the `conv2d` that is transposed, so the output channels come first here.
    bias : array of shape (out,), optional
        Added to every position.
    stride, padding, groups, dilation
        Those of the `conv2d` that is transposed. The padding must be given in numbers.
    output_padding : int or one for each axis
        With a stride, several sizes convolve to the same one. This is added to the smallest of them.
    """
    caller = "conv_transpose2d"
    w = _checked_weight(weight, groups, 2, caller)
    given = asarray(input, w.dtype)
    x = as_batch(given, 2, caller)
    check_channels(given, w.shape[-1], caller, first=given.ndim - 3)
    strides, dilations = per_axis(stride, 2, "stride", caller), per_axis(dilation, 2, "dilation", caller)
    margins, extras = (
        per_axis(padding, 2, "padding", caller, 0),
        per_axis(output_padding, 2, "output_padding", caller, 0),
    )
    if any(extra >= max(step, apart) for extra, step, apart in zip(extras, strides, dilations)):
        raise located(ValueError, f"{caller}: output_padding {extras} must be less than the stride or the dilation")
    sweeps = tuple(map(Sweep, w.shape, x.shape[1:3], [-n for n in margins], strides, dilations))
    sizes = tuple(sweep.span + 2 * sweep.start + extra for sweep, extra in zip(sweeps, extras))
    if min(sizes) < 1:
        raise located(ValueError, f"{caller}: padding {margins} leaves nothing of the result for shape {given.shape}")
    y = _biased(spread(x, w, sweeps, groups, sizes), bias, caller)
    return y if given.ndim == x.ndim else y[0]


def _checked_weight(weight: Operand, groups: int, rank: int, caller: str) -> Tensor:
    w = floating(weight)
    if w.ndim != rank + 2 or not w.size or groups < 1 or w.shape[-1] % groups:
        raise located(
            ValueError,
            f"{caller}: a weight has {rank} axes for the kernel and then two of channels, of which the last divides "
            f"into groups={groups}; shape {w.shape} does not",
        )
    return w


def _padding(padding: Sizes | str, rank: int, caller: str) -> tuple[int, ...]:
    if isinstance(padding, str) and padding != "valid":
        raise located(ValueError, f"{caller}: padding must be 'same', 'valid' or integers, not {padding!r}")
    return per_axis(0 if isinstance(padding, str) else padding, rank, "padding", caller, least=0)


def _biased(y: Tensor, bias: Operand | None, caller: str) -> Tensor:
    return y if bias is None else y + of_shape(bias, y.shape[-1:], y, "the bias", caller)


class _Filters(Module):
    """The settings and weights of any convolution."""

    _rank: ClassVar[int] = 2

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        name = type(self).__name__
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise located(
                ValueError, f"{name}: channels {in_channels} and {out_channels} must both divide into groups={groups}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size", name)
        self.stride = per_axis(stride, self._rank, "stride", name)
        self.dilation = per_axis(dilation, self._rank, "dilation", name)
        self.groups = int(groups)

    def _draw(self, read: int, made: int, bias: bool, generator: random.Generator | None, **place: Any) -> None:
        shape = (*self.kernel_size, read // self.groups, made)
        uniform, bound = (generator or random.default_generator).uniform, math.prod(shape[:-1]) ** -0.5
        self.weight = Variable(uniform(shape, -bound, bound, **place))
        self.bias = Variable(uniform((self.out_channels,), -bound, bound, **place)) if bias else None

    def _from_torch(self, name: str, value: Tensor) -> Tensor:
        return permute_dims(value, (*range(2, value.ndim), 1, 0)) if name == "weight" and value.ndim > 2 else value


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        if padding_mode not in _PADDING_MODES:
            raise located(ValueError, f"{name}: padding_mode must be one of {[*_PADDING_MODES]}, not {padding_mode!r}")
        self.padding = padding if padding == "same" else _padding(padding, self._rank, name)
        self.padding_mode = padding_mode
        self._draw(in_channels, out_channels, bias, generator, dtype=dtype, device=device)

    def forward(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _convolve(x, self.weight, self.bias, *settings, self._rank, type(self).__name__)


class Conv1d(_Convolution):
    """`conv1d` as a layer, for inputs of shape (batch, length, channels).

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode
        As in `Conv2d`.
    device, dtype, generator
        As in `Linear`.
    """

    _rank = 1


class Conv2d(_Convolution):
    """`conv2d` as a layer, for inputs of shape (batch, height, width, channels).

    Parameters
    ----------
    in_channels, out_channels : int
        The size of the last axis of the input and of the result.
    kernel_size : int or one for each axis
        The size of a filter.
    stride, padding, dilation, groups
        As in `conv2d`.
    bias : bool
        Whether to learn a bias.
    padding_mode : {"zeros", "reflect", "replicate", "circular"}
        What the padding holds.
    device, dtype, generator
        As in `Linear`.
    """


class ConvTranspose2d(_Filters):
    """`conv_transpose2d` as a layer.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, bias
        As in `Conv2d`.
    stride, padding, output_padding, groups, dilation
        As in `conv_transpose2d`.
    device, dtype, generator
        As in `Linear`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: str | None = None,
        dtype: Any = "float32",
        generator: random.Generator | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = per_axis(padding, 2, "padding", "ConvTranspose2d", least=0)
        self.output_padding = per_axis(output_padding, 2, "output_padding", "ConvTranspose2d", least=0)
        self._draw(out_channels, in_channels, bias, generator, dtype=dtype, device=device)

    def forward(self, x: Operand, output_size: Sequence[int] | None = None) -> Tensor:
        """Apply the layer. `output_size`, a height and a width or a whole shape, chooses the output padding."""
        extras = self.output_padding if output_size is None else self._padding_for(asarray(x), tuple(output_size))
        settings = self.stride, self.padding, extras, self.groups, self.dilation
        return conv_transpose2d(x, self.weight, self.bias, *settings)

    def _padding_for(self, x: Tensor, wanted: tuple[int, ...]) -> tuple[int, ...]:
        name, sizes = "ConvTranspose2d", wanted[-3:-1] if len(wanted) > 2 else wanted
        axes = zip(self.kernel_size, as_batch(x, 2, name).shape[1:3], self.padding, self.stride, self.dilation)
        least = [Sweep(taps, steps, 0, *spacing).span - 2 * margin for taps, steps, margin, *spacing in axes]
        extras = tuple(size - n for size, n in zip(per_axis(sizes, 2, "output_size", name), least))
        if not all(0 <= extra < step for extra, step in zip(extras, self.stride)):
            most = [n + step - 1 for n, step in zip(least, self.stride)]
            raise located(ValueError, f"{name}: shape {x.shape} gives sizes from {least} to {most}, not {sizes}")
        return extras
