"""Public data sets: read from the folder in GRAPHDL_DATA, else downloaded once and checked. One module a family."""

from .images import load_mnist
from .tables import load_abalone

__all__ = ["load_abalone", "load_mnist"]
