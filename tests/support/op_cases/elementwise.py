"""The cases of element-wise functions. Most need no entry: they get a case from the ufunc of their name."""

import inspect

import numpy as np
import scipy.special

from .draws import DTYPES, FLOATS
from .registry import FUNCTIONS, call, case, namesake, widened


def _in_floats(function):
    """In the dtype that NumPy's own functions would pick."""
    return lambda x: function(np.asarray(x, np.promote_types(np.exp(x).dtype, "float32")))


_UNLIKE_THEIR_NAMESAKES = {
    "softplus": lambda x: np.logaddexp(x, 0),
    "log_sigmoid": widened(scipy.special.log_expit),
    "lgamma": _in_floats(lambda x: np.where(np.isinf(x), abs(x), scipy.special.gammaln(x))),
    "reciprocal": _in_floats(np.reciprocal),
    "conj": np.asarray,
}


def _ufunc_of(name):
    ufunc = _UNLIKE_THEIR_NAMESAKES.get(name)
    arity = len(inspect.signature(FUNCTIONS[name]).parameters)
    found = namesake(name)
    if isinstance(found, np.ufunc) and not found.signature and found.nin == arity:
        ufunc = ufunc or (found if hasattr(np, name) else _in_floats(found))
    return ufunc and (ufunc, arity)


ELEMENTWISE = {name: found for name in FUNCTIONS if (found := _ufunc_of(name))}

for _name, (_ufunc, _arity) in ELEMENTWISE.items():

    @case(_name, reference=_ufunc)
    def _(d, arity=_arity):
        shape = d.shape()
        operands = [d.array(shape), *(d.operand(shape) for _ in range(arity - 1))]
        try:
            np.broadcast(*operands)
        except ValueError:  # one mistake at a time, so that there is one right error
            operands = [np.ones(x.shape, "int32") for x in operands]
        return call(*operands[:: d.pick(1, -1)])


@case("where")
def _(d):
    shape = d.shape()
    return call(
        np.asarray(d.rng.random(d.stretchable(shape)) < 0.5), d.array(shape, finite=True), abs(d.operand(shape))
    )


@case("clip")
def _(d):
    x = d.array(dtype=d.pick(*DTYPES[:-1]))
    return call(x, d.pick(None, d.operand(x.shape)), d.operand(x.shape))


@case("astype", "asarray")
def _(d):
    return call(np.asarray(abs(d.array(finite=True))), d.dtype())


@case("round", brief=True)
def _(d):
    return call(np.asarray(d.array(dtype=d.pick(*FLOATS, "int32")) * 7), decimals=d.pick(0, 0, 1, -1))


@case("acosh", reference=lambda x: np.acosh(np.asarray(x, np.promote_types(x.dtype, "float32"))), brief=True)
def _(d):
    return call(np.asarray(d.array() * 4))


@case("asin", "acos", "atanh", brief=True)
def _(d):
    return call(np.asarray(d.array(dtype=d.pick(*FLOATS)) / (2.2 if d.smooth else 1)))


@case("bitwise_left_shift", "bitwise_right_shift", brief=True)
def _(d):
    x = d.array(dtype=d.pick("int32", "int64", "uint8", "uint64"))
    return call(x, np.asarray(d.array(d.stretchable(x.shape), x.dtype) * d.pick(1, 9)))
