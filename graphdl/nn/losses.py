"""Loss functions."""

from ..errors import located
from ..ops.creation import arange
from ..ops.elementwise import check_range, where
from ..ops.reductions import log_softmax
from ..tensor import Operand, Tensor, asarray


def cross_entropy(input: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """-log softmax(input)[target], for logits with the classes along the last axis and integer labels."""
    logits, target = asarray(input), asarray(target)
    if not logits.ndim or target.shape != logits.shape[:-1]:
        raise located(
            ValueError, f"cross_entropy: logits of shape {logits.shape} need one label a row, not {target.shape}"
        )
    classes = logits.shape[-1]
    is_label = check_range(target, classes, what="label")[..., None] == arange(classes)
    losses = -where(is_label, log_softmax(logits, -1), 0).sum(-1)
    if reduction not in ("mean", "sum", "none"):
        raise located(ValueError, f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses
