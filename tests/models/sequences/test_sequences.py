import itertools
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from graphdl.models import DivergenceError, SequenceTagger, TextClassifier, load
from graphdl.models.sequences import tokenize
from graphdl.models.sequences.data import Corpus
from graphdl.models.sequences.words import find_bigrams, look_up_bigrams

TEXTS = ["a good film", "a bad film", "good plot", "the plot is bad", "so good", "bad , bad"]
LABELS = ["yes", "no"] * 3
# "can" needs its neighbours, and a new word its ending.
SENTENCES = [
    *(["we", "can", verb] for verb in ("sing", "bring", "swing", "cling")),
    *(["the", "can", "fell", adverb] for adverb in ("softly", "loudly", "slowly", "badly")),
    *([word] for word in ("sting", "fling", "oddly", "sadly")),
]
TAGS = [["PRON", "AUX", "VERB"]] * 4 + [["DET", "NOUN", "VERB", "ADV"]] * 4 + [["VERB"]] * 2 + [["ADV"]] * 2
SMALL = {"embedding_dim": 16, "hidden_layer_sizes": (16,), "random_state": 0}


@pytest.fixture(scope="module")
def classifier():
    return TextClassifier("bag", random_state=0).fit(TEXTS, LABELS)


@pytest.fixture(scope="module")
def tagger():
    return SequenceTagger(**SMALL).fit(SENTENCES, TAGS)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't go, Zoë!", ["Don", "'", "t", "go", ",", "Zoë", "!"]),
        (unicodedata.normalize("NFD", "été"), ["été"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("كَتَبَ الولد", ["كَتَبَ", "الولد"]),
        ("iPhone很好です", ["iPhone", "很", "好", "で", "す"]),
        ("ดีมาก", ["ดี", "ม", "า", "ก"]),
        ("좋은 영화 👍", ["좋은", "영화", "👍"]),
        (" \n", []),
    ],
)
def test_tokens_in_any_script(text, tokens):
    assert tokenize(text) == tokens


@given(st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=1, max_size=6))
def test_bigrams_are_the_repeated_pairs_of_known_words_within_a_text(texts):
    pairs = [pair for text in texts for pair in itertools.pairwise([0, *text])]
    expected = sorted({pair for pair in pairs if all(pair) and pairs.count(pair) > 1})
    ids, lengths = np.array([pair[1] for pair in pairs], np.int64), np.array(list(map(len, texts)))
    bigrams = find_bigrams(ids, lengths)
    assert list(map(tuple, bigrams.tolist())) == expected
    assert look_up_bigrams(ids, lengths, bigrams).tolist() == [p in expected and expected.index(p) + 1 for p in pairs]


@given(st.lists(st.integers(0, 70), min_size=1, max_size=20))
def test_packing_keeps_every_sentence_whole_and_apart(lengths):
    owners = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    batch, places = Corpus(owners, np.array(lengths), by_token=True).pack(np.arange(len(lengths)))
    assert sorted(places[places >= 0]) == list(range(len(owners)))
    assert_array_equal(batch.gaps, batch.ids == 0)
    assert batch.gaps[batch.lengths[0] :].all()
    stretches = [(row, len(list(run))) for column in batch.ids.T for row, run in itertools.groupby(column) if row]
    assert sorted(stretches) == [(row, n) for row, n in enumerate(lengths, start=1) if n]
    neighbours = ~batch.gaps[1:] & ~batch.gaps[:-1]
    assert (np.diff(places, axis=0)[neighbours] == 1).all()
    assert not np.diff(batch.ids, axis=0)[neighbours].any()


def test_a_few_shapes_cover_every_length_and_one_long_text_pads_no_other():
    lengths = np.arange(3001)
    batches = list(Corpus(np.ones(lengths.sum(), np.int8), lengths, by_token=False).batches(lengths, 32))
    assert len({batch.ids.shape for _, batch, _ in batches}) == 9
    assert sum(batch.ids.size for _, batch, _ in batches) < 1.6 * lengths.sum()
    assert sorted(row for _, _, places in batches for row in places if row >= 0) == lengths.tolist()


