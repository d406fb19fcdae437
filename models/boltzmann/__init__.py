"""Restricted Boltzmann machines and deep belief networks. Plots are in `graphdl.models.boltzmann.plots`."""

from .dbn import DBN
from .imputer import RBMImputer
from .rbm import RBM
from .supervised import DBNClassifier, DBNRegressor

__all__ = ["DBN", "RBM", "DBNClassifier", "DBNRegressor", "RBMImputer"]
