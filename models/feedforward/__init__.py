"""Linear classifiers and multi-layer perceptrons."""

from .estimators import LinearClassifier, MLPClassifier, MLPRegressor

__all__ = ["LinearClassifier", "MLPClassifier", "MLPRegressor"]
