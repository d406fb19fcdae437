"""TextClassifier, SequenceTagger and TreeClassifier."""

from dataclasses import KW_ONLY, dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd
from graphdl import nn

from ..base import check_labels, check_weights, rules, warn
from ..base.labels import require_one_type
from ..base.predictors import Classifier
from .data import Corpus
from .estimator import Targets, WordModel
from .forest import Forest
from .inputs import read_sentences, read_tags, read_texts, read_trees
from .learning import all_scores
from .model import LAYERS, CRFNetwork, Encoder, TaggerNetwork, TextNetwork, TreeNetwork
from .spans import allowed_moves, find_scheme, mend
from .trees import Tree
from .vectors import Vectors
from .words import AFFIXES_A_WORD, affixes, find_bigrams, look_up, look_up_bigrams, make_vocabulary, tokenize

_LONGEST_MEAN_SENTENCE = 32  # longer texts are documents, for which a recurrent encoder is too slow a default


@dataclass(repr=False, eq=False)
class TextClassifier(Classifier, WordModel):
    """Gives a class to a text, with a recurrent network or a bag of word vectors.

    A row of `X` is a string or a list of tokens, and `y` has one label for each.

    Parameters
    ----------
    encoder : {"auto", "lstm", "gru", "rnn", "bag"}
        Bidirectional recurrent layers, or a bag of words. "auto" takes the LSTM if the texts average 32 tokens or
        fewer. The bag is several times faster, and may be the better one on short texts too.
    hidden_layer_sizes : tuple of int
        The units in each direction of each recurrent layer.
    bigrams : bool
        Whether the bag also has a vector for each of the 100,000 commonest pairs of words that occur twice or more.
    batch_size : int
        The number of texts in one step, or fewer where they would be padded to more than 32,768 tokens.

    Attributes
    ----------
    encoder_ : str
        The encoder in use.
    bigrams_ : ndarray of shape (n_pairs, 2)
        The pairs of words that have a vector, by their numbers in `vocabulary_`.

    Examples
    --------
    >>> from graphdl.models import TextClassifier
    >>> model = TextClassifier("bag", random_state=0).fit(["A good film!", "A bad film."], ["yes", "no"])
    >>> model.predict(["So good"]).tolist()
    ['yes']
    """

    encoder: str = "auto"
    hidden_layer_sizes: tuple[int, ...] | int = (64,)
    _: KW_ONLY
    bigrams: bool = True

    _rules = {"encoder": rules.one_of("auto", "bag", *LAYERS), "bigrams": rules.FLAG}
    _structure = ("encoder", "hidden_layer_sizes", "embedding_dim", "lowercase", "bigrams")

    def _make_network(self, words: Vectors) -> nn.Module:
        layers = () if self.encoder_ == "bag" else self.hidden_layer_sizes
        encoder = Encoder(words, len(self.bigrams_), self.encoder_, layers, self._generator)
        return TextNetwork(encoder, len(self.classes_), self._generator)

    def _read(self, X: Any, fresh: bool = False) -> list[list[str]]:
        """The rows of a one-column table must not pass for texts of one word."""
        texts = read_texts(X)
        if fresh:
            return [tokenize(cell) for (cell,) in texts] if all(len(text) == 1 for text in texts) else texts
        return [tokenize(text[0]) if len(text) == 1 and not self._word_ids(text)[0] else text for text in texts]

    def _targets(self, texts: list[list[str]], y: Any, fresh: bool = False) -> Targets:
        return Targets(np.ones(len(texts), np.int64), check_labels(self, y, len(texts)))

    def _learn_features(self, sentences: list[list[str]]) -> None:
        suited = "lstm" if _lengths(sentences).mean() <= _LONGEST_MEAN_SENTENCE else "bag"
        self.encoder_: str = suited if self.encoder == "auto" else self.encoder
        paired = sentences if self.bigrams and self.encoder_ == "bag" else []
        self.bigrams_ = find_bigrams(self._word_ids(chain(*paired)), _lengths(paired))

    def _source(self, texts: list[list[str]], codes: np.ndarray | None = None) -> Corpus:
        ids, lengths = self._word_ids(chain(*texts)), _lengths(texts)
        pairs = [look_up_bigrams(ids, lengths, self.bigrams_)] if len(self.bigrams_) else []
        return Corpus(np.column_stack([ids, *pairs]), lengths, by_token=False)


