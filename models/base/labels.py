"""Class labels of any dtype, and their positions in `classes_`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from . import rules
from .validation import as_labels, row_name

NAME_THEM = "name every class in the first call of partial_fit, with classes="


def distinct_labels(labels: Any) -> np.ndarray:
    """The distinct labels in order. None may be missing or fractional."""
    labels = as_labels(labels)
    refuse_missing(labels)
    try:
        classes = np.unique(labels)
    except TypeError:
        require_one_type(plain_labels(labels.ravel()), "y")
        raise
    if any(isinstance(label, Real) and label % 1 != 0 for label in classes.tolist()):
        raise ValueError("Unknown label type: y is continuous; use a regressor, or pass the labels as strings")
    return classes


def find_classes(labels: Any) -> np.ndarray:
    """`distinct_labels`, of which there must be at least two."""
    if len(classes := distinct_labels(labels)) < 2:
        raise ValueError(f"a classifier needs at least two classes, but got only one class: {classes.tolist()}")
    return classes


def encode_labels(labels: np.ndarray, classes: np.ndarray, cure: str = NAME_THEM) -> np.ndarray:
    """The position of each label in `classes`, as int64. `cure` is the advice for a label that is not there."""
    refuse_missing(labels)
    if labels.dtype.kind == classes.dtype.kind and labels.dtype.kind in "mM":  # times may be in different units
        unit = np.result_type(labels, classes)
        labels, classes = labels.astype(unit), classes.astype(unit)
    positions = {label: i for i, label in enumerate(classes.tolist())}
    try:
        return np.array([positions[label] for label in labels.tolist()], np.int64)
    except KeyError as error:
        fault = f"y has the label {error.args[0]!r}, which is not among the classes {_listed(classes)}"
        raise ValueError(f"{fault}; {cure}" if cure else fault) from None


def plain_labels(labels: np.ndarray) -> list[Any]:
    """As Python values, except times, which `tolist` may turn into integers."""
    return list(labels) if labels.dtype.kind in "mM" else labels.tolist()


def require_one_type(labels: Sequence[Any], what: str) -> None:
    try:
        sorted(labels)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"Unknown label type: {what} mixes {kinds}; labels must be of one type that sorts") from None


def class_weights(class_weight: Any, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight of each class. "balanced" gives the rows of every class, with their `weights`, the same total."""
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, Mapping):
        totals = np.bincount(codes, weights, len(classes))
        return np.divide(totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0)
    known = plain_labels(classes)
    # A fold may lack a rare class. Only a stray key beside a class that has no weight looks like a misspelling.
    stray = [label for label in class_weight if label not in known]
    if stray and any(label not in class_weight for label in known):
        raise ValueError(f"class_weight names {stray[0]!r}, which is not among the classes {_listed(classes)}")
    if not all(map(rules.number(0).accepts, class_weight.values())):
        raise ValueError(f"class_weight must hold finite numbers of at least 0, not {class_weight}")
    return np.array([class_weight.get(label, 1) for label in known], np.float64)


def weigh_classes(model: Any, codes: np.ndarray, weights: np.ndarray, complete: bool = True) -> np.ndarray:
    """`weights` times the model's `class_weight`. If these are the `complete` rows, two classes must be left."""
    weights = weights * class_weights(getattr(model, "class_weight", None), model.classes_, codes, weights)[codes]
    if complete and len(np.unique(codes[weights > 0])) < 2:
        raise ValueError(f"{type(model).__name__} needs at least two classes, but the weights leave at most one class")
    return weights


def refuse_missing(labels: np.ndarray) -> None:
    if labels.dtype.kind == "O":
        # pandas' NA answers a comparison with NA, which is neither true nor false.
        missing = np.array([label is None or str(label == label) != "True" for label in labels.flat])
    elif labels.dtype.kind in "fmM":
        missing = ~np.isfinite(labels)
    else:
        return
    if missing.any():
        row = missing.argmax()
        raise ValueError(
            f"Input y contains NaN, infinity or no label in {row_name(row)} ({labels.flat[row]}); drop such rows"
        )


def _listed(classes: np.ndarray) -> str:
    return str(classes[:10].tolist()) + (f" and {len(classes) - 10} more" if len(classes) > 10 else "")
