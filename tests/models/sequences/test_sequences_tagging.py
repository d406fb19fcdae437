import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.metrics import make_scorer

import graphdl as gd
from graphdl import nn
from graphdl.models import SequenceTagger, TreeClassifier, load
from graphdl.models.sequences import find_spans, span_f1, span_report
from graphdl.models.sequences.crf import CRF
from graphdl.models.sequences.spans import allowed_moves, find_scheme, mend

# Each scheme's tags, and its valid sentences as a regular expression.
GRAMMARS = {
    None: (["N", "V", "D"], r".*"),
    "BIO": (["B-a", "I-a", "B-b", "I-b", "O"], r"(O|B-(.)(I-\2)*)*"),
    "BIOES": (["B-a", "I-a", "E-a", "S-a", "B-b", "E-b", "O"], r"(O|S-.|B-(.)(I-\2)*E-\2)*"),
    "BILOU": (["B-a", "I-a", "L-a", "U-a", "O"], r"(O|U-a|B-a(I-a)*L-a)*"),
    "BMES": (["B", "M", "E", "S"], r"(S|BM*E)*"),
}
# Two sentences share the first column, and the last is empty.
GAPS = np.array([[0, 0, 0, 1, 0], [0, 0, 0, 0, 1], [1, 1, 1, 1, 1]], bool).T
STRETCHES = (slice(0, 3), 0), (slice(4, 5), 0), (slice(0, 4), 1)

SENTENCES = [text.split() for text in ("to new york", "from new york to rome", "to rome", "from rome", "", "new fares")]
TAGS = [text.split() for text in ("O B-to I-to", "O B-from I-from O B-to", "O B-to", "O B-from", "", "O O")]
SMALL = {
    "encoder": "rnn",
    "embedding_dim": 8,
    "hidden_layer_sizes": 8,
    "epochs": 60,
    "learning_rate": 0.05,
    "random_state": 0,
}


def enumerated(scheme, scores, transitions):
    """Every valid path through one sentence, and its log probability."""
    tags, grammar = GRAMMARS[scheme]
    paths = itertools.product(range(len(tags)), repeat=len(scores))
    paths = np.array([path for path in paths if re.fullmatch(grammar, "".join(tags[i] for i in path))])
    states = np.pad(paths, ((0, 0), (1, 1)), constant_values=-1)
    totals = scores[np.arange(len(scores)), paths].sum(1) + transitions[states[:, :-1], states[:, 1:]].sum(1)
    return paths, totals - logsumexp(totals)


@pytest.mark.parametrize(
    ("scheme", "scale", "wrap"),
    [*itertools.product(GRAMMARS, [1, 40], [lambda f: f]), pytest.param("BIO", 1, gd.compile, marks=pytest.mark.gpu)],
)
def test_the_crf_agrees_with_enumeration(scheme, scale, wrap):
    rng, size = np.random.default_rng(scale), len(GRAMMARS[scheme][0])
    crf = CRF(allowed_moves(GRAMMARS[scheme][0], scheme))
    crf.transitions.assign(transitions := rng.normal(size=(size + 1, size + 1)).astype(np.float32))
    scores, gold = scale * rng.normal(size=(*GAPS.shape, size)), np.zeros(GAPS.shape, int)
    best, marginals = np.zeros_like(gold), np.zeros_like(scores)
    loss, slopes = 0, np.zeros(transitions.shape)
    for where in STRETCHES:
        paths, logs = enumerated(scheme, scores[where], transitions)
        chosen = rng.integers(len(paths))
        gold[where], best[where], loss = paths[chosen], paths[logs.argmax()], loss - logs[chosen]
        marginals[where] = np.tensordot(np.exp(logs), np.eye(size)[paths], 1)
        # The gradient is the expected count of each move, less its count in the gold path.
        states, excess = np.pad(paths, ((0, 0), (1, 1)), constant_values=-1), np.exp(logs)
        excess[chosen] -= 1
        np.add.at(slopes, (states[:, :-1], states[:, 1:]), excess[:, None])

    def run(scores, gaps, gold):
        def total(scores):
            return gd.sum(~gaps * nn.cross_entropy(crf.conditionals(scores, gaps, gold), gold, reduction="none"))

        (loss := total(scores)).backward()
        return loss, gd.grad(total)(scores), crf.marginals(scores, gaps), crf.best_path(scores, gaps)

    results = [x.numpy() for x in wrap(run)(*map(gd.tensor, (scores, GAPS, gold)))]
    assert_allclose(results[0], loss)
    assert_allclose(results[1], ~GAPS[..., None] * (marginals - np.eye(size)[gold]), atol=1e-6)
    assert_allclose(softmax(results[2], 2)[~GAPS], marginals[~GAPS], atol=1e-6)
    assert_array_equal(results[3][~GAPS], best[~GAPS])
    assert_allclose(crf.transitions.grad.numpy(), slopes, atol=1e-5)


