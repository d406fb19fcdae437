"""`gd.custom_gradient`: a function with a gradient rule of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..base.errors import GradientError, located
from ..core import ALIAS, Operand, Tensor, asarray, frozen, is_symbolic, modes, record, slot, using
from ..node import Op, broadcasts_to, serials
from ..ops.creation import ones_like
from .walk import Tape


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Make a decorator that gives a function a gradient rule of your own.

    Every trainable tensor that the function uses must be a positional argument, or the call raises `GradientError`.

    Parameters
    ----------
    rule : function
        `rule(g, out, *inputs)` gets the gradient `g` of the result, the result and the inputs. It returns a gradient
        for each input, or None for one that has none. Keyword arguments go to the function and the rule as they are.
        A rule written in graphdl's functions can be compiled and differentiated again. One that reads the data of `g`
        or detaches it serves first derivatives only, and `jvp` refuses it.

    Examples
    --------
    >>> @gd.custom_gradient(lambda g, out, x: g)
    ... def straight_through_floor(x):
    ...     return gd.floor(x)
    >>> gd.grad(straight_through_floor)(1.5).item()
    1.0
    """

    def joint_rule(gs: list, outs: list, operands: list[Tensor], wanted: Any, keywords: dict, precision: str) -> list:
        inputs = operands[:-1]  # the last is the function's own result

        def cotangents(g: Tensor) -> list[Tensor | None]:
            with using(precision=precision):
                return _checked(rule(g, outs[0], *inputs, **keywords), inputs)

        floor = next(serials)
        found = cotangents(gs[0])
        for i, x in enumerate(found if modes.recording and gs[0].requires_grad else ()):
            if x is not None and wanted[i] and slot(gs[0]) not in Tape([x], floor).leaves:
                found[i] = record(_CUT_OFF, [x, gs[0]], {"rule": lambda g, i=i: cotangents(g)[i]}, [x._value])[0]
        return found

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(function)
        def customised(*args: Operand, **kwargs: Any) -> Tensor:
            inputs = [asarray(x) for x in args]
            out = asarray(function(*map(frozen, inputs), **kwargs))
            if out.requires_grad:
                raise located(
                    GradientError,
                    "a function with a custom gradient uses a trainable tensor that is not a positional argument, "
                    "whose gradient would be lost; pass it as one",
                )
            if not any(x.requires_grad for x in inputs):
                return out
            attrs = {"keywords": kwargs, "precision": modes.precision}
            return record(Op(ALIAS, joint_rule=joint_rule), [*inputs, out], attrs, [out._value])[0]

        return customised

    return decorate


def _refuse_unless_zero(g: Tensor, out: Tensor, x: Tensor, cotangent: Tensor, rule: Callable[..., Any]) -> None:
    probe = rule(ones_like(cotangent))
    if probe is not None and (is_symbolic(probe) or probe.any()):
        raise located(
            GradientError,
            "jvp and higher derivatives differentiate a custom gradient, but its result does not follow from its "
            "cotangent by gd functions; do not use .numpy(), .item() or .detach() there, and return None for zero",
        )


# What a rule has made of its cotangent in a way that the tape cannot see. Forward mode would take that for zero.
_CUT_OFF = Op(ALIAS, rules=[lambda g, out, x, cotangent, rule: g, _refuse_unless_zero])


def _checked(returned: Any, inputs: list[Tensor]) -> list[Tensor | None]:
    """What a rule returned, as one cotangent or None for each input."""
    given = returned if isinstance(returned, tuple | list) else [returned]
    if len(given) != len(inputs):
        raise located(GradientError, f"a custom gradient gave {len(given)} cotangents for {len(inputs)} inputs")
    cotangents = [None if g is None else asarray(g) for g in given]
    for g, x in zip(cotangents, inputs):
        if g is not None and not broadcasts_to(x.shape, g.shape):
            raise located(GradientError, f"a custom gradient has shape {g.shape} for an input of shape {x.shape}")
    return cotangents
