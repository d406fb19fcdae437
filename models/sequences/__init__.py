"""Recurrent and recursive models of text. See docs/sequences.md."""

from .estimators import SequenceTagger, TextClassifier, TreeClassifier
from .trees import Tree as Tree
from .words import tokenize as tokenize

__all__ = ["SequenceTagger", "TextClassifier", "TreeClassifier"]
