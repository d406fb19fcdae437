"""Linear algebra, as `gd.linalg`."""

import math
from typing import Any

import numpy as np

from .base import dtypes
from .base.errors import GradientError, located
from .core import Operand, Tensor, apply, asarray
from .ir.batching import along_later_axes, one_by_one
from .node import Type, primitive
from .ops import elementwise, reductions
from .ops.creation import zeros
from .ops.elementwise import floating, where
from .ops.shapes import Axes, broadcast_to

__all__ = ["cholesky", "lstsq", "solve", "vector_norm"]


def _square(a: Type, *others: Type) -> Type:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"needs square matrices, not shape {a.shape}")
    return others[0] if others else a


def _solve_rule(gs: list[Tensor], outs: list[Tensor], inputs: list[Tensor], wanted: list[bool]) -> list[Any]:
    for_b = apply(_SOLVE, inputs[0].mT, gs[0])
    return [-for_b @ outs[0].mT if wanted[0] else None, for_b]


def _cholesky_rule(g: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    size = a.shape[-1]
    lower_half = (np.tri(size) - 0.5 * np.eye(size)).astype(a.dtype)
    inner = (factor.mT @ (g * np.tri(size, dtype=a.dtype))) * lower_half
    full = apply(_SOLVE, factor.mT, apply(_SOLVE, factor.mT, inner.mT).mT)
    # Only the lower triangle of `a` is read, so that is where its gradient belongs.
    return (full + full.mT) * lower_half


def _pinv_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Any, rcond: float) -> list[Tensor]:
    if gs[1] is not None:
        raise located(GradientError, "lstsq: the singular values have no gradient here; detach them")
    (a,), p, g = inputs, outs[0], gs[0]
    tall = g.T @ p @ p.T
    wide = p.T @ p @ g.T
    return [-p.T @ g @ p.T + tall - a @ (p @ tall) + wide - wide @ p @ a]


_SOLVE = primitive("solve", _square, joint_rule=_solve_rule, batch=along_later_axes, may_fail=True)
_CHOLESKY = primitive("cholesky", _square, _cholesky_rule, batch=along_later_axes, may_fail=True)
_PINV = primitive(
    "pinv",
    lambda a, rcond: [Type(a.shape[::-1], a.dtype), Type((min(a.shape),), a.dtype)],
    joint_rule=_pinv_rule,
    batch=one_by_one,
    has_plain_rules=False,
    may_fail=True,
)


def _common(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    a, b = floating(a), floating(b)
    dtype = np.result_type(a.dtype, b.dtype)
    return asarray(a, dtype), asarray(b, dtype)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The x with x1 @ x = x2, for square, possibly batched `x1`. A singular matrix raises LinAlgError."""
    a, b = _common(x1, x2)
    columns = b[:, None] if b.ndim == 1 else b
    if a.ndim < 2 or not b.ndim or not a.shape[-1] == a.shape[-2] == columns.shape[-2]:
        raise located(np.linalg.LinAlgError, f"solve: needs shapes (n, n) and (n,) or (n, k), not {a.shape}, {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    x = apply(_SOLVE, broadcast_to(a, batch + a.shape[-2:]), broadcast_to(columns, batch + columns.shape[-2:]))
    return x[..., 0] if b.ndim == 1 else x


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a positive definite matrix, of which only that triangle is read."""
    x = floating(x)
    return apply(_CHOLESKY, x.mT).mT if upper else apply(_CHOLESKY, x)


def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least-squares solution of smallest norm, its squared residuals, the rank and the singular values.

    Shapes cannot depend on data, so a tall matrix has residuals even if its rank is short; NumPy gives none then.
    """
    a, b = _common(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise located(np.linalg.LinAlgError, f"lstsq: needs shapes (m, n) and (m,) or (m, k), not {a.shape}, {b.shape}")
    epsilon = float(np.finfo(a.dtype).eps)
    rcond = epsilon * max(a.shape) if rcond is None else epsilon if rcond < 0 else rcond
    inverse, singular = apply(_PINV, a, rcond=rcond)
    x = inverse @ b
    tall = a.shape[0] > a.shape[1]
    residuals = reductions.sum((a @ x - b) ** 2, 0).reshape(-1) if tall else zeros(0, a.dtype)
    return x, residuals, reductions.sum(singular > rcond * singular[:1]), singular


def vector_norm(x: Operand, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm along `axis`. It overflows only if the result does, and its gradient at zero is zero."""
    x = floating(x)
    if ord in (math.inf, -math.inf) and (x.size or ord < 0):
        return (reductions.max if ord > 0 else reductions.min)(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1, math.inf):
        return reductions.sum(abs(x) if ord else asarray(x != 0, x.dtype), axis, keepdims=keepdims)
    wide = asarray(x, dtypes.float64)
    if not x.size or (ord == 2 and x.dtype == dtypes.float32):  # float64 holds the square of any float32
        return asarray(_root_of_powers(wide, axis, keepdims, ord), x.dtype)
    # In units of the entry that weighs most, no power that matters leaves the range. The unit cancels out.
    unit = (reductions.max if ord > 0 else reductions.min)(abs(wide.detach()), axis, keepdims=True)
    unit = elementwise.clip(unit, 1e-300, 1e300)
    norm = _root_of_powers(wide / unit, axis, keepdims, ord)
    return asarray(norm * unit.reshape(norm.shape), x.dtype)


def _root_of_powers(x: Tensor, axis: Axes | None, keepdims: bool, ord: float) -> Tensor:
    powers = x**2 if ord == 2 else where(x == 0, 0, abs(x)) ** ord  # a zero entry gets no gradient
    total = reductions.sum(powers, axis, keepdims=keepdims)
    root = elementwise.sqrt(total) if ord == 2 else total ** (1 / ord)
    return where(total == 0, 0, root) if ord > 0 else root
