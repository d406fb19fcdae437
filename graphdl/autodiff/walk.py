"""The backward walk: from the cotangents of some results to those of the tensors that they came from."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..base.source import backward_pass
from ..core import (
    REFUSAL,
    Record,
    Slot,
    Tensor,
    carries_gradient,
    check_passable,
    gradient_slots,
    is_symbolic,
    modes,
    placeholders_exist,
    result_slots,
    slot,
)
from ..devices.arrays import device_of
from ..devices.discovery import accelerators
from ..ops.cotangents import Cotangent, add_cotangents
from .eager_walk import ArrayWalk, as_cotangent
from .presence import apply_rules_if_present
from .rules import fitted

Seeds = Sequence[tuple[Tensor, Any]]
"""Results, each with its cotangent."""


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

    def pull_back(self, seeds: Seeds, targets: set[Slot]) -> dict[Slot, Cotangent]:
        """The cotangents of those `targets` that any reaches."""
        for entry in self.records:
            if entry.op is REFUSAL or entry.is_converted:
                check_passable(entry, (output for output, _ in seeds))
        needed, steps = self._leading_to(targets)
        if needs_no_tensors(seeds):
            found = ArrayWalk(needed, targets).pull_back(seeds)
            return {key: as_cotangent(g, seeds[0][0]) for key, g in found.items() if key in targets}

        totals: dict[Slot, Cotangent] = {}

        def add(key: Slot, g: Cotangent) -> None:
            totals[key] = add_cotangents(totals.get(key), g)

        def take(key: Slot) -> Cotangent | None:
            return totals.get(key) if key in targets else totals.pop(key, None)

        with backward_pass():
            for output, seed in seeds:
                if output.requires_grad:
                    add(slot(output), fitted(seed, output))
            for entry, slots in reversed(steps):
                results = result_slots(entry)
                if totals.keys().isdisjoint(results):
                    continue
                parts = apply_rules_if_present(entry, list(map(take, results)), [key in needed for key in slots])
                for key, g in zip(slots, parts):
                    if g is not None:
                        if modes.check_cotangent:
                            modes.check_cotangent(entry, g)
                        add(key, g)
        return {key: total for key, total in totals.items() if key in targets}

    def _leading_to(self, targets: set[Slot]) -> tuple[set[Slot], list[tuple[Record, list[Slot]]]]:
        """The slots whose cotangents some target needs, and the records that make them, with their inputs' slots."""
        needed, steps = set(targets), []
        for entry in self.records:
            slots = gradient_slots(entry)
            if not needed.isdisjoint(slots):
                needed.update(result_slots(entry))
                steps.append((entry, slots))
        return needed, steps


def needs_no_tensors(seeds: Seeds) -> bool:
    """Whether the walk from `seeds` can run on bare arrays: nothing records, traces or watches it, on the CPU."""
    if modes.recording or modes.trace or not modes.compiles or placeholders_exist():
        return False
    for output, seed in seeds:
        if is_symbolic(output) or is_symbolic(seed):
            return False
    if not accelerators:
        return True
    tape = Tape(output for output, _ in seeds)
    arrays = [x._value for x in tape.leaves.values()] + [x for entry in tape.records for x in entry.results]
    return modes.device == "cpu" and all(device_of(x) == "cpu" for x in arrays)
