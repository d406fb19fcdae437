"""DSNClassifier."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

import graphdl as gd

from .. import base
from ..base.chunked import Encoder
from ..base.predictors import ReadsLabels
from ..base.shards import Shards
from . import calibration
from .estimator import DeepStackingNetwork
from .model import Coding


@dataclass(repr=False, eq=False)
class DSNClassifier(base.ClassifierMixin, ReadsLabels, DeepStackingNetwork):
    """A deep stacking network on one-hot targets. The error rate on development rows chooses its depth.

    Attributes
    ----------
    classes_
    calibration_ : ndarray of shape (3,)
        The coefficients of the rising curve that turns outputs into the logits of `predict_proba`.

    Examples
    --------
    >>> import numpy as np
    >>> from graphdl.models import DSNClassifier
    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> model = DSNClassifier(20, 2, random_state=0).fit(X, np.where(X[:, 0] * X[:, 1] > 0, "same", "other"))
    >>> model.predict([[1, 1], [1, -1]]).tolist()
    ['same', 'other']
    """

    _: KW_ONLY
    weight_decay: float | str = "auto"
    class_weight: dict[Any, float] | str | None = None

    def _encoder(self, shards: Shards, classes: Any = None, cure: str = "") -> Encoder:
        encoder = super()._encoder(shards, classes, cure)
        self.n_outputs_ = len(self.classes_)
        return encoder

    def _target_scale(self, shards: Shards) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.n_outputs_), np.ones(self.n_outputs_)

    def _calibrate(self, outputs: list[Shards], coding: Coding) -> None:
        self.calibration_ = calibration.calibrate(outputs, coding)

    def _predictions(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes_[outputs.argmax(1)]

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return calibration.probabilities(self._dense_scores(x), self.calibration_)

    def decision_function(self, X: Any) -> Any:
        """The last module's outputs; for two classes their difference, which is positive for the second."""
        outputs = self._outputs(X)
        return outputs[:, 1] - outputs[:, 0] if self.n_outputs_ == 2 else outputs

    def predict_proba(self, X: Any) -> Any:
        """The calibrated probability of each of `classes_`. The classes come in the same order as by their outputs."""
        return calibration.probabilities(gd.tensor(self._outputs(X)), self.calibration_).numpy()
