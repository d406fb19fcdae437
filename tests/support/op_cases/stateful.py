"""The cases of loops and random draws."""

import numpy as np

import graphdl as gd

from .draws import DTYPES, FLOATS
from .registry import call, case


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
