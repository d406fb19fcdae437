"""The arithmetic of one module, as sums over blocks of rows. Every machine that holds rows runs these functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import Rows

_BLOCK_BYTES = 32 << 20
_FEWEST_ROWS, _MOST_ROWS = 64, 2048
_WORTH_COMPILING = 1 << 18  # hidden values in a chunk; fewer are done before a program would be built
_STRIP = 256


class Chunk(NamedTuple):
    """Rows that are kept together. The arrays after `rows` have one entry for each of `X[rows]`."""

    X: Rows
    rows: np.ndarray
    y: Any = None
    """Positions of classes, or a table of real targets."""
    weights: Any = None
    queries: Any = None
    lower: tuple[np.ndarray, ...] = ()
    """The outputs of the modules below."""


class Coding(NamedTuple):
    """How columns and targets are brought to scale: (value - mean) * factor. Classes become one-hot rows first."""

    mean: Any
    factor: Any
    target_mean: Any
    target_factor: Any


class Block(NamedTuple):
    """Some rows of a chunk, filled up with rows of weight 0 so that few shapes occur."""

    x: Any
    lower: tuple[Any, ...]
    y: Any
    weights: Any


class Moments(NamedTuple):
    """Weighted sums over rows, in float64, of the targets T and of H, the hidden values less a shift."""

    weight: Any
    hidden: Any
    targets: Any
    squares: Any
    cross: Any
    """H'T."""
    gram: tuple[Any, ...]
    """H'H from the diagonal rightwards, in strips of rows."""


def hidden(x: Any, lower: tuple[Any, ...], coding: Coding, w: gd.Tensor) -> gd.Tensor:
    """sigmoid([x, lower outputs, 1] @ w)."""
    columns = x.shape[1]
    if not isinstance(x, gd.SparseMatrix):
        return gd.sigmoid(gd.concat([_scaled(x, coding, w.dtype), *lower, gd.ones((len(x), 1), w.dtype)], 1) @ w)
    # The mean comes off after the product, which therefore keeps the digits of x.
    wide = gd.astype(w[:columns], np.result_type(x.dtype, w.dtype))
    values = gd.astype(x.values * gd.take(coding.factor, x.columns), wide.dtype)
    offset = gd.astype(coding.mean * coding.factor, wide.dtype)
    own = gd.SparseMatrix(values, x.rows, x.columns, x.shape) @ wide - offset @ wide
    return gd.sigmoid(gd.astype(own, w.dtype) + gd.concat([*lower, gd.ones((x.shape[0], 1), w.dtype)], 1) @ w[columns:])


def output(x: Any, lower: tuple[Any, ...], coding: Coding, w: gd.Tensor, u: gd.Tensor) -> gd.Tensor:
    """[H, 1] @ u."""
    return hidden(x, lower, coding, w) @ u[:-1] + u[-1]


def targets(y: gd.Tensor, coding: Coding) -> gd.Tensor:
    """The rows that outputs should match, as float64."""
    values = y if y.ndim == 2 else gd.astype(y[:, None] == gd.arange(len(coding.target_mean)), gd.float64)
    return (values - coding.target_mean) * coding.target_factor


def unscaled(outputs: gd.Tensor, coding: Coding) -> gd.Tensor:
    """Outputs in the units of y."""
    return outputs / coding.target_factor + coding.target_mean


def _scaled(x: gd.Tensor, coding: Coding, dtype: Any) -> gd.Tensor:
    return gd.astype((x - coding.mean) * coding.factor, dtype)


def _widened(block: Block, coding: Coding, gamma: float | None, dtype: Any) -> gd.Tensor:
    """The reconstruction term is the same least-squares problem with sqrt(gamma) x as further targets."""
    t = gd.astype(targets(block.y, coding), dtype)
    return t if gamma is None else gd.concat([t, gamma**0.5 * _scaled(block.x, coding, dtype)], 1)


def _add_moments(
    sums: Moments, block: Block, coding: Coding, w: gd.Tensor, shift: gd.Tensor, gamma: float | None
) -> Moments:
    root = gd.sqrt(block.weights)[:, None]
    h = (hidden(block.x, block.lower, coding, w) - shift) * gd.astype(root, w.dtype)
    t = _widened(block, coding, gamma, w.dtype) * gd.astype(root, w.dtype)
    strips = (h[:, start : start + _STRIP].T @ h[:, start:] for start in range(0, h.shape[1], _STRIP))
    return Moments(
        sums.weight + gd.sum(block.weights),
        sums.hidden + gd.sum(root * h, 0),
        sums.targets + gd.sum(root * t, 0),
        sums.squares + gd.sum(gd.astype(t, gd.float64) ** 2),
        sums.cross + h.T @ t,
        tuple(old + new for old, new in zip(sums.gram, strips)),
    )


def _add_gradient(
    total: gd.Tensor, block: Block, coding: Coding, w: gd.Tensor, u: gd.Tensor, gamma: float | None
) -> gd.Tensor:
    t, weights = _widened(block, coding, gamma, w.dtype), gd.astype(block.weights, w.dtype)[:, None]
    return total + gd.grad(lambda w: gd.sum(weights * (output(block.x, block.lower, coding, w, u) - t) ** 2))(w)


