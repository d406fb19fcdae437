"""Define then run: placeholders, and the public `Graph`, which is built from tensors and can be compiled."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import TraceError, located
from ..core import (
    Operand,
    Tensor,
    Variable,
    asarray,
    conform,
    is_symbolic,
    modes,
    program_result,
    symbolic,
    track_placeholder,
    value_of,
)
from ..debug import drawing
from ..devices.arrays import device_of, for_program
from ..devices.claims import backend_for, claim, claims_of
from ..devices.discovery import get_backend, optimized
from ..ir import graph as ir
from ..node import INPUT, VARIABLE, Shape, Type, Value, ancestors, constant, leaf, make
from ..ops.shapes import as_shape

_NO_GRADIENT = "the results of Graph.compile() have no gradient; use gd.compile, or gd.gradients inside the graph"


def placeholder(shape: int | Shape, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """A tensor with no data, to be an input of a `Graph`. Ops on it build a graph, and compute nothing.

    Parameters
    ----------
    shape : int or tuple of int
        A number for every axis, since shapes are static.
    dtype : dtype
        One of floats carries a gradient, so `gd.gradients` can differentiate with respect to it.
    name : str, optional
        What the graph's text and picture call it.
    """
    if isinstance(shape, tuple | list) and any(size is None or size < 0 for size in shape):
        raise located(ValueError, f"placeholder: shapes are static, so {shape} needs a number for every axis")
    value = leaf(INPUT, as_shape(shape), dtypes.supported(dtype), waiting_checks=[], **({"name": name} if name else {}))
    result = symbolic(value, requires_grad=value.dtype.kind == "f")
    track_placeholder(result)
    return result


class Graph(ir.Graph):
    """Computes `outputs` from the placeholders `inputs` and the current Variables, then applies all `updates` at once.

    Parameters
    ----------
    inputs : sequence of Tensor
        Made by `gd.placeholder`.
    outputs : sequence of Tensor
    updates : dict, optional
        The next value of each Variable.

    Attributes
    ----------
    nodes : tuple
        The ops that the outputs and updates depend on, inputs first.
    checks : tuple
        The values that can raise.

    Examples
    --------
    >>> x, total = gd.placeholder(2), gd.Variable(0.0)
    >>> add = gd.Graph([x], [2 * x], updates={total: total + x.sum()}).compile()
    >>> (doubled,) = add([1.0, 2.0])
    >>> doubled.tolist(), total.item()
    ([2.0, 4.0], 3.0)
    """

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Operand], updates: Mapping[Variable, Operand] | None = None
    ) -> None:
        if isinstance(inputs, Tensor) or isinstance(outputs, Tensor):
            raise located(TypeError, "Graph: inputs and outputs are lists, as in Graph([p], [cost])")
        fed = [x._value for x in inputs if _is_placeholder(x)]
        if len(set(fed)) != len(inputs):
            raise located(TypeError, "Graph: the inputs must be distinct placeholders, made with gd.placeholder")
        if not all(isinstance(w, Variable) for w in updates or ()):
            raise located(TypeError, "Graph: the keys of updates must be Variables")
        results = [value_of(asarray(x)) for x in outputs]
        written = {w: value_of(conform(new, w, "update")) for w, new in (updates or {}).items()}
        super().__init__(fed, *_with_fresh_draws(results, written, _checks_on(fed)))

    @classmethod
    def around(cls, graph: ir.Graph) -> Graph:
        """A graph of the compiler's, with the methods of this class."""
        public = cls.__new__(cls)
        vars(public).update(vars(graph))
        return public

    def optimized(self) -> Graph:
        """An equal graph after the rewrites."""
        return Graph.around(optimized(self))

    def compile(self, backend: str | None = None) -> Callable[..., tuple[Tensor, ...]]:
        """A function that takes an array for each input, applies the updates and returns the outputs.

        They come as a tuple, and carry no gradient. `backend` is as in `gd.compile`.
        """
        chosen = get_backend(backend_for(claims_of(self.variables), backend, modes.device))
        program = chosen.compile(optimized(self))
        trainable = any(isinstance(w, Variable) and w.trainable for w in self.variables)

        def run(*feeds: Any) -> tuple[Tensor, ...]:
            if modes.trace:
                raise located(TraceError, "a compiled Graph cannot run inside traced code; call it outside")
            if len(feeds) != len(self.inputs):
                raise located(TypeError, f"the graph takes {len(self.inputs)} inputs, and got {len(feeds)}")
            arrays = [_fed(x, self.inputs[i].type, i, chosen.device) for i, x in enumerate(feeds)]
            tracked = trainable or any(isinstance(x, Tensor) and x.requires_grad for x in feeds)
            reason = _NO_GRADIENT if tracked and modes.recording else None
            return tuple(program_result(x, reason if x.dtype.kind == "f" else None) for x in program.run(arrays))

        return run

    def to_dot(self, backend: str | None = None) -> str:
        """Graphviz source for a picture of the graph, with a box around what `backend` fuses into each kernel."""
        return drawing.graph_to_dot(self, backend)

    def draw(self, path: str | os.PathLike[str], backend: str | None = None) -> None:
        """Write that picture, in the format of the file's ending: .svg, .png, .pdf, or .dot for the source.

        `backend` is as in `to_dot`.
        """
        drawing.draw(self.to_dot(backend), path)

    def _repr_svg_(self) -> str | None:
        return drawing.for_notebook(self)


