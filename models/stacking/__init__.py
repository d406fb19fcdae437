"""Deep stacking networks. `ndcg` is in `graphdl.models.stacking.metrics`, and `plot_depth` in `.plots`."""

from .estimator import DSNClassifier, DSNRegressor
from .ranker import DSNRanker
from .stumps import StumpSelector

__all__ = ["DSNClassifier", "DSNRanker", "DSNRegressor", "StumpSelector"]
