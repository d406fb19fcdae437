"""The backward walk on bare arrays, for when nothing is recorded or traced. `walk.py` is the same walk on tensors."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..core import REFUSAL, Pieces, Record, Slot, Tensor, beside, check_passable, gradient_slots, result_slots, slot
from ..devices.discovery import cpu_kernels
from ..ops.cotangents import Cotangent, add_cotangents, dense
from .rules import apply_raw_rules, apply_rules
from .transcript import Factors


class Viewed(NamedTuple):
    """The cotangent of `x[index]`, for an index of integers and slices, in an `x` of this shape."""

    index: Any
    values: Any
    shape: tuple[int, ...]


class _Sum:
    """A cotangent in parts, each kind of which is cheaper to add up all at once."""

    __slots__ = ("factors", "pieces", "views", "whole")

    def __init__(self, *parts: Any) -> None:
        self.whole: Any = None
        self.pieces: Any = None
        self.factors: list[Factors] = []
        self.views: list[Viewed] = []
        for part in parts:
            self.add(part)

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


class ArrayWalk:
    """One backward pass. Only the cotangents of the slots `needed` are worked out, or with None all."""

    def __init__(self, needed: set[Slot] | None = None, targets: Collection[Slot] = ()) -> None:
        self._needed, self._targets = needed, targets
        self._totals: dict[Slot, Any] = {}
        self._newest_first: list[tuple[int, Record]] = []  # a record is complete once all newer ones are done
        self._queued: set[Record] = set()  # those of several results, which must join the queue only once

    def pull_back(self, seeds: Collection[tuple[Tensor, Tensor]]) -> dict[Slot, Any]:
        """The cotangents of the leaves and the targets, as arrays or `Pieces`."""
        queue, needed, add, take = self._newest_first, self._needed, self._add, self._take
        with np.errstate(all="ignore"):
            for output, seed in seeds:
                if output.requires_grad:
                    add(output, seed._value)
            while queue:
                entry = heapq.heappop(queue)[1]
                if needed is None:
                    entry.is_walked = True
                    if entry.is_converted or entry.op is REFUSAL:
                        check_passable(entry, (output for output, _ in seeds))
                elif needed.isdisjoint(gradient_slots(entry)):
                    continue
                parts = entry.pullback(take(entry)) if entry.pullback else self._by_rules(entry)
                for x, part in zip(entry.inputs, parts):
                    if part is not None and (needed is None or slot(x) in needed):
                        add(x, part)
            return {key: _total(g) if type(g) in _IN_PARTS else g for key, g in self._totals.items()}

    def _add(self, x: Tensor, part: Any) -> None:
        origin = x._origin
        key = slot(x) if origin is None or x._position else origin
        total = self._totals.get(key)
        if total is None:
            self._totals[key] = part
            if type(origin) is Record and (len(origin.results) == 1 or self._is_first_mention(origin)):
                heapq.heappush(self._newest_first, (-origin.serial, origin))
        elif type(total) is _Sum:
            total.add(part)
        elif type(total) in _IN_PARTS or type(part) in _IN_PARTS:
            self._totals[key] = _Sum(total, part)
        else:
            self._totals[key] = total + part

    def _is_first_mention(self, entry: Record) -> bool:
        is_new = entry not in self._queued
        self._queued.add(entry)
        return is_new

    def _take(self, key: Slot) -> Any:
        g = self._totals.pop(key, None)
        if type(g) in _IN_PARTS:
            g = _total(g)
            g = dense(g)._value if type(g) is Pieces else g
        if key in self._targets and g is not None:
            self._totals[key] = g
        return g

    def _by_rules(self, entry: Record) -> Iterable[Any]:
        if entry.op.has_plain_rules:
            gs = [self._take(entry)]
            if (parts := apply_raw_rules(entry, gs[0])) is not None:
                return parts
        else:
            gs = [self._take(key) for key in result_slots(entry)]
        wanted = [key is not None and (self._needed is None or key in self._needed) for key in gradient_slots(entry)]
        found = apply_rules(entry, [None if g is None else Tensor(g) for g in gs], wanted) if any(wanted) else ()
        return [g._value if type(g) is Tensor else g for g in found]


def as_cotangent(found: Any, like: Tensor) -> Cotangent:
    """A result of `ArrayWalk`, on the device of `like`."""
    return found if type(found) is Pieces else beside(like, found)


def _total(g: Any) -> Any:
    if type(g) is Factors:
        return cpu_kernels["matmul"](*g)
    return (g if type(g) is _Sum else _Sum(g)).total()


def _sum_of_products(factors: list[Factors]) -> np.ndarray:
    left = np.concatenate([x.left.T for x in factors]).T
    return cpu_kernels["matmul"](left, np.concatenate([x.right for x in factors]))