def _is_placeholder(x: Any) -> bool:
    return isinstance(x, Tensor) and is_symbolic(x) and x._value.node.op is INPUT


def _checks_on(inputs: list[Value]) -> list[Value]:
    """The calls of `gd.check` that depend on these placeholders and on no others."""
    bound = {value.node for value in inputs}
    waiting = {check for node in bound for check in node.attrs.get("waiting_checks", ())}
    return [check for check in waiting if all(node in bound for node in ancestors([check]) if node.op is INPUT)]


def _with_fresh_draws(
    outputs: list[Value], updates: dict[Variable, Value], checks: list[Value]
) -> tuple[list[Value], dict[Variable, Value], list[Value]]:
    """Number the draws of each generator and advance it, as tracing does by itself."""
    new: dict[Value, Value] = {}
    counters: dict[Variable, Value] = {}
    for node in ancestors([*outputs, *updates.values(), *checks]):
        inputs = [new.get(value, value) for value in node.inputs]
        if node.op.name == "uniform" and inputs[0].node.op is VARIABLE:
            state = inputs[0].node.attrs["variable"]
            inputs = [counters.get(state, inputs[0])]
            counters[state] = make("add", inputs[0], constant(1, state.dtype))
        if tuple(inputs) != node.inputs:
            new.update(zip(node.outputs, node.with_inputs(inputs).outputs))
    updates = counters | {w: new.get(value, value) for w, value in updates.items()}
    return [new.get(value, value) for value in outputs], updates, [new.get(value, value) for value in checks]


def _fed(x: Any, wanted: Type, position: int, device: str) -> np.ndarray:
    """`x` as input number `position` of a program."""
    shape, dtype = wanted
    if not isinstance(x, np.ndarray):
        x = asarray(x)
        claim({device: "the Graph"}, x.device, f"input {position}")
        x = x.numpy() if x.device == "cpu" or is_symbolic(x) else for_program(x._value, device)
    array = dtypes.to_array(x, copy=None) if device_of(x) == "cpu" else x
    if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise located(ValueError, f"input {position} must be {dtype} of shape {shape}, not {array.dtype} {array.shape}")
    if dtype.kind in "iu" and array.dtype != dtype and bool((array.astype(dtype) != array).any()):
        raise located(OverflowError, f"input {position} holds values that do not fit {dtype}")
    return np.require(array, dtype, ["C", "A"]) if device_of(array) == "cpu" else array.astype(dtype, copy=False)
