"""The topic models against worked values, enumeration and finite differences."""

import itertools

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import expit, logsumexp, softmax

import graphdl as gd
from graphdl.models import OverReplicatedSoftmax, ReplicatedSoftmax
from graphdl.models.topics.chains import Annealer, climb
from graphdl.models.topics.data import LengthBatches
from graphdl.models.topics.learning import Recipe, exchange
from graphdl.models.topics.model import Parameters
from graphdl.models.topics.partition import all_scores, log_sums
from graphdl.models.topics.words import draw_words, sum_drawn_rows, word_edges

WORKED = np.array([[1, -1], [0, 0.5], [-0.5, 0]]), np.array([0, 0.3, -0.3]), np.array([-0.2, 0.1])
V = np.array([[2, 0, 1]])


def model_of(W, b, a, kind=ReplicatedSoftmax, **arguments):
    """An estimator with these weights, which has seen nothing."""
    model = kind(len(a), center=False, batch_size=8, random_state=0, **arguments).partial_fit(np.zeros((1, len(b))))
    model._learner.weights.assign(W)
    model._learner.word_shift.assign(b + np.log(len(b)))
    model._learner.hidden_shift.assign(a)
    return model


def parameters(*arrays):
    return Parameters(*(gd.tensor(x, gd.float64) for x in arrays))


def random_weights(words, units, scale=0.5):
    random = np.random.default_rng(0)
    return random.normal(0, scale, (words, units)), random.normal(0, 1, words), random.normal(0, 0.2 * scale, units)


def all_states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def all_sequences(words, length):
    return np.array([np.bincount(x, minlength=words) for x in itertools.product(range(words), repeat=length)])


def log_weights(counts, W, b, a):
    """log of the sum of exp(-E) over the hidden states."""
    states = all_states(len(a))
    return logsumexp(counts @ W @ states.T + (counts @ b)[:, None] + np.outer(counts.sum(1), states @ a), 1)


def scores(states, W, b, a):
    return states @ a + logsumexp(b + states @ W.T, 1)


def exact_log_z(lengths, W, b, a):
    return logsumexp(np.outer(lengths, scores(all_states(len(a)), W, b, a)), 1)


def assert_drawn_from(observed, probabilities):
    assert stats.chisquare(observed, probabilities * observed.sum()).pvalue > 1e-3


def test_worked_values_of_one_layer():
    model = model_of(*WORKED)
    np.testing.assert_allclose(model.log_partition([1, 3, 5]), [2.624620158, 5.117508422, 7.630481983], rtol=1e-6)
    np.testing.assert_allclose(model.transform(V), [[0.7109495, 0.1544653]], rtol=1e-5)
    np.testing.assert_allclose([model.score_samples(V)[0], model.perplexity(V)], [-4.008568518, 3.804518753], 1e-6)
    for actual, expected in zip((model.components_.T, model.intercept_visible_, model.intercept_hidden_), WORKED):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_worked_values_of_two_layers():
    model = model_of(*WORKED, OverReplicatedSoftmax, hidden_words=2, mean_field_steps=30)
    np.testing.assert_allclose(model.transform(V), [[0.8175745, 0.0555493]], rtol=1e-5)
    np.testing.assert_allclose(model.set_params(inference="mean_field").transform(V), [[0.8017818, 0.1032201]], 1e-5)
    np.testing.assert_allclose(model.score_samples(V), -4.005596522, rtol=1e-6)
    model.set_params(likelihood="ais", ais_steps=5)
    np.testing.assert_allclose(model.score_samples(V) + model.log_partition(3) - 7.630481983, -4.117955799, rtol=1e-6)


def test_the_bound_rises_with_each_update_and_equals_its_long_form():
    (W, b, a), (length, extra) = WORKED, (gd.tensor([3.0]), gd.tensor([2.0]))
    model = parameters(*WORKED)
    bounds = [model.log_weight_bound(V, length, extra, steps).item() - 7.630481983 for steps in (0, 1, 2, 3, 40)]
    np.testing.assert_allclose([bounds[0], bounds[-1]], [-4.131505176, -4.117955799], atol=1e-8)
    assert (np.diff([*bounds, -4.005596522]) > 0).all()
    m1 = expit(model.mean_field(V, length, extra, 2).numpy()[0])
    m2 = softmax(b + W @ m1)
    entropy = stats.bernoulli(m1).entropy().sum() + 2 * stats.entropy(m2)
    assert (V[0] + 2 * m2) @ (b + W @ m1) + 5 * a @ m1 + entropy - 7.630481983 == pytest.approx(bounds[2], abs=1e-8)


