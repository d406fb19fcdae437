"""The passes over a chunk of rows, which every machine that holds rows runs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import graphdl as gd

from . import model
from .data import Chunk
from .model import Coding, Moments

_WORTH_COMPILING = 1 << 18  # hidden values in a chunk; fewer are done before a program would be built


def moments(chunk: Chunk, coding: Coding, w: np.ndarray, shift: np.ndarray, gamma: float) -> Moments:
    """The first round of a step: all that the upper weights and the loss depend on."""
    sums = model.no_moments(w.shape[1], len(coding.target_mean) + (len(coding.mean) if gamma else 0))
    add = _runner(model.add_moments, chunk, w)
    for block, _ in chunk.blocks(w, densify=bool(gamma)):
        sums = add(sums, block, coding, w, shift, gamma or None)
    return Moments._make([*map(_on_host, sums[:-1]), tuple(map(_on_host, sums.gram))])


def gradient(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, gamma: float) -> np.ndarray:
    """The second round: the gradient of the summed squared error with respect to `w`, for fixed `u`."""
    total, add = np.zeros(w.shape), _runner(model.add_gradient, chunk, w)
    for block, _ in chunk.blocks(w, densify=bool(gamma)):
        total = add(total, block, coding, w, u, gamma or None)
    return _on_host(total)


def typical_hidden(chunk: Chunk, coding: Coding, w: np.ndarray) -> tuple[int, np.ndarray]:
    """How many rows the first block has, and the sum of their hidden values."""
    for block, count in chunk.blocks(w):
        h = _eagerly(model.hidden, block.x, block.lower, coding, w)
        return count, gd.sum(gd.astype(h[:count], gd.float64), 0).numpy()
    return 0, np.zeros(w.shape[1])


def advance(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, keep: int) -> Chunk:
    """The chunk with this module's output stacked on, and only the latest `keep` outputs, or all for 0."""
    outputs, done, run = np.empty((len(chunk.rows), u.shape[1]), w.dtype), 0, _runner(model.output, chunk, w)
    for block, count in chunk.blocks(w):
        outputs[done : done + count] = run(block.x, block.lower, coding, w, u).numpy()[:count]
        done += count
    if not (finite := np.isfinite(outputs).all(1)).all():
        raise ValueError(f"the values in row {chunk.rows[finite.argmin()]} of X are so large that the model overflows")
    return chunk._replace(lower=(*chunk.lower, outputs)[-keep:])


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
