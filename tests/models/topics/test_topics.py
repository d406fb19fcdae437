"""The topic models as users meet them."""

import itertools
import pickle
import runpy
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import graphdl as gd
from graphdl.models import DivergenceError, OverReplicatedSoftmax, ReplicatedSoftmax, load
from graphdl.models.topics import nearest_documents, retrieval_curves
from graphdl.models.topics.data import LengthBatches
from support import ROOT
from support.estimators import oldest_file

both = pytest.mark.parametrize("kind", [ReplicatedSoftmax, OverReplicatedSoftmax])


def corpus(documents, seed):
    """Three themes of 20 words each, of which a document uses mostly one."""
    random, labels = np.random.default_rng(seed), np.arange(documents) % 3
    chances = 0.2 / 60 + 0.8 / 20 * (np.arange(60) // 20 == labels[:, None])
    return sparse.csr_array(random.multinomial(random.integers(5, 40, documents), chances)), labels


(X, Y), (X_TEST, Y_TEST) = corpus(320, 0), corpus(90, 1)


def small(kind=ReplicatedSoftmax, **arguments):
    defaults = {"n_components": 6, "batch_size": 16, "epochs": 25, "learning_rate": 0.02, "random_state": 0}
    return kind(**defaults | ({"full_epochs": 0} if kind is OverReplicatedSoftmax else {}) | arguments)


def accuracy(model):
    return LogisticRegression().fit(model.transform(X), Y).score(model.transform(X_TEST), Y_TEST)


@both
def test_the_defaults_give_features_and_a_likelihood_well_ahead_of_the_unigram(kind):
    """The unigram's perplexity is 60, and that of the source 36."""
    model = kind(random_state=0, ais_steps=200).fit(X)
    assert accuracy(model) > 0.95
    assert 35 < model.perplexity(X_TEST) < 48


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"algorithm": "cd", "gibbs_steps": (1, 5)},
        {"algorithm": "cd", "reconstruction": "mean"},
        {"algorithm": "exact"},
        {"weighting": "word", "mode_penalty": 0},
    ],
    ids=str,
)
def test_every_way_of_training_learns(arguments):
    model = small(**arguments).fit(X)
    assert accuracy(model) > 0.95
    assert 35 < model.perplexity(X_TEST) < 50


def test_full_training_improves_on_pretraining_and_the_bound_stays_a_bound():
    model = small(OverReplicatedSoftmax, algorithm="cd", epochs=3).fit(X)
    before = model.perplexity(X_TEST)
    model.set_params(algorithm="exact", learning_rate=0.003).partial_fit(X, stage="full")
    for _ in range(10):
        model.partial_fit(X)
    assert [record["stage"] for record in model.history_] == ["pretraining"] * 3 + ["full"] * 11
    assert model.perplexity(X_TEST) < before - 1
    exact = model.score_samples(X_TEST) + model.log_partition(X_TEST.sum(1))
    model.set_params(likelihood="ais", ais_steps=10)
    assert (model.score_samples(X_TEST) + model.log_partition(X_TEST.sum(1)) <= exact + 1e-9).all()


def test_gibbs_steps_rise_over_the_epochs():
    def draws(gibbs_steps):
        return int(small(gibbs_steps=gibbs_steps, epochs=6).fit(X)._generator.state.item())

    assert draws(1) < draws((1, 3)) == draws(2) < draws(3)


def test_penalties_shrink_the_weights_and_the_activity():
    plain = small().fit(X)
    assert np.std(small(weight_decay=0.05).fit(X).components_) < 0.5 * np.std(plain.components_)
    assert small(sparsity_target=0.1, sparsity_cost=1.0).fit(X).transform(X).mean() < 0.8 * plain.transform(X).mean()


def test_partial_fit_learns_a_stream_whose_first_part_lacks_words():
    model = small(learning_rate=0.005).partial_fit(X[Y == 0] * (np.arange(60) < 20))
    for start in list(range(0, 320, 64)) * 20:
        model.partial_fit(X[start : start + 64]).partial_fit(np.zeros((2, 60)))
    assert model.perplexity(X_TEST) < 50
    assert model._step.compilations == 1


