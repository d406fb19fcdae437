"""Joining, splitting, flipping and padding, in terms of windows."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import located
from ..core import Converters, Operand, Tensor, asarray, stacked_rows
from .checks import stored_as
from .creation import ones
from .elementwise import where
from .shapes import Axes, expand_dims, moveaxis, normalize_axes, reshape
from .windows import along, assemble, take_window, whole


def concat(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    """Tensors joined along an existing axis; flattened first if `axis` is None."""
    parts = [asarray(x) if axis is not None else reshape(x, -1) for x in arrays]
    if not parts or not parts[0].ndim:
        raise located(ValueError, "concat: needs at least one tensor with at least one axis; gd.stack joins scalars")
    (axis,) = normalize_axes(axis or 0, parts[0].ndim, "concat")
    first = parts[0].shape
    for x in parts:
        if x.ndim != len(first) or x.shape[:axis] + x.shape[axis + 1 :] != first[:axis] + first[axis + 1 :]:
            raise located(ValueError, f"concat: shapes {first} and {x.shape} may differ only along axis {axis}")
    dtype = np.result_type(*{x.dtype for x in parts})
    edges = [0, *itertools.accumulate(x.shape[axis] for x in parts)]
    shape = (*first[:axis], edges[-1], *first[axis + 1 :])
    windows = [along(shape, axis, range(*span)) for span in itertools.pairwise(edges)]
    return assemble([asarray(x, dtype) for x in parts], windows, shape)


def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new axis."""
    arrays = list(arrays)
    if (rows := stacked_rows(arrays)) is not None:
        return moveaxis(rows, 0, axis)
    parts = [asarray(x) for x in arrays]
    if len(shapes := {x.shape for x in parts}) != 1:
        raise located(ValueError, f"stack: needs tensors of one shape, and got shapes {sorted(shapes)}")
    return concat([expand_dims(x, axis) for x in parts], axis)


Converters.stack = stack


def split(x: Operand, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Tensor]:
    """`x` cut into equal sections, or before each of the given indices."""
    x = asarray(x)
    (axis,) = normalize_axes(axis, x.ndim, "split")
    size = x.shape[axis]
    if isinstance(indices_or_sections, int | np.integer):
        sections = int(indices_or_sections)
        if sections < 1 or size % sections:
            raise located(ValueError, f"split: axis {axis} of shape {x.shape} has no {sections} equal sections")
        indices_or_sections = [size // sections * i for i in range(1, sections)]
    spans = itertools.pairwise([0, *indices_or_sections, size])
    return [take_window(x, along(x.shape, axis, range(size)[start:stop])) for start, stop in spans]


def flip(x: Operand, /, axis: Axes | None = None) -> Tensor:
    """`x` in reverse order along the given axes."""
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim, "flip")
    return take_window(x, tuple([r[::-1] if i in axes else r for i, r in enumerate(whole(x.shape))]))


def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0) -> Tensor:
    """`x` extended by (before, after) along each axis: mode "constant", "edge", "reflect", "symmetric" or "wrap"."""
    x = asarray(x)
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise located(ValueError, f"pad: widths must be non-negative integers, not {pad_width}")
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, width in enumerate(widths):
            x = x[(slice(None),) * axis + (np.pad(np.arange(x.shape[axis]), width, mode),)]  # type: ignore[call-overload]
        return x
    fill = stored_as(constant_values, x.dtype, "pad")
    if mode != "constant" or fill.ndim:
        raise located(ValueError, "pad: takes one constant, or mode 'edge', 'reflect', 'symmetric' or 'wrap'")
    shape = tuple([size + before + after for size, (before, after) in zip(x.shape, widths.tolist())])
    window = tuple([range(before, before + size) for size, (before, _) in zip(x.shape, widths.tolist())])
    if type(constant_values) in (int, float) and constant_values == 0:
        return assemble([x], [window], shape)
    # The mask spans only the axes that grow, and broadcasts along the others, such as a batch.
    spans = [positions if len(positions) < size else range(1) for positions, size in zip(window, shape)]
    sizes = [size if len(positions) < size else 1 for positions, size in zip(window, shape)]
    inside = assemble([ones(tuple(map(len, spans)), bool)], [tuple(spans)], tuple(sizes))
    return where(inside, assemble([x], [window], shape), fill)
