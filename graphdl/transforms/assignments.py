"""Assignments in a traced loop that cut a gradient, which `gd.grad` must refuse if the Variable is read afterwards."""

from __future__ import annotations

from ..autodiff.walk import Tape
from ..core import ALIAS, Slot, Tensor, Variable, record, symbolic
from ..node import Op, Value
from .cell import TracedStep

# Its rule never runs, since the read that leads to it is refused first.
_DEPENDS = Op(ALIAS, joint_rule=lambda gs, outs, inputs, wanted: [None] * len(inputs))


def lost_gradients(traced: TracedStep, xs: list[Tensor]) -> dict[Variable, Tensor]:
    """For each Variable that may be left cutting a gradient, a tensor outside the loop that has that gradient."""
    lost = {}
    for w in traced.trace.assigned:
        sources = _sources(traced.cut[w], traced, xs) if w in traced.cut else []
        sources += [] if w._assigned is None else [w._assigned]  # the loop may take no step
        if sources:
            lost[w] = record(_DEPENDS, sources, {}, [sources[-1]._value])[0]
    return lost


def assigned_from(cut: Tensor | None, value: Value) -> Tensor:
    """A Variable's new `value`. It depends on the gradient that was `cut`, so that assigning it cuts that again."""
    return symbolic(value) if cut is None else record(_DEPENDS, [cut], {}, [value])[0]


def _sources(assigned: Tensor, traced: TracedStep, xs: list[Tensor]) -> list[Tensor]:
    """The tensors from outside whose gradient `assigned` carries, at any step."""
    parameters = traced.carries + traced.xs
    outside: dict[Slot, Tensor] = {own: x for own, x in zip(parameters, traced.first + xs) if own.requires_grad}
    earlier: dict[Slot, Tensor] = {own: x for own, x in zip(traced.carries, traced.new) if own.requires_grad}
    found: dict[Slot, Tensor] = {}
    pending = [assigned]
    while pending:
        for key, x in Tape([pending.pop()], traced.trace.floor).leaves.items():
            found[key] = outside.get(key, x)
            if key in earlier:
                pending.append(earlier.pop(key))
    return [x for x in found.values() if x.requires_grad]
