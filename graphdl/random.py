"""Random draws, as `gd.random`. The functions here draw from one default stream, and a `Generator` is another.

A stream's whole state is one 64-bit counter in a Variable. A draw hashes the counter and each element's position, so
the uniform bits are the same eagerly, compiled, and at any number of threads.

Floats are float32 unless `dtype` says otherwise or a parameter is a float64 array. The shape of a draw broadcasts with
its parameters, and every element gets a draw of its own.
"""

from __future__ import annotations

import math
import operator
import os
import weakref
from typing import Any

import numpy as np

from .base import dtypes
from .base.errors import located
from .core import Operand, Tensor, Variable, apply, asarray, modes, placeholders_exist
from .devices.arrays import Presumed
from .devices.discovery import accelerators
from .node import Shape, Type, make, primitive
from .ops.checks import check
from .ops.creation import zeros
from .ops.elementwise import corrected, exp, floating, isfinite, log, minimum, sigmoid, where
from .ops.indexing import take
from .ops.reductions import argmax, cumulative_sum
from .ops.shapes import as_shape, broadcast_to, normalize_axes, reshape
from .ops.sorting import searchsorted
from .sampling import counts_of_draws, first_arrivals, log_of_gamma, standard_normal, up_to
from .turns import in_turn, writing

__all__ = [
    "Generator",
    "bernoulli",
    "beta",
    "categorical",
    "choice",
    "default_generator",
    "gamma",
    "integers",
    "multinomial",
    "normal",
    "permutation",
    "seed",
    "uniform",
]

# Under `vmap` there is a counter for each example. Their axes are the first of `shape`.
_UNIFORM = primitive(
    "uniform",
    lambda counter, shape, dtype: Type(shape, dtype),
    batch=lambda node, x: make("uniform", x, shape=(x.shape[0], *node.attrs["shape"]), dtype=node.attrs["dtype"]),
)
_GAMMA_RANGE = "gamma: the shape must be positive and finite, and the scale not negative"
_unseeded: weakref.WeakSet[Generator] = weakref.WeakSet()

Size = int | Shape | None


