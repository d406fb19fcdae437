"""The gradient of a traced loop: a loop in the other direction, which recomputes each step from the history.

A carry may have a cotangent at some steps only, and an input at some lengths only. Where tracing cannot tell, the
backward loop carries a flag beside the cotangent (see `autodiff/presence.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..base.errors import GradientError, located
from ..core import Flag, Tensor, Variable, asarray, slot
from ..node import Op
from ..ops.cotangents import Cotangent, add_cotangents, both, dense, either, flagged, is_present, presence, settled
from ..ops.creation import zeros_like
from ..ops.elementwise import where
from .cell import Step
from .loop_node import Extent, Loop, add_loop, trace_loop
from .subgraph import Certainty, certainty

Cotangents = dict[int, Cotangent]
"""By position. One that does not exist has no entry."""

_NO_BOUND = {
    "scan": "a scan that has a traced length and no xs to bound it; pass xs=gd.arange(most)",
    "while_loop": "a traced while_loop without a bound on the steps to keep; pass max_steps as a Python integer",
}


def traced_loop(
    step: Step, carries: list[Tensor], xs: list[Tensor], extent: Extent
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the ys of a loop that is one differentiable node."""
    return add_loop(LOOP, trace_loop(step, carries, xs, extent), xs, extent)


def _loop_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Sequence[Any], loop: Loop) -> list:
    if loop.trains:
        raise located(GradientError, f"no gradient passes through a {loop.extent.caller} that updates weights")
    if loop.extent.capacity is None:
        raise located(GradientError, f"no gradient passes through {_NO_BOUND[loop.extent.caller]}")
    found = _Backward(loop, inputs, outs, {i: g for i, g in enumerate(gs) if g is not None}, wanted).cotangents()
    return [found.get(i) for i in range(len(inputs))]


LOOP = Op("loop", joint_rule=_loop_rule, takes_flags=True)


