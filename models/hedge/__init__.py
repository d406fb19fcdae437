"""Hedge backpropagation: a neural classifier for streams. See docs/hedge.md."""

from .estimator import HedgeClassifier
from .history import AlphaHistory
from .plots import plot_alpha

__all__ = ["AlphaHistory", "HedgeClassifier", "plot_alpha"]
