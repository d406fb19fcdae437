"""Pending gradients, which for a sparse Variable stay in rows, and their clipping."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.presence import only_if
from ..base import dtypes
from ..base.errors import located
from ..core import (
    AllOrNothing,
    Operand,
    Pieces,
    Tensor,
    Variable,
    asarray,
    get_grad,
    is_symbolic,
    modes,
    placed,
    set_grad,
)
from ..eager.functions import minimum, multiply
from ..eager.fusing import composite, fused
from ..nn.module import as_tuple
from ..ops.cotangents import as_rows, dense, is_present
from ..ops.creation import arange, zeros
from ..ops.elementwise import clip, sqrt
from ..ops.joining import stack
from ..ops.sorting import argsort, searchsorted
from ..ops.windows import gather, scatter
from .scalars import check_not_negative

_ROWS_WORTH_A_MENTION = 512  # clearing a word for so many rows of the table takes as long as sorting one mention


class Gradient(NamedTuple):
    """The gradient of a tensor. A row that is named twice has its sum at its last mention, and 0 at the others."""

    values: Tensor
    rows: Tensor | None = None
    last_mention: Tensor | None = None


def pending(w: Tensor) -> Gradient | None:
    """What `backward` has added up for `w`, if anything."""
    gradient = get_grad(w)
    if gradient is None:
        return None
    if type(gradient) is not Pieces:
        return Gradient(gradient)
    by_row = as_rows(gradient) if isinstance(w, Variable) and w.sparse else None
    if by_row is None:
        return Gradient(dense(gradient))
    rows, values = by_row
    if not modes.trace and w.device == "cpu":
        return _each_row_once(rows.numpy(), values._value)
    last_mention = _last_mentions(rows, len(w))
    return Gradient(scatter(zeros(values.shape, values.dtype), last_mention, values, add=True), rows, last_mention)


def _last_mentions(rows: Tensor, height: int) -> Tensor:
    if height <= _ROWS_WORTH_A_MENTION * (len(rows) + 256) or not len(rows):
        return gather(scatter(zeros(height, dtypes.int64), rows, arange(len(rows)), add=False), rows)
    order = argsort(rows)
    return gather(order, searchsorted(gather(rows, order), rows, side="right") - 1)


def _each_row_once(rows: np.ndarray, values: np.ndarray) -> Gradient:
    """Eager code is free to give a result whose shape depends on the data."""
    order = np.argsort(rows, stable=True)
    is_first = np.diff(rows[order], prepend=-1) != 0
    if is_first.all():
        return Gradient(placed(values), placed(rows))
    firsts = order[is_first]
    sums = values.take(firsts, 0)
    is_repeated = ~(is_first & np.append(is_first[1:], True))
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(values[order[is_repeated]], np.flatnonzero(is_first[is_repeated]), 0, dtypes.float64)
        sums[is_repeated[is_first]] = totals
    return Gradient(placed(sums), placed(rows[firsts]))


def used_rows(w: Variable) -> tuple[np.ndarray, np.ndarray]:
    """Of the gradient that waits on `w`, eagerly and on the CPU: the rows that are not all zero, and their indices."""
    gradient = pending(w)
    assert gradient
    values = gradient.values._value
    used = np.flatnonzero((values != 0).any(tuple(range(1, values.ndim))))
    rows = used if gradient.rows is None else gradient.rows._value[used]
    return values if len(used) == len(values) else values[used], np.ascontiguousarray(rows, dtypes.int64)


def _all_pending(parameters: Any) -> list[tuple[Tensor, Gradient]]:
    tensors = as_tuple(parameters)
    if not all(isinstance(w, Tensor) for w in tensors):
        raise located(TypeError, "clipping takes tensors, such as net.parameters()")
    return [(w, gradient) for w in dict.fromkeys(tensors) if (gradient := pending(w)) is not None]


def _replace_all(found: list[tuple[Tensor, Gradient]], change: Callable[[Tensor], Tensor]) -> None:
    with AllOrNothing(gradients=[w for w, _ in found]):
        for w, gradient in found:
            values = change(gradient.values)
            changed = values if gradient.rows is None else Pieces(w, [(gradient.rows, values)])
            set_grad(w, only_if(is_present(get_grad(w)), changed))


def clip_grad_norm_(parameters: Any, max_norm: Operand, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients down if they are too large together. Call it between `backward` and `step`.

    Parameters
    ----------
    parameters : tensor, iterable of them, or Module
        Whose gradients to scale, all by min(1, max_norm / (norm + 1e-6)).
    max_norm : float or tensor
        The largest norm that they keep.
    norm_type : float
        The order of the norm, which may be infinite.

    Returns
    -------
    Tensor
        The norm before clipping.
    """
    check_not_negative("max_norm", max_norm, finite=False)
    order = float(norm_type)
    if not order > 0:
        raise located(ValueError, f"norm_type must be above 0, not {norm_type}")
    found = [(w, gradient) for w, gradient in _all_pending(parameters) if gradient.values.size]
    if not found:
        return zeros((), dtypes.float32)
    # The number of rows changes from step to step, so no plan for one shape would be used again.
    shares = [_sum_of_squares(g.values) if order == 2 and g.rows is None else _share(g.values, order) for _, g in found]
    norm = _norm(order, *shares)
    scale = minimum(max_norm / (norm + 1e-6), 1).detach()
    result = asarray(norm, np.result_type(*{w.dtype for w, _ in found}))
    if modes.trace or scale.device != "cpu" or is_symbolic(scale) or scale.item() != 1:
        scales = {dtype: asarray(scale, dtype) for dtype in dict.fromkeys(w.dtype for w, _ in found)}
        _replace_all(found, lambda g: multiply(g, scales[g.dtype]))
    return result


def _share(g: Tensor, order: float) -> Tensor:
    """What one gradient adds to the norm."""
    wide = asarray(g, dtypes.float64)  # in float32, the squares of just those that most need clipping would overflow
    if order == math.inf:
        return abs(wide).max()
    return (wide * wide).sum() if order == 2 else (abs(wide) ** order).sum()


@composite
def _sum_of_squares(g: Tensor) -> Tensor:
    return _share(g, 2)


@fused
def _norm(order: float, *shares: Tensor) -> Tensor:
    if order == math.inf:
        return stack(shares).max()
    total = sum(shares[1:], shares[0])
    return sqrt(total) if order == 2 else total ** (1 / order)


def clip_grad_value_(parameters: Any, clip_value: Operand) -> None:
    """Limit every element of the gradients of `parameters` to ±`clip_value`. Call it between `backward` and `step`."""
    check_not_negative("clip_value", clip_value, finite=False)

    def limited(g: Tensor) -> Tensor:
        limit = asarray(clip_value, g.dtype).detach()
        return clip(g, -limit, limit)

    _replace_all(_all_pending(parameters), limited)
