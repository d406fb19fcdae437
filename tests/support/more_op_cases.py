"""The cases of the functions that rearrange, select and factorise. Importing this adds them to `op_cases.CASES`."""

import functools
import math

import numpy as np
import scipy.linalg

import graphdl as gd
from support import op_cases
from support.op_cases import FLOATS, call, sorting_order, well_conditioned

case = functools.partial(op_cases.case, brief=True)


@case("ravel", "real", "imag")
def _(d):
    return call(d.array())


@case("round")
def _(d):
    return call(np.asarray(d.array(dtype=d.pick(*FLOATS, "int32")) * 7), decimals=d.pick(0, 0, 1, -1))


@case("acosh", reference=lambda x: np.acosh(np.asarray(x, np.promote_types(x.dtype, "float32"))))
def _(d):
    return call(np.asarray(d.array() * 4))


@case("asin", "acos", "atanh")
def _(d):
    return call(np.asarray(d.array(dtype=d.pick(*FLOATS)) / (2.2 if d.smooth else 1)))


@case("bitwise_left_shift", "bitwise_right_shift")
def _(d):
    x = d.array(dtype=d.pick("int32", "int64", "uint8", "uint64"))
    return call(x, np.asarray(d.array(d.stretchable(x.shape), x.dtype) * d.pick(1, 9)))


@case("swapaxes")
def _(d):
    x = d.array(d.shape(2))
    return call(x, d.axis(x.ndim), d.axis(x.ndim))


@case("unstack")
def _(d):
    x = d.array(d.shape(1, least=1))
    return call(x, axis=d.axis(x.ndim))


@case("broadcast_arrays")
def _(d):
    shape = d.shape()
    return call(*(d.array(d.stretchable(shape)) for _ in range(d.pick(1, 2, 3))))


@case("meshgrid")
def _(d):
    return call(*(d.array((d.size(),)) for _ in range(d.pick(1, 2, 3))), indexing=d.pick("xy", "ij"))


@case("tile")
def _(d):
    return call(d.array(d.shape()[:2]), d.pick(2, (), (1, 3), (2, 1, 2), (0,)))


@case("repeat")
def _(d):
    x = d.array(d.shape(1, least=1))
    axis = d.pick(None, d.axis(x.ndim))
    count = x.shape[axis] if axis is not None and axis < x.ndim else x.size
    return call(x, d.pick(2, 0, d.rng.integers(-d.slip(), 3, count).tolist()), axis=axis)


@case("roll")
def _(d):
    x = d.array(d.shape(1))
    axis = d.pick(None, d.axis(x.ndim), (0, -1))
    return call(x, d.pick(1, -7, np.asarray(-2), *[(2, -1)] * isinstance(axis, tuple)), axis=axis)


@case("diff")
def _(d):
    x = d.array(d.shape(1))
    ends = d.pick({}, {"prepend": d.array(())}, {"append": d.array(x.shape)})
    return call(x, n=d.pick(0, 1, 1, 2, 7), axis=d.axis(x.ndim), **ends)


@case("tril", "triu")
def _(d):
    return call(d.array(d.shape(d.pick(1, 2, 2))), k=d.pick(0, 1, -2, 9))


@case("diag")
def _(d):
    return call(d.array(d.shape(1)[: 2 + d.slip()]), k=d.pick(0, 1, -2, 9))


@case("diagonal", "trace")
def _(d):
    x = d.array(d.shape(2))
    return call(x, d.pick(0, 1, -2, 9), *d.rng.permutation(x.ndim)[:2].tolist())


@case("linalg.diagonal", "linalg.trace")
def _(d):
    return call(d.array(d.shape(2)), offset=d.pick(0, 1, -2))


@case("outer")
def _(d):
    return call(d.array(), d.array())


@case("linalg.outer")
def _(d):
    return call(d.array((d.size(),) * (1 + d.slip())), d.array((d.size(),)))


@case("dot")
def _(d):
    inner = d.size()
    left, right = d.pick((), (inner,), (2, 3, inner)), d.pick((inner,), (inner + d.slip(), 2), (2, inner, 3))
    return call(d.array(left, finite=True), d.array(right, finite=True))