class _Backward:
    """The backward pass of one loop. `gs` are the cotangents of `outs`, the results of its record."""

    def __init__(
        self, loop: Loop, inputs: list[Tensor], outs: list[Tensor], gs: Cotangents, wanted: Sequence[Any]
    ) -> None:
        self.loop, self.inputs = loop, inputs
        self.carries = range(loop.carries)
        self.xs = range(loop.carries, loop.carries + loop.xs)
        self.ys = range(loop.carries, len(loop.body.results))
        self.history = outs[self.ys.stop :]
        self.asked = [x.requires_grad for x in loop.body.parameters[: loop.carries]] + list(wanted[loop.carries :])

        # Cotangents that all come and go together need no flags in the loop, which then takes no steps without them.
        first, *others = map(presence, gs.values())
        is_shared = isinstance(first, Tensor) and not first.ndim and all(flag is first for flag in others)
        self.gate: Flag = first if is_shared else True
        self.steps = where(self.gate, loop.extent.steps, 0) if is_shared else loop.extent.steps
        self.took_steps, self.took_none = settled(self.steps > 0), both(self.gate, settled(loop.extent.steps == 0))
        gs = {i: dense(g) for i, g in gs.items()} if is_shared else gs

        self.last_gs = {i: g for i, g in gs.items() if i in self.carries}
        self.stacked_gs = {i: dense(g) for i, g in gs.items() if i not in self.carries}  # of the ys and the history
        # A Python loop stacks its ys, which so have a cotangent all together. It does not stack its carries.
        self.stacked_flags = {i: (is_present if i in self.ys else presence)(gs[i]) for i in self.stacked_gs}
        self.row_flags = {i: x for i, x in self.stacked_flags.items() if isinstance(x, Tensor) and x.ndim}
        self.taken, self.given = self._certainties()

    # Which cotangents exist

    def _certainties(self) -> tuple[dict[int, Certainty], dict[int, Certainty]]:
        """Whether the steps take a cotangent for each carry, and whether they give one for each input."""
        taken = {i: certainty(self.last_gs.get(i)) for i in self.carries}
        while True:
            given = self._given_by_a_step(taken)
            merged = {i: kind if kind is given[i] else Certainty.SOMETIMES for i, kind in taken.items()}
            if merged == taken or self.loop.extent.capacity == 1:
                return taken, given
            taken = merged

    def _given_by_a_step(self, taken: dict[int, Certainty]) -> dict[int, Certainty]:
        stacked = {i: Certainty.ALWAYS if x is True else Certainty.SOMETIMES for i, x in self.stacked_flags.items()}
        seeds = [*taken.values(), *(stacked.get(i, Certainty.NEVER) for i in self.ys)]
        given = dict(enumerate(self.loop.body.backward(seeds, self.asked).certainties))
        return given | {i: max(given[i], stacked.get(self.ys.stop + i, Certainty.NEVER)) for i in self.carries}

    def _exists(self, i: int, carried_flag: Flag) -> Flag:
        """Whether input `i` gets a cotangent. `carried_flag` is what the backward loop found, if it kept track."""
        # A scan of no steps gives its weights zeros, as the eager one does.
        is_weight = self.loop.extent.caller == "scan" and isinstance(slot(self.inputs[i]), Variable)
        with_no_steps = is_weight or is_present(self.last_gs.get(i))
        if self.given[i] is Certainty.ALWAYS and with_no_steps is True:
            return self.gate
        if self.given[i] is Certainty.SOMETIMES:
            with_steps = both(self.took_steps, carried_flag)
        else:
            with_steps = self.given[i] is Certainty.ALWAYS and self.took_steps
        return either(with_steps, both(self.took_none, with_no_steps))

    # The steps

    def _step_back(self, gs: Cotangents, row: list[Tensor]) -> Cotangents:
        """What one step gives to the loop's inputs, from its carries' cotangents and its row of the stacks."""
        body, moving = self.loop.body, self.xs.stop
        flags = self.stacked_flags | dict(zip(self.row_flags, row[moving + len(self.stacked_gs) :]))
        gs = gs | {i: flagged(flags[i], g) for i, g in zip(self.stacked_gs, row[moving:])}
        arguments = [*row[:moving], *self.inputs[moving : len(body.parameters)]]
        found = body.pull_back(arguments, [gs.get(i) for i in range(self.ys.stop)], self.asked)
        for i in self.carries:
            if self.ys.stop + i in gs:
                found[i] = add_cotangents(found.get(i), gs[self.ys.stop + i])
        return found

    def cotangents(self) -> Cotangents:
        """Those of the loop's inputs."""
        taken, given = self.taken, self.given
        carried = [i for i in self.carries if taken[i] or given[i]]
        stacked = [i for i in self.xs if given[i]]
        summed = [i for i in given if i >= self.xs.stop and given[i]]
        kept = carried + summed
        tracked = [i for i in kept if Certainty.SOMETIMES in (taken.get(i), given[i])]
        tracked_rows = [i for i in stacked if given[i] is Certainty.SOMETIMES]

        def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            gs, flags = dict(zip(kept, state)), dict(zip(tracked, state[len(kept) :]))
            seeds = {i: flagged(taken[i] is Certainty.ALWAYS or flags[i], gs[i]) for i in carried if taken[i]}
            found = self._step_back(seeds, row)
            earlier = [dense(found[i]) if i in found else zeros_like(gs[i]) for i in carried]
            totals = [gs[i] + dense(found[i]) for i in summed]
            flags = {i: asarray(either(is_present(found.get(i)), i in summed and flags[i])) for i in tracked}
            rows = [dense(found[i]) for i in stacked] + [asarray(is_present(found[i])) for i in tracked_rows]
            return [*earlier, *totals, *flags.values()], rows

        start = [dense(self.last_gs[i]) if i in self.last_gs else zeros_like(self.inputs[i]) for i in kept]
        start += [asarray(is_present(self.last_gs.get(i))) for i in tracked]
        stacks = [*self.history, *(self.inputs[i] for i in self.xs), *self.stacked_gs.values()]
        extent = Extent(self.steps, self.loop.extent.capacity, not self.loop.extent.reverse, "gradient")
        state, rows = traced_loop(step, start, [*stacks, *self.row_flags.values()], extent)

        values = dict(zip(kept, state)) | dict(zip(stacked, rows))
        flags = dict(zip(tracked, state[len(kept) :])) | dict(zip(tracked_rows, rows[len(stacked) :]))
        return {i: flagged(self._exists(i, flags.get(i, False)), g) for i, g in values.items()}
