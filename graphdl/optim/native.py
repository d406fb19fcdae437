"""An update rule as one native kernel, for eager steps on the CPU.

The rule is traced once for each set of dtypes and of options that are switched on. The rate, the step count and the
values of the options are read at run time, and the kernel serves parameters of every shape.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ..base import dtypes, tree
from ..base.errors import located
from ..base.source import unwatched
from ..core import Tensor, Trace, Variable, Write, asarray, no_grad, parameter, traced_float, value_of
from ..devices.discovery import DEVICES, accelerators, get_backend, optimized
from ..devices.interface import ANY_LENGTH
from ..ir.graph import Graph
from ..node import Type
from ..ops.cotangents import dense
from ..state import namespace_of
from .gradients import used_rows

Update = TypeVar("Update", bound=Callable[..., Tensor])

_self_contained: set[Callable[..., Tensor]] = set()
_dtype_of = operator.attrgetter("_value.dtype")


def self_contained(update: Update) -> Update:
    """Marks an `update` that is element-wise, reads only its arguments, and asks `is_set` whether an option is 0."""
    update = unwatched(update)
    _self_contained.add(update)
    return update


def native_rule(update: Callable[..., Tensor], group: Any) -> NativeRule | None:
    """The bound method `update` for the options of `group`, if its Python need not run at every step."""
    function = getattr(update, "__func__", None)
    if function not in _self_contained:
        return None
    options = namespace_of(group)
    try:
        return _rule(function, group._names, *map(options.__getitem__, group._names))
    except TypeError:  # a subclass has let an option be something other than numbers
        return None


class NativeRule:
    """Its methods change nothing yet: they add to `writes`. The caller's turn lasts until those are done."""

    def __init__(self, update: Callable[..., Tensor], options: dict[str, Any]) -> None:
        leaves, structure = tree.flatten(options)
        if not all(type(x) in (bool, int, float) for x in leaves):
            raise TypeError("an option is no number")
        self._numbers = [np.array(x) for x in leaves if x and type(x) is float]
        fixed = tuple(None if x and type(x) is float else x for x in leaves)
        self._kernel_for = functools.cache(functools.partial(_kernel, update, structure, fixed))

    def step(self, w: Variable, kept: dict[str, Variable], rate: np.ndarray, writes: list[Write]) -> None:
        """The step of `w`, which has a gradient, and for which the optimiser has `kept` this state."""
        g, rows = used_rows(w) if w._sparse else (dense(w._grad)._value, None)
        arrays_of = Variable.rewriting if rows is None else _in_place
        old, new = arrays_of(w, writes)
        shape, numbers, olds, news = old.shape, [rate, *self._numbers], [old], [new]
        for name, x in kept.items():
            if name == "step":
                counter = x.buffer(True) if x._shared or accelerators else x._value
                writes.append((operator.setitem, counter, (), counter.item() + 1))
                numbers.append(counter)
            elif x._value.shape == shape:
                before, after = arrays_of(x, writes)
                olds.append(before)
                news.append(after)
            else:
                raise located(ValueError, f"the optimiser's {name} has shape {x.shape}, and its parameter {shape}")
        kernel = self._kernel_for(rows is not None, old.dtype, *kept, *map(_dtype_of, kept.values()))
        arrays = (*numbers, np.asarray(g, old.dtype, "C"), *olds, *news)
        if rows is None:
            writes.append(kernel(arrays, old.size))
        else:
            writes.append(kernel((*arrays, rows, np.array(math.prod(shape[1:]), dtypes.int64)), len(rows)))


def _in_place(table: Variable, writes: list[Write]) -> tuple[np.ndarray, np.ndarray]:
    """`Variable.rewriting` for a kernel that passes over most rows."""
    data = table.buffer(True)
    return data, data


@functools.lru_cache(maxsize=256)
def _rule(update: Callable[..., Tensor], names: tuple[str, ...], *values: Any) -> NativeRule:
    return NativeRule(update, dict(zip(names, values)))


@functools.lru_cache(maxsize=256)
def _kernel(
    update: Callable[..., Tensor], structure: Any, fixed: tuple[Any, ...], by_rows: bool, dtype: np.dtype, *kept: Any
) -> Callable[..., Write]:
    """`fixed` has the options, with None for each that is read at run time. `kept`: the names, then dtypes."""
    types = dict(zip(kept, kept[len(kept) // 2 :]))
    numbers: list[Tensor] = []

    def number(kind: np.dtype = dtypes.float64) -> Tensor:
        numbers.append(parameter(Type((), kind)))
        return traced_float(numbers[-1])

    with Trace(compiling=True).active(), no_grad():
        rate = number()
        group = SimpleNamespace(**tree.unflatten(structure, [number() if x is None else x for x in fixed]))
        count = number(types.pop("step")) if "step" in types else None
        g, w, *slots = [parameter(Type((ANY_LENGTH,), kind)) for kind in (dtype, dtype, *types.values())]
        state = SimpleNamespace(**dict(zip(types, slots)), step=count)
        new = [update(None, w, g, state, rate, group), *(getattr(state, name) for name in types)]
        outputs = [value_of(asarray(x, like.dtype)) for x, like in zip(new, (w, *slots))]
    graph = Graph([x._value for x in (*numbers, g, w, *slots)], outputs)
    return get_backend(DEVICES["cpu"].compiled).elementwise_into(optimized(graph), by_rows)
