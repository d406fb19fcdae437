"""Penalties on weights, to add to a loss. They multiply through `chain`, so an alpha of 0 turns one off."""

from collections.abc import Callable
from typing import Any

from ..base import dtypes
from ..core import Operand, Tensor
from ..ops.creation import zeros
from ..ops.elementwise import chain, floating
from .arguments import fraction
from .module import as_tuple


def l1_penalty(params: Any, alpha: Operand = 1.0) -> Tensor:
    """`alpha` times the sum of the absolute weights, for one tensor, several, or a module.

    Its gradient makes weights small but not zero. For exact zeros use `optim.proximal_l1_` instead.
    """
    return chain(alpha, _summed(params, abs))


def l2_penalty(params: Any, alpha: Operand = 1.0) -> Tensor:
    """Half of `alpha` times the sum of the squared weights, for one tensor, several, or a module."""
    return chain(alpha / 2, _summed(params, lambda w: w**2))


def elastic_net_penalty(params: Any, alpha: Operand = 1.0, l1_ratio: Operand = 0.5) -> Tensor:
    """A mixture of two penalties, in which `l1_penalty` gets the share `l1_ratio` of `alpha`, `l2_penalty` the rest."""
    l1_ratio = fraction(l1_ratio, "elastic_net_penalty: l1_ratio is a share of the penalty")
    params = as_tuple(params)
    return l1_penalty(params, alpha * l1_ratio) + l2_penalty(params, alpha * (1 - l1_ratio))


def _summed(params: Any, cost: Callable[[Tensor], Tensor]) -> Tensor:
    sums = [cost(floating(w)).sum() for w in as_tuple(params)]
    return sum(sums[1:], sums[0]) if sums else zeros((), dtypes.float32)
