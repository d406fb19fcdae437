"""X and y as users hold them, as lists of tokens, tags and trees. An error names its row."""

from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Integral
from typing import Any

import numpy as np

from .trees import Tree, as_tree
from .words import tokenize


def read_texts(X: Any) -> list[list[str]]:
    return read_each(_column(X), "X", "texts", _read_text)


def read_sentences(X: Any) -> list[list[str]]:
    return read_each(X, "X", "sentences", _read_tokens)


def read_trees(X: Any) -> list[Tree]:
    return read_each(_column(X), "X", "trees", _read_tree)


def read_tags(y: Any, name: str = "y", like: list[list[Any]] | None = None, like_name: str = "X") -> list[list[Any]]:
    """A list of tags for each sentence, with one for each token of `like`."""
    rows = read_each(y, name, "lists of tags", _read_tags)
    if like is not None and len(rows) != len(like):
        raise ValueError(
            f"inconsistent numbers of samples: {like_name} has {len(like)} rows, but {name} has {len(rows)}"
        )
    for i, (tokens, tags) in enumerate(zip(like or [], rows)):
        if len(tokens) != len(tags):
            raise ValueError(f"row {i} has {len(tokens)} tokens but {len(tags)} tags; it begins {tokens[:5]}")
    return rows


def _column(X: Any) -> Any:
    return X[:, 0] if isinstance(X, np.ndarray) and X.shape[1:] == (1,) else X


def read_each(data: Any, name: str, what: str, read: Callable[[Any], Any]) -> list[Any]:
    """`read(row)` for each row of a list, array, Series or one-column table. An error is told its row."""
    if hasattr(data, "columns"):
        if len(data.columns) != 1:
            raise ValueError(f"{name} has the columns {list(data.columns)[:10]}; pass the one that holds the {what}")
        data = data[data.columns[0]]
    if not _is_sequence(data) or hasattr(data, "tocsr"):
        raise ValueError(f"{name} must be a list of {what}, not one {type(data).__name__}")
    rows = []
    for i, row in enumerate(data):
        try:
            rows.append(read(row))
        except ValueError as error:
            raise ValueError(f"row {i} of {name}: {error}") from None
    return rows


def _is_sequence(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str | bytes | Mapping | Set) and getattr(x, "ndim", 1) > 0


def _read_tokens(sentence: Any) -> list[str]:
    """A sequence of strings, or of whole numbers that stand for words, as a list of strings."""
    if not _is_sequence(sentence):
        advice = "; split it first, and put a lone sentence in a list of its own" * isinstance(sentence, str)
        raise ValueError(f"expected a list of tokens, not {sentence!r:.40}{advice}")
    tokens = list(sentence)
    for token in tokens:
        if not isinstance(token, str | Integral):
            raise ValueError(f"a token must be a string or an integer, not {token!r:.40}")
    return [str(token) for token in tokens]


def _read_text(text: Any) -> list[str]:
    """A string, which is tokenised, or a list of tokens."""
    if isinstance(text, str):
        return tokenize(text)
    if not _is_sequence(text):
        advice = "decode it first" if isinstance(text, bytes) else "drop the row, or put '' for a missing text"
        raise ValueError(f"expected a string or a list of tokens, not {text!r:.40}; {advice}")
    return _read_tokens(text)


def _read_tags(row: Any) -> list[Any]:
    if not _is_sequence(row):
        raise ValueError(f"expected a list of tags, not {row!r:.40}")
    tags = [tag.item() if isinstance(tag, np.generic) else tag for tag in row]
    for tag in tags:
        if not (isinstance(tag, str | int) or (isinstance(tag, float) and tag.is_integer())):
            raise ValueError(f"a tag must be a string or an integer, not {tag!r:.40}")
    return tags


def _read_tree(row: Any) -> Tree:
    # A row of a one-column table must not pass for a tree of one long word.
    is_cell = type(row) in (list, tuple) and len(row) == 1 and isinstance(row[0], str) and " " in row[0]
    return as_tree(row[0] if is_cell else row)
