"""Runner: a learner's compiled functions on events and tables, and the reason why it refuses one."""

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

import graphdl as gd

from ..base import DivergenceError
from .data import Features, PlacedRows, Stream
from .learning import LIMIT, TRAILERS, Learner

_CHUNK_VALUES = 1 << 17


class Runner(NamedTuple):
    name: str  # of the estimator, for messages
    learner: Learner
    features: Features
    step: gd.Compiled
    learn: gd.Compiled
    predict: gd.Compiled

    def call(self, function: gd.Compiled, row: tuple[Any, ...], trailers: tuple[Any, ...] = ()) -> gd.Tensor:
        """`predict` or `learn` on one event."""
        event = self.features.as_array(row, trailers)
        try:
            return function(event)
        except ValueError:
            if self.learner.expects_gaps or not np.isnan(event).any():
                self._refuse(event, "this event")
        self.learner.expects_gaps = True
        return self.call(function, row, trailers)

    def predict_rows(self, table: PlacedRows, rows: np.ndarray) -> np.ndarray:
        size = self._chunk_size()
        chunks = np.split(rows, range(size, len(rows), size))
        return np.concatenate([self._scan(self.predict, table.events(i, self.features.room), i) for i in chunks])

    def learn_rows(self, stream: Stream, rows: np.ndarray, settings: Any) -> tuple[np.ndarray, np.ndarray]:
        """Learn a chunk from the start of `rows`, up to a class that has no room. Gives it, and what was predicted."""
        chunk, width = rows[: self._chunk_size()], self.features.room
        if stream.labels:
            chunk = chunk[np.maximum.accumulate(stream.y[chunk]) < self.learner.outputs]
        events = stream.table.events(chunk, width + TRAILERS)
        events[:, width], events[:, width + 1] = stream.y[chunk], stream.weights[chunk]
        events[:, width + 2 :] = settings
        return chunk, self._scan(self.step, events, chunk)

    def _chunk_size(self) -> int:
        return max(1, _CHUNK_VALUES // max(self.features.room, self.learner.outputs))

    def _scan(self, function: gd.Compiled, events: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if not self.learner.expects_gaps and np.isnan(events).any():
            self.learner.expects_gaps = True
        try:
            return function.scan(events).numpy()
        except ValueError as error:
            step = error.completed_steps  # type: ignore[attr-defined]
            self._refuse(events[step], f"row {rows[step]}")

    def _refuse(self, event: np.ndarray, place: str) -> NoReturn:
        for name, value in zip(self.features.names, event):
            if abs(value) >= self.learner.input_limit:
                too_large = f"{value:g}, which is too large to use without scale=True"
                fault = "infinite; pass NaN or None for a missing value" if math.isinf(value) else too_large
                raise ValueError(f"cannot use {place}: feature {name!r} is {fault}") from None
        weight = event[self.features.room + 1] if len(event) > self.features.room else 1
        if weight and not 1e-150 < weight < 1e150:
            raise ValueError(f"cannot use {place}: its weight {weight:g} is too extreme; rescale the weights") from None
        cure = "lower learning_rate" + ("" if self.learner.standardizer else ", or set scale=True")
        raise DivergenceError(
            f"{self.name} diverged at {place}: a score or the step is beyond {LIMIT:g}; {cure}, "
            "and start anew if other events fail too"
        ) from None
