"""The losses as modules, which hold their options: `criterion = nn.HuberLoss(delta=2)`."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from ..base.errors import located
from ..core import Operand, Tensor
from . import losses
from .module import Module


class _Loss(Module):
    """It takes the options of its function, and each becomes an attribute."""

    _function: ClassVar[Callable[..., Tensor]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        super().__init_subclass__()
        if function:
            cls._function = staticmethod(function)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            bound = inspect.signature(type(self)._function).bind(None, None, *args, **kwargs)
        except TypeError as error:
            raise located(TypeError, f"{type(self).__name__}: {error}; pass options by name") from None
        bound.apply_defaults()
        self._options = tuple(bound.arguments)[2:]
        for name in self._options:
            setattr(self, name, bound.arguments[name])

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return type(self)._function(input, target, **{name: getattr(self, name) for name in self._options})


class BCEWithLogitsLoss(_Loss, function=losses.binary_cross_entropy_with_logits):
    """`binary_cross_entropy_with_logits` as a module."""


class CrossEntropyLoss(_Loss, function=losses.cross_entropy):
    """`cross_entropy` as a module."""


class HuberLoss(_Loss, function=losses.huber_loss):
    """`huber_loss` as a module."""


class KLDivLoss(_Loss, function=losses.kl_div):
    """`kl_div` as a module."""


class L1Loss(_Loss, function=losses.l1_loss):
    """`l1_loss` as a module."""


class MSELoss(_Loss, function=losses.mse_loss):
    """`mse_loss` as a module."""


class NLLLoss(_Loss, function=losses.nll_loss):
    """`nll_loss` as a module."""
