"""`fused`: the decorator that makes a function of tensors one step of eager code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ..autodiff.transcript import Transcript
from ..base.errors import TraceError
from ..core import Plan, Tensor, modes, no_grad, planned
from ..node import OPS, Op
from .calls import OPEN, Call
from .native import Runner, Strategy, flat_kernels, shaped_programs

Function = TypeVar("Function", bound=Callable[..., Any])


def fused(function: Function, native: Strategy | None = None, primitive: Op | None = None) -> Function:
    """`function`, which gives one tensor from its arguments alone, as one step and one entry of the tape.

    It runs from a transcript of its NumPy kernels, or as machine code where the strategy `native` offers some. Its
    derivatives of every order come from the rules of the ops inside it, and are fused in the same way. Those of
    higher order compute its result again, unless it is said to be a single `primitive`.
    """

    def make_plan(arguments: list[Any], names: tuple[str, ...]) -> Plan | None:
        call = Call(function, tuple(OPEN if isinstance(x, Tensor) else x for x in arguments), names, modes.precision)
        inputs = [x for x in arguments if isinstance(x, Tensor)]
        wanted = tuple(x.requires_grad and modes.recording for x in inputs)
        try:
            with no_grad():
                run, reached = (native and native(call, inputs, wanted)) or _transcribed(call, inputs, wanted)
        except TraceError:
            return None  # it looks at its data, so only the ops themselves can run it
        return Plan(_op_of(call, repr(call.arguments), reached, native, primitive), run)

    return cast(Function, planned(function, make_plan))


def elementwise(function: Function) -> Function:
    """`fused`, for a function that treats every element by itself."""
    return fused(function, flat_kernels)


def unary(function: Function) -> Function:
    """`elementwise`, for the function of a primitive with one operand."""
    return fused(function, flat_kernels, OPS[function.__name__])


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
        return Runner(transcript.as_function(result._value, transcript.mark(), None), (False,) * len(inputs))
    run = transcript.as_function(result._value, marks[0], [None if g is None else g._value for g in found])
    return Runner(run, tuple(g is not None for g in found))


@functools.lru_cache(maxsize=1024)
def _op_of(call: Call, spelling: str, reached: tuple[bool, ...], native: Strategy | None, primitive: Op | None) -> Op:
    """The op that stands for `call` on the tape. `spelling` tells settings apart that are equal, such as 1 and 1.0."""
    name = call.function.__name__.strip("_")

    def rule_for(position: int) -> Callable[..., Any]:
        if primitive:
            return _fused_rule(primitive.rules[position], native)

        def cotangent(g: Tensor, *inputs: Tensor) -> Any:
            _, found = call.differentiate(inputs, [i == position for i in range(len(inputs))], lambda result: g)
            return found and found[position]

        cotangent.__name__ = f"gradient of {name}"
        derivative = fused(cotangent, native)
        return lambda g, out, *inputs: derivative(g, *inputs)

    return Op(name, rules=[rule_for(i) if gets else None for i, gets in enumerate(reached)], expand=call.__call__)


@functools.cache
def _fused_rule(rule: Any, native: Strategy | None) -> Callable[..., Tensor]:
    def gradient(*operands: Tensor) -> Tensor:
        return rule(*operands)

    return fused(gradient, native)
