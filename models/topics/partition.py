"""log Z for every length: by enumeration, or by annealing that is checked against a search for the best states.

Z at length N is the sum of exp(N g(h)) over the hidden states, so length is an inverse temperature.
"""

from __future__ import annotations

import math

import numpy as np

import graphdl as gd

from .chains import Annealer, climb, flip_gains
from .model import Parameters, numbered_states

MAX_EXACT_UNITS = 20
_BLOCK = 1 << 20
_CHAINS_A_MODE = 4
_SURE = 30  # a logit


def log_sums(scores: gd.Tensor, lengths: np.ndarray) -> np.ndarray:
    """logsumexp(N * scores) for each length N."""
    parts = np.array_split(lengths, min(len(lengths), 1 + len(lengths) * len(scores) // _BLOCK))
    return np.concatenate([gd.logsumexp(part[:, None] * scores, 1).numpy() for part in parts])


def all_scores(model: Parameters) -> gd.Tensor:
    """The score of every state, in the order of `numbered_states`."""
    words, units = model.weights.shape
    if units > MAX_EXACT_UNITS:
        raise ValueError(
            f"likelihood='exact' sums 2**n_components terms and takes at most {MAX_EXACT_UNITS} units, "
            f"not {units}; use likelihood='ais'"
        )
    block = min(2**units, 1 << max(4, (_BLOCK // max(words, units)).bit_length() - 1))
    score = gd.compile(lambda numbers: model.scores(numbered_states(numbers, units, gd.float64)))
    return score.scan(np.arange(2**units).reshape(-1, block)).reshape(-1)


class Run:
    """Annealed importance sampling along a schedule of lengths, from weighted states."""

    def __init__(self, annealer: Annealer, states: gd.Tensor, log_weights: gd.Tensor, schedule: np.ndarray) -> None:
        self.schedule = schedule
        self.last_states, self.scores = annealer.run(states, schedule)
        gains = np.diff(schedule)[:, None] * self.scores[:-1]
        self.log_weights = log_weights + gd.cumulative_sum(gains, 0, include_initial=True)

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        """log Z, by one more step from the last length of the schedule that does not lie beyond each of these."""
        direction = np.sign(self.schedule[-1] - self.schedule[0])
        steps = np.maximum(np.searchsorted(direction * self.schedule, direction * lengths, "right") - 1, 0)
        rest = (lengths - self.schedule[steps])[:, None]
        return gd.logsumexp(self.log_weights[steps] + rest * self.scores[steps], 1).numpy()


class AnnealedPartition:
    """The largest of three estimates, of which none overstates Z on average.

    One run anneals the length upwards from uniform states. It can miss a narrow mode with no sign of trouble, so
    modes are also sought by hill-climbing, from the probabilities `starts` among others. Their own terms are a proven
    floor. A second run anneals downwards from states around them, which adds the rest of their basins. Nothing
    here depends on the lengths that are asked for later.
    """

    def __init__(self, annealer: Annealer, starts: gd.Tensor, steps: int, chains: int) -> None:
        model, generator, schedule = annealer.model, annealer.generator, annealer.schedule(steps)
        uniform = annealer.uniform_states(chains)
        log_weights = gd.full(chains, uniform.shape[1] * math.log(2) - math.log(chains), gd.float64)
        self.upward = Run(annealer, uniform, log_weights, schedule)

        some_words = gd.argsort(-model.lone_word_scores())[:chains]
        favoured = gd.astype(model.weights[some_words] + model.hidden_bias > 0, gd.float64)
        seeds = [self.upward.last_states, uniform, generator.bernoulli(starts), favoured]
        self.modes, self.mode_scores = climb(model, gd.concat(seeds))

        chosen = np.arange(chains) % min(len(self.modes), max(1, chains // _CHAINS_A_MODE))
        descent = schedule[schedule <= annealer.longest_sweep][::-1]
        self.downward = Run(annealer, *_around(self.modes[chosen], descent[0], annealer), descent)

    def floor(self, lengths: np.ndarray) -> np.ndarray:
        """The log Z that the modes prove."""
        return log_sums(self.mode_scores, lengths)

    def from_modes(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(self.downward(lengths), self.floor(lengths))

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(self.upward(lengths), self.from_modes(lengths))


def _around(modes: gd.Tensor, length: float, annealer: Annealer) -> tuple[gd.Tensor, gd.Tensor]:
    """A state near each mode, and its importance weight at this length, as a draw from the mixture of all of them."""
    _, _, gains = flip_gains(annealer.model, modes)
    logits = (1 - 2 * modes) * gd.clip(length * gains, -_SURE, _SURE)
    states = annealer.generator.bernoulli(gd.sigmoid(logits))
    log_density = gd.logsumexp(states @ logits.T - gd.sum(gd.softplus(logits), 1), 1)
    return states, length * annealer.model.scores(states) - log_density
