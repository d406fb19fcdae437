"""A graph runs on one device. Whatever ties it there makes a claim, so that a clash can name both sides."""

from collections.abc import Iterable

from ..base.errors import DeviceError, located
from ..ir.graph import Storage
from .arrays import Presumed
from .discovery import DEVICES, get_backend


def claim(devices: dict[str, str], device: str, what: str) -> None:
    """Note in `devices` that `what` ties a graph to `device`."""
    if type(device) is Presumed:
        return
    for other, cause in devices.items():
        if other != device:
            message = f"a graph runs on one device, but {cause} is on {other!r} and {what} on {device!r}"
            raise located(DeviceError, f"{message}; move tensors and modules with .to(device), outside compiled code")
    devices.setdefault(device, what)


def claims_of(variables: Iterable[Storage]) -> dict[str, str]:
    devices: dict[str, str] = {}
    for w in variables:
        claim(devices, w.device, "a Variable")
    return devices


def backend_for(devices: dict[str, str], name: str | None, default_device: str) -> str:
    """The backend that compiles a graph with these claims: the one named, if that fits, or the device's own."""
    if name:
        claim(devices, get_backend(name).device, f"backend {name!r}")
    return name or DEVICES[next(iter(devices), default_device)].compiled
