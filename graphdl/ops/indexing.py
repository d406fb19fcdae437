"""NumPy's indexing, in terms of windows, gathers and scatters."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..base.errors import TraceError, located, out_of_range
from ..core import Operand, Pieces, Tensor, Variable, Window, asarray, is_symbolic
from ..node import Shape
from .checks import check_range, stored_as
from .creation import arange, ones
from .elementwise import where
from .shapes import broadcast_to, moveaxis, normalize_axes, reshape
from .tables import rows_in_use
from .windows import assemble, gather, scatter, take_window, whole

_LARGE = 4096  # elements, above which a small write is a scatter, since compiled code can do that in place


class _Index(NamedTuple):
    """An index as a window, then a reshape, then integer arrays for some axes of that shape."""

    window: Window
    shape: Shape
    arrays: dict[int, Tensor]
    together: bool  # whether the arrays stood side by side, so that their axes stay in place


def _entry(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        for bound in (item.start, item.stop, item.step):
            if isinstance(bound, Tensor) and is_symbolic(asarray(bound)):
                raise located(
                    TraceError,
                    "the bounds of a slice decide its shape, so they cannot be traced; for x[i : i + n] write "
                    "gd.dynamic_slice(x, [i], [n]) or x[i + gd.arange(n)], or list the argument in static=",
                )
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    array = asarray(item, dtypes.int64 if isinstance(item, list | tuple) and not item else None)
    if array.dtype.kind == "f":
        raise located(IndexError, f"an index must be an integer or a boolean, not {array.dtype}")
    if array.dtype.kind == "b" and is_symbolic(array):
        raise located(
            TraceError, "a boolean mask gives a shape that depends on traced data; use gd.where(mask, x, 0) instead"
        )
    return array


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype.kind == "b" else 1


def _parse(shape: Shape, index: Any, integers_as_arrays: bool = False) -> _Index:
    items = [_entry(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare, ellipses = len(shape) - sum(map(_axes_used, items)), sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise located(IndexError, f"too many indices, or more than one ellipsis, for shape {shape}")
    integers_as_arrays |= any(isinstance(item, Tensor) for item in items)
    window: list[range] = []
    sizes: list[int] = []
    arrays: dict[int, Tensor] = {}
    places = []
    for place, item in enumerate(items if ellipses else [*items, ...]):
        covered = shape[len(window) : len(window) + (spare if item is ... else _axes_used(item))]
        if item is None:
            sizes.append(1)
        elif item is ... or isinstance(item, slice):
            ranges = whole(covered) if item is ... else (range(covered[0])[item],)
            window += ranges
            sizes += map(len, ranges)
        elif isinstance(item, int) and not integers_as_arrays:
            if not -covered[0] <= item < covered[0]:
                raise located(IndexError, out_of_range(item, covered[0], "index"))
            window.append(range(item % covered[0], item % covered[0] + 1))
        else:
            arrays[len(sizes)] = _positions(asarray(item), covered)
            places.append(place)
            window += whole(covered)
            sizes.append(math.prod(covered))
    return _Index(tuple(window), tuple(sizes), arrays, not places or places[-1] - places[0] == len(places) - 1)


def _positions(item: Tensor, covered: Shape) -> Tensor:
    if item.dtype.kind != "b":
        return check_range(item, covered[0], wrap=True)
    if item.shape != covered:
        raise located(IndexError, f"a mask of shape {item.shape} does not match the axes of shape {covered}")
    return asarray(np.flatnonzero(item.numpy()))


def _flat_rows(index: _Index) -> Tensor:
    """The arrays as positions in their axes taken as one."""
    (_, rows), *others = index.arrays.items()
    try:
        np.broadcast_shapes(*(array.shape for array in index.arrays.values()))
    except ValueError:
        shapes = [array.shape for array in index.arrays.values()]
        raise located(IndexError, f"index arrays of shapes {shapes} do not broadcast together") from None
    for axis, array in others:
        rows = rows * index.shape[axis] + array
    return rows


def _as_rows(x: Tensor, leading: int) -> Tensor:
    return reshape(x, (math.prod(x.shape[:leading]), *x.shape[leading:]))


def getitem(x: Operand, index: Any) -> Tensor:
    """x[index]."""
    if type(x) is Variable:
        x, index = rows_in_use(x, index)
        if index is ...:
            return asarray(x)
    x = asarray(x)
    return _picked(x, _parse(x.shape, index))


def _picked(x: Tensor, parsed: _Index) -> Tensor:
    x = reshape(take_window(x, parsed.window), parsed.shape)
    if not parsed.arrays:
        return x
    axes, rows = tuple(parsed.arrays), _flat_rows(parsed)
    picked = gather(_as_rows(moveaxis(x, axes, tuple(range(len(axes)))), len(axes)), rows)
    first = axes[0] if parsed.together else 0
    return moveaxis(picked, tuple(range(rows.ndim)), tuple(range(first, first + rows.ndim))) if first else picked


def view_cotangent(g: Tensor, x: Tensor, index: Any) -> Pieces:
    """What `x` gets from the cotangent of `x[index]`, for an index of integers and slices."""
    window = _parse(x.shape, index).window
    return Pieces(x, [(window, reshape(g, tuple(map(len, window))))])


def fitted_to(values: Tensor, shape: Shape) -> Tensor:
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    return broadcast_to(values, shape)


def _rows_written(x: Tensor, parsed: _Index) -> tuple[Tensor, Tensor]:
    """`x` as a table of the longest rows that the index takes whole, and the numbers of those that it takes."""
    window, shape = parsed.window, parsed.shape
    while window and shape and len(shape) - 1 not in parsed.arrays:
        size = x.shape[len(window) - 1]
        if window[-1] != range(size) or shape[-1] != size:
            break
        window, shape = window[:-1], shape[:-1]
    table = _as_rows(x, len(window))
    numbers = reshape(arange(len(table)), x.shape[: len(window)])
    return table, _picked(numbers, parsed._replace(window=window, shape=shape))


def update_at(x: Operand, index: Any, values: Operand, add: bool) -> Tensor:
    """x.at[index].set(values), or x.at[index].add(values)."""
    x = asarray(x)
    if add and x.dtype.kind != "f" and asarray(values).dtype.kind == "f":
        raise located(TypeError, f"at[].add: cannot add floats to dtype {x.dtype}; convert with gd.astype")
    values = stored_as(values, x.dtype, "at[].set")
    parsed = _parse(x.shape, index, integers_as_arrays=type(index) is int)
    is_small_part = x.size > _LARGE and 8 * math.prod(parsed.shape) <= x.size
    if not parsed.arrays and not is_small_part:
        part = reshape(fitted_to(values, parsed.shape), tuple(map(len, parsed.window)))
        placed = assemble([part], [parsed.window], x.shape)
        inside = assemble([ones(part.shape, bool)], [parsed.window], x.shape)
        return where(inside, x + placed if add else placed, x)
    if parsed.arrays and parsed.window == whole(x.shape) and list(parsed.arrays) == list(range(len(parsed.arrays))):
        table, rows = _as_rows(reshape(x, parsed.shape), len(parsed.arrays)), _flat_rows(parsed)
    else:
        table, rows = _rows_written(x, parsed)
    values = _as_rows(fitted_to(values, rows.shape + table.shape[1:]), rows.ndim)
    return reshape(scatter(table, reshape(rows, rows.size), values, add), x.shape)


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    """The entries at `indices` along one axis; of the flattened tensor if `axis` is None."""
    x = x if type(x) is Variable else asarray(x)
    x = reshape(x, -1) if axis is None and x.ndim != 1 else x
    (axis,) = normalize_axes(axis or 0, x.ndim, "take")
    indices = _entry(indices)
    if isinstance(indices, Tensor) and indices.dtype.kind == "b":
        indices = asarray(indices, dtypes.int64)
    return x[(slice(None),) * axis + (indices,) if axis else indices]


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Tensor:
    """For each position of `indices`, the entry of `x` that it names along `axis`."""
    x, indices = reshape(x, -1) if axis is None else asarray(x), asarray(indices)
    (axis,) = normalize_axes(axis or 0, x.ndim, "take_along_axis")
    if indices.ndim != x.ndim:
        raise located(ValueError, f"take_along_axis: shapes {x.shape} and {indices.shape} need equally many axes")
    if indices.dtype.kind not in "iu":
        raise located(IndexError, f"take_along_axis: indices must be integers, not {indices.dtype}")
    arrays = {i: asarray(grid) for i, grid in enumerate(np.indices(x.shape, sparse=True))}
    arrays[axis] = check_range(indices, x.shape[axis], wrap=True)
    return gather(reshape(x, x.size), _flat_rows(_Index(whole(x.shape), x.shape, arrays, True)))
