"""Users' own files: CoNLL-U, columns of tokens and tags, and word vectors. An error names the file and the line."""

import csv
import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from numbers import Integral

import numpy as np

from ..base import rules, warn

File = str | os.PathLike[str]
Tagged = tuple[list[list[str]], list[list[str]]]

CONLLU_FIELDS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"

_BLANK = " \t\r\n"  # other kinds of space can be tokens
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NUMBER_AT_END = re.compile(r" [-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$")
_QUOTED = re.compile('"([^"]|"")+"')
_COMMENT = re.compile(r"# (.*=|newdoc\b|newpar\b)")
_SEPARATOR = rules.one_of(None) | rules.Rule("one character", lambda x: isinstance(x, str) and len(x) == 1)
_LONGEST_LONE_SENTENCE = 1000
_HEADER = re.compile(r"(token|word|form|text)s? (\w+_)?(tag|label|ner|u?pos|slot)s?", re.IGNORECASE)


def read_conllu(path: File, tag: str = "upos", *, encoding: str = "utf-8") -> Tagged:
    """Read sentences and their tags from a CoNLL-U file. It needs the `data` extra.

    The tokens are the syntactic words: "do" and "n't", but neither "don't" nor an empty node.

    Parameters
    ----------
    path : str or path
        The file, which may end in ".gz". A malformed one is a ValueError that names the line.
    tag : str
        The field that holds the tags: any from "lemma" on, such as "xpos" or "deprel". It is given as written.
    encoding : str
        That of the file.

    Returns
    -------
    sentences, tags : list of list of str
        What `SequenceTagger.fit` takes.
    """
    try:
        from conllu.exceptions import ParseException
        from conllu.parser import DEFAULT_FIELD_PARSERS, parse_line
    except ImportError:
        raise ImportError("reading CoNLL-U needs conllu: pip install 'graphdl[data]'") from None
    rules.check("tag", tag, rules.one_of(*CONLLU_FIELDS[2:]))
    fields, parsers = [*CONLLU_FIELDS, "surplus"], {"id": DEFAULT_FIELD_PARSERS["id"]}
    rows: list[list[tuple[str, str]]] = [[]]
    for number, line in _lines(path, encoding):
        if not (line := line.strip(_BLANK)):
            rows.append([])
        elif not line.startswith("#"):
            try:
                word = parse_line(line, fields, parsers)
            except ParseException as error:
                raise _fault(path, number, f"not CoNLL-U: {error}", line) from None
            if len(word) != len(CONLLU_FIELDS) or "" in word.values():
                raise _fault(path, number, "expected 10 fields between tabs, with _ for an empty one", line)
            if isinstance(word["id"], tuple):
                continue
            if word["id"] != (due := len(rows[-1]) + 1):
                raise _fault(path, number, f"expected word {due}, or a blank line before a new sentence", line)
            rows[-1].append((word["form"], word[tag]))
    return _unzip(path, rows)


def read_columns(
    path: File, token: int = 0, tag: int = -1, *, separator: str | None = None, encoding: str = "utf-8"
) -> Tagged:
    r"""Read sentences and their tags from a file with a token a line and blank lines between, as in CoNLL-2003.

    It skips "-DOCSTART-" lines, a header such as "word tag", and comments before a sentence. Since "#" can be a token,
    a comment either has one column or looks like "# id = 7" or "# newdoc".

    Parameters
    ----------
    path : str or path
        The file, which may end in ".gz". A malformed one is a ValueError that names the line.
    token, tag : int
        The positions of the two columns.
    separator : str or None
        With None, columns lie between tabs, or between spaces if most lines have no tab. Any other reads CSV.
    encoding : str
        That of the file.

    Returns
    -------
    sentences, tags : list of list of str
        What `SequenceTagger.fit` takes.

    Examples
    --------
    >>> from pathlib import Path
    >>> from graphdl.models.sequences import read_columns
    >>> _ = Path("train.txt").write_text("to O\nRome B-city\n\nfares O\n")
    >>> read_columns("train.txt")
    ([['to', 'Rome'], ['fares']], [['O', 'B-city'], ['O']])
    """
    for name, position in ("token", token), ("tag", tag):
        rules.check(name, position, rules.instance(Integral, "the position of a column, such as 0 or -1"))
    rules.check("separator", separator, _SEPARATOR)
    lines = list(_lines(path, encoding))
    if separator is None:
        has_tab = ["\t" in line.rstrip(_BLANK) for _, line in lines if line.strip(_BLANK) and line[0] != "#"]
        separator = "\t" if 2 * sum(has_tab) > len(has_tab) else " "
    blocks = list(_blocks(lines, separator))
    widths = Counter(len(cells) for block in blocks for _, cells in block)
    width = max(widths, key=widths.__getitem__, default=0)
    for number, cells in chain(*blocks):
        if len(cells) != width:
            raise _fault(path, number, f"expected {width} columns, as in most lines", separator.join(cells))
        if not (-width <= token < width and -width <= tag < width) or token % width == tag % width:
            advice = f"too few columns for token={token} and tag={tag}; check those, and separator={separator!r}"
            raise _fault(path, number, advice, separator.join(cells))
        if not (cells[token] and cells[tag]):
            raise _fault(path, number, "the token or its tag is missing", separator.join(cells))
    rows = [[(cells[token], cells[tag]) for _, cells in block] for block in blocks]
    if rows and _HEADER.fullmatch(" ".join(rows[0][0])):
        del rows[0][0]
    if width > 2 and all(word in (str(i), str(i + 1)) for row in rows[1:] or rows for i, (word, _) in enumerate(row)):
        number, cells = blocks[-1][-1]
        raise _fault(path, number, f"column {token} only counts the tokens; pass token=", separator.join(cells))
    if len(rows) == 1 and len(rows[0]) > _LONGEST_LONE_SENTENCE:
        warn(f"{os.fspath(path)} has no blank lines between sentences, so its {len(rows[0])} tokens are read as one")
    return _unzip(path, rows)