def test_parts_of_many_sizes_share_a_few_programs():
    model = small()
    for count in range(20, 60):
        model.partial_fit(np.full((1, 60), count))
    assert model._step.compilations == 2


@both
def test_empty_documents_and_unseen_words(kind):
    counts = np.array([[2, 1, 0], [0, 0, 0], [1, 3, 0]])
    model = small(kind).fit(counts)
    features, scores = model.transform(counts), model.score_samples(counts)
    assert features.shape == (3, 6) and np.isfinite(features).all()
    assert scores[1] == 0 and (scores[[0, 2]] < 0).all()
    np.testing.assert_array_equal(features, np.vstack([model.transform(row[None]) for row in counts]))
    assert model.perplexity(counts) == model.perplexity(counts[[0, 2]]) < model.perplexity([[0, 0, 2]]) < np.inf
    for method in (model.fit, model.perplexity):
        with pytest.raises(ValueError, match="empty"):
            method(counts[[1]])


@both
def test_results_depend_on_no_other_document_and_scoring_leaves_no_trace(kind, tmp_path):
    model, twin = (small(kind, likelihood="ais", ais_steps=20, epochs=2).fit(X) for _ in range(2))
    alone, scores = model.score_samples(X_TEST[[7]]), model.score_samples(X_TEST)
    assert alone[0] == scores[7]
    for average in ("document", "corpus"):
        twice = model.perplexity(sparse.vstack([X_TEST, X_TEST]), average)
        assert model.perplexity(X_TEST, average) == pytest.approx(twice, rel=1e-12)
    assert model.score(X_TEST) == pytest.approx(-np.log(model.perplexity(X_TEST)))
    model.save(tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.score_samples(X_TEST.toarray()), scores)
    np.testing.assert_array_equal(model.partial_fit(X).score_samples(X_TEST), twin.partial_fit(X).score_samples(X_TEST))
    assert (model.score_samples(X_TEST) != scores).all()


def test_a_document_of_100_000_words():
    book = np.random.default_rng(0).multinomial(100_000, np.full(60, 1 / 60))[None]
    model = small(epochs=3).fit(sparse.vstack([X, sparse.csr_array(book)]))
    exact = model.perplexity(book)
    assert np.isfinite(model.transform(book)).all() and 59 < exact < 120
    assert model.set_params(likelihood="ais", ais_steps=20).perplexity(book) == pytest.approx(exact, rel=1e-3)
    assert model.sample([100_000, 0, 3], steps=3).sum(1).tolist() == [100_000, 0, 3]


def test_batches_hold_each_document_once_and_only_a_huge_one_costs_more():
    counts = sparse.vstack([X, np.zeros((1, 60)), np.full((1, 60), 500)], "csr")
    lengths = counts.sum(1).astype(int)
    chunks = list(LengthBatches(counts, 16, np.zeros_like, True, False).chunks(np.random.default_rng(0)))
    seen = np.concatenate([chunk.lengths for chunk in chunks])
    assert (np.diff(seen, axis=1) >= 0).all()
    assert sorted(seen[seen > 0]) == sorted(lengths[lengths > 0])
    assert sum(len(chunk.owners) for chunk in chunks if chunk.owners.shape[1] > 1024) == 1


def test_log_counts_round_the_logarithm_and_leave_the_input_alone():
    counts = sparse.csr_array([[1.0, 3, 4, 11, 12, 32, 33, 0]])
    logged, plain = small(log_counts=True).fit(counts), small().fit(by_hand := [[1, 1, 2, 2, 3, 3, 4, 0]])
    assert logged.perplexity(counts) == plain.perplexity(by_hand) and counts.sum() == 96


def test_counts_of_a_narrow_dtype_do_not_overflow():
    counts = np.array([[200, 200, 1], [3, 0, 255]])
    model = small(epochs=1).fit(counts.astype(np.uint8))
    assert model.n_words_seen_ == 659
    np.testing.assert_array_equal(model.transform(counts.astype(np.float16)), model.transform(counts))


