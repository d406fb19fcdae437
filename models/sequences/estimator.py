"""TextClassifier, SequenceTagger and TreeClassifier."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn

from ..base import check_labels, check_weights, encode_labels, find_classes, rules, warn
from ..base.predictors import SUPERVISED_ARGUMENTS, Classifier
from .data import Corpus
from .forest import Forest
from .inputs import read_sentences, read_tags, read_texts, read_trees
from .learning import WordModel, all_scores
from .model import LAYERS, CRFNetwork, Encoder, TaggerNetwork, TextNetwork, TreeNetwork
from .spans import allowed_moves, find_scheme, mend
from .vectors import Table
from .words import AFFIXES_A_WORD, affixes, find_bigrams, look_up, look_up_bigrams, make_vocabulary, tokenize

_LONGEST_MEAN_SENTENCE = 32  # longer texts are documents, for which a recurrent encoder is too slow a default

_ARGUMENTS = f"""embedding_dim, lowercase, min_count
        The size of a word's vector, whether case is ignored, and how often a word must occur to get one.
    word_vectors
        Pretrained vectors: the path of a text file, a dict, a pair (words, vectors) or gensim's KeyedVectors.
    dropout, word_dropout
        The chances that a step drops a unit, and that it treats a word as unknown.
    learning_rate, epochs, batch_size
        Adam's first rate, which falls to 0; passes over the rows, at least 5 for "auto"; rows a step.
    calibrate
        Soften the probabilities by as much as a trial shows them to be too sure. Predictions stay the same.
    class_weight
        A dict from labels to weights, or "balanced".
    {SUPERVISED_ARGUMENTS}"""


@dataclass(repr=False, eq=False)
class TextClassifier(Classifier, WordModel):
    __doc__ = f"""Gives a class to a string or a list of tokens.

    encoder, hidden_layer_sizes, bigrams
        "lstm", "gru" or "rnn", with these layers; or a "bag" of words, and of their pairs. "auto" goes by the length.
    {_ARGUMENTS}
    """

    encoder: str = "auto"
    hidden_layer_sizes: tuple[int, ...] | int = (64,)
    _: KW_ONLY
    bigrams: bool = True

    _rules = {"encoder": rules.one_of("auto", "bag", *LAYERS), "bigrams": rules.FLAG}
    _structure = ("encoder", "hidden_layer_sizes", "embedding_dim", "lowercase", "bigrams")

    def _make_network(self, words: Table) -> nn.Module:
        layers = [] if self.encoder_ == "bag" else _listed(self.hidden_layer_sizes)
        encoder = Encoder(words, len(self.bigrams_), self.encoder_, layers, self._generator)
        return TextNetwork(encoder, len(self.classes_), self._generator)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the vocabulary of the texts `X`, and a new model of their labels."""
        with self._fitting():
            texts = read_texts(X)
            if all(len(text) == 1 for text in texts):  # the rows of a one-column table
                texts = [tokenize(cell) for (cell,) in texts]
            y = check_labels(self, y, len(texts))
            classes = find_classes(y)
            plan = self._plan(np.ones(len(y), np.int64), classes, encode_labels(y, classes), sample_weight)
            studied = [texts[row] for row in plan.rows]
            pretrained = self._learn_words(chain(*studied))
            lengths = _lengths(studied)
            suited = "lstm" if lengths.mean() <= _LONGEST_MEAN_SENTENCE else "bag"
            self.encoder_: str = suited if self.encoder == "auto" else self.encoder
            self.bigrams_ = np.zeros((0, 2), np.int64)
            if self.bigrams and self.encoder_ == "bag":
                self.bigrams_ = find_bigrams(self._word_ids(chain(*studied)), lengths)
            self._fit(self._corpus(texts), plan, pretrained)
        return self

    def _corpus(self, texts: list[list[str]]) -> Corpus:
        ids, lengths = self._word_ids(chain(*texts)), _lengths(texts)
        pairs = [look_up_bigrams(ids, lengths, self.bigrams_)] if len(self.bigrams_) else []
        return Corpus(np.column_stack([ids, *pairs]), lengths, by_token=False)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        # A row of a one-column table must not pass for one unknown word.
        texts = [tokenize(row[0]) if len(row) == 1 and not self._word_ids(row)[0] else row for row in read_texts(X)]
        return self._output_scores(self._corpus(texts))


@dataclass(repr=False, eq=False)
class SequenceTagger(WordModel):
    __doc__ = f"""Gives a tag to each token of a sentence.

    hidden_layer_sizes, encoder, affixes
        Bidirectional layers of "lstm", "gru" or "rnn" units, and whether they see a word's ends and shape.
    crf
        Choose a sentence's tags together, with a conditional random field. "auto" does so for tags such as BIO.
    {_ARGUMENTS}
    """

    hidden_layer_sizes: tuple[int, ...] | int = (100,)
    _: KW_ONLY
    encoder: str = "lstm"
    affixes: bool = True
    crf: bool | str = "auto"

    _rules = {"encoder": rules.one_of(*LAYERS), "affixes": rules.FLAG, "crf": rules.AUTO | rules.FLAG}
    _structure = ("encoder", "hidden_layer_sizes", "embedding_dim", "lowercase", "affixes")

    def _make_network(self, words: Table) -> nn.Module:
        encoder = Encoder(words, len(self.affixes_), self.encoder, _listed(self.hidden_layer_sizes), self._generator)
        if getattr(self, "crf_", False):  # a file need not have it
            return CRFNetwork(encoder, allowed_moves(self.classes_.tolist(), self.scheme_), self._generator)
        return TaggerNetwork(encoder, len(self.classes_), self._generator)

    def _build(self) -> None:
        super()._build()
        self._best_tags = gd.compile(self._network.best_tags)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from lists of tokens and, for each, a list of as many tags. `sample_weight` is by sentence."""
        with self._fitting():
            sentences = read_sentences(X)
            tags = _end_to_end(self._learn_scheme(read_tags(y, like=sentences)))
            classes = np.array(find_classes(tags).tolist())
            plan = self._plan(_lengths(sentences), classes, encode_labels(tags, classes), sample_weight)
            words = [word for row in plan.rows for word in sentences[row]]
            pretrained = self._learn_words(words)
            # An affix of a single word says nothing that the word does not.
            found = chain.from_iterable(map(affixes, set(words))) if self.affixes else ()
            self.affixes_ = make_vocabulary(found, min_count=2)
            self._fit(self._corpus(sentences, plan.codes if self.crf_ else None), plan, pretrained)
        return self

    def _learn_scheme(self, rows: list[list[Any]]) -> list[list[Any]]:
        """Decide on a CRF and its scheme, and give tags that it can learn."""
        self.scheme_ = find_scheme(rows) if self.crf else None
        self.crf_ = self.scheme_ is not None if self.crf == "auto" else bool(self.crf)
        if self.scheme_ is None:
            return rows
        mended = [mend(tags, self.scheme_) for tags in rows]
        if strays := [i for i, tags in enumerate(rows) if tags != mended[i]]:
            given, learned = next((a, b) for a, b in zip(rows[strays[0]], mended[strays[0]]) if a != b)
            warn(
                f"y breaks the {self.scheme_} scheme in {len(strays)} of its rows: in row {strays[0]}, {given!r} is "
                f"learned as {learned!r}. With crf=False tags are learned as they are"
            )
        return mended

    def _corpus(self, sentences: list[list[str]], tags: np.ndarray | None = None) -> Corpus:
        distinct: dict[str, int] = {}
        tokens = np.array([distinct.setdefault(token, len(distinct)) for token in chain(*sentences)], np.int64)
        ids = self._word_ids(distinct)[:, None]
        if self.affixes_:
            ends = look_up(chain.from_iterable(map(affixes, distinct)), self.affixes_)
            ids = np.hstack([ids, ends.reshape(len(ids), AFFIXES_A_WORD)])
        return Corpus(ids[tokens], _lengths(sentences), by_token=True, tags=tags)

    def _tags(self, sentences: list[list[str]]) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[all_scores(self._best_tags, self._corpus(sentences), 1)[:, 0].astype(int)]

    def predict(self, X: Any) -> list[list[Any]]:
        """For each sentence, the most probable tag of each token; with a CRF, the most probable valid sequence."""
        sentences = read_sentences(X)
        return _by_sentence(self._tags(sentences).tolist(), sentences)

    def predict_proba(self, X: Any) -> list[np.ndarray]:
        """For each sentence, a row for each token of the probabilities of `classes_`."""
        sentences = read_sentences(X)
        check_is_fitted(self)
        scores = self._output_scores(self._corpus(sentences))
        return _by_sentence(gd.softmax(scores, axis=1).numpy(), sentences)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of all tokens that get the right tag."""
        sentences = read_sentences(X)
        tags, best = _end_to_end(read_tags(y, like=sentences)), self._tags(sentences)
        if not len(tags):
            raise ValueError("X has no tokens to score")
        if (given := isinstance(tags[0], str)) != isinstance(known := self.classes_.tolist()[0], str):
            raise ValueError(
                f"y has tags such as {tags[0]!r}, {'' if given else 'not '}strings, unlike {known!r} in fit"
            )
        weights = np.repeat(check_weights(sample_weight, len(sentences)), _lengths(sentences))
        return float(np.average(best == tags, weights=weights))


