"""Runner: a learner's compiled functions on events and tables, and the reason why it refuses one."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

import graphdl as gd

from ..base import DivergenceError
from .data import Features, Stream, Table
from .learning import TRAILERS, Learner
from .model import LIMIT

_CHUNK_VALUES = 1 << 17


class Runner:
    """`name` is that of the estimator, for messages."""

    def __init__(self, learner: Learner, name: str) -> None:
        self.learner, self.name, self._outputs = learner, name, learner.network.heads[0].out_features
        self.step, self.learn, self.predict = map(gd.compile, (learner.step, learner.learn, learner.predict))

    def call(self, function: gd.Compiled, features: Features, values: Sequence[Any]) -> gd.Tensor:
        event = features.as_array(values)
        try:
            return function(event)
        except ValueError:
            self._refuse(features, event, "this event")

    def predict_rows(self, features: Features, table: Table, rows: np.ndarray) -> np.ndarray:
        size = self._chunk_size(features, table)
        chunks = np.split(rows, range(size, len(rows), size))
        return np.concatenate([self._scan(self.predict, features, table.events(i, features.room), i) for i in chunks])

    def learn_rows(
        self, features: Features, stream: Stream, rows: np.ndarray, settings: tuple[Any, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Learn a chunk from the start of `rows`, up to a class that has no room. Gives it, and what was predicted."""
        chunk, width = rows[: self._chunk_size(features, stream.table)], features.room
        if stream.labels:
            chunk = chunk[np.maximum.accumulate(stream.y[chunk]) < self._outputs]
        events = stream.table.events(chunk, width + TRAILERS)
        events[:, width], events[:, width + 1] = stream.y[chunk], stream.weights[chunk]
        events[:, width + 2 :] = settings
        return chunk, self._scan(self.step, features, events, chunk)

    def _chunk_size(self, features: Features, table: Table) -> int:
        return max(1, _CHUNK_VALUES // max(features.room, self._outputs, len(table.places)))

    def _scan(self, function: gd.Compiled, features: Features, events: np.ndarray, rows: np.ndarray) -> np.ndarray:
        try:
            return function.scan(events).numpy()
        except ValueError as error:
            step = error.completed_steps  # type: ignore[attr-defined]
            self._refuse(features, events[step], f"row {rows[step]}")

    def _refuse(self, features: Features, event: np.ndarray, place: str) -> NoReturn:
        for name, value in zip(features.names, event):
            if abs(value) >= self.learner.input_limit:
                too_large = f"{value:g}, which is too large to use without scale=True"
                fault = "infinite; pass NaN or None for a missing value" if math.isinf(value) else too_large
                raise ValueError(f"cannot use {place}: feature {name!r} is {fault}") from None
        weight = event[features.room + 1] if len(event) > features.room else 1
        if weight and not 1e-150 < weight < 1e150:
            raise ValueError(f"cannot use {place}: its weight {weight:g} is too extreme; rescale the weights") from None
        cure = "lower learning_rate" + ("" if self.learner.standardizer else ", or set scale=True")
        raise DivergenceError(
            f"{self.name} diverged at {place}: a score or the step is beyond {LIMIT:g}; {cure}, "
            "and start anew if other events fail too"
        ) from None
