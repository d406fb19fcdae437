"""Slices of a fixed size whose start may be traced."""

import operator
from collections.abc import Sequence
from typing import Any

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, asarray, is_symbolic
from ..node import Shape
from .checks import check_range
from .creation import arange
from .elementwise import where
from .indexing import getitem, update_at


def dynamic_slice(operand: Operand, start_indices: Sequence[Operand], slice_sizes: Sequence[int]) -> Tensor:
    """Read a block of a fixed size, whose position may be traced, as that of `x[i : i + n]` may not.

    Parameters
    ----------
    operand : array
        What to read from.
    start_indices : sequence of integers or integer tensors
        Where the block starts along each axis. A negative start counts from the end.
    slice_sizes : sequence of int
        The shape of the block. One that does not fit is an IndexError.

    Examples
    --------
    >>> gd.dynamic_slice(gd.arange(10), [gd.tensor(4)], [3]).tolist()
    [4, 5, 6]
    """
    x, sizes = asarray(operand), tuple(map(operator.index, slice_sizes))
    spans = _spans(x.shape, start_indices, sizes, "dynamic_slice")
    x = getitem(x, tuple(span if isinstance(span, slice) else slice(None) for span in spans))
    for axis, span in enumerate(spans):
        if not isinstance(span, slice):
            x = getitem(x, (*[slice(None)] * axis, span))
    return x


def dynamic_update_slice(operand: Operand, update: Operand, start_indices: Sequence[Operand]) -> Tensor:
    """`operand` with `update` in place of the block that begins at `start_indices`, as in `dynamic_slice`."""
    x, update = asarray(operand), asarray(update)
    index = _spans(x.shape, start_indices, update.shape, "dynamic_update_slice")
    traced = [axis for axis, span in enumerate(index) if not isinstance(span, slice)]
    # Index arrays keep their axes in place only if they stand side by side.
    for axis in range(traced[0], traced[-1] + 1) if traced else ():
        positions = arange(x.shape[axis])[index[axis]] if isinstance(index[axis], slice) else index[axis]
        index[axis] = positions.reshape(len(positions), *[1] * (traced[-1] - axis))
    return update_at(x, tuple(index), update, add=False)


def _spans(shape: Shape, starts: Any, sizes: Shape, caller: str) -> list[Any]:
    """For each axis a slice, or the positions if the start is traced."""
    if not isinstance(starts, tuple | list) and asarray(starts).ndim != 1:
        raise located(TypeError, f"{caller}: pass a list of starts, one for each axis of shape {shape}")
    if not len(starts) == len(sizes) == len(shape):
        raise located(
            ValueError, f"{caller}: shape {shape} needs a start and a size for each axis, not {len(starts)} and {sizes}"
        )
    if not all(0 <= size <= whole for size, whole in zip(sizes, shape)):
        raise located(ValueError, f"{caller}: a block of shape {sizes} does not fit into shape {shape}")
    return [_span(asarray(start), size, whole, caller) for start, size, whole in zip(starts, sizes, shape)]


def _span(start: Tensor, size: int, whole: int, caller: str) -> slice | Tensor:
    if start.ndim or start.dtype.kind not in "iu":
        raise located(TypeError, f"{caller}: a start must be one integer, not {start.dtype} of shape {start.shape}")
    if start.dtype.kind == "i":
        start = asarray(start, dtypes.int64)
        fits_from_the_end = (start >= -whole) & (start <= -max(size, 1))  # any other is reported as it was given
        start = where(fits_from_the_end, start + whole, start)
    start = check_range(start, whole - size + 1, what=f"{caller}: for {size} of {whole} positions, the start")
    if size == whole:
        return slice(None)
    return start + arange(size) if is_symbolic(start) else slice(int(start), int(start) + size)
