"""`gd.batched`: a call of the cell is only written down. It runs, with all others, when a result is first needed."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..base import dtypes, tree
from ..base.errors import GradientError, TraceError
from ..base.wrapper import Wrapper
from ..core import Deferred, Number, Tensor, Variable, as_number, asarray, is_number, is_symbolic, modes
from ..core.leaves import tensor
from ..guards.guard import Guard
from ..guards.watch import Watch
from ..node import CONSTANT, Type, Value
from ..state import Watched, clock
from ..turns import in_turn, writing
from .agenda import Agenda, Group
from .cell import as_carry
from .closure import trace_closure
from .table import NUMBERS, Kind

_MOST_TRACES = 256
_COUNTER = Type((), dtypes.uint64)


class _Waiting(threading.local):
    """This thread's open agenda. It is held weakly, so calls whose results have all been dropped never run."""

    def __init__(self) -> None:
        self.agenda: Callable[[], Agenda | None] = lambda: None


_waiting = _Waiting()
_classes_with_cells: weakref.WeakSet[type] = weakref.WeakSet()  # their instances are settings, as modules are


def batched(cell: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its calls wait, and later run together in batches.

    A call returns at once. When any result is first needed, all waiting calls that do not depend on each other run as
    one batch, and so do their gradients. This makes plain recursion over trees and graphs fast. Values, draws and
    gradients are those of plain calls. A call that cannot be batched, such as one that branches on its data, is made
    at once.

    Examples
    --------
    >>> join = gd.batched(lambda left, right: left + 2 * right)
    >>> gd.stack([join(join(1.0, 2.0), 3.0), join(4.0, 5.0)]).tolist()  # three calls, in two batches
    [11.0, 14.0]
    """
    return _Batched(cell)


class _Batched(Wrapper):
    def __init__(self, cell: Callable[..., Any]) -> None:
        super().__init__(cell)
        self._traces: dict[tuple[Any, ...], _Traced | None] = {}

    def __set_name__(self, owner: type, name: str) -> None:
        _classes_with_cells.add(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cell, traces = self.function, self._traces
        if modes.trace or not modes.compiles or modes.stand_ins:
            return cell(*args, **kwargs)
        leaves: list[Any] = []
        key: tuple[Any, ...] = modes.recording, modes.precision, _described(args, leaves)
        if kwargs:
            key += _described([kwargs], leaves)
        traced = traces.get(key)
        if traced.guards.failed() if traced else key not in traces:
            if len(traces) >= _MOST_TRACES:
                traces.clear()
            traced = _trace(cell, args, kwargs)
            traces[key] = traced if traced and traced.is_reusable else None
            if traced and traced.has_filled_a_cache:
                del traces[key]  # the next trace will find it full
        return traced.defer(leaves) if traced else cell(*args, **kwargs)


def _described(items: Iterable[Any], leaves: list[Any]) -> tuple[Any, ...]:
    """A key for nested values, whose leaves are added to the list. It is `tree.flatten`, in half the time."""
    key = []
    for x in items:
        kind = type(x)
        if kind is Deferred:
            key.append(x._grad[0].kind)
            leaves.append(x)
        elif kind is tuple:
            key.append(_described(x, leaves))
        elif kind is int or kind is float or kind is Tensor:
            key.append(_kind_of(x))
            leaves.append(x)
        else:
            inner, structure = tree.flatten(x)
            key.append((list, structure, *map(_kind_of, inner)))
            leaves += inner
    return tuple(key)


def _kind_of(x: Any) -> Any:
    """The type of a value that may differ between calls, a key for a setting, or None for what cannot be batched."""
    kind = type(x)
    if kind is int or kind is float:
        return kind if kind is float or -(2**63) <= x < 2**63 else None
    if kind is Deferred:
        return x._grad[0].kind
    if kind is Tensor:
        return None if is_symbolic(x) or is_number(x) else Type(x.shape, x.dtype)
    if (kind is np.ndarray or isinstance(x, np.generic)) and x.dtype in dtypes.SUPPORTED:
        return Type(x.shape, x.dtype)
    if kind is str or kind is bool:
        return x
    is_setting = kind is Variable or isinstance(x, Watched) or any(base in _classes_with_cells for base in kind.__mro__)
    return (id(x),) if is_setting else None


def _result_kind(x: Tensor) -> Kind:
    kind = Type(x.shape, x.dtype)
    return next((number for number in NUMBERS if is_number(x) and NUMBERS[number] == kind), kind)


def _trace(cell: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Traced | None:
    leaves, structure = tree.flatten((args, kwargs))
    kinds = list(map(_kind_of, leaves))
    if None in kinds:
        return None
    try:
        traced = _Traced(cell, leaves, structure, kinds)
    except (TraceError, GradientError, TypeError, IndexError):  # the plain call may yet do, or will raise them itself
        return None
    return traced if traced.can_wait else None


class _Traced:
    """The trace for one kind of call."""

    def __init__(self, cell: Callable[..., Any], leaves: list[Any], structure: Any, kinds: list[Any]) -> None:
        self._places = [i for i, kind in enumerate(kinds) if type(kind) in (Type, type)]
        self._inputs = [kinds[i] for i in self._places]
        self._outputs: list[Kind] = []
        self._settings = [x for i, x in enumerate(leaves) if i not in self._places]  # kept, since their ids are keys
        watch = Watch(cell, self._settings)

        def on_stand_ins(stand_ins: list[Tensor]) -> Any:
            values = [Number(as_number(x), kind) if kind in NUMBERS else x for x, kind in zip(stand_ins, self._inputs)]
            args, kwargs = tree.replaced(structure, leaves, self._places, values)
            result = watch.run(lambda: cell(*args, **kwargs))
            self._outputs = [_result_kind(as_carry(x)) for x in tree.flatten(result)[0]]
            return result

        trained = [type(kinds[i]) is Type and kinds[i].dtype.kind == "f" and modes.recording for i in self._places]
        likes = [tensor(0.0, requires_grad=wants) for wants in trained]
        closure = trace_closure(on_stand_ins, likes, [NUMBERS.get(kind, kind) for kind in self._inputs], "batched")
        body, trace = closure.body, closure.trace
        self._count = len(body.results) - len(closure.written)
        self._carries = body.carries_gradient[: self._count]
        self._gives_tuple = closure.structure == (tuple, None, (tree.LEAF,) * self._count)
        # A call takes its own counter along, so the counters come directly after the arguments.
        self._draws = {
            w: _steps_taken(trace.assigned[w], trace.initial[w]._value) for w in closure.read if w in trace.assigned
        }
        self._weights = [w for w in closure.read if w not in self._draws]
        body.parameters[len(likes) :] = [trace.initial[w] for w in (*self._draws, *self._weights)]
        self._closure, self._stages = closure, dict[Any, Any]()

        only_draws = all(w in trace.streams and self._draws.get(w) is not None for w in closure.written)
        self.can_wait = only_draws and self._count > 0 and not (closure.is_symbolic or watch.misled)
        self.is_reusable = not (watch.unguarded or watch.changed(lasting_only=True) or trace.unrepeatable)
        self.has_filled_a_cache = self.is_reusable and bool(watch.changed())
        reached = tuple({*closure.read, *watch.variables})
        frozen = Guard("which weights are frozen", lambda: [w.trainable for w in reached], operator.eq)
        self.guards = watch.guards([frozen])

    def defer(self, leaves: list[Any]) -> Any:
        agenda = _waiting.agenda()
        if agenda is None or not agenda.is_open:
            agenda = Agenda()
            _waiting.agenda = weakref.ref(agenda)
        group = agenda.latest.get(self)
        if group is None or group.epoch != clock.epoch:
            group = self._group(agenda, group)

        depth, rows = 0, [0]
        for i, table in zip(self._places, group.inputs):
            x = leaves[i]
            if type(x) is Deferred:
                results, row, _, level = x._grad
                if results.table is table:
                    rows.append(row)
                    if level > depth:
                        depth = level
                    continue
                x = x._read()
            rows.append(table.add(x.copy() if type(x) is np.ndarray else x))
        for w, steps in self._draws.items():
            rows.append(group.inputs[-1].add(in_turn(writing(w), _take_counter, w, steps)))

        rows[0], found = depth, []
        for table, with_gradient in zip(group.outputs, self._carries):
            results = table.results() or agenda.results_of(table)
            found.append(Deferred((results, table.rows, with_gradient, depth + 1)))
            rows.append(table.rows)
            table.rows += 1
        group.calls += rows
        return tuple(found) if self._gives_tuple else tree.unflatten(self._closure.structure, found)

    def _group(self, agenda: Agenda, group: Group | None) -> Group:
        """The group for the Variables as they are now: an update must not reach the calls that were made before it."""
        state = [asarray(w) for w in self._weights]
        if group is None or not all(now._value is then._value for now, then in zip(state, group.state)):
            inputs = [agenda.table(kind) for kind in self._inputs + [_COUNTER] * len(self._draws)]
            outputs = [agenda.table(kind) for kind in self._outputs]
            group = agenda.latest[self] = Group(self._closure, self._stages, state, inputs, outputs)
            agenda.groups.append(group)
        group.epoch = clock.epoch
        return group


def _take_counter(stream: Variable, steps: Any) -> np.ndarray:
    counter = stream.numpy()
    stream.store(np.add(counter, steps))
    return counter


def _steps_taken(counter: Value, start: Value) -> Any:
    """How far a call moves a random stream, unless that depends on its data."""
    total = np.uint64(0)
    while counter != start:
        if counter.node.op.name != "add" or counter.node.inputs[1].node.op is not CONSTANT:
            return None
        counter, steps = counter.node.inputs
        total += steps.node.attrs["value"]
    return total
