"""New documents."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

import graphdl as gd

from .chains import Annealer
from .model import Parameters, numbered_states
from .partition import ExactPartition
from .words import draw_words, word_edges

_DOCUMENTS = 128
_BLOCK = 1 << 20


def exact_states(partition: ExactPartition, totals: np.ndarray, generator: gd.random.Generator) -> gd.Tensor:
    """A hidden state for each total length, drawn from the table of all states."""
    numbers = []
    for block in gen_batches(len(totals), max(1, _BLOCK // len(partition.scores))):
        edges, _ = word_edges(partition.scores[:, None] * totals[block])
        numbers.append(draw_words(edges, gd.arange(edges.shape[1]), generator))
    return numbered_states(gd.concat(numbers), len(partition.model.hidden_bias), gd.float64)


def annealed_states(annealer: Annealer, totals: np.ndarray, steps: int) -> gd.Tensor:
    """A hidden state for each total length, from a chain of its own that is annealed to that length and stays there."""
    schedule, states = annealer.schedule(steps)[:, None], []
    for part in (totals[block] for block in gen_batches(len(totals), _DOCUMENTS)):
        padded = np.pad(part, (0, -len(part) % 16))
        states.append(annealer.run(annealer.uniform_states(len(padded)), np.minimum(schedule, padded))[0][: len(part)])
    return gd.concat(states)


def documents(
    model: Parameters, states: gd.Tensor, lengths: np.ndarray, generator: gd.random.Generator
) -> sparse.csr_array:
    """For each state, the counts of that many words."""
    parts = []
    for block in gen_batches(len(lengths), _DOCUMENTS):
        edges, _ = word_edges(model.word_logits(states[block]))
        ends = np.cumsum(lengths[block])
        counts = sparse.csr_array(edges.shape[::-1], dtype=np.int64)
        for first in range(0, ends[-1], _BLOCK):
            owners = np.searchsorted(ends, np.arange(first, min(first + _BLOCK, ends[-1])), "right")
            words = draw_words(edges, gd.tensor(owners), generator).numpy()
            counts += sparse.csr_array((np.ones_like(words), (owners, words)), counts.shape)
        parts.append(counts)
    return sparse.vstack(parts, "csr")
