"""Probabilities of documents, and new documents, for one state of the weights."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

import graphdl as gd
from graphdl.random import Generator

from ..base import map_rows
from .chains import Annealer
from .data import MAX_BATCH_WORDS, check_lengths
from .model import Parameters, numbered_states
from .partition import MAX_EXACT_UNITS, AnnealedPartition, all_scores, log_sums
from .words import draw_documents, draw_words, word_edges

_CHEAP_TABLE = 1 << 27
_DOCUMENTS = 128
_BLOCK = 1 << 20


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
    def scores(self) -> gd.Tensor:
        return all_scores(self.model)

    @functools.cached_property
    def annealed(self) -> AnnealedPartition:
        return AnnealedPartition(self._annealer(), self.chain_ends, self.steps, self.chains)

    def log_partition(self, totals: np.ndarray) -> np.ndarray:
        """log Z for each total length."""
        totals, positions = np.unique(totals, return_inverse=True)
        if self.method != "ais_per_length":
            return (log_sums(self.scores, totals) if self.is_exact else self.annealed(totals))[positions]
        for total in set(check_lengths(totals, MAX_BATCH_WORDS).tolist()) - self._runs.keys():
            anneal = gd.compile(self._annealer().log_partition)
            self._runs[total] = anneal(np.full(self.chains, total), self.steps).item()
        return np.maximum([self._runs[total] for total in totals], self.annealed.from_modes(totals))[positions]

    def log_probabilities(
        self, counts: sparse.csr_array, lengths: np.ndarray, extra: np.ndarray, updates: int | None
    ) -> np.ndarray:
        """With two layers it is exact, or the bound after so many `updates` of mean field. None means one layer."""
        log_partitions = self.log_partition(lengths + extra)
        if updates is None:
            log_weights = map_rows(gd.compile(self.model.log_weight), counts, lengths)
        elif self.is_exact:
            states = numbered_states(gd.arange(len(self.scores)), len(self.model.hidden_bias), gd.float64)
            function = gd.compile(functools.partial(self.model.log_weight_within, states=states, scores=self.scores))
            block = max(1, min(_DOCUMENTS, 4 * _BLOCK // len(self.scores)))
            log_weights = map_rows(function, counts, lengths, extra, block=block)
        else:
            function = gd.compile(functools.partial(self.model.log_weight_bound, steps=updates))
            log_weights = map_rows(function, counts, lengths, extra, block=_DOCUMENTS)
        # Where one document has nearly all the probability, its own term is a better floor for log Z.
        return np.minimum(log_weights - log_partitions, 0) * (lengths > 0) + 0.0

    def sample(self, lengths: np.ndarray, totals: np.ndarray, steps: int, draws: Generator) -> sparse.csr_array:
        """The counts of new documents, whose lengths with the unobserved words are `totals`."""
        states = self._exact_states(totals, draws) if self.is_exact else self._annealed_states(totals, steps, draws)
        blocks = gen_batches(len(lengths), _DOCUMENTS)
        parts = [draw_documents(self.model.word_logits(states[block]), lengths[block], draws) for block in blocks]
        return sparse.vstack(parts, "csr")

    def _exact_states(self, totals: np.ndarray, draws: Generator) -> gd.Tensor:
        """A hidden state for each total length, drawn from the table of all states."""
        numbers = []
        for block in gen_batches(len(totals), max(1, _BLOCK // len(self.scores))):
            edges, _ = word_edges(self.scores[:, None] * totals[block])
            numbers.append(draw_words(edges, gd.arange(edges.shape[1]), draws))
        return numbered_states(gd.concat(numbers), len(self.model.hidden_bias), gd.float64)

    def _annealed_states(self, totals: np.ndarray, steps: int, draws: Generator) -> gd.Tensor:
        """A hidden state for each total length, from a chain that is annealed to that length and stays there."""
        annealer, states = self._annealer(draws), []
        for part in (totals[block] for block in gen_batches(len(totals), _DOCUMENTS)):
            schedule = np.minimum(annealer.schedule(steps)[:, None], np.pad(part, (0, -len(part) % 16)))
            states.append(annealer.run(annealer.uniform_states(schedule.shape[1]), schedule)[0][: len(part)])
        return gd.concat(states)

    def _annealer(self, generator: Generator | None = None) -> Annealer:
        return Annealer(self.model, self.typical_length, generator or Generator(self.seed))
