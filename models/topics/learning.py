"""One step of training: the statistics of the data and of the chains, centring and penalties."""

from __future__ import annotations

from typing import Any, NamedTuple

import graphdl as gd
from graphdl import nn, optim

from .data import Batch
from .model import Parameters, Statistics, gradients, numbered_states
from .words import draw_words, word_edges

_INITIAL_SPREAD = 0.01
_MEAN_RATE = 0.02
# A hidden bias is multiplied by the length. At the weights' rate its noise would switch whole units on and off.
_HIDDEN_BIAS_PACE = 0.1
# Up to this probability, plus this multiple of its share of the corpus, a word may take over a state for free.
_FREE_SHARE, _FREE_MULTIPLE = 0.1, 10


class Recipe(NamedTuple):
    """How a step gets its gradient. The floats are read at run time."""

    algorithm: str
    sample_words: bool
    mean_field: bool
    weight_decay: float
    mode_penalty: float
    sparsity_target: float
    sparsity_cost: float


class Learner(nn.Module):
    """The weights, with all else that training keeps.

    With `center`, the biases are held relative to the mean document and the mean hidden state. That describes the same
    distributions, but the weights no longer have to learn those means, which would make all the units alike.
    """

    _not_averaged = ("chains",)

    def __init__(self, words: int, units: int, chains: int, center: bool, generator: gd.random.Generator) -> None:
        self.center, self.generator = center, generator
        self.weights = gd.Variable(generator.normal((words, units), scale=_INITIAL_SPREAD))
        self.word_shift = gd.Variable(gd.zeros(words, gd.float32))
        self.hidden_shift = gd.Variable(gd.zeros(units, gd.float32))
        self.unigram = gd.Variable(gd.full(words, 1 / words, gd.float32), trainable=False)
        self.hidden_mean = gd.Variable(gd.full(units, 0.5, gd.float32), trainable=False)
        self.chains = gd.Variable(gd.full((chains, units), 0.5, gd.float32), trainable=False)
        self.optimizer = optim.Adam([{"params": [self.weights, self.word_shift]}, {"params": [self.hidden_shift]}])

    def current(self, dtype: Any = gd.float32) -> Parameters:
        """W, b and a."""
        parts = self.weights, self.word_shift, self.hidden_shift, self.unigram, self.hidden_mean
        weights, word_shift, hidden_bias, unigram, hidden_mean = (gd.astype(x.detach(), dtype) for x in parts)
        word_bias = gd.log(unigram) + word_shift
        if self.center:
            word_bias, hidden_bias = word_bias - weights @ hidden_mean, hidden_bias - unigram @ weights
        return Parameters(weights, word_bias, hidden_bias)

    def features(self, counts: Any, lengths: gd.Tensor, extra: gd.Tensor, updates: int) -> gd.Tensor:
        """Hidden probabilities after so many `updates` of mean field. With none they are the fast estimate."""
        model, rows = self.current(), (counts.astype(gd.float32), lengths.astype(gd.float32), extra.astype(gd.float32))
        return gd.sigmoid(model.mean_field(*rows, updates) if updates else model.fast_logits(*rows))

    def step(self, batch: Batch, rate: gd.Tensor, sweeps: gd.Tensor, updates: gd.Tensor, recipe: Recipe) -> gd.Tensor:
        """One update. It returns the root mean square gap between the units' mean activities in model and data."""
        with gd.no_grad():
            hidden = self.set_gradients(batch, sweeps, updates, recipe)
            gap = gd.sqrt(gd.mean(gd.square(self.hidden_shift.grad)))
            for group, pace in zip(self.optimizer.param_groups, (1, _HIDDEN_BIAS_PACE)):
                group["lr"] = rate * pace
            self.optimizer.step()
            self._follow_mean(_mean(hidden, batch))
        return gap

    def set_gradients(self, batch: Batch, sweeps: Any, updates: Any, recipe: Recipe) -> gd.Tensor:
        """From `sweeps` of Gibbs sampling and `updates` of mean field. It returns the data's hidden probabilities."""
        model = self.current()
        data = self._data_statistics(model, batch, updates, recipe)
        hidden, penalty = data[0].hidden, recipe.weight_decay * model.weights
        if recipe.algorithm == "exact":
            fantasy = self._exact_statistics(model, batch)
        else:
            fantasy, scores = self._chain_statistics(model, batch, hidden, sweeps, recipe)
            penalty = penalty + self._against_lone_words(model, _mean(scores, batch), recipe.mode_penalty)
        # The slope of the cross-entropy between the target and a unit's mean activity, with respect to its input.
        push = recipe.sparsity_cost * (self.hidden_mean - recipe.sparsity_target)
        data = [x._replace(hidden=x.hidden - push) for x in data]
        gradient, self.word_shift.grad, hidden_gradient = gradients(fantasy, data, self._offset())
        if self.center:
            gradient = gradient - self.unigram[:, None] * hidden_gradient
        self.weights.grad, self.hidden_shift.grad = gradient + penalty, hidden_gradient
        return hidden

    def _data_statistics(self, model: Parameters, batch: Batch, updates: Any, recipe: Recipe) -> list[Statistics]:
        counts, lengths, extra, share = batch.counts, batch.lengths, batch.extra, batch.share
        if not recipe.mean_field:
            hidden = gd.sigmoid(model.fast_logits(counts, lengths, extra))
            return [Statistics(counts, share / gd.maximum(lengths, 1), share, hidden)]
        hidden = gd.sigmoid(model.mean_field(counts, lengths, extra, updates))
        each = share / gd.maximum(lengths + extra, 1)
        unobserved = gd.softmax(model.word_logits(hidden), 0).T
        return [
            Statistics(counts, each, each * lengths, hidden),
            Statistics(unobserved, each * extra, each * extra, hidden),
        ]

    def _chain_statistics(
        self, model: Parameters, batch: Batch, start: gd.Tensor, sweeps: Any, recipe: Recipe
    ) -> tuple[Statistics, gd.Tensor]:
        """The statistics after `sweeps` of Gibbs sampling, and the scores of the last states."""
        totals, persistent = batch.lengths + batch.extra, recipe.algorithm == "pcd"
        draws = gd.maximum(totals if recipe.mean_field else batch.lengths, 1)
        used = gd.astype(gd.arange(len(batch.owners)) < batch.draws, gd.float32)

        def as_matrix(words: gd.Tensor) -> Any:
            return gd.SparseMatrix(used, batch.owners, words, batch.counts.shape) if recipe.sample_words else words.T

        def sweep(carry: tuple[gd.Tensor, ...], _: None) -> tuple[Any, None]:
            states = self.generator.bernoulli(carry[0])
            logits = model.word_logits(states)
            edges, log_normalizer = word_edges(logits)
            scores = states @ model.hidden_bias + log_normalizer
            order = exchange(scores, totals, self.generator) if persistent else gd.arange(len(states))
            if recipe.sample_words:
                words = draw_words(edges, order[batch.owners], self.generator)
            else:
                words = gd.exp(logits - log_normalizer)[:, order] * draws
            inputs = as_matrix(words) @ model.weights / draws[:, None] + model.hidden_bias
            return (gd.sigmoid(totals[:, None] * inputs), words, scores), None

        nothing = gd.zeros_like(batch.owners) if recipe.sample_words else gd.zeros(batch.counts.shape[::-1], gd.float32)
        first = self.chains.detach() if persistent else start, nothing, gd.zeros_like(totals)
        (hidden, words, scores), _ = gd.scan(sweep, first, length=sweeps)
        self.chains.assign(hidden)
        return Statistics(as_matrix(words), batch.share / draws, batch.share, hidden), scores

    def _exact_statistics(self, model: Parameters, batch: Batch) -> Statistics:
        units = len(model.hidden_bias)
        states = numbered_states(gd.arange(2**units), units, gd.float32)
        weight = batch.share @ gd.softmax((batch.lengths + batch.extra)[:, None] * model.scores(states), 1)
        return Statistics(gd.softmax(model.word_logits(states), 0).T, weight, weight, states)

    def _against_lone_words(self, model: Parameters, usual_score: gd.Tensor, strength: float) -> gd.Tensor:
        """The gradient of a penalty on the states in which every unit that favours one word is on, and no other.

        Chains never find these narrow modes, so nothing else keeps them from taking nearly all the probability.
        """
        allowed = usual_score + gd.log(_FREE_SHARE + _FREE_MULTIPLE * self.unigram)
        force = strength * self.unigram * gd.maximum(model.lone_word_scores() - allowed, 0)
        return force[:, None] * (gd.astype(model.weights + model.hidden_bias > 0, gd.float32) - self._offset())

    def steps_taken(self) -> int:
        return self.optimizer.param_groups[0].state[0].step.item()  # type: ignore[attr-defined]

    def _offset(self) -> Any:
        return self.hidden_mean if self.center else 0

    def _follow_mean(self, batch_mean: gd.Tensor) -> None:
        """Move the running mean of the hidden units, and keep the distribution as it is."""
        move = _MEAN_RATE * (batch_mean - self.hidden_mean)
        self.hidden_mean.assign(self.hidden_mean + move)
        if self.center:
            self.word_shift.assign(self.word_shift + self.weights @ move)


def exchange(scores: gd.Tensor, lengths: gd.Tensor, generator: gd.random.Generator) -> gd.Tensor:
    """Replica exchange: for each chain, the chain from whose state it goes on.

    Length is an inverse temperature, and the chain of a long document cannot leave its mode. So neighbouring chains
    swap states, with the probability that keeps the distributions of both.
    """
    rows = gd.arange(len(scores))
    odd = gd.astype(generator.uniform() < 0.5, gd.int64)
    partner = gd.clip(((rows + odd) ^ 1) - odd, 0, len(scores) - 1)
    gain = (lengths - lengths[partner]) * (scores[partner] - scores)
    luck = generator.uniform(len(scores))[gd.minimum(rows, partner)]
    return gd.where(gd.log(luck) < gain, partner, rows)


def _mean(values: gd.Tensor, batch: Batch) -> gd.Tensor:
    return batch.share @ values / gd.sum(batch.share)
