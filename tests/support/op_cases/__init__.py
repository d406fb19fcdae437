"""For each array function, how to draw a call to it and what NumPy or SciPy answers."""

from . import linear_algebra, products, reductions, selecting, shapes, stateful  # noqa: F401  # they add to CASES
from .draws import DTYPES, SPARSE_FORMATS, Draw
from .elementwise import ELEMENTWISE
from .registry import CASES, FUNCTIONS

__all__ = ["CASES", "DTYPES", "ELEMENTWISE", "FUNCTIONS", "SPARSE_FORMATS", "Draw"]
