"""Calling the gradient rules of one record: on tensors, or through a transcript on bare arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core import Record, Tensor, asarray, result_of
from ..ops.cotangents import Cotangent
from ..ops.reductions import sum_to_shape
from .transcript import Transcript

_MOST_TRANSCRIPTS = 4096

RawRule = Callable[..., Sequence[Any]]
"""(g, out, *inputs) -> a cotangent or None for each input, all of them arrays."""

_raw_rules: dict[Any, RawRule | None] = {}


def apply_rules(entry: Record, gs: Sequence[Tensor | None], wanted: Sequence[Any]) -> list[Cotangent | None]:
    """From the cotangents of the results of `entry`, one for each input that is `wanted` and gets any."""
    op, inputs, attrs = entry.op, entry.inputs, entry.attrs
    if op.joint_rule:
        outs = [result_of(entry, position) for position in range(len(gs))]
        found = op.joint_rule(gs, outs, inputs, wanted, **attrs)
    else:
        out = result_of(entry)
        found = [rule(gs[0], out, *inputs, **attrs) if rule and want else None for rule, want in zip(op.rules, wanted)]
    return [fitted(g, x) if want else None for g, x, want in zip(found, inputs, wanted)]


def fitted(g: Any, x: Tensor) -> Any:
    """Rules leave it to the walk to undo NumPy's broadcasting and promotion."""
    if type(g) is not Tensor:
        return g
    if g._value.shape != x._value.shape:
        g = sum_to_shape(g, x.shape)
    return g if g._value.dtype == x._value.dtype else asarray(g, x.dtype)


def raw_rule(entry: Record, g: Any, wanted: Sequence[Any]) -> tuple[RawRule | None, list[Any]]:
    """The rules of a primitive's record as one function of arrays, if there is one yet, and the inputs' arrays."""
    key: list[Any] = [entry.op, *wanted, *entry.attrs.values()]
    arrays, has_numbers = [], False
    for x in entry.inputs:
        if type(x) is Tensor:
            array = x._value
            arrays.append(array)
            key += array.shape, array.dtype
        else:
            has_numbers = True
            key += x or repr(x), type(x)  # 0.0 equals -0.0
    signature = tuple(key)
    rule = _raw_rules.get(signature)
    if rule is None:
        if len(_raw_rules) >= _MOST_TRANSCRIPTS:
            _raw_rules.clear()
        # A number may never come again. Until it does, the rules run on tensors, which gives the same bits.
        is_worth_it = signature in _raw_rules or not has_numbers
        rule = _raw_rules[signature] = _transcribed(entry, g, wanted) if is_worth_it else None
    return rule, arrays


def _transcribed(entry: Record, g: Any, wanted: Sequence[Any]) -> RawRule:
    transcript = Transcript()
    seed, out = Tensor(transcript.argument(g)), transcript.argument(entry.results[0])
    inputs = [Tensor(transcript.argument(x._value)) if type(x) is Tensor else x for x in entry.inputs]
    with transcript.active():
        found: list[Any] = apply_rules(Record(entry.op, inputs, entry.attrs, [out]), [seed], wanted)
    return transcript.as_rule([None if x is None else x._value for x in found])
