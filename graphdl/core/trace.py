"""Trace: what Variables and gradients stand for while a function is turned into a graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..base import dtypes
from ..base.errors import TraceError, located
from ..base.source import user_line
from ..devices.claims import claim
from ..node import INPUT, VARIABLE, Node, Type, Value, leaf, serials
from .context import modes, using
from .flags import GRAD, STATEFUL, SYMBOLIC
from .pieces import Pieces
from .tensor import Tensor, symbolic
from .variable import Variable

MAX_NODES = 50_000
"""The most ops that one trace may hold."""

_FEWEST_ROWS = 64


def parameter(like: Any, requires_grad: bool = False) -> Tensor:
    """A new input of a traced function, with the shape and dtype of `like`."""
    return symbolic(leaf(INPUT, like.shape, like.dtype), requires_grad)


def rows_to_pass(x: Tensor) -> int | None:
    """How many rows of the gradient that waits on `x` a program takes in, unless it takes the gradient whole.

    The number is rounded up, so that batches of many sizes share a few programs.
    """
    if type(x._grad) is not Pieces or type(x) is not Variable or not x.sparse or not x._grad.is_in_rows:
        return None
    mentions = sum(len(values) for _, values in x._grad.parts)
    rows = max(_FEWEST_ROWS, 1 << (mentions - 1).bit_length())
    return rows if rows < len(x) else None


class Trace:
    """While it is active, nothing real changes: reads, assigns and gradients go through its maps."""

    def __init__(self, compiling: bool | None = None, is_branch: bool = False) -> None:
        self.floor = next(serials)  # whatever is numbered lower was made outside
        self.parent = modes.trace if isinstance(modes.trace, Trace) else None
        # How far back `backward` may go. A branch runs once at most, so it may go through what came before it.
        self.tape_floor: int = self.parent.tape_floor if is_branch and self.parent else self.floor
        # Whether it serves gd.compile, as against a loop in a graph that is written on placeholders.
        self.compiling: bool = bool(self.parent and self.parent.compiling) if compiling is None else compiling
        self._ops: Iterator[int] = self.parent._ops if self.parent else itertools.count(1)  # loop bodies count too
        self.devices: dict[str, str] = self.parent.devices if self.parent else {}  # at most one, and what put it there
        self.streams: set[Variable] = self.parent.streams if self.parent else set()  # the counters of draws
        self.checks: list[Value] = []
        self.initial: dict[Variable, Tensor] = {}  # each Variable as the call finds it
        self.assigned: dict[Variable, Value] = {}  # and as the call has left it so far
        self.initial_grads: dict[Tensor, Tensor | Pieces | None] = {}  # the same for `.grad`
        self.grads: dict[Tensor, Any] = {}
        self.unrepeatable: tuple[str, str] | None = None  # why the graph is good for one call only, and the line

    def active(self) -> AbstractContextManager[None]:
        return using(trace=self)

    def note(self, node: Node) -> None:
        if node.may_fail:
            self.checks.append(Value(node))
        if next(self._ops) > MAX_NODES:
            raise located(
                TraceError,
                f"the traced graph has grown past {MAX_NODES:,} ops; tracing unrolls Python loops, "
                "so write a long loop with gd.scan, or call step.scan",
            )

    def note_unrepeatable(self, cause: str) -> None:
        self.unrepeatable = cause, user_line()
        if self.parent:
            self.parent.note_unrepeatable(cause)

    def claim(self, device: str, what: str) -> None:
        claim(self.devices, device, what)

    def start_of(self, variable: Variable) -> Tensor:
        if variable not in self.initial:
            self.claim(variable.device, "a Variable")
            value = leaf(VARIABLE, variable.shape, variable.dtype, variable=variable)
            self.initial[variable] = Tensor(value, variable._flags & GRAD | STATEFUL | SYMBOLIC, variable)
        return self.initial[variable]

    def read(self, variable: Variable) -> Tensor:
        if variable in self.assigned:
            return Tensor(self.assigned[variable], variable._flags | SYMBOLIC, variable)
        return self.start_of(variable)

    def assign(self, variable: Variable, value: Value) -> None:
        self.claim(variable.device, "a Variable")
        self.assigned[variable] = value

    def get_grad(self, x: Tensor) -> Any:
        if x not in self.grads:
            if self.parent:
                self.grads[x] = self.initial_grads[x] = self.parent.get_grad(x)
            elif rows := rows_to_pass(x):
                part = parameter(Type((rows,), dtypes.int64)), parameter(Type((rows, *x.shape[1:]), x.dtype))
                self.initial_grads[x], self.grads[x] = Pieces(x, [part]), Pieces(x, [part])
                self.grads[x].size = 0  # code that only adds to it must not depend on its size
            else:
                self.grads[x] = self.initial_grads[x] = None if x._grad is None else parameter(x)
        found = self.grads[x]
        # Adding to pieces extends their list, which those from outside a branch must not see.
        return found.copy() if self.parent and type(found) is Pieces else found

    def set_grad(self, x: Tensor, gradient: Any) -> None:
        self.get_grad(x)
        self.grads[x] = gradient
