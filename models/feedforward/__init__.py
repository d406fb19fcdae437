"""Linear classifiers and multi-layer perceptrons."""

from .estimator import LinearClassifier, MLPClassifier, MLPRegressor

__all__ = ["LinearClassifier", "MLPClassifier", "MLPRegressor"]