@case("vecdot", "cross")
def _(d):
    batch, axis = d.shape()[:2], d.pick(0, -1)
    a, b = (d.array((*d.stretchable(batch), 3), d.pick(*FLOATS, "int32"), finite=True) for _ in "ab")
    return call(a, b) if axis or a.ndim != b.ndim else call(a.T, b.T, axis=0)


def _first_sorted(x, k, axis, largest):
    indices = np.take(sorting_order(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@case("topk", reference=_first_sorted, brief=False)
def _(d):
    x = d.array(d.shape(1))
    axis = int(d.rng.integers(-x.ndim, x.ndim))
    return call(x, int(d.rng.integers(x.shape[axis] + 1)), axis=axis, largest=d.pick(True, False))


def _extreme(x, index, values, largest):
    result = x.copy()
    (np.maximum if largest else np.minimum).at(result, index, np.broadcast_to(values, x[index].shape))
    return result


@case("extreme_at", reference=_extreme)
def _(d):
    x = d.array(d.shape(1, least=1))
    index = d.pick(d.indices((7,), len(x)), d.indices((7,), len(x)), slice(1, None))
    shape = (7 if type(index) is np.ndarray else len(x) - 1, *x.shape[1:])
    return call(x, index, d.array(d.pick(shape, shape, ()), x.dtype), largest=d.pick(True, False))


def _square(d):
    return well_conditioned(d, (*d.shape()[:1], *[min(d.size(), 5)] * 2))


def _spread(d, square=False):
    """Matrices whose singular values and eigenvalues lie well apart."""
    rows, columns = min(d.size(1), 5), min(d.size(1), 5)
    shape = (*d.shape()[:1], rows, rows if square else columns)
    x = d.array(shape, d.pick(*FLOATS), finite=True)
    return (x / 4 + 2 * np.eye(*shape[-2:]) * np.arange(1, shape[-1] + 1)).astype(x.dtype)


@case("inv", "slogdet")
def _(d):
    return call(_square(d)[..., ::-1] * (not d.slip()))


@case("det")
def _(d):
    return call(_square(d)[..., ::-1] / 8)


@case("matrix_power", ulps=256)
def _(d):
    return call(_square(d) / 16, d.pick(0, 1, 2, 5, -3))


def _triangular(a, b, trans, lower, unit_diagonal):
    triangle = np.tril(a) if lower else np.triu(a)
    triangle = np.where(np.eye(a.shape[-1], dtype=bool) & unit_diagonal, 1, triangle)
    if a.ndim == 2 and b.ndim < 3 and b.size and a.dtype == b.dtype:
        return scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal)
    return np.linalg.solve(triangle.mT if trans else triangle, b)


@case("solve_triangular", reference=_triangular, ulps=256, brief=False)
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


@case("eigh", function=_without_signs(gd.linalg.eigh), reference=_without_signs(np.linalg.eigh), ulps=1024)
@case("eigvalsh")
def _(d):
    return call(_spread(d, square=True))


@case("svd", function=_without_signs(gd.linalg.svd), reference=_without_signs(np.linalg.svd), ulps=1024)
def _(d):
    return call(_spread(d), full_matrices=d.pick(True, False))


@case("qr", function=_without_signs(gd.linalg.qr), reference=_without_signs(np.linalg.qr), ulps=256)
def _(d):
    return call(_spread(d), mode=d.pick("reduced", "complete"))


@case("svdvals")
def _(d):
    return call(_spread(d))


@case("pinv", "matrix_rank", ulps=256)
def _(d):
    return call(_spread(d), rtol=None if d.smooth else d.pick(None, 0.3))


@case("matrix_norm")
def _(d):
    return call(_spread(d), keepdims=d.pick(False, True), ord=d.pick("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf))


@case("norm")
def _(d):
    x = _spread(d)
    order, axis = d.pick((None, None), (None, -1), (1, 0), (3, -1), ("nuc", (-2, -1)), (math.inf, (-1, 0)))
    return call(x, order, axis, d.pick(False, True))
