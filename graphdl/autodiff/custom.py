"""`gd.custom_gradient`: a function with a gradient rule of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..base.errors import GradientError, located
from ..core import ALIAS, Operand, Tensor, asarray, frozen, record
from ..node import Op, broadcasts_to


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Decorate a function of tensors so that `rule(g, out, *inputs)` gives its gradient.

    The rule returns one cotangent an input (None for none). Keyword arguments go to both as they are.
    """

    def joint_rule(gs: list[Tensor], outs: list[Tensor], operands: list[Tensor], wanted: Any, keywords: dict) -> list:
        inputs = operands[:-1]  # the last is the function's own result
        return _checked(rule(gs[0], outs[0], *inputs, **keywords), inputs)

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
            return record(Op(ALIAS, joint_rule=joint_rule), [*inputs, out], {"keywords": kwargs}, [out._value])[0]

        return customised

    return decorate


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
