"""Functions that repeat, rotate or take apart a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from .creation import arange
from .indexing import take
from .joining import concat, split
from .shapes import Axes, as_shape, broadcast_to, moveaxis, normalize_axes, permute_dims, reshape


def ravel(x: Operand, /) -> Tensor:
    """The elements along one axis, row by row."""
    x = asarray(x)
    return reshape(x, x.size)


def swapaxes(x: Operand, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = asarray(x)
    (first,), (second,) = (normalize_axes(axis, x.ndim, "swapaxes") for axis in (axis1, axis2))
    return permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, without that axis."""
    x = asarray(x)
    return tuple(moveaxis(x, normalize_axes(axis, x.ndim, "unstack"), 0))


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    """The tensors, all in the shape that they broadcast to."""
    tensors = [asarray(x) for x in arrays]
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        raise located(ValueError, f"broadcast_arrays: shapes {[x.shape for x in tensors]} do not broadcast") from None
    return [broadcast_to(x, shape) for x in tensors]


def meshgrid(*arrays: Operand, indexing: str = "xy") -> list[Tensor]:
    """Each vector spread over the grid of them all. With "xy" the first two axes are swapped, and with "ij" not."""
    if indexing not in ("xy", "ij"):
        raise located(ValueError, f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors, axes = [ravel(x) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    return broadcast_arrays(*(reshape(x, (x.size, *(1,) * (len(axes) - 1 - axis))) for x, axis in zip(vectors, axes)))


def tile(x: Operand, repetitions: int | Sequence[int], /) -> Tensor:
    """The whole of `x`, so many times along each axis."""
    x, counts = asarray(x), as_shape(repetitions)
    if min(counts, default=0) < 0:
        raise located(ValueError, f"tile: repetitions must not be negative, as in {counts}")
    sizes, counts = (1,) * (len(counts) - x.ndim) + x.shape, (1,) * (x.ndim - len(counts)) + counts
    for axis, count in enumerate(counts):
        x = _stretched(reshape(x, sizes), axis, axis, count)
        sizes = x.shape
    return x


def _stretched(x: Tensor, place: int, axis: int, count: int) -> Tensor:
    """`x` with a new axis of `count` copies at `place`, which is then merged with its neighbour `axis`."""
    before, after = x.shape[:place], x.shape[place:]
    copies = broadcast_to(reshape(x, (*before, 1, *after)), (*before, count, *after))
    return reshape(copies, [size * count if i == axis else size for i, size in enumerate(x.shape)])


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Each entry along `axis` so many times in a row. The counts fix the shape, so they cannot be traced."""
    x = ravel(x) if axis is None else asarray(x)
    (axis,) = normalize_axes(axis or 0, x.ndim, "repeat")
    counts = asarray(repeats)._data("repeat", "its counts decide a shape, so pass them as Python integers")
    if counts.size and counts.dtype.kind == "f":
        raise located(TypeError, f"repeat: the counts must be integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise located(ValueError, f"repeat: needs one count or {x.shape[axis]}, none negative, not {counts}")
    if counts.size == 1:
        return _stretched(x, axis + 1, axis, int(counts.item()))
    return take(x, np.repeat(np.arange(len(counts)), counts.astype(np.int64)), axis)


def roll(x: Operand, /, shift: Any, axis: Axes | None = None) -> Tensor:
    """`x` moved on along the axes, with what leaves at one end coming in at the other. A shift may be traced."""
    x = asarray(x)
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = list(shift) if isinstance(shift, tuple | list) or np.ndim(shift) else [shift], as_shape(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise located(ValueError, f"roll: {len(shifts)} shifts do not match the axes {axes}")
    for steps, named in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts)):
        (along,) = normalize_axes(named, x.ndim, "roll")
        size = x.shape[along]
        if size and isinstance(steps, int):
            x = concat(split(x, [-steps % size], along)[::-1], along)
        elif size:
            x = take(x, (arange(size) - steps) % size, along)
    return x


def diff(
    x: Operand, /, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """Each entry less the one before it along `axis`, `n` times over. `prepend` and `append` are joined on first."""
    x = asarray(x)
    (axis,) = normalize_axes(axis, x.ndim, "diff")
    if n < 0:
        raise located(ValueError, f"diff: the order must not be negative, as {n} is")
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [asarray(part) for part in (prepend, x, append) if part is not None]
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = (x[(slice(None),) * axis + (part,)] for part in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x
