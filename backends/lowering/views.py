"""Buffers, and strided views of them. Transposes, slices and broadcasts become views and cost nothing."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphdl.backend import Shape


@dataclass(eq=False)
class Buffer:
    """Storage for one value."""

    shape: Shape
    dtype: np.dtype
    temporary: bool = True  # else the caller, a Variable, a constant or an enclosing loop provides it
    data: np.ndarray | None = None  # for a constant
    alias: Buffer | None = None  # the buffer whose memory it lives in
    row_length: int | None = None  # for a matrix with padded rows, the elements from one row to the next

    @property
    def nbytes(self) -> int:
        return (self.shape[0] * self.row_length if self.row_length else math.prod(self.shape)) * self.dtype.itemsize

    @property
    def storage(self) -> Buffer:
        return self.alias.storage if self.alias else self

    def view(self) -> View:
        return View(self, self.shape, (self.row_length, 1) if self.row_length else contiguous_strides(self.shape))


def padded_row_length(shape: Shape, dtype: np.dtype) -> int | None:
    """Rows that start on a cache line load twice as fast. That counts for a matrix that stays in the cache."""
    if len(shape) != 2 or dtype.kind != "f" or shape[0] < 8 or math.prod(shape) * dtype.itemsize > 512 * 1024:
        return None
    length = shape[1] + -shape[1] % (64 // dtype.itemsize)
    return length if shape[1] < length <= 1.35 * shape[1] and length > 16 else None


@functools.lru_cache(maxsize=1024)
def contiguous_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """Element `i` of the view is element `offset + dot(i, strides)` of the buffer."""

    buffer: Buffer
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def squeezed(self) -> View:
        if 1 not in self.shape:
            return self
        return self.permuted([axis for axis, size in enumerate(self.shape) if size != 1])

    def is_whole(self) -> bool:
        """Whether it visits all of its buffer, in order."""
        view = self.squeezed()
        if self.buffer.row_length:
            return view == self.buffer.view()
        return (
            not self.offset
            and self.size == math.prod(self.buffer.shape)
            and view.strides == contiguous_strides(view.shape)
        )

    def permuted(self, axes: list[int] | tuple[int, ...]) -> View:
        return View(
            self.buffer, tuple([self.shape[i] for i in axes]), tuple([self.strides[i] for i in axes]), self.offset
        )

    def broadcast(self, shape: Shape) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return View(self.buffer, shape, (0,) * (len(shape) - len(strides)) + tuple(strides), self.offset)

    def with_axis(self, position: int, size: int, stride: int = 0) -> View:
        """Repeated `size` times along a new axis, each time `stride` further on."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(position, size)
        strides.insert(position, stride)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def window(self, ranges: tuple[range, ...]) -> View:
        offset = self.offset + sum(r.start * stride for r, stride in zip(ranges, self.strides) if r)
        strides = tuple(r.step * stride for r, stride in zip(ranges, self.strides))
        return View(self.buffer, tuple(map(len, ranges)), strides, offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in `shape`, or None if strides cannot express that."""
        if not self.size:
            return self._replace(shape=shape, strides=(0,) * len(shape))
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(sizes, steps))
        strides = []
        remaining, stride = 1, 0
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, stride = runs.pop()
            if remaining % size:
                return None
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def merge_axes(shape: Shape, layouts: list[tuple[int, ...]]) -> tuple[Shape, list[tuple[int, ...]]]:
    """Drop axes of size 1, and join neighbours that every layout steps through as one."""
    sizes: list[int] = []
    kept: list[int] = []  # the innermost original axis of each merged one
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if kept and all(strides[kept[-1]] == strides[axis] * size for strides in layouts):
            sizes[-1] *= size
            kept[-1] = axis
        else:
            sizes.append(size)
            kept.append(axis)
    return tuple(sizes), [tuple(strides[axis] for axis in kept) for strides in layouts]


def margins_of(window: tuple[range, ...], shape: Shape) -> list[tuple[range, ...]]:
    """Windows that together hold the rest of `shape`. `window` has steps of 1."""
    return [
        (*window[:axis], side, *map(range, shape[axis + 1 :]))
        for axis, inside in enumerate(window)
        for side in (range(inside.start), range(inside.stop, shape[axis]))
    ]
