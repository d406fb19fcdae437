"""The calls of batched cells that are waiting, and the steps in which they run.

Every argument and result is a row of the table for its type. A step gathers rows, runs a cell on all of them, and
writes other rows. No row is written twice, so the backward pass finds in the tables all that the steps read.

Zeros in a table's cotangent cannot say whether a row was used. So each table comes with marks, one a row, and reading a
row gives its mark a cotangent of 1. The backward pass leaves out the rows whose marks got none.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from ..core import ALIAS, Tensor, as_number, asarray, record, using
from ..eager.views import getitem
from ..node import Op
from ..ops.creation import ones_like
from ..ops.windows import gather
from .closure import Closure
from .stages import Stages
from .steps import Schedule, Step, Team, run_steps
from .table import NUMBERS, Kind, Table

_USED = Op(ALIAS, rules=[lambda g, out, mark, x: ones_like(mark), lambda g, out, mark, x: g])


class Results:
    """A table as deferred tensors know it. It keeps the agenda alive, and nothing else does."""

    __slots__ = ("__weakref__", "agenda", "kind", "table", "type")

    def __init__(self, agenda: Agenda, table: Table) -> None:
        self.agenda, self.table, self.kind, self.type = agenda, table, table.kind, table.type

    def take(self, rows: int | np.ndarray, with_gradient: bool) -> Tensor:
        def picked(x: Tensor) -> Tensor:
            return getitem(x, rows) if type(rows) is int else gather(x, asarray(rows))

        with using(recording=with_gradient, trace=None):
            table, marks = map(asarray, self.agenda.finish()[self.table.position])
            found = picked(table)
            if type(rows) is int and self.kind in NUMBERS:
                return as_number(found.detach())
            return record(_USED, [picked(marks), found], {}, [found._value])[0] if found.requires_grad else found


class Group:
    """The calls of one trace that have seen the same values of its Variables."""

    def __init__(
        self, closure: Closure, stages: dict, state: list[Tensor], inputs: list[Table], outputs: list[Table]
    ) -> None:
        self.closure, self.stages, self.state, self.inputs, self.outputs = closure, stages, state, inputs, outputs
        self.epoch = -1  # when `state` was last found to be current
        self.calls: list[int] = []  # for each call its depth, the rows of its inputs, and those of its outputs

    def as_team(self) -> tuple[Team, np.ndarray]:
        """With the calls as rows of an array. A matrix that every call is given counts as a weight."""
        calls = np.array(self.calls, np.int64).reshape(-1, 1 + len(self.inputs) + len(self.outputs))
        shared = {
            i: table.tensors[rows[0]]
            for i, (table, rows) in enumerate(zip(self.inputs, calls[:, 1:].T))
            if len(table.type.shape) > 1 and rows[0] in table.tensors and (rows == rows[0]).all()
        }
        weights = shared | dict(enumerate([*self.state, *self.closure.body.captured], len(self.inputs)))
        mapped = tuple(i not in weights for i in range(len(self.closure.body.parameters)))
        if mapped not in self.stages:
            self.stages[mapped] = Stages(self.closure, mapped)
        inputs = {i: table.position for i, table in enumerate(self.inputs) if i not in shared}
        outputs = [table.position for table in self.outputs]
        return Team(self.closure, self.stages[mapped], weights, inputs, outputs), calls


class Agenda:
    def __init__(self) -> None:
        self.is_open = True  # whether more calls may join
        self.tables: dict[Kind, Table] = {}
        self.groups: list[Group] = []
        self.latest: dict[Any, Group] = {}  # by trace
        self._finished: list[tuple[Tensor, Tensor]] | None = None

    def table(self, kind: Kind) -> Table:
        if kind not in self.tables:
            self.tables[kind] = Table(kind, len(self.tables))
        return self.tables[kind]

    def results_of(self, table: Table) -> Results:
        results = Results(self, table)
        table.results = weakref.ref(results)
        return results

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """The full tables and their marks. If a call fails, every attempt to read a result raises its error."""
        if self._finished is None:
            self.is_open = False
            with using(recording=True, trace=None):
                self._finished = run_steps(Schedule(self._steps(), list(self.tables.values())))
            self.groups, self.latest = [], {}
        return self._finished

    def _steps(self) -> list[Step]:
        """Calls of one group and depth do not depend on each other. A group that feeds no call runs last, as one."""
        teams = [group.as_team() for group in self.groups if group.calls]
        is_read = [np.zeros(table.rows, bool) for table in self.tables.values()]
        for team, calls in teams:
            for i, table in team.inputs.items():
                is_read[table][calls[:, 1 + i]] = True
        steps = []
        for team, calls in teams:
            depths, (reads, writes) = calls[:, 0], np.split(calls[:, 1:].T, [calls.shape[1] - 1 - len(team.outputs)])
            if not any(is_read[table][rows].any() for table, rows in zip(team.outputs, writes)):
                depths = np.full_like(depths, np.iinfo(np.int64).max)
            order = np.argsort(depths, stable=True)
            for chosen in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1):
                steps.append(Step(depths[chosen[0]], team, reads[:, chosen], writes[:, chosen], {}))
        return sorted(steps, key=lambda step: step.depth)
