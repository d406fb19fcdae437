"""Features and Labels: the place of each name that a stream has brought so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

import numpy as np

from ..base import encode_labels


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
    return (x.toarray() if hasattr(x, "toarray") else np.asanyarray(x)).tolist()


def refuse_unusable(features: Iterable[tuple[Any, Any]], limit: float) -> None:
    """Name the first value that is neither missing nor a number of magnitude below `limit`."""
    for name, value in features:
        try:
            number = np.fromiter([value], np.float64)[0]
        except (TypeError, ValueError, OverflowError):
            raise ValueError(
                f"feature {name!r} must be a number that fits a float, or None, not {value!r:.50}; "
                "correct the value, or encode the feature first (categories with OneHotEncoder)"
            ) from None
        if math.isinf(number):
            raise ValueError(f"feature {name!r} is infinite; pass NaN or None for a missing value") from None
        if abs(number) >= limit:
            raise ValueError(f"feature {name!r} is {number:g}, which is too large to use without scale=True") from None


class Features:
    """Reads events into rows of `room` values, in which NaN stands for all that an event lacks.

    `positional` says that the names came from the columns of a table, so that an array can follow their order.
    """

    def __init__(self, names: Sequence[Any], room: int, positional: bool) -> None:
        self.names, self.places = list(names), {name: i for i, name in enumerate(names)}
        self.room = room
        self._numbered = self.names == list(range(len(names)))
        self._positional = positional
        self._padding = (math.nan,) * (room - len(names))
        self._pick = itemgetter(*names) if len(names) > 1 else None

    def read(self, x: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """The row for `x`, and the names in `x` that have no place yet."""
        if type(x) is dict and self._pick and len(x) == len(self.names):
            try:
                return self._pick(x) + self._padding, ()
            except KeyError:
                pass
        if isinstance(x, tuple) and hasattr(x, "_fields") and self.places.keys() >= set(x._fields):
            x = dict(zip(x._fields, x))
        if not is_named(x):
            values = as_row(x)
            self.require_order(len(values))
            return (*values, *self._padding), ()
        row, new = [math.nan] * self.room, []
        for name, value in x.items():
            if (place := self.places.get(name)) is None:
                new.append(name)
            else:
                row[place] = value
        if new and self._positional and self._numbered and not isinstance(new[0], Integral):
            raise ValueError(f"the model has learned from arrays, so it knows no feature {new[0]!r}; pass an array")
        return row, new

    def require_order(self, width: int) -> None:
        """Refuse `width` values without names, unless it is clear which feature each of them is."""
        if not (self._positional or self._numbered):
            raise ValueError(f"the model knows its features by name ({self.names[:3]}...); pass dicts or a DataFrame")
        if width != len(self.names):
            raise ValueError(f"got {width} features, but the model is expecting {len(self.names)}")


def in_fixed_order(names: Iterable[Any]) -> list[Any]:
    """Equal dicts must give equal models, whatever the order of their keys."""
    return sorted(names, key=lambda name: (0, name) if isinstance(name, Integral) else (1, str(name)))


class Labels:
    """Class labels in order of arrival, which is the order of the heads' columns."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.names = array, plain(array)
        self.places = {label: i for i, label in enumerate(self.names)}
        self.sorted = np.argsort(array)

    def extended(self, y: np.ndarray) -> Labels:
        """These labels, and after them the new ones in `y`."""
        first_rows = {label: i for i, label in reversed(list(enumerate(plain(y))))}
        new = y[sorted(i for label, i in first_rows.items() if label not in self.places)]
        if not len(new):
            return self
        encode_labels(y, y)  # it names the row of a missing label
        for label in plain(new):
            if isinstance(label, Real) and label % 1 != 0:
                raise ValueError(f"Unknown label type: {label!r} is continuous; pass the labels as integers or strings")
        require_one_type([*self.names, *plain(new)])
        return Labels(_faithful(np.concatenate([self.array, new]) if self.names else new, self.names + plain(new)))

    def encode(self, y: np.ndarray) -> np.ndarray:
        return np.array([self.places[label] for label in plain(y)])


def plain(labels: np.ndarray) -> list[Any]:
    """As Python values, except dates, which `tolist` may turn into integers."""
    return list(labels) if labels.dtype.kind in "mM" else labels.tolist()


def as_labels(y: Any) -> np.ndarray:
    """One label as an array of one."""
    if isinstance(y, list | tuple | dict | set | np.ndarray) or np.ndim(y):
        raise ValueError(f"the label must be one string or integer, not {y!r:.50}")
    return _faithful(np.array([y]), [y])


def _faithful(array: np.ndarray, labels: list[Any]) -> np.ndarray:
    """`array`, or `labels` as objects if NumPy has changed them, as it does to 64-bit hashes and string enums."""
    return array if plain(array) == labels else np.array(labels, object)


def require_one_type(labels: Sequence[Any], what: str = "the labels") -> None:
    try:
        sorted(labels)
    except TypeError:
        examples = {type(label): label for label in labels}.values()
        raise ValueError(
            f"Unknown label type: {what} must be of one type that can be sorted, but include {list(examples)}"
        ) from None
