"""Several labels a row: a table of 0 and 1 as the `y` of a classifier."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import class_weights
from ..base.chunked import Encoder
from ..base.descent import Classes
from ..base.predictors import Classifier
from ..base.shards import Shards
from ..base.validation import as_floats, as_labels, check_length, row_name


class Labels(Classes):
    """Several labels a row, each with its own score. A target is the label's weight where it applies, and else -1."""

    def losses(self, scores: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        return gd.sum(gd.abs(y) * self.binary_losses(scores, y >= 0), 1)

    def answer(self, scores: Any) -> gd.Tensor:
        """The probability of each label; for a loss that has none, whether it applies."""
        return gd.sigmoid(scores) if self.loss == "logistic" else gd.astype(gd.asarray(scores) > 0, gd.int64)

    def log_probabilities(self, scores: Any) -> gd.Tensor:
        return -gd.softplus(-scores)

    def loss_of_guessing(self) -> float:
        return self.size * Classes(1, self.loss).loss_of_guessing()


class MultiLabelClassifier(Classifier):
    """A classifier that also takes a table of 0 and 1 for `y`.

    Parameters
    ----------
    class_weight : dict or "balanced"
        A weight for each label, which multiplies `sample_weight`. "balanced" gives every class the same total, and
        is not for `partial_fit`. With several labels a row the keys are column numbers, and a weight counts where
        that label applies; "balanced" then gives the rows with and without each label the same total.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in sorted order. With several labels a row, the column numbers.
    label_values_ : ndarray of shape (2,)
        0 and 1 in the dtype of `y`. It exists only with several labels a row.
    target_names_in_
    """

    def _check_y(self, y: Any, rows: int) -> np.ndarray:
        shape = y.shape if hasattr(y, "shape") else as_labels(y).shape
        is_table = hasattr(self, "label_values_") if hasattr(self, "classes_") else len(shape) == 2 and shape[1] > 1
        return check_length(self._indicators(y), "y", rows) if is_table else super()._check_y(y, rows)

    def _indicators(self, y: Any) -> np.ndarray:
        """A dense table of 0 and 1, in the dtype that it came in if that is a numeric one."""
        y, name = y.toarray() if sparse.issparse(y) else as_labels(y), type(self).__name__
        cure = "several labels a row must be a table of 0 and 1, as MultiLabelBinarizer gives"
        try:
            numbers = y if y.dtype.kind in "biuf" else as_floats(y, "y")
        except (ValueError, TypeError):
            raise ValueError(f"{name}: {cure}") from None
        if numbers.ndim != 2:
            raise ValueError(f"{name} was fitted on several labels a row, but y has shape {y.shape}")
        if (wrong := np.argwhere((numbers != 0) & (numbers != 1))).size:
            row, column = wrong[0]
            raise ValueError(f"y has {numbers[row, column]} in {row_name(row)}, column {column}; {cure}")
        if hasattr(self, "classes_") and y.shape[1] != len(self.classes_):
            raise ValueError(f"y has {y.shape[1]} columns, but had {len(self.classes_)} when training began")
        return numbers if numbers is y else numbers.astype(np.int64)

    def _encoder(self, shards: Shards, classes: Any = None, cure: str = "") -> Encoder:
        first = self._check_y(shards.collect(lambda part: part.y[:1].copy())[0], 1)
        if first.ndim == 1:
            return super()._encoder(shards, classes, cure)
        if not hasattr(self, "classes_"):
            self.classes_, self.label_values_ = np.arange(first.shape[1]), np.array([0, 1], first.dtype)
        totals, everything = shards.total(lambda part: (part.weights @ part.y, part.weights.sum()))
        if isinstance(self.class_weight, str):
            varies = (totals > 0) & (totals < everything)
            factors = np.divide(everything - totals, totals, out=np.ones_like(totals), where=varies)
        else:
            factors = class_weights(self.class_weight, self.classes_, self.classes_, totals)
        return lambda part: part._replace(y=np.where(part.y, factors, -1).astype(np.float32))

    def _new_target(self) -> Classes:
        size, loss = len(self.classes_), getattr(self, "loss", "logistic")
        return Labels(size, loss) if hasattr(self, "label_values_") else Classes(1 if size == 2 else size, loss)

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score; with several labels a row, 1 or 0 for whether each applies."""
        if not hasattr(self, "label_values_"):
            return super().predict(X)
        return self.label_values_[(self._scores(X) > 0).astype(np.intp)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
