"""HedgeClassifier, and its methods for tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from ..base import Rows, check_labels, check_rows, check_weights, class_weights, find_classes, host_generator
from .events import Labels, in_fixed_order
from .network import Settings
from .online import OneAtATime

_CHUNK_VALUES = 1 << 17
_SMALLEST_PROBABILITY = 1e-15


class Table(NamedTuple):
    """Checked rows, and the place of each column among the model's features; -1 for a column it does not know."""

    rows: Rows
    places: np.ndarray


class Stream(NamedTuple):
    """A table to learn from. `codes` are positions in `labels`, not all of which the model need have met yet."""

    table: Table
    labels: Labels
    codes: np.ndarray
    weights: np.ndarray


class HedgeClassifier(ClassifierMixin, OneAtATime):
    """A neural classifier for streams, with a head on every layer. The Hedge rule learns which heads to trust.

    The arguments are described in docs/hedge.md.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model for `epochs` passes. The first is at `learning_rate`, which then falls in equal steps."""
        with self._fitting():
            stream = self._read_stream(X, y, sample_weight, None, fresh=True, complete=True)
            if isinstance(self.class_weight, Mapping):  # all classes are at hand, so a misspelt one shows
                class_weights(self.class_weight, self.labels_, stream.codes, stream.weights)
            rows, settings = np.flatnonzero(stream.weights), self._settle()
            if len(np.unique(stream.codes[rows])) < 2:
                raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")

            def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
                order = host_generator(self._generator).permutation(rows) if self.shuffle else rows
                slowed = settings._replace(learning_rate=self.learning_rate * (1 - epoch / self.epochs))
                for chunk, shares in self._learn(stream, order, slowed):
                    of_label = np.maximum(shares[np.arange(len(chunk)), stream.codes[chunk]], _SMALLEST_PROBABILITY)
                    yield len(chunk), float(np.average(-np.log(of_label), weights=stream.weights[chunk]))

            self._train(run_epoch, epochs=self.epochs, rows=len(rows))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn. New classes may come at any time; `classes` names some ahead of theirs."""
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(X, y, sample_weight, classes, fresh)
            for _ in self._learn(stream, np.arange(len(stream.codes)), self._settle()):
                pass
        return self

    def test_then_train(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, proba: bool = False
    ) -> np.ndarray:
        """`partial_fit`, returning the label predicted for each row before the model saw its own.

        With `proba` it returns the probabilities, in the order of `classes_` at the end of the call. A model that
        knows no class yet can only guess: the first of `classes_`, or all alike.
        """
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(X, y, sample_weight, classes, fresh)
            order, rows = stream.labels.sorted, len(stream.codes)
            results: np.ndarray = np.zeros((rows, len(order))) if proba else np.empty(rows, np.int64)
            for chunk, shares in self._learn(stream, np.arange(rows), self._settle()):
                guessed = ~shares.any(1)
                if proba:
                    results[chunk, : shares.shape[1]] = shares
                    results[chunk[guessed]] = 1 / len(order)
                else:
                    results[chunk] = np.where(guessed, order[0], shares.argmax(1))
        return results[:, order] if proba else self.labels_[results]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        shares = self._table_shares(X)
        shares[~shares.any(1)] = 1 / shares.shape[1]
        return shares[:, self._labels.sorted]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        best = self._table_shares(X).argmax(1)
        return self.labels_[best]

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        """`predict_proba` in engine ops, for rows in the order of `features_`."""
        x = gd.astype(x, gd.float64)
        if spare := self.capacity_[0] - x.shape[1]:
            x = gd.concat([x, gd.full((x.shape[0], spare), np.nan, dtype=gd.float64)], axis=1)
        return gd.take(self._network.mixture(self._network(x)), self._labels.sorted, axis=1)

    def _table_shares(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._read_table(X, learning=False)
        rows, size = np.arange(table.rows.shape[0]), self._chunk_size(table)
        chunks = (rows[start : start + size] for start in range(0, len(rows), size))
        return np.concatenate([self._scan(self._predict, self._gather(table, chunk, 0), chunk) for chunk in chunks])

    def _read_table(self, X: Any, learning: bool) -> Table:
        if self.positional_:
            rows = check_rows(self, X, reset=False, allow_nan=True)
            return Table(rows, np.arange(rows.shape[1]))
        rows = check_rows(BaseEstimator(), X, reset=True, allow_nan=True)
        if not hasattr(X, "columns"):
            self._features.require_order(rows.shape[1])
        names = _column_names(X, rows)
        if learning:
            self._add_features(in_fixed_order(name for name in names if name not in self._features.places))
        elif self._features.places.keys().isdisjoint(names):
            raise ValueError(f"X has the columns {names[:5]}, but none of the model's features {self.features_[:5]}")
        return Table(rows, np.array([self._features.places.get(name, -1) for name in names]))

    def _read_stream(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, fresh: bool, complete: bool = False
    ) -> Stream:
        """Check a call's data, and take on its features and `classes`; if it is `complete`, those of `y`."""
        if fresh:
            rows = check_rows(self, X, reset=True, allow_nan=True)
            table = Table(rows, np.arange(rows.shape[1]))
            self._start(_column_names(X, rows), positional=True)
        else:
            table = self._read_table(X, learning=True)
        y = check_labels(self, y, table.rows.shape[0])
        if complete or classes is not None:
            self._announce(find_classes(y if complete else classes))
        labels = self._labels.extended(y)
        codes, weights = labels.encode(y), check_weights(sample_weight, len(y))
        if isinstance(self.class_weight, Mapping):
            weights *= np.array([self.class_weight.get(label, 1) for label in labels.names])[codes]
        return Stream(table, labels, codes, weights)

    def _announce(self, classes: np.ndarray) -> None:
        """Give these classes a share of the predictions from now on."""
        labels = self._labels.extended(classes)
        self._add_labels(labels, len(labels.names))
        known = self._network.known.numpy()
        known[labels.encode(classes)] = True
        self._network.known.assign(known)

    def _learn(self, stream: Stream, order: np.ndarray, settings: Settings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Step through the rows `order`, yielding chunks of them with the probabilities predicted for them."""
        while len(order):
            # The network grows at the very event at which `learn_one` would grow it, so both give the same bits.
            self._add_labels(stream.labels, int(stream.codes[order[0]]) + 1)
            chunk = order[: self._chunk_size(stream.table)]
            chunk = chunk[np.maximum.accumulate(stream.codes[chunk]) < self.capacity_[1]]
            events, width = self._gather(stream.table, chunk, 2 + len(settings)), self.capacity_[0]
            events[:, width], events[:, width + 1] = stream.codes[chunk], stream.weights[chunk]
            events[:, width + 2 :] = settings
            shares = self._scan(self._step, events, chunk)
            self._trained, order = True, order[len(chunk) :]
            yield chunk, shares

    def _chunk_size(self, table: Table) -> int:
        return max(1, _CHUNK_VALUES // max(*self.capacity_, len(table.places)))

    def _gather(self, table: Table, chunk: np.ndarray, spare_columns: int) -> np.ndarray:
        values = table.rows[chunk].toarray() if sparse.issparse(table.rows) else table.rows[chunk]
        events, known = np.full((len(chunk), self.capacity_[0] + spare_columns), np.nan), table.places >= 0
        events[:, table.places[known]] = values[:, known]
        return events

    def _scan(self, function: gd.Compiled, events: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        try:
            return function.scan(events).numpy()[:, : len(self.labels_)]
        except ValueError as error:
            step = vars(error)["completed_steps"]
            weight = events[step, self.capacity_[0] + 1] if function is self._step else 1.0
            self._refuse(events[step].tolist(), f"row {chunk[step]}", weight)


def _column_names(X: Any, rows: Rows) -> list[Any]:
    return list(getattr(X, "columns", range(rows.shape[1])))
