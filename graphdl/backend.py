"""The interface that backends implement, and their discovery through the `graphdl.backends` entry points."""

from __future__ import annotations

import functools
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .errors import located

if TYPE_CHECKING:
    from .graph import Graph
    from .node import Node
    from .profile import Profile


class Device(NamedTuple):
    """The backends that serve a device by default, and the numbers by which DLPack knows its memory."""

    eager: str
    compiled: str
    dlpack_codes: tuple[int, ...]


DEVICES = {"cpu": Device("numpy", "llvm", (1, 3)), "cuda": Device("cupy", "cupy", (2, 13))}

accelerators: dict[type, Backend] = {}
"""The loaded backends of devices other than the CPU, by their type of array. While it is empty, none is looked for."""


class Program(ABC):
    """A graph made ready to run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @abstractmethod
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Compute the outputs and apply the updates, or raise and change no Variable.

        The inputs are C-ordered and have the graph's types. They stay the caller's: neither write nor keep them.
        Off the CPU, each is a NumPy array or one on the device, in any layout, and the outputs are on the device.
        The outputs become the caller's: never write them again.
        """

    def scan(self, inputs: list[np.ndarray], stepped: Sequence[bool], steps: int) -> list[np.ndarray]:
        """Run once for each item of the leading axis of the `stepped` inputs, and stack the outputs."""
        outputs = self.stacked_outputs(steps)

        def step(i: int) -> None:
            results = self.run([x[i, ...] if moves else x for x, moves in zip(inputs, stepped)])
            for stack, result in zip(outputs, results):
                stack[i] = result

        run_steps(step, steps)
        return outputs

    def stacked_outputs(self, steps: int) -> list[np.ndarray]:
        return [np.empty((steps, *value.shape), value.dtype) for value in self.graph.outputs]


@contextmanager
def uninterrupted() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the end of the block, or for a call of the function that it yields."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    interrupts: list[Any] = []

    def hear() -> None:
        if interrupts and callable(handler):
            handler(*interrupts.pop())

    if callable(handler):
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
    try:
        yield hear
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
    hear()


def run_steps(step: Callable[[int], None], steps: int) -> None:
    """Call `step(0)`, `step(1)`, ... Ctrl-C waits for the end of a step, so that the count reported is exact."""
    done = 0
    try:
        with uninterrupted() as hear:
            while done < steps:
                step(done)
                done += 1
                hear()
    except BaseException as error:
        report_progress(error, done, steps)
        raise


def report_progress(error: BaseException, done: int, steps: int) -> None:
    """Say on an exception how many steps of a `scan` had been applied."""
    error.completed_steps = done  # type: ignore[attr-defined]
    error.add_note(f"{done} of {steps} steps were completed and are kept (error.completed_steps)")


class Backend(ABC):
    """A way to run graphs."""

    kernels: Mapping[str, Callable[..., Any]] = {}
    """For a backend that also runs ops one at a time: each primitive as a function of arrays."""

    device = "cpu"
    array_type: type = np.ndarray

    def upload(self, array: np.ndarray) -> Any:
        """The data of a NumPy array on this backend's device."""
        return array

    def download(self, array: Any) -> np.ndarray:
        """The data of one of its arrays in NumPy."""
        return np.asarray(array)

    def from_dlpack(self, x: Any) -> Any:
        """One of its arrays that shares the memory of another library's."""
        return np.from_dlpack(x)

    @abstractmethod
    def compile(self, graph: Graph) -> Program:
        """Prepare an optimised graph."""

    def profile(self, graph: Graph, inputs: list[np.ndarray], seconds: float) -> Profile:
        """Time each kernel of an optimised graph, for about `seconds` in all. No Variable changes."""
        raise located(NotImplementedError, "this backend has no kernels to time; compile with backend='llvm'")

    def code(self, graph: Graph) -> str:
        """The source that the backend generates for an optimised graph."""
        raise located(NotImplementedError, "this backend generates no code; compile with backend='llvm'")

    def kernels_of(self, graph: Graph) -> tuple[Graph, list[list[Node]]]:
        """For pictures: the graph as the backend runs it, and the groups of its nodes that become one kernel."""
        return graph, []


@functools.cache
def get_backend(name: str) -> Backend:
    """The backend that an installed package registered under `name`."""
    from importlib.metadata import entry_points

    found = entry_points(group="graphdl.backends")
    if not found:
        raise located(ImportError, "no backend is registered: install graphdl first, with `pip install .`")
    if name not in found.names:
        raise located(ValueError, f"unknown backend {name!r}; the installed ones are {', '.join(sorted(found.names))}")
    backend = found[name].load()()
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