def moments(chunk: Chunk, coding: Coding, w: np.ndarray, shift: np.ndarray, gamma: float) -> Moments:
    """The first round of a step: all that the upper weights and the loss depend on."""
    width, outputs = w.shape[1], len(coding.target_mean) + (len(coding.mean) if gamma else 0)
    strips = tuple(np.zeros((min(_STRIP, width - start), width - start)) for start in range(0, width, _STRIP))
    sums = Moments(np.zeros(()), np.zeros(width), np.zeros(outputs), np.zeros(()), np.zeros((width, outputs)), strips)
    add = _runner(_add_moments, chunk, w)
    for block, _ in _blocks(chunk, w, densify=bool(gamma)):
        sums = add(sums, block, coding, w, shift, gamma or None)
    return Moments._make([*map(_on_host, sums[:-1]), tuple(map(_on_host, sums.gram))])


def gradient(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, gamma: float) -> np.ndarray:
    """The second round: the gradient of the summed squared error with respect to `w`, for fixed `u`."""
    total, add = np.zeros(w.shape), _runner(_add_gradient, chunk, w)
    for block, _ in _blocks(chunk, w, densify=bool(gamma)):
        total = add(total, block, coding, w, u, gamma or None)
    return _on_host(total)


def typical_hidden(chunk: Chunk, coding: Coding, w: np.ndarray) -> tuple[int, np.ndarray]:
    """How many rows the first block has, and the sum of their hidden values."""
    for block, count in _blocks(chunk, w):
        h = _eagerly(hidden, block.x, block.lower, coding, w)
        return count, gd.sum(gd.astype(h[:count], gd.float64), 0).numpy()
    return 0, np.zeros(w.shape[1])


def advance(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, keep: int) -> Chunk:
    """The chunk with this module's output stacked on, and only the latest `keep` outputs, or all for 0."""
    outputs, done, run = np.empty((len(chunk.rows), u.shape[1]), w.dtype), 0, _runner(output, chunk, w)
    for block, count in _blocks(chunk, w):
        outputs[done : done + count] = run(block.x, block.lower, coding, w, u).numpy()[:count]
        done += count
    if not (finite := np.isfinite(outputs).all(1)).all():
        raise ValueError(f"the values in row {chunk.rows[finite.argmin()]} of X are so large that the model overflows")
    return chunk._replace(lower=(*chunk.lower, outputs)[-keep:])


def scored(chunk: Chunk) -> Iterator[tuple[gd.Tensor, gd.Tensor, gd.Tensor]]:
    """The latest outputs as float64, the targets and the weights, a block at a time."""
    for start in range(0, len(chunk.rows), _MOST_ROWS):
        part = slice(start, start + _MOST_ROWS)
        yield gd.tensor(chunk.lower[-1][part], gd.float64), gd.tensor(chunk.y[part]), gd.tensor(chunk.weights[part])


def _blocks(chunk: Chunk, w: np.ndarray, densify: bool = False) -> Iterator[tuple[Block, int]]:
    """Each block, and how many of its rows are real."""
    stays_sparse = sparse.issparse(chunk.X) and not densify
    row_bytes = w.itemsize * (w.shape[1] if stays_sparse else max(w.shape))
    size = min(max(1 << (_BLOCK_BYTES // row_bytes).bit_length() >> 1, _FEWEST_ROWS), _MOST_ROWS)
    precision = np.float32 if np.can_cast(chunk.X.dtype, np.float32) else np.float64
    for start in range(0, len(chunk.rows), size):
        count = min(size, len(chunk.rows) - start)
        places = np.arange(max(1 << (count - 1).bit_length(), _FEWEST_ROWS))
        index = start + places % count
        x = chunk.X[chunk.rows[index]].astype(precision, copy=False)
        if sparse.issparse(x):
            x = gd.SparseMatrix.from_scipy(x) if stays_sparse else x.toarray()
        known = (None, None) if chunk.y is None else (chunk.y[index], chunk.weights[index] * (places < count))
        yield Block(x, tuple(outputs[index] for outputs in chunk.lower), *known), count


def _on_host(x: Any) -> np.ndarray:
    return gd.asarray(x).numpy()


def _runner(function: Callable[..., Any], chunk: Chunk, w: np.ndarray) -> Callable[..., Any]:
    if len(chunk.rows) * w.shape[1] < _WORTH_COMPILING:
        return functools.partial(_eagerly, function)
    return _compiled(function, w.shape, w.dtype, gd.default_device())


@functools.lru_cache(maxsize=6)
def _compiled(function: Callable[..., Any], *kind: Any) -> gd.Compiled:
    """One for each shape of module, so that the programs of finished modules are let go."""
    return gd.compile(function)


def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as `gd.compile` would, with tensors for arrays."""

    def convert(x: Any) -> Any:
        if isinstance(x, tuple):
            return getattr(type(x), "_make", tuple)(map(convert, x))
        return gd.tensor(x) if isinstance(x, np.ndarray) else x

    return function(*convert(arguments))
