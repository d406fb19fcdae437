"""Models built on the engine, as scikit-learn estimators."""

from .base import docstrings
from .base.chunked import train_on_chunks
from .base.estimator import ESTIMATORS, Estimator, load
from .base.training import DivergenceError
from .boltzmann import DBN, RBM, DBNClassifier, DBNRegressor, RBMImputer
from .feedforward import LinearClassifier, MLPClassifier, MLPRegressor
from .hedge import HedgeClassifier, HedgeRegressor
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
    "HedgeRegressor",
    "LinearClassifier",
    "MLPClassifier",
    "MLPRegressor",
    "OverReplicatedSoftmax",
    "RBMImputer",
    "ReplicatedSoftmax",
    "SequenceTagger",
    "StumpSelector",
    "TextClassifier",
    "TreeClassifier",
    "load",
    "train_on_chunks",
]

_EXPORTED = {name: globals()[name] for name in __all__}
ESTIMATORS.update({name: x for name, x in _EXPORTED.items() if isinstance(x, type) and issubclass(x, Estimator)})
for _kind in ESTIMATORS.values():
    _kind.__doc__ = docstrings.complete(_kind)
