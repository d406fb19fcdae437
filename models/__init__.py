"""Models built on the engine, as scikit-learn estimators."""

from .base.estimator import Estimator, load
from .base.training import DivergenceError
from .boltzmann import DBN, RBM, DBNClassifier, DBNRegressor
from .feedforward import LinearClassifier, MLPClassifier, MLPRegressor
from .hedge import HedgeClassifier
from .sequences import SequenceTagger, TextClassifier, TreeClassifier
from .stacking import DSNClassifier, DSNRanker, DSNRegressor, StumpSelector
from .topics import OverReplicatedSoftmax, ReplicatedSoftmax

__all__ = [
    "DBN",
    "RBM",
    "DBNClassifier",
    "DBNRegressor",
    "DSNClassifier",
    "DSNRanker",
    "DSNRegressor",
    "DivergenceError",
    "HedgeClassifier",
    "LinearClassifier",
    "MLPClassifier",
    "MLPRegressor",
    "OverReplicatedSoftmax",
    "ReplicatedSoftmax",
    "SequenceTagger",
    "StumpSelector",
    "TextClassifier",
    "TreeClassifier",
    "load",
]

ESTIMATORS: dict[str, type[Estimator]] = {
    name: kind for name in __all__ if isinstance(kind := globals()[name], type) and issubclass(kind, Estimator)
}
"""Every estimator by name: the classes that a model file can hold, and that the shared tests check."""
