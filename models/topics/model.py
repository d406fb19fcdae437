"""The distribution that both models share.

With word counts v of sum N and hidden bits h, -E = v W h + v.b + N a.h. Summing out the words leaves exp(N g(h)), where
g(h) = a.h + logsumexp(b + W h) is the state's *score*. The two-layer model adds M unobserved words to each document,
so it is the same distribution at the *total* length N + M. With M = 0 every function here gives the one-layer model.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import graphdl as gd


class Parameters(NamedTuple):
    weights: gd.Tensor  # W: (words, units)
    word_bias: gd.Tensor  # b
    hidden_bias: gd.Tensor  # a

    def word_logits(self, hidden: gd.Tensor) -> gd.Tensor:
        """b + W h, with a column for each row of `hidden`."""
        return self.weights @ hidden.T + self.word_bias[:, None]

    def scores(self, hidden: gd.Tensor) -> gd.Tensor:
        """g(h) for each row."""
        return hidden @ self.hidden_bias + gd.logsumexp(self.word_logits(hidden), 0)

    def lone_word_scores(self) -> gd.Tensor:
        """For each word, a lower bound on the score of the state that a document of that word alone would choose."""
        return self.word_bias + gd.sum(gd.maximum(self.weights + self.hidden_bias, 0), 1)

    def hidden_logits(self, counts: Any, lengths: gd.Tensor) -> gd.Tensor:
        """v W + N a."""
        return counts @ self.weights + lengths[:, None] * self.hidden_bias

    def fast_logits(self, counts: Any, lengths: gd.Tensor, extra: gd.Tensor) -> gd.Tensor:
        """The input of the hidden units if the `extra` unobserved words are in proportion to the observed ones."""
        totals = (lengths + extra)[:, None]
        return totals / gd.maximum(lengths, 1)[:, None] * (counts @ self.weights) + totals * self.hidden_bias

    def mean_field(self, counts: Any, lengths: gd.Tensor, extra: gd.Tensor, steps: Any) -> gd.Tensor:
        """The input of the hidden units after `steps` updates of both layers, starting from `fast_logits`."""
        observed = self.hidden_logits(counts, lengths + extra)

        def update(logits: gd.Tensor, _: None) -> tuple[gd.Tensor, None]:
            return observed + extra[:, None] * self.expected_weights(gd.sigmoid(logits)), None

        return gd.scan(update, self.fast_logits(counts, lengths, extra), length=steps)[0]

    def expected_weights(self, hidden: gd.Tensor) -> gd.Tensor:
        """The mean of the rows of W under the words' distribution, for each row of `hidden`."""
        logits = self.word_logits(hidden)
        odds = gd.exp(logits - gd.max(logits, 0))
        return odds.T @ self.weights / gd.sum(odds, 0)[:, None]

    def log_weight(self, counts: Any, lengths: gd.Tensor) -> gd.Tensor:
        """log p(v) + log Z of the one-layer model."""
        return counts @ self.word_bias + gd.sum(gd.softplus(self.hidden_logits(counts, lengths)), 1)

    def log_weight_bound(self, counts: Any, lengths: gd.Tensor, extra: gd.Tensor, steps: Any) -> gd.Tensor:
        """The mean-field lower bound on log p(v) + log Z of the two-layer model."""
        logits = self.mean_field(counts, lengths, extra, steps)
        hidden, observed = gd.sigmoid(logits), self.hidden_logits(counts, lengths)
        entropy = gd.softplus(logits) - hidden * logits
        return counts @ self.word_bias + gd.sum(observed * hidden + entropy, 1) + extra * self.scores(hidden)

    def log_weight_within(
        self, counts: Any, lengths: gd.Tensor, extra: gd.Tensor, states: gd.Tensor, scores: gd.Tensor
    ) -> gd.Tensor:
        """log p(v) + log Z of the two-layer model, summed over these states. Over all states it is exact."""
        observed = self.hidden_logits(counts, lengths)
        return counts @ self.word_bias + gd.logsumexp(observed @ states.T + extra[:, None] * scores, 1)


class Statistics(NamedTuple):
    """Weighted pairs of a distribution over words and a hidden vector."""

    words: Any  # (rows, words), sparse or dense
    scale: gd.Tensor  # what makes a row of `words` sum to its weight
    weight: gd.Tensor
    hidden: gd.Tensor


def gradients(model: Statistics, data: list[Statistics], centre: Any) -> Parameters:
    """Of minus the log-likelihood of a word: v h, v and h under the model, less the same under the data."""
    terms = [model, *(Statistics(x.words, -x.scale, -x.weight, x.hidden) for x in data)]
    weights: Any = sum(x.words.T @ (x.scale[:, None] * (x.hidden - centre)) for x in terms)
    word_bias: Any = sum(x.words.T @ x.scale for x in terms)
    hidden_bias: Any = sum(x.weight @ (x.hidden - centre) for x in terms)
    return Parameters(weights, word_bias, hidden_bias)


def numbered_states(numbers: gd.Tensor, units: int, dtype: Any) -> gd.Tensor:
    """The hidden states whose bits spell these numbers."""
    return gd.astype((numbers[:, None] & 2 ** gd.arange(units)) > 0, dtype)
