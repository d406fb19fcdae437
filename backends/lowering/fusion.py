"""Groups statements into kernels.

Going backwards, a statement joins the earliest kernel that reads it, if that kernel reads it position for position.
That only ever delays a statement, so no cycle can form and no search is needed.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from .kernel import Step
from .launches import launch_of
from .statements import REDUCTIONS, Statement
from .views import Buffer

MAX_STATEMENTS = 64
"""Bounds a kernel, since the time to compile one grows faster than its length."""


@dataclass(eq=False)
class _Group:
    position: int
    body: list[Statement] = field(default_factory=list)  # last first, like the prologue
    prologue: list[Statement] = field(default_factory=list)
    root: Statement | None = None
    scatter: Statement | None = None


Reader = tuple[_Group, list[Statement] | None]
"""A group that reads a buffer, and the part of it that could take the value in a register instead."""


def fuse(statements: list[Statement | Step], kept: set[Buffer]) -> list[Step]:
    readers: dict[Buffer, list[Reader]] = defaultdict(list)
    stored = set(kept)
    groups: list[_Group | Step] = []
    for position, statement in reversed(list(enumerate(statements))):
        if isinstance(statement, Step):
            groups.append(statement)
            for buffer in statement.reads:
                readers[buffer].append((_Group(position), None))
            continue
        uses = readers[statement.target.buffer]
        if statement.defines and not uses and statement.target.buffer not in kept and statement.op != "check_range":
            continue
        group, part = _host_for(statement, uses)
        if group is None or part is None:
            group = _Group(position, scatter=statement if statement.op == "scatter" else None)
            part = group.body
            groups.append(group)
            stored.add(statement.target.buffer)
        elif any(reader is not group for reader, _ in uses):
            stored.add(statement.target.buffer)

        if _is_root(statement):
            group.root = statement
            part = None if statement.op == "matmul" else group.prologue
        else:
            part.append(statement)
        for i, view in enumerate(statement.operands):
            in_step = view.is_whole() and view.squeezed().shape == view.buffer.view().squeezed().shape
            readers[view.buffer].append((group, part if in_step and (statement.op, i) != ("gather", 0) else None))
    return [
        group if isinstance(group, Step) else launch_of(group.prologue[::-1], group.root, group.body[::-1], stored)
        for group in reversed(groups)
    ]


def _is_root(statement: Statement) -> bool:
    return statement.op == "matmul" or statement.op in REDUCTIONS


def _host_for(statement: Statement, uses: list[Reader]) -> Reader | tuple[None, None]:
    # A check runs by itself, so that it can come before every write to a Variable.
    if not uses or not statement.defines or statement.op in ("check_range", "cumulative_sum"):
        return None, None
    group, part = min(uses, key=lambda use: use[0].position)
    if part is None or len(part) >= MAX_STATEMENTS or any(g is group and p is not part for g, p in uses):
        return None, None
    if _is_root(statement) and (group.root or group.scatter):
        return None, None
    if group.scatter and any(view.buffer is group.scatter.base for view in statement.operands):
        return None, None  # it would stop the scatter from working in place
    return group, part
