import copy
import functools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import graphdl as gd
from graphdl import nn
from graphdl.backends.lowering import lower
from graphdl.models import TreeClassifier
from graphdl.models.sequences import Tree
from graphdl.models.sequences.forest import Forest, fold
from graphdl.models.sequences.trees import as_tree

# The same words in the same order, whose class lies in the brackets alone.
TREES = [
    "(0 (0 (2 not) (4 good)) (2 film))",
    "(1 (2 not) (4 (4 good) (2 film)))",
    "(0 (0 (2 not) (4 good)) (2 plot))",
    "(1 (2 not) (4 (4 good) (2 plot)))",
]
SMALL = {"n_components": 16, "embedding_dim": 16, "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return TreeClassifier(**SMALL).fit(TREES)


def random_tree(rng, words):
    if words == 1:
        return Tree(None, str(rng.integers(5)))
    left = rng.integers(1, words)
    return Tree(None, [random_tree(rng, left), random_tree(rng, words - left)])


def chain(depth, word="good"):
    return functools.reduce(lambda tree, _: Tree(None, ["film", tree]), range(depth), Tree(None, word))


def test_brackets_are_read_and_written():
    text = "(3 (NP 8\u00a01/2 ( a b)) (-1 好) (007))"
    tree = Tree.parse(f" {text}\n")
    assert tree == Tree(3, [Tree("NP", ["8\u00a01/2", Tree(None, ["a", "b"])]), Tree(-1, "好"), Tree("007", [])])
    assert (str(tree), tree.words()) == (text, ["8\u00a01/2", "a", "b", "好"])


def test_other_forms_of_trees():
    class Labelled(list):  # the interface of nltk.Tree
        def label(self):
            return "S"

    assert as_tree((["a", "b"], "c")) == as_tree("( ( a b ) c )") == Tree(None, [Tree(None, ["a", "b"]), "c"])
    assert as_tree(Labelled([Labelled(["a"]), Tree(1, "b")])) == Tree.parse("(S (S a) (1 b))")
    assert (as_tree("word").words(), as_tree(" ").words(), as_tree(()).words()) == (["word"], [], [])


def test_a_deep_tree_is_printed_parsed_compared_and_copied():
    tree = chain(5000)
    assert tree == Tree.parse(str(tree)) == pickle.loads(pickle.dumps(tree)) == copy.deepcopy(tree)
    assert tree == as_tree(functools.reduce(lambda inner, _: ("film", inner), range(5000), ("good",)))
    assert tree != chain(5000, "bad")


def test_trees_are_made_binary():
    words = []
    forest = Forest([Tree.parse("(S (A (B a)) (E) b (C c))"), Tree("T", [])], lambda found: words.extend(found) or [])
    assert words == ["a", "b", "c", ""]
    assert (forest.labels, forest.roots.tolist()) == (["A", None, "C", None, "S", "T"], [4, 5])


@pytest.mark.parametrize(("sizes", "width"), [([1], 2), ([5, 1, 9], 2), ([4] * 20, 16)])
def test_rounds_equal_recursion_in_values_and_gradients(run, sizes, width):
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, size) for size in [3, *sizes]]
    table, cell = nn.Embedding(5, 3, dtype="float64"), nn.TreeLSTMCell(3, 2, dtype="float64")
    weights, states = [table.weight, *cell.parameters()], []

    def recurse(tree):
        children = tree.children
        state = cell.leaf(table(int(children[0]))) if len(children) == 1 else cell(*map(recurse, children))
        states.append(gd.concat(state))
        return state

    forest = Forest(trees, lambda words: list(map(int, words)))
    rows = np.arange(len(trees))[:0:-1]
    schedule, places = forest.schedule(rows)
    assert schedule.children.shape[1] == width
    assert sorted(places[places >= 0]) == list(range(forest.sizes[0], len(forest.labels)))
    probe = rng.normal(size=(len(forest.labels) + 1, 4))
    probe[: forest.sizes[0]] = probe[-1] = 0

    def batched(schedule, probe):
        found = gd.concat(fold(cell.combine, cell.leaf(table(schedule.words)), schedule, cell.branch_weights()), 1)
        return found, gd.gradients(gd.sum(found * probe), weights)

    found, gradients = run(batched)(schedule, probe[places])
    for tree in trees:
        recurse(tree)
    expected = gd.stack(states)
    assert_allclose(found.numpy()[places >= 0], expected.numpy()[places[places >= 0]], atol=1e-12)
    for g, want in zip(gradients, gd.gradients(gd.sum(expected * probe[:-1]), weights)):
        assert_allclose(g.numpy(), want.numpy(), atol=1e-12)


