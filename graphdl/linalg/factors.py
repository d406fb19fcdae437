"""Factorisations, with gradient rules that can be differentiated in turn."""

import math
from typing import Any, NamedTuple

from ..base.errors import located
from ..core import Operand, Tensor, apply
from ..ir.batching import along_later_axes
from ..node import Op, Type, primitive
from ..ops import reductions
from ..ops.checks import check
from ..ops.creation import eye, zeros_like
from ..ops.elementwise import chain, where
from ..ops.joining import concat
from ..ops.matrices import tril, triu
from .operands import float_matrices
from .solving import solve_triangular


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return tril(x, -1) + x * (eye(x.shape[-1], dtype=x.dtype) / 2)


def _cholesky_rule(g: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    inner = _lower_half(factor.mT @ tril(g))
    full = solve_triangular(factor.mT, solve_triangular(factor.mT, inner.mT).mT)
    # Only the lower triangle of `a` is read, so that is where its gradient belongs.
    return _lower_half(full + full.mT)


def _mixing(vectors: Tensor, g: Tensor, gaps: Tensor) -> Tensor:
    """How much each pair of vectors turning into each other matters, over the gap between their values.

    Where two values are equal their vectors are arbitrary. That gives NaN or infinity, unless neither is used.
    """
    overlaps, is_used = vectors.mT @ g, reductions.any(g, -2)
    turns, gaps = overlaps - overlaps.mT, where(eye(gaps.shape[-1], dtype=bool), math.inf, gaps)
    return where(is_used[..., :, None] | is_used[..., None, :], turns / gaps, chain(turns, 1 / gaps))


def _eigh_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Any, vectors: bool) -> list[Tensor]:
    values, v = outs if vectors else eigh(inputs[0])
    moved = zeros_like(v) if gs[0] is None else v * gs[0][..., None, :]
    if vectors and gs[1] is not None:
        moved = moved + v @ _mixing(v, gs[1], values[..., None, :] - values[..., :, None]) / 2
    full = moved @ v.mT
    return [_lower_half(full + full.mT)]


def _first_columns(g: Tensor, count: int, cure: str) -> Tensor:
    """The columns that complete a basis are arbitrary, so nothing may depend on them."""
    if g.shape[-1] > count:
        check(g[..., count:] == 0, f"the vectors that complete a basis have no gradient; {cure}")
    return g[..., :count]


def _left_vectors_share(u: Tensor, s: Tensor, g: Tensor) -> Tensor:
    """What a matrix gets from the cotangent of its left singular vectors, before the product with the right ones."""
    row, column = s[..., None, :], s[..., :, None]
    g = _first_columns(g, s.shape[-1], "pass full_matrices=False to svd")
    inside = u @ (_mixing(u, g, row - column) * where(row + column == 0, 1, row / (row + column)))
    return inside + chain(g - u @ (u.mT @ g), 1 / row) if u.shape[-2] > u.shape[-1] else inside


def _svd_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Any, vectors: str | None) -> list[Any]:
    (for_u, for_s, for_vh), (u, s, vh) = (gs, outs) if vectors else ((None, gs[0], None), svd(inputs[0], False))
    u, v = u[..., : s.shape[-1]], vh.mT[..., : s.shape[-1]]
    moved = zeros_like(u) if for_s is None else u * for_s[..., None, :]
    total = (moved if for_u is None else moved + _left_vectors_share(u, s, for_u)) @ v.mT
    return [total if for_vh is None else total + u @ _left_vectors_share(v, s, for_vh.mT).mT]


def _qr_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Any, mode: str) -> list[Tensor]:
    (a,), count = inputs, min(inputs[0].shape[-2:])
    q, r = outs[0][..., :count], outs[1][..., :count, :]
    for_q = zeros_like(q) if gs[0] is None else _first_columns(gs[0], count, "pass mode='reduced' to qr")
    for_r = zeros_like(r) if gs[1] is None else triu(gs[1][..., :count, :])
    # The columns beyond the square part of a wide matrix are only multiplied by q.
    for_q, for_rest = for_q + a[..., count:] @ for_r[..., count:].mT, q @ for_r[..., count:]
    half = _lower_half(r[..., :count] @ for_r[..., :count].mT - for_q.mT @ q)
    return [concat([solve_triangular(r[..., :count], (for_q + q @ (half + half.mT)).mT).mT, for_rest], -1)]


def _svd_types(a: Type, vectors: str | None) -> Type | list[Type]:
    *batch, rows, columns = a.shape
    values = Type((*batch, min(rows, columns)), a.dtype)
    left, right = (rows, columns) if vectors == "complete" else (min(rows, columns),) * 2
    return [Type((*batch, rows, left), a.dtype), values, Type((*batch, right, columns), a.dtype)] if vectors else values


def _qr_types(a: Type, mode: str) -> list[Type]:
    *batch, rows, columns = a.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return [Type((*batch, rows, inner), a.dtype), Type((*batch, inner, columns), a.dtype)]


def _factorisation(name: str, infer: Any, rule: Any) -> Op:
    return primitive(name, infer, joint_rule=rule, batch=along_later_axes, has_plain_rules=False, may_fail=True)


_CHOLESKY = primitive("cholesky", lambda a: a, _cholesky_rule, batch=along_later_axes, may_fail=True)
_EIGH = _factorisation("eigh", lambda a, vectors: [Type(a.shape[:-1], a.dtype), a][: 1 + vectors], _eigh_rule)
_SVD = _factorisation("svd", _svd_types, _svd_rule)
_QR = _factorisation("qr", _qr_types, _qr_rule)


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a positive definite matrix, of which only that triangle is read."""
    x = float_matrices(x, "cholesky", square=True)
    return apply(_CHOLESKY, x.mT).mT if upper else apply(_CHOLESKY, x)


def eigh(x: Operand, /) -> EighResult:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns. The lower triangle is read."""
    return EighResult(*apply(_EIGH, float_matrices(x, "eigh", square=True), vectors=True))


def eigvalsh(x: Operand, /) -> Tensor:
    """The eigenvalues of `eigh`."""
    return apply(_EIGH, float_matrices(x, "eigvalsh", square=True), vectors=False)


def svd(x: Operand, /, full_matrices: bool = True) -> SVDResult:
    """U, the falling singular values and Vh. Without `full_matrices` there is one vector for each value."""
    return SVDResult(*apply(_SVD, float_matrices(x, "svd"), vectors="complete" if full_matrices else "reduced"))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values of `svd`."""
    return apply(_SVD, float_matrices(x, "svdvals"), vectors=None)


def qr(x: Operand, /, mode: str = "reduced") -> Any:
    """Orthonormal columns Q and a triangular R. Mode "complete" makes Q square, and mode "r" gives R alone."""
    if mode not in ("reduced", "complete", "r"):
        raise located(ValueError, f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    result = QRResult(*apply(_QR, float_matrices(x, "qr"), mode="reduced" if mode == "r" else mode))
    return result.R if mode == "r" else result
