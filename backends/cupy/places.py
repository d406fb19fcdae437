"""Places: where each buffer of a plan lies, as a slot of the program's table and an offset."""

from __future__ import annotations

from collections.abc import Iterable

from ..lowering import Buffer, Plan, Repetition, all_steps
from ..lowering.plan import ALIGNMENT
from .table import Place

_SPARE_BYTES = 32 * 2**20


class Places:
    """The slots are, in this order: inputs, outputs, the arena, Variables, constants, and the items of each loop.

    Kernels that share a place cannot run at the same time. So while `_SPARE_BYTES` last, temporaries get places of
    their own, the smallest first, and only the others lie where the plan has put them.
    """

    def __init__(self, plan: Plan, scratch: Iterable[Buffer]) -> None:
        steps = list(all_steps(plan.steps))
        loops = [step for step in steps if isinstance(step, Repetition)]
        used = dict.fromkeys(buffer.storage for step in steps for buffer in (*step.reads, *step.writes))
        self.constants = [buffer for buffer in used if buffer.data is not None]
        self.arena = len(plan.inputs) + len(plan.outputs)
        items = [buffer for loop in loops for buffer, _ in loop.moving]
        owners = [*plan.inputs, *plan.outputs, None, *plan.variables.values(), *self.constants, *items]
        self.slots = len(owners)
        self._places = {buffer: Place(slot, 0) for slot, buffer in enumerate(owners) if buffer}

        self.arena_size = 0
        sharing = []
        for buffer in sorted([*plan.offsets, *scratch], key=lambda buffer: buffer.nbytes):
            if self.arena_size + buffer.nbytes > _SPARE_BYTES:
                sharing.append(buffer)
                continue
            self._places[buffer] = Place(self.arena, self.arena_size)
            self.arena_size += (buffer.nbytes // ALIGNMENT + 1) * ALIGNMENT
        start = self.arena_size
        for buffer in sharing:
            offset = start + plan.offsets.get(buffer, plan.arena_size)  # all scratch lies behind the plan's arena
            self._places[buffer] = Place(self.arena, offset)
            self.arena_size = max(self.arena_size, offset + buffer.nbytes)

    def __getitem__(self, buffer: Buffer) -> Place:
        return self._places[buffer.storage]
