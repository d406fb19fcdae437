"""Hedge backpropagation: a neural classifier for streams. See docs/hedge.md."""

from .classifier import HedgeClassifier
from .history import AlphaHistory as AlphaHistory
from .plots import plot_alpha as plot_alpha

__all__ = ["HedgeClassifier"]
