"""OneAtATime: river's interface."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

import graphdl as gd

from ..base import is_pandas_na
from .events import as_labels, as_row, in_fixed_order, is_named
from .learner import StreamLearner


class OneAtATime(StreamLearner):
    """An event is a dict of numbers or a 1-d array. A feature that is absent, None or NaN is missing."""

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn from one event of weight `w`. One that cannot be used raises ValueError and changes nothing."""
        if self._settings:
            row, new_features = self._features.read(x)
            try:
                is_familiar = not new_features and y in self._labels.places
            except TypeError:
                is_familiar = False
            if is_familiar:
                return self._learn_row(row, y, w)
        with self._fitting(resume=True) as fresh:
            if fresh and is_named(x):
                self._start(in_fixed_order(name for name, _ in x.items()), positional=False)
            elif fresh:
                self._start(range(len(as_row(x))), positional=True)
            self._settle()
            self._add_features(in_fixed_order(self._features.read(x)[1]))
            labels = self._labels.extended(as_labels(y))
            self._add_labels(labels, len(labels.names))
            self._learn_row(self._features.read(x)[0], y, w)

    def _learn_row(self, row: Sequence[Any], y: Any, w: Any) -> None:
        try:
            weight = float(w)
        except (TypeError, ValueError):
            weight = math.nan
        if self.class_weight and isinstance(self.class_weight, Mapping) and weight >= 0:
            weight *= self.class_weight.get(y, 1)
        if not 0 <= weight < math.inf:
            raise ValueError(f"an event's weight must be finite and not negative, but w is {w!r} and the label {y!r}")
        event = (*row, self._labels.places[y], weight, *self._settings)  # type: ignore[misc]
        self._call(self._step, event, weight)

    def _call(self, function: gd.Compiled, values: Sequence[Any], weight: float = 1.0) -> gd.Tensor:
        try:
            array = np.fromiter(values, np.float64, len(values))
        except (TypeError, ValueError, OverflowError):
            if any(map(is_pandas_na, values)):
                return self._call(function, [None if is_pandas_na(value) else value for value in values], weight)
            self._refuse(values)
        try:
            return function(array)
        except ValueError:
            self._refuse(values, weight=weight)

    def predict_proba_one(self, x: Any) -> dict[Any, float]:
        """The probability of each label so far; empty before any learning. Unknown features are ignored."""
        shares = self._shares(x)
        return dict(zip(self._labels.names, shares)) if any(shares) else {}

    def predict_one(self, x: Any) -> Any:
        """The most probable label, or None before any learning."""
        shares = self._shares(x)
        return self._labels.names[shares.index(max(shares))] if any(shares) else None

    def _shares(self, x: Any) -> list[float]:
        if not (self._settings or self.__sklearn_is_fitted__()):
            return []
        return self._call(self._predict, self._features.read(x)[0]).tolist()

    # What river's pipelines, ensembles and evaluators ask of a classifier.
    _supervised = _multiclass = True

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """An untrained model with the same arguments, or with `include_attributes` a full copy."""
        model = copy.deepcopy(self) if include_attributes else type(self)(**copy.deepcopy(self.get_params()))
        return model.set_params(**new_params or {})

    def mutate(self, new_attrs: dict[str, Any]) -> None:
        """river's name for `set_params`."""
        self.set_params(**new_attrs)

    def _get_params(self) -> dict[str, Any]:
        return self.get_params()

    @property
    def _raw_memory_usage(self) -> int:
        variables = self._variables().values() if self.__sklearn_is_fitted__() else ()
        return sum(w.size * w.dtype.itemsize for w in variables)


# river picks metrics by isinstance. Inheriting from its class would make river a requirement.
with contextlib.suppress(ImportError):
    from river.base import Classifier

    Classifier.register(OneAtATime)
