"""The cases of functions that create, reshape, join and repeat."""

import numpy as np

from .draws import FLOATS
from .registry import call, case


@case("reshape")
def _(d):
    x = d.array()
    return call(x, d.pick(-1, x.shape[::-1], (1, *x.shape[1:], -1), (x.size + d.slip(),)))


@case("permute_dims")
def _(d):
    x = d.array()
    return call(x, tuple(d.rng.permutation(x.ndim + d.slip()).tolist()))


@case("matrix_transpose")
def _(d):
    return call(d.array(d.shape(2 - d.slip())))


@case("moveaxis")
def _(d):
    x = d.array(d.shape(1))
    return call(x, *d.pick((d.axis(x.ndim), d.axis(x.ndim)), [d.rng.permutation(x.ndim)[:2].tolist() for _ in "ab"]))


@case("broadcast_to")
def _(d):
    shape = d.shape()
    return call(d.array(d.stretchable(shape)), shape)


@case("expand_dims")
def _(d):
    x = d.array()
    return call(x, axis=d.pick(d.axis(x.ndim + 1), (0, -1)))


@case("squeeze", "flip")
def _(d):
    x = d.array([d.pick(1, 1, n) for n in d.shape()])
    return call(x, axis=d.axes(x.ndim))


@case("concat")
def _(d):
    shape = d.shape(1)
    axis = int(d.rng.integers(len(shape)))
    parts = [d.array((*shape[:axis], d.size(), *shape[axis + 1 + d.slip() :])) for _ in range(d.pick(1, 2, 3))]
    return call(parts, axis=d.pick(axis, axis - len(shape), None))


@case("stack")
def _(d):
    shape = d.shape()
    return call([d.array(shape[d.slip() :]) for _ in range(d.pick(1, 2, 3))], axis=d.axis(len(shape) + 1))


@case("split")
def _(d):
    x = d.array(d.shape(1))
    return call(x, d.pick(1, 2, [1], [1, 3], [-1], [3, 1], [9]), axis=d.axis(x.ndim))


@case("pad")
def _(d):
    x = d.array(d.shape(1, least=1))
    widths = d.pick(1, (2, 0), d.rng.integers(-d.slip(), 7, (x.ndim, 2)).tolist())
    mode = d.pick("constant", "constant", "edge", "reflect", "symmetric", "wrap")
    return call(x, widths, mode, **({"constant_values": d.pick(0, 1)} if mode == "constant" else {}))


@case("empty", reference=np.zeros, brief=True)
@case("zeros", "ones")
def _(d):
    return call(d.pick(d.shape(), d.size() - 2 * d.slip()), dtype=d.pick(None, d.dtype()))


@case("full")
def _(d):
    return call(
        d.shape(), d.pick(True, 3, 2.5, np.asarray(d.array((), finite=True) ** 2)), dtype=d.pick(None, d.dtype())
    )


@case("empty_like", reference=np.zeros_like, brief=True)
@case("zeros_like", "ones_like")
def _(d):
    return call(d.array(), dtype=d.pick(None, d.dtype()))


@case("full_like")
def _(d):
    return call(d.array(), d.pick(True, 3, 2.5), dtype=d.pick(None, d.dtype()))


@case("arange")
def _(d):
    return call(*d.pick((5,), (0,), (2, 9), (9, 2, -3), (0, 1, 0.25), (2.5,)), dtype=d.pick(None, "float32"))


@case("linspace")
def _(d):
    ends = [d.pick(-1, 2.5, d.array(d.pick((), (2,)), d.pick(*FLOATS), finite=True)) for _ in "ab"]
    return call(*ends, d.size(), endpoint=d.pick(False, True))


@case("eye")
def _(d):
    return call(d.size(), d.pick(None, d.size()), k=d.pick(0, 1, -2), dtype=d.dtype())


@case("ravel", "real", "imag", brief=True)
def _(d):
    return call(d.array())


@case("swapaxes", brief=True)
def _(d):
    x = d.array(d.shape(2))
    return call(x, d.axis(x.ndim), d.axis(x.ndim))


@case("unstack", brief=True)
def _(d):
    x = d.array(d.shape(1, least=1))
    return call(x, axis=d.axis(x.ndim))


@case("broadcast_arrays", brief=True)
def _(d):
    shape = d.shape()
    return call(*(d.array(d.stretchable(shape)) for _ in range(d.pick(1, 2, 3))))


@case("meshgrid", brief=True)
def _(d):
    return call(*(d.array((d.size(),)) for _ in range(d.pick(1, 2, 3))), indexing=d.pick("xy", "ij"))


@case("tile", brief=True)
def _(d):
    return call(d.array(d.shape()[:2]), d.pick(2, (), (1, 3), (2, 1, 2), (0,)))


@case("repeat", brief=True)
def _(d):
    x = d.array(d.shape(1, least=1))
    axis = d.pick(None, d.axis(x.ndim))
    count = x.shape[axis] if axis is not None and axis < x.ndim else x.size
    return call(x, d.pick(2, 0, d.rng.integers(-d.slip(), 3, count).tolist()), axis=axis)


@case("roll", brief=True)
def _(d):
    x = d.array(d.shape(1))
    axis = d.pick(None, d.axis(x.ndim), (0, -1))
    return call(x, d.pick(1, -7, np.asarray(-2), *[(2, -1)] * isinstance(axis, tuple)), axis=axis)