class Generator:
    """An independent stream of draws, whose methods are the functions of `gd.random`.

    Parameters
    ----------
    seed : int, optional
        With none, the operating system picks one, and another in a forked process.

    Examples
    --------
    >>> gd.random.Generator(0).normal(3).tolist() == gd.random.Generator(0).normal(3).tolist()
    True
    """

    def __init__(self, seed: int | None = None) -> None:
        self.state = Variable(_initial_state(seed), trainable=False)
        if seed is None:
            _unseeded.add(self)

    def seed(self, seed: int | None) -> None:
        """Restart the stream from an integer, or with None unpredictably. Compiled functions that draw follow."""
        if seed is None and modes.trace:
            modes.trace.note_unrepeatable("seeds a generator from the operating system")
        self.state.assign(_initial_state(seed))
        (_unseeded.add if seed is None else _unseeded.discard)(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # There is one default stream. A copy, made with a layer that holds `gd.random.normal`, would repeat it.
        return "default_generator" if self is default_generator else super().__reduce_ex__(protocol)

    def uniform(
        self,
        shape: int | Shape = (),
        low: Operand = 0,
        high: Operand = 1,
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> Tensor:
        """Uniform draws from `low` up to but not including `high`. The `shape` comes first, unlike in NumPy.

        `dtype` is by default float32, or float64 if a bound is a float64 array. `device` is by default that of the
        bounds.
        """
        _refuse_numpys_order("uniform", shape, low=low, high=high)
        u = self._unit(*_layout(shape, dtype, device, low, high))
        if type(low) is type(high) is int and (low, high) == (0, 1):
            return u
        low, high = asarray(low, u.dtype), asarray(high, u.dtype)
        draws = 2 * (low / 2 + (high / 2 - low / 2) * u)  # in halves, since high - low may overflow
        # Rounding gives each bound half the share of its neighbours, so `low` takes both halves.
        return corrected(draws, draws == high, low)

    def _unit(self, shape: Shape, dtype: np.dtype, device: str | None, counts: bool | Tensor = True) -> Tensor:
        """Draws from [0, 1). The stream moves on only if `counts`, which may be traced."""
        if modes.trace:
            modes.trace.streams.add(self.state)
            counter = self._take_counter(device, counts)
        else:  # two threads must not take the same one
            counter = in_turn(writing(self.state), self._take_counter, device, counts)
        return apply(_UNIFORM, counter, shape=shape, dtype=dtype)

    def _take_counter(self, device: str | None, counts: bool | Tensor) -> Tensor:
        # A draw remembers its generator only where a Graph may need to repeat it.
        counter = asarray(self.state) if modes.trace or placeholders_exist() else self.state.detach()
        following = counter + counts
        if accelerators or device not in (None, "cpu"):
            counter = counter.to(device or Presumed(modes.device))
        self.state.assign(following)
        return counter

    def normal(
        self,
        shape: int | Shape = (),
        loc: Operand = 0,
        scale: Operand = 1,
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> Tensor:
        """Gaussian draws with mean `loc` and standard deviation `scale`, both of which get gradients.

        The `shape` comes first, unlike in NumPy. `dtype` and `device` are as in `uniform`.
        """
        _refuse_numpys_order("normal", shape, loc=loc, scale=scale)
        u = self._unit(*_layout(shape, dtype, device, loc, scale))
        loc, scale = (x if type(x) in (int, float) else asarray(x, u.dtype) for x in (loc, scale))
        return loc + scale * standard_normal(u, self._unit(u.shape, u.dtype, _beside(u)))

    def bernoulli(self, p: Operand, shape: int | Shape | None = None) -> Tensor:
        """Floats that are 1 with probability `p`, else 0, and NaN where `p` is. `shape` is by default that of `p`."""
        p = asarray(p)
        shape, dtype, device = _layout(() if shape is None else shape, None, None, p)
        u = self._unit(shape, dtypes.float64, device)  # float32 draws would round p up to a multiple of 6e-8
        return where(p == p, asarray(u < p, dtype), math.nan)

    def categorical(self, logits: Operand) -> Tensor:
        """One index along the last axis for each row, with probabilities softmax(logits).

        A row that holds NaN, or only -inf, is a ValueError.
        """
        logits = asarray(logits, dtypes.float64).detach()  # in float32, rare classes would never come up
        peak = logits.max(-1, keepdims=True)
        check(peak > -math.inf, "categorical: a row of logits that holds NaN, or only -inf, gives no probabilities")
        # The offset keeps a draw of exactly 0 from ruling a class out.
        gumbel = -log(-log(self._unit(logits.shape, logits.dtype, _beside(logits)) + 1e-30))
        return argmax(where(logits == peak, 0, logits - peak) + gumbel, -1)  # huge logits would swallow the noise

    def multinomial(self, n: Operand, pvals: Operand) -> Tensor:
        """How often each entry of the last axis of `pvals` comes up in `n` draws, as int64.

        `pvals` need not sum to 1, and a row with no positive, finite total gets zero counts. `n` may differ between
        rows and may be traced. The time grows with the largest `n`.
        """
        pvals, n = floating(pvals), asarray(n)
        if n.dtype.kind not in "iu":
            raise located(TypeError, f"multinomial: the number of draws must be an integer, not {n.dtype}")
        n = asarray(n, dtypes.int64)
        check(n >= 0, "multinomial: the number of draws must not be negative")
        batch, classes = _common_shape(pvals.shape[:-1], n.shape), pvals.shape[-1]
        rows = math.prod(batch)
        if not rows * classes:
            return zeros((*batch, classes), dtypes.int64)
        weights = reshape(broadcast_to(asarray(pvals > 0, pvals.dtype) * pvals.detach(), (*batch, classes)), (rows, -1))
        n, device = reshape(broadcast_to(n, batch), (rows, 1)), _beside(weights)
        counts = counts_of_draws(n, weights, lambda shape: self._unit(shape, dtypes.float64, device))
        return reshape(counts, (*batch, classes))

    def integers(
        self, low: Operand, high: Operand | None = None, size: Size = None, dtype: Any = int, endpoint: bool = False
    ) -> Tensor:
        """Whole numbers from `low` up to `high`, or from 0 up to `low` if there is no `high`. Both may be traced.

        The upper bound is included only with `endpoint`. The result has the shape `size` and the integer `dtype`.
        """
        low, high = (0, low) if high is None else (low, high)
        dtype = dtypes.supported(dtype)
        low, last = _bound(low, 0, dtype), _bound(high, 0 if endpoint else 1, dtype)
        check(low <= last, "integers: there is no number from low up to high")
        shape, _, device = _layout(() if size is None else size, None, None, low, last)
        low, last = asarray(low, dtypes.uint64), asarray(last, dtypes.uint64)
        return asarray(low + up_to(last - low, lambda: self._unit(shape, dtypes.float64, device)), dtype)

    def permutation(self, x: Operand, axis: int = 0) -> Tensor:
        """`x` shuffled along `axis`, or for an integer the numbers below it in a random order."""
        return self.choice(x, _population(x, axis, "permutation")[1], replace=False, axis=axis)

    def choice(
        self, a: Operand, size: Size = None, replace: bool = True, p: Operand | None = None, axis: int = 0
    ) -> Tensor:
        """Pick entries at random.

        Parameters
        ----------
        a : array or int
            What to pick from. An integer stands for the numbers below it.
        size : int or tuple of int, optional
            The shape of the picks. By default there is one.
        replace : bool
            Whether an entry may be picked again.
        p : vector, optional
            The weight of each entry. They need not sum to 1.
        axis : int
            The axis of `a` along which the entries lie.
        """
        (entries, count), shape = _population(a, axis, "choice"), as_shape(() if size is None else size)
        wanted, weights = math.prod(shape), None if p is None else _weights(p, count)
        if wanted > count and not (replace and count):
            raise located(ValueError, f"choice: cannot take {wanted} of {count} entries")
        if replace and weights is None:
            chosen = self.integers(max(count, 1), size=shape)
        elif replace:
            edges = cumulative_sum(weights)
            chosen = searchsorted(edges / edges[-1], self._unit(shape, edges.dtype, _beside(edges)), "right")
        else:
            if weights is not None:
                check((weights > 0).sum() >= wanted, f"choice: fewer than {wanted} entries have a positive weight")
            draws = self._unit((count,), dtypes.float64, None if weights is None else _beside(weights))
            chosen = reshape(first_arrivals(wanted, weights, draws), shape)
        return chosen if entries is None else take(entries, chosen, axis)

    def gamma(self, shape: Operand, scale: Operand = 1, size: Size = None, *, dtype: Any = None) -> Tensor:
        """Draws from the gamma distribution with the parameters `shape` and `scale`, both of which get gradients.

        The result has the shape `size`, and `dtype` is as in `uniform`.
        """
        check(isfinite(shape) & (asarray(shape) > 0) & (asarray(scale) >= 0), _GAMMA_RANGE)
        size, dtype, device = _layout(() if size is None else size, dtype, None, shape, scale)
        return asarray(exp(self._log_of_gamma(shape, size, device)) * scale, dtype)

    def beta(self, a: Operand, b: Operand, size: Size = None, *, dtype: Any = None) -> Tensor:
        """Draws from the beta distribution with the parameters `a` and `b`, both of which get gradients.

        The result has the shape `size`, and `dtype` is as in `uniform`.
        """
        check(isfinite(a) & isfinite(b) & (minimum(a, b) > 0), "beta: a and b must be positive and finite")
        size, dtype, device = _layout(() if size is None else size, dtype, None, a, b)
        return asarray(sigmoid(self._log_of_gamma(a, size, device) - self._log_of_gamma(b, size, device)), dtype)

    def _log_of_gamma(self, concentration: Operand, shape: Shape, device: str | None) -> Tensor:
        spread = broadcast_to(asarray(concentration, dtypes.float64), shape)
        return log_of_gamma(spread, lambda: self._unit(shape, dtypes.float64, device))


def _bound(x: Operand, less: int, dtype: np.dtype) -> Tensor:
    """x - less, which `dtype` must hold."""
    if dtype.kind not in "iu" or (type(x) is not int and asarray(x).dtype.kind not in "iu"):
        raise located(TypeError, "integers: the bounds and the dtype must be integers")
    limits, x = np.iinfo(dtype), x if type(x) is int else asarray(x)
    check((x >= limits.min + less) & (x <= limits.max + less), f"integers: the range is empty, or exceeds {dtype}")
    return asarray(x - less, dtype)


def _population(x: Operand, axis: int, caller: str) -> tuple[Tensor | None, int]:
    """What is drawn from, or None for the numbers below `x`; and how many entries there are."""
    entries = asarray(x)
    if entries.ndim:
        return entries, entries.shape[normalize_axes(axis, entries.ndim, caller)[0]]
    if entries.dtype.kind not in "iu" or (count := operator.index(x)) < 0:
        raise located(ValueError, f"{caller}: needs a tensor with an axis, or a count that is not negative")
    return None, count


def _weights(p: Operand, count: int) -> Tensor:
    weights = asarray(p, dtypes.float64).detach()
    if weights.shape != (count,):
        raise located(ValueError, f"choice: needs a weight for each of {count} entries, not shape {weights.shape}")
    total = weights.sum()
    check((weights >= 0).all() & (total > 0) & isfinite(total), "choice: p must be finite, >= 0 and not all zero")
    return weights


def _refuse_numpys_order(caller: str, shape: Any, **parameters: Operand) -> None:
    """NumPy's shape comes last, so a call in its order would mean something else here."""
    if isinstance(shape, tuple | list):
        return
    first, second = parameters.values()
    is_size = isinstance(shape, int) or (asarray(shape).dtype.kind in "iu" and not asarray(shape).ndim)
    are_defaults = type(first) is type(second) is int and (first, second) == (0, 1)
    if not is_size or isinstance(second, tuple) or (as_shape(shape)[0] <= 0 and not are_defaults):
        keywords = ", ".join(f"{name}=..." for name in parameters)
        raise located(TypeError, f"{caller}: the shape comes first, unlike in NumPy; write {caller}((n,), {keywords})")


def _layout(shape: int | Shape, dtype: Any, device: str | None, *parameters: Operand) -> tuple[Shape, np.dtype, Any]:
    """The shape, dtype and device of a draw in which each element of a parameter gets a number of its own."""
    shape, arrays = as_shape(shape), [asarray(x) for x in parameters if type(x) not in (int, float)]
    if dtype is None:
        wide = any(x.dtype == dtypes.float64 and x.ndim for x in arrays)
        dtype = dtypes.float64 if wide else dtypes.float32
    dtype = dtypes.supported(dtype)
    if dtype.kind != "f" or min(shape, default=0) < 0:
        raise located(ValueError, f"a draw needs a float dtype and a shape, not {dtype} and {shape}")
    if not arrays:
        return shape, dtype, device
    return _common_shape(shape, *(x.shape for x in arrays)), dtype, device or _beside(arrays[0])


def _beside(x: Tensor) -> str | None:
    return x.device if accelerators else None


def _common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise located(ValueError, f"a draw's shape and those of its parameters, {shapes}, do not broadcast") from None


def _initial_state(seed: int | None) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(1, np.uint64).reshape(())


def _reseed_after_fork() -> None:
    for generator in _unseeded:
        generator.state.store(_initial_state(None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_after_fork)

default_generator = Generator()
"""The stream behind the functions of this module, dropout, and the initial weights of layers."""

seed = default_generator.seed
uniform = default_generator.uniform
normal = default_generator.normal
bernoulli = default_generator.bernoulli
categorical = default_generator.categorical
multinomial = default_generator.multinomial
integers = default_generator.integers
permutation = default_generator.permutation
choice = default_generator.choice
gamma = default_generator.gamma
beta = default_generator.beta