def _blocks(lines: list[tuple[int, str]], separator: str) -> Iterator[list[tuple[int, list[str]]]]:
    """The number and the cells of each token's line, sentence by sentence."""

    def is_break(item: tuple[int, str]) -> bool:
        return not item[1].strip(_BLANK + separator) or item[1].startswith("-DOCSTART-")

    def is_comment(line: str) -> bool:  # a token may start with # too
        return line.startswith("#") and (separator not in line or bool(_COMMENT.match(line)))

    for is_gap, run in groupby(lines, is_break):
        block = [] if is_gap else list(run)
        while block and is_comment(block[0][1]):
            del block[0]
        if block:
            yield [(number, _cells(line, separator)) for number, line in block]


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.split("[ \t]+", line.strip(_BLANK))
    cells = line.rstrip(_BLANK).split("\t")
    # Between tabs a quote is a token like any other, unless it is plainly a spreadsheet's.
    quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
    if separator != "\t" or len(quoted) == len(cells) or any('""' in cell[1:-1] for cell in quoted):
        cells = next(csv.reader([line.rstrip(_BLANK)], delimiter=separator))
    return [cell.strip(_BLANK) for cell in cells]


def _unzip(path: File, rows: list[list[tuple[str, str]]]) -> Tagged:
    if not (rows := [row for row in rows if row]):
        raise ValueError(f"{os.fspath(path)} holds no sentences")
    return [[token for token, _ in row] for row in rows], [[tag for _, tag in row] for row in rows]


def read_word_vectors(path: File, limit: int | None = None, *, encoding: str = "utf-8") -> tuple[list[str], np.ndarray]:
    """Read pretrained vectors in the text format of GloVe, word2vec or fastText.

    Parameters
    ----------
    path : str or path
        The file, which may end in ".gz". A malformed one is a ValueError that names the line.
    limit : int or None
        Keep only so many words from the start, which are usually the commonest.
    encoding : str
        That of the file.

    Returns
    -------
    words : list of str
    vectors : ndarray of shape (n_words, size)
        The pair can be a text model's `word_vectors`.
    """
    rules.check("limit", limit, rules.one_of(None) | rules.integer(1))
    lines: Iterator[tuple[int, str]]
    lines = ((number, line.rstrip(_BLANK)) for number, line in _lines(path, encoding) if line.strip(_BLANK))
    if (first := next(lines, None)) is None:
        raise ValueError(f"{os.fspath(path)} holds no vectors")
    if header := re.fullmatch(r"([0-9]+)[ \t]+([0-9]+)", first[1]):
        count, size = map(int, header.groups())
    else:
        count, size, lines = None, len(_cells(first[1], " ")) - 1, chain([first], lines)
    words, vectors = [], []
    for number, line in islice(lines, limit):
        try:
            word, vector = _word_and_vector(line, size)
        except ValueError:
            raise _fault(path, number, f"expected a word and {size or 'some'} finite numbers", line) from None
        words.append(word)
        vectors.append(vector)
    if count is not None and len(words) != min(count, limit or count):
        raise _fault(path, first[0], f"it announces {count} words, but {len(words)} follow", first[1])
    return words, np.array(vectors, np.float32).reshape(len(words), size)


def _word_and_vector(line: str, size: int) -> tuple[str, np.ndarray]:
    word, *numbers = line.replace("\t", " ").rsplit(" ", size)
    with np.errstate(over="ignore"):
        vector = np.array(numbers, np.float32)
    # Some of GloVe's words hold spaces. But if the rest is a number, the line rather has one too many.
    if not 0 < len(vector) == size or not np.isfinite(vector).all() or _NUMBER_AT_END.search(word):
        raise ValueError
    return word.rstrip(" "), vector


def _lines(path: File, encoding: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a text file, which may be gzipped."""
    opener, number = gzip.open if os.fspath(path).endswith(".gz") else open, 0
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, start=1):
                if _UNDECODED.search(line):
                    raise _fault(
                        path, number, f"not text in {encoding}; pass its encoding=, or convert it to text", line
                    )
                yield number, line.removeprefix("\ufeff").rstrip("\n")
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise ValueError(f"{os.fspath(path)}, line {number + 1}: cannot be read ({error})") from None


def _fault(path: File, number: int, problem: str, line: str) -> ValueError:
    return ValueError(f"{os.fspath(path)}, line {number}: {problem}; it reads {line[:60]!r}")