@dataclass(repr=False, eq=False)
class SequenceTagger(WordModel):
    """Gives a tag to each token of a sentence, such as a part of speech or the BIO tag of an entity.

    A row of `X` is a list of tokens, and its row of `y` is a list of as many tags.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int
        The units in each direction of each recurrent layer.
    encoder : {"lstm", "gru", "rnn"}
        The kind of those bidirectional layers.
    affixes : bool
        Whether they also see a word's first 1 to 3 characters, its last 1 to 4, and its shape ("Xx-d" for "Apollo-11").
    crf : bool or "auto"
        Whether a conditional random field chooses a sentence's tags together. "auto" takes one for tags such as BIO.

    Attributes
    ----------
    crf_ : bool
        Whether the model has a conditional random field.
    scheme_ : {"BIO", "BIOES", "BILOU", "BMES"} or None
        The scheme whose rules every prediction obeys.
    affixes_ : dict
        The number of each affix and shape that has a vector.

    Examples
    --------
    >>> from graphdl.models import SequenceTagger
    >>> sentences, tags = [["we", "can"], ["the", "can"]], [["PRON", "AUX"], ["DET", "NOUN"]]
    >>> SequenceTagger(random_state=0).fit(sentences, tags).predict([["the", "can"]])
    [['DET', 'NOUN']]
    """

    hidden_layer_sizes: tuple[int, ...] | int = (100,)
    _: KW_ONLY
    encoder: str = "lstm"
    affixes: bool = True
    crf: bool | str = "auto"

    _rules = {"encoder": rules.one_of(*LAYERS), "affixes": rules.FLAG, "crf": rules.AUTO | rules.FLAG}
    _structure = ("encoder", "hidden_layer_sizes", "embedding_dim", "lowercase", "affixes")

    def _make_network(self, words: Vectors) -> nn.Module:
        encoder = Encoder(words, len(self.affixes_), self.encoder, self.hidden_layer_sizes, self._generator)
        if getattr(self, "crf_", False):  # a file need not have it
            return CRFNetwork(encoder, allowed_moves(self.classes_.tolist(), self.scheme_), self._generator)
        return TaggerNetwork(encoder, len(self.classes_), self._generator)

    def _build(self) -> None:
        super()._build()
        self._best_tags = gd.compile(self._network.best_tags)

    def _read(self, X: Any, fresh: bool = False) -> list[list[str]]:
        return read_sentences(X)

    def _targets(self, sentences: list[list[str]], y: Any, fresh: bool = False) -> Targets:
        rows = read_tags(y, like=sentences)
        if fresh:
            self.scheme_ = find_scheme(rows) if self.crf else None
            self.crf_ = self.scheme_ is not None if self.crf == "auto" else bool(self.crf)
        tags = list(chain(*(self._mended(rows, self.scheme_) if self.scheme_ else rows)))
        return Targets(_lengths(sentences), check_labels(self, tags, len(tags)))

    def _learn_features(self, sentences: list[list[str]]) -> None:
        found = chain.from_iterable(map(affixes, set(chain(*sentences)))) if self.affixes else ()
        self.affixes_ = make_vocabulary(found, min_count=2)  # the affix of one word says nothing that the word does not

    def _mended(self, rows: list[list[Any]], scheme: str) -> list[list[Any]]:
        """Tags that a CRF of this scheme can learn."""
        mended = [mend(tags, scheme) for tags in rows]
        if strays := [i for i, tags in enumerate(rows) if tags != mended[i]]:
            given, learned = next((a, b) for a, b in zip(rows[strays[0]], mended[strays[0]]) if a != b)
            warn(
                f"y breaks the {scheme} scheme in {len(strays)} of its rows: in row {strays[0]}, {given!r} is "
                f"learned as {learned!r}. With crf=False tags are learned as they are"
            )
        return mended

    def _source(self, sentences: list[list[str]], codes: np.ndarray | None = None) -> Corpus:
        distinct: dict[str, int] = {}
        tokens = np.array([distinct.setdefault(token, len(distinct)) for token in chain(*sentences)], np.int64)
        ids = self._word_ids(distinct)[:, None]
        if self.affixes_:
            ends = look_up(chain.from_iterable(map(affixes, distinct)), self.affixes_)
            ids = np.hstack([ids, ends.reshape(len(ids), AFFIXES_A_WORD)])
        return Corpus(ids[tokens], _lengths(sentences), by_token=True, tags=codes)

    def _tags(self, sentences: list[list[str]]) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[all_scores(self._best_tags, self._source(sentences), 1)[:, 0].astype(int)]

    def predict(self, X: Any) -> list[list[Any]]:
        """For each sentence, the most probable tag of each token; with a CRF, the most probable valid sequence."""
        sentences = read_sentences(X)
        return _by_sentence(self._tags(sentences).tolist(), sentences)

    def predict_proba(self, X: Any) -> list[np.ndarray]:
        """For each sentence, a row for each token of the probabilities of `classes_`."""
        sentences = read_sentences(X)
        return _by_sentence(gd.softmax(self._scores(sentences), axis=1).numpy(), sentences)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of all tokens that get the right tag."""
        sentences = read_sentences(X)
        tags, best = list(chain(*read_tags(y, like=sentences))), self._tags(sentences)
        if not tags:
            raise ValueError("X has no tokens to score")
        require_one_type([*tags, *best[:1].tolist()], "y with the tags of fit")
        weights = np.repeat(check_weights(sample_weight, len(sentences)), _lengths(sentences))
        return float(np.average(best == np.array(tags, object), weights=weights))


@dataclass(repr=False, eq=False)
class TreeClassifier(Classifier, WordModel):
    """Gives a class to a tree of words, with a binary Tree-LSTM that learns from every labelled phrase.

    A row of `X` is a string in brackets, nested tuples of words, or a `Tree`. Without `y`, `fit` learns the labels in
    the trees. With it, it learns the label of each tree; and if `y` only repeats the labels of the roots, also the
    phrases that carry one of its classes.

    Parameters
    ----------
    n_components : int
        The units of the Tree-LSTM.

    Examples
    --------
    >>> from graphdl.models import TreeClassifier
    >>> model = TreeClassifier(random_state=0).fit(["(1 (2 not) (3 good))", "(3 (2 very) (3 good))"])
    >>> model.predict([("not", "good")]).tolist()
    [1]
    """

    n_components: int = 64

    _structure = ("n_components", "embedding_dim", "lowercase")

    def _make_network(self, words: Vectors) -> nn.Module:
        return TreeNetwork(words, self.n_components, len(self.classes_), self._generator)

    def _read(self, X: Any, fresh: bool = False) -> list[Tree]:
        return read_trees(X)

    def _targets(self, trees: list[Tree], y: Any, fresh: bool = False) -> Targets:
        forest = Forest(trees)
        if y is None:
            places = [i for i, label in enumerate(forest.labels) if label is not None]
            if not places:
                raise ValueError("the trees carry no labels; pass y, with one for each tree")
            return Targets(forest.sizes, check_labels(self, [forest.labels[i] for i in places], len(places)), places)
        y = check_labels(self, y, len(trees))
        row_of = {_as_written(label): row for row, label in enumerate(y.tolist())}
        rows = np.array([-1 if label is None else row_of.get(_as_written(label), -1) for label in forest.labels], int)
        if rows[forest.roots].tolist() != [row_of[_as_written(label)] for label in y.tolist()]:
            return Targets(forest.sizes, y, forest.roots)
        return Targets(forest.sizes, y[rows[rows >= 0]], rows >= 0)

    def _source(self, trees: list[Tree], codes: np.ndarray | None = None) -> Forest:
        return Forest(trees, self._word_ids)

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


def _lengths(sentences: list[list[str]]) -> np.ndarray:
    return np.array([len(sentence) for sentence in sentences], np.int64)


def _by_sentence(values: Any, sentences: list[list[str]]) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(_lengths(sentences)).tolist()])]
