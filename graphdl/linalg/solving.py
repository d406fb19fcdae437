"""Square systems, inverses and the logarithm of a determinant."""

from typing import Any, NamedTuple

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, apply
from ..eager.fusing import fused
from ..ir.batching import along_later_axes
from ..node import Op, Type, primitive
from ..ops.creation import eye
from ..ops.elementwise import chain
from ..ops.matrices import tril, triu
from ..ops.shapes import broadcast_to
from .operands import common_floats, float_matrices


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _solve_rule(gs: list[Tensor], outs: list[Tensor], inputs: list[Tensor], wanted: list[bool]) -> list[Any]:
    for_b = apply(_SOLVE, inputs[0].mT, gs[0])
    return [-for_b @ outs[0].mT if wanted[0] else None, for_b]


def _triangular_rule(
    gs: list[Tensor], outs: list[Tensor], inputs: list[Tensor], wanted: list[bool], lower: bool, unit_diagonal: bool
) -> list[Any]:
    for_b = apply(_SOLVE_TRIANGULAR, inputs[0].mT, gs[0], lower=not lower, unit_diagonal=unit_diagonal)
    if not wanted[0]:
        return [None, for_b]
    for_a, skipped = -for_b @ outs[0].mT, int(unit_diagonal)
    return [tril(for_a, -skipped) if lower else triu(for_a, skipped), for_b]


def _slogdet_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Any) -> list[Any]:
    return [None if gs[1] is None else chain(gs[1][..., None, None], inv(inputs[0]).mT)]


_SOLVE = primitive("solve", lambda a, b: b, joint_rule=_solve_rule, batch=along_later_axes, may_fail=True)
_SOLVE_TRIANGULAR = primitive(
    "solve_triangular", lambda a, b, **form: b, joint_rule=_triangular_rule, batch=along_later_axes, may_fail=True
)
_SLOGDET = primitive(
    "slogdet",
    lambda a: [Type(a.shape[:-2], a.dtype)] * 2,
    joint_rule=_slogdet_rule,
    batch=along_later_axes,
    has_plain_rules=False,
)


def _solved(op: Op, a: Tensor, b: Tensor, **attrs: Any) -> Tensor:
    columns = b[:, None] if b.ndim == 1 else b
    if a.ndim < 2 or not b.ndim or not a.shape[-1] == a.shape[-2] == columns.shape[-2]:
        raise located(np.linalg.LinAlgError, f"{op}: needs shapes (n, n) and (n,) or (n, k), not {a.shape}, {b.shape}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    except ValueError:
        raise located(ValueError, f"{op}: the batch axes of shapes {a.shape} and {b.shape} do not broadcast") from None
    x = apply(op, broadcast_to(a, batch + a.shape[-2:]), broadcast_to(columns, batch + columns.shape[-2:]), **attrs)
    return x[..., 0] if b.ndim == 1 else x


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The x with x1 @ x = x2, for square, possibly batched `x1`. A singular matrix raises LinAlgError."""
    return _solved(_SOLVE, *common_floats(x1, x2))


@fused
def solve_triangular(
    a: Operand, b: Operand, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Solve a @ x = b for a triangular matrix, with SciPy's arguments. A singular matrix raises LinAlgError.

    Parameters
    ----------
    a : array of shape (..., n, n)
        Only one of its triangles is read.
    b : array of shape (n,) or (..., n, k)
        The right-hand side.
    trans : {0, 1, "N", "T"}
        With 1 or "T", it solves with the transpose of `a`.
    lower : bool
        Whether to read the lower triangle, in place of the upper one.
    unit_diagonal : bool
        Whether to take the diagonal for ones.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise located(ValueError, f"solve_triangular: trans must be 0, 1, 'N' or 'T', not {trans!r}")
    a, b = common_floats(a, b)
    if trans not in (0, "N") and a.ndim > 1:
        a, lower = a.mT, not lower
    return _solved(_SOLVE_TRIANGULAR, a, b, lower=bool(lower), unit_diagonal=bool(unit_diagonal))


def inv(x: Operand, /) -> Tensor:
    """The inverse. A singular matrix raises LinAlgError."""
    x = float_matrices(x, "inv", square=True)
    return solve(x, eye(x.shape[-1], dtype=x.dtype))


def slogdet(x: Operand, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size. A singular matrix has no gradient."""
    return SlogdetResult(*apply(_SLOGDET, float_matrices(x, "slogdet", square=True)))
