"""The passes over a chunk of rows, which every machine that holds rows runs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import graphdl as gd
from graphdl.base import tree

from ..base.validation import row_name
from . import model
from .data import Chunk
from .model import Coding, Moments

_WORTH_COMPILING = 1 << 19  # hidden values in a chunk; a module with fewer is tuned before its programs would pay


def moments(chunk: Chunk, coding: Coding, w: np.ndarray, shift: np.ndarray, gamma: float | None) -> Moments:
    """The first round of a step: all that the upper weights and the loss depend on."""
    sums = model.no_moments(w.shape[1], len(coding.target_mean) + (len(coding.mean) if gamma else 0))
    return _add_blocks(model.add_moments, sums, chunk, coding, w, shift, gamma)


def gradient(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, gamma: float | None) -> np.ndarray:
    """The second round: the gradient of the summed squared error with respect to `w`, for fixed `u`."""
    return _add_blocks(model.add_gradient, np.zeros(w.shape), chunk, coding, w, u, gamma)


def advance(chunk: Chunk, coding: Coding, w: np.ndarray, u: np.ndarray, keep: int) -> Chunk:
    """The chunk with this module's output stacked on, and only the latest `keep` outputs, or all for 0."""
    outputs, done = np.empty((len(chunk.rows), u.shape[1]), w.dtype), 0
    for block in chunk.blocks(w):
        part = _eagerly(model.output, block.x, block.lower, coding, w, u).numpy()
        outputs[done : done + len(part)] = part
        done += len(part)
    if not (finite := np.isfinite(outputs).all(1)).all():
        row = row_name(chunk.rows[finite.argmin()])
        raise ValueError(f"the values in {row} of X are so large that the model overflows")
    return chunk._replace(lower=(*chunk.lower, outputs)[-keep:])


def _add_blocks(add: Any, total: Any, chunk: Chunk, coding: Coding, w: np.ndarray, other: Any, gamma: Any) -> Any:
    compiles = len(chunk.rows) * w.shape[1] >= _WORTH_COMPILING
    add = _compiled(add, w.shape, w.dtype, gd.default_device()) if compiles else functools.partial(_eagerly, add)
    for block in chunk.blocks(w, densify=bool(gamma), padded=compiles):
        total = add(total, block, coding, w, other, gamma)
    return tree.map_leaves(lambda x: gd.asarray(x).numpy(), total)


@functools.lru_cache(maxsize=4)
def _compiled(function: Callable[..., Any], *kind: Any) -> gd.Compiled:
    """One for each shape of module, so that the programs of finished modules are let go."""
    return gd.compile(function)


def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as `gd.compile` would, with tensors for arrays."""
    return function(*tree.map_leaves(lambda x: gd.asarray(x) if isinstance(x, np.ndarray) else x, arguments))
