"""Running the steps of batched cells as one record of the tape.

`_in_ops` says what they mean, and serves other devices and derivatives of higher order. The rest does the same work on
arrays, in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.walk import Tape
from ..core import Pieces, Tensor, asarray, fresh_source, is_symbolic, modes, record, slot, using
from ..devices.arrays import device_of
from ..devices.discovery import accelerators
from ..node import Op, serials
from ..ops.cotangents import add_cotangents, dense
from ..ops.creation import zeros
from ..ops.windows import gather, scatter
from .closure import Closure
from .mapping import Mapped, run_mapped
from .stages import Arrays, Stages
from .table import Table


@dataclass(eq=False)
class Team:
    """Calls that can share a step. The dicts go by position among the parameters and the captured tensors."""

    closure: Closure
    stages: Stages
    weights: dict[int, Tensor]  # what all the calls are given
    inputs: dict[int, int]  # the tables of the other arguments
    outputs: list[int]  # and of the results

    def fixed(self) -> Arrays:
        pairs = enumerate(self.stages.parameters)
        return {x: np.asarray(self.weights[i]._value, order="C") for i, x in pairs if i in self.weights}


class Step(NamedTuple):
    depth: int
    team: Team
    reads: np.ndarray  # (arguments, calls): rows of the tables
    writes: np.ndarray  # (results, calls)
    kept: Arrays  # what the backward pass reads, once it has run on arrays
    given: tuple[bool, ...] = ()  # in the backward pass, which results have a cotangent


Place = tuple[Team, int]
"""Names one of a team's weights."""

Seeds = dict[int, Tensor]


class Schedule:
    """Steps and their tables. Its record's inputs are the tensors at `rows` of those, then the weights at `places`."""

    def __init__(self, steps: list[Step], tables: list[Table]) -> None:
        self.steps, self.tables = steps, tables
        self.rows = [(table.position, row) for table in tables for row in table.tensors]
        self.places = [(team, i) for team in dict.fromkeys(step.team for step in steps) for i in team.weights]

    def start(self, inputs: list[Tensor]) -> list[Tensor]:
        """The tables before the first step."""
        remaining = iter(inputs)
        return [table.start(list(islice(remaining, len(table.tensors)))) for table in self.tables]


def run_steps(schedule: Schedule) -> list[tuple[Tensor, Tensor]]:
    """The tables after the steps, each with its marks."""
    inputs = [x for table in schedule.tables for x in table.tensors.values()]
    inputs += [team.weights[i] for team, i in schedule.places]
    with using(recording=False):
        if accelerators:
            arrays = [x._value for x in _in_ops(schedule, schedule.steps, inputs)]
        else:
            arrays, schedule.steps = _forward(schedule.steps, schedule.start(inputs))
    marks = [zeros(len(x), "float32", device=device_of(x))._value for x in arrays]
    outputs = record(_STEPS, inputs, {"schedule": schedule}, arrays + marks)
    return list(zip(outputs, outputs[len(arrays) :]))


def _in_ops(schedule: Schedule, steps: list[Step], inputs: list[Tensor]) -> list[Tensor]:
    tables, weights = schedule.start(inputs), dict(zip(schedule.places, inputs[len(schedule.rows) :]))
    for step in steps:
        team, body = step.team, step.team.closure.body
        mapped = tuple(i in team.inputs for i in range(len(body.parameters)))
        operands = [
            gather(tables[team.inputs[i]], asarray(step.reads[i])) if is_mapped else weights[team, i]
            for i, is_mapped in enumerate(mapped)
        ]
        call = Mapped(body, team.closure.trace, mapped, (False,) * len(body.results), step.reads.shape[1])
        results, _ = run_mapped(call, operands, call.trace.checks, in_a_graph=False)
        for i, (table, rows, x) in enumerate(zip(team.outputs, step.writes, results)):
            is_idle = bool(step.given) and not step.given[i]
            tables[table] = scatter(tables[table], asarray(rows), x.detach() if is_idle else x, add=False)
    return tables


def _rule(cotangents: list, outs: list, inputs: list, wanted: Sequence[Any], schedule: Schedule) -> list:
    rows, places, count = schedule.rows, schedule.places, len(schedule.tables)
    gs, tables = cotangents[:count], outs[:count]
    is_live = [_rows_used(*parts) for parts in zip(tables, gs, cotangents[count:])]
    steps = _needed_steps(schedule.steps, is_live)
    is_used = [bool(is_live[table][row]) for table, row in rows] + [True] * len(places)
    wanted = [want and used for want, used in zip(wanted, is_used)]
    is_captured = [False] * len(rows) + [i >= len(team.stages.parameters) for team, i in places]
    seeded = [i for i, g in enumerate(gs) if g is not None]

    def in_ops(operands: list[Tensor]) -> list[Any]:
        seeds = dict(zip(seeded, operands[len(inputs) :]))
        return _pulled_back(partial(_in_ops, schedule, steps), operands[: len(inputs)], is_captured, seeds, wanted)

    operands = [x if used else x.detach() for x, used in zip(inputs, is_used)] + [gs[i] for i in seeded]
    if accelerators or modes.trace or any(map(is_symbolic, operands)):
        return in_ops(operands)
    to_tables, to_weights = _backward(steps, gs, tables)
    found = [Tensor(to_tables[table][row, ...].copy()) if want else None for (table, row), want in zip(rows, wanted)]
    found += [to_weights.get(place) for place in places]
    if not modes.recording:
        return found
    present = [i for i, g in enumerate(found) if g is not None and wanted[i]]

    def present_in_ops(operands: list[Tensor]) -> list[Any]:
        cotangents = in_ops(operands)
        return [cotangents[i] for i in present]

    attrs = {"function": present_in_ops, "is_captured": is_captured + [False] * len(seeded)}
    recorded = dict(zip(present, record(_SHORTCUT, operands, attrs, [dense(found[i])._value for i in present])))
    return [recorded.get(i) for i in range(len(inputs))]


def _pulled_back(
    function: Callable[..., list], inputs: list[Tensor], is_captured: list[bool], gs: Seeds, wanted: Sequence[Any]
) -> list[Any]:
    """The cotangents of the inputs of `function`. What a cell has captured cannot be swapped for a fresh source."""
    sources = [fresh_source(x) if want and not stays else x for x, want, stays in zip(inputs, wanted, is_captured)]
    floor = next(serials)
    with using(recording=True, trace=None):
        results = function(sources)
    seeds = [(results[i], g) for i, g in gs.items() if results[i] is not None]
    found = Tape([x for x, _ in seeds], floor).pull_back(seeds, {slot(x) for x, want in zip(sources, wanted) if want})
    return [dense(found.pop(slot(x), None)) if want else None for x, want in zip(sources, wanted)]


def _shortcut_rule(gs: list, outs: list, inputs: list, wanted: Sequence[Any], function: Any, is_captured: list) -> list:
    return _pulled_back(function, inputs, is_captured, {i: g for i, g in enumerate(gs) if g is not None}, wanted)


_STEPS = Op("batched", joint_rule=_rule)
_SHORTCUT = Op("gradient of batched", joint_rule=_shortcut_rule)


def _rows_used(table: Tensor, g: Tensor | None, marks: Tensor | None) -> np.ndarray:
    """Which rows of a table have a cotangent. Where that is known only at run time, all may."""
    if g is None or marks is None or is_symbolic(marks):
        return np.full(len(table), g is not None)
    return marks.numpy() != 0


def _needed_steps(steps: list[Step], is_live: list[np.ndarray]) -> list[Step]:
    """Only the calls that a cotangent reaches, since zeros would turn an infinity in any other into NaN.

    `is_live` says which results have a cotangent, and gains the arguments that get one from them.
    """
    needed = []
    for step in reversed(steps):
        team, reads, writes, kept = step.team, step.reads, step.writes, step.kept
        live = np.array([is_live[table][rows] for table, rows in zip(team.outputs, writes)])
        if not (chosen := live.any(0)).all():
            reads, writes, kept = reads[:, chosen], writes[:, chosen], {x: a[chosen] for x, a in kept.items()}
        for i, table in team.inputs.items():
            is_live[table][reads[i][(team.stages.reaches[i] @ live)[chosen]]] = True
        if chosen.any():
            given = tuple(bool(row.any()) and has for row, has in zip(live, team.closure.body.carries_gradient))
            needed.append(Step(step.depth, team, reads, writes, kept, given))
    return needed[::-1]


def _forward(steps: list[Step], tables: list[Tensor]) -> tuple[list[np.ndarray], list[Step]]:
    arrays, fixed, done = [np.array(x._value) for x in tables], cache(Team.fixed), []
    for step in steps:
        team, stage = step.team, step.team.stages.forward
        given = {team.stages.parameters[i]: arrays[table].take(step.reads[i], 0) for i, table in team.inputs.items()}
        found = stage(step.reads.shape[1], given, fixed(team))
        for table, rows, value in zip(team.outputs, step.writes, stage.outputs):
            arrays[table][rows] = found[value]
        done.append(step._replace(kept=found | given))
    return arrays, done


def _backward(steps: list[Step], gs: list[Any], tables: list[Tensor]) -> tuple[list[np.ndarray], dict[Place, Any]]:
    """The cotangents of the tables as they started, and of the weights."""
    totals = [np.zeros(x.shape, x.dtype) if g is None else np.array(g._value) for g, x in zip(gs, tables)]
    passes, fixed = defaultdict(list), cache(Team.fixed)
    for _, team, reads, writes, kept, given in reversed(steps):
        if any(given):
            backward = team.stages.backward(given)
            seeds = [totals[table].take(rows, 0) for table, rows, has in zip(team.outputs, writes, given) if has]
            found = backward.stage(reads.shape[1], kept | dict(zip(backward.seeds, seeds)), fixed(team))
            for i, g in backward.own.items():
                _add_rows(totals[team.inputs[i]], reads[i], found[g])
            passes[team, given].append((reads.shape[1], found))

    to_weights: dict[Place, Any] = {}
    for (team, given), parts in passes.items():
        for i, g in _to_weights(team, given, parts, fixed(team)).items():
            to_weights[team, i] = add_cotangents(to_weights.get((team, i)), g)
    return totals, to_weights


def _add_rows(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    if len(set(rows.tolist())) == len(rows):
        table[rows] += values
    else:
        np.add.at(table, rows, values)


def _to_weights(team: Team, given: tuple[bool, ...], parts: list[tuple[int, Arrays]], fixed: Arrays) -> dict[int, Any]:
    backward = team.stages.backward(given)

    def joined(value: Any) -> np.ndarray:
        return np.concatenate([found[value] for _, found in parts])

    factors = {value: joined(value) for value in backward.factors}
    totals = team.stages.totals(backward, sum(count for count, _ in parts), factors, fixed)
    found: dict[int, Any] = dict(zip(backward.summed, map(Tensor, totals)))
    for i, (rows, values) in backward.lookups.items():
        table, indices = team.weights[i], joined(rows).reshape(-1)
        found[i] = Pieces(table, [(Tensor(indices), Tensor(joined(values).reshape(len(indices), *table.shape[1:])))])
    return found