@dataclass(repr=False, eq=False)
class TreeClassifier(Classifier, WordModel):
    __doc__ = f"""Gives a class to a tree of words, with a binary Tree-LSTM that learns from every labelled phrase.

    n_components
        The units of the Tree-LSTM.
    {_ARGUMENTS}
    """

    n_components: int = 64

    _structure = ("n_components", "embedding_dim", "lowercase")

    def _make_network(self, words: Table) -> nn.Module:
        return TreeNetwork(words, self.n_components, len(self.classes_), self._generator)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the labels in the trees `X`, or the label `y` of each tree.

        If `y` only repeats the labels of the roots, the phrases that carry one of its classes are learned too.
        """
        with self._fitting():
            trees = read_trees(X)
            forest = Forest(trees)
            plan = self._plan(forest.sizes, *self._node_targets(forest, y), sample_weight)
            pretrained = self._learn_words(word for row in plan.rows for word in trees[row].words())
            forest.number_words(self._word_ids)
            self._fit(forest, plan, pretrained, forest.roots)
        return self

    def _node_targets(self, forest: Forest, y: Any) -> tuple[np.ndarray, np.ndarray]:
        codes = np.full(len(forest.labels), -1)
        if y is None:
            labelled = [i for i, label in enumerate(forest.labels) if label is not None]
            if not labelled:
                raise ValueError("the trees carry no labels; pass y, with one for each tree")
            labels = check_labels(self, [forest.labels[i] for i in labelled], len(labelled))
            classes = find_classes(labels)
            codes[labelled] = encode_labels(labels, classes)
            return classes, codes
        y = check_labels(self, y, len(forest.roots))
        classes = find_classes(y)
        codes[forest.roots] = encode_labels(y, classes)
        known = {_as_written(label): code for code, label in enumerate(classes.tolist())}
        own = np.array([-1 if label is None else known.get(_as_written(label), -1) for label in forest.labels])
        return classes, own if (own == codes)[forest.roots].all() else codes

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        forest = Forest(read_trees(X), self._word_ids)
        return self._output_scores(forest)[forest.roots]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of trees that get the label `y`, or without it the label of their root."""
        if y is None:
            check_is_fitted(self)
            forest = Forest(X := read_trees(X))
            y = [forest.labels[root] for root in forest.roots]
            if None in y:
                raise ValueError(f"row {y.index(None)} of X has no label at its root; pass y")
            known = {_as_written(label): label for label in self.classes_.tolist()}
            y = [known.get(_as_written(label), label) for label in y]
        return super().score(X, y, sample_weight)


def _as_written(label: Any) -> str:
    """One form for the 3 of brackets, the "3" of NLTK and the 3.0 of a table."""
    return str(int(label) if isinstance(label, int | float | np.floating) and label % 1 == 0 else label)


def _listed(sizes: Any) -> list[int]:
    return np.atleast_1d(sizes).astype(int).tolist()


def _lengths(sentences: list[list[str]]) -> np.ndarray:
    return np.array([len(sentence) for sentence in sentences], np.int64)


def _end_to_end(rows: list[list[Any]]) -> np.ndarray:
    return np.array(list(chain(*rows)), object)


def _by_sentence(values: Any, sentences: list[list[str]]) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(_lengths(sentences)).tolist()])]
