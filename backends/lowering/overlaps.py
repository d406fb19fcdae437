"""Overlapping views, such as the patches of an image: how they are noticed, and how a product reads one in place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from graphdl.backend import Shape

from .views import Buffer, View, contiguous_strides, merge_axes

_RUN_BYTES = 1024  # a product takes whole runs in each of its passes


def side_by_side(parts: Sequence[View], windows: Sequence[tuple[range, ...]], shape: Shape) -> View | None:
    """One view of the elements of a concatenation, in order, if its parts are one view moved over a regular grid."""
    first = parts[0]
    axes = [axis for axis, size in enumerate(shape) if first.shape[axis] != size]
    if len(axes) != 1 or not first.size or any(part._replace(offset=first.offset) != first for part in parts):
        return None
    axis, length = axes[0], first.shape[axes[0]]
    ends_meet = [
        (*map(range, shape[:axis]), range(i, i + length), *map(range, shape[axis + 1 :]))
        for i in range(0, shape[axis], length)
    ]
    if ends_meet != list(windows):
        return None
    offsets = np.array([part.offset for part in parts])
    while len(offsets) > 1:
        run = _first_run(offsets)
        step = int(offsets[1] - offsets[0])
        if len(offsets) % run or (np.diff(offsets.reshape(-1, run)) != step).any():
            return None
        first, offsets = first.with_axis(axis, run, step), offsets[::run]
    return first


def _first_run(offsets: np.ndarray) -> int:
    """How many of the first offsets are evenly spaced."""
    steps = np.diff(offsets)
    return 1 + int(np.append(steps != steps[0], True).argmax())


def in_runs(a: View, b: View, original: View) -> tuple[View, ...] | None:
    """The operands of a @ b that read `original`, where `a` is a view of its copy.

    Their depth is two axes: runs, and the evenly spaced elements of a run. After a and b come two tables of offsets,
    which say where each row of `a` starts, and each run within a row.
    """
    sizes, (strides,) = merge_axes(original.shape, [original.strides])
    in_order = a.permuted(sorted(range(len(a.shape)), key=lambda axis: -a.strides[axis]))
    edges = sorted({*contiguous_strides(sizes), *a.squeezed().strides})
    if not in_order.is_whole() or any(outer % inner for inner, outer in itertools.pairwise(edges)):
        return None

    def offsets_along(axis: int) -> np.ndarray:
        return np.dot(strides, np.unravel_index(np.arange(a.shape[axis]) * a.strides[axis], sizes))

    *rows, depth = a.shape
    along_row = offsets_along(-1)
    longest = _first_run(along_row)
    run = max(n for n in range(1, min(longest, _RUN_BYTES // a.buffer.dtype.itemsize) + 1) if longest % n == 0)
    if run == 1:
        return None
    starts = sum(np.ix_(*map(offsets_along, range(len(rows)))))
    shape = (*rows, depth // run, run)
    left = View(original.buffer, shape, (0,) * (len(rows) + 1) + (int(along_row[1]),), original.offset)
    right = b.reshaped((*b.shape[:-2], depth // run, run, b.shape[-1]))
    assert right
    return left, right, _table(np.reshape(starts, (*rows, 1, 1)), shape), _table(along_row[::run, None], shape)


def _table(offsets: np.ndarray, shape: Shape) -> View:
    data = np.ascontiguousarray(offsets, np.int64)
    return Buffer(data.shape, data.dtype, temporary=False, data=data).view().broadcast(shape)
