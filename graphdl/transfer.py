"""Tensors from one device to another, and from and to other libraries through DLPack."""

from typing import Any

import numpy as np

from . import dtypes
from .backend import check_device, eager_backend
from .devices import Presumed, device_of, dlpack_device, moved
from .errors import GradientError, TraceError, located
from .node import Op
from .operators import FUNCTIONS
from .state import modes
from .tape import ALIAS, GRAD, PLACED, SPENT, SYMBOLIC
from .tensor import Tensor, record, tensor

_TRANSFER = Op(ALIAS, rules=[lambda g, out, x: to(g, x.device)])


def to(x: Tensor, device: str | None) -> Tensor:
    if device is None:
        return x
    check_device(device)
    placed = 0 if type(device) is Presumed else PLACED
    if modes.trace:
        modes.trace.claim(device, "a tensor sent there")
        x = x._read()
        # The graph has its device now, and takes its constants along.
        return x if x._flags & (SYMBOLIC | PLACED) != PLACED else _as(x, x._value, 0)
    if x._flags & SYMBOLIC:
        if placed and device != modes.device:
            raise located(TraceError, f"a placeholder has no device; compile its Graph inside gd.device({device!r})")
        return x
    if device_of(x._value) == device and x._flags & PLACED >= placed:
        return x
    x = x._read()
    return _as(x, moved(x._value, device), placed)


def _as(x: Tensor, data: Any, placed: int) -> Tensor:
    (result,) = record(_TRANSFER, [x], {}, [data])
    result._flags = result._flags & ~PLACED | placed
    return result


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that holds a copy of another library's array, on that array's device unless `device` says otherwise."""
    _refuse_sharing(copy)
    if isinstance(x, Tensor):
        return tensor(x, device=device)
    if (source := dlpack_device(x)) is None:
        raise located(TypeError, f"from_dlpack: a {type(x).__name__} does not support DLPack; use gd.tensor")
    if modes.trace:
        raise located(TraceError, "another library's array would freeze in traced code; pass it as an argument")
    shared = eager_backend(source).from_dlpack(x)
    return to(Tensor(shared.astype(dtypes.supported(shared.dtype), order="C"), PLACED), device)


def to_dlpack(x: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    _refuse_sharing(copy)
    if modes.trace or x._flags & SYMBOLIC:
        x._data("DLPack")  # which refuses, unless it is a constant
    if x._flags & (GRAD | SPENT) == GRAD and modes.recording:
        raise located(GradientError, "DLPack would drop this tensor's gradient; pass x.detach()")
    data = x._read()._value
    return (np.array(data, order="C") if device_of(data) == "cpu" else data.copy()).__dlpack__(**options)


def _refuse_sharing(copy: bool | None) -> None:
    if copy is False:
        raise located(BufferError, "a tensor never changes, so it shares its memory with nothing; drop copy=False")


FUNCTIONS.update(to=to, from_dlpack=from_dlpack, to_dlpack=to_dlpack)
