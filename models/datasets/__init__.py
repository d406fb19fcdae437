"""Public data sets: read from the folder in GRAPHDL_DATA, else downloaded once and checked. One module a family."""

from .images import load_mnist
from .tables import load_abalone

__all__ = ["load_abalone", "load_mnist"]
from . import newsgroups, retrieval, streams, text
from .streams import *

__all__ += streams.__all__
from .text import *

__all__ += text.__all__
from .newsgroups import *

__all__ += newsgroups.__all__
from .retrieval import *

__all__ += retrieval.__all__
