"""A tensor's operators and methods, each of which is a function of the lower layers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from ..autodiff.tensors import backward
from ..base.errors import GradientError, located
from ..core import Operand, Tensor, as_operator, as_unary_operator, asarray, conform, get_grad, is_leaf, set_grad
from ..core.placement import dlpack_device_of, to, to_dlpack
from ..debug import drawing
from ..eager import functions
from ..eager.views import getitem
from ..ops.checks import require
from ..ops.cotangents import dense
from ..ops.indexing import update_at
from ..ops.selecting import extreme_at


def _both_ways(name: str, function: Callable[..., Tensor], **options: Any) -> dict[str, Any]:
    return {
        f"__{name}__": as_operator(function, **options),
        f"__r{name}__": as_operator(function, swapped=True, **options),
    }


def _zero_divisor(dividend: Operand, divisor: Operand) -> None:
    require(divisor != 0, message="division by zero", error=ZeroDivisionError)


def _zero_to_a_negative_power(base: Operand, exponent: Operand) -> None:
    if isinstance(exponent, Tensor) or exponent < 0:
        is_undefined = asarray(base == 0) & (exponent < 0)
        require(~is_undefined, message="zero cannot be raised to a negative power", error=ZeroDivisionError)


def _equality(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Any]:
    compare = as_operator(function, counts=False)
    return lambda x, other: NotImplemented if other is None or isinstance(other, str) else compare(x, other)


def _rows(x: Tensor) -> Iterator[Tensor]:
    current = asarray(x)
    return (current[i] for i in range(len(x)))


def _get_grad(x: Tensor) -> Tensor | None:
    """What `backward` has added up for this leaf, or None."""
    if x.requires_grad and not is_leaf(x):
        raise located(GradientError, "only leaves keep .grad; use gd.gradients(loss, [x]) for a computed tensor")
    return dense(get_grad(x))


def _set_grad(x: Tensor, value: Operand | None) -> None:
    set_grad(x, None if value is None else conform(value, x, "grad").detach())


def _to_dot(x: Tensor) -> str:
    """Graphviz source for a picture of the dynamic graph that `backward` would go through."""
    return drawing.tape_to_dot(x._read())


def _draw(x: Tensor, path: str | os.PathLike[str]) -> None:
    """Write the picture of `to_dot`, in the format of the file's ending: .svg, .png, .pdf, or .dot for the source."""
    drawing.draw(_to_dot(x), path)


class _At:
    """Updates by index, which give a new tensor: `x.at[index].set(values)`, and likewise `add`, `max` and `min`.

    Where an index repeats, the last write wins in `set`, and all values count in the others.

    Examples
    --------
    >>> gd.zeros(3).at[[1, 1]].add([5, 7]).tolist()
    [0.0, 12.0, 0.0]
    """

    __slots__ = ("_index", "_tensor")

    def __init__(self, tensor: Tensor, index: Any = ...) -> None:
        self._tensor, self._index = tensor, index

    def __getitem__(self, index: Any) -> _At:
        if self._index is not ...:
            raise located(TypeError, "at takes one pair of brackets; write x.at[i, j] for x.at[i][j]")
        return _At(self._tensor, index)

    def set(self, values: Operand) -> Tensor:
        """A copy with `values` at the index. Where an index repeats, the last write wins."""
        return update_at(self._tensor, self._index, values, add=False)

    def add(self, values: Operand) -> Tensor:
        """A copy with `values` added at the index. Where an index repeats, every value is added."""
        return update_at(self._tensor, self._index, values, add=True)

    def max(self, values: Operand) -> Tensor:
        """A copy with the largest of each entry and the `values` that name it. Ties share the gradient."""
        return extreme_at(self._tensor, self._index, values, largest=True)

    def min(self, values: Operand) -> Tensor:
        """A copy with the smallest of each entry and the `values` that name it. Ties share the gradient."""
        return extreme_at(self._tensor, self._index, values, largest=False)


MEMBERS: dict[str, Any] = {
    **_both_ways("add", functions.add),
    **_both_ways("sub", functions.subtract),
    **_both_ways("mul", functions.multiply),
    **_both_ways("truediv", functions.divide, refuse=_zero_divisor),
    **_both_ways("floordiv", functions.floor_divide, refuse=_zero_divisor),
    **_both_ways("mod", functions.remainder, refuse=_zero_divisor),
    **_both_ways("pow", functions.pow, refuse=_zero_to_a_negative_power),
    **_both_ways("and", functions.bitwise_and, counts=False),
    **_both_ways("or", functions.bitwise_or, counts=False),
    **_both_ways("xor", functions.bitwise_xor, counts=False),
    **_both_ways("lshift", functions.bitwise_left_shift, counts=False),
    **_both_ways("rshift", functions.bitwise_right_shift, counts=False),
    "__matmul__": functions.matmul,
    "__rmatmul__": lambda x, other: functions.matmul(other, x),
    "__eq__": _equality(functions.equal),
    "__ne__": _equality(functions.not_equal),
    "__lt__": as_operator(functions.less, counts=False),
    "__le__": as_operator(functions.less_equal, counts=False),
    "__gt__": as_operator(functions.greater, counts=False),
    "__ge__": as_operator(functions.greater_equal, counts=False),
    "__neg__": as_unary_operator(functions.negative),
    "__pos__": as_unary_operator(lambda x: functions.multiply(x, 1)),
    "__abs__": as_unary_operator(functions.abs),
    "__invert__": functions.bitwise_invert,
    "__getitem__": getitem,
    "__iter__": _rows,
    "__dlpack__": to_dlpack,
    "__dlpack_device__": dlpack_device_of,
    "T": property(functions.permute_dims, doc="The tensor with its axes in reverse order."),
    "mT": property(functions.matrix_transpose),
    "at": property(_At),
    "to": to,
    "grad": property(_get_grad, _set_grad),
    "backward": backward,
    "to_dot": _to_dot,
    "draw": _draw,
}
