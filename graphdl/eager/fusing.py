"""`fused`: the decorator that makes a function of tensors one step of eager code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ..autodiff.transcript import Transcript
from ..base.errors import TraceError
from ..core import Plan, Tensor, modes, no_grad, planned
from ..node import Op
from ..ops.creation import zeros_like
from .calls import OPEN, Call
from .native import Runner, Strategy, flat_kernels, shaped_programs

Function = TypeVar("Function", bound=Callable[..., Any])


def fused(function: Function, native: Strategy | None = None) -> Function:
    """`function`, which gives one tensor from its arguments alone, as one step and one entry of the tape.

    It runs from a transcript of its NumPy kernels, or as machine code where the strategy `native` offers some. Its
    derivatives of every order come from the rules of the ops inside it, and are fused in the same way.
    """

    def make_plan(arguments: list[Any], names: tuple[str, ...]) -> Plan | None:
        call = Call(function, tuple(OPEN if isinstance(x, Tensor) else x for x in arguments), names)
        inputs = [x for x in arguments if isinstance(x, Tensor)]
        wanted = tuple(x.requires_grad and modes.recording for x in inputs)
        try:
            with no_grad():
                run = (native and native(call, inputs, wanted)) or _transcribed(call, inputs, wanted)
        except TraceError:
            return None  # it looks at its data, so only the ops themselves can run it
        return Plan(_op_of(call, repr(call.arguments), native), run)

    return cast(Function, planned(function, make_plan))


def elementwise(function: Function) -> Function:
    """`fused`, for a function that treats every element by itself."""
    return fused(function, flat_kernels)


def composite(function: Function) -> Function:
    """`fused`, for any function that gains from native code on large tensors."""
    return fused(function, shaped_programs)


def _transcribed(call: Call, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> Runner:
    transcript = Transcript()
    arguments = [Tensor(transcript.argument(x._value)) for x in inputs]
    marks = []

    def make_seed(result: Tensor) -> Tensor:
        marks.append(transcript.mark())
        return Tensor(transcript.argument(np.ones(result.shape, result.dtype)))

    with transcript.active():
        result, found = call.differentiate(arguments, wanted, make_seed)
    if found is None:
        return transcript.as_function(result._value, transcript.mark(), None)
    return transcript.as_function(result._value, marks[0], [None if g is None else g._value for g in found])


@functools.lru_cache(maxsize=1024)
def _op_of(call: Call, spelling: str, native: Strategy | None) -> Op:
    """The op that stands for `call` on the tape. `spelling` tells settings apart that are equal, such as 1 and 1.0."""
    name = call.function.__name__.strip("_")

    def rule_for(position: int) -> Callable[..., Tensor]:
        def cotangent(g: Tensor, *inputs: Tensor) -> Tensor:
            wanted = [i == position for i in range(len(inputs))]
            _, found = call.differentiate(inputs, wanted, lambda result: g)
            own = found[position] if found else None
            return zeros_like(inputs[position]) if own is None else own

        cotangent.__name__ = f"gradient of {name}"
        derivative = fused(cotangent, native)
        return lambda g, out, *inputs: derivative(g, *inputs)

    return Op(name, rules=[rule_for(i) for i in range(call.arguments.count(OPEN))], expand=call.__call__)
