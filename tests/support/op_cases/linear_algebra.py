"""The cases of systems, factorisations and norms."""

import math

import numpy as np
import scipy.linalg

import graphdl as gd

from .draws import FLOATS
from .registry import call, case


def well_conditioned(d, shape):
    dtype = "float64" if d.smooth else d.pick(*FLOATS, "int64")
    return (d.array(shape, dtype, finite=True) + 5 * max(shape[-2:]) * np.eye(*shape[-2:])).astype(dtype)


@case("solve")
def _(d):
    batch, n = d.shape()[:1], d.size()
    right = d.pick((n,), (*d.stretchable(batch), n + d.slip(), d.size()))
    return call(well_conditioned(d, (*batch, n, n)) * (not d.slip()), d.array(right, finite=True))


@case("cholesky")
def _(d):
    n = d.size()
    return call(well_conditioned(d, (*d.shape()[:1], n, n)) * (-1 if d.slip() else 1), upper=d.pick(False, True))


def _least_squares(a, b):
    x, residuals, rank, _ = np.linalg.lstsq(a, b)
    return x, residuals, np.int64(rank)


@case("lstsq", function=lambda a, b: gd.linalg.lstsq(a, b)[:3], reference=_least_squares, ulps=256)
def _(d):
    a = well_conditioned(d, (d.size(1), d.size(1)))
    return call(a, d.array((len(a) + d.slip(), *d.pick((), (d.size(1),))), finite=True))


@case("vector_norm")
def _(d):
    x = d.array(d.shape(1))
    order = d.pick(2, 2, 1, 0, 3, 0.5, -1, math.inf, -math.inf)
    return call(x, axis=d.axes(x.ndim) or None, keepdims=d.pick(False, True), ord=order)


def _square(d):
    return well_conditioned(d, (*d.shape()[:1], *[min(d.size(), 5)] * 2))


def _spread(d, square=False):
    """Matrices whose singular values and eigenvalues lie well apart."""
    rows, columns = min(d.size(1), 5), min(d.size(1), 5)
    shape = (*d.shape()[:1], rows, rows if square else columns)
    x = d.array(shape, d.pick(*FLOATS), finite=True)
    return (x / 4 + 2 * np.eye(*shape[-2:]) * np.arange(1, shape[-1] + 1)).astype(x.dtype)


@case("inv", "slogdet", brief=True)
def _(d):
    return call(_square(d)[..., ::-1] * (not d.slip()))


@case("det", brief=True)
def _(d):
    return call(_square(d)[..., ::-1] / 8)


@case("matrix_power", ulps=256, brief=True)
def _(d):
    return call(_square(d) / 16, d.pick(0, 1, 2, 5, -3))


def _triangular(a, b, trans, lower, unit_diagonal):
    triangle = np.tril(a) if lower else np.triu(a)
    triangle = np.where(np.eye(a.shape[-1], dtype=bool) & unit_diagonal, 1, triangle)
    if a.ndim == 2 and b.ndim < 3 and b.size and a.dtype == b.dtype:
        return scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal)
    return np.linalg.solve(triangle.mT if trans else triangle, b)


@case("solve_triangular", reference=_triangular, ulps=256)
def _(d):
    batch, n = d.pick((), (), (2,), (23,)), min(d.size(), 5)
    a = well_conditioned(d, (*batch, n, n)) * (not d.slip())
    b = d.array(d.pick((n,), (*d.stretchable(batch), n + d.slip(), d.size())), d.pick(a.dtype, "float64"), finite=True)
    return call(a, b, trans=d.pick(0, "T"), lower=d.pick(True, False), unit_diagonal=d.pick(False, False, True))


def _without_signs(function):
    """The sign of a vector is arbitrary, and so are the vectors after the first min(m, n)."""

    def factors(x, **options):
        first, *rest = function(x, **options)
        count = min(x.shape[-2:])
        last = rest[-1][..., :count, :] if function.__name__ != "eigh" else rest[-1]
        return first[..., :count] ** 2, *rest[:-1], last**2

    return factors


@case("eigh", function=_without_signs(gd.linalg.eigh), reference=_without_signs(np.linalg.eigh), ulps=1024, brief=True)
@case("eigvalsh", brief=True)
def _(d):
    return call(_spread(d, square=True))


@case("svd", function=_without_signs(gd.linalg.svd), reference=_without_signs(np.linalg.svd), ulps=1024, brief=True)
def _(d):
    return call(_spread(d), full_matrices=d.pick(True, False))


@case("qr", function=_without_signs(gd.linalg.qr), reference=_without_signs(np.linalg.qr), ulps=256, brief=True)
def _(d):
    return call(_spread(d), mode=d.pick("reduced", "complete"))


@case("svdvals", brief=True)
def _(d):
    return call(_spread(d))


@case("pinv", "matrix_rank", ulps=256, brief=True)
def _(d):
    return call(_spread(d), rtol=None if d.smooth else d.pick(None, 0.3))


@case("matrix_norm", brief=True)
def _(d):
    return call(_spread(d), keepdims=d.pick(False, True), ord=d.pick("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf))


@case("norm", brief=True)
def _(d):
    x = _spread(d)
    order, axis = d.pick((None, None), (None, -1), (1, 0), (3, -1), ("nuc", (-2, -1)), (math.inf, (-1, 0)))
    return call(x, order, axis, d.pick(False, True))
