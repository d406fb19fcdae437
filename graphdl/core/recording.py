"""Putting results on the tape, and finding them there again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..base.errors import GradientError, located
from ..node import Op, Value
from .context import modes
from .flags import GRAD, GRADIENT_STATE, INHERITED, PLACED, SPENT, STATEFUL, SYMBOLIC
from .lifting import history, placeholders_exist
from .tape import ALIAS, REFUSAL, Record, refusal
from .tensor import Tensor

Slot = Any
"""The key under which the cotangents of one tensor are summed: its place on the tape, its Variable, or itself."""

_IDENTITY = Op(ALIAS, rules=[lambda g, out, x: g])


def record(
    op: Op, inputs: Sequence[Any], attrs: dict[str, Any], results: Sequence[Any], carries: Sequence[bool] | None = None
) -> list[Tensor]:
    """The results of `op` as tensors. `carries` says which can carry a gradient; by default the floats."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    flags = 0
    for x in tensors:
        flags |= x._flags
    if carries is None:
        carries = [result.dtype.kind == "f" for result in results]

    origin: Record | None = None
    gradient = 0
    if flags & GRAD and modes.recording and op.is_differentiable and any(carries):
        # If no gradient can come of it anyway, `total += step(x)` need not grow a tape.
        origin = _latest_refusal(tensors, flags)
        gradient = GRAD | SPENT if origin else GRAD
        origin = origin or Record(op, inputs, attrs, results, flags)
    elif flags & STATEFUL and not flags & SYMBOLIC:
        origin = history(op, inputs, tensors, attrs, results)
    return [
        Tensor(result, _inherited(flags, result) | (gradient if carry else 0), origin, position)
        for position, (result, carry) in enumerate(zip(results, carries))
    ]


def _latest_refusal(tensors: list[Tensor], flags: int) -> Record | None:
    """The newest origin among `tensors`, if every gradient that they carry would be refused."""
    if not flags & SPENT or flags & STATEFUL or any(x._flags & GRADIENT_STATE == GRAD for x in tensors):
        return None
    origins = [x._origin for x in tensors if x._flags & SPENT and type(x._origin) is Record]
    return max(origins, key=lambda origin: origin.serial)


def _inherited(flags: int, result: Any) -> int:
    return flags & (STATEFUL | PLACED) | (SYMBOLIC if type(result) is Value else 0)


def result_of(entry: Record, position: int = 0) -> Tensor:
    """A result of `entry` as a tensor again, so that a rule which uses it can itself be differentiated."""
    result = entry.results[position]
    gradient = GRAD if result.dtype.kind == "f" else 0
    return Tensor(result, _inherited(entry.flags, result) | gradient, entry, position)


def carries_gradient(operand: Any) -> bool:
    """Whether a record's operand, which may be a Python number, carries a gradient."""
    return type(operand) is Tensor and bool(operand._flags & GRAD)


def slot(x: Tensor) -> Slot:
    origin = x._origin
    if origin is None:
        return x
    return (origin, x._position) if x._position else origin


def gradient_slots(entry: Record) -> list[Slot]:
    """The slot of each input that carries a gradient, and None for the others."""
    slots: list[Slot] = []
    for x in entry.inputs:
        if type(x) is not Tensor or not x._flags & GRAD:
            slots.append(None)
        elif x._origin is None:
            slots.append(x)
        else:
            slots.append((x._origin, x._position) if x._position else x._origin)
    return slots


def kind_of(entry: Record) -> tuple[tuple[Any, ...], list[Any]]:
    """All about `entry` that its rules can tell without looking at data, and the arrays of its inputs."""
    kind = [entry.op, *entry.attrs.values()]
    arrays = []
    for x in entry.inputs:
        if type(x) is Tensor:
            array = x._value
            arrays.append(array)
            kind += array.shape, array.dtype, x._flags & GRAD
        else:
            kind += x or repr(x), type(x)  # 0.0 equals -0.0
    return tuple(kind), arrays


def beside(x: Tensor, array: Any) -> Tensor:
    """`array`, which was computed from the data of `x`, as a tensor with no gradient."""
    return Tensor(array, x._flags & INHERITED)


def result_slots(entry: Record) -> list[Slot]:
    if len(entry.results) < 2:
        return [entry]
    return [entry, *[(entry, position) for position in range(1, len(entry.results))]]


def fresh_source(x: Tensor) -> Tensor:
    """`x` with a gradient and a slot of its own, so that nested derivatives cannot confuse their variables."""
    return Tensor(x._value, x._flags & INHERITED | GRAD, Record(_IDENTITY, [x], {}, [x._value], x._flags))


def walked_origins(x: Tensor) -> list[Record] | None:
    """The newest records behind `x` that a backward pass has been through, if all of its gradient would meet one."""
    pending, seen, walked = [x], set(), []
    while pending:
        origin = pending.pop()._origin
        if type(origin) is not Record:
            return None
        if origin.is_walked:
            walked.append(origin)
        elif origin not in seen:
            seen.add(origin)
            pending += filter(carries_gradient, origin.inputs)
    return walked


def check_passable(entry: Record, outputs: Iterable[Tensor]) -> None:
    """Refuse a backward pass from `outputs` that cannot be right beyond `entry`."""
    if entry.op is REFUSAL:
        raise located(GradientError, entry.attrs["reason"])
    if entry.is_converted and not any(x._origin is entry for x in outputs):
        raise located(
            GradientError,
            "this loss shares a value with an earlier one, and float() or `math` has been used on that value, so part "
            "of its gradient may be lost; use gd functions on it, or .item() if it is only for a record",
        )


def frozen(x: Tensor) -> Tensor:
    """`x` with no gradient. Unlike a detached tensor, it still follows its Variables into a `Graph`."""
    return Tensor(x._value, x._flags & ~GRADIENT_STATE, x._origin, x._position)


def program_result(array: Any, refused_because: str | None, read_variables: bool = False) -> Tensor:
    """What a program gave, as a tensor that is not on the tape. If it would carry a gradient, say why it cannot."""
    if refused_because:
        return Tensor(array, GRAD | SPENT | PLACED, refusal(refused_because))
    if read_variables and placeholders_exist():
        return Tensor(array, STATEFUL | PLACED)  # a Graph must not take it for a constant
    return Tensor(array, PLACED)
