"""The gradient of a traced loop: a loop in the other direction, which recomputes each step from the history.

A carry is *live* at a step if its new value has a cotangent there. Zeros cannot stand in for a missing cotangent, since
a product with an infinity or a custom rule turns them into NaN. So steps whose live carries differ get pullbacks of
their own, unless the zeros provably meet no such op.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..base import dtypes
from ..base.errors import GradientError, located
from ..core import Tensor, asarray, is_symbolic, record, value_of
from ..node import Op
from ..ops.creation import zeros_like
from ..ops.elementwise import minimum, where
from ..ops.joining import pad
from .cell import Step
from .loop_node import Extent, Loop, add_loop

Live = frozenset[int]
Cotangents = dict[int, Tensor]
"""By position. One that does not exist has no entry."""


def traced_loop(
    step: Step, carries: list[Tensor], xs: list[Tensor], extent: Extent
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the ys of a loop that is one differentiable node."""
    return add_loop(_LOOP, step, carries, xs, extent)


def _loop_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Sequence[Any], loop: Loop) -> list:
    if loop.trains:
        raise located(GradientError, "no gradient passes through a scan that updates weights")
    if loop.extent.capacity is None:
        raise located(
            GradientError,
            "no gradient passes through a scan that has a traced length and no xs to bound it; pass xs=gd.arange(most)",
        )
    found = _Backward(loop, inputs, outs, _present(gs), wanted).cotangents()
    return [found.get(i) for i in range(len(inputs))]


_LOOP = Op("loop", joint_rule=_loop_rule)