def test_without_transitions_a_long_sentence_is_a_softmax_for_each_token():
    crf, gaps = CRF(np.ones((4, 4), bool)), gd.zeros((300, 1), dtype=gd.bool)
    scores = 20 * np.random.default_rng(0).normal(size=(300, 1, 3))
    assert_allclose(crf.marginals(gd.tensor(scores), gaps).numpy(), log_softmax(scores, 2), atol=1e-9)


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-a I-a O B-b B-b", [("a", 0, 2), ("b", 3, 4), ("b", 4, 5)]),
        ("I-a I-a I-b B-b I-b", [("a", 0, 2), ("b", 2, 3), ("b", 3, 5)]),
        ("S-a B-a E-a E-a U-x-y", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4), ("x-y", 4, 5)]),
        ("B M E S", [("", 0, 3), ("", 3, 4)]),
        ("O B_a I_a", [("a", 1, 3)]),
        ("", []),
    ],
)
def test_spans_in_every_scheme(tags, spans):
    assert find_spans(tags.split()) == spans
    assert find_spans(mend(tags.split(), "BILOU")) == spans


@pytest.mark.parametrize(
    ("tags", "scheme"),
    [
        ("B-a I-a O B-b", "BIO"),
        ("B-a I-a O B-b O I-a", "BIO"),
        ("B-a E-a O S-b", "BIOES"),
        ("B-a L-a O U-b", "BILOU"),
        ("B M E S", "BMES"),
        ("I-a I-a O I-b B-b", None),
        ("U U L O U", None),
        ("B-a NOUN", None),
    ],
)
def test_the_scheme_is_found(tags, scheme):
    assert find_scheme([tags.split()]) == scheme


def test_a_span_is_right_only_as_a_whole():
    true = [["B-a", "I-a", "O", "B-b"], ["B-a"], ["I-a"], []]
    predicted = [["B-a", "O", "O", "B-b"], ["B-c"], ["O"], []]
    nothing = 0, 0, 0
    expected = {None: (1 / 3, 1 / 4, 2 / 7, 4), "a": (*nothing, 3), "b": (1, 1, 1, 1), "c": (*nothing, 0)}
    assert span_report(true, predicted) == expected
    assert (span_f1(true, predicted), span_f1(true, true), span_f1([["O"]], [["O"]])) == (2 / 7, 1, 0)
    for y, message in ([["O", "O"]], "row 0 has 1"), ([], "y_true has 1 rows"), (["O"], "list of"), ([[3]], "not 3"):
        with pytest.raises(ValueError, match=message):
            span_f1([["O"]], y)


@pytest.mark.gpu
def test_bio_tags_get_a_crf_that_is_saved_and_stays_valid(tmp_path):
    X, y = [*SENTENCES, ["via", "oslo"]] * 6, [*TAGS, ["O", "I-via"]] * 6  # rows enough for a trial
    with pytest.warns(UserWarning, match="in row 6, 'I-via' is learned as 'B-via'"):
        tagger = SequenceTagger(**SMALL | {"epochs": 30}).fit(X, y)
    assert tagger.predict(X[-1:]) == [["O", "B-via"]]
    assert (tagger.crf_, tagger.scheme_, tagger.predict(SENTENCES)) == (True, "BIO", TAGS)
    assert make_scorer(span_f1)(tagger, SENTENCES, TAGS) == 1
    scrambled = [list(words) for words in itertools.product(["york", "new", "from", "unseen"], repeat=3)]
    predicted, probabilities = tagger.predict(scrambled), np.array(tagger.predict_proba(scrambled))
    assert all(re.fullmatch(r"(O|B-(to|from|via)(I-\2)*)*", "".join(tags)) for tags in predicted)
    assert not probabilities[:, 0, [tag[0] == "I" for tag in tagger.classes_]].max() > 1e-30
    tagger.set_params(crf=False).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.predict(scrambled) == predicted
    assert_array_equal(loaded.predict_proba(scrambled), probabilities)


def test_weights_decide_between_equal_sentences_under_a_crf():
    X, y = [["a", "b"]] * 4, [[0, 1]] * 3 + [[2, 3]]
    model = SequenceTagger(**SMALL | {"epochs": 150}, crf=True, dropout=0, word_dropout=0)
    model.set_params(class_weight={2: 2, 3: 2}).fit(X, y, [1, 1, 0, 4])
    assert_allclose(model.predict_proba(X)[0], [[0.2, 0, 0.8, 0], [0, 0.2, 0, 0.8]], atol=0.03)


def test_both_kinds_of_weight_multiply_for_trees():
    model = TreeClassifier(4, embedding_dim=4, epochs=150, learning_rate=0.05, dropout=0, word_dropout=0)
    model.set_params(class_weight={"q": 2}, random_state=0).fit([("a", "b")] * 2, ["p", "q"], [1, 2])
    assert_allclose(model.predict_proba([("a", "b")])[0], [0.2, 0.8], atol=0.03)


def test_a_tag_that_marks_no_span_is_named_with_its_row():
    with pytest.raises(ValueError, match=r"row 1 of y_pred: spans are marked .* not 'PER'"):
        span_f1([["O"], ["B-per"]], [["O"], ["PER"]])
