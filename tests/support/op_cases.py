"""For each array function, how to draw a call to it and what NumPy or SciPy answers.

An element-wise function needs no entry: it gets a case from its arity and the ufunc of the same name.
"""

import inspect
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import graphdl as gd
from graphdl import linalg, ops
from graphdl.ops import indexing, selecting

FUNCTIONS = {name: getattr(module, name) for module in (linalg, ops) for name in module.__all__}
FUNCTIONS |= {f"linalg.{name}": getattr(linalg, name) for name in ("diagonal", "outer", "trace")}
FUNCTIONS |= {"getitem": indexing.getitem, "update_at": indexing.update_at, "extreme_at": selecting.extreme_at}

DTYPES = ["float32", "float64", "int32", "int64", "uint8", "uint32", "uint64", "bool"]
FLOATS = DTYPES[:2]
SPARSE_FORMATS = ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"]
_SPELLINGS = {"sigmoid": "expit", "log_sigmoid": "log_expit", "lgamma": "gammaln"}


class Fixed(np.ndarray):
    """An array that a compiled function sees as a constant, where other arrays are its arguments."""


class Draw:
    """Draws operands. With `smooth`, they are float64 and free of ties, and calls are valid."""

    def __init__(self, draw, smooth):
        self.draw, self.smooth = draw, smooth
        self.rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def slip(self):
        """Now and then, whether to make a mistake."""
        return not self.smooth and self.rng.random() < 0.08

    def size(self, least=0):
        return max(least, self.pick(1, 2, 2, 3, 3, 4, 5, 2 if self.smooth else self.pick(0, 17)))

    def shape(self, rank=0, least=0):
        return tuple(self.size(least) for _ in range(max(rank, self.pick(0, 1, 1, 2, 2, 3))))

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.slip():
            return self.shape()
        return tuple(self.pick(n, n, 1) for n in shape[self.pick(0, 0, self.rng.integers(len(shape) + 1)) :])

    def dtype(self):
        return "float64" if self.smooth else self.pick(*FLOATS, *DTYPES)

    def array(self, shape=None, dtype=None, finite=False):
        shape, dtype = self.shape() if shape is None else shape, np.dtype(dtype or self.dtype())
        if self.smooth:
            signs = self.rng.choice(self.pick([1], [-1, 1]), shape)
            return np.asarray(self.rng.uniform(0.3, 2, shape) * signs)
        if dtype.kind != "f":
            return np.asarray(self.rng.integers(-4 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 9, shape), dtype)
        x = np.asarray(self.rng.integers(-8, 9, shape) / 4, dtype)
        if x.size and not finite and self.rng.random() < 0.3:
            x.flat[self.rng.integers(x.size)] = self.pick(np.nan, np.inf, -np.inf)
        return x

    def operand(self, shape):
        """An array that broadcasts to `shape`, or a Python number."""
        number = self.pick(2, 0.75) if self.smooth else self.pick(True, 0, 2, -3, 0.5, -1.5)
        return number if self.rng.random() < 0.25 else self.array(self.stretchable(shape))

    def axis(self, rank):
        return rank + 1 if self.slip() or not rank else int(self.rng.integers(-rank, rank))

    def axes(self, rank):
        several = self.draw(hnp.valid_tuple_axes(rank))
        return self.pick(None, several, self.axis(rank) if rank else None)

    def indices(self, shape, size):
        beyond = self.slip()
        return np.asarray(self.rng.integers(-size - beyond, max(size, 1) + beyond, shape), self.pick("int64", "int32"))

    def index(self, shape):
        """Any of NumPy's forms: integers, slices, None, an ellipsis, integer arrays, lists and masks."""
        if self.rng.random() < 0.25:
            return self.draw(hnp.basic_indices(shape, allow_newaxis=True))
        items, common, rest = [], self.shape()[:2], list(shape)
        while rest and self.rng.random() < 0.85:
            form = self.pick("array", "array", "array", "list", "int", "slice", "slice", "mask", "new", "ellipsis")
            if form == "new":
                items.append(self.pick(None, None, True))
            elif form == "ellipsis" and all(item is not ... for item in items):
                items.append(...)
                del rest[: self.rng.integers(len(rest))]
                items += [self.indices(common, size) for size in rest]
                rest = []
            elif form == "mask" and not any(isinstance(item, np.ndarray | list | bool) for item in items):
                covered = [rest.pop(0) for _ in range(self.pick(1, min(2, len(rest))))]
                items.append((self.rng.random(covered) < 0.6).view(Fixed))
                common = ()
            elif form in ("array", "list", "int"):
                array = self.indices(() if form == "int" else self.stretchable(common), rest.pop(0))
                items.append(array if form == "array" or not array.size else array.tolist())
            else:
                items.append(self.draw(st.slices(rest.pop(0))))
        return items[0] if len(items) == 1 else tuple(items)


