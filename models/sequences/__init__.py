"""Recurrent and recursive models of text. See docs/sequences.md."""

from .estimator import SequenceTagger, TextClassifier, TreeClassifier
from .trees import Tree
from .words import tokenize

__all__ = ["SequenceTagger", "TextClassifier", "Tree", "TreeClassifier", "tokenize"]