@pytest.mark.parametrize(
    ("mode", "value", "extra"), [("fixed", 0, 0), ("fixed", 2, 2), ("ratio", 0.34, 1), ("total", 6, 3), ("total", 2, 0)]
)
def test_probabilities_are_those_of_summing_over_all_sequences(mode, value, extra):
    weights, documents = random_weights(4, 3), all_sequences(4, 3)
    unobserved = all_sequences(4, extra) if extra else np.zeros((1, 4))
    joint = np.array([logsumexp(log_weights(v + unobserved, *weights)) for v in documents])
    model = model_of(*weights, OverReplicatedSoftmax, hidden_words=value, hidden_words_mode=mode)
    np.testing.assert_allclose(model.log_partition(3), logsumexp(joint), rtol=1e-6)
    np.testing.assert_allclose(model.score_samples(documents), joint - logsumexp(joint), rtol=1e-5)
    logits = documents @ weights[0] + 3 * weights[2]
    np.testing.assert_allclose(model.transform(documents), expit((1 + extra / 3) * logits), atol=1e-5)
    if not extra:
        np.testing.assert_allclose(model_of(*weights).score_samples(documents), joint - logsumexp(joint), rtol=1e-5)


def test_without_weights_it_is_the_unigram_and_a_shift_of_b_changes_nothing():
    (W, b, a), X, lengths = random_weights(50, 3), np.random.default_rng(0).poisson(0.4, (6, 50)), np.arange(20)
    flat = model_of(0 * W, b, a)
    expected = lengths * logsumexp(b) + np.logaddexp(0, np.outer(lengths, a)).sum(1)
    np.testing.assert_allclose(flat.log_partition(lengths), expected, rtol=1e-6)
    each = X @ np.log(softmax(b))
    assert flat.perplexity(X) == pytest.approx(np.exp(-np.mean(each / X.sum(1))))
    assert flat.perplexity(X, "corpus") == pytest.approx(np.exp(-each.sum() / X.sum()))
    assert model_of(0 * W, 0 * b, a).perplexity(X) == pytest.approx(50)
    np.testing.assert_allclose(model_of(W, b + 3, a).score_samples(X), model_of(W, b, a).score_samples(X), rtol=1e-5)
    assert (np.diff(model_of(W, b, a).log_partition(lengths), 2) > 0).all()


def gradients(model, X, algorithm="exact", *, sample_words=True, full=False, sweeps=1, decay=0.0, repeats=1):
    """The mean gradient with respect to the stored weights and biases, on one batch."""
    learner, counts = model._learner, model._counts(X)
    batches = LengthBatches(counts, model.batch_size_, model._extra, model.weighting == "document", full)
    (batch,) = batches.chunks(np.random.default_rng(0))
    recipe = Recipe(algorithm, sample_words, full, decay, 0.0, 0.5, 0.0)

    def once(batch):
        learner.set_gradients(batch, sweeps, 50, recipe)
        found = gd.concat([gd.reshape(w.grad, -1) for w in (learner.weights, learner.word_shift, learner.hidden_shift)])
        learner.optimizer.zero_grad()
        return found

    entries = gd.SparseMatrix(batch.counts.values[0], batch.counts.rows[0], batch.counts.columns[0], batch.counts.shape)
    one = batch._make([entries, *(gd.tensor(x[0]) for x in batch[1:])])
    with gd.no_grad():
        if repeats == 1:
            return once(one).numpy()
        return gd.compile(lambda one: gd.scan(lambda *_: (0, once(one)), 0, length=repeats)[1].mean(0))(one).numpy()


def differences(loss, *arrays):
    point, ends = np.concatenate([x.ravel() for x in arrays]), np.cumsum([x.size for x in arrays])[:-1]

    def at(point):
        return loss(*(part.reshape(x.shape) for part, x in zip(np.split(point, ends), arrays)))

    return np.array([(at(point + step) - at(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))])


DOCUMENTS = np.array([[2, 0, 1, 0], [0, 1, 0, 0], [4, 1, 0, 3], [0, 2, 2, 1], [1, 1, 0, 0], [0, 0, 6, 0]])


@pytest.mark.parametrize("weighting", ["document", "word"])
@pytest.mark.parametrize("center", [False, True])
def test_the_exact_gradient_is_that_of_the_log_perplexity(weighting, center):
    weights, lengths = random_weights(4, 3), DOCUMENTS.sum(1)
    model, unigram, mean = model_of(*weights, weighting=weighting), np.full(4, 0.25), np.array([0.2, 0.5, 0.7])
    model._learner.center = center
    model._learner.hidden_mean.assign(mean)

    def loss(W, b, a):
        b, a = b - center * W @ mean, a - center * unigram @ W
        each = (exact_log_z(lengths, W, b, a) - log_weights(DOCUMENTS, W, b, a)) / lengths
        return np.average(each, weights=lengths if weighting == "word" else None) + 0.1 * (W**2).sum() / 2

    np.testing.assert_allclose(gradients(model, DOCUMENTS, decay=0.1), differences(loss, *weights), atol=2e-6)


