"""Tags such as B-city, I-city and O, which mark spans of tokens: their schemes, and F1 over whole spans."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .inputs import read_each, read_tags

SCHEMES = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES"}
"""The letters of a span's first, inner and last tokens, and that of a span of one token."""

_TAG = re.compile(r"O|[BIMELSU]([-_].+)?")
_GOES_ON, _LEAVES_OPEN = "IMEL", "BIM"
# The share of spans that may break a scheme. Bare letters could be labels of another kind, such as U and L for case.
_MOST_STRAYS, _MOST_BARE_STRAYS = 0.5, 0.05


class Span(NamedTuple):
    kind: str
    start: int
    stop: int


class SpanScores(NamedTuple):
    precision: float
    recall: float
    f1: float
    support: int


def find_spans(tags: Sequence[str]) -> list[Span]:
    """The spans of one sentence, each over `tokens[start:stop]`. An I tag that continues nothing starts a span.

    Examples
    --------
    >>> from graphdl.models.sequences import find_spans
    >>> find_spans(["O", "B-city", "I-city"])
    [Span(kind='city', start=1, stop=3)]
    """
    spans: list[Span] = []
    before = "O"
    for i, tag in enumerate(tags):
        if not _is_span_tag(tag):
            raise ValueError(f"spans are marked by tags such as 'B-city', 'I-city' and 'O', not {tag!r:.40}")
        if _continues(before, tag):
            spans[-1] = spans[-1]._replace(stop=i + 1)
        elif tag != "O":
            spans.append(Span(tag[2:], i, i + 1))
        before = tag
    return spans


def span_f1(y_true: Any, y_pred: Any) -> float:
    """F1 over the spans of all sentences. A span is right if its kind and both its ends are.

    Parameters
    ----------
    y_true, y_pred : list of list of str
        The tags of each sentence, in any of the schemes BIO, IOB1, BIOES, BILOU and BMES.

    Examples
    --------
    >>> from graphdl.models.sequences import span_f1
    >>> span_f1([["B-city", "I-city", "B-day"]], [["B-city", "O", "B-day"]])
    0.5
    """
    return span_report(y_true, y_pred)[None].f1


def span_report(y_true: Any, y_pred: Any) -> dict[str | None, SpanScores]:
    """The scores of each kind of span, and under None those of all. A share of nothing is 0.

    Examples
    --------
    >>> from graphdl.models.sequences import span_report
    >>> span_report([["B-city", "I-city", "B-day"]], [["B-city", "O", "B-day"]])["day"]
    SpanScores(precision=1.0, recall=1.0, f1=1.0, support=1)
    """
    true_rows = read_tags(y_true, "y_true")
    predicted_rows = read_tags(y_pred, "y_pred", like=true_rows, like_name="y_true")
    true, predicted = (
        {(row, span) for row, spans in enumerate(read_each(rows, name, "tags", find_spans)) for span in spans}
        for name, rows in (("y_true", true_rows), ("y_pred", predicted_rows))
    )
    counts = [Counter(span.kind for _, span in spans) for spans in (true & predicted, true, predicted)]
    report: dict[str | None, SpanScores] = {None: _scores(*(count.total() for count in counts))}
    for kind in sorted(counts[1] | counts[2]):
        report[kind] = _scores(*(count[kind] for count in counts))
    return report


def _scores(right: int, true: int, predicted: int) -> SpanScores:
    return SpanScores(right / max(predicted, 1), right / max(true, 1), 2 * right / max(true + predicted, 1), true)


def find_scheme(rows: list[list[Any]]) -> str | None:
    """The scheme that the tags follow, apart from a few slips; or None."""
    tags = set(chain(*rows))
    if not all(map(_is_span_tag, tags)):
        return None
    written = Counter("".join(tag[0] for tag in row[start:stop]) for row in rows for _, start, stop in find_spans(row))
    most = written.total() * (_MOST_STRAYS if any(tag[1:] for tag in tags) else _MOST_BARE_STRAYS)
    for scheme, letters in SCHEMES.items():
        strays = sum(count for span, count in written.items() if span != _spell(len(span), scheme))
        if set("".join(written)) <= set(letters) and strays <= most:
            return scheme
    return None


def mend(tags: list[str], scheme: str) -> list[str]:
    """The same spans, written strictly in the `scheme`."""
    mended = list(tags)
    for _, start, stop in find_spans(tags):
        mended[start:stop] = [letter + tag[1:] for letter, tag in zip(_spell(stop - start, scheme), tags[start:stop])]
    return mended


def allowed_moves(tags: list[Any], scheme: str | None) -> np.ndarray:
    """Whether tag j may follow tag i. One more row and column stand for the ends of the sentence."""
    if scheme is None:
        return np.ones((len(tags) + 1, len(tags) + 1), bool)

    def is_allowed(before: str, tag: str) -> bool:
        must_go_on = scheme != "BIO" and before[0] in _LEAVES_OPEN
        return _continues(before, tag) or not (must_go_on or tag[0] in _GOES_ON)

    return np.array([[is_allowed(before, tag) for tag in [*tags, "O"]] for before in [*tags, "O"]])


def _is_span_tag(tag: Any) -> bool:
    return isinstance(tag, str) and bool(_TAG.fullmatch(tag))


def _continues(before: str, tag: str) -> bool:
    return before[0] in _LEAVES_OPEN and tag[0] in _GOES_ON and before[2:] == tag[2:]


def _spell(length: int, scheme: str) -> str:
    first, inner, last, single = tuple(SCHEMES[scheme])
    return single if length == 1 else first + inner * (length - 2) + last
