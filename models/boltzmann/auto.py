"""What "auto" means for the visible units, their noise, the rates and the epochs. `model` is the estimator."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from ..base import Rows, Statistics, spaced_rows
from .data import has_two_values, is_unit_range, two_valued_columns
from .model import Machine
from .units import Exponential, TruncatedExponential

USUAL_EPOCHS = 50
_GAUSSIAN_STEPS, _MOST_EPOCHS = 1500, 500
_SAMPLE_ROWS = 1024
_FEWEST_ONES, _FEWEST_OF_A_PAIR, _FEWEST_PIXELS = 5, 10, 32
_LEAST_CONTRAST = 0.4  # bits have 1, MNIST 0.8, and values spread evenly over [0, 1] a third
_NO_VARIANCE, _LEAST_VOLUME = 1e-6, 0.1


def visible_units(X: Rows, generative: bool) -> str:
    """Binary units for a table of just two values, such as 0 and 255, or of grey levels; else Gaussian ones.

    A `generative` model must also get each column right: flags among other columns, and fractions that are no image.
    """
    if has_two_values(X):
        return "binary"
    low, high, rarer = two_valued_columns(X)
    fewest_ones = min(_FEWEST_ONES, X.shape[0] / 10)  # a lone 1 among many zeros is as likely a count
    if generative and (rarer >= np.where((low == 0) & (high == 1), fewest_ones, _FEWEST_OF_A_PAIR)).any():
        return "mixed"
    could_be_pixels = is_unit_range(low, high) and (X.shape[1] >= _FEWEST_PIXELS or not generative)
    return "binary" if could_be_pixels and _has_contrast(spaced_rows(X, _SAMPLE_ROWS)) else "gaussian"


def _has_contrast(X: Rows) -> bool:
    """Whether fractions vary much as bits would. Less drowns in the noise of binary units."""
    columns = Statistics.of(X)
    variance_of_bits = columns.mean @ (1 - columns.mean) * (1 - 1 / X.shape[0])  # a lone row is no evidence
    return bool(columns.variance.sum() >= _LEAST_CONTRAST * variance_of_bits)


def binary_columns(X: Rows) -> np.ndarray:
    """Whether each column holds nothing but 0 and 1, or two other values too often for chance."""
    low, high, rarer = two_valued_columns(X)
    are_bits = np.isin(low, (0, 1)) & np.isin(high, (0, 1)) & ((rarer > 0) | (low == high))
    return are_bits | (rarer >= _FEWEST_OF_A_PAIR)


def noise(model: Any, X: Rows) -> float:
    """Hidden units learn only what stands out from the noise."""
    if not has_real_columns(model) or model.units_[1] != "binary" or model.learn_variance or not model.scale:
        return 1.0
    rows, (columns, units) = spaced_rows(X, _SAMPLE_ROWS), model.layer_sizes_[:2]
    variance = min(1.0, 4 * (rows != 0).mean().item() or 1)  # rare columns are scaled to vary little
    if model._generates:  # no fine-tuning will sharpen the features
        variance *= min(1.0, 0.35 * (columns / units) ** 0.5)  # the more units share a column, the less each gets
        if columns < units and len(model.layer_sizes_) > 2:  # a lone machine needs it less, and would fill gaps worse
            variance *= _volume(rows.toarray() if sparse.issparse(rows) else rows)
    return variance


def _volume(X: np.ndarray) -> float:
    """The geometric mean of the variances along the principal axes of the standardised columns.

    It is 1 for independent columns. Where they are correlated, their differences vary little, and may matter most.
    """
    columns = Statistics.of(X)
    standardised = (X - columns.mean) * columns.factor(damp_rare=False)
    variances = np.linalg.eigvalsh(standardised.T @ standardised / len(X))
    logarithms = np.log(variances[variances > _NO_VARIANCE])
    return float(np.clip(np.exp(logarithms.sum() / max(len(logarithms), 1)), _LEAST_VOLUME, 1))


def has_real_columns(model: Any) -> bool:
    return model.units_[0] in ("gaussian", "mixed")


def has_few_bits(model: Any) -> bool:
    """Whether many units would share out a few binary columns, in weights too small to give features."""
    is_narrow = 2 * model.layer_sizes_[0] <= min(model.layer_sizes_[1], 100)
    return model._generates and is_narrow and model.units_[:2] == ("binary", "binary") and model.noise == "auto"


def rate_of_units(machine: Machine) -> float:
    """An unbounded unit overshoots once the rate, times the number of units that it faces, is large."""
    sides = (machine.visible.plain, machine.hidden), (machine.hidden, machine.visible)
    limits = [
        min(0.02, 1 / facing.size) / (4 if isinstance(units, Exponential) else 1)
        for units, facing in sides
        if units.support != (0, 1)
    ]
    # The mean of a truncated exponential unit has a third of the sigmoid's slope.
    return min(limits, default=0.3 if any(isinstance(units, TruncatedExponential) for units, _ in sides) else 0.1)


def rate(model: Any, machine: Machine) -> float:
    """The rate of contrastive divergence. Persistent chains can follow the machine only if it moves slowly."""
    usual = rate_of_units(machine) / (4 if model.persistent else 1)
    # Strong features of few columns are half on and much alike, and at the full rate would drive units to 0 or 1.
    is_strong = model._stack.scale.noise < 1 or (has_few_bits(model) and machine is not model._stack.machines[0])
    return min(usual, 0.02) if is_strong else usual


def by_samples(model: Any) -> bool:
    """Means that come from a table vary far less than bits do, and a machine that learns them drops their detail."""
    return model._generates and (model._stack.scale.noise < 1 or has_few_bits(model))


def epochs(model: Any, asked: int | str, rows: int) -> int:
    """Gaussian units learn at a low rate, so on few rows they get more than the usual epochs."""
    needed = _GAUSSIAN_STEPS // -(-rows // model.batch_size) if has_real_columns(model) else 0
    return int(np.clip(needed, USUAL_EPOCHS, _MOST_EPOCHS) if asked == "auto" else asked)
