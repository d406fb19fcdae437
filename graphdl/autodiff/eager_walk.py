"""The backward walk on bare arrays, for when nothing is recorded or traced. `walk.py` is the same walk on tensors."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import GradientError, located
from ..core import REFUSAL, Pieces, Record, Slot, Tensor, beside, gradient_slots, result_slots, slot
from ..devices.discovery import cpu_kernels
from ..ops.cotangents import Cotangent, add_cotangents, dense
from .rules import apply_rules, raw_rule
from .transcript import Factors


class Viewed(NamedTuple):
    """The cotangent of `x[index]`, for an index of integers and slices, in an `x` of this shape."""

    index: Any
    values: Any
    shape: tuple[int, ...]


class _Sum:
    """A cotangent in parts, each kind of which is cheaper to add up all at once."""

    __slots__ = ("factors", "pieces", "views", "whole")

    def __init__(self, first: Any) -> None:
        self.whole: Any = None
        self.pieces: Any = None
        self.factors: list[Factors] = []
        self.views: list[Viewed] = []
        self.add(first)

    def add(self, part: Any) -> None:
        kind = type(part)
        if kind is Factors:
            self.factors.append(part)
        elif kind is Viewed:
            self.views.append(part)
        elif kind is Pieces:
            self.pieces = add_cotangents(self.pieces, part)
        else:
            self.whole = part if self.whole is None else self.whole + part

    def total(self) -> Any:
        """An array, or `Pieces` if there is nothing else."""
        if self.factors:
            self.add(_sum_of_products(self.factors))
        if self.views:
            first = self.views[0]
            whole = np.zeros(first.shape, first.values.dtype)
            for index, values, _ in self.views:
                whole[index] += values
            self.add(whole)
        if type(self.pieces) is Pieces and self.whole is None:
            return self.pieces
        if self.pieces is not None:
            self.add(dense(self.pieces)._value)
        return self.whole


_IN_PARTS = frozenset({_Sum, Factors, Viewed, Pieces})


def pull_back_arrays(
    seeds: Iterable[tuple[Tensor, Tensor]], needed: set[Slot] | None, keep: set[Slot]
) -> dict[Slot, Any]:
    """The cotangents of the leaves and of the slots in `keep`. Only those `needed` are worked out, or with None all."""
    totals: dict[Slot, Any] = {}
    newest_first: list[tuple[int, Record]] = []
    waiting: set[Record] = set()  # those of several results, which must join the queue only once

    def add(key: Slot, part: Any) -> None:
        total = totals.get(key)
        if total is None:
            totals[key] = part
            entry = key[0] if type(key) is tuple else key
            if type(entry) is Record and (len(entry.results) < 2 or entry not in waiting):
                heapq.heappush(newest_first, (-entry.serial, entry))
                if len(entry.results) > 1:
                    waiting.add(entry)
        elif type(total) is _Sum:
            total.add(part)
        elif type(total) in _IN_PARTS or type(part) in _IN_PARTS:
            totals[key] = total = _Sum(total)
            total.add(part)
        else:
            totals[key] = total + part

    def take(key: Slot) -> Any:
        g = totals.pop(key, None)
        if type(g) in _IN_PARTS:
            g = _total(g)
            g = dense(g)._value if type(g) is Pieces else g
        if key in keep and g is not None:
            totals[key] = g
        return g

    with np.errstate(all="ignore"):
        for output, seed in seeds:
            if output.requires_grad:
                add(slot(output), seed._value)
        while newest_first:
            _, entry = heapq.heappop(newest_first)
            slots = gradient_slots(entry)
            if needed is not None:
                slots = [key if key in needed else None for key in slots]
                if all(key is None for key in slots) and entry.op is not REFUSAL:
                    continue
            else:
                entry.is_walked = True
            if entry.pullback:
                parts = entry.pullback(take(entry))
            else:
                parts = _by_rules(entry, [take(key) for key in result_slots(entry)], slots)
            for key, part in zip(slots, parts):
                if key is not None and part is not None:
                    add(key, part)
        return {key: _total(g) if type(g) in _IN_PARTS else g for key, g in totals.items()}


def as_cotangent(found: Any, like: Tensor) -> Cotangent:
    """A result of `pull_back_arrays`, on the device of `like`."""
    return found if type(found) is Pieces else beside(like, found)


def _by_rules(entry: Record, gs: list[Any], slots: list[Slot]) -> Iterable[Any]:
    if entry.op is REFUSAL:
        raise located(GradientError, entry.attrs["reason"])
    wanted = [key is not None for key in slots]
    if entry.op.has_plain_rules and len(gs) == 1:
        rule, arrays = raw_rule(entry, gs[0], wanted)
        if rule:
            return rule(gs[0], entry.results[0], *arrays)
    if not any(wanted):
        return ()
    found = apply_rules(entry, [None if g is None else Tensor(g) for g in gs], wanted)
    return [g._value if type(g) is Tensor else g for g in found]


def _total(g: Any) -> Any:
    if type(g) is Factors:
        return cpu_kernels["matmul"](*g)
    return (g if type(g) is _Sum else _Sum(g)).total()


def _sum_of_products(factors: list[Factors]) -> np.ndarray:
    left = np.concatenate([x.left.T for x in factors]).T
    return cpu_kernels["matmul"](left, np.concatenate([x.right for x in factors]))
