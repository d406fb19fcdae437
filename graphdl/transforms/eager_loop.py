"""A loop on data: Python's own, with the types and gradients that the traced loop gives."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..autodiff.walk import Tape
from ..base.errors import TraceError
from ..core import Tensor, Variable, asarray, is_number, is_symbolic, record, slot
from ..node import Op
from ..ops.creation import zeros, zeros_like
from ..ops.joining import pad, stack
from .cell import Step, same_type, trace_step
from .loop_node import Extent


def eager_loop(
    step: Step, carries: list[Tensor], xs: list[Tensor], extent: Extent
) -> tuple[list[Tensor], list[Tensor]]:
    steps = int(extent.steps)
    spare = (extent.capacity or 0) - steps
    if not steps:
        return _no_steps(step, carries, xs, spare)
    rows: list[list[Tensor]] = []
    for i in reversed(range(steps)) if extent.reverse else range(steps):
        before = carries
        carries, ys = step(carries, [x[i] for x in xs])
        if ys:
            rows.append(ys)

    final_carries, final_ys = _settled(step, before, carries, ys, xs)
    stacks = []
    for column, like in zip(zip(*rows), final_ys):
        dtype = max([like, *reversed(column)], key=_precedence).dtype
        parts = [y if y.dtype == dtype else asarray(y, dtype) for y in column]
        stacked = stack(parts[::-1] if extent.reverse else parts)
        stacks.append(pad(stacked, [(0, spare)] + [(0, 0)] * like.ndim))
    return [asarray(x, like.dtype) for x, like in zip(carries, final_carries)], stacks


def _precedence(y: Tensor) -> tuple[int, bool]:
    """The last step's y decides the dtype, unless it is a number or of a lower kind, as one from `gd.cond` may be."""
    return {"b": 0, "f": 2}.get(y.dtype.kind, 1), not is_number(y)


def eager_while(step: Step, carries: list[Tensor], extent: Extent) -> list[Tensor]:
    """Steps for as long as the first carry is true."""
    before = None
    for _step in range(int(extent.steps)):
        if not carries[0]:
            break
        before, (carries, _) = carries, step(carries, [])
    final = carries
    if before:
        final, _ = _settled(step, before, carries, [], [])
    elif any(map(is_number, carries)):
        with suppress(Exception):  # the body was not to run, so its errors are not the caller's
            final = trace_step(step, carries, [], compiling=True).new
    return [asarray(x, like.dtype) for x, like in zip(carries, final)]


def _settled(
    step: Step, before: list[Tensor], carries: list[Tensor], ys: list[Tensor], xs: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Carries and ys in the dtypes that they have once no carry changes from a number to a tensor any more.

    Those of the last step will do, unless the loop was so short that it still changed a carry that they may show.
    """
    outgrown = {old.dtype for old, new in zip(before, carries) if not same_type(old, new)}
    if any(x.dtype in outgrown for x in [*ys, *filter(is_number, carries)]):
        with suppress(TraceError):  # such a cell has no traced loop to agree with
            traced = trace_step(step, carries, xs, compiling=True)
            return traced.new, traced.ys
    return carries, ys


def _no_steps(step: Step, carries: list[Tensor], xs: list[Tensor], spare: int) -> tuple[list[Tensor], list[Tensor]]:
    """The cell is traced, to learn the types of the ys and which weights get a gradient of zero, as when compiled."""
    traced = trace_step(step, carries, xs, compiling=True)
    carries = [asarray(x) for x in traced.first]
    leaves = [Tape([x], traced.trace.floor).leaves for x in traced.new + traced.ys]
    sources: dict[Any, Tensor] = dict(zip(traced.carries + traced.xs, carries + xs))
    for found in leaves:
        for key, x in found.items():
            if isinstance(key, Variable):
                sources.setdefault(key, key._read())
            elif not is_symbolic(x):
                sources.setdefault(key, x)

    results = carries + [zeros((spare, *y.shape), y.dtype) for y in traced.ys]
    if any(x.requires_grad for x in sources.values()):
        reached = [{i for i, key in enumerate(sources) if key in found} for found in leaves]
        attrs = {"reached": reached, "carries": len(carries)}
        results = record(_NO_STEPS, list(sources.values()), attrs, [x._value for x in results])
    return results[: len(carries)], results[len(carries) :]


def _no_steps_rule(gs: list, outs: list, inputs: list, wanted: Any, reached: list[set[int]], carries: int) -> list:
    """`reached` has, for each result, the inputs that one step makes it depend on."""
    fed = {i for g, found in zip(gs, reached) if g is not None for i in found}
    for _ in range(carries):
        fed = fed.union(*(reached[i] for i in fed if i < carries))
    cotangents = {i: zeros_like(inputs[i]) for i in fed if isinstance(slot(inputs[i]), Variable)}
    cotangents |= {i: g for i, g in enumerate(gs[:carries]) if g is not None}
    return [cotangents.get(i) for i in range(len(inputs))]


_NO_STEPS = Op("no steps", joint_rule=_no_steps_rule)
