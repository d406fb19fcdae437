"""HedgeClassifier: scikit-learn's and river's methods over one learner, which grows with its stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.labels import require_one_type
from ..base.validation import read_rows
from .data import Features, Labels, Stream, Table, as_label, as_row, as_weight, in_fixed_order, is_named
from .history import AlphaHistory
from .learning import Learner, initial_layers
from .model import LOSS_SCALINGS, HedgeNetwork, Settings
from .river_protocol import RiverClassifier
from .runner import Runner
from .standardizer import Standardizer

_BRIEF_PACES = [1, 0.3, 0.1, 0.03]
_TRIAL_ROWS = 5000


@dataclass(repr=False, eq=False)
class HedgeClassifier(base.ClassifierMixin, base.Estimator, RiverClassifier):
    """A neural classifier for streams, with a head on every layer. The Hedge rule learns which heads to trust.

    An event is a dict of numbers or a 1-d array. A feature that is absent, None or NaN is missing.

    hidden_layer_sizes: the widths of the ReLU layers.
    learning_rate: of plain SGD on the sum of the heads' losses, each times its weight alpha.
    beta, smoothing: alpha is multiplied by beta ** loss, and then raised to at least smoothing / hidden layers.
    loss_scaling: the loss in that exponent is "raw", or "clip" at 1, or "minmax" over the heads.
    input_head, input_boost: whether the input has a head too, and what multiplies its rate in place of its alpha.
    init: the first weights, "sparse" or "glorot".
    scale, clip: whether features become running z-scores, and the largest length of a scaled event.
    class_weight: a dict from labels to weights, or "balanced".
    epochs, shuffle: the passes of `fit`, where "auto" takes fewer on noisy data; and whether it shuffles the rows.
    random_state, device, verbose: the seed, where to compute, and whether `fit` shows progress.
    """

    hidden_layer_sizes: tuple[int, ...] | int = (128, 64, 64)
    _: KW_ONLY
    learning_rate: float = 0.03
    beta: float = 0.9
    smoothing: float = 0.2
    loss_scaling: str = "raw"
    input_head: bool = True
    input_boost: float | None = 7.0
    init: str = "sparse"
    scale: bool = True
    clip: float = 4.0
    class_weight: dict[Any, float] | str | None = None
    epochs: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "beta": rules.number(0, 1, "(]"),
        "smoothing": rules.number(0, 1, "[]"),
        "loss_scaling": rules.one_of(*LOSS_SCALINGS),
        "input_head": rules.FLAG,
        "input_boost": rules.one_of(None) | rules.POSITIVE,
        "init": rules.one_of("sparse", "glorot"),
        "epochs": rules.one_of("auto") | rules.integer(1),
        "clip": rules.POSITIVE,
    }
    _structure = ("hidden_layer_sizes", "loss_scaling", "input_head", "init", "scale", "clip")
    _settings = None  # unless the model is fitted, and no argument has been set since they were all checked
    _mutable_attributes = {"learning_rate", "beta", "smoothing", "input_boost", "class_weight"}  # for river's mutate

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and self._settings:
            is_new_rate = name == "learning_rate" and rules.POSITIVE.accepts(value)  # a schedule may set one an event
            self._settings = self._settings._replace(learning_rate=value) if is_new_rate else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn from one event of weight `w`. One that cannot be used raises ValueError and changes nothing."""
        if self._settings:
            row, new_features = self._features.read(x)
            if not new_features and self._labels.knows(y):
                return self._learn_row(row, y, w)
        with self._fitting(resume=True) as fresh:
            if fresh:
                names = in_fixed_order(name for name, _ in x.items()) if is_named(x) else range(len(as_row(x)))
                self._start(names, positional=not is_named(x))
            self._settle()
            self._add_features(self._features.read(x)[1])
            self._add_labels(labels := self._labels.extended(as_label(y)), len(labels.names))
            self._learn_row(self._features.read(x)[0], y, w)

    def predict_proba_one(self, x: Any) -> dict[Any, float]:
        """The probability of each label so far; empty before any learning. Unknown features are ignored."""
        shares = self._event_shares(x)
        return dict(zip(self._labels.names, shares)) if any(shares) else {}

    def predict_one(self, x: Any) -> Any:
        """The most probable label, or None before any learning."""
        shares = self._event_shares(x)
        return self._labels.names[shares.index(max(shares))] if any(shares) else None

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """`learn_one` on each row of a DataFrame, whose columns may come and go between calls."""
        self._learn_table(X, y, w, None, by_name=hasattr(X, "columns"))

    def predict_proba_many(self, X: Any) -> Any:
        """`predict_proba_one` for each row of a DataFrame, as a DataFrame with a column for each label."""
        import pandas

        if not (self.__sklearn_is_fitted__() and self._learner.known.any()):
            return pandas.DataFrame(index=X.index)
        return pandas.DataFrame(self._table_shares(X, by_name=True), X.index, self._labels.names)

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for each row of a DataFrame, as a Series."""
        shares = self.predict_proba_many(X)
        return shares.idxmax(axis=1) if shares.shape[1] else shares.assign(label=None)["label"].rename(None)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model for `epochs` passes. The first is at `learning_rate`, which then falls."""
        with self._fitting():
            stream = self._read_stream(self._read_table(X, fresh=True), y, sample_weight, None, complete=True)
            if isinstance(self.class_weight, Mapping):  # all classes are at hand, so a misspelt one shows
                base.class_weights(self.class_weight, self.labels_, stream.codes, stream.weights)
            rows = np.flatnonzero(stream.weights)
            if len(np.unique(stream.codes[rows])) < 2:
                raise ValueError("a classifier needs at least two classes, but the weights leave at most one class")
            paces = self._choose_paces(stream, rows) if self.epochs == "auto" else _falling(int(self.epochs))
            self._train(lambda i: self._pass(stream, rows, paces[i]), epochs=len(paces), rows=len(rows))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """`learn_one` on each row in turn. New classes may come at any time; `classes` names some ahead of theirs."""
        return self._learn_table(X, y, sample_weight, classes)

    def test_then_train(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, proba: bool = False
    ) -> np.ndarray:
        """`partial_fit`, returning the label predicted for each row before the model saw its own.

        With `proba` it returns the probabilities, in the order of `classes_` at the end of the call. A model that
        knows no class yet can only guess: the first of `classes_`, or all alike.
        """
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(self._read_table(X, fresh, learning=True), y, sample_weight, classes)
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

    @property
    def classes_(self) -> np.ndarray:
        """The labels so far, sorted."""
        check_is_fitted(self)
        return self.labels_[self._labels.sorted]

    @property
    def n_samples_seen_(self) -> int:
        check_is_fitted(self)
        return self._learner.events.item()

    @property
    def alpha_(self) -> np.ndarray:
        """The weight of each head in the mixture."""
        check_is_fitted(self)
        return np.exp(self._learner.network.log_alpha.numpy())

    @property
    def depths_(self) -> np.ndarray:
        """The number of hidden layers under each head."""
        return np.arange(1 - len(self.alpha_), 1) + len(self._learner.network.layers)

    @property
    def alpha_history_(self) -> AlphaHistory:
        """The mean of `alpha_` in up to 256 windows that cover all events so far."""
        check_is_fitted(self)
        return self._learner.alpha_log.read(self.n_samples_seen_)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not (np.size(self.hidden_layer_sizes) or self.input_head):
            raise ValueError("with no hidden_layer_sizes and input_head=False there is no head; set one of them")
        weights = self.class_weight
        if isinstance(weights, Mapping) and not all(map(rules.number(0).accepts, weights.values())):
            raise ValueError(f"class_weight must hold finite numbers of at least 0, not {weights}")

    def _settle(self) -> Settings:
        """Take note of the arguments, which `_fitting` has checked."""
        floor = self.smoothing / max(np.size(self.hidden_layer_sizes), 1)
        self._settings = Settings(self.learning_rate, self.input_boost or 0.0, self.beta, floor)
        return self._settings

    def _build(self) -> None:
        self._use(self._new_learner(*self.capacity_), self.capacity_)

    def _new_learner(self, features: int, classes: int) -> Learner:
        sizes, clip = [features, *np.atleast_1d(self.hidden_layer_sizes).tolist()], float(self.clip) * self.scale
        layers = initial_layers(sizes, classes, self.input_head, self.init, clip, self._generator)
        return Learner(HedgeNetwork(*layers, self.loss_scaling), Standardizer(features, clip) if clip else None)

    def _use(self, learner: Learner, capacity: tuple[int, int]) -> None:
        self._learner, self._runner, self.capacity_ = learner, Runner(learner, type(self).__name__), capacity
        self._features, self._labels = Features(self.features_, capacity[0], self.positional_), Labels(self.labels_)

    def _state(self) -> dict[str, Any]:
        of_network = {name: getattr(self._learner.network, name) for name in ("layers", "heads", "log_alpha")}
        names = "alpha_log", "standardizer", "events", "known", "class_counts", "weight_power"
        return of_network | {name: getattr(self._learner, name) for name in names}

    def _input_scale(self) -> tuple[Any, Any]:
        return self._learner.standardizer.scale() if self._learner.standardizer else (0, 1)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        """`predict_proba` in engine ops, for rows in the order of `features_`."""
        x = gd.astype(x, gd.float64)
        if spare := self.capacity_[0] - x.shape[1]:
            x = gd.concat([x, gd.full((x.shape[0], spare), np.nan, dtype=gd.float64)], axis=1)
        return gd.take(self._learner.probabilities(self._learner(x)), self._labels.sorted, axis=1)

    def _start(self, features: Sequence[Any], positional: bool) -> None:
        self.features_, self.n_features_in_, self.positional_ = list(features), len(features), positional
        self.labels_, self.capacity_ = np.empty(0), (max(len(features), 1), _room_for(1))
        self._build()

    def _add_features(self, names: Sequence[Any]) -> None:
        if names:
            self._make_room(len(self.features_) + len(names), 0)
            self.features_, self.positional_ = [*self.features_, *in_fixed_order(names)], False
            self._features = Features(self.features_, self.capacity_[0], positional=False)
            self.n_features_in_ = len(self.features_)
            if hasattr(self, "feature_names_in_"):
                del self.feature_names_in_

    def _add_labels(self, labels: Labels, at_least: int) -> None:
        """Take on the first `at_least` of `labels`, and as many more as there is then room for."""
        if len(labels.names) > len(self.labels_):
            if isinstance(self.class_weight, Mapping):
                require_one_type([*labels.names, *self.class_weight], "y with the keys of class_weight")
            self._make_room(0, at_least)
            self.labels_ = labels.array[: self.capacity_[1]]
            self._labels = Labels(self.labels_)

    def _make_room(self, *needed: int) -> None:
        """Move to a larger network if need be. That takes new programs, so it at least doubles."""
        features, classes = (room if n <= room else _room_for(n) for n, room in zip(needed, self.capacity_))
        if (features, classes) != self.capacity_:
            larger = self._new_learner(features, classes)
            larger.take_over(self._learner)  # before the swap, so that Ctrl-C loses nothing
            self._use(larger, (features, classes))

    def _learn_row(self, row: Sequence[Any], y: Any, w: Any) -> None:
        weight, balanced = as_weight(w), isinstance(self.class_weight, str)
        if self.class_weight and isinstance(self.class_weight, Mapping):
            weight *= self.class_weight.get(y, 1)
        event = (*row, self._labels.places[y], weight, balanced, *self._settings)  # type: ignore[misc]
        self._runner.call(self._runner.step, self._features, event)

    def _event_shares(self, x: Any) -> list[float]:
        if not (self._settings or self.__sklearn_is_fitted__()):
            return []
        return self._runner.call(self._runner.predict, self._features, self._features.read(x)[0]).tolist()

    def _read_table(self, X: Any, fresh: bool = False, learning: bool = False, by_name: bool = False) -> Table:
        """A model that began with a table wants the same columns again, unless they are to be matched `by_name`."""
        if not by_name and (fresh or self.positional_):
            rows = base.check_rows(self, X, reset=fresh, allow_nan=True)
            if fresh:
                self._start(getattr(X, "columns", range(rows.shape[1])), positional=True)
            return Table(rows, np.arange(rows.shape[1]))
        rows = read_rows(self, X, allow_nan=True)
        names = list(getattr(X, "columns", range(rows.shape[1])))
        if fresh:
            self._start(in_fixed_order(names), positional=False)
        new = self._features.read(dict.fromkeys(names) if hasattr(X, "columns") else names)[1]
        if learning:
            self._add_features(new)
        elif len(new) == len(names):
            raise ValueError(f"X has the columns {names[:5]}, but none of the model's features {self.features_[:5]}")
        return Table(rows, np.array([self._features.places.get(name, -1) for name in names]))

    def _read_stream(self, table: Table, y: Any, sample_weight: Any, classes: Any, complete: bool = False) -> Stream:
        """`classes`, or those of a `complete` y, get a share of the predictions from now on."""
        y = base.check_labels(self, y, table.rows.shape[0])
        if complete or classes is not None:
            classes = base.find_classes(y if complete else classes)
            self._add_labels(labels := self._labels.extended(classes), len(labels.names))
            self._learner.known.assign(self._learner.known.at[labels.encode(classes)].set(True))
        labels = self._labels.extended(y)
        codes, weights = labels.encode(y), base.check_weights(sample_weight, len(y), partial=not complete)
        if isinstance(self.class_weight, Mapping):
            weights *= np.array([self.class_weight.get(label, 1) for label in labels.names])[codes]
        return Stream(table, labels, codes, weights)

    def _learn_table(self, X: Any, y: Any, sample_weight: Any, classes: Any, by_name: bool = False) -> Self:
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(self._read_table(X, fresh, True, by_name), y, sample_weight, classes)
            for _ in self._learn(stream, np.arange(len(stream.codes)), self._settle()):
                pass
        return self

    def _learn(self, stream: Stream, order: np.ndarray, settings: Settings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Step through the rows `order`, yielding chunks of them with the probabilities predicted for them."""
        balanced = isinstance(self.class_weight, str)
        while len(order):
            # The network grows at the very event at which `learn_one` would grow it, so both give the same bits.
            self._add_labels(stream.labels, int(stream.codes[order[0]]) + 1)
            chunk, shares = self._runner.learn_rows(self._features, stream, order, (balanced, *settings))
            self._trained, order = True, order[len(chunk) :]
            yield chunk, shares[:, : len(self.labels_)]

    def _pass(self, stream: Stream, rows: np.ndarray, pace: float) -> Iterator[tuple[int, float]]:
        order = base.host_generator(self._generator).permutation(rows) if self.shuffle else rows
        settings = self._settle()._replace(learning_rate=self.learning_rate * pace)
        return ((len(chunk), stream.log_loss(chunk, shares)) for chunk, shares in self._learn(stream, order, settings))

    def _choose_paces(self, stream: Stream, rows: np.ndarray) -> list[float]:
        """Ten passes learn a clean concept well, but noise by heart. A trial on a sample shows which these rows are."""
        start = base.Snapshot(self._variables().values())
        sample = base.host_generator(self._generator).permutation(rows)[:_TRIAL_ROWS]
        held, kept = np.split(sample, [-(-len(sample) // 4)])

        def trial(paces: list[float]) -> float:
            try:
                for pace in paces:
                    list(self._pass(stream, np.sort(kept), pace))
                return stream.log_loss(held, self._runner.predict_rows(self._features, stream.table, held))
            finally:
                start.restore()
                self._trained = False

        return min(_falling(10), _BRIEF_PACES, key=trial)

    def _table_shares(self, X: Any, by_name: bool = False) -> np.ndarray:
        check_is_fitted(self)
        table = self._read_table(X, by_name=by_name)
        return self._runner.predict_rows(self._features, table, np.arange(table.rows.shape[0]))[:, : len(self.labels_)]


def _falling(epochs: int) -> list[float]:
    return [base.pace("linear", epoch, epochs) for epoch in range(epochs)]


def _room_for(count: int) -> int:
    return 4 if count <= 4 else base.bucket(count, 16)
