"""Where arrays live. The engine knows a device only through the backend that serves it.

A tensor is either placed on its device, or merely lies there and follows the tensors that it meets, as arrays do.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .backend import DEVICES, accelerators, check_device, eager_backend, get_backend
from .errors import DeviceError, located
from .state import modes, using
from .tape import NUMBERS, PLACED


class Presumed(str):
    """The device of a tensor that is not placed. Whatever is sent there is not placed either."""


@contextmanager
def device(name: str | None) -> Iterator[None]:
    """A block whose new tensors, layers and draws are on device `name`, in this thread. None changes nothing."""
    check_device(name)
    if name is not None and modes.trace:
        modes.trace.claim(name, "gd.device")
    with using(device=modes.device if name is None else str(name)):
        yield


def default_device() -> str:
    """Where new tensors go in this thread."""
    return modes.device


def device_of(array: Any) -> str:
    backend = accelerators.get(type(array))
    return backend.device if backend else "cpu"


def moved(array: Any, device: str) -> Any:
    """`array` itself if it is on `device`, else a copy there. Axes that are only broadcast do not travel."""
    if device_of(array) == device:
        return array
    source, target = eager_backend(device_of(array)), eager_backend(device)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    copy = target.upload(source.download(core))
    return copy if copy.shape == array.shape else target.kernels["broadcast_to"](copy, array.shape)


def for_program(array: Any, device: str) -> Any:
    """A tensor's data as an input of a program that runs on `device`."""
    return array if device_of(array) == device != "cpu" else np.asarray(moved(array, "cpu"), order="C")


def meeting_place(name: str, operands: Iterable[Any]) -> str:
    """The device on which op `name` runs."""
    placed, lying = None, "cpu"
    for x in operands:
        if type(x) in NUMBERS:
            continue
        here = device_of(x._value)
        if not x._flags & PLACED:
            lying = lying if here == "cpu" else here
        elif placed is None:
            placed = here
        elif placed != here:
            message = f"{name}: the operands are on different devices, {placed!r} and {here!r}"
            raise located(DeviceError, f"{message}; move one with x.to(device), or a whole module with net.to(device)")
    return placed or lying


def claim(devices: dict[str, str], device: str, what: str) -> None:
    """Note in `devices` that `what` ties a graph to `device`."""
    if type(device) is Presumed:
        return
    for other, cause in devices.items():
        if other != device:
            message = f"a graph runs on one device, but {cause} is on {other!r} and {what} on {device!r}"
            raise located(DeviceError, f"{message}; move tensors and modules with .to(device), outside compiled code")
    devices.setdefault(device, what)


def claims_of(variables: Iterable[Any]) -> dict[str, str]:
    devices: dict[str, str] = {}
    for w in variables:
        claim(devices, w.device, "a Variable")
    return devices


def backend_for(devices: dict[str, str], name: str | None) -> str:
    """The backend that compiles a graph with these claims: the one named, if that fits, or the device's own."""
    if name:
        claim(devices, get_backend(name).device, f"backend {name!r}")
    return name or DEVICES[next(iter(devices), modes.device)].compiled


def dlpack_device(x: Any) -> str | None:
    """The device of another library's array, if it says."""
    if not hasattr(type(x), "__dlpack_device__"):
        return None
    code = x.__dlpack_device__()[0]
    for name, kind in DEVICES.items():
        if code in kind.dlpack_codes:
            return name
    raise located(DeviceError, f"this {type(x).__name__} is on a device that graphdl lacks; move it to the CPU")
