"""Matrices of any rank: the pseudo-inverse and least squares."""

import numpy as np

from ..autodiff.custom import custom_gradient
from ..base.errors import located
from ..core import Operand, Tensor, asarray, frozen
from ..ops import reductions
from ..ops.creation import zeros
from ..ops.elementwise import where
from ..ops.products import matmul_precision
from .factors import svd, svdvals
from .operands import common_floats, float_matrices


def _counts(singular: Tensor, a: Tensor, rtol: Operand | None) -> Tensor:
    """Which singular values of `a` are more than rounding."""
    rtol = float(np.finfo(a.dtype).eps) * max(a.shape[-2:]) if rtol is None else rtol
    return singular > asarray(rtol, singular.dtype)[..., None] * singular[..., :1]


def _inverse_rule(g: Tensor, p: Tensor, a: Tensor, value: Tensor) -> list[Tensor | None]:
    tall, wide = g.mT @ p @ p.mT, p.mT @ p @ g.mT
    return [-p.mT @ g @ p.mT + tall - a @ (p @ tall) + wide - wide @ p @ a, None]


@custom_gradient(_inverse_rule)
def _as_inverse_of(a: Tensor, value: Tensor) -> Tensor:
    """The gradient through the singular vectors would fail wherever two singular values are equal."""
    return value


def _pseudo_inverse(a: Tensor, rtol: Operand | None) -> tuple[Tensor, Tensor, Tensor]:
    """With the singular values, and which of them count."""
    u, singular, vh = svd(a, full_matrices=False)
    counts = _counts(singular, a, rtol)
    inverse = (vh.mT * (1 / where(counts, singular, np.inf))[..., None, :]) @ u.mT
    return _as_inverse_of(a, frozen(inverse)), singular, counts


@matmul_precision("float32")
def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest are zero; by default max(m, n) * eps."""
    return _pseudo_inverse(float_matrices(x, "pinv"), rtol)[0]


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values `pinv` would keep."""
    x = float_matrices(x, "matrix_rank")
    return reductions.sum(_counts(svdvals(x), x, rtol), -1)


@matmul_precision("float32")
def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least-squares solution of smallest norm, its squared residuals, the rank and the singular values.

    Shapes cannot depend on data, so a tall matrix has residuals even if its rank is short; NumPy gives none then.
    """
    a, b = common_floats(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise located(np.linalg.LinAlgError, f"lstsq: needs shapes (m, n) and (m,) or (m, k), not {a.shape}, {b.shape}")
    rtol = None if rcond is None else where(rcond < 0, float(np.finfo(a.dtype).eps), rcond)
    inverse, singular, counts = _pseudo_inverse(a, rtol)
    x = inverse @ b
    tall = a.shape[0] > a.shape[1]
    residuals = reductions.sum((a @ x - b) ** 2, 0).reshape(-1) if tall else zeros(0, a.dtype)
    return x, residuals, reductions.sum(counts), singular