class _Backward:
    """The backward pass of one loop. `gs` are the cotangents of `outs`, the results of its record."""

    def __init__(
        self, loop: Loop, inputs: list[Tensor], outs: list[Tensor], gs: Cotangents, wanted: Sequence[Any]
    ) -> None:
        self.loop, self.inputs, self.outs, self.wanted = loop, inputs, outs, wanted
        self.carries = range(loop.carries)
        self.xs = range(loop.carries, loop.carries + loop.xs)
        self.ys = range(loop.carries, len(loop.body.results))
        self.last_gs = {i: g for i, g in gs.items() if i in self.carries}
        self.stacked_gs = {i: g for i, g in gs.items() if i not in self.carries}  # of the ys and the history
        self.history = outs[self.ys.stop :]
        self.asked = [x.requires_grad for x in loop.body.parameters[: loop.carries]] + list(wanted[loop.carries :])
        self.known_steps = None if is_symbolic(loop.extent.steps) else int(loop.extent.steps)

    def cotangents(self) -> Cotangents:
        """Those of the loop's inputs."""
        lives, following = self._liveness()
        ever_live = following.union(*lives)
        never_runs = self.known_steps == 0 or not self.loop.extent.capacity
        if never_runs or all(self._zeros_are_harmless(live, ever_live) for live in lives):
            found = self._all_steps([ever_live])
        elif following == lives[0]:
            found = self._all_steps(lives)
        else:
            return self._last_step_apart()
        if not self.known_steps:
            return found
        # The number of steps tells which of these the eager loop would not have.
        exist = {i for live in lives for i in self._reached(live) if i not in self.carries}
        exist |= self._live_after(self.known_steps, lives, following)
        return {i: g for i, g in found.items() if i in exist}

    # Which cotangents exist

    def _given(self, live: Live) -> list[bool]:
        return [i in live for i in self.carries] + [i in self.stacked_gs for i in self.ys]

    def _reached(self, live: Live) -> set[int]:
        """The inputs that get a cotangent from a step with these carries live."""
        _, reached = self.loop.body.pullback(self._given(live), self.asked)
        return {*reached, *(i for i in self.carries if self.ys.stop + i in self.stacked_gs)}

    def _liveness(self) -> tuple[list[Live], Live]:
        """The live carries at the last step, the one before it, and so on until they repeat; and the next such set."""
        lives: list[Live] = []
        live = frozenset(self.last_gs)
        while live not in lives and (not self.known_steps or len(lives) < self.known_steps):
            lives.append(live)
            live = frozenset(self._reached(live).intersection(self.carries))
        return lives, live

    @staticmethod
    def _live_after(steps: int, lives: list[Live], following: Live) -> Live:
        if steps == len(lives):
            return following
        start = lives.index(following)
        return lives[start + (steps - start) % (len(lives) - start)]

    def _zeros_are_harmless(self, live: Live, ever_live: Live) -> bool:
        return self.loop.body.ignores_zeros(self._given(live), ever_live - live)

    # One step

    def _stacks(self) -> list[Tensor]:
        """What each backward step reads one row of."""
        return [*self.history, *(self.inputs[i] for i in self.xs), *self.stacked_gs.values()]

    def _step_back(self, gs: Cotangents, row: list[Tensor]) -> Cotangents:
        """What one step gives to the loop's inputs, from its live carries' cotangents and its row of the stacks."""
        body, moving = self.loop.body, self.xs.stop
        row_gs = dict(zip(self.stacked_gs, row[moving:]))
        seeds = [gs[i] for i in sorted(gs)] + [row_gs[i] for i in self.ys if i in row_gs]
        pullback, reached = body.pullback(self._given(frozenset(gs)), self.asked)
        found = dict(zip(reached, pullback([*row[:moving], *self.inputs[moving : len(body.parameters)], *seeds])))
        from_history = {i - self.ys.stop: g for i, g in row_gs.items() if i not in self.ys}
        return _added(found, from_history)

    def _step_back_if(self, condition: Tensor, gs: Cotangents, row: list[Tensor]) -> Cotangents:
        """`_step_back`, or zeros without running it."""
        reached = sorted(self._reached(frozenset(gs)))

        def step_back(operands: list[Tensor]) -> list[Tensor]:
            found = self._step_back(dict(zip(gs, operands)), operands[len(gs) :])
            return [found[i] for i in reached]

        return dict(zip(reached, _zeros_unless(condition, step_back, [*gs.values(), *row])))

    # Many steps

    def _all_steps(self, cycle: list[Live]) -> Cotangents:
        """One backward loop, whose steps go round the sets of live carries in `cycle`."""
        reached = set().union(*map(self._reached, cycle))
        stacked = sorted(reached.intersection(self.xs))
        carried = sorted(reached.union(*cycle).intersection(self.carries))
        summed = sorted(i for i in reached if i >= self.xs.stop)

        def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            turn, gs = state[0], dict(zip(carried + summed, state[1:]))
            if len(cycle) == 1:
                found = self._step_back({i: gs[i] for i in cycle[0]}, row)
            else:
                parts = [self._step_back_if(turn == k, {i: gs[i] for i in live}, row) for k, live in enumerate(cycle)]
                found = functools.reduce(_added, parts)
                turn = (turn + 1) % len(cycle)
            earlier = [found[i] if i in found else zeros_like(gs[i]) for i in carried]
            totals = [gs[i] + found[i] for i in summed]
            return [turn, *earlier, *totals], [found[i] for i in stacked]

        start = [self.last_gs[i] if i in self.last_gs else zeros_like(self.inputs[i]) for i in carried + summed]
        extent = self.loop.extent._replace(reverse=not self.loop.extent.reverse)
        (_, *state), rows = traced_loop(step, [asarray(0), *start], self._stacks(), extent)
        return dict(zip(carried + summed + stacked, state + rows))

    def _last_step_apart(self) -> Cotangents:
        """The last step by itself, and then the steps before it as a loop of their own."""
        steps, capacity, reverse = self.loop.extent
        assert capacity
        earlier_steps = steps - minimum(steps, 1)
        position = 0 if reverse else earlier_steps
        rest = slice(1, None) if reverse else slice(-1)
        row = [x[position] for x in self._stacks()]
        found_carries = row[: self.loop.carries]

        is_only_step = capacity == 1 or self.known_steps == 1
        if is_only_step:
            row[: self.loop.carries] = self.inputs[: self.loop.carries]
        else:
            # On the tape as well, the last step follows a shorter loop, or second derivatives would meet zeros again.
            loop = dataclasses.replace(self.loop, extent=Extent(earlier_steps, capacity - 1, reverse))
            inputs = [x[rest] if i in self.xs else x for i, x in enumerate(self.inputs)]
            results = [*found_carries, *(x[rest] for x in self.outs[self.loop.carries :])]
            outs = record(_LOOP, inputs, {"loop": loop}, [value_of(x) for x in results])
            row[: self.loop.carries] = outs[: self.loop.carries]

        last = self._step_back_if(steps > 0, self.last_gs, row)
        found = {i: g for i, g in last.items() if i in self.carries}
        if not is_only_step:
            gs = found | {i: g[rest] for i, g in self.stacked_gs.items()}
            found = _Backward(loop, inputs, outs, gs, self.wanted).cotangents() if gs else {}

        for i in self.xs:
            if i in found:
                found[i] = pad(found[i], [(1, 0) if reverse else (0, 1)] + [(0, 0)] * (found[i].ndim - 1))
            if i in last:
                found[i] = (found[i] if i in found else zeros_like(self.inputs[i])).at[position].set(last[i])
        found = _added(found, {i: g for i, g in last.items() if i >= self.xs.stop})
        if self.known_steps is None:  # a loop of no steps hands its cotangents through
            found = _added(found, {i: where(steps == 0, g, 0) for i, g in self.last_gs.items()})
        return found


def _zeros_unless(
    condition: Tensor, function: Callable[[list[Tensor]], list[Tensor]], operands: list[Tensor]
) -> list[Tensor]:
    """`function(operands)`, run only if `condition` holds: a loop of one step or none."""
    extent = Extent(asarray(condition, dtypes.int64), capacity=1)
    _, results = traced_loop(lambda _, items: ([], function(items)), [], [x[None] for x in operands], extent)
    return [y[0] for y in results]


def _present(gs: Sequence[Tensor | None]) -> Cotangents:
    return {i: g for i, g in enumerate(gs) if g is not None}


def _added(a: Cotangents, b: Cotangents) -> Cotangents:
    return a | b | {i: a[i] + b[i] for i in a if i in b}