def test_texts_are_classified_whatever_their_form(classifier):
    assert classifier.predict(["GOOD, really good", "Bad acting"]).tolist() == ["yes", "no"]
    expected, tokens = classifier.predict_proba(TEXTS), [text.split() for text in TEXTS]
    table = pd.DataFrame({"text": TEXTS}, index=range(6, 0, -1))
    forms = table, table.text, table.to_numpy(), table.to_numpy().tolist(), np.array(TEXTS), tokens, pd.Series(tokens)
    for form in (*forms, iter(TEXTS), [text.upper() for text in TEXTS]):
        assert_array_equal(classifier.predict_proba(form), expected)
    assert_array_equal(clone(classifier).fit(tokens, pd.Categorical(LABELS)).predict_proba(TEXTS), expected)


def test_the_rows_of_a_table_are_split_even_without_spaces():
    X, y = ["Great!", "Awful!", "很好看", "很难看"], [1, 0, 1, 0]
    model, rows = TextClassifier("bag", epochs=30, random_state=0), [[text] for text in X]
    expected = model.fit(X, y).predict_proba(X)
    assert_array_equal(model.predict_proba(rows), expected)
    assert_array_equal(model.fit(rows, y).predict_proba(X), expected)
    tokens = [["don't"], ["don", "'", "t"]]
    assert model.fit(tokens, [0, 1]).predict(tokens).tolist() == [0, 1]


def test_rows_that_are_not_trained_on_lend_no_words():
    extra = ["zebra", "yak", "zebra", "yak"] * 99
    for model, X, y, label in (
        (TextClassifier("bag", epochs=2, random_state=0), [text.split() for text in TEXTS], LABELS, "no"),
        (SequenceTagger(epochs=2, **SMALL), SENTENCES, TAGS, ["ADV"] * len(extra)),
    ):
        expected = model.fit(X, y).predict_proba([["the", *extra[:2]]])
        model.fit([extra, *X], [label, *y], [0] + [1] * len(X))
        assert_array_equal(model.predict_proba([["the", *extra[:2]]]), expected)
    model = TextClassifier("bag", epochs=1, early_stopping=True, validation_fraction=0.25)
    assert len(model.fit(list("abcdefgh"), [0, 1] * 4).vocabulary_) == 6


def test_a_bag_ignores_unseen_words_and_takes_any_length(classifier):
    empty, unseen, good, longer = classifier.predict_proba(["", "zebra 斑马", "good", "good " + "zebra " * 2999])
    assert_array_equal(empty, unseen)
    assert_allclose(empty.sum(), 1)
    assert_allclose(good, longer, atol=1e-6)
    assert classifier.predict([]).shape == (0,)


@pytest.mark.parametrize("encoder", ["bag", "lstm", "gru", "rnn"])
def test_every_encoder_learns_word_order(encoder):
    X, y = ["狗咬人", "人咬狗", "狗咬人了", "人咬狗了", ""], [0, 1, 0, 1, 2]
    model = TextClassifier(encoder, **SMALL).fit(X, y)
    assert model.predict(X).tolist() == y
    assert_array_equal(model.predict_proba(X[:1])[0], model.predict_proba(X[::-1])[-1])


def test_sentences_get_an_lstm_and_documents_a_bag():
    model = TextClassifier(**SMALL)
    assert (model.fit(TEXTS, LABELS).encoder_, model.score(TEXTS, LABELS)) == ("lstm", 1)
    assert model.predict_proba(["good " * 3000, "", "unseen"]).sum(1) == pytest.approx(1)
    documents = [f"{text} " * 16 for text in TEXTS]
    assert (model.fit(documents, LABELS).encoder_, model.score(documents, LABELS)) == ("bag", 1)


def test_weights_decide_between_equal_texts():
    X, y = ["same"] * 4, ["p", "p", "p", "q"]
    model = TextClassifier("bag", dropout=0, word_dropout=0, random_state=0)
    assert_allclose(model.fit(X, y).predict_proba(X)[0], [0.75, 0.25], atol=0.02)
    assert_allclose(model.fit(X, y, [1, 1, 0, 8]).predict_proba(X)[0], [0.2, 0.8], atol=0.02)
    assert_allclose(model.set_params(class_weight="balanced").fit(X, y).predict_proba(X)[0], [0.5, 0.5], atol=0.02)


