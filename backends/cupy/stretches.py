"""Commands with their kernels bound to a program's table, and each stretch of kernels as one call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .commands import Command, Repeat, Run, has_checks
from .graphs import MOST_LAUNCHES, Work, as_one_call
from .places import Places
from .table import FIRST_CHECK, REPORT, UNGUARDED, Table, by_value
from .writer import CHECK, STAGE, TABLE

_VERDICT = "the table's note of a failed check"  # the host waits for whatever writes to it


class Stretch(NamedTuple):
    launch: Callable[[], None]
    checks: bool


class Binder(NamedTuple):
    table: Table
    places: Places
    functions: Mapping[str, Any]

    def bound(self, commands: list[Command], reports: bool = False) -> list[Any]:
        """`commands` with stretches in place of the runs. With `reports`, the host is told once all checks are done."""
        last_check = max((i for i, x in enumerate(commands) if has_checks(x)), default=-1) if reports else -1
        items: list[Any] = []
        for i, command in enumerate(commands):
            if type(command) is Run:
                items += self._works(command)
            else:
                items.append(command._replace(body=self.bound(command.body)) if type(command) is Repeat else command)
            if i == last_check:
                words = [self.table.address, self.table.open_mailbox()]
                items.append(Work(self._launch(REPORT, (1,), (1,), words), [], [_VERDICT]))
        groups = itertools.groupby(items, lambda item: type(item) is Work)
        return [item for is_work, group in groups for item in (_stretches(list(group)) if is_work else group)]

    def _works(self, run: Run) -> list[Work]:
        words = list(run.code.words)
        words[TABLE], words[CHECK] = self.table.address, run.check
        for word, (buffer, offset) in run.operands.items():
            words[word] = self.places[buffer].as_word(offset * buffer.dtype.itemsize)
        reads: list[Hashable] = [self.places[buffer] for buffer in run.reads]
        writes: list[Hashable] = [self.places[buffer] for buffer in run.writes]
        if run.check != UNGUARDED:
            (writes if run.check >= FIRST_CHECK else reads).append(_VERDICT)
        works = []
        for grid, block, stage in run.code.passes:
            words[STAGE] = stage
            works.append(Work(self._launch(run.code.name, grid, block, words), reads, writes))
        return works

    def _launch(self, name: str, grid: tuple[int, ...], block: tuple[int], words: list[int]) -> Callable[[], None]:
        return functools.partial(self.functions[name], grid, block, (by_value(np.array(words, np.int64)),))


def _stretches(works: list[Work]) -> list[Stretch]:
    parts = [works[start : start + MOST_LAUNCHES] for start in range(0, len(works), MOST_LAUNCHES)]
    return [Stretch(as_one_call(part), any(_VERDICT in work.writes for work in part)) for part in parts]
