"""Functions that change a tensor's shape or the order of its axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray
from ..node import BROADCAST_TO, Shape, Type, make, primitive

Axes = int | Sequence[int]


def as_shape(shape: Any) -> Shape:
    return tuple(map(operator.index, shape)) if isinstance(shape, tuple | list) else (operator.index(shape),)


def normalize_axes(axes: Axes | None, ndim: int, caller: str) -> tuple[int, ...]:
    """Axes as distinct non-negative integers, in the order given; all of them for None."""
    if axes is None:
        return tuple(range(ndim))
    given = as_shape(axes)
    for axis in given:
        if not -ndim <= axis < ndim:
            raise located(np.exceptions.AxisError, f"{caller}: axis {axis} does not exist in a {ndim}-d tensor")
    result = tuple([axis % ndim for axis in given])
    if len(set(result)) < len(result):
        raise located(ValueError, f"{caller}: axes {given} name the same axis twice")
    return result


RESHAPE = primitive(
    "reshape",
    lambda x, shape: Type(shape, x.dtype),
    lambda g, out, x, shape: reshape(g, x.shape),
    batch=lambda node, x: make("reshape", x, shape=(x.shape[0], *node.attrs["shape"])),
)
_PERMUTE = primitive(
    "permute_dims",
    lambda x, axes: Type(tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda g, out, x, axes: permute_dims(g, sorted(range(len(axes)), key=axes.__getitem__)),
    batch=lambda node, x: make("permute_dims", x, axes=(0, *(axis + 1 for axis in node.attrs["axes"]))),
)


def reshape(x: Operand, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same elements in a new shape. One size may be -1. Tensors are immutable, so `copy` makes no difference."""
    x, wanted = asarray(x), as_shape(shape)
    known = math.prod(size for size in wanted if size != -1)
    new = tuple([x.size // known if size == -1 and known else size for size in wanted])
    if wanted.count(-1) > 1 or min(new, default=0) < 0 or math.prod(new) != x.size:
        raise located(ValueError, f"reshape: the {x.size} elements of shape {x.shape} do not fill shape {wanted}")
    return x if new == x.shape else apply(RESHAPE, x, shape=new)


def permute_dims(x: Operand, /, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in a new order; reversed by default."""
    x = asarray(x)
    order = tuple(range(x.ndim))[::-1] if axes is None else normalize_axes(axes, x.ndim, "permute_dims")
    if len(order) != x.ndim:
        raise located(ValueError, f"permute_dims: axes {axes} must name every axis of shape {x.shape}")
    return x if order == tuple(range(x.ndim)) else apply(_PERMUTE, x, axes=order)


def matrix_transpose(x: Operand, /) -> Tensor:
    """The last two axes swapped."""
    x = asarray(x)
    if (rank := len(x._value.shape)) < 2:
        raise located(ValueError, f"matrix_transpose: shape {x.shape} has fewer than two axes")
    return apply(_PERMUTE, x, axes=(1, 0) if rank == 2 else (*range(rank - 2), rank - 1, rank - 2))


def moveaxis(x: Operand, source: Axes, destination: Axes, /) -> Tensor:
    """Some axes moved to new positions, the others keeping their order."""
    x = asarray(x)
    sources, places = (normalize_axes(axes, x.ndim, "moveaxis") for axes in (source, destination))
    if len(sources) != len(places):
        raise located(ValueError, f"moveaxis: {source} and {destination} must name equally many axes")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return permute_dims(x, order)


def broadcast_to(x: Operand, /, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes and axes of size 1."""
    x, shape = asarray(x), as_shape(shape)
    return x if shape == x.shape else apply(BROADCAST_TO, x, shape=shape)


def expand_dims(x: Operand, /, axis: Axes = 0) -> Tensor:
    """`x` with new axes of size 1."""
    x = asarray(x)
    ndim = x.ndim + len(as_shape(axis))
    new, sizes = normalize_axes(axis, ndim, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if i in new else next(sizes) for i in range(ndim)])


def squeeze(x: Operand, /, axis: Axes | None = None) -> Tensor:
    """`x` without the given axes of size 1; by default without all of them."""
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim, "squeeze")
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise located(ValueError, f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if size != 1 or i not in axes])