def test_early_stopping_ends_a_fit_of_noise():
    X = [[f"w{i}", f"v{i % 7}"] for i in range(60)]
    y = np.random.default_rng(0).integers(2, size=60)
    model = TextClassifier("bag", epochs=100, early_stopping=True, validation_fraction=0.5, random_state=0).fit(X, y)
    losses = [record["validation_loss"] for record in model.history_]
    assert len(losses) == np.argmin(losses) + 1 + model.patience


def test_the_vocabulary_is_saved_with_the_way_it_was_made(tmp_path):
    X = ["Rose Rose \ud800", "rose rose \ud800 once", ["\0", "\0"]]
    model = TextClassifier("bag", lowercase=False, min_count=2, random_state=0).fit(X, [0, 1, 2])
    assert model.vocabulary_ == {"\0": 1, "Rose": 2, "rose": 3, "\ud800": 4}
    model.set_params(lowercase=True).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (loaded.vocabulary_, loaded.predict(X).tolist()) == (model.vocabulary_, [0, 1, 2])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([*TEXTS[:5], None], "row 5 of X: expected a string .* not None"),
        (pd.Series([*TEXTS[:5], np.nan]), "row 5 of X: .* not nan"),
        ([b"bytes", *TEXTS[1:]], "row 0 of X: .* decode it first"),
        ([["a", 0.5], *TEXTS[1:]], "row 0 of X: a token must be a string"),
        ("a good", "a list of texts, not one str"),
        (sparse.eye(6, format="csr"), "a list of texts"),
        (pd.DataFrame({"id": range(6), "text": TEXTS}), "pass the one that holds the texts"),
    ],
)
def test_bad_texts_are_named_and_lose_nothing(classifier, X, message):
    before = classifier.predict_proba(TEXTS)
    for call in lambda: classifier.fit(X, LABELS), lambda: classifier.predict(X):
        with pytest.raises(ValueError, match=message):
            call()
    assert_array_equal(classifier.predict_proba(TEXTS), before)


def test_fits_that_cannot_succeed_say_why():
    with pytest.raises(ValueError, match="no words to learn from"):
        TextClassifier().fit(["", " "], [0, 1])
    with pytest.raises(ValueError, match="encoder must be one of"):
        TextClassifier("transformer").fit(TEXTS, LABELS)
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        TextClassifier("bag", learning_rate=1e30).fit(TEXTS, LABELS)
    for model in TextClassifier(), SequenceTagger():
        with pytest.raises(NotFittedError):
            model.predict(SENTENCES)


def test_tags_follow_from_context_and_from_affixes(tagger):
    assert tagger.predict(SENTENCES) == TAGS
    assert tagger.predict([["zinging"], ["quietly"]]) == [["VERB"], ["ADV"]]
    plain = SequenceTagger(affixes=False, epochs=1, **SMALL).fit(SENTENCES, TAGS)
    assert_array_equal(*plain.predict_proba([["zinging"], ["quietly"]]))


def test_score_counts_tokens(tagger):
    wrong = [["PRON", "AUX", "NEW"], [], ["ADV"]]
    assert tagger.score([SENTENCES[0], [], ["sadly"]], wrong) == 3 / 4
    assert tagger.score([SENTENCES[0], [], ["sadly"]], wrong, sample_weight=[1, 1, 5]) == 7 / 8
    with pytest.raises(ValueError, match="y with the tags of fit mixes int and str"):
        tagger.score([["sadly"]], [[3]])


def test_padding_does_not_leak(tagger):
    (alone,) = tagger.predict_proba([["we", "can"]])
    assert_array_equal(tagger.predict_proba([["the"] * 9, [], ["we", "can"], ["fell"] * 40])[2], alone)


