"""From tensors to the values of a static graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import TraceError, located
from ..devices.arrays import device_of, moved
from ..node import VARIABLE, Node, Op, Shape, Value, broadcast, cast, constant, leaf, make, make_node
from .context import modes
from .flags import PLACED, STATEFUL, SYMBOLIC, WEAK
from .tape import ALIAS, NUMBERS, Record
from .tensor import Tensor, symbolic

_HISTORY_LIMIT = 32
_live_placeholders: set[int] = set()


def track_placeholder(x: Tensor) -> None:
    _live_placeholders.add(id(x))
    weakref.finalize(x, _live_placeholders.discard, id(x))


def placeholders_exist() -> bool:
    """Whether somebody may be writing a `Graph`. Then eager ops and draws remember how they came from Variables."""
    return bool(_live_placeholders)


def history(op: Op, inputs: Sequence[Any], tensors: list[Tensor], attrs: dict, results: Sequence) -> Record | None:
    """A record that serves no gradient, kept so that `0.9 * momentum` can still become part of a `Graph`.

    It holds its operands in memory, so it is kept only when that use is likely, and never in a long chain.
    """
    of_plain_state = all(x._flags & ~PLACED == STATEFUL for x in tensors)
    if not (of_plain_state or placeholders_exist()):
        return None
    entry = Record(op, inputs, attrs, results)
    entry.depth = 1 + max(getattr(x._origin, "depth", 0) for x in tensors)
    return entry if entry.depth <= _HISTORY_LIMIT else None


def _follows_variables(x: Tensor) -> bool:
    """Whether `x` has data, yet stands for an expression of Variables. Compiled code takes the data, as eager code."""
    return x._flags & (SYMBOLIC | STATEFUL) == STATEFUL and not (modes.trace and modes.trace.compiling)


def lift(x: Tensor) -> Value:
    """`x`, which is no Variable, as a value. An eager expression of Variables is replayed, so that none freezes."""
    if _follows_variables(x):
        stack, pending = [x], set()
        while stack:
            entry = stack.pop()._origin
            if type(entry) is Record and entry.lifted is None and entry not in pending:
                pending.add(entry)
                stack.extend(y for y in entry.inputs if type(y) not in NUMBERS and y._flags & STATEFUL)
        for entry in sorted(pending, key=lambda entry: entry.serial):
            if entry.op.name == ALIAS:
                entry.lifted = [_lifted(entry.inputs[-1])]
            elif entry.op.expand:
                entry.lifted = [lift(entry.op.expand(*(symbolic(_lifted(x)) for x in entry.inputs), **entry.attrs))]
            elif entry.op.infer:
                entry.lifted = add_node(entry.op, entry.inputs, entry.attrs, _lifted).outputs
    return _lifted(x)


def value_of(x: Tensor) -> Value:
    """`x`, which may be a Variable, as a value of a static graph."""
    return lift(x._read())


def _lifted(x: Tensor) -> Value:
    if x._flags & SYMBOLIC:
        return x._value
    if not _follows_variables(x):
        if modes.trace and (x._flags & PLACED or device_of(x._value) != "cpu"):
            modes.trace.claim(device_of(x._value), "a tensor")
        return constant(moved(x._value, "cpu"))
    origin = x._origin
    if origin is not None and not isinstance(origin, Record):
        return leaf(VARIABLE, x.shape, x.dtype, variable=origin)
    if origin is None or origin.lifted is None:
        raise located(
            TraceError,
            "this tensor was computed from a Variable and no longer knows how, so a Graph would freeze it; "
            "create the placeholders before it, use gd.compile, or call .detach() if a fixed value is meant",
        )
    return origin.lifted[x._position]


def stand_in(x: Tensor) -> Value:
    """A value with the type of `x`, good only for running a shape rule."""
    return leaf(VARIABLE, x.shape, x.dtype)


def add_node(op: Op, inputs: Sequence[Any], attrs: dict[str, Any], convert: Callable[[Tensor], Value] = lift) -> Node:
    """The node for `op`, with the casts and broadcasts that NumPy leaves implicit."""
    values = [x if type(x) in NUMBERS else convert(x) for x in inputs]
    try:
        if op.signature:
            signature = op.signature(*map(_promotion_kind, inputs), **attrs)
            for x, value, dtype in zip(inputs, values, signature):
                if _is_weak_int(x) and dtype.kind in "iu" and dtype != x.dtype and convert is not stand_in:
                    _check_fits(value, dtype)
            shape = _broadcast_shape([x.shape for x in values if type(x) is Value])
            values = [
                broadcast(cast(value, dtype) if type(value) is Value else constant(value, dtype), shape)
                for value, dtype in zip(values, signature)
            ]
        node = make_node(op.name, *values, **attrs)
    except (ValueError, TypeError, OverflowError) as error:
        raise located(type(error), f"{op.name}: {error}") from None
    if modes.trace and convert is not stand_in:
        modes.trace.note(node)
    return node


def _broadcast_shape(shapes: list[Shape]) -> Shape:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"shapes {' and '.join(map(str, shapes))} do not broadcast; counted from the last axis, sizes must be "
            "equal or 1, so reshape an operand or add an axis with x[:, None]"
        ) from None


def _is_weak_int(x: Any) -> bool:
    return type(x) not in NUMBERS and bool(x._flags & WEAK) and x.dtype.kind == "i"


def _check_fits(value: Value, dtype: np.dtype) -> None:
    """NumPy refuses a Python int that the other operand's dtype cannot hold, where a cast would wrap it round."""
    limits = np.iinfo(dtype)
    low, high = (constant(bound, dtypes.int64) for bound in (limits.min, min(limits.max, 2**63 - 1)))
    fits = make("equal", make("minimum", make("maximum", value, low), high), value)
    if modes.trace:
        modes.trace.note(make_node("check", fits, message=f"a Python integer is out of bounds for {dtype}"))


def _promotion_kind(x: Any) -> Any:
    if type(x) in NUMBERS:
        return dtypes.bool_ if type(x) is bool else type(x)
    if _is_weak_int(x):
        return int
    return float if x._flags & WEAK and x.dtype.kind == "f" else x.dtype
