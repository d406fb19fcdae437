"""From users' text to tokens, their features, and rows of a table.

Saved vocabularies rely on `tokenize`, `spelling` and `affixes`: a change to their results changes old models.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

# Thai, Lao, Myanmar, Khmer, kana and the Han ideographs, which are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
_UNSPACED += "\U00020000-\U0003ffff"

AFFIXES_A_WORD = 8
_MOST_BIGRAMS = 100_000


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    # To `re` a vowel sign is no part of a word, which would cut Hindi or vocalised Arabic into pieces.
    marks = "".join(c for c in map(chr, range(0x300, 0x1F000)) if unicodedata.category(c)[0] == "M")
    joined, letter = f"(?=[^\\x00-\\u02ff])[{marks}\u200c\u200d]", f"[^\\W{_UNSPACED}]"
    return re.compile(f"{letter}+(?:{joined}{letter}*)*|\\S(?:{joined})*")


def tokenize(text: str) -> list[str]:
    """Words, and single signs of punctuation. In a script that is written without spaces each character is a token.

    Examples
    --------
    >>> from graphdl.models.sequences import tokenize
    >>> tokenize("Good, very good!")
    ['Good', ',', 'very', 'good', '!']
    """
    return _token_pattern().findall(unicodedata.normalize("NFC", text))


def spelling(word: str, lowercase: bool) -> str:
    """The form under which a vocabulary holds `word`."""
    return unicodedata.normalize("NFC", word.lower() if lowercase else word)


def affixes(word: str) -> list[str]:
    """What hints at the class of a word never seen: its ends, and its shape ("Xx-d" for "Apollo-11")."""
    word = spelling(word, False)
    kinds = ("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    shape, lower = "".join(kind for kind, _ in itertools.groupby(kinds))[:6], word.lower()
    prefixes, suffixes = (
        [f"prefix{n}:{lower[:n]}" for n in (1, 2, 3)],
        [f"suffix{n}:{lower[-n:]}" for n in (1, 2, 3, 4)],
    )
    return [f"shape:{shape}", *prefixes, *suffixes]


def make_vocabulary(words: Iterable[str], min_count: int = 1) -> dict[str, int]:
    """A row for each word, commonest first. Row 0 is left for all other words and for padding."""
    ranked = sorted((-count, word) for word, count in Counter(words).items() if count >= min_count and word)
    return {word: row for row, (_, word) in enumerate(ranked, start=1)}


def look_up(words: Iterable[str], vocabulary: Mapping[str, int]) -> np.ndarray:
    return np.array([vocabulary.get(word, 0) for word in words], np.int64)


def find_bigrams(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The commonest pairs of known words that occur twice or more, in order, as rows of two ids."""
    codes, counts = np.unique(_pair_codes(ids, lengths), return_counts=True)
    pairs = np.column_stack(np.divmod(codes, 1 << 32))
    counts *= pairs.all(1)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_BIGRAMS])
    return pairs[commonest[counts[commonest] > 1]]


def look_up_bigrams(ids: np.ndarray, lengths: np.ndarray, bigrams: np.ndarray) -> np.ndarray:
    """For each token, the row of the pair that it ends, counted from 1; or 0."""
    known, codes = np.append(0, (bigrams[:, 0] << 32) + bigrams[:, 1]), _pair_codes(ids, lengths)
    rows = np.searchsorted(known, codes, "right") - 1
    return rows * (known[rows] == codes)


def _pair_codes(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    previous = np.append(0, ids)
    previous[np.cumsum(lengths)] = 0  # no pair spans two texts
    return (previous[:-1] << 32) + ids
