"""Taking parts out of tensors and putting parts together: the primitives, and cotangents that stay in parts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..errors import located
from ..node import Shape, Type, primitive
from ..operators import public
from ..tensor import Operand, Tensor, apply, asarray
from .creation import arange, zeros, zeros_like
from .elementwise import add, where
from .shapes import Axes, expand_dims, normalize_axes, reshape

Window = tuple[range, ...]
"""The positions taken along each axis."""


class Pieces:
    """The cotangent of a tensor of which only parts were used, left in parts until something needs it whole.

    Summing a whole-sized cotangent for every part would make a loop over x[t] quadratic.
    """

    def __init__(self, like: Tensor | Pieces, parts: list[tuple[Window | Tensor | None, Tensor]]) -> None:
        self.shape: Shape = like.shape
        self.dtype: np.dtype = like.dtype
        self.parts = parts  # each has a place: a window, row indices, or None for the whole
        self.size = sum(values.size for _, values in parts)

    def rows(self) -> tuple[Tensor, Tensor] | None:
        """(indices, values) if every part is a set of rows. Indices may repeat."""
        if not all(isinstance(place, Tensor) for place, _ in self.parts):
            return None
        return concat([place for place, _ in self.parts]), concat([values for _, values in self.parts])

    def dense(self) -> Tensor:
        windows = [(place, values) for place, values in self.parts if isinstance(place, tuple)]
        wholes = [values for place, values in self.parts if place is None]
        if windows:
            wholes.append(assemble([values for _, values in windows], [place for place, _ in windows], self.shape))
        total = sum(wholes[1:], wholes[0]) if wholes else zeros(self.shape, self.dtype)
        by_row = [part for part in self.parts if isinstance(part[0], Tensor)]
        rows = Pieces(self, by_row).rows() if by_row else None
        return scatter(total, *rows, add=True) if rows else total

    def detach(self) -> Pieces:
        return Pieces(self, [(place, values.detach()) for place, values in self.parts])


def dense(cotangent: Any) -> Any:
    return cotangent.dense() if type(cotangent) is Pieces else cotangent


def add_cotangents(total: Any, new: Any) -> Any:
    """The sum of two cotangents, of which the first may be None. It may reuse the first."""
    if total is None:
        return new
    if type(total) is Tensor and type(new) is Tensor:
        return add(total, new)
    if type(total) is Tensor:
        total = Pieces(total, [(None, total)])
    if type(new) is Pieces:
        total.parts += new.parts
        total.size += new.size
    elif total.parts[0][0] is None:
        total.parts[0] = (None, total.parts[0][1] + new)
    else:
        total.parts.insert(0, (None, new))
    # Once the parts outweigh the whole, they save nothing.
    if total.size + len(total.parts) > 4 * math.prod(total.shape):
        return total.dense()
    return total


def _scatter_values_rule(g: Tensor, out: Tensor, x: Tensor, rows: Tensor, values: Tensor, add: bool) -> Tensor:
    if add:
        return gather(g, rows)
    order = arange(len(rows))
    last_write = gather(scatter(zeros(len(x), dtypes.int64), rows, order, add=False), rows) == order
    return where(reshape(last_write, (len(rows),) + (1,) * (x.ndim - 1)), gather(g, rows), 0)


_SLICE = primitive(
    "slice",
    lambda x, window: Type(tuple(map(len, window)), x.dtype),
    lambda g, out, x, window: Pieces(x, [(window, g)]),
)
_ASSEMBLE = primitive(
    "assemble",
    lambda *parts, windows, shape, overlap: Type(shape, parts[0].dtype),
    joint_rule=lambda gs, outs, parts, wanted, windows, shape, overlap: [
        take_window(gs[0], window) if want else None for window, want in zip(windows, wanted)
    ],
)
_GATHER = primitive(
    "gather",
    lambda x, rows: Type(rows.shape + x.shape[1:], x.dtype),
    lambda g, out, x, rows: Pieces(x, [(reshape(rows, rows.size), reshape(g, (rows.size, *x.shape[1:])))]),
)
_SCATTER = primitive(
    "scatter",
    lambda x, rows, values, add: x,
    lambda g, out, x, rows, values, add: g if add else scatter(g, rows, zeros_like(values), add=False),
    None,
    _scatter_values_rule,
)


def whole(shape: Shape) -> Window:
    return tuple(map(range, shape))


def along(shape: Shape, axis: int, positions: range) -> Window:
    return (*whole(shape[:axis]), positions, *whole(shape[axis + 1 :]))


def take_window(x: Tensor, window: Window) -> Tensor:
    return x if window == whole(x.shape) else apply(_SLICE, x, window=window)


def assemble(parts: Sequence[Tensor], windows: Sequence[Window], shape: Shape) -> Tensor:
    """Zeros of `shape`, with each part added at its window."""
    if len(parts) == 1 and windows[0] == whole(shape):
        return parts[0]
    return apply(_ASSEMBLE, *parts, windows=tuple(windows), shape=shape, overlap=_may_overlap(windows))


def _may_overlap(windows: Sequence[Window]) -> bool:
    for ranges in zip(*windows):
        spans = sorted((min(r[0], r[-1]), max(r[0], r[-1])) for r in ranges if r)
        if all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans)):
            return False
    return len(windows) > 1


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], for int64 `rows` that are known to be in range."""
    return apply(_GATHER, x, rows)


def scatter(x: Tensor, rows: Tensor, values: Tensor, add: bool) -> Tensor:
    """`x` with `values` written or added, in order, at the 1-d int64 `rows`, which are known to be in range."""
    return apply(_SCATTER, x, rows, values, add=add)


@public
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


@public
def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new axis."""
    parts = [asarray(x) for x in arrays]
    if len(shapes := {x.shape for x in parts}) != 1:
        raise located(ValueError, f"stack: needs tensors of one shape, and got shapes {sorted(shapes)}")
    return concat([expand_dims(x, axis) for x in parts], axis)


@public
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


@public
def flip(x: Operand, /, axis: Axes | None = None) -> Tensor:
    """`x` in reverse order along the given axes."""
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim, "flip")
    return take_window(x, tuple([r[::-1] if i in axes else r for i, r in enumerate(whole(x.shape))]))


@public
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
    fill = asarray(constant_values, x.dtype)
    if mode != "constant" or fill.ndim:
        raise located(ValueError, "pad: takes one constant, or mode 'edge', 'reflect', 'symmetric' or 'wrap'")
    shape = tuple([size + before + after for size, (before, after) in zip(x.shape, widths.tolist())])
    window = tuple([range(before, before + size) for size, (before, _) in zip(x.shape, widths.tolist())])
    if type(constant_values) in (int, float) and constant_values == 0:
        return assemble([x], [window], shape)
    return where(assemble([~zeros(x.shape, bool)], [window], shape), assemble([x], [window], shape), fill)
