"""The interface that backends implement, and their discovery through the `graphdl.backends` entry points."""

from __future__ import annotations

import functools
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import located

if TYPE_CHECKING:
    from .graph import Graph
    from .node import Node
    from .profile import Profile

EAGER_BACKEND, COMPILED_BACKEND = "numpy", "llvm"


class Program(ABC):
    """A graph made ready to run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @abstractmethod
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Compute the outputs and apply the updates, or raise and change no Variable.

        The inputs are C-ordered and have the graph's types. They stay the caller's: neither write nor keep them.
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


def run_steps(step: Callable[[int], None], steps: int) -> None:
    """Call `step(0)`, `step(1)`, ... Ctrl-C waits for the end of a step, so that the count reported is exact."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    interrupts: list[Any] = []
    done = 0
    if callable(handler):
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
    try:
        while done < steps:
            step(done)
            done += 1
            if interrupts and callable(handler):
                handler(*interrupts.pop())
    except BaseException as error:
        report_progress(error, done, steps)
        raise
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)


def report_progress(error: BaseException, done: int, steps: int) -> None:
    """Say on an exception how many steps of a `scan` had been applied."""
    error.completed_steps = done  # type: ignore[attr-defined]
    error.add_note(f"{done} of {steps} steps were completed and are kept (error.completed_steps)")


class Backend(ABC):
    """A way to run graphs."""

    kernels: Mapping[str, Callable[..., Any]] = {}
    """For a backend that also runs ops one at a time: each primitive as a function of arrays."""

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
    return found[name].load()()


def check_device(device: str | None) -> None:
    """Refuse a device that no backend serves, rather than fall back to another."""
    if device not in (None, "cpu"):
        raise located(ValueError, f"no backend serves device {device!r}; the only device is 'cpu'")
