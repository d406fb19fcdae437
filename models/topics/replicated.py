"""ReplicatedSoftmax and OverReplicatedSoftmax."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

from ..base import rules
from . import training
from .data import MAX_BATCH_WORDS
from .estimator import TopicModel


@dataclass(repr=False, eq=False)
class ReplicatedSoftmax(TopicModel):
    """An undirected topic model of word counts, with binary hidden units (Salakhutdinov and Hinton, 2009).

    Examples
    --------
    >>> from graphdl.models import ReplicatedSoftmax
    >>> counts = [[3, 2, 0, 0], [2, 3, 0, 0], [0, 0, 3, 2], [0, 0, 2, 3]]
    >>> model = ReplicatedSoftmax(2, algorithm="exact", learning_rate=0.1, random_state=0).fit(counts)
    >>> model.transform(counts).shape
    (4, 2)
    >>> model.perplexity(counts) < 3  # that of guessing among the four words is 4
    True
    """

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more pass, over these documents."""
        return training.fit(self, X, partial=True)


@dataclass(kw_only=True, repr=False, eq=False)
class OverReplicatedSoftmax(TopicModel):
    """The Replicated Softmax with a layer of unobserved words (Srivastava, Salakhutdinov and Hinton, 2013).

    It pre-trains for `epochs`, and then trains in full. Unless the likelihood is exact, `score_samples` is a lower
    bound and `perplexity` an upper one.

    Parameters
    ----------
    hidden_words : float
        The number of unobserved words in a document, as `hidden_words_mode` reads it.
    hidden_words_mode : {"fixed", "ratio", "total"}
        `hidden_words` is that number itself; its ratio to the document's length; or the sum of the two, in which
        case longer documents get no unobserved words.
    full_epochs : int or "auto"
        The epochs of full training. "auto" takes three quarters of the automatic `epochs`, and 0 leaves them all to
        pre-training.
    mean_field_steps : int
        The updates of mean field in full training and in inference. The bound on the likelihood takes at least 20.
    inference : {"fast", "mean_field"}
        Whether `transform` only scales up its input to stand for the unobserved words, or infers them.

    Examples
    --------
    >>> from graphdl.models import OverReplicatedSoftmax
    >>> counts = [[3, 2, 0, 0], [2, 3, 0, 0], [0, 0, 3, 2], [0, 0, 2, 3]]
    >>> model = OverReplicatedSoftmax(2, hidden_words=3, algorithm="exact", learning_rate=0.1, random_state=0)
    >>> model.fit(counts).perplexity(counts) < 3
    True
    """

    hidden_words: float = 10
    hidden_words_mode: str = "fixed"
    full_epochs: int | str = "auto"
    mean_field_steps: int = 5
    inference: str = "fast"

    _rules = {
        "hidden_words": rules.number(0, MAX_BATCH_WORDS),
        "hidden_words_mode": rules.one_of("fixed", "ratio", "total"),
        "full_epochs": rules.AUTO | rules.integer(0),
        "mean_field_steps": rules.integer(1),
        "inference": rules.one_of("fast", "mean_field"),
    }
    _structure = (*TopicModel._structure, "hidden_words", "hidden_words_mode")

    def partial_fit(self, X: Any, y: Any = None, *, stage: str | None = None) -> Self:
        """One more pass of "pretraining" or "full" training. By default it goes on with the last stage."""
        rules.check("stage", stage, rules.one_of("pretraining", "full", None))
        history = getattr(self, "history_", None)
        return training.fit(self, X, True, stage or (history[-1]["stage"] if history else "pretraining"))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.hidden_words_mode != "ratio" and self.hidden_words != math.floor(self.hidden_words):
            raise ValueError(f"hidden_words={self.hidden_words} is no whole number; set hidden_words_mode='ratio'")
