"""The backward walk: from the cotangents of some results to those of the tensors that they came from."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..base.errors import GradientError, located
from ..base.source import backward_pass
from ..core import REFUSAL, Record, Slot, Tensor, asarray, carries_gradient, modes, result_of, result_slots, slot
from ..ops.cotangents import Cotangent, add_cotangents, dense
from ..ops.reductions import sum_to_shape


class Tape:
    """The records that `outputs` depend on, of those made after serial `floor`.

    `records` are in the order made. `leaves` are the tensors where they begin, by slot.
    """

    def __init__(self, outputs: Iterable[Tensor], floor: int = 0) -> None:
        self.leaves: dict[Slot, Tensor] = {}
        seen: set[Record] = set()
        stack: list[Any] = list(outputs)
        while stack:
            x = stack.pop()
            if not carries_gradient(x):
                continue
            origin = x._origin
            if type(origin) is not Record or origin.serial < floor:
                self.leaves[slot(x)] = x
            elif origin not in seen:
                seen.add(origin)
                stack.extend(origin.inputs)
        self.records = sorted(seen, key=operator.attrgetter("serial"))

    def pull_back(self, seeds: Iterable[tuple[Tensor, Tensor]], targets: set[Slot]) -> dict[Slot, Cotangent]:
        """The cotangents of those `targets` that any reaches. `seeds` pairs outputs with their cotangents."""
        for entry in self.records:
            if entry.op is REFUSAL:
                raise located(GradientError, entry.attrs["reason"])
        needed = self._leading_to(targets)
        totals: dict[Slot, Cotangent] = {}

        def add(x: Tensor, g: Cotangent) -> None:
            key = slot(x)
            totals[key] = add_cotangents(totals.get(key), _fitted(g, x))

        def take(key: Slot) -> Tensor | None:
            return dense(totals.get(key) if key in targets else totals.pop(key, None))

        with backward_pass():
            for output, seed in seeds:
                if output.requires_grad:
                    add(output, seed)
            for entry in reversed(self.records):
                wanted = [carries_gradient(x) and slot(x) in needed for x in entry.inputs]
                if not any(wanted):
                    continue
                gs = [take(key) for key in result_slots(entry)]
                for x, want, g in zip(entry.inputs, wanted, _apply_rules(entry, gs, wanted)):
                    if want and g is not None:
                        if modes.check_cotangent:
                            modes.check_cotangent(entry, g)
                        add(x, g)
        return {key: total for key, total in totals.items() if key in targets}

    def _leading_to(self, targets: set[Slot]) -> set[Slot]:
        """The slots whose cotangents some target needs."""
        needed = set(targets)
        for entry in self.records:
            if any(carries_gradient(x) and slot(x) in needed for x in entry.inputs):
                needed.update(result_slots(entry))
        return needed


def _apply_rules(entry: Record, gs: list[Tensor | None], wanted: list[bool]) -> Sequence[Cotangent | None]:
    """A cotangent or None for each input of `entry`, from the cotangents of its results."""
    if all(g is None for g in gs):
        return ()
    op, inputs, attrs = entry.op, entry.inputs, entry.attrs
    if op.joint_rule:
        outs = [result_of(entry, position) for position in range(len(gs))]
        return op.joint_rule(gs, outs, inputs, wanted, **attrs)
    out = result_of(entry)
    return [rule(gs[0], out, *inputs, **attrs) if rule and want else None for rule, want in zip(op.rules, wanted)]


def _fitted(g: Cotangent, x: Tensor) -> Cotangent:
    """Rules leave it to the walk to undo NumPy's broadcasting and promotion."""
    if type(g) is not Tensor:
        return g
    if g.shape != x.shape:
        g = sum_to_shape(g, x.shape)
    return g if g.dtype == x.dtype else asarray(g, x.dtype)
