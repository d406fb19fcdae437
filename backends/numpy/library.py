"""The primitives that every backend leaves to a library: sorting, selection and LAPACK's factorisations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def _topk(x: Array, k: int, largest: bool) -> Array:
    """Only the entries that could be among the first `k` are sorted."""
    if not k or not x.size:
        return np.zeros((*x.shape[:-1], k), np.int64)
    size = x.shape[-1]
    rows = np.ascontiguousarray(x).reshape(-1, size)
    edge = _reached_k_times(rows, k, largest)
    found = np.flatnonzero(~(rows < edge if largest else rows > edge))  # with the ties, and any NaN
    # One integer holds row, rank and column. NumPy sorts those many times faster than it sorts stably.
    distinct, rank = np.unique(rows.take(found), return_inverse=True)
    row = found // size
    keys = (row * len(distinct) + (len(distinct) - 1 - rank if largest else rank)) * size + (found - row * size)
    keys.sort()
    starts = row.searchsorted(np.arange(len(rows)))
    return (keys[starts[:, None] + np.arange(k)] % size).reshape(*x.shape[:-1], k)


def _reached_k_times(rows: Array, k: int, largest: bool) -> Array:
    """For each row, a value that at least `k` entries reach, and seldom many more."""
    count, size = rows.shape
    groups = max(8 * k, 128)
    if size >= 4 * groups:  # the best of each group will do, and takes one quick pass to find
        grouped = rows[:, : size - size % groups].reshape(count, -1, groups)
        rows = (np.maximum if largest else np.fmin).reduce(grouped, 1)
    place = -k if largest else k - 1
    return np.partition(rows, place)[:, place, None]


def _solve_triangular(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    if not unit_diagonal and not a.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("Singular matrix")
    batch, size = a.shape[:-2], a.shape[-1]
    if not b.size or (size <= 16 and math.prod(batch) > 4 * size):
        return _substitute(a, b, lower, unit_diagonal)
    x = np.array(b, order="C")
    for index in np.ndindex(batch):
        _solve_in_place(a[index], x[index], lower, unit_diagonal)
    return x


def _solve_in_place(a: Array, x: Array, lower: bool, unit_diagonal: bool) -> None:
    """BLAS reads by columns, so it is given the transposed system, and nothing is copied."""
    from scipy.linalg import blas

    is_transposed = not a.flags.f_contiguous
    a, lower = (a.T, not lower) if is_transposed else (a, lower)
    if x.shape[1] == 1:
        solve = blas.strsv if a.dtype == np.float32 else blas.dtrsv
        x[:, 0] = solve(a, x[:, 0], lower=lower, trans=is_transposed, diag=unit_diagonal)
    else:
        solve = blas.strsm if a.dtype == np.float32 else blas.dtrsm
        solve(1, a, x.T, side=1, lower=lower, trans_a=not is_transposed, diag=unit_diagonal, overwrite_b=True)


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Many small systems, one row of them all at a time."""
    x, size = np.empty(b.shape, b.dtype), a.shape[-1]
    for i in range(size) if lower else reversed(range(size)):
        known = slice(i) if lower else slice(i + 1, size)
        rest = b[..., i, :] - np.einsum("...j,...jk->...k", a[..., i, known], x[..., known, :])
        x[..., i, :] = rest if unit_diagonal else rest / a[..., i, i, None]
    return x


def _svd(a: Array, vectors: str | None) -> Any:
    if not np.isfinite(a).all():  # LAPACK may never return from an infinity
        raise np.linalg.LinAlgError("SVD did not converge")
    if vectors is None:
        return np.linalg.svd(a, compute_uv=False)
    return list(np.linalg.svd(a, full_matrices=vectors == "complete"))


KERNELS: dict[str, Callable[..., Any]] = {
    "argsort": lambda x, axis: np.argsort(x, axis, stable=True),
    "searchsorted": lambda table, x, side: np.searchsorted(table, x, side),
    "topk": _topk,
    "solve": np.linalg.solve,
    "solve_triangular": _solve_triangular,
    "cholesky": np.linalg.cholesky,
    "svd": _svd,
    "eigh": lambda a, vectors: list(np.linalg.eigh(a)) if vectors else np.linalg.eigvalsh(a),
    "qr": lambda a, mode: list(np.linalg.qr(a, mode)),
    "slogdet": lambda a: list(np.linalg.slogdet(a)),
}