class Case(NamedTuple):
    function: Callable
    reference: Callable
    call: Callable  # Draw -> (args, kwargs)
    ulps: float = 32
    is_brief: bool = False  # a few ops with cases of their own, so that fewer examples do


CASES = {}


def call(*args, **kwargs):
    return args, kwargs


def namesake(name):
    if name.startswith("linalg."):
        return getattr(np.linalg, name.removeprefix("linalg."))
    name = _SPELLINGS.get(name, name)
    return next((getattr(home, name) for home in (np, np.linalg, scipy.special) if hasattr(home, name)), None)


def case(*names, reference=None, function=None, ulps=32, brief=False):
    def register(draw_call):
        for name in names:
            own = function or FUNCTIONS[name]
            CASES[name] = Case(own, reference or namesake(name), draw_call, ulps, brief)
        return draw_call

    return register


def widened(function):
    """SciPy has no loops for integers, and picks a float for them by rules of its own."""
    return lambda x, **kwargs: function(np.asarray(x, None if np.result_type(x).kind == "f" else float), **kwargs)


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


def _cell(carry, x):
    return carry * x + 1, carry - x


def _loop(carry, xs, length, reverse):
    ys = np.zeros_like(xs)
    for i in range(length)[:: -1 if reverse else 1]:
        carry, ys[i] = _cell(carry, xs[i])
    return carry, ys


@case("scan", function=lambda *args, reverse: gd.scan(_cell, *args, reverse=reverse), reference=_loop)
def _(d):
    xs = d.array(d.shape(1), d.pick(*DTYPES[:4]), finite=True)[:5]
    length = np.asarray(d.rng.integers(len(xs) + 1))
    return call(d.array(xs.shape[1:], xs.dtype, finite=True), xs, length, reverse=d.pick(False, True))


def _halving(x, limit):
    def keep_going(carry):
        return (carry[0] < 6) & gd.any(abs(carry[1]) > limit)

    return gd.while_loop(keep_going, lambda carry: (carry[0] + 1, carry[1] / 2), (0, x), max_steps=6)[1]


def _halved(x, limit):
    for _ in range(6):
        x = x / 2 if np.any(abs(x) > limit) else x
    return x


@case("while_loop", function=_halving, reference=_halved)
def _(d):
    return call(d.array(d.shape(), d.pick("float32", "float64"), finite=True), np.asarray(0.3127))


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


_generator = gd.random.Generator(0)


def _draw_from(counter, count, dtype):
    _generator.state.assign(counter)
    return _generator.uniform(count, dtype=dtype)


def _split_mix(counter, count, dtype):
    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    bits = np.finfo(dtype).nmant + 1
    words = [mix((mix(int(counter)) + i * 0x9E3779B97F4A7C15) % 2**64) for i in range(count)]
    return np.array([(word >> 64 - bits) / 2**bits for word in words], dtype)


@case("uniform", function=_draw_from, reference=_split_mix, ulps=0)
def _(d):
    return call(np.asarray(d.rng.integers(2**64, dtype=np.uint64)), d.size(), d.pick(*FLOATS))
