"""Guards on what containers, arrays, caches and generators hold."""

from __future__ import annotations

import functools
import gc
import operator
import pickle
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .guard import Guard, same_content, same_items
from .trust import SEQUENCES

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
CACHED_FUNCTION: Any = type(functools.cache(len))


class Contents(NamedTuple):
    guards: list[Guard]
    items: list[tuple[Any, str]]  # the objects inside, each with its path


def of_container(x: Any, path: str, names: Collection[str]) -> Contents:
    """Nothing, unless `x` is a built-in container. A subclass's own methods are passed over: they may do anything."""
    if isinstance(x, dict):
        kind: Any = OrderedDict if isinstance(x, OrderedDict) else dict
        views = kind.keys(x), kind.values(x)
        guards = [Guard(path, lambda view=view: view, same_items, tuple, names) for view in views]  # type: ignore[misc]
        return Contents(guards, [(part, f"{path}[{_shown(key)}]") for key, item in zip(*views) for part in (key, item)])
    kind = next((kind for kind in SEQUENCES if isinstance(x, kind)), None)
    if kind is None:
        return Contents([], [])
    fetch: Any = (lambda: x) if type(x) is kind else (lambda: tuple(kind.__iter__(x)))
    guards = [] if kind in (tuple, frozenset) else [Guard(path, fetch, same_items, tuple, names)]
    return Contents(
        guards, [(item, f"{path}[{i}]") for i, item in enumerate(fetch()) if type(item) not in (int, float)]
    )


def _shown(key: Any) -> str:
    return repr(key) if type(key) in (str, int) else "..."


def of_array(x: Any, path: str) -> Contents:
    """`x` is NumPy's array or another library's. Raises if its data cannot be read."""
    guards = [Guard(path, functools.partial(np.asarray, x), same_content, np.array)]
    if hasattr(type(x), "columns"):
        guards.append(Guard(path, lambda: x.columns, same_items, tuple))
    if hasattr(type(x), "attrs"):
        guards.append(Guard(path, lambda: (*x.attrs, *x.attrs.values()), same_items, tuple))
    if hasattr(type(x), "index"):  # pandas never edits one in place
        guards.append(Guard(path, lambda: x.index))
    if isinstance(x, np.ma.MaskedArray):
        guards.append(Guard(path, lambda: np.ma.getmaskarray(x), same_content, np.array))
    holds_objects = isinstance(x, np.ndarray) and x.dtype == object
    return Contents(guards, [(item, path) for item in x.flat] if holds_objects else [])


def of_cache(function: Any, path: str) -> Contents:
    """A function under `functools.cache` answers as it did for as long as it keeps the entries that it had."""
    inside = [x for x in gc.get_referents(function) if x is not vars(function) and not isinstance(x, type)]
    cache = next(x for x in reversed(inside) if type(x) is dict)
    keys = tuple(cache)
    guard = Guard(path, lambda: tuple(map(cache.get, keys)), same_items, tuple)
    is_bounded = function.cache_info().maxsize is not None  # then the values are links, and the results lie beside them
    results = () if is_bounded else cache.values()
    return Contents([guard], [(x, f"{path}()") for x in (*inside, *results) if x is not cache])


def on_draws(generator: Any, path: str, names: Collection[str]) -> Guard:
    """Fails once something has drawn from one of NumPy's generators."""
    return Guard(path, lambda: pickle.dumps(generator), operator.eq, names=names)
