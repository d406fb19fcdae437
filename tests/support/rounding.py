"""A bound, for every element of an eager result, on how far rounding alone can move it on another backend.

Each eager kernel is wrapped so that it carries a radius along with its value. A radius of 0 demands the same value,
NaN included. An infinite one means that rounding may change the outcome altogether, as at a near tie or near a pole.
At a pole itself the result must be infinite, but may have either sign, as the zero that was divided by may.
"""

import contextlib
import itertools
import math
from unittest import mock

import numpy as np

from graphdl import Variable
from graphdl.backends.numpy.kernels import KERNELS
from graphdl.devices.discovery import cpu_kernels
from graphdl.node import OPS

UNKNOWN = math.inf
EITHER_SIGN = 1.0  # as the radius of an infinity
_LIBRARY_FUNCTIONS = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "pow", "logaddexp"}
_POLES = {"divide": 1, "floor_divide": 1, "remainder": 1, "pow": 0}  # the operand that may be a zero divisor
_EXACT = {"negative", "abs", "sign", "floor", "maximum", "minimum"}


def _size(x):
    """|x| in float64, and 0 where x is not finite."""
    return np.nan_to_num(np.abs(np.asarray(x, float)), nan=0, posinf=0)


def _distance(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    gap = np.nan_to_num(np.abs(a - b), nan=UNKNOWN, posinf=UNKNOWN)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def _rounding(out, scale, ulps):
    """`ulps` roundings of numbers as large as `scale`, each of which may overflow or be flushed to zero."""
    if out.dtype.kind != "f" or not ulps:
        return 0
    info = np.finfo(out.dtype)
    return np.where(scale > info.max / 2, UNKNOWN, ulps * (float(info.eps) * scale + float(info.tiny) * (scale > 0)))


def _is_exact(out, scale, operands):
    """Sums of products of small sixteenths are exact in any order."""
    coarse = all((_size(x) * 16 % 1 == 0).all() for x in operands)
    return out.dtype.kind != "f" or (coarse and np.max(scale, initial=0) < 2.0 ** (np.finfo(out.dtype).nmant - 8))


def _may_be_zero(x, radius):
    return (radius > 0) & (np.abs(np.asarray(x, float)) <= radius)


def _at_pole(name, xs):
    return np.asarray(xs[_POLES[name]]) == 0 if name in _POLES else False


def _spread(kernel, out, xs, radii, attrs):
    """How far the kernel moves at the corners of its operands' intervals."""
    ends = [
        [(x + side * r).astype(x.dtype) for side in (-1, 1)] if r.any() and x.dtype.kind == "f" else [x]
        for x, r in zip(xs, radii)
    ]
    return np.max([_distance(kernel(*corner, **attrs), out) for corner in itertools.product(*ends)], 0)


class Bounds:
    def __init__(self):
        self._radii = {}  # by the id of an array, which is kept alive beside its radius
        self._masses = {}  # for sums, the total size of their terms, which cancellation does not shrink
        self.results = []  # the name of each op that ran, and its result
        self._contested = {}  # for the result of max or min, its operand and where the winner is in doubt

    def radius(self, x):
        return self._radii[id(x)][1] if id(x) in self._radii else np.zeros(np.shape(x))

    def _mass(self, x):
        return self._masses[id(x)] if id(x) in self._masses else _size(x)

    @contextlib.contextmanager
    def tracking(self):
        kernels = {name: self._tracked(name) for name in KERNELS}
        store = Variable.store

        def store_with_radius(variable, array):
            store(variable, array)
            self._radii[id(variable._value)] = variable._value, self.radius(array)

        with (
            mock.patch.dict(cpu_kernels, kernels),
            mock.patch.object(Variable, "store", store_with_radius),
        ):
            yield self

    def _tracked(self, name):
        def kernel(*xs, **attrs):
            out = np.asarray(KERNELS[name](*xs, **attrs))
            rule = getattr(self, f"_{name}", None) or (self._elementwise if OPS[name].signature else self._moved)
            radii = [self.radius(x) for x in xs]
            only_moves = rule in (self._moved, self._gather, self._where)
            if not only_moves:
                radii = [np.where(np.isinf(x) & (r > 0), UNKNOWN, r) for x, r in zip(xs, radii)]
            radius = np.broadcast_to(rule(name, out, xs, radii, attrs), out.shape)
            radius = np.where(np.isnan(radius) | ((radius > 0) & (out.dtype.kind != "f")), UNKNOWN, radius)
            either_sign = np.isinf(out) & (radius > 0 if only_moves else _at_pole(name, xs))
            radius = np.where(np.isfinite(out) | (radius == UNKNOWN), radius, EITHER_SIGN * either_sign)
            self._radii[id(out)] = out, radius
            self.results.append((name, out))
            return out

        return kernel

    def _elementwise(self, name, out, xs, radii, attrs):
        radius = radii[0] if name in ("sin", "cos") else _spread(KERNELS[name], out, xs, radii, attrs)
        unknown = sum(radii) == UNKNOWN
        if name == "chain":
            unknown = unknown & ((xs[0] != 0) | (radii[0] > 0))
        if name in _POLES:
            unknown = unknown | _may_be_zero(xs[_POLES[name]], radii[_POLES[name]])
        if name == "remainder":
            unknown = unknown | (_spread(KERNELS["floor_divide"], KERNELS["floor_divide"](*xs), xs, radii, {}) > 0)
        if name == "astype" and out.dtype.kind == "b":
            unknown = unknown | _may_be_zero(xs[0], radii[0])
        if name == "astype" and out.dtype.kind in "iu" and xs[0].dtype.kind == "f":
            unknown = unknown | (np.trunc(xs[0]) != out)  # out of range, where C defines nothing
        # A gradient may add up its terms in another order, or multiply them before it adds them.
        scale = _size(out)
        if name in ("add", "subtract"):
            scale = self._masses[id(out)] = np.broadcast_to(sum(map(self._mass, xs)), out.shape)
        elif name in ("multiply", "chain"):
            scale = self._mass(xs[0]) * self._mass(xs[1])
        if name == "logaddexp":
            scale = scale + _size(np.maximum(*xs))
        plain = name in ("add", "subtract", "multiply", "chain", "astype") and not any(r.any() for r in radii)
        exact = name in _EXACT or (plain and _is_exact(out, scale, xs))
        ulps = 0 if exact else 8 if name in _LIBRARY_FUNCTIONS else 2
        return np.where(unknown, UNKNOWN, radius + _rounding(out, scale, ulps))

    def _equal(self, name, out, xs, radii, attrs):
        source, contested = self._contested.get(id(xs[1]), (None, None))
        doubt = (sum(radii) > 0) & (_distance(*xs) <= sum(radii))
        if xs[0] is xs[1]:
            return radii[0] == UNKNOWN
        return doubt & contested if source is xs[0] else doubt

    def _where(self, name, out, xs, radii, attrs):
        widened = _rounding(out, _size(out), 1) * np.where(xs[0], *(r > 0 for r in radii[1:]))
        return np.where(radii[0] > 0, UNKNOWN, np.where(xs[0], *radii[1:]) + widened)

    def _moved(self, name, out, xs, radii, attrs):
        return KERNELS[name](radii[0], **attrs)

    def _uniform(self, name, out, xs, radii, attrs):
        return 0

    def _gather(self, name, out, xs, radii, attrs):
        return radii[0][xs[1]] + radii[1].reshape(radii[1].shape + (1,) * (xs[0].ndim - 1))

    def _added(self, add_up, out, xs, radii):
        scale = self._masses[id(out)] = add_up(*map(self._mass, xs))
        terms = np.max(add_up(*(np.ones(x.shape) for x in xs)), initial=1)
        exact = terms == 1 or (not any(r.any() for r in radii) and _is_exact(out, scale, xs))
        return add_up(*radii) + _rounding(out, scale, 0 if exact else terms)

    def _sum(self, name, out, xs, radii, attrs):
        return self._added(lambda *parts: KERNELS[name](*parts, **attrs), out, xs, radii)

    _cumulative_sum = _assemble = _sum

    def _scatter(self, name, out, xs, radii, attrs):
        radius = self._added(lambda x, values: KERNELS[name](x, xs[1], values, **attrs), out, xs[::2], radii[::2])
        return UNKNOWN if radii[1].any() else radius

    def _matmul(self, name, out, xs, radii, attrs):
        (a, b), (size_a, size_b), (radius_a, radius_b) = xs, map(_size, xs), map(_size, radii)
        scale = self._masses[id(out)] = self._mass(a) @ self._mass(b)
        exact = not any(r.any() for r in radii) and _is_exact(out, scale, xs)
        radius = (size_a + radius_a) @ radius_b + radius_a @ size_b + _rounding(out, scale, 0 if exact else a.shape[-1])
        unknown = np.isinf(radii[0]).any(-1, keepdims=True) | np.isinf(radii[1]).any(-2, keepdims=True)
        doubt = 1.0 * np.isinf(a) @ _may_be_zero(b, radii[1]) + 1.0 * _may_be_zero(a, radii[0]) @ np.isinf(b)
        return np.where(unknown | (doubt > 0), UNKNOWN, radius)

    def _sparse_matmul(self, name, out, xs, radii, attrs):
        values, rows, columns, x = xs

        def by_row(terms):
            total = np.zeros(out.shape)
            np.add.at(total, rows, np.broadcast_to(terms, (len(rows), x.shape[1])))
            return total

        a, radius_a, b, radius_b = values[:, None], radii[0][:, None], x[columns], radii[3][columns]
        scale = self._masses[id(out)] = by_row(self._mass(values)[:, None] * self._mass(x)[columns])
        exact = not any(r.any() for r in radii) and _is_exact(out, scale, (values, x))
        radius = by_row((_size(a) + _size(radius_a)) * _size(radius_b) + _size(radius_a) * _size(b))
        doubt = np.isinf(radius_a) | np.isinf(radius_b)
        doubt = doubt | (np.isinf(a) & _may_be_zero(b, radius_b)) | (_may_be_zero(a, radius_a) & ~np.isfinite(b))
        rounding = _rounding(out, scale, 0 if exact else np.max(by_row(1), initial=1))
        return np.where(by_row(doubt) > 0, UNKNOWN, radius + rounding)

    def _is_contested(self, name, x, radius, axes):
        widest = radius.max(axes, keepdims=True)
        rivals = _distance(x, KERNELS[name](x, axes)) <= 2 * widest
        return (widest > 0) & (rivals.sum(axes, keepdims=True) > 1) | (widest == UNKNOWN)

    def _max(self, name, out, xs, radii, attrs):
        self._contested[id(out)] = xs[0], self._is_contested(name, xs[0], radii[0], **attrs)
        return radii[0].max(attrs["axes"], keepdims=True)

    def _argmax(self, name, out, xs, radii, attrs):
        return self._is_contested(name[3:], xs[0], radii[0], **attrs)

    _min, _argmin = _max, _argmax

    def _argsort(self, name, out, xs, radii, attrs):
        axis = attrs["axis"]
        ordered = np.moveaxis(np.sort(xs[0], axis), axis, 0)
        widest = radii[0].max(axis, initial=0)
        close = (_distance(ordered[1:], ordered[:-1]) <= 2 * widest).any(0)
        return np.expand_dims(close & (widest > 0), axis)


def assert_within(actual, expected, radius, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    with np.errstate(all="ignore"):
        gap = _distance(actual, expected) if actual.dtype.kind == "f" else 1.0 * (actual != expected)
    if actual.dtype.kind == "f":
        gap = np.where(np.isinf(expected) & np.isinf(actual) & (radius > 0), 0, gap)
    wrong = np.argwhere(gap > radius)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {actual.size} elements differ by more than rounding; "
            f"at {at} it is {actual[at]}, not {expected[at]} +- {radius[at]:.2g}"
        )
