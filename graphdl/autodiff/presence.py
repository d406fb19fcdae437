"""Cotangents that exist at some calls of a program only, such as those from a branch that may not be taken.

Zeros cannot stand in for a missing cotangent: a product with an infinity or a custom rule turns them into NaN, and an
optimiser still takes a step on them. So such a cotangent is `Pieces` with a flag, and what comes of it is masked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core import Flag, Pieces, Record, Tensor, record
from ..node import Op
from ..ops.cotangents import Cotangent, add_cotangents, both, dense, flagged, is_present, settled
from ..ops.elementwise import where
from .rules import apply_rules

_KEEP_ZEROS = frozenset(
    ["add", "assemble", "astype", "broadcast_to", "negative", "permute_dims", "reshape", "slice", "subtract", "where"]
)
"""Ops whose rules only move a cotangent about, so that zeros stay zeros in derivatives of any order."""


def only_if(flag: Flag, g: Cotangent | None) -> Cotangent | None:
    """`g` where the flag holds, and otherwise no cotangent, whatever `g` holds."""
    flag = settled(flag)
    if g is None or flag is False:
        return None
    if flag is True:
        return g
    parts = g.parts if isinstance(g, Pieces) else [(None, g)]
    return Pieces(g, [(place, _masked(values, flag)) for place, values in parts], both(flag, is_present(g)))


def _masked(x: Tensor, flag: Tensor) -> Tensor:
    return record(_MASK, [x, flag], {}, [where(flag, x, 0)._value])[0]


_MASK = Op("mask", rules=[lambda g, out, x, flag: only_if(flag, g), None])


def apply_rules_if_present(
    entry: Record, gs: Sequence[Cotangent | None], wanted: Sequence[Any]
) -> Sequence[Cotangent | None]:
    """`apply_rules`, for cotangents that may be in pieces and may have flags."""
    if entry.op.takes_flags:
        return apply_rules(entry, gs, wanted)
    if all(type(g) is not Pieces or g.present is True for g in gs):
        return apply_rules(entry, [dense(g) for g in gs], wanted)
    flags = [is_present(g) for g in gs]
    restrict = flagged if entry.op.name in _KEEP_ZEROS else only_if
    totals: list[Any] = [None] * len(wanted)
    # Rules are linear, so cotangents that come and go separately can go through them separately.
    for flag in {id(flag): flag for flag in flags if flag is not False}.values():
        found = apply_rules(entry, [dense(g) if own is flag else None for g, own in zip(gs, flags)], wanted)
        for i, g in enumerate(found):
            if g is not None:
                totals[i] = add_cotangents(totals[i], restrict(flag, g))
    return totals
