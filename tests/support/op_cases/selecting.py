"""The cases of indexing, slicing and sorting."""

import numpy as np

from .draws import DTYPES
from .registry import call, case


@case("getitem", reference=lambda x, index: x[index])
def _(d):
    x = d.array(d.shape(d.pick(0, 2, 3)))
    return call(x, d.index(x.shape))


def _updated(x, index, values, add):
    result = x.copy()
    if add:
        # np.add.at misreads values of lower rank than the index.
        np.add.at(result, index, np.broadcast_to(values, x[index].shape).astype(x.dtype))
    else:
        result[index] = values
    return result


@case("update_at", reference=_updated)
def _(d):
    x = d.array(d.shape(d.pick(0, 1, 2, 3)))
    index = d.index(x.shape)
    try:
        shape = x[index].shape
    except IndexError:
        shape = ()
    values = d.array([d.pick(n, n, 1) for n in shape[d.pick(0, 0, 1) :]], x.dtype)
    return call(x, index, d.pick(values, values, 1), add=d.pick(False, True))


@case("take")
def _(d):
    x = d.array(d.shape(1, least=1))
    axis = d.pick(None, int(d.rng.integers(-x.ndim, x.ndim)))
    return call(x, d.indices(d.shape()[:2], x.size if axis is None else x.shape[axis]), axis=axis)


@case("take_along_axis")
def _(d):
    x = d.array(d.shape(1, least=1))
    axis = int(d.rng.integers(x.ndim))
    shape = [d.size() if i == axis else d.pick(n, n, 1) for i, n in enumerate(x.shape)]
    return call(x, d.indices(shape, x.shape[axis]), axis=axis)


def sorting_order(x, axis, descending):
    # The ranks of the values, which can be negated whatever their dtype.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


@case("argsort", reference=sorting_order)
@case("sort", reference=lambda x, axis, descending: np.take_along_axis(x, sorting_order(x, axis, descending), axis))
def _(d):
    x = d.array(d.shape(1))
    return call(x, axis=d.pick(None, *[d.axis(x.ndim)] * 3), descending=d.pick(False, True))


@case("searchsorted")
def _(d):
    table = d.array((d.size(),))
    extra = d.pick({}, {}, {"sorter": np.argsort(table)})
    return call(table if extra else np.sort(table), d.array(), side=d.pick("left", "right"), **extra)


def _block(starts, sizes):
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def _some_block(d):
    x = d.array(d.shape(1), d.pick(*DTYPES[:4]))
    sizes = tuple(int(d.rng.integers(n + 1)) for n in x.shape)
    return x, [int(d.rng.integers(n - size + 1)) for n, size in zip(x.shape, sizes)], sizes


def _with_block(x, update, starts):
    x = x.copy()
    x[_block(starts, update.shape)] = update
    return x


@case("dynamic_slice", reference=lambda x, starts, sizes: x[_block(starts, sizes)])
def _(d):
    return call(*_some_block(d))


@case("dynamic_update_slice", reference=_with_block)
def _(d):
    x, starts, sizes = _some_block(d)
    return call(x, d.array(sizes, x.dtype), starts)


def _first_sorted(x, k, axis, largest):
    indices = np.take(sorting_order(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@case("topk", reference=_first_sorted)
def _(d):
    x = d.array(d.shape(1))
    axis = int(d.rng.integers(-x.ndim, x.ndim))
    return call(x, int(d.rng.integers(x.shape[axis] + 1)), axis=axis, largest=d.pick(True, False))


def _extreme(x, index, values, largest):
    result = x.copy()
    (np.maximum if largest else np.minimum).at(result, index, np.broadcast_to(values, x[index].shape))
    return result


@case("extreme_at", reference=_extreme, brief=True)
def _(d):
    x = d.array(d.shape(1, least=1))
    index = d.pick(d.indices((7,), len(x)), d.indices((7,), len(x)), slice(1, None))
    shape = (7 if type(index) is np.ndarray else len(x) - 1, *x.shape[1:])
    return call(x, index, d.array(d.pick(shape, shape, ()), x.dtype), largest=d.pick(True, False))
