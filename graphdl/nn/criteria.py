"""The losses as modules, which hold their options: `criterion = nn.HuberLoss(delta=2)`."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from ..base.errors import located
from ..core import Operand, Tensor
from . import losses
from .module import Module


def _constructor(function: Callable[..., Tensor]) -> Callable[..., None]:
    """An `__init__` that takes the options of a loss, and makes each an attribute."""
    _, _, *options = inspect.signature(function).parameters.values()
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *options])

    def __init__(self: "_Loss", *args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise located(TypeError, f"{type(self).__name__}: {error}; pass options by name") from None
        bound.apply_defaults()
        self._options = tuple(option.name for option in options)
        for name in self._options:
            setattr(self, name, bound.arguments[name])

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


class _Loss(Module):
    _function: ClassVar[Callable[..., Tensor]]
    _options: tuple[str, ...]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        super().__init_subclass__()
        if function:
            cls._function = staticmethod(function)
            cls.__init__ = _constructor(function)  # type: ignore[method-assign]

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """The loss of `input` against `target`."""
        return type(self)._function(input, target, **{name: getattr(self, name) for name in self._options})


class BCEWithLogitsLoss(_Loss, function=losses.binary_cross_entropy_with_logits):
    """`binary_cross_entropy_with_logits` as a module, with the same `weight`, `reduction` and `pos_weight`."""


class CrossEntropyLoss(_Loss, function=losses.cross_entropy):
    """`cross_entropy` as a module, with the same `weight`, `ignore_index`, `reduction` and `label_smoothing`."""


class HuberLoss(_Loss, function=losses.huber_loss):
    """`huber_loss` as a module, with the same `reduction` and `delta`."""


class KLDivLoss(_Loss, function=losses.kl_div):
    """`kl_div` as a module, with the same `reduction` and `log_target`."""


class L1Loss(_Loss, function=losses.l1_loss):
    """`l1_loss` as a module, with the same `reduction`."""


class MSELoss(_Loss, function=losses.mse_loss):
    """`mse_loss` as a module, with the same `reduction`."""


class NLLLoss(_Loss, function=losses.nll_loss):
    """`nll_loss` as a module, with the same `weight`, `ignore_index` and `reduction`."""
