"""Recurrent and recursive models of text. See docs/models/sequences.md."""

from .files import read_columns, read_conllu, read_word_vectors
from .spans import find_spans, span_f1, span_report
from .tasks import SequenceTagger, TextClassifier, TreeClassifier
from .trees import Tree
from .words import tokenize

__all__ = [
    "SequenceTagger",
    "TextClassifier",
    "Tree",
    "TreeClassifier",
    "find_spans",
    "read_columns",
    "read_conllu",
    "read_word_vectors",
    "span_f1",
    "span_report",
    "tokenize",
]
