"""Which device a tensor is on, and how it gets to another, or to and from other libraries.

A tensor is either placed on its device, or merely lies there and follows the tensors that it meets, as arrays do.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.blocks import Changed
from ..base.errors import DeviceError, GradientError, TraceError, located
from ..devices.arrays import Presumed, device_of, dlpack_device, moved
from ..devices.discovery import DEVICES, check_device, eager_backend
from ..node import Op
from .context import modes, using
from .flags import PLACED
from .recording import record
from .tape import ALIAS, NUMBERS
from .tensor import Tensor, awaits_gradient, is_placed, is_symbolic, placed

_TRANSFER = Op(ALIAS, rules=[lambda g, out, x: to(g, x.device)])


def device(name: str | None) -> Changed:
    """A block, or a decorated function, whose new tensors, layers and draws are on one device, in this thread.

    Parameters
    ----------
    name : {"cpu", "cuda", None}
        None changes nothing. A device that cannot be had raises DeviceError, and no other takes its place.
    """
    check_device(name)
    if name is not None and modes.trace:
        modes.trace.claim(name, "gd.device")
    return using() if name is None else using(device=str(name))


def default_device() -> str:
    """Where new tensors go in this thread: "cpu", unless a `gd.device` block says otherwise."""
    return modes.device


def meeting_place(name: str, operands: Iterable[Any]) -> str:
    """The device on which op `name` runs."""
    tied, lying = None, "cpu"
    for x in operands:
        if type(x) in NUMBERS:
            continue
        here = device_of(x._value)
        if not is_placed(x):
            lying = lying if here == "cpu" else here
        elif tied is None:
            tied = here
        elif tied != here:
            message = f"{name}: the operands are on different devices, {tied!r} and {here!r}"
            raise located(DeviceError, f"{message}; move one with x.to(device), or a whole module with net.to(device)")
    return tied or lying


def to(x: Tensor, device: str | None) -> Tensor:
    """This value on `device`. Gradients flow back to where it came from."""
    if device is None:
        return x
    check_device(device)
    ties = type(device) is not Presumed
    if modes.trace:
        modes.trace.claim(device, "a tensor sent there")
        x = x._read()
        # The graph has its device now, and takes its constants along.
        return _transferred(x, x._value, ties=False) if is_placed(x) and not is_symbolic(x) else x
    if is_symbolic(x):
        if ties and device != modes.device:
            raise located(TraceError, f"a placeholder has no device; compile its Graph inside gd.device({device!r})")
        return x
    if device_of(x._value) == device and (is_placed(x) or not ties):
        return x
    x = x._read()
    return _transferred(x, moved(x._value, device), ties)


def _transferred(x: Tensor, data: Any, ties: bool) -> Tensor:
    (result,) = record(_TRANSFER, [x], {}, [data])
    result._flags = result._flags | PLACED if ties else result._flags & ~PLACED
    return result


def copy_from_library(x: Any) -> Tensor:
    """A copy of another library's array, on that array's device."""
    if (source := dlpack_device(x)) is None:
        raise located(TypeError, f"from_dlpack: a {type(x).__name__} does not support DLPack; use gd.tensor")
    if modes.trace:
        raise located(TraceError, "another library's array would freeze in traced code; pass it as an argument")
    shared = eager_backend(source).from_dlpack(x)
    return placed(shared.astype(dtypes.supported(shared.dtype), order="C"))


def to_dlpack(
    x: Tensor, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    refuse_sharing(copy)
    if modes.trace or is_symbolic(x):
        x._data("DLPack")  # which refuses, unless it is a constant
    if awaits_gradient(x):
        raise located(GradientError, "DLPack would drop this tensor's gradient; pass x.detach()")
    data = x._read()._value
    own = np.array(data, order="C") if device_of(data) == "cpu" else data.copy()
    return own.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)


def dlpack_device_of(x: Tensor) -> tuple[int, int]:
    data = x._read()._value
    return (DEVICES["cpu"].dlpack_codes[0], 0) if device_of(data) == "cpu" else data.__dlpack_device__()


def refuse_sharing(copy: bool | None) -> None:
    if copy is False:
        raise located(BufferError, "a tensor never changes, so it shares its memory with nothing; drop copy=False")
