"""Copies of a compiled step that train apart for a round, and the averaging that makes them one model again."""

from __future__ import annotations

import functools
import io
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

import graphdl as gd
from graphdl import nn
from graphdl.random import Generator, default_generator

from .training import Snapshot

State = list[np.ndarray]

# The threads of a process share its copy of a step, and the default generator.
_training = threading.Lock()


class Original:
    """Any objects, such as a compiled step, with all the Variables that they reach.

    `outline` is their pickle without the Variables' values, so it stays the same while they learn.
    """

    def __init__(self, objects: Any) -> None:
        file = io.BytesIO()
        pickler = _Outliner(file)
        pickler.dump(objects)
        self.streams = set(pickler.streams)
        self.variables = [w for w in pickler.variables if w not in self.streams]
        self._not_averaged = pickler.not_averaged
        pickler.dump((self.variables, pickler.streams))
        self.outline = file.getvalue()

    def state(self) -> State:
        return [w.numpy() for w in self.variables]

    def merge(self, states: Sequence[State], sizes: Sequence[float]) -> None:
        """Take on the mean of the replicas' `states`, which saw so many rows. Counts of steps add up."""
        shares, largest = (np.array(sizes) / sum(sizes)).tolist(), int(np.argmax(sizes))
        merged = []
        for w, values in zip(self.variables, zip(*states)):
            value = values[largest]
            if w.dtype.kind == "f" and w not in self._not_averaged:
                with np.errstate(over="ignore", invalid="ignore"):  # where all agree, this changes no bit
                    value = value + sum(share * np.where(x == value, 0, x - value) for share, x in zip(shares, values))
            elif w.dtype.kind == "i" and not w.ndim:
                value = sum(values) - (len(values) - 1) * w.numpy()
            merged.append(value)
        for w, value in zip(self.variables, merged):
            w.assign(value)


def run_replica(outline: bytes, state: State, random: np.random.Generator, work: Callable[..., Any]) -> Any:
    """`work(objects)` of a replica that starts from `state`, with draws of its own; and the state that it ends in."""
    with _training:
        objects, variables, streams = _replica(outline, gd.default_device())
        default = Snapshot([default_generator.state])
        try:
            for w, value in zip(variables, state):
                w.assign(value)
            for stream in default_generator.state, *streams:
                stream.assign(random.integers(2**64, dtype=np.uint64))
            return work(objects), [w.numpy() for w in variables]
        except BaseException:
            _replica.cache_clear()  # it may hold gradients that were never used
            raise
        finally:
            default.restore()


@functools.lru_cache(2)  # a step and its validation
def _replica(outline: bytes, device: str) -> tuple[Any, ...]:
    """The copy of an `Original` in this process. It keeps its programs from round to round."""
    unpickler = pickle.Unpickler(io.BytesIO(outline))
    return unpickler.load(), *unpickler.load()


class _Zeros(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __reduce__(self) -> Any:
        return np.zeros, (self.shape, self.dtype)


class _Outliner(cloudpickle.Pickler):
    """Notes what holds state as it pickles. A Module names in `_not_averaged` its Variables that have no mean."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: list[gd.Variable] = []
        self.streams: list[gd.Variable] = []
        self.not_averaged: set[gd.Variable] = set()

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, gd.Variable):
            self.variables.append(x)
            make, (_, *options), *rest = x.__reduce__()
            return make, (_Zeros(x.shape, x.dtype.name), *options), *rest
        if isinstance(x, gd.Compiled):  # by its name, a worker would find one with other weights
            return gd.Compiled, (x.function, x.backend, tuple(x._static))
        if isinstance(x, Generator) and x is not default_generator:
            self.streams.append(x.state)
        if isinstance(x, nn.Module):
            self.not_averaged.update(getattr(x, name) for name in getattr(type(x), "_not_averaged", ()))
        return super().reducer_override(x)