def test_full_training_follows_the_gradient_of_the_bound():
    weights, lengths = random_weights(4, 3), DOCUMENTS.sum(1)

    def loss(*weights):
        bound = parameters(*weights).log_weight_bound(DOCUMENTS, gd.tensor(lengths), gd.full(6, 2.0), 20).numpy()
        return np.mean((exact_log_z(lengths + 2, *weights) - bound) / (lengths + 2))

    model = model_of(*weights, OverReplicatedSoftmax, hidden_words=2)
    exact = gradients(model, DOCUMENTS, full=True)
    np.testing.assert_allclose(exact, differences(loss, *weights), atol=2e-6)
    np.testing.assert_allclose(gradients(model, DOCUMENTS, "pcd", full=True, repeats=4000), exact, atol=0.008)


def test_long_contrastive_divergence_approaches_the_exact_gradient():
    model = model_of(*random_weights(4, 3))
    np.testing.assert_allclose(
        gradients(model, DOCUMENTS, "cd", sweeps=15, repeats=3000), gradients(model, DOCUMENTS), atol=0.008
    )


def test_pretraining_with_mean_reconstruction_scales_both_upward_passes():
    (W, b, a), v = WORKED, V[0]
    states, data = all_states(2), expit(5 * (v / 3 @ W + a))
    chances = np.prod(np.where(states, data, 1 - data), 1)
    words = softmax(b + states @ W.T, 1)
    hidden = expit(5 * (words @ W + a))
    expected = [(words.T * chances) @ hidden - np.outer(v / 3, data), chances @ words - v / 3, chances @ hidden - data]
    model = model_of(*WORKED, OverReplicatedSoftmax, hidden_words=2)
    actual = gradients(model, np.tile(v, (8, 1)), "cd", sample_words=False, repeats=2000)
    np.testing.assert_allclose(actual, np.concatenate([x.ravel() for x in expected]), atol=0.008)


def test_the_mode_penalty_is_the_squared_excess_of_the_best_state_for_each_word():
    (W, b, a), usual_score = random_weights(30, 6), 1.5
    model, states = model_of(W, b, a), all_states(6)

    def excess(W):
        return np.maximum((b + states @ W.T + (states @ a)[:, None]).max(0) - usual_score - np.log(0.1 + 10 / 30), 0)

    assert 5 < np.count_nonzero(excess(W)) < 25
    gradient = model._learner._against_lone_words(model._learner.current(), usual_score, 2.0).numpy()
    np.testing.assert_allclose(gradient.ravel(), differences(lambda W: np.mean(excess(W) ** 2), W), atol=1e-6)


def test_replica_exchange_keeps_the_distribution_of_every_length():
    levels, lengths = np.array([0.0, 0.3, 0.5]), np.tile([1.0, 8.0], 10_000)
    chances = softmax(np.outer(lengths, levels), 1)
    states = (np.random.default_rng(0).random((len(lengths), 1)) > chances.cumsum(1)).sum(1)
    order = exchange(gd.tensor(levels[states]), gd.tensor(lengths), gd.random.Generator(0)).numpy()
    assert sorted(order) == list(range(len(lengths))) and (states[order] != states).mean() > 0.1
    for first in (0, 1):
        assert_drawn_from(np.bincount(states[order][first::2]), chances[first])


@pytest.mark.parametrize("words", [3, 7, 8])
def test_words_are_drawn_in_proportion_and_never_at_probability_zero(words, run):
    logits = np.random.default_rng(0).normal(500, 1, (words, 2)).astype(np.float32)
    logits[0, 0] = logits[-1, 1] = -np.inf
    owners, generator = np.arange(20_000) % 2, gd.random.Generator(0)
    drawn = run(lambda logits, owners: draw_words(word_edges(logits)[0], owners, generator))(logits, owners).numpy()
    for column, chances in enumerate(softmax(logits.astype(np.float64), 0).T):
        counts = np.bincount(drawn[column::2], minlength=words)
        assert not counts[chances == 0].any()
        assert_drawn_from(counts[chances > 0], chances[chances > 0])


def test_drawn_documents_have_their_lengths():
    edges, lengths = word_edges(gd.zeros((5, 4)))[0], gd.tensor([0, 1, 16, 45])
    assert sum_drawn_rows(edges, lengths, gd.eye(5), gd.random.Generator(0)).sum(1).numpy().tolist() == [0, 1, 16, 45]


