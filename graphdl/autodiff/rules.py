"""Calling the gradient rules of one record: on tensors, or through a transcript on bare arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core import Record, Tensor, asarray, carries_gradient, kind_of, modes, result_of, using
from ..ops.cotangents import Cotangent
from ..ops.reductions import sum_to_shape
from .transcript import Transcript

_MOST_TRANSCRIPTS = 4096

RawRule = Callable[..., Sequence[Any]]
"""(g, out, *inputs) -> a cotangent or None for each input, all of them arrays."""

_raw_rules: dict[Any, RawRule | None] = {}


def apply_rules(entry: Record, gs: Sequence[Cotangent | None], wanted: Sequence[Any]) -> list[Cotangent | None]:
    """From the cotangents of the results of `entry`, one for each input that is `wanted` and gets any."""
    if modes.precision != "float32":  # a product's gradient has that product's precision, and not the block's
        with using(precision="float32"):
            return apply_rules(entry, gs, wanted)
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


def apply_raw_rules(entry: Record, g: Any) -> Sequence[Any] | None:
    """`apply_rules` on arrays, for a primitive's record and all inputs that carry a gradient; or None, if not yet."""
    kind, arrays = kind_of(entry)
    rule = _raw_rules.get(kind)
    if rule is None:
        if len(_raw_rules) >= _MOST_TRANSCRIPTS:
            _raw_rules.clear()
        # A number may never come again. Until it does, the rules run on tensors, which gives the same bits.
        if kind not in _raw_rules and len(arrays) < len(entry.inputs):
            _raw_rules[kind] = None
            return None
        rule = _raw_rules[kind] = _transcribed(entry, g)
    return rule(g, entry.results[0], *arrays)


def _transcribed(entry: Record, g: Any) -> RawRule:
    wanted = list(map(carries_gradient, entry.inputs))
    transcript = Transcript()
    seed, out = Tensor(transcript.argument(g)), transcript.argument(entry.results[0])
    inputs = [Tensor(transcript.argument(x._value)) if type(x) is Tensor else x for x in entry.inputs]
    with transcript.active():
        found: list[Any] = apply_rules(Record(entry.op, inputs, entry.attrs, [out]), [seed], wanted)
    return transcript.as_rule([None if x is None else x._value for x in found])
