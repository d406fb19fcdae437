"""Losses. Classes lie along the last axis, and a loss has the dtype of its input.

Weights multiply through `chain`, so that a term of weight 0 counts for nothing even if it is infinite.
"""

import math
from typing import Any

from ..base import dtypes
from ..base.errors import TraceError, located
from ..core import Operand, Tensor, asarray, is_symbolic
from ..eager.fusing import composite
from ..node import broadcasts_to
from ..ops.checks import check, check_argument, check_range
from ..ops.creation import arange, zeros
from ..ops.elementwise import chain, corrected, exp, floating, log, softplus, where
from .arguments import fraction


@composite
def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float | Tensor = 0.0,
) -> Tensor:
    """The loss for classification: minus the log of the probability that softmax(input) gives to the target.

    Parameters
    ----------
    input : array of shape (..., classes)
        Logits, with the classes along the last axis.
    target : array
        Integer labels of shape (...), or float probabilities in the shape of `input`. A label out of range is an
        IndexError.
    weight : array of shape (classes,), optional
        A factor for the loss of each class.
    ignore_index : int or None
        A label that marks rows which do not count, such as padding.
    reduction : {"mean", "sum", "none"}
        How to combine the losses of the rows. With labels, the mean divides by the summed weights of the rows that
        count, and is 0 if there are none.
    label_smoothing : float
        The share of the target's probability that is spread evenly over all classes.

    Examples
    --------
    >>> round(nn.cross_entropy([[0.0, 0.0], [9.0, -9.0]], [1, -100]).item(), 3)  # log(2)
    0.693
    """
    logits, target = floating(input), asarray(target)
    soft = target.shape == logits.shape and target.dtype.kind == "f"
    if not logits.ndim or not (soft or target.shape == logits.shape[:-1]):
        raise located(
            ValueError,
            f"cross_entropy: logits of shape {logits.shape} have their classes along the last axis, so they need "
            f"labels of shape {logits.shape[:-1]} or float probabilities of their own shape, not {target.shape}",
        )
    classes = logits.shape[-1]
    smoothing = fraction(label_smoothing, "cross_entropy: label_smoothing is a share of the probability")
    if isinstance(smoothing, Tensor):
        smoothing = asarray(smoothing, logits.dtype)
    weight = _class_weights(weight, logits, "cross_entropy")
    # Written without log_softmax, so that the backward pass needs no sum over the classes.
    shifted = corrected(logits - logits.detach().max(-1, keepdims=True), logits == math.inf, 0)
    log_total = log(exp(shifted).sum(-1))
    if soft:
        shares = (1 - smoothing) * asarray(target, logits.dtype) + smoothing / classes
        return _reduced(
            _expected_surprise(shifted, log_total, shares if weight is None else shares * weight), reduction
        )

    ignored = None if ignore_index is None else target == ignore_index
    is_label = _one_hot(target if ignored is None else where(ignored, 0, target), classes)
    losses = log_total - where(is_label, shifted, 0).sum(-1)
    counts: Any = 1.0 if weight is None else where(is_label, weight, 0).sum(-1)
    if weight is not None:
        losses = chain(counts, losses)
    if isinstance(smoothing, Tensor) or smoothing:
        spread = _expected_surprise(shifted, log_total, 1.0 if weight is None else weight)
        losses = chain(1 - smoothing, losses) + chain(smoothing / classes, spread)
    if ignored is not None:
        losses, counts = where(ignored, 0, losses), where(ignored, 0, asarray(counts, logits.dtype))
    if reduction != "mean" or not isinstance(counts, Tensor):
        return _reduced(losses, reduction)
    return _weighted_mean(losses, counts)


def _class_weights(weight: Operand | None, x: Tensor, caller: str) -> Tensor | None:
    if weight is None:
        return None
    if (weight := asarray(weight, x.dtype)).shape != x.shape[-1:]:
        raise located(
            ValueError, f"{caller}: weight needs one entry for each of {x.shape[-1]} classes, not {weight.shape}"
        )
    return weight


def _weighted_mean(losses: Tensor, counts: Tensor) -> Tensor:
    total = counts.sum()
    return losses.sum() / where(total == 0, math.inf, total)


def _expected_surprise(shifted: Tensor, log_total: Tensor, shares: Operand) -> Tensor:
    # A class that is ruled out by a logit of -inf costs nothing as long as its share is 0.
    surprise = log_total[..., None] - shifted
    return (shares * where((surprise == math.inf) & (shares == 0), 0, surprise)).sum(-1)


@composite
def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """The loss for yes-or-no targets: -y log sigmoid(x) - (1 - y) log sigmoid(-x). It is exact for any logit.

    Parameters
    ----------
    input : array
        The logits x.
    target : array in the shape of `input`
        The targets y, which must lie in [0, 1].
    weight : array, optional
        Factors for the losses, which broadcast to the shape of `input`.
    reduction : {"mean", "sum", "none"}
        How to combine the losses.
    pos_weight : array, optional
        Factors for the first term alone, to make up for rare positives.
    """
    logits, y = _paired(input, target, "binary_cross_entropy_with_logits")
    check((y >= 0) & (y <= 1), "binary targets must lie in [0, 1]")
    positive = y if pos_weight is None else y * _scales(pos_weight, logits, "pos_weight")
    losses = chain(positive, softplus(-logits)) + chain(1 - y, softplus(logits))
    return _reduced(losses if weight is None else chain(_scales(weight, logits, "weight"), losses), reduction)


