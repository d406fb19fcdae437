"""Text data sets: intents, slots, parts of speech and sentiment trees."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..sequences.files import Tagged, read_conllu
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
Trees = tuple[list[Tree], np.ndarray]


def load_atis() -> tuple[Texts, Texts]:
    """`(texts, intents)` for training and test: 4,978 and 893 spoken requests about flights, by Hemphill et al."""
    train, test = (
        ([" ".join(words) for words, _, _ in rows], np.array([intent for _, _, intent in rows])) for rows in _atis()
    )
    return train, test


def load_atis_slots() -> tuple[Tagged, Tagged]:
    """`(sentences, tags)` for training and test: the requests of `load_atis`, with their slots as BIO tags."""
    train, test = (([words for words, _, _ in rows], [slots for _, slots, _ in rows]) for rows in _atis())
    return train, test


def load_ewt() -> tuple[Tagged, Tagged, Tagged]:
    """`(sentences, tags)` for training, development and test, from UD English EWT 2.16 by Silveira et al.

    There are 12,544, 2,001 and 2,077 lists of words, with their universal parts of speech.
    """
    train, dev, test = map(_parts_of_speech, _files("ud-english-ewt", EWT_URL, EWT_FILES))
    return train, dev, test


def load_sst() -> tuple[Trees, Trees, Trees]:
    """`(trees, labels)` for training, development and test, from Socher et al.'s Stanford Sentiment Treebank.

    There are 8,544, 1,101 and 2,210 trees. Each phrase has a label from 0 (negative) to 4; `labels` are the roots'.
    """
    splits = []
    for name in "train.txt", "dev.txt", "test.txt":
        path = local_file(f"sst/{name}") or fetch("sst/trainDevTestTrees_PTB.zip", SST_URL, SST_CHECKSUM)
        trees = _parse_lines(path, _sentiment_tree, member=f"trees/{name}")
        splits.append((trees, np.array([tree.label for tree in trees], np.int64)))
    train, dev, test = splits
    return train, dev, test


def _files(folder: str, url: str, checksums: dict[str, str]) -> Iterator[Path]:
    return (fetch(f"{folder}/{name}", url + name, checksum) for name, checksum in checksums.items())


def _parse_lines(path: Path, parse: Callable[[str], Any], member: str = "") -> list[Any]:
    rows = []
    with expecting(path, "in the format of its data set"):
        for number, line in enumerate(read_text(path, member).split("\n"), start=1):
            try:
                if line.strip():
                    rows.append(parse(line))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        if not rows:
            raise ValueError("it is empty")
    return rows


def _atis() -> list[list[Any]]:
    return [_parse_lines(path, _request) for path in _files("atis", ATIS_URL, ATIS_FILES)]


def _request(line: str) -> tuple[list[str], list[str], str]:
    """The words, their slots and the intent, which stands in the place of the tag of EOS."""
    words, _, tags = (part.split() for part in line.partition("\t"))
    if words[:1] + words[-1:] != ["BOS", "EOS"] or len(tags) != len(words):
        raise ValueError(f"expected 'BOS words EOS', a tab and as many tags, not {line[:50]!r}")
    return words[1:-1], tags[1:-1], tags[-1]


def _parts_of_speech(path: Path) -> Tagged:
    with expecting(path, "CoNLL-U"):
        return read_conllu(path)


def _sentiment_tree(line: str) -> Tree:
    if (tree := Tree.parse(line)).label not in range(5):
        raise ValueError("every root must have a label from 0 to 4")
    return tree
