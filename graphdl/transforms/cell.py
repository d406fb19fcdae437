"""One step of a loop: the user's function on flat lists, the types of its carries, and its trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes, tree
from ..base.errors import located
from ..core import (
    Operand,
    Tensor,
    Trace,
    Variable,
    as_number,
    asarray,
    assignments_set_aside,
    is_number,
    modes,
    parameter,
)
from ..node import Type

Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""One step on flat lists: (carries, xs) -> (carries, ys)."""

_NUMBER_OF = {dtypes.bool_: False, dtypes.int64: 0, dtypes.float64: 0.0}


class Cell:
    """`function(carry, x) -> (carry, y)` as a `Step`, which checks what it returns."""

    def __init__(
        self, function: Callable[[Any, Any], Any], carry_structure: Any, x_structure: Any, caller: str = "scan"
    ) -> None:
        self._caller = caller
        self._function, self._carry_structure, self._x_structure = function, carry_structure, x_structure
        self.y_structure: Any = None  # known after the first call
        self._first_ys: list[Tensor] | None = None

    def __call__(self, carries: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = self._function(tree.unflatten(self._carry_structure, carries), tree.unflatten(self._x_structure, xs))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise located(TypeError, "scan: the cell must return (carry, y); y may be None")
        returned, structure = tree.flatten_like(result[0], self._carry_structure)
        new = [promoted(as_carry(x), old) for x, old in zip(returned, carries)]
        if structure != self._carry_structure or not all(map(_may_follow, new, carries)):
            raise located(
                TypeError,
                f"{self._caller}: the carry must keep its structure, shapes and dtypes, but went from "
                f"{described(self._carry_structure, carries)} to {described(structure, returned)}; "
                "give the first carry the type that a step returns",
            )
        return new, self._ys(result[1])

    def _ys(self, returned: Any) -> list[Tensor]:
        leaves, structure = tree.flatten_like(returned, self.y_structure)
        ys = [as_carry(y) for y in leaves]
        if self._first_ys is None:
            self._first_ys, self.y_structure = ys, structure
        elif structure != self.y_structure or any(y.shape != first.shape for y, first in zip(ys, self._first_ys)):
            raise located(
                TypeError,
                "scan: every step must return a y of the same structure and shapes, but one gave "
                f"{described(self.y_structure, self._first_ys)} and another {described(structure, ys)}",
            )
        return ys


def as_carry(x: Operand) -> Tensor:
    """`x` as a tensor. A Python number goes on promoting as one, until the cell gives it a dtype."""
    tensor = asarray(x)
    return as_number(tensor) if is_number(x) and tensor.dtype.kind in "if" else tensor


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and is_number(a) == is_number(b)


def converted(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the dtype of `like`, and a number only if that is one."""
    x = asarray(x, like.dtype)
    return as_number(x) if is_number(like) else x


def _yields_to(x: Tensor, other: Tensor) -> bool:
    """Whether `x` is a number that takes the dtype of `other` when they meet."""
    return is_number(x) and np.result_type(_NUMBER_OF[x.dtype], other.dtype) == other.dtype


def promoted(new: Tensor, old: Tensor) -> Tensor:
    return converted(new, old) if _yields_to(new, old) else new


def _may_follow(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape and (same_type(new, old) or _yields_to(old, new))


def described(structure: Any, leaves: list[Any]) -> str:
    """Nested tensors, with the dtype and shape of each in its place."""
    types = [f"{x.dtype} of shape {x.shape}" for x in map(asarray, leaves)]
    return str(tree.unflatten(structure, types)).replace("'", "")


def as_condition(x: Operand, what: str) -> Tensor:
    """`x` as one boolean, which is true when Python's `if` would take it so."""
    x = asarray(x)
    if x.size != 1:
        raise located(ValueError, f"{what} must be one value, not of shape {x.shape}; reduce it with any or all")
    return asarray(x.reshape(()) if x.ndim else x, dtypes.bool_)


class TracedStep(NamedTuple):
    trace: Trace
    first: list[Tensor]  # the first carries, in the types that the step keeps
    carries: list[Tensor]  # the parameters that stand for them,
    xs: list[Tensor]  # and for one item of each x
    new: list[Tensor]
    ys: list[Tensor]
    cut: dict[Variable, Tensor]  # within `gd.grad`, what it assigned that carries a gradient


def trace_step(
    step: Step, first: list[Tensor], xs: list[Tensor], compiling: bool | None = None, is_branch: bool = False
) -> TracedStep:
    """Trace `step`, and again for as long as it gives a dtype to a carry that was a number."""
    while True:
        trace = Trace(compiling, is_branch)
        with trace.active(), assignments_set_aside() as cut:
            carries = [carry_parameter(x) for x in first]
            items = [parameter(Type(x.shape[1:], x.dtype), x.requires_grad) for x in xs]
            new, ys = step(list(carries), list(items))
        if all(map(same_type, first, new)):
            return TracedStep(trace, first, carries, items, new, ys, cut)
        first = [x if same_type(x, like) else converted(x, like) for x, like in zip(first, new)]


def carry_parameter(x: Tensor) -> Tensor:
    if is_number(x):
        return as_number(parameter(x))
    # Any float carry may come to depend on something trainable after the first step.
    return parameter(x, x.dtype.kind == "f" and modes.recording)
