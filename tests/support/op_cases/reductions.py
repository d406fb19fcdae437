"""The cases of reductions and running sums."""

import scipy.special

from .registry import call, case, widened


@case("count_nonzero", brief=True)
@case("sum", "prod", "mean", "max", "min", "any", "all")
def _(d):
    x = d.array()
    return call(x, axis=d.axes(x.ndim), keepdims=d.pick(False, True))


@case("var", "std")
def _(d):
    x = d.array()
    return call(x, axis=d.axes(x.ndim), keepdims=d.pick(False, True), correction=d.pick(0, 1, 0.5))


@case("argmax", "argmin")
def _(d):
    x = d.array(d.shape(1))
    return call(x, axis=d.pick(None, d.axis(x.ndim)), keepdims=d.pick(False, True))


@case("cumulative_prod", brief=True)
@case("cumulative_sum")
def _(d):
    x = d.array(d.shape(1))
    axis, dtype = d.pick(None, *[d.axis(x.ndim)] * 3), d.pick(None, "float64")
    return call(x, axis=axis, dtype=dtype, include_initial=d.pick(False, True))


@case("logsumexp", reference=widened(scipy.special.logsumexp))
def _(d):
    x = d.array(d.shape(1, least=1))
    return call(x, axis=d.axes(x.ndim), keepdims=d.pick(False, True))


@case("softmax", reference=widened(scipy.special.softmax))
@case("log_softmax", reference=widened(scipy.special.log_softmax))
def _(d):
    x = d.array(d.shape(1, least=1))
    return call(x, axis=d.axes(x.ndim))


@case("diff", brief=True)
def _(d):
    x = d.array(d.shape(1))
    ends = d.pick({}, {"prepend": d.array(())}, {"append": d.array(x.shape)})
    return call(x, n=d.pick(0, 1, 1, 2, 7), axis=d.axis(x.ndim), **ends)
