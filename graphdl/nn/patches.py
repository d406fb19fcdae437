"""What convolution and pooling share: the patches of a signal or an image, and checks of their arguments."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import located
from ..core import Tensor
from ..ops.joining import pad, stack
from ..ops.shapes import moveaxis, reshape
from ..ops.windows import along, take_window

Sizes = int | Sequence[int]
"""One number for each spatial axis, or one for them all."""

_LAYOUTS = {1: "(batch, length, channels)", 2: "(batch, height, width, channels)"}


class Sweep(NamedTuple):
    """How a window moves along one axis: its tap j at step i reads position `start + i * stride + j * dilation`."""

    taps: int
    steps: int
    start: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.steps - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def sweep_over(size: int, taps: int, stride: int, margins: tuple[int, int], dilation: int, caller: str) -> Sweep:
    """Every step at which the window lies within an axis of `size` and its margins."""
    reach, room = (taps - 1) * dilation + 1, size + sum(margins)
    if reach > room:
        raise located(
            ValueError,
            f"{caller}: a window of {reach} does not fit an axis of {size} with padding {margins}; "
            "the channels must be the last axis",
        )
    return Sweep(taps, (room - reach) // stride + 1, -margins[0], stride, dilation)


def windows_of(x: Tensor, sweeps: Sequence[Sweep], fill: float = 0) -> Tensor:
    """`x` with each spatial axis replaced by two, of steps and of taps. Positions outside `x` read as `fill`.

    Compiled code makes no copy of a stack of evenly spaced slices, so this costs it the padding alone.
    """
    margins = [(max(-s.start, 0), max(s.start + s.span - size, 0)) for s, size in zip(sweeps, x.shape[1:])]
    x = pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill) if any(map(any, margins)) else x
    for axis, sweep in reversed(list(enumerate(sweeps, start=1))):
        first = max(sweep.start, 0)
        if sweep.taps == sweep.stride and sweep.dilation == 1:  # side by side, so the gradient needs no sums either
            x = take_window(x, along(x.shape, axis, range(first, first + sweep.span)))
            x = reshape(x, (*x.shape[:axis], sweep.steps, sweep.taps, *x.shape[axis + 1 :]))
            continue
        starts = range(first, first + sweep.taps * sweep.dilation, sweep.dilation)
        reads = [range(start, start + (sweep.steps - 1) * sweep.stride + 1, sweep.stride) for start in starts]
        x = stack([take_window(x, along(x.shape, axis, positions)) for positions in reads], axis + 1)
    return x


def tap_axes(rank: int) -> tuple[int, ...]:
    """Where `windows_of` puts the taps."""
    return tuple(range(2, 2 * rank + 1, 2))


def patches_of(x: Tensor, sweeps: Sequence[Sweep]) -> Tensor:
    """(batch, *steps, *taps, channels) from (batch, *sizes, channels)."""
    return moveaxis(windows_of(x, sweeps), tap_axes(len(sweeps)), tuple(range(-len(sweeps) - 1, -1)))


def per_axis(value: Sizes, rank: int, name: str, caller: str, least: int = 1) -> tuple[int, ...]:
    """An argument such as a stride, as `rank` integers."""
    try:
        sizes = tuple(map(operator.index, value)) if isinstance(value, Sequence) else (operator.index(value),)
    except TypeError:
        sizes = ()
    if len(sizes) not in (1, rank) or min(sizes) < least:
        raise located(
            ValueError, f"{caller}: {name} must be an integer of at least {least}, or {rank} of them, not {value!r}"
        )
    return sizes * (rank // len(sizes))


def as_batch(x: Tensor, rank: int, caller: str) -> Tensor:
    """A single signal or image gets a batch axis."""
    if x.ndim not in (rank + 1, rank + 2):
        raise located(ValueError, f"{caller}: an input has shape {_LAYOUTS[rank]}, or lacks the batch, not {x.shape}")
    return x if x.ndim == rank + 2 else reshape(x, (1, *x.shape))


def check_channels(x: Tensor, channels: int, caller: str, first: int = 1) -> None:
    """`first` is the axis where PyTorch would have the channels."""
    if x.shape[-1:] == (channels,):
        return
    message = f"{caller}: the last axis of an input of shape {x.shape} must hold the {channels} channels"
    if x.shape[first : first + 1] == (channels,):
        message += f". This one has its channels first; put the channels last with gd.moveaxis(x, {first}, -1)"
    elif channels == 1:
        message += "; add that axis with x[..., None]"
    raise located(ValueError, message)
