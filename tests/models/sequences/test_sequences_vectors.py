import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from graphdl.models import SequenceTagger, TextClassifier, TreeClassifier, load
from graphdl.models.sequences.vectors import align

VECTORS = {"good": [9, 1, 0], "fine": [8, 0, 1], "bad": [-9, 1, 0], "poor": [-8, 0, 1], "Superb": [9, 0, 0]}
VECTORS["awful"] = [-9, 0, 0]
WORDS, LABELS = ["good", "fine", "bad", "poor"], [1, 1, 0, 0]
SMALL = {"embedding_dim": 4, "epochs": 60, "learning_rate": 0.05, "random_state": 0}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [TextClassifier("bag"), SequenceTagger(4, encoder="rnn", affixes=False), TreeClassifier(4)],
    ids=lambda model: type(model).__name__,
)
def test_pretrained_vectors_speak_for_words_that_training_never_saw(model, tmp_path):
    (path := tmp_path / "vectors.txt").write_text("".join(f"{w} {x} {y} {z}\n" for w, (x, y, z) in VECTORS.items()))
    y = [[label] for label in LABELS] if isinstance(model, SequenceTagger) else LABELS
    model.set_params(word_vectors=path, **SMALL).fit([[word] for word in WORDS], y).save(tmp_path / "model")
    path.unlink()
    for twin in model, load(tmp_path / "model"):
        assert np.ravel(twin.predict([["superb"], ["AWFUL"]])).tolist() == [1, 0]
        vectors = twin.word_vectors_
        assert list(vectors) == [*sorted(WORDS), "superb", "awful"]
        assert_allclose(vectors["superb"], -vectors["awful"], atol=1e-6)
        assert vectors["superb"] @ vectors["good"] > 0 > vectors["superb"] @ vectors["bad"]


def test_vectors_in_memory_are_saved_and_cloned_and_a_new_fit_forgets_them(tmp_path):
    model = TextClassifier("bag", word_vectors=VECTORS, **SMALL).fit(WORDS, LABELS)
    model.save(tmp_path / "model")
    expected = model.predict_proba(["superb"])
    for twin in clone(load(tmp_path / "model")).fit(WORDS, LABELS), pickle.loads(pickle.dumps(model)):
        assert_array_equal(twin.predict_proba(["superb"]), expected)
    learned = model.set_params(word_vectors=None).fit(WORDS, LABELS).word_vectors_
    assert list(learned) == sorted(WORDS)
    assert learned["good"] @ learned["fine"] > learned["good"] @ learned["bad"]
    assert not hasattr(clone(model), "word_vectors_")


def test_every_form_is_aligned_with_the_vocabulary():
    words, vectors = ["The", "the", "Cat", "CAT"], np.array([[7, 7], [0, 3], [3, 0], [7, 7]])
    for source in (words, vectors), dict(zip(words, vectors)), SimpleNamespace(index_to_key=words, vectors=vectors):
        vocabulary, table = align(source, {"own": 1, "the": 2}, lowercase=True)
        assert vocabulary == {"own": 1, "the": 2, "cat": 3}
        assert_allclose(table, [[0, 0], [0, 0], [0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.eye(2), "word_vectors must be None or a path"),
        ({"good": [1, 2], "bad": [1]}, "all of one size"),
        ((["good"], np.eye(2)), "each of its 1 words"),
        ({"good": [1], "bad": [np.nan]}, "infinity for 'bad'"),
        ({"gut": [1]}, "none of those in X"),
    ],
)
def test_bad_vectors_are_named(vectors, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(word_vectors=vectors).fit(WORDS, LABELS)
