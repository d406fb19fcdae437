"""Deep stacking networks. `ndcg` is in `graphdl.models.stacking.metrics`, and `plot_depth` in `.plots`."""

from .classifier import DSNClassifier
from .regressors import DSNRanker, DSNRegressor
from .stumps import StumpSelector

__all__ = ["DSNClassifier", "DSNRanker", "DSNRegressor", "StumpSelector"]
