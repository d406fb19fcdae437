"""The cases of products, triangles and diagonals."""

import operator

import numpy as np
import scipy.sparse

from .draws import FLOATS, SPARSE_FORMATS
from .registry import call, case


@case("matmul")
def _(d):
    batch, inner = d.shape()[:2], d.size()
    left = d.pick((inner,), *[(*d.stretchable(batch), d.size(), inner)] * 3)
    right = d.pick((inner,), *[(*d.stretchable(batch), inner + d.slip(), d.size())] * 3)
    return call(d.array(left), d.array(right))


def _dense_product(a, b):
    return np.matmul(*(x.toarray() if scipy.sparse.issparse(x) else x for x in (a, b)))


@case("sparse @", function=operator.matmul, reference=_dense_product)
def _(d):
    rows, columns = d.size(1), d.size(1)
    entries = d.array((rows, columns), finite=True) * (d.rng.random((rows, columns)) < 0.5)
    matrix = getattr(scipy.sparse, d.pick(*SPARSE_FORMATS) + d.pick("_array", "_matrix"))(entries)
    x = d.array((columns + d.slip(), *d.pick((), (d.size(),))), finite=True)
    return d.pick(call(matrix, x), call(x.T, matrix.T))


@case("tensordot")
def _(d):
    shared = d.shape()[:2]
    a, b = d.array(d.shape()[:2] + shared, finite=True), d.array(shared + d.shape()[:2], finite=True)
    listed = [list(range(len(shared)))[::-1], list(range(-len(shared), 0))]
    return d.pick(call(a, b, axes=len(shared)), call(a.T, b.T, axes=[listed[0][::-1], listed[1]]))


@case("einsum", reference=lambda *args: np.einsum(args[0], *(x.astype(np.result_type(*args[1:])) for x in args[1:])))
def _(d):
    sizes, batch = {letter: min(d.size(), 4) for letter in "ijkL"}, d.pick(None, None, d.shape()[:2])
    terms = ["".join(d.rng.choice(list(sizes), d.pick(0, 1, 2, 2, 3))) for _ in range(d.pick(1, 2, 2, 3))]
    letters = d.rng.permutation(sorted(set("".join(terms))))
    dots = "" if batch is None else "..."
    output = d.pick("", "->" + dots + "".join(letters[: d.rng.integers(len(letters) + 1)]))
    arrays = [d.array(d.stretchable(batch or ()) + tuple(sizes[c] for c in term), finite=True) for term in terms]
    return call(",".join(dots + term for term in terms) + output, *arrays)


@case("tril", "triu", brief=True)
def _(d):
    return call(d.array(d.shape(d.pick(1, 2, 2))), k=d.pick(0, 1, -2, 9))


@case("diag", brief=True)
def _(d):
    return call(d.array(d.shape(1)[: 2 + d.slip()]), k=d.pick(0, 1, -2, 9))


@case("diagonal", "trace", brief=True)
def _(d):
    x = d.array(d.shape(2))
    return call(x, d.pick(0, 1, -2, 9), *d.rng.permutation(x.ndim)[:2].tolist())


@case("linalg.diagonal", "linalg.trace", brief=True)
def _(d):
    return call(d.array(d.shape(2)), offset=d.pick(0, 1, -2))


@case("outer", brief=True)
def _(d):
    return call(d.array(), d.array())


@case("linalg.outer", brief=True)
def _(d):
    return call(d.array((d.size(),) * (1 + d.slip())), d.array((d.size(),)))


@case("dot", brief=True)
def _(d):
    inner = d.size()
    left, right = d.pick((), (inner,), (2, 3, inner)), d.pick((inner,), (inner + d.slip(), 2), (2, inner, 3))
    return call(d.array(left, finite=True), d.array(right, finite=True))


@case("vecdot", "cross", brief=True)
def _(d):
    batch, axis = d.shape()[:2], d.pick(0, -1)
    a, b = (d.array((*d.stretchable(batch), 3), d.pick(*FLOATS, "int32"), finite=True) for _ in "ab")
    return call(a, b) if axis or a.ndim != b.ndim else call(a.T, b.T, axis=0)
