"""An assignment cuts a gradient. Within `gd.grad` that would pass for zero, so the Variable keeps a note of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..base.errors import GradientError, located
from ..node import Op
from .context import modes, using
from .recording import record
from .tape import ALIAS
from .tensor import Tensor, awaits_gradient


def note_assignment(variable: Any, new: Tensor) -> None:
    if modes.differentiating is not None and awaits_gradient(new):
        variable._assigned = new._read()
        modes.differentiating.append(variable)
    else:
        variable._assigned = None


def after_assignment(assigned: Tensor, current: Tensor) -> Tensor:
    """`current`, which refuses a backward pass that should have gone on to what was `assigned`."""
    return record(_AFTER_ASSIGNMENT, [assigned, current], {}, [current._value])[0]


def _refuse_cut(g: Tensor, out: Tensor, assigned: Tensor, current: Tensor) -> NoReturn:
    raise located(
        GradientError,
        "no gradient passes through assign or load_state_dict, and the function reads the Variable afterwards; "
        "compute with the new value itself, or assign value.detach()",
    )


_AFTER_ASSIGNMENT = Op(ALIAS, rules=[_refuse_cut, lambda g, out, assigned, current: g])


@contextmanager
def differentiating() -> Iterator[None]:
    """The block in which a function given to `vjp` runs."""
    outermost = modes.differentiating is None
    assigned = [] if modes.differentiating is None else modes.differentiating
    try:
        with using(recording=True, differentiating=assigned):
            yield
    finally:
        for variable in assigned if outermost else ():
            variable._assigned = None


@contextmanager
def assignments_set_aside() -> Iterator[dict[Any, Tensor]]:
    """A block that leaves no note of assignments that cut a gradient. They end up in the dict that it yields."""
    noted = [] if modes.differentiating is None else modes.differentiating
    before = {w: w._assigned for w in noted}
    cut: dict[Any, Tensor] = {}
    try:
        yield cut
    finally:
        for w in dict.fromkeys(noted):
            if w._assigned is not None and w._assigned is not before.get(w):
                cut[w] = w._assigned
            w._assigned = before.get(w)