@composite
def hinge_loss(input: Operand, target: Operand, *, margin: float = 1.0, reduction: str = "mean") -> Tensor:
    """The loss of a support vector machine: max(0, margin - lead), where the lead is by how much the target wins.

    Parameters
    ----------
    input : array
        Scores: one for each target, or one for each class along an extra last axis.
    target : array
        For single scores, 1 and either -1 or 0; the lead is then the score or its negative. Otherwise labels; the
        lead is then the label's score less the best other one.
    margin : float
        The lead above which there is no loss. A lead of exactly this much still has a slope.
    reduction : {"mean", "sum", "none"}
        How to combine the losses.
    """
    scores, target = floating(input), asarray(target)
    if target.shape == scores.shape:
        known = (target == 1) | (target == 0) | (target == -1)
        check(known, "targets for one score must be 1 and either -1 or 0")
        lead = where(target > 0, scores, -scores)
    elif scores.ndim and target.shape == scores.shape[:-1] and scores.shape[-1] > 1:
        is_label = _one_hot(target, scores.shape[-1])
        lead = where(is_label, scores, 0).sum(-1) - where(is_label, -math.inf, scores).max(-1)
    else:
        raise located(
            ValueError,
            f"scores of shape {scores.shape} do not fit targets of shape {target.shape}; pass one score a target, "
            "in the same shape, or two or more classes along an extra last axis",
        )
    return _reduced(where(lead > margin, 0, margin - lead), reduction)


def perceptron_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """`hinge_loss` with no margin and the same `reduction`. A tie is a mistake, so it learns from zero weights."""
    return hinge_loss(input, target, margin=0.0, reduction=reduction)


@composite
def mse_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """The squared errors between two arrays of one shape. `reduction` is "mean", "sum" or "none"."""
    x, y = _paired(input, target, "mse_loss")
    return _reduced((x - y) ** 2, reduction)


@composite
def l1_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """The absolute errors between two arrays of one shape. `reduction` is "mean", "sum" or "none"."""
    x, y = _paired(input, target, "l1_loss")
    return _reduced(abs(x - y), reduction)


@composite
def huber_loss(input: Operand, target: Operand, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to an error of `delta`, and beyond that a straight line, so outliers count less.

    The arrays must have one shape. `reduction` is "mean", "sum" or "none".
    """
    x, y = _paired(input, target, "huber_loss")
    check_argument(delta > 0, "huber_loss: delta must be positive", delta)
    error = abs(x - y)
    return _reduced(where(error < delta, (x - y) ** 2 / 2, delta * (error - delta / 2)), reduction)


@composite
def kl_div(input: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The terms of the Kullback-Leibler divergence: target * (log(target) - input).

    Parameters
    ----------
    input : array
        Log probabilities.
    target : array in the shape of `input`
        Probabilities.
    reduction : {"mean", "batchmean", "sum", "none"}
        "batchmean" divides the sum by the length of the first axis, which gives the mean divergence of the rows.
        "mean" divides it by the number of elements.
    log_target : bool
        Whether `target` holds log probabilities too.
    """
    x, y = _paired(input, target, "kl_div")
    shares = exp(y) if log_target else y
    losses = shares * where(shares == 0, 0, (y if log_target else log(y)) - x)
    return losses.sum() / (len(x) if x.ndim else 1) if reduction == "batchmean" else _reduced(losses, reduction)


@composite
def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` for an input of log probabilities and integer labels.

    `weight`, `ignore_index` and `reduction` mean what they do there.
    """
    x, target = floating(input), asarray(target)
    if not x.ndim or target.shape != x.shape[:-1]:
        raise located(
            ValueError,
            f"nll_loss: an input of shape {x.shape} has its classes along the last axis, so it needs labels of "
            f"shape {x.shape[:-1]}, not {target.shape}",
        )
    ignored = zeros((), bool) if ignore_index is None else target == ignore_index
    is_label = _one_hot(where(ignored, 0, target), x.shape[-1])
    weight = _class_weights(weight, x, "nll_loss")
    counts = where(ignored, 0, where(is_label, asarray(1, x.dtype) if weight is None else weight, 0).sum(-1))
    losses = chain(counts, -where(is_label, x, 0).sum(-1))
    return _weighted_mean(losses, counts) if reduction == "mean" else _reduced(losses, reduction)


def one_hot(labels: Operand, num_classes: int = -1, dtype: Any = "int64") -> Tensor:
    """Integer labels as rows of `dtype`, with 1 at the label and 0 elsewhere, along a new last axis.

    By default `num_classes` is one more than the largest label. Compiled code must give it.
    """
    labels = asarray(labels)
    if num_classes == -1:
        if is_symbolic(labels):
            raise located(TraceError, "one_hot: the shape would depend on traced labels; pass num_classes")
        num_classes = int(labels.max()) + 1
    return asarray(_one_hot(labels, num_classes), dtype)


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    labels = asarray(labels, dtypes.int64) if labels.dtype.kind == "b" else labels
    return check_range(labels, classes, what="label")[..., None] == arange(classes)


def _paired(input: Operand, target: Operand, caller: str) -> tuple[Tensor, Tensor]:
    x = floating(input)
    y = asarray(target, x.dtype)
    if x.shape != y.shape:  # (n, 1) against (n,) would broadcast, and compare every row with every target
        raise located(ValueError, f"{caller}: input {x.shape} and target {y.shape} must have one shape; reshape one")
    return x, y


def _scales(scales: Operand, x: Tensor, name: str) -> Tensor:
    scales = asarray(scales, x.dtype)
    if not broadcasts_to(scales.shape, x.shape):
        raise located(ValueError, f"a {name} of shape {scales.shape} does not broadcast to the input's {x.shape}")
    return scales


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise located(ValueError, f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses
