"""Running the steps of batched cells as one record of the tape.

`_in_ops` says what they mean, and serves other devices and derivatives of higher order. The rest does the same work on
arrays, in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.walk import Tape
from ..core import Pieces, Tensor, asarray, fresh_source, is_symbolic, modes, record, slot, using
from ..devices.discovery import accelerators
from ..node import Op, serials
from ..ops.cotangents import add_cotangents, dense
from ..ops.windows import gather, scatter
from .closure import Closure
from .mapping import Mapped, run_mapped
from .stages import Arrays, Stages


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


def run_steps(steps: list[Step], tables: list[Tensor]) -> list[Tensor]:
    """The tables after these steps."""
    if accelerators:
        return _in_ops(steps, tables, {})
    teams = list(dict.fromkeys(step.team for step in steps))
    arrays, fixed, kept = [np.array(x._value) for x in tables], {team: team.fixed() for team in teams}, []
    for _, team, reads, writes in steps:
        given = {team.stages.parameters[i]: arrays[table].take(reads[i], 0) for i, table in team.inputs.items()}
        found = team.stages.forward(reads.shape[1], given, fixed[team])
        for table, rows, value in zip(team.outputs, writes, team.stages.forward.outputs):
            arrays[table][rows] = found[value]
        kept.append(found | given)
    places = [(team, i) for team in teams for i in team.weights]
    inputs = tables + [team.weights[i] for team, i in places]
    return record(_STEPS, inputs, {"steps": steps, "places": places, "kept": kept}, arrays)


def _in_ops(steps: list[Step], tables: list[Tensor], sources: dict[tuple[Team, int], Tensor]) -> list[Tensor]:
    """`sources` stand for weights."""
    tables = list(tables)
    for _, team, reads, writes in steps:
        body, trace = team.closure.body, team.closure.trace
        operands = {i: sources.get((team, i), weight) for i, weight in team.weights.items()}
        operands |= {i: gather(tables[table], asarray(reads[i])) for i, table in team.inputs.items()}
        mapped = tuple(i in team.inputs for i in range(len(body.parameters)))
        call = Mapped(body, trace, mapped, (False,) * len(body.results), reads.shape[1])
        results, _ = run_mapped(call, [operands[i] for i in range(len(mapped))], trace.checks, in_a_graph=False)
        for table, rows, values in zip(team.outputs, writes, results):
            tables[table] = scatter(tables[table], asarray(rows), values, add=False)
    return tables


def _rule(
    gs: list[Any], outs: Any, inputs: list[Tensor], wanted: Sequence[Any], steps: list[Step], places: list, kept: list
) -> list:
    if not (modes.recording or modes.trace or any(is_symbolic(g) for g in gs if g is not None)):
        to_tables, to_weights = _backward(steps, kept, gs, inputs)
        return to_tables + [to_weights.get(place) for place in places]
    count = len(gs)
    # What a cell has captured cannot be swapped for a source of its own, and is found where the tape leaves off.
    is_captured = [False] * count + [i >= len(team.stages.parameters) for team, i in places]
    sources = [fresh_source(x) if want and not stays else x for x, want, stays in zip(inputs, wanted, is_captured)]
    floor = next(serials)
    with using(recording=True, trace=None):
        tables = _in_ops(steps, sources[:count], dict(zip(places, sources[count:])))
    seeds = [(x, g) for x, g in zip(tables, gs) if g is not None]
    found = Tape(tables, floor).pull_back(seeds, {slot(x) for x, want in zip(sources, wanted) if want})
    return [dense(found.pop(slot(x), None)) if want else None for x, want in zip(sources, wanted)]


_STEPS = Op("batched", joint_rule=_rule)


def _backward(steps: list[Step], kept: list[Arrays], gs: list[Any], starts: list[Tensor]) -> tuple[list, dict]:
    """The cotangents of the tables as they started, and of the weights. Calls that no cotangent reaches are skipped."""
    totals = [np.zeros(x.shape, x.dtype) if g is None else np.array(g._value) for g, x in zip(gs, starts)]
    is_live = [x.any(tuple(range(1, x.ndim))) for x in totals]
    passes, fixed = defaultdict(list), {team: team.fixed() for team in {step.team for step in steps}}
    for (_, team, reads, writes), known in zip(reversed(steps), reversed(kept)):
        carries = team.closure.body.carries_gradient
        live = np.array([is_live[table][rows] & has for table, rows, has in zip(team.outputs, writes, carries)])
        if not live.any():
            continue
        if not (chosen := live.any(0)).all():
            reads, writes, known = reads[:, chosen], writes[:, chosen], {x: a[chosen] for x, a in known.items()}
        given = (*(bool(row.any()) for row in live), *(False,) * len(team.closure.written))
        backward = team.stages.backward(given)
        seeds = [totals[table].take(rows, 0) for table, rows, has in zip(team.outputs, writes, given) if has]
        found = backward.stage(reads.shape[1], known | dict(zip(backward.seeds, seeds)), fixed[team])
        for i, g in backward.own.items():
            _add_rows(totals[team.inputs[i]], reads[i], found[g])
            is_live[team.inputs[i]][reads[i]] = True
        passes[team, given].append((reads.shape[1], found))

    to_weights: dict[tuple[Team, int], Any] = {}
    for (team, given), parts in passes.items():
        for i, g in _to_weights(team, given, parts, fixed[team]).items():
            to_weights[team, i] = add_cotangents(to_weights.get((team, i)), g)
    return [Tensor(x) if x.dtype.kind == "f" else None for x in totals], to_weights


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
