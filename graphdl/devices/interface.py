"""The interface that backends implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.errors import located
from ..base.interrupts import run_steps
from ..ir.graph import Graph
from ..node import Node
from ..turns import claim_on
from .profile import Profile

_BYTES_A_NODE = 1200  # with what a backend derives from it

ANY_LENGTH = 10_007
"""The length at which graphs for `Backend.elementwise` are traced: so long that no rewrite folds an array of it."""


class Program(ABC):
    """A graph made ready to run. A backend's subclass must define `run`.

    Attributes
    ----------
    graph : Graph
    claim
        The Variables that a call reads and writes. It uses them inside ``in_turn(self.claim, ...)``.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.claim = claim_on(graph.variables, graph.updates)

    @property
    def nbytes(self) -> int:
        """About how much memory it holds between calls, Variables aside. A backend adds its buffers and code."""
        total, graphs = 0, [self.graph]
        while graphs:
            nodes = graphs.pop().nodes
            attrs = [x for node in nodes for x in node.attrs.values()]
            total += _BYTES_A_NODE * len(nodes) + sum(x.nbytes for x in attrs if isinstance(x, np.ndarray))
            graphs += [x for x in attrs if isinstance(x, Graph)]
        return total

    def borrow_memory(self) -> None:  # noqa: B027 (a backend may keep none anyway)
        """From now on, keep no working memory of its own between calls."""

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
            results = self.run_step([x[i, ...] if moves else x for x, moves in zip(inputs, stepped)])
            for stack, result in zip(outputs, results):
                stack[i] = result

        run_steps(step, steps)
        return outputs

    def run_step(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """`run` as one step of `scan`, which holds Ctrl-C back. A long loop may ask `interrupt_listener` for it."""
        return self.run(inputs)

    def stacked_outputs(self, steps: int) -> list[np.ndarray]:
        """Uninitialised arrays for the outputs of so many steps."""
        return [np.empty((steps, *value.shape), value.dtype) for value in self.graph.outputs]


class Backend(ABC):
    """A way to run graphs. A subclass must define `compile`, and is registered as a "graphdl.backends" entry point.

    Attributes
    ----------
    kernels : mapping
        For a backend that also runs ops one at a time: each primitive as a function of arrays.
    device : str
        Where its programs run.
    array_type : type
        The class of its arrays.
    """

    kernels: Mapping[str, Callable[..., Any]] = {}
    device = "cpu"
    array_type: type = np.ndarray

    def prepare(self, name: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Callable[..., Any] | None:
        """Optionally, a quicker form of one of its `kernels` for operands like these, with `attrs` built in."""
        return None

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

    def elementwise(self, graph: Graph) -> Callable[..., Sequence[np.ndarray]]:
        """Prepare an optimised graph of element-wise ops that cannot fail, for arrays of any shape.

        Its outputs and at least one input are 1-d, of one length, and its other inputs are 0-d. The function takes
        C-ordered arrays of one shape for the former, and 0-d arrays or NumPy scalars for the latter. It checks neither
        shapes nor dtypes. Its results are new, and no element's bits depend on the shape or on where it stands.
        """
        raise located(NotImplementedError, "this backend has no flat kernels; use backend='llvm'")

    def elementwise_into(self, graph: Graph, by_rows: bool = False) -> Callable[[tuple[np.ndarray, ...], int], tuple]:
        """Like `elementwise`, but into given arrays, which may be among the inputs, and not yet.

        The function takes the inputs and outputs, all arrays, and their length. It gives a function that runs no
        Python, followed by the arguments with which that does the work.

        With `by_rows`, the first 1-d input holds some rows, and the other 1-d inputs and the outputs are tables of
        which only those rows count. The arrays end with the rows' indices and the size of one, both int64, and the
        length is the number of rows.
        """
        raise located(NotImplementedError, "this backend has no flat kernels; use backend='llvm'")

    def profile(self, graph: Graph, inputs: list[np.ndarray], seconds: float) -> Profile:
        """Time each kernel of an optimised graph, for about `seconds` in all. No Variable changes."""
        raise located(NotImplementedError, "this backend has no kernels to time; compile with backend='llvm'")

    def code(self, graph: Graph) -> str:
        """The source that the backend generates for an optimised graph."""
        raise located(NotImplementedError, "this backend generates no code; compile with backend='llvm'")

    def kernels_of(self, graph: Graph) -> tuple[Graph, list[list[Node]]]:
        """For pictures: the graph as the backend runs it, and the groups of its nodes that become one kernel."""
        return graph, []
