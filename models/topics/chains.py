"""Markov chains and hill-climbing on the hidden states of a fixed model."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import graphdl as gd

from .model import Parameters
from .words import sum_drawn_rows, word_edges

_STEPS_A_CALL = 200
_LONGEST_SWEEP = 8  # in typical lengths
_CLIMBERS = 128
_LEAST_GAIN = 1e-12


class Annealer:
    """Chains of a float64 model whose documents have about `typical` words."""

    def __init__(self, model: Parameters, typical: float, generator: gd.random.Generator) -> None:
        self.model, self.typical, self.generator = model, typical, generator
        self.longest_sweep = _LONGEST_SWEEP * typical
        self._moves, self._tempered_moves = gd.compile(_moves), gd.compile(_tempered_moves)

    def schedule(self, steps: int) -> np.ndarray:
        """Lengths from 0 to `steps` times the typical one, which half of them stay below."""
        return self.typical * np.arange(steps + 1) / np.arange(steps + 1, 0, -1)

    def uniform_states(self, chains: int) -> gd.Tensor:
        return self.generator.bernoulli(gd.full((chains, len(self.model.hidden_bias)), 0.5, gd.float64))

    def run(self, states: gd.Tensor, schedule: np.ndarray) -> tuple[gd.Tensor, gd.Tensor]:
        """One move at each length of `schedule` after the first; the last states, and the scores at each length.

        The schedule may have a column for each chain.
        """
        parts = [self.model.scores(states)[None]]
        for lengths, count in _calls(schedule[1:]):
            states, scores = self._moves(self.model, states, lengths, count, self.longest_sweep, self.generator)
            parts.append(scores[: int(count)])
        return states, gd.concat(parts)

    def log_partition(self, length: int, steps: int, chains: int) -> float:
        """log Z at one length, by annealing the weights and hidden biases from 0."""
        _, word_bias, hidden_bias = self.model
        start = len(hidden_bias) * math.log(2) + length * gd.logsumexp(word_bias) - math.log(chains)
        carry = gd.zeros((chains, len(hidden_bias)), gd.float64), gd.broadcast_to(start, (chains,))
        for temperatures, count in _calls(np.arange(steps) / steps):
            arguments = temperatures, count, 1 / steps, np.full(chains, length), self.generator
            carry = self._tempered_moves(self.model, carry, *arguments)
        return gd.logsumexp(carry[1]).item()


def _calls(values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """`values` in padded pieces of one shape, each with its true size. Ctrl-C is answered between them."""
    pieces = [values[start : start + _STEPS_A_CALL] for start in range(0, len(values), _STEPS_A_CALL)]
    return [(np.resize(piece, (_STEPS_A_CALL, *piece.shape[1:])), np.array(len(piece))) for piece in pieces]


def _moves(
    model: Parameters,
    states: gd.Tensor,
    lengths: gd.Tensor,
    count: gd.Tensor,
    longest: float,
    generator: gd.random.Generator,
) -> tuple[gd.Tensor, gd.Tensor]:
    """A Gibbs sweep at a whole length of at most `longest` proposes, and a Metropolis test makes up the difference."""

    def evaluate(states: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor, gd.Tensor]:
        edges, log_normalizer = word_edges(model.word_logits(states))
        return states, edges, states @ model.hidden_bias + log_normalizer

    def move(carry: tuple[gd.Tensor, ...], length: gd.Tensor) -> tuple[Any, gd.Tensor]:
        states, edges, scores = carry
        words = gd.broadcast_to(gd.astype(gd.ceil(gd.minimum(length, longest)), gd.int64), scores.shape)
        logits = sum_drawn_rows(edges, words, model.weights, generator) + words[:, None] * model.hidden_bias
        proposal, new_edges, new_scores = evaluate(generator.bernoulli(gd.sigmoid(logits)))
        accept = gd.log(generator.uniform(len(states), dtype=gd.float64)) < (length - words) * (new_scores - scores)
        scores = gd.where(accept, new_scores, scores)
        return (gd.where(accept[:, None], proposal, states), gd.where(accept, new_edges, edges), scores), scores

    (states, _, _), scores = gd.scan(move, evaluate(states), lengths, count)
    return states, scores


def _tempered_moves(
    model: Parameters,
    carry: tuple[gd.Tensor, gd.Tensor],
    temperatures: gd.Tensor,
    count: gd.Tensor,
    spacing: float,
    lengths: gd.Tensor,
    generator: gd.random.Generator,
) -> tuple[gd.Tensor, gd.Tensor]:
    """The carry holds each chain's input to the hidden units, and its log-weight."""

    def move(carry: tuple[gd.Tensor, gd.Tensor], t: gd.Tensor) -> tuple[Any, None]:
        logits, log_weights = carry
        edges, _ = word_edges(model.word_logits(t * generator.bernoulli(gd.sigmoid(t * logits))))
        logits = sum_drawn_rows(edges, lengths, model.weights, generator) + lengths[:, None] * model.hidden_bias
        return (logits, log_weights + gd.sum(gd.softplus((t + spacing) * logits) - gd.softplus(t * logits), 1)), None

    return gd.scan(move, carry, temperatures, count)[0]


def flip_gains(model: Parameters, states: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor, gd.Tensor]:
    """The score of each state; and for each of its units, the slope towards a flip and the exact gain of one."""
    logits, signs = model.word_logits(states), 1 - 2 * states
    log_normalizer = gd.logsumexp(logits, 0)
    words = gd.exp(logits - log_normalizer).T
    ratios = gd.where(states > 0, words @ gd.exp(-model.weights), words @ gd.exp(model.weights))
    slopes, gains = signs * (words @ model.weights + model.hidden_bias), signs * model.hidden_bias + gd.log(ratios)
    return states @ model.hidden_bias + log_normalizer, slopes, gains


def _improve(model: Parameters, states: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
    """States of a higher score wherever one flip would give that, and the scores before."""
    scores, slopes, gains = flip_gains(model, states)
    uphill = slopes > _LEAST_GAIN  # the score is convex, so all of these flips can be made at once
    best = (gd.arange(states.shape[1]) == gd.argmax(gains, 1, keepdims=True)) & (gains > _LEAST_GAIN)
    flips = gd.where(gd.any(uphill, 1, keepdims=True), uphill, best)
    return gd.where(flips, 1 - states, states), scores


def climb(model: Parameters, starts: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
    """The distinct local maxima of the score that hill-climbing reaches, best first, and their scores."""
    improve = gd.compile(_improve)
    found: dict[bytes, tuple[float, np.ndarray]] = {}
    waiting = starts.numpy()
    earlier = np.full(len(waiting), -np.inf)
    while len(waiting):
        states = waiting[:_CLIMBERS]
        padded = np.resize(states, (_CLIMBERS, states.shape[1]))
        moved, scores = (x.numpy()[: len(states)] for x in improve(model, padded))
        rising = (moved != states).any(1) & (scores > earlier[:_CLIMBERS])
        found |= {state.tobytes(): (score, state) for state, score in zip(states[~rising], scores[~rising])}
        waiting = np.concatenate([moved[rising], waiting[_CLIMBERS:]])
        earlier = np.concatenate([scores[rising], earlier[_CLIMBERS:]])
    best = sorted(found.values(), key=lambda mode: -mode[0])
    return gd.tensor(np.array([state for _, state in best])), gd.tensor([score for score, _ in best])
