"""Text data sets: intents, parts of speech and sentiment trees."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..sequences.trees import Tree
from .files import expecting, fetch, local_file, read_text

ATIS_URL = "https://raw.githubusercontent.com/yvchen/JointSLU/master/data/"
ATIS_FILES = {
    "atis.train.w-intent.iob": "sha256:e0a1e3de978345b4fbfa4f2eefa8bb974460f0f7f38330e179ccaecc80d68178",
    "atis.test.w-intent.iob": "sha256:744bc272bce1c6a828df7b5580b47a4aee2ad2019e5d2376c348bea1c15f0d6e",
}
EWT_URL = "https://raw.githubusercontent.com/UniversalDependencies/UD_English-EWT/r2.16/"
EWT_FILES = {
    "en_ewt-ud-train.conllu": "sha256:3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
    "en_ewt-ud-dev.conllu": "sha256:531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
    "en_ewt-ud-test.conllu": "sha256:e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
}
SST_URL = "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip"
SST_CHECKSUM = "sha256:5c613a4f673fc74097d523a2c83f38e0cc462984d847b82c7aaf36b01cbbbfcc"

Texts = tuple[list[str], np.ndarray]
Tagged = tuple[list[list[str]], list[list[str]]]
Trees = tuple[list[Tree], np.ndarray]


def load_atis() -> tuple[Texts, Texts]:
    """`(texts, intents)` for training and test: 4,978 and 893 spoken requests about flights, by Hemphill et al."""
    train, test = (
        _read(local_file(f"atis/{name}.gz") or fetch(f"atis/{name}", ATIS_URL + name, checksum), _intents)
        for name, checksum in ATIS_FILES.items()
    )
    return train, test


def load_ewt() -> tuple[Tagged, Tagged, Tagged]:
    """`(sentences, tags)` for training, development and test, from UD English EWT 2.16 by Silveira et al.

    There are 12,544, 2,001 and 2,077 lists of words, with their universal parts of speech.
    """
    folder = "ud-english-ewt"
    train, dev, test = (
        _read(
            local_file(f"{folder}/{name}.gz") or fetch(f"{folder}/{name}", EWT_URL + name, checksum), _parts_of_speech
        )
        for name, checksum in EWT_FILES.items()
    )
    return train, dev, test


def load_sst() -> tuple[Trees, Trees, Trees]:
    """`(trees, labels)` for training, development and test, from Socher et al.'s Stanford Sentiment Treebank.

    There are 8,544, 1,101 and 2,210 trees. Each phrase has a label from 0 (negative) to 4; `labels` are the roots'.
    """
    train, dev, test = (
        _read(
            local_file(f"sst/{name}.gz") or fetch("sst/trainDevTestTrees_PTB.zip", SST_URL, SST_CHECKSUM),
            _sentiment_trees,
            member=f"trees/{name}",
        )
        for name in ("train.txt", "dev.txt", "test.txt")
    )
    return train, dev, test


def _read(path: Path, parse: Callable[[io.StringIO], Any], member: str = "") -> Any:
    with expecting(path, "in the format of its data set"):
        if not (text := read_text(path, member)).strip():
            raise ValueError("it is empty")
        return parse(io.StringIO(text))


def _intents(lines: io.StringIO) -> Texts:
    texts, intents = [], []
    for line in filter(str.strip, lines):
        words, _, tags = line.strip().partition("\t")
        if not (words.startswith("BOS ") and words.endswith(" EOS") and tags):
            raise ValueError(f"expected 'BOS words EOS', a tab and tags, not {line[:50]!r}")
        texts.append(words[4:-4].strip())
        intents.append(tags.split()[-1])
    return texts, np.array(intents)


def _parts_of_speech(lines: io.StringIO) -> Tagged:
    try:
        import conllu
    except ImportError:
        raise ImportError("reading UD English EWT needs conllu: pip install 'graphdl[data]'") from None
    sentences, tags = [], []
    try:
        for sentence in conllu.parse_incr(lines, fields=["id", "form", "lemma", "upos"]):
            words = [token for token in sentence if isinstance(token["id"], int)]  # not "don't", but "do" and "n't"
            sentences.append([word["form"] for word in words])
            tags.append([word["upos"] for word in words])
    except (conllu.exceptions.ParseException, KeyError) as error:
        raise ValueError(f"not CoNLL-U: {error}") from None
    return sentences, tags


def _sentiment_trees(lines: io.StringIO) -> Trees:
    trees = [Tree.parse(line) for line in filter(str.strip, lines)]
    if not all(tree.label in range(5) for tree in trees):
        raise ValueError("every root must have a label from 0 to 4")
    return trees, np.array([tree.label for tree in trees], np.int64)