def test_the_gibbs_kernel_on_hidden_states_is_reversible_at_any_length():
    """1.5 words are not whole, and 20 are more than a sweep draws."""
    weights = tuple(x / 3 for x in WORKED)
    annealer, states = Annealer(parameters(*weights), 1.0, gd.random.Generator(0)), all_states(2)
    for length in (3, 1.5, 20):
        chances = softmax(length * scores(states, *weights))
        before = np.random.default_rng(0).choice(4, 20_000, p=chances)
        after = (annealer.run(gd.tensor(states[before]), np.full(2, float(length)))[0].numpy() @ [2, 1]).astype(int)
        flow = np.bincount(4 * before + after).reshape(4, 4)
        assert_drawn_from(flow.sum(0), chances)
        assert (np.abs(flow - flow.T) <= 4 * np.sqrt(flow + flow.T)).all() and np.trace(flow) < 0.9 * flow.sum()


@pytest.mark.parametrize("likelihood", ["exact", "ais"])
def test_sampled_documents_follow_the_model(likelihood):
    model = model_of(*WORKED, OverReplicatedSoftmax, hidden_words=2)
    documents, orderings = np.unique(all_sequences(3, 3), axis=0, return_counts=True)
    chances = orderings * np.exp(model.score_samples(documents))
    drawn = model.set_params(likelihood=likelihood).sample([3] * 2560, steps=12, random_state=0)
    assert sparse.issparse(drawn)
    assert_drawn_from((drawn.toarray()[:, None] == documents).all(2).sum(0), chances)


@pytest.mark.parametrize(("likelihood", "lengths"), [("ais", np.arange(101)), ("ais_per_length", np.array([0, 5, 30]))])
def test_annealing_agrees_with_enumeration(likelihood, lengths):
    weights = random_weights(30, 10, 0.2)
    model = model_of(*weights, likelihood=likelihood, ais_steps=400)
    np.testing.assert_allclose(model.log_partition(lengths), exact_log_z(lengths, *weights), atol=0.2)
    alone = model_of(*weights, likelihood=likelihood, ais_steps=400).log_partition(30)
    assert alone == model.log_partition(lengths)[lengths == 30]
    if likelihood == "ais":
        np.testing.assert_allclose(model.log_partition(10**5), exact_log_z([10**5], *weights), atol=0.2)


def test_a_narrow_mode_that_annealing_misses_is_found_and_counted_whole():
    """Word 0 is likely only when nearly all of 40 units are on, and 20 more units do nothing."""
    units, idle, lengths = 40, 20, np.array([30, 60, 200])
    W, b, a = np.zeros((5, units + idle)), np.array([-37.0, 0, 0, 0, 0]), np.zeros(units + idle)
    W[0, :units], a[:units] = 1.2, -0.2
    on = np.arange(units + 1)
    exponents = np.outer(lengths, -0.2 * on + np.logaddexp(-37 + 1.2 * on, np.log(4)))
    truth = logsumexp(exponents + stats.binom.logpmf(on, units, 0.5), 1) + (units + idle) * np.log(2)
    model = model_of(W, b, a, ais_steps=400)
    np.testing.assert_allclose(model.log_partition(lengths), truth, atol=1)
    partition = model._likelihood().annealed
    assert (partition.upward(lengths) < truth - 30).all()
    assert (partition.floor(lengths) < truth - 5).all() and (partition.floor(lengths) > truth - 15).all()


def test_even_the_shortest_run_reports_no_less_than_the_best_state_proves():
    weights, lengths = random_weights(30, 10), np.array([1, 10, 100, 10**4])
    best = scores(all_states(10), *weights).max()
    for likelihood in ("ais", "ais_per_length"):
        model = model_of(*weights, likelihood=likelihood, ais_steps=1)
        assert (model.log_partition(lengths) >= lengths * (best - 1e-6)).all()


def test_hill_climbing_finds_exactly_the_local_maxima():
    weights, states = random_weights(30, 7, 1.0), all_states(7)
    table = scores(states, *weights)
    peaks = table[(table[:, None] > table[np.arange(128)[:, None] ^ 2 ** np.arange(7)]).all(1)]
    modes, found = climb(parameters(*weights), gd.tensor(np.vstack([states, states])))
    np.testing.assert_allclose(found.numpy(), np.sort(peaks)[::-1])
    np.testing.assert_allclose(scores(modes.numpy(), *weights), found.numpy())


def test_enumeration_in_blocks_and_its_limit():
    weights = random_weights(600, 12, 0.1)
    np.testing.assert_allclose(log_sums(all_scores(parameters(*weights)), np.array([7])), exact_log_z([7], *weights))
    with pytest.raises(ValueError, match="at most 20 units"):
        model_of(*random_weights(3, 21), likelihood="exact").log_partition(1)
