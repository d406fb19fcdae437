"""Finding backends, through the `graphdl.backends` entry points. The engine imports none of them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.errors import located
from ..ir.graph import Graph
from ..ir.rewrites import optimize
from .interface import Backend


class Device(NamedTuple):
    """The backends that serve a device by default, and the numbers by which DLPack knows its memory."""

    eager: str
    compiled: str
    dlpack_codes: tuple[int, ...]


DEVICES = {"cpu": Device("numpy", "llvm", (1, 3)), "cuda": Device("cupy", "cupy", (2, 13))}

accelerators: dict[type, Backend] = {}
"""The loaded backends of devices other than the CPU, by their type of array. While it is empty, none is looked for."""


_BUNDLED = {"numpy": "NumpyBackend", "llvm": "LLVMBackend"}  # searching the entry points takes 40 ms or more


def _backend_class(name: str) -> Callable[[], Backend]:
    if name in _BUNDLED:
        return getattr(importlib.import_module(f"graphdl.backends.{name}"), _BUNDLED[name])
    from importlib.metadata import entry_points

    found = entry_points(group="graphdl.backends")
    if name not in found.names:
        installed = ", ".join(sorted({*found.names, *_BUNDLED}))
        raise located(ValueError, f"unknown backend {name!r}; the installed ones are {installed}")
    return found[name].load()


@functools.cache
def get_backend(name: str) -> Backend:
    """The backend that an installed package registered under `name`."""
    backend = _backend_class(name)()
    if backend.device != "cpu" and backend.kernels:
        accelerators[backend.array_type] = backend
    return backend


def eager_backend(device: str) -> Backend:
    """Refuses a device that cannot be had, rather than fall back to another."""
    if not isinstance(device, str) or device not in DEVICES:
        advice = "; CUDA_VISIBLE_DEVICES chooses among GPUs" if str(device).startswith("cuda") else ""
        raise located(ValueError, f"unknown device {device!r}; there are {' and '.join(map(repr, DEVICES))}{advice}")
    return get_backend(DEVICES[device].eager)


def check_device(device: str | None) -> None:
    if device is not None and device != "cpu":
        eager_backend(device)


class _CpuKernels(dict[str, Callable[..., Any]]):
    """Found at their first use, so that importing the engine loads no backend."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        return self.setdefault(name, eager_backend("cpu").kernels[name])


cpu_kernels = _CpuKernels()
"""Each primitive as a function of NumPy arrays."""


def optimized(graph: Graph) -> Graph:
    """`graph` after the rewrites, with its constants folded by the reference backend."""
    return optimize(graph, cpu_kernels)
