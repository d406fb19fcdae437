"""Probabilities of documents, and new documents, for one state of the weights."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

import graphdl as gd

from ..base import map_rows
from . import sampling
from .chains import Annealer
from .data import MAX_BATCH_WORDS, check_lengths
from .model import Parameters, numbered_states
from .partition import MAX_EXACT_UNITS, AnnealedPartition, ExactPartition

_CHEAP_TABLE = 1 << 27
_SCORE_BLOCK = 128


@dataclass(eq=False)
class Likelihood:
    """Each estimate is made once, from a stream of its own, so that scores repeat and leave training as it would be."""

    model: Parameters
    chain_ends: gd.Tensor
    typical_length: float
    seed: int
    method: str
    steps: int
    chains: int
    _runs: dict[int, float] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        words, units = self.model.weights.shape
        cheap = units <= MAX_EXACT_UNITS and max(words, 1024) << units <= _CHEAP_TABLE
        return self.method == "exact" or (self.method == "auto" and cheap)

    @functools.cached_property
    def exact(self) -> ExactPartition:
        return ExactPartition(self.model)

    @functools.cached_property
    def annealed(self) -> AnnealedPartition:
        return AnnealedPartition(self._annealer(), self.chain_ends, self.steps, self.chains)

    def log_partition(self, totals: np.ndarray) -> np.ndarray:
        """log Z for each total length."""
        totals, positions = np.unique(totals, return_inverse=True)
        if self.method != "ais_per_length":
            return (self.exact if self.is_exact else self.annealed)(totals)[positions]
        for total in set(check_lengths(totals, MAX_BATCH_WORDS).tolist()) - self._runs.keys():
            self._runs[total] = self._annealer().log_partition(total, self.steps, self.chains)
        return np.maximum([self._runs[total] for total in totals], self.annealed.from_modes(totals))[positions]

    def log_probabilities(
        self, counts: sparse.csr_array, lengths: np.ndarray, extra: np.ndarray, updates: int | None
    ) -> np.ndarray:
        """With two layers it is exact, or the bound after so many `updates` of mean field. None means one layer."""
        log_partitions = self.log_partition(lengths + extra)
        if updates is None:
            log_weights = map_rows(gd.compile(self.model.log_weight), counts, lengths)
        else:
            function, block = functools.partial(self.model.log_weight_bound, steps=updates), _SCORE_BLOCK
            if self.is_exact:
                scores = self.exact.scores
                states = numbered_states(gd.arange(len(scores)), len(self.model.hidden_bias), gd.float64)
                function = functools.partial(self.model.log_weight_within, states=states, scores=scores)
                block = max(1, min(block, (1 << 22) // len(scores)))
            log_weights = map_rows(gd.compile(function), counts, lengths, extra, block=block)
        # Where one document has nearly all the probability, its own term is a better floor for log Z.
        return np.minimum(log_weights - log_partitions, 0) * (lengths > 0) + 0.0

    def sample(
        self, lengths: np.ndarray, extra: np.ndarray, steps: int, draws: gd.random.Generator
    ) -> sparse.csr_array:
        if self.is_exact:
            states = sampling.exact_states(self.exact, lengths + extra, draws)
        else:
            states = sampling.annealed_states(self._annealer(draws), lengths + extra, steps)
        return sampling.documents(self.model, states, lengths, draws)

    def _annealer(self, generator: gd.random.Generator | None = None) -> Annealer:
        return Annealer(self.model, self.typical_length, generator or gd.random.Generator(self.seed))
