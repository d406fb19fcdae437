"""Events and tables as rows for the network, by the place of each feature and label that the stream has brought."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..base import Rows
from ..base.labels import distinct_labels, plain_labels, require_one_type
from ..base.validation import as_labels, is_pandas_na, is_time, refuse_repeated

_SMALLEST_PROBABILITY = 1e-15
_NUMBERS = frozenset({float, int, bool, type(None), np.float64, np.float32, np.int64})


def is_named(x: Any) -> bool:
    """Whether an event is a dict, or something like one such as a pandas Series."""
    return hasattr(x, "items") and getattr(x, "ndim", 1) == 1


def as_row(x: Any) -> list[Any]:
    """The values of an event that has no names."""
    if isinstance(x, list | tuple):
        return list(x)
    if np.ndim(x) != 1:
        given = f"an array of shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(f"an event is a dict of features or a 1-d array, not {given}")
    return plain_labels(x.toarray() if hasattr(x, "toarray") else np.asanyarray(x))


def as_label(y: Any) -> np.ndarray:
    """One label as an array of one."""
    if isinstance(y, list | tuple | dict | set | np.ndarray) or np.ndim(y):
        raise ValueError(f"the label must be one string or integer, not {y!r:.50}")
    return as_labels([y])


def as_target(y: Any) -> float:
    try:
        if not (is_time(y) or y is np.ma.masked) and math.isfinite(target := float(y)):
            return target
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"an event's target must be one finite number, but y is {y!r:.50}")


def as_weight(w: Any) -> float:
    try:
        if 0 <= (weight := float(w)) < math.inf:
            return weight
    except (TypeError, ValueError):
        pass
    raise ValueError(f"an event's weight must be a finite number of at least 0, but w is {w!r}")


def in_fixed_order(names: Iterable[Any]) -> list[Any]:
    """Equal dicts must give equal models, whatever the order of their keys."""
    return sorted(names, key=lambda name: (0, name) if isinstance(name, Integral) else (1, str(name)))


class Features:
    """Reads events into rows of `room` values, in which NaN stands for all that an event lacks.

    `positional` says that the names came from the columns of a table, so that an array can follow their order.
    """

    def __init__(self, names: Sequence[Any], room: int, positional: bool) -> None:
        self.names, self.places = list(names), {name: i for i, name in enumerate(names)}
        self.room, self._positional, self._numbered = room, positional, self.names == list(range(len(names)))
        self._padding = (math.nan,) * (room - len(names))
        self._pick = itemgetter(*names) if len(names) > 1 else None

    def read(self, x: Any) -> tuple[tuple[Any, ...], Sequence[Any]]:
        """The row for `x`, and the names in `x` that have no place yet."""
        if type(x) is dict and self._pick and len(x) == len(self.names):
            try:
                return self._pick(x) + self._padding, ()
            except KeyError:
                pass
        if isinstance(x, tuple) and hasattr(x, "_fields") and self.places.keys() >= set(x._fields):
            x = dict(zip(x._fields, x))
        if not is_named(x):
            return self.in_order(as_row(x)), ()
        if type(x) is not dict:
            refuse_repeated([name for name, _ in x.items()])
        row, new = [math.nan] * self.room, []
        for name, value in x.items():
            if (place := self.places.get(name)) is None:
                new.append(name)
            else:
                row[place] = value
        if new and self._positional and self._numbered and not isinstance(new[0], Integral):
            raise ValueError(f"the model has learned from arrays, so it knows no feature {new[0]!r}; pass an array")
        return tuple(row), new

    def in_order(self, values: list[Any]) -> tuple[Any, ...]:
        """Values without names are refused, unless it is clear which feature each of them is."""
        if not (self._positional or self._numbered):
            raise ValueError(f"the model knows its features by name ({self.names[:3]}...); pass dicts or a DataFrame")
        if len(values) != len(self.names):
            raise ValueError(f"got {len(values)} features, but the model is expecting {len(self.names)}")
        return *values, *self._padding

    def as_array(self, row: tuple[Any, ...], numbers: tuple[Any, ...] = ()) -> np.ndarray:
        """A row, and any `numbers` after it, as float64."""
        try:
            if _NUMBERS.issuperset(map(type, row)):
                return np.array(row + numbers, np.float64)
        except OverflowError:  # read one by one, the huge integer is named
            pass
        return np.array([*map(_as_number, self.names, row), *self._padding, *numbers], np.float64)


def _as_number(name: Any, value: Any) -> float:
    if value is None or value is np.ma.masked or is_pandas_na(value):
        return math.nan
    try:
        if not is_time(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"feature {name!r} must be a number that fits a float, or None, not {value!r:.50}; correct the value, or "
        "encode the feature first (categories with OneHotEncoder, times as numbers in a unit of your choice)"
    )


class PlacedRows(NamedTuple):
    """Checked rows, and the place of each column among the model's features."""

    rows: Rows
    places: np.ndarray

    def events(self, chunk: np.ndarray, width: int) -> np.ndarray:
        values = self.rows[chunk].toarray() if sparse.issparse(self.rows) else self.rows[chunk]
        events = np.full((len(chunk), width), np.nan)
        events[:, self.places] = values
        return events


class Labels:
    """Class labels in order of arrival, which is the order of the heads' columns."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.names, self.sorted = array, plain_labels(array), np.argsort(array)
        self.places = {label: i for i, label in enumerate(self.names)}

    def extended(self, y: np.ndarray) -> Labels:
        """These labels, and after them the new ones in `y`."""
        first_rows = {label: i for i, label in reversed(list(enumerate(plain_labels(y))))}
        if not len(new := y[sorted(i for label, i in first_rows.items() if label not in self.places)]):
            return self
        distinct_labels(y)  # it names the row of a missing label
        require_one_type(names := self.names + plain_labels(new), "y")
        array = np.concatenate([self.array, new]) if self.names else new
        return Labels(array if plain_labels(array) == names else np.array(names, object))  # as 64-bit hashes need

    def encode(self, y: np.ndarray) -> np.ndarray:
        return np.array([self.places[label] for label in plain_labels(y)])


class Stream(NamedTuple):
    """A table to learn from. `y` holds numbers, or positions in `labels`, which the model need not all have met yet."""

    table: PlacedRows
    y: np.ndarray
    weights: np.ndarray
    labels: Any = None

    def loss(self, rows: np.ndarray, answers: np.ndarray) -> float:
        """The mean log loss of probabilities, or the mean squared error of numbers."""
        if self.labels:
            losses = -np.log(np.maximum(answers[np.arange(len(rows)), self.y[rows]], _SMALLEST_PROBABILITY))
        else:
            losses = (answers[:, 0] - self.y[rows]) ** 2
        return float(np.average(losses, weights=self.weights[rows]))
