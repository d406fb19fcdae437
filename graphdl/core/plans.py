"""Running a whole function of tensors as one step of eager code, by a plan made for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..devices.arrays import device_of
from ..devices.discovery import accelerators
from ..node import Op
from .context import modes
from .dispatch import asarray
from .flags import GRAD, GRADIENT_STATE, INHERITED, SYMBOLIC, TRACKED, WEAK
from .recording import record
from .tape import Record
from .tensor import Tensor
from .variable import Variable

_MOST_PLANS = 512
_SETTINGS = frozenset({int, float, bool, str, type(None), EllipsisType, *(type(np.dtype(code)) for code in "?BilILfd")})
_NO_ATTRS: dict[str, Any] = {}


class Plan(NamedTuple):
    """How to run a function on the arrays of its tensor arguments."""

    op: Op  # what the tape shows. Its rules serve derivatives of higher order
    run: Callable[..., tuple[Any, Any]]  # gives the result, and a function from its cotangent to those of the arrays


Planner = Callable[[list[Any], tuple[str, ...]], Plan | None]
"""From the arguments of a call, of which the last have these names, to a plan if there can be one."""


def planned(function: Callable[..., Tensor], make_plan: Planner) -> Callable[..., Tensor]:
    """`function`, run by a plan wherever its arguments are tensors with data on the CPU, or simple settings."""
    plans: dict[tuple[Any, ...], Plan | None] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        if modes.trace or not modes.compiles:
            return function(*args, **kwargs)
        gradient = GRAD if modes.recording else 0
        key: list[Any] = [modes.precision, *kwargs]
        inputs, arrays, flags = [], [], 0
        for x in (*args, *kwargs.values()) if kwargs else args:
            kind = type(x)
            if kind is not Tensor:
                if kind in _SETTINGS or (kind is tuple and all(type(item) is int for item in x)):
                    key += x or repr(x), kind  # 0.0 equals -0.0
                    continue
                if not (kind is Variable or (kind is np.ndarray and x.dtype in dtypes.SUPPORTED)):
                    return function(*args, **kwargs)
                x = x._read() if kind is Variable else asarray(x)
            array = x._value
            inputs.append(x)
            arrays.append(array)
            flags |= x._flags
            key += array.shape, array.dtype, x._flags & gradient
        if flags & (SYMBOLIC | WEAK) or not inputs or (accelerators and not _on_the_cpu(arrays)):
            return function(*args, **kwargs)

        signature = tuple(key)
        try:
            plan = plans[signature]
        except KeyError:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[signature] = make_plan(_with_tensors([*args, *kwargs.values()], inputs), tuple(kwargs))
        if plan is not None:
            try:
                result, pullback = modes.run_kernel(plan.run, *arrays)
            except (ValueError, IndexError):
                pass  # the ops themselves raise it again, with the right line
            else:
                return shortcut_result(plan.op, inputs, flags, result, pullback)
        return function(*args, **kwargs)

    return call


def shortcut_result(
    op: Op, inputs: list[Tensor], flags: int | None, result: Any, pullback: Any, attrs: dict[str, Any] = _NO_ATTRS
) -> Tensor:
    """`result` as a tensor that `op` made. `flags` are those of all the inputs, or with None of the only one."""
    flags = inputs[0]._flags if flags is None else flags
    if not flags & TRACKED:
        return Tensor(result, flags)
    if flags & GRADIENT_STATE == GRAD and pullback and modes.recording:
        entry = Record(op, inputs, attrs, (result,), flags)
        entry.pullback = pullback
        return Tensor(result, flags & (INHERITED | GRAD), entry)
    return record(op, inputs, attrs, (result,), [bool(pullback)])[0]


def has_plain_data(x: Any) -> bool:
    """Whether `x` is a tensor that a shortcut can take."""
    if type(x) is not Tensor or x._flags & (SYMBOLIC | WEAK) or modes.trace or not modes.compiles:
        return False
    return not accelerators or _on_the_cpu([x._value])


def _on_the_cpu(arrays: list[Any]) -> bool:
    return modes.device == "cpu" and all(device_of(x) == "cpu" for x in arrays)


def _with_tensors(arguments: list[Any], inputs: list[Tensor]) -> list[Any]:
    remaining = iter(inputs)
    return [next(remaining) if isinstance(x, Tensor | np.ndarray) else x for x in arguments]
