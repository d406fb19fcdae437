"""Pooling over signals (batch, length, channels) and images (batch, height, width, channels)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..eager.fusing import composite
from ..ops.elementwise import floating
from ..ops.joining import concat
from ..ops.windows import along, take_window
from .module import Module
from .patches import Sizes, Sweep, as_batch, per_axis, sweep_over, tap_axes, windows_of

OutputSize = int | Sequence[int | None]


def max_pool1d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of signals (batch, length, channels).

    `kernel_size`, `stride`, `padding`, `dilation` and `ceil_mode` are as in `max_pool2d`.
    """
    return _max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, 1)


def max_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of a batch of images. Ties share the gradient.

    Parameters
    ----------
    input : array of shape (batch, height, width, channels)
        The batch axis may be left out.
    kernel_size : int or one for each axis
        The size of a window.
    stride : int or one for each axis, optional
        How far the window moves. By default the windows lie side by side.
    padding : int or one for each axis
        How far a window may reach beyond each edge, up to half its size.
    dilation : int or one for each axis
        The distance between the positions that a window reads.
    ceil_mode : bool
        Whether a last window may hang over the far edge.
    """
    return _max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, 2)


def avg_pool1d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of signals (batch, length, channels).

    `kernel_size`, `stride`, `padding`, `ceil_mode` and `count_include_pad` are as in `avg_pool2d`.
    """
    return _avg_pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad, None, 1)


def avg_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of a batch of images.

    Parameters
    ----------
    input, kernel_size, stride, padding, ceil_mode
        As in `max_pool2d`.
    count_include_pad : bool
        Whether the zeros of the padding count in the mean.
    divisor_override : int, optional
        Divides each window's sum, in place of its count.
    """
    return _avg_pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, 2)


def adaptive_avg_pool1d(input: Operand, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover signals (batch, length, channels) of any length."""
    return _adaptive_avg_pool(input, output_size, 1)


def adaptive_avg_pool2d(input: Operand, output_size: OutputSize) -> Tensor:
    """The means of a grid of `output_size` windows that cover the image. A size of None keeps that of the input."""
    return _adaptive_avg_pool(input, output_size, 2)


def _sweeps(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool, caller: str
) -> list[Sweep]:
    rank, sweeps = x.ndim - 2, []
    kernel = per_axis(kernel_size, rank, "kernel_size", caller)
    strides = kernel if stride is None else per_axis(stride, rank, "stride", caller)
    margins, dilations = per_axis(padding, rank, "padding", caller, 0), per_axis(dilation, rank, "dilation", caller)
    for size, taps, step, margin, apart in zip(x.shape[1:], kernel, strides, margins, dilations):
        if 2 * margin > taps:
            raise located(ValueError, f"{caller}: padding {margins} may be at most half of kernel_size {kernel}")
        # No window starts in the padding on the far side.
        overhang = min(margin + step - 1, (taps - 1) * apart) if ceil_mode else margin
        sweeps.append(sweep_over(size, taps, step, (margin, overhang), apart, caller))
    return sweeps


@composite
def _max_pool(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    rank: int,
) -> Tensor:
    given, caller = asarray(input), f"max_pool{rank}d"
    x = as_batch(given, rank, caller)
    sweeps = _sweeps(x, kernel_size, stride, padding, dilation, ceil_mode, caller)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min if x.dtype.kind == "i" else 0
    y = windows_of(x, sweeps, lowest).max(tap_axes(rank))
    return y if given.ndim == x.ndim else y[0]


@composite
def _avg_pool(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    rank: int,
) -> Tensor:
    given, caller = floating(input), f"avg_pool{rank}d"
    x = as_batch(given, rank, caller)
    sweeps = _sweeps(x, kernel_size, stride, padding, 1, ceil_mode, caller)
    if divisor == 0:
        raise located(ValueError, f"{caller}: divisor_override must not be 0")
    counts = np.ones((), x.dtype)
    for size, sweep in zip(x.shape[1:], sweeps):
        starts, first = sweep.start + sweep.stride * np.arange(sweep.steps), sweep.start if count_include_pad else 0
        inside = np.minimum(starts + sweep.taps, size - first) - np.maximum(starts, first)
        counts = counts[..., None] * (inside[:1] if inside.min() == inside.max() else inside).astype(x.dtype)
    y = windows_of(x, sweeps).sum(tap_axes(rank)) / (divisor or counts[..., None])
    return y if given.ndim == x.ndim else y[0]


@composite
def _adaptive_avg_pool(input: Operand, output_size: OutputSize, rank: int) -> Tensor:
    given, caller = floating(input), f"adaptive_avg_pool{rank}d"
    x = as_batch(given, rank, caller)
    sizes = x.shape[1:-1]
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [size if count is None else count for size, count in zip(sizes, output_size)]
    counts = per_axis(output_size, rank, "output_size", caller)  # type: ignore[arg-type]
    for axis, (size, count) in enumerate(zip(sizes, counts), start=1):
        if size % count:
            spans = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            x = concat([take_window(x, along(x.shape, axis, span)).mean(axis, keepdims=True) for span in spans], axis)
        else:
            x = x.reshape((*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])).mean(axis + 1)
    return x if given.ndim == x.ndim else x[0]


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def forward(self, x: Operand) -> Tensor:
        return _max_pool(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self._rank)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer, with the same `kernel_size`, `stride`, `padding`, `dilation` and `ceil_mode`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer, with the same `kernel_size`, `stride`, `padding`, `dilation` and `ceil_mode`."""

    _rank = 2


class _AvgPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, x: Operand) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return _avg_pool(x, *settings, self.divisor_override, self._rank)


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer.

    `kernel_size`, `stride`, `padding`, `ceil_mode`, `count_include_pad` and `divisor_override` are as in `avg_pool2d`.
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer.

    It has the same `kernel_size`, `stride`, `padding`, `ceil_mode`, `count_include_pad` and `divisor_override`.
    """

    _rank = 2


class _AdaptiveAvgPool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: Operand) -> Tensor:
        return _adaptive_avg_pool(x, self.output_size, self._rank)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer, whose results have the length `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer, whose results have the height and width `output_size`."""

    _rank = 2
