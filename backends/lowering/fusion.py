"""Groups statements into kernels.

Going backwards, a statement joins the earliest kernel that reads it, if that kernel reads it position for position.
That only ever delays a statement, so no cycle can form and no search is needed.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from .kernel import Step
from .launches import launch_of
from .statements import REDUCTIONS, Statement
from .views import Buffer, View

MAX_STATEMENTS = 64
"""Bounds a kernel, since the time to compile one grows faster than its length."""


@dataclass(eq=False)
class _Group:
    position: int
    body: list[Statement] = field(default_factory=list)  # last first, like the prologue
    prologue: list[Statement] = field(default_factory=list)
    root: Statement | None = None
    scatter: Statement | None = None

    @property
    def statements(self) -> list[Statement]:
        return [*self.prologue, *([self.root] if self.root else []), *self.body]

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for statement in self.statements for view in statement.operands} - self.writes

    @property
    def writes(self) -> set[Buffer]:
        return {statement.target.buffer for statement in self.statements}

    @property
    def may_fail(self) -> bool:
        return any(statement.op == "check_range" for statement in self.body)


Reader = tuple[_Group, list[Statement] | None]
"""A group that reads a buffer, and the part of it that could take the value in a register instead."""


def fuse(statements: list[Statement | Step], kept: set[Buffer], share_passes: bool) -> list[Step]:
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
            readers[view.buffer].append(
                (group, part if view.is_whole() and (statement.op, i) != ("gather", 0) else None)
            )
    groups.reverse()
    return [
        group if isinstance(group, Step) else launch_of(group.prologue[::-1], group.root, group.body[::-1], stored)
        for group in (_share_passes(groups) if share_passes else groups)
    ]


def _in_step(view: View) -> bool:
    return view.is_whole() and view.squeezed().shape == view.buffer.view().squeezed().shape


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
    theirs = group.root.operands[0] if group.root and part is group.prologue else part[0].target
    if theirs.squeezed().shape != statement.target.squeezed().shape:
        # A reshape lies between them, so one side takes the other's shape.
        takes_theirs = not _is_root(statement) and _reshape([statement], theirs.shape)
        if not takes_theirs and (group.root or group.scatter or not _reshape(part, statement.target.shape)):
            return None, None
    return group, part


def _reshape(statements: list[Statement], shape: tuple[int, ...]) -> bool:
    """Make element-wise statements run over `shape`, if strides can express that for all their views."""
    new: list[Any] = [[view.reshaped(shape) for view in (s.target, *s.operands)] for s in statements]
    if any(None in views for views in new):
        return False
    for statement, (target, *operands) in zip(statements, new):
        statement.target, statement.operands = target, tuple(operands)
    return True


def _share_passes(groups: list[_Group | Step]) -> list[_Group | Step]:
    """Move an element-wise group into the reduction that last walked the same state, so that one pass serves both.

    At batch size 1 this makes one kernel of a layer's backward product and the update of its weights.
    """
    groups = _scalars_first(groups)
    last_check = max((i for i, group in enumerate(groups) if group.may_fail), default=-1)
    last_reader: dict[Buffer, int] = {}
    last_writer: dict[Buffer, int] = {}
    remaining = []
    for i, group in enumerate(groups):
        reads, place = group.reads, i
        if isinstance(group, _Group) and not group.root and all(statement.defines for statement in group.body):
            ready = max(last_check, *(last_writer.get(buffer, -1) for buffer in reads), -1)
            for view in _state_walked(group.body):
                host = groups[position := last_reader.get(view.buffer, -1)]
                if position > ready and isinstance(host, _Group) and _can_share(host, group, view):
                    host.prologue[:0], place = group.body, position
                    break
        last_reader.update({buffer: max(place, last_reader.get(buffer, -1)) for buffer in reads})
        last_writer.update(dict.fromkeys(group.writes, place))
        remaining += [group] * (place == i)
    return remaining


def _state_walked(part: list[Statement]) -> list[View]:
    views = [view for statement in part if statement.op != "gather" for view in statement.operands]
    return [view for view in views if not view.buffer.temporary and view.size > 1 and _in_step(view)]


def _can_share(host: _Group, group: _Group, walked: View) -> bool:
    short = len(host.prologue) + len(group.body) <= MAX_STATEMENTS
    wide = walked.squeezed().shape[-1] >= 8  # a reduction lays its vectors across narrow rows, which is slow to write
    return short and wide and any(view.buffer is walked.buffer for view in _state_walked(host.prologue))


def _scalars_first(groups: list[_Group | Step]) -> list[_Group | Step]:
    """Numbers that depend on the call's inputs and state alone, such as a rate, go ahead of everything."""
    early: list[_Group | Step] = []
    rest: list[_Group | Step] = []
    late_buffers: set[Buffer] = set()
    for group in groups:
        is_scalar = (
            isinstance(group, _Group) and not group.root and group.body[0].defines and group.body[0].target.size == 1
        )
        if is_scalar and not group.may_fail and late_buffers.isdisjoint(group.reads):
            early.append(group)
        else:
            rest.append(group)
            late_buffers.update(group.writes)
    return early + rest
