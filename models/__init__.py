"""Models built on the engine, as scikit-learn estimators."""

from .base.estimator import Estimator, load
from .base.training import DivergenceError
from .feedforward import LinearClassifier, MLPClassifier, MLPRegressor

__all__ = [
    "DivergenceError",
    "LinearClassifier",
    "MLPClassifier",
    "MLPRegressor",
    "load",
]

ESTIMATORS: dict[str, type[Estimator]] = {
    name: kind for name in __all__ if isinstance(kind := globals()[name], type) and issubclass(kind, Estimator)
}
"""Every estimator by name: the classes that a model file can hold, and that the shared tests check."""
