"""Markov chains and hill-climbing on the hidden states of a fixed model."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import graphdl as gd
from graphdl import nn

from .model import Parameters
from .words import sum_drawn_rows, word_edges

_LONGEST_SWEEP = 8  # in typical lengths
_LEAST_GAIN = 1e-12


class Annealer(nn.Module):
    """Chains of a float64 model whose documents have about `typical` words."""

    def __init__(self, model: Parameters, typical: float, generator: gd.random.Generator) -> None:
        self.model, self.typical, self.generator = model, typical, generator
        self.longest_sweep = _LONGEST_SWEEP * typical
        self.run = gd.compile(self._run)

    def schedule(self, steps: int) -> np.ndarray:
        """Lengths from 0 to `steps` times the typical one, which half of them stay below."""
        return self.typical * np.arange(steps + 1) / np.arange(steps + 1, 0, -1)

    def uniform_states(self, chains: int) -> gd.Tensor:
        return self.generator.bernoulli(gd.full((chains, len(self.model.hidden_bias)), 0.5, gd.float64))

    def _run(self, states: gd.Tensor, schedule: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
        """One move at each length of `schedule` after the first; the last states, and the scores at each length.

        The schedule may have a column for each chain.
        """
        start = self._evaluate(states)
        (states, _, _), scores = gd.scan(self._move, start, schedule[1:])
        return states, gd.concat([start[2][None], scores])

    def _evaluate(self, states: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor, gd.Tensor]:
        edges, log_normalizer = word_edges(self.model.word_logits(states))
        return states, edges, states @ self.model.hidden_bias + log_normalizer

    def _draw_inputs(self, edges: gd.Tensor, lengths: gd.Tensor) -> gd.Tensor:
        """The input of the hidden units from a new document for each chain."""
        weights, _, hidden_bias = self.model
        return sum_drawn_rows(edges, lengths, weights, self.generator) + lengths[:, None] * hidden_bias

    def _move(self, carry: tuple[gd.Tensor, ...], length: gd.Tensor) -> tuple[Any, gd.Tensor]:
        """A Gibbs sweep at a whole and limited length proposes, and a Metropolis test makes up the difference."""
        (states, edges, scores), generator = carry, self.generator
        words = gd.broadcast_to(gd.astype(gd.ceil(gd.minimum(length, self.longest_sweep)), gd.int64), scores.shape)
        logits = self._draw_inputs(edges, words)
        proposal, new_edges, new_scores = self._evaluate(generator.bernoulli(gd.sigmoid(logits)))
        accept = gd.log(generator.uniform(len(states), dtype=gd.float64)) < (length - words) * (new_scores - scores)
        scores = gd.where(accept, new_scores, scores)
        return (gd.where(accept[:, None], proposal, states), gd.where(accept, new_edges, edges), scores), scores

    def log_partition(self, lengths: gd.Tensor, steps: int) -> gd.Tensor:
        """log Z at the one length that all chains have, by annealing the weights and hidden biases from 0."""

        def move(carry: tuple[gd.Tensor, gd.Tensor], t: gd.Tensor) -> tuple[Any, None]:
            logits, log_weights = carry
            edges, _ = word_edges(self.model.word_logits(t * self.generator.bernoulli(gd.sigmoid(t * logits))))
            logits = self._draw_inputs(edges, lengths)
            gains = gd.softplus((t + 1 / steps) * logits) - gd.softplus(t * logits)
            return (logits, log_weights + gd.sum(gains, 1)), None

        chains, units = len(lengths), len(self.model.hidden_bias)
        start = units * math.log(2) + lengths * gd.logsumexp(self.model.word_bias) - math.log(chains)
        (_, log_weights), _ = gd.scan(move, (gd.zeros((chains, units), gd.float64), start), np.arange(steps) / steps)
        return gd.logsumexp(log_weights)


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
    improve, states, earlier = gd.compile(_improve), starts.numpy(), -np.inf
    while True:
        moved, scores = (x.numpy() for x in improve(model, states))
        if not (rising := (moved != states).any(1) & (scores > earlier)).any():
            break
        states, earlier = np.where(rising[:, None], moved, states), scores
    distinct = np.unique(states, axis=0, return_index=True)[1]
    best = distinct[np.argsort(-scores[distinct], kind="stable")]
    return gd.tensor(states[best]), gd.tensor(scores[best])
