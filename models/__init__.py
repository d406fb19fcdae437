"""Models built on the engine, as scikit-learn estimators."""

from . import boltzmann, hedge, sequences, stacking, topics
from .base.estimator import Estimator, load
from .base.training import DivergenceError
from .boltzmann import *
from .feedforward import LinearClassifier, MLPClassifier, MLPRegressor
from .hedge import *
from .sequences import *
from .stacking import *
from .topics import *

__all__ = [
    "DivergenceError",
    "LinearClassifier",
    "MLPClassifier",
    "MLPRegressor",
    "load",
]
__all__ += boltzmann.__all__
__all__ += hedge.__all__
__all__ += sequences.__all__
__all__ += stacking.__all__
__all__ += topics.__all__

ESTIMATORS: dict[str, type[Estimator]] = {
    name: kind for name in __all__ if isinstance(kind := globals()[name], type) and issubclass(kind, Estimator)
}
"""Every estimator by name: the classes that a model file can hold, and that the shared tests check."""
