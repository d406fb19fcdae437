"""A linear-chain conditional random field: p(y) is proportional to exp(sum of scores[t, y_t] + moves[y_t-1, y_t]).

One more state, the last, stands before, between and after sentences. Its moves score a sentence's first and last tags,
and since it is certain wherever there is no token, sentences that share a column are independent.
"""

from collections.abc import Callable

import numpy as np

import graphdl as gd
from graphdl import nn

# Finite, so that a weight of 0 cancels them. If no path is allowed, a banned move is the lesser evil.
_BANNED, _ABSENT = -1e6, -1e9
_TINY = 1e-300


class CRF(nn.Module):
    """`allowed[i, j]` says whether state j may follow state i.

    Methods take `scores` of shape (steps, columns, tags), and `gaps`, which is true where there is no token.
    """

    def __init__(self, allowed: np.ndarray) -> None:
        self.transitions = gd.Variable(gd.zeros(allowed.shape, dtype=gd.float32))
        self.allowed = gd.Variable(allowed, trainable=False)
        self.edge = len(allowed) - 1

    def conditionals(self, scores: gd.Tensor, gaps: gd.Tensor, tags: gd.Tensor) -> gd.Tensor:
        """Logits of each tag, given the one before it in `tags`.

        By the chain rule their cross-entropies add up to -log p(tags), so each token can have a weight of its own.
        """
        states, moves = self._potentials(scores, gaps)
        before = gd.pad(gd.where(gaps, self.edge, tags)[:-1], ((1, 0), (0, 0)), constant_values=self.edge)
        logits = moves[before] + states + _messages(_summed, states, moves, reverse=True)
        return logits[..., :-1].astype(scores.dtype)

    def marginals(self, scores: gd.Tensor, gaps: gd.Tensor) -> gd.Tensor:
        """Logits of each tag, over all the tags of the other tokens."""
        states, moves = self._potentials(scores, gaps)
        past, future = (_messages(_summed, states, moves, reverse) for reverse in (False, True))
        return gd.log_softmax((past + states + future)[..., :-1], axis=-1).astype(scores.dtype)

    def best_path(self, scores: gd.Tensor, gaps: gd.Tensor) -> gd.Tensor:
        """The most probable tags of each sentence, by Viterbi's algorithm."""
        states, moves = self._potentials(scores, gaps)

        def choose(before: gd.Tensor, ahead: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
            best = gd.argmax(moves[before] + ahead, 1)
            return best, best

        start = gd.full(gaps.shape[1:], self.edge, dtype=gd.int64)
        return gd.scan(choose, start, states + _messages(_best, states, moves, reverse=True))[1]

    def _potentials(self, scores: gd.Tensor, gaps: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
        """The score of each state and move. In float64, exp() tells scores apart that differ by hundreds."""
        states = gd.pad(scores.astype(gd.float64), ((0, 0), (0, 0), (0, 1)))
        is_possible = gaps[..., None] == (gd.arange(self.edge + 1) == self.edge)
        moves = gd.where(self.allowed, self.transitions.astype(gd.float64), _BANNED)
        return gd.where(is_possible, states, _ABSENT), moves


Crossing = Callable[[gd.Tensor], gd.Tensor]


def _messages(over: Callable[[gd.Tensor], Crossing], states: gd.Tensor, moves: gd.Tensor, reverse: bool) -> gd.Tensor:
    """For each state, the score of the paths that lead to it, or with `reverse` on from it, up to a constant."""
    moves = moves.T if reverse else moves
    cross = over(moves)

    def step(message: gd.Tensor, state: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
        total = message + state
        return cross(total - gd.max(total.detach(), 1, keepdims=True)), message

    return gd.scan(step, gd.broadcast_to(moves[-1], states.shape[1:]), states, reverse=reverse)[1]


def _summed(moves: gd.Tensor) -> Crossing:
    """The logsumexp over all moves, as a matrix product: one exp() for each state, and not for each pair."""
    odds = gd.exp(moves)
    return lambda total: gd.log(gd.maximum(gd.exp(total) @ odds, _TINY))


def _best(moves: gd.Tensor) -> Crossing:
    return lambda total: gd.max(total[..., None] + moves, 1)
