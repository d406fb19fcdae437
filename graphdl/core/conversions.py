"""What a tensor tells Python: its number, text, hash and copies. An answer is right, or it is refused."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np

from ..base.display import is_being_shown, is_percent_formatting
from ..base.errors import GradientError, TraceError, located
from ..devices.arrays import moved
from ..node import Type
from .context import modes
from .flags import GRAD, GRADIENT_STATE, PLACED
from .recording import walked_origins
from .tensor import Tensor, awaits_gradient, has_data, is_symbolic

_STATIC = "list the argument in static="


def _bool(x: Tensor) -> bool:
    return bool(
        x._only("a Python branch (if, while, and, or)", f"use gd.where, gd.cond or gd.while_loop, or {_STATIC}")
    )


def _int(x: Tensor) -> int:
    return int(x._only("int()", f"convert with gd.astype, or {_STATIC}").item())


def _round(x: Tensor, digits: int | None = None) -> Any:
    return round(x._only("round()").item(), digits)


def _index(x: Tensor) -> int:
    cure = f"index a tensor and not a list, loop with gd.scan, or pass a Python int, or {_STATIC}"
    return x._data("use as a Python integer", cure).__index__()


def _float(x: Tensor) -> float:
    data = x._only("float() or a function of `math`")
    caller = sys._getframe(1)
    if awaits_gradient(x) and not (is_percent_formatting(caller) or is_being_shown(caller)):
        walked = walked_origins(x) if modes.differentiating is None else None
        if walked is None:
            raise located(
                GradientError,
                "float(), `math` or a setting that takes a plain number would drop this tensor's gradient; "
                "use gd functions to keep it, or .item() if it is not wanted",
            )
        for entry in walked:
            entry.is_converted = True
    return float(data.item())


def _array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    cure = "use gd functions, and to index an array make it a tensor first, as in gd.asarray(data)[i]"
    data = x._data("conversion to a NumPy array", cure)
    if awaits_gradient(x):
        raise located(GradientError, "NumPy would drop this tensor's gradient; use gd functions, or .numpy()")
    return np.array(data, dtype)


def _hash(x: Tensor) -> int:
    """A plain number hashes as that number, so that `epoch in {3, 5}` is right. Any other tensor is itself alone."""
    if x._flags & GRAD or x._value.shape or (is_symbolic(x) and not modes.trace):
        return object.__hash__(x)
    number = x._data("a lookup in a set or dict", f"compare with == and |, index a tensor, or {_STATIC}").item()
    return hash(number) if number == number else object.__hash__(x)


def is_our_own(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("graphdl.")


def formatted(x: Tensor, spec: str, caller: FrameType) -> str:
    if spec and (has_data(x) or not is_being_shown(caller)):
        return format(x._only("formatting", "return the tensor, and print it outside").item(), spec)
    return text_of(x, caller)


def text_of(x: Tensor, caller: FrameType) -> str:
    name = type(x).__name__
    if has_data(x):
        text = np.array2string(x.numpy(), separator=", ", prefix=f"{name}(")
        gradient = ", requires_grad=True" if x.requires_grad else ""
        return f"{name}({text}, dtype={x.dtype}{gradient})"
    if modes.trace and not is_our_own(caller):
        # Making the error tells the trace, unless the text is only shown. Raising it would break debuggers.
        located(TraceError, f"the text of a traced value does not hold its data; only print it, or {_STATIC}")
    return f"{name}(traced {Type(x.shape, x.dtype)})"


def _deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    """A tensor never changes, so it is its own copy, with its gradient. Only a leaf has state: its `.grad`."""
    is_own_leaf = x.requires_grad and x._origin is None and not is_symbolic(x)
    return Tensor(x._value, x._flags) if is_own_leaf else x


def _reduce(x: Tensor) -> tuple[Any, ...]:
    if modes.differentiating is not None and awaits_gradient(x):
        raise located(GradientError, "pickling would drop this tensor's gradient; pickle x.detach()")
    flags = x._flags & PLACED
    if x._flags & GRADIENT_STATE == GRAD:
        flags |= GRAD
    return _unpickled, (x.numpy(), flags, str(x.device))


def _unpickled(data: np.ndarray, flags: int, device: str) -> Tensor:
    return Tensor(moved(data, device), flags)


MEMBERS = {
    "__bool__": _bool,
    "__int__": _int,
    "__round__": _round,
    "__index__": _index,
    "__float__": _float,
    "__array__": _array,
    "__hash__": _hash,
    "__format__": lambda x, spec: formatted(x, spec, sys._getframe(1)),
    "__repr__": lambda x: text_of(x, sys._getframe(1)),
    "__copy__": lambda x: x,
    "__deepcopy__": _deepcopy,
    "__reduce__": _reduce,
}
