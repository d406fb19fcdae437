"""Public data sets: read from the folder in GRAPHDL_DATA, else downloaded once and checked. One module a family."""

from .images import load_mnist
from .newsgroups import load_newsgroups, load_newsgroups_counts
from .retrieval import load_mq2008, load_spoken_digits
from .streams import load_elec2, load_weather, make_cd1, make_cd2, make_syn8
from .tables import load_abalone
from .text import load_atis, load_atis_slots, load_ewt, load_sst

__all__ = [
    "load_abalone",
    "load_atis",
    "load_atis_slots",
    "load_elec2",
    "load_ewt",
    "load_mnist",
    "load_mq2008",
    "load_newsgroups",
    "load_newsgroups_counts",
    "load_spoken_digits",
    "load_sst",
    "load_weather",
    "make_cd1",
    "make_cd2",
    "make_syn8",
]
