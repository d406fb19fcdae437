"""The `.grad`s that a compiled call takes in and leaves. That of a sparse Variable stays in rows."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, NamedTuple

from ..autodiff.tensors import outside_gradient
from ..base.errors import GradientError, located
from ..core import Pieces, Tensor, Trace, is_leaf, is_symbolic, placed, rows_to_pass, set_grad
from ..guards.guard import Guard
from ..node import Value, ancestors
from ..ops.cotangents import add_cotangents, as_rows, dense, is_present
from ..ops.creation import zeros
from ..ops.joining import concat

Holder = Tensor | int
"""A tensor, or the position of an argument."""


class _Left(NamedTuple):
    holder: Holder
    outputs: int  # 0 for no gradient, 1 for a whole one, 2 for rows and their values
    is_added: bool = False  # whether these rows join those that were pending, which so need not pass through
    has_flag: bool = False  # whether one more output says if there is a gradient at all


class PendingGradients:
    """`outputs` are for the graph to give after its results. `inputs` follow its arguments, once `settle` has run."""

    def __init__(self, trace: Trace, parameters: list[Tensor]) -> None:
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.guards: list[Guard] = []
        self._found: list[tuple[Holder, Any]] = []
        self._read: list[tuple[Holder, int | None]] = []  # with the number of rows, unless it is whole
        self._left: list[_Left] = []
        positions = {x: i for i, x in enumerate(parameters) if x.requires_grad}
        for x, before in trace.initial_grads.items():
            if not is_symbolic(x) or x in positions:
                holder, after = positions.get(x, x), trace.grads[x]
                self._found.append((holder, before))
                if after is not before or x in positions:
                    self._leave(x, holder, before, after)

    def _leave(self, x: Tensor, holder: Holder, before: Any, after: Any) -> None:
        if type(after) is Pieces and getattr(x, "sparse", False) and after.is_in_rows:
            is_added = type(before) is Pieces and after.parts[0] is before.parts[0]
            if parts := after.parts[is_added:]:
                self.outputs += as_rows(Pieces(after, parts)) or ()
                self._left.append(_Left(holder, 2, is_added))
        else:
            self.outputs += [] if after is None else [dense(after)]
            self._left.append(_Left(holder, int(after is not None)))
        if isinstance(flag := is_present(after), Tensor):
            self.outputs.append(flag)
            self._left[-1] = self._left[-1]._replace(has_flag=True)

    def settle(self, computed: list[Value]) -> None:
        """Work out the inputs and guards, for a graph that gives these values."""
        needed = set(ancestors(computed))
        for holder, before in self._found:
            counts_rows = type(before) is Pieces and any(x._value.node in needed for x in before.parts[0])  # type: ignore[union-attr]
            if counts_rows:
                self.inputs += before.parts[0]
                self._read.append((holder, len(before.parts[0][1])))
            elif type(before) is Tensor:
                self.inputs.append(before)
                self._read.append((holder, None))
            if not isinstance(holder, int):
                guard = Guard("the presence or size of a .grad", partial(_form, holder, counts_rows), operator.eq)
                guard.expected = _form_traced(before, counts_rows)  # another thread may have changed it since
                self.guards.append(guard)

    @property
    def named(self) -> list[Tensor]:
        """The tensors, arguments aside, whose gradients the call reads or leaves."""
        return [holder for holder, _ in self._found if not isinstance(holder, int)]

    def __bool__(self) -> bool:
        return bool(self._read or self._left)

    def holders(self, tracked: dict[int, Tensor]) -> list[Tensor]:
        """Who gets each gradient that is left. `tracked` has the arguments that carry one, by position."""
        found = [_leaf(left.holder, tracked) for left in self._left]
        if len(set(found)) < len(found):
            raise located(GradientError, "backward() reaches one leaf both as an argument and by name; use one of them")
        return found

    def collect(self, tracked: dict[int, Tensor]) -> list[Tensor]:
        """The data for `inputs`."""
        found: list[Tensor] = []
        for holder, rows in self._read:
            gradient = _leaf(holder, tracked)._grad
            found += [dense(gradient)] if rows is None else [_padded(x, rows) for x in as_rows(gradient) or ()]
        return found

    def hand_out(self, holders: list[Tensor], arrays: list[Any]) -> None:
        """Leave the data of `outputs` on their holders."""
        tensors = map(placed, arrays)
        for x, (_, outputs, is_added, has_flag) in zip(holders, self._left):
            if outputs < 2:
                set_grad(x, next(tensors) if outputs else None)
            else:
                new = Pieces(x, [(next(tensors), next(tensors))])
                set_grad(x, add_cotangents(x._grad, new) if is_added else new)
            if has_flag and not next(tensors):
                set_grad(x, None)


def _form(x: Tensor, counts_rows: bool) -> str | int:
    """What a program needs to know of the gradient that waits on `x`."""
    if x._grad is None:
        return "absent"
    rows = rows_to_pass(x)
    return "whole" if rows is None else rows if counts_rows else "rows"


def _form_traced(before: Any, counts_rows: bool) -> str | int:
    if type(before) is Pieces:
        return len(before.parts[0][1]) if counts_rows else "rows"
    return "absent" if before is None else "whole"


def _leaf(holder: Holder, tracked: dict[int, Tensor]) -> Tensor:
    x = tracked[holder] if isinstance(holder, int) else holder
    if not is_leaf(x):
        raise outside_gradient()
    return x


def _padded(x: Tensor, rows: int) -> Tensor:
    """The padding adds 0 to row 0."""
    return x if len(x) == rows else concat([x, zeros((rows - len(x), *x.shape[1:]), x.dtype)])
