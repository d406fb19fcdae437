"""Arrays on devices. The engine knows a device only through the backend that serves it."""

from typing import Any

import numpy as np

from ..base.errors import DeviceError, located
from ..node import without_repeats
from .discovery import DEVICES, accelerators, eager_backend


class Presumed(str):
    """The device of a tensor that is not placed. Whatever is sent there is not placed either."""


def device_of(array: Any) -> str:
    backend = accelerators.get(type(array))
    return backend.device if backend else "cpu"


def moved(array: Any, device: str) -> Any:
    """`array` itself if it is on `device`, else a copy there. Axes that are only broadcast do not travel."""
    if device_of(array) == device:
        return array
    source, target = eager_backend(device_of(array)), eager_backend(device)
    copy = target.upload(source.download(without_repeats(array)))
    return copy if copy.shape == array.shape else target.kernels["broadcast_to"](copy, array.shape)


def for_program(array: Any, device: str) -> Any:
    """A tensor's data as an input of a program that runs on `device`."""
    return array if device_of(array) == device != "cpu" else np.asarray(moved(array, "cpu"), order="C")


def dlpack_device(x: Any) -> str | None:
    """The device of another library's array, if it says."""
    if not hasattr(type(x), "__dlpack_device__"):
        return None
    code = x.__dlpack_device__()[0]
    for name, kind in DEVICES.items():
        if code in kind.dlpack_codes:
            return name
    raise located(DeviceError, f"this {type(x).__name__} is on a device that graphdl lacks; move it to the CPU")
