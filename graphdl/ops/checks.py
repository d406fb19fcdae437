"""Ops that raise, in compiled code too, before any state changes."""

from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, apply, asarray, is_symbolic, modes, symbolic, value_of
from ..node import Value, ancestors, is_placeholder
from .elementwise import declare_elementwise


def _range_signature(kind: Any, **attrs: Any) -> list[np.dtype]:
    if np.dtype(kind).kind not in "iu":
        raise TypeError(f"{attrs['what']} must be an integer, not {np.dtype(kind)}; convert with gd.astype")
    return [np.dtype(kind), dtypes.int64]


_CHECK = declare_elementwise("check", lambda kind, **attrs: [dtypes.bool_] * 2, may_fail=True, own_message=True)
_CHECK_RANGE = declare_elementwise("check_range", _range_signature, may_fail=True, own_message=True)


def check(condition: Operand, message: str) -> None:
    """Raise `ValueError(message)` unless every element of `condition` is true.

    Unlike `assert`, this works on traced values: a compiled function runs it at every call, before any Variable
    changes.
    """
    require(condition, message=str(message))


def require(condition: Operand, **attrs: Any) -> None:
    """`check`, with a `message` and perhaps an `error` to raise in place of ValueError."""
    condition = asarray(condition)
    if modes.trace and modes.trace.parent:  # a branch or a loop's body may not run, whatever is known now
        condition = symbolic(value_of(condition))
    passed = apply(_CHECK, condition, **attrs)
    if is_symbolic(passed) and not modes.trace:
        keep_check(value_of(passed))


def check_argument(holds: bool | Tensor, message: str, value: Any) -> None:
    """`check` for an argument that may be a number or a tensor. A number is refused at once, and named."""
    if isinstance(holds, Tensor):
        check(holds, message)
    elif not holds:
        raise located(ValueError, f"{message}, not {value}")


def keep_check(value: Value) -> None:
    """No trace collects it, so it waits on its placeholders for a Graph that has them all as inputs."""
    for node in ancestors([value]):
        if is_placeholder(node):
            node.attrs["waiting_checks"].append(value)


def stored_as(values: Operand, dtype: Any, caller: str) -> Tensor:
    """`values` in `dtype`. Unlike a cast, it raises ValueError for floats that an integer dtype cannot hold."""
    if dtype is None or type(values) is int or (dtype := dtypes.supported(dtype)).kind not in "iu":
        return asarray(values, dtype)
    below, above = np.iinfo(dtype).min - 1.0, np.iinfo(dtype).max + 1.0
    message = f"{caller}: {dtype} cannot hold NaN, infinity or a number beyond its range; use a float dtype"
    if type(values) is float:
        if not below < values < above:
            raise located(ValueError, message)
    elif (given := asarray(values)).dtype.kind == "f":
        given = asarray(given, dtypes.float64)
        check((given > below) & (given < above), message)
    return asarray(values, dtype)


def check_range(indices: Operand, size: int, *, wrap: bool = False, what: str = "index") -> Tensor:
    """`indices` as int64, or an IndexError unless they lie in [0, size). Like `check`, it works on traced values.

    With `wrap`, negative indices count from the end. `what` is the word for an index in the error's message.
    """
    return apply(_CHECK_RANGE, asarray(indices), size=size, wrap=wrap, what=what)