def test_memory_is_linear_in_depth():
    cell = nn.TreeLSTMCell(4, 4)

    @gd.compile
    def gradients(x, schedule):
        h, _ = fold(cell.combine, cell.leaf(x), schedule, cell.branch_weights())
        return gd.gradients(gd.sum(h), cell.parameters())

    def memory(depth):
        schedule, _ = Forest([chain(depth)], lambda words: [0] * len(words)).schedule(np.array([0]))
        return lower(gradients.graph(np.zeros((len(schedule.words), 4), np.float32), schedule)).arena_size

    assert memory(4000) < 9 * memory(500)


def test_every_labelled_phrase_is_learned(model):
    assert model.classes_.tolist() == [0, 1, 2, 4]
    for form in TREES, pd.DataFrame(TREES), np.array(TREES)[:, None], [[tree] for tree in TREES]:
        assert model.score(form) == 1
    assert model.predict(["good", "Film", ("good", "plot"), (("not", "good"), "unseen")]).tolist() == [4, 2, 4, 0]


def test_y_takes_the_phrases_along_only_if_it_repeats_the_roots(model):
    trees = [*TREES, "(2 plot)", "(4 good)"]
    expected = clone(model).fit(trees).predict_proba(trees)
    for y in [0, 1, 0, 1, 2, 4], list("010124"), np.array([0.0, 1, 0, 1, 2, 4]):
        assert_array_equal(clone(model).fit(pd.Series(trees), y).predict_proba(trees), expected)
    y, bare = [1, 0, 1, 0], [pair for n in ("film", "plot") for pair in ((("not", "good"), n), ("not", ("good", n)))]
    relabelled = clone(model).fit(TREES, y)
    assert relabelled.predict(bare).tolist() == y
    assert_array_equal(relabelled.predict_proba(bare), clone(model).fit(bare, y).predict_proba(bare))


def test_labels_in_the_trees_may_be_spelt_unlike_y(model):
    trees = [Tree("1", [Tree("0", "bad"), "plot"]), Tree("0", "film"), Tree("1", "zebra")]
    expected = clone(model).fit(trees[:2]).predict_proba(["bad", "zebra"])
    numbered = clone(model).fit(trees, [1, 0, 1], sample_weight=[1, 1, 0])
    assert_array_equal(numbered.predict_proba(["bad", "zebra"]), expected)
    assert numbered.score(trees) == numbered.score(trees, [1, 0, 1])


def test_a_tree_is_classified_alike_in_any_company(model):
    crowd = ["", "猫", *TREES * 20]
    assert_allclose(model.predict_proba(crowd)[2], model.predict_proba(TREES[:1])[0], atol=1e-6)
    assert_array_equal(*model.predict_proba(crowd[:2]))
    assert model.predict([]).shape == (0,)


def test_trees_5000_deep_train_and_predict():
    X = [Tree(None, [word, chain(5000)]) for word in ("fine", "awful")]
    model = TreeClassifier(epochs=10, dropout=0, word_dropout=0, learning_rate=0.05, **SMALL).fit(X, ["+", "-"])
    assert model.predict(X).tolist() == ["+", "-"]


def test_cross_validation_and_early_stopping(model):
    trees = list(map(Tree.parse, TREES * 2))
    assert cross_val_score(model, trees, [0, 1] * 4, cv=2).min() == 1
    stopped = clone(model).set_params(early_stopping=True, epochs=3).fit(trees)
    assert stopped.history_[2]["validation_loss"] < stopped.history_[0]["validation_loss"]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("(1 (2 a)", "never closed"),
        ("(1 a))", "never opened"),
        ("(1 a) (2 b)", "expected one tree"),
        ("a plain sentence", "expected one tree"),
        ((3, ("a", "b")), "nested tuples hold words, not 3"),
        (None, "expected a Tree"),
    ],
)
def test_bad_trees_are_named_and_lose_nothing(model, tree, message):
    for method in model.fit, model.predict:
        with pytest.raises(ValueError, match=f"row 4 of X: .*{message}"):
            method([*TREES, tree])
    assert model.score(TREES) == 1


def test_missing_labels_are_asked_for(model):
    with pytest.raises(ValueError, match="carry no labels; pass y"):
        clone(model).fit([("a", "b")])
    with pytest.raises(ValueError, match="row 1 of X has no label at its root"):
        model.score([TREES[0], ("a", "b")])