def test_what_is_not_a_count_is_named_and_loses_nothing():
    model = small(epochs=1).fit(X)
    before, wrong = model.transform(X), X.toarray()
    wrong[4, 9] = -2
    faults = {
        "Fractional.*TF-IDF": TfidfTransformer().fit_transform(X),
        "Negative.*-2.0 in row 4, column 9": wrong,
        "at most 2,147,483,648": X * 1e12,
    }
    for (message, data), method in product(faults.items(), ("fit", "partial_fit", "transform", "perplexity")):
        with pytest.raises(ValueError, match=message):
            getattr(model, method)(data)
    with pytest.raises(ValueError, match="log_counts=True"):
        model.partial_fit(X * 10**6)
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        model.set_params(learning_rate=1e38).partial_fit(X)
    np.testing.assert_array_equal(model.transform(X), before)


def test_bad_arguments_are_named():
    model = small(epochs=1).fit(X)
    calls = {
        "gibbs_steps must be": lambda: small(gibbs_steps=(5, 1)).fit(X),
        "algorithm='pcd'": lambda: small(algorithm="exact", n_components=np.int64(70)).fit(X),
        "hidden_words_mode='ratio'": lambda: OverReplicatedSoftmax(hidden_words=0.5).fit(X),
        "stage must be": lambda: OverReplicatedSoftmax().partial_fit(X, stage="fine"),
        "average must be": lambda: model.perplexity(X, "mean"),
        "whole numbers": lambda: model.sample([2.5]),
        "random_state must be": lambda: model.sample(2, random_state="seed"),
        "get_feature_names_out": lambda: model.top_words({"a": 0}),
        "n_words must be": lambda: model.top_words(n_words=-1),
        "likelihood must be": lambda: model.set_params(likelihood="guess").perplexity(X),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_from_texts_to_top_words():
    names = np.array([f"{'abc'[i // 20]}{i:02}" for i in range(60)])
    texts = [" ".join(np.repeat(names, row)) for row in X.toarray()]
    pipeline = make_pipeline(CountVectorizer(), small()).fit(texts)
    vocabulary, model = pipeline[0].get_feature_names_out(), pipeline[1]
    assert len(pipeline.get_feature_names_out()) == 6
    np.testing.assert_array_equal(model.sample(pipeline[0].transform(texts).sum(1)).sum(1), X.sum(1))
    activity = np.array([pipeline.transform(texts)[theme == Y].mean(0) for theme in range(3)])
    unit = np.ptp(activity, axis=0).argmax()
    for off in (False, True):
        themes = ["abc".index(word[0]) for word in model.top_words(vocabulary, 5, off=off)[unit]]
        assert ((activity[themes, unit] < 0.5) == off).all()


@pytest.mark.parametrize("in_parts", [False, True])
def test_top_words_belong_to_one_theme_and_coherence_is_their_npmi(in_parts):
    model = small().fit(X)
    for part in np.array_split(np.arange(X.shape[0]), 4 * in_parts) if in_parts else ():
        model.partial_fit(X[part])
    words, present = model.top_words(n_words=4), X.toarray() > 0
    assert (np.ptp(words // 20, axis=1) == 0).mean() > 0.6 and len(np.unique(words)) >= words.size / 2
    np.testing.assert_array_equal(model.top_words(n_words=2), words[:, :2])
    assert sorted(model.top_words(n_words=99)[0]) == list(range(60))

    def npmi(a, b):
        both = (a & b).mean()
        return np.log(both / (a.mean() * b.mean())) / -np.log(both) if both else -1

    pairs = [npmi(present[:, a], present[:, b]) for row in words for a, b in itertools.combinations(row, 2)]
    assert model.coherence(X, 4) == pytest.approx(np.mean(pairs))
    assert (model.coherence(np.eye(60)), model.coherence(np.ones((2, 60)))) == (-1, 1)


def test_a_version_1_file_ranks_words_by_weight():
    model = load(oldest_file(ReplicatedSoftmax))
    np.testing.assert_array_equal(model.top_words(n_words=2), np.argsort(-model.components_)[:, :2])


def test_retrieval_by_hand():
    angles = np.radians([0, 10, 20, 30, 40])
    database = np.column_stack([np.cos(angles), np.sin(angles)]) * [[1], [9], [2], [7], [3]]
    queries, labels = np.array([[1, 0], [1, 0], [0, 1]]), (["a", "b", "a"], list("abbab"))
    rows, cosines = nearest_documents(queries, database, 2)
    assert rows.tolist() == [[0, 1], [0, 1], [4, 3]]
    np.testing.assert_allclose(cosines[0], np.cos(angles[:2]))
    curves = retrieval_curves(queries, labels[0], sparse.csr_array(database), labels[1], [0.5, 1])
    np.testing.assert_allclose(curves.precision, [[1, 2 / 4], [2 / 3, 3 / 5], [1 / 2, 2 / 5]])
    np.testing.assert_allclose([curves.mean()[1], curves.mean("label")[1]], [0.5, (0.45 + 0.6) / 2])
    by_share = retrieval_curves(queries, labels[0], database, labels[1], [0.2, 0.6], of="database")
    np.testing.assert_allclose(by_share.precision, [[1, 1 / 3], [0, 2 / 3], [0, 1 / 3]])
    with pytest.raises(ValueError, match="has the label 1"):
        retrieval_curves(queries, [1, 2, 1], database, labels[1])
    with pytest.raises(ValueError, match="same order"):
        retrieval_curves(pd.DataFrame(queries)[[1, 0]], labels[0], pd.DataFrame(database), labels[1])


def test_ties_favour_no_label():
    curves = retrieval_curves(np.ones((2, 3)), [0, 1], np.ones((400, 3)), np.arange(400) // 200, 0.5)
    np.testing.assert_allclose(curves.precision, 0.5, atol=0.1)


def test_the_likelihood_of_the_lda_baseline_is_the_sum_over_all_topic_assignments():
    example = runpy.run_path(str(ROOT / "examples" / "models" / "newsgroups_topics.py"))
    topics, alpha = np.random.default_rng(0).dirichlet(np.ones(4), 3).T, np.array([0.1, 0.5, 0.2])

    def exact(words):
        return np.log(
            sum(
                np.prod([topics[w, z[n]] * (z[:n].count(z[n]) + alpha[z[n]]) / (n + 0.8) for n, w in enumerate(words)])
                for z in product(range(3), repeat=len(words))
            )
        )

    counts = sparse.csr_array([[2, 0, 1, 2], [0, 1, 0, 0], [0, 0, 3, 1]])
    estimate = example["lda_log_likelihood"](counts, topics, alpha, 2000, gd.random.Generator(0))
    np.testing.assert_allclose(estimate, [exact([0, 0, 2, 3, 3]), exact([1]), exact([2, 2, 2, 3])], atol=0.05)


@pytest.mark.parametrize("inference, mode, words", [("fast", "ratio", 0.5), ("mean_field", "total", 9)])
def test_an_export_transforms_raw_counts(inference, mode, words, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    counts = np.random.default_rng(0).poisson(np.geomspace(0.01, 20, 20)[:, None], (20, 6)).astype(np.float32)
    options = {"hidden_words": words, "hidden_words_mode": mode, "inference": inference, "random_state": 0}
    model = OverReplicatedSoftmax(3, log_counts=True, epochs=5, full_epochs=0, learning_rate=0.05, **options)
    model.fit(counts).export_onnx(tmp_path / "model.onnx")
    (features,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input0": counts})
    np.testing.assert_allclose(features, model.transform(counts), atol=1e-5)
    assert not counts[0].any() and features.std(0).max() > 0.01


def test_retrieval_reads_labels_as_classifiers_do():
    features, huge = np.eye(2), pd.Series([2**53, 2**53 + 1], dtype="Int64")
    assert retrieval_curves(features, huge, features, huge, [1], of="database").mean().tolist() == [0.5]
    for gappy in np.ma.array([0, 1], mask=[False, True]), [0, np.nan]:
        for labels in ([0, 0], gappy), (gappy, [0, 1]):
            with pytest.raises(ValueError, match="no label in row 1"):
                retrieval_curves(features, labels[0], features, labels[1])