def test_empty_long_and_foreign_sentences_train_and_are_tagged():
    X = [[], ["a", "b", "c"] * 1000, ["猫", "हिन्दी", ""], ["b", "a"]]
    y = [[], [0, 1, 2] * 1000, [2, 1, 0], np.array([1, 0])]
    model = SequenceTagger(epochs=25, batch_size=4, learning_rate=0.05, **SMALL).fit(X, y)
    assert [len(tags) for tags in model.predict(X)] == [0, 3000, 3, 2]
    assert model.score(X, y) > 0.99
    assert model.predict_proba([[]])[0].shape == (0, 3)
    assert model.predict([]) == []


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([["a"], ["b", "c"]], [["X"], ["Y"]], "row 1 has 2 tokens but 1 tags"),
        ([["a"], ["b"]], [["X"]], "X has 2 rows, but y has 1"),
        (["a", "b"], [["X"], ["Y"]], "row 0 of X: .* split it first"),
        ([["a"], ["b"]], ["X", "Y"], "row 0 of y: expected a list of tags"),
        ([["a"], ["b"]], [["X"], [np.nan]], "row 1 of y: a tag must be"),
        ([["a"], ["b"]], [["X"], [1]], "mixes int and str"),
    ],
)
def test_bad_sentences_are_named_and_lose_nothing(tagger, X, y, message):
    with pytest.raises(ValueError, match=message):
        tagger.fit(X, y)
    assert tagger.score(SENTENCES, TAGS) == 1


def test_cross_validation_takes_ragged_rows():
    assert cross_val_score(SequenceTagger(epochs=40, **SMALL), SENTENCES * 2, TAGS * 2, cv=2).min() > 0.9
    assert cross_val_score(TextClassifier("bag", random_state=0), TEXTS * 2, LABELS * 2, cv=2).min() == 1


def test_the_users_validation_rows_are_watched_and_teach_nothing():
    X_val, y_val, weights = ["good acting", "bad acting", "so so"], ["yes", "no", "never seen"], [1, 3, 5]
    plain = TextClassifier("bag", epochs=5, random_state=0).fit(TEXTS, LABELS)
    model = clone(plain).fit(TEXTS, LABELS, X_val=X_val, y_val=y_val, sample_weight_val=weights)
    assert_array_equal(model.predict_proba(X_val), plain.predict_proba(X_val))
    right = model.predict_proba(X_val)[[0, 1], [1, 0]]
    assert model.history_[-1]["validation_loss"] == pytest.approx(np.average(-np.log(right), weights=[1, 3]), 1e-4)


def test_the_users_validation_rows_stop_a_tagger_which_keeps_all_its_own_rows():
    wrong = [tags[::-1] for tags in TAGS]
    model = SequenceTagger(early_stopping=True, **SMALL).fit(SENTENCES, TAGS, X_val=SENTENCES, y_val=wrong)
    assert len(model.history_) < 30 and set(model.vocabulary_) == set(itertools.chain(*SENTENCES))


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ({"X_val": ["good"]}, "requires y"),
        ({"X_val": "good", "y_val": ["yes"]}, "X must be a list"),
        ({"X_val": ["good", None], "y_val": ["yes", "no"]}, "row 1 of X"),
        ({"X_val": ["good"], "y_val": [1]}, "none has one of the labels"),
    ],
)
def test_unusable_validation_rows_are_named(validation, message):
    with pytest.raises(ValueError, match=f"in the validation rows: .*{message}"):
        TextClassifier("bag").fit(TEXTS, LABELS, **validation)


def test_automatic_epochs_end_soon_after_the_loss_has_vanished():
    model = TextClassifier("bag", word_dropout=0, learning_rate=0.003, random_state=0).fit(TEXTS, LABELS)
    vanished = next(record["epoch"] for record in model.history_ if record["loss"] < 0.1)
    assert len(model.history_) == 2 * vanished < 200 and model.score(TEXTS, LABELS) == 1
    assert len(model.set_params(learning_rate=0.05).fit(TEXTS, LABELS).history_) == 67
    assert len(model.set_params(epochs=90).fit(TEXTS, LABELS).history_) == 90
    assert len(model.set_params(epochs="auto").fit(["same", "same"], ["yes", "no"]).history_) == 200


def test_a_weight_for_each_token_is_refused():
    with pytest.raises(ValueError, match="sample_weight must hold one number a row"):
        SequenceTagger().fit([["a", "b"], ["c"]], [["X", "Y"], ["X"]], sample_weight=[[1, 2], [1]])
