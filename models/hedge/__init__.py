"""Hedge backpropagation: neural models for streams. See docs/models/hedge.md."""

from .classifier import HedgeClassifier
from .history import AlphaHistory
from .plots import plot_alpha
from .regressor import HedgeRegressor

__all__ = ["AlphaHistory", "HedgeClassifier", "HedgeRegressor", "plot_alpha"]
