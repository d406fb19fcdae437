"""What HedgeClassifier and HedgeRegressor share: one learner, which grows with its stream."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .. import base
from ..base import rules
from ..base.validation import read_rows
from .data import Features, PlacedRows, Stream, as_row, as_weight, in_fixed_order, is_named
from .drift import DriftWatch
from .history import AlphaHistory
from .learning import Settings, initial_layers
from .model import HedgeNetwork
from .replay import Replay
from .runner import Runner
from .standardizer import Standardizer

_BRIEF_PACES = [1, 0.3, 0.1, 0.03]
_TRIAL_ROWS = 5000
_SAVED = (
    *("layers", "heads", "gap_weight", "log_alpha", "alpha_log", "standardizer", "replay"),
    *("events", "errors", "weight_power", "known", "class_counts", "target"),
)
_LATER_STATE = "errors", "gap_weight", "replay.", "standardizer.trail"


@dataclass(repr=False, eq=False)
class HedgeEstimator(base.Estimator):
    """A subclass names its `_kind` of learner, and reads the target of an event (`_target_of`) or a table's.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int
        The widths of the ReLU layers.
    learning_rate : float
        The rate of plain SGD on the sum of the heads' losses, each times its weight alpha. It may change mid-stream.
    beta : float
        At each event a head's alpha is multiplied by `beta ** loss`. It may change mid-stream.
    smoothing : float
        Alpha is then raised to at least `smoothing` / hidden layers, and normalised. It may change mid-stream.
    loss_scaling : {"raw", "clip", "minmax"}
        The loss in that exponent: as it is, cut off at 1, or scaled so that the heads' losses span 0 to 1.
    input_head : bool
        Whether there is a linear head on the input too.
    input_boost : float or None
        That head learns at `input_boost * learning_rate` whatever its alpha, so that it follows fast drift. With None
        it learns like the others. It may change mid-stream.
    init : {"sparse", "glorot"}
        The first weights. "sparse" has negative biases in the first layer and large heads, which learns curves sooner.
        It expects inputs of unit scale.
    scale : bool
        Whether features become running z-scores, and missing ones are forecast. Otherwise a missing feature is 0.
    clip : float
        The largest z-score, and the largest length of a scaled event.
    replay : int
        How many recent events the model keeps, once its stream has had a missing value, to learn from them again. They
        are saved with it. With 0, or without `scale`, it keeps none.
    epochs : int or "auto"
        The passes of `fit`. "auto" takes ten, or four if a trial finds the data noisy.
    shuffle : bool
        Whether `fit` takes the rows in a new random order in each pass.

    Attributes
    ----------
    alpha_ : ndarray of shape (n_heads,)
        The weight of each head in the mixture.
    depths_ : ndarray of shape (n_heads,)
        The number of hidden layers under each head.
    alpha_history_ : AlphaHistory
        The mean of `alpha_` in up to 256 windows that cover all events so far.
    n_samples_seen_ : int
        The number of events learned, counting each pass of `fit`.
    features_ : list
        The names of the features, in order of arrival.
    positional_ : bool
        Whether the features are the columns of a table, so that an array can follow their order.
    capacity_ : tuple of int
        The numbers of features and outputs that the network has room for. It grows when more arrive.
    n_features_in_ : int
        The number of features so far.
    feature_names_in_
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
    replay: int = 256
    epochs: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _rules = {
        "beta": rules.number(0, 1, "(]"),
        "smoothing": rules.number(0, 1, "[]"),
        "loss_scaling": rules.one_of("raw", "minmax", "clip"),
        "input_head": rules.FLAG,
        "input_boost": rules.one_of(None) | rules.POSITIVE,
        "init": rules.one_of("sparse", "glorot"),
        "epochs": rules.one_of("auto") | rules.integer(1),
        "clip": rules.POSITIVE,
        "replay": rules.integer(0),
    }
    _structure = ("hidden_layer_sizes", "loss_scaling", "input_head", "init", "scale", "clip", "replay")
    _accepts_sparse = _accepts_nan = True
    _kind: ClassVar[Any]
    _settings = None  # unless the model is fitted, and no argument has been set since they were all checked

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and self._settings:
            is_new_rate = name == "learning_rate" and rules.POSITIVE.accepts(value)  # a schedule may set one an event
            self._settings = self._settings._replace(learning_rate=value) if is_new_rate else None

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn from one event. One that cannot be used raises ValueError and changes nothing.

        Parameters
        ----------
        x : dict, Series or 1-d array
            The features, as numbers. One that is absent, None or NaN is missing. New ones may come at any time.
        y : label or float
            The target. A classifier takes new labels at any time.
        w : float
            The weight of the event, relative to those of the others.
        """
        row, is_new = self._features.read(x) if self._settings else ((), True)
        if not is_new and (trailers := self._target_of(y, as_weight(w))):
            self._runner.call(self._runner.learn, row, trailers + self._settings)
            return
        with self._fitting(resume=True) as fresh:
            if fresh:
                names = in_fixed_order(name for name, _ in x.items()) if is_named(x) else range(len(as_row(x)))
                self._start(names, positional=not is_named(x))
            self._add_features(self._features.read(x)[1])
            self._meet_target(y)
            trailers = self._target_of(y, as_weight(w)) + self._settle()
            self._runner.call(self._runner.learn, self._features.read(x)[0], trailers)

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """`learn_one` on each row of a DataFrame, whose columns are matched by name and may come and go."""
        self._learn_table(X, y, w, by_name=hasattr(X, "columns"))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model for `epochs` passes. The first is at `learning_rate`, which then falls."""
        with self._fitting():
            stream = self._read_stream(self._read_table(X, fresh=True), y, sample_weight, complete=True)
            rows = np.flatnonzero(stream.weights)
            paces = self._choose_paces(stream, rows) if self.epochs == "auto" else _falling(int(self.epochs))
            self._train(lambda i: self._pass(stream, rows, paces[i]), epochs=len(paces), rows=len(rows))
            self._last_table = range(self.n_samples_seen_, self.n_samples_seen_)  # passes over a table are no stream
        return self

    @property
    def drift_detected(self) -> bool:
        """Whether river's ADWIN finds that the error rose, at the last event or in the last table. It needs river."""
        if not self.__sklearn_is_fitted__() or not (events := self.n_samples_seen_):
            return False
        start = self._last_table.start if self._last_table.stop == events else events - 1
        return self._watch.last_alarm(self._learner.errors.numpy(), events) > start

    @property
    def n_samples_seen_(self) -> int:
        """The number of events learned, counting each pass of `fit`."""
        check_is_fitted(self)
        return self._learner.events.item()

    @property
    def alpha_(self) -> np.ndarray:
        """The weight of each head in the mixture."""
        check_is_fitted(self)
        return self._learner.network.alpha.numpy()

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

    def _settle(self) -> Settings:
        """Take note of the arguments, which `_fitting` has checked."""
        floor = self.smoothing / max(np.size(self.hidden_layer_sizes), 1)
        balanced = isinstance(getattr(self, "class_weight", None), str)
        self._settings = Settings(self.learning_rate, self.input_boost or 0.0, self.beta, floor, balanced)
        return self._settings

    def _build(self) -> None:
        self._use(self._new_learner(*self.capacity_), self.capacity_)
        self._watch, self._last_table = DriftWatch(), range(0)

    def _build_from(self, state: Mapping[str, np.ndarray]) -> None:
        """Files of the first release lack some state, which starts as it does in a new model."""
        self._generator = gd.random.Generator(0)
        self._build()
        later = {name: w.numpy() for name, w in self._variables().items() if name.startswith(_LATER_STATE)}
        super()._build_from({**later, **state})
        self._learner.expects_gaps = bool(np.any(state.get("standardizer.presence", 0) < 1))

    def _new_learner(self, features: int, outputs: int) -> Any:
        sizes, clip = [features, *np.atleast_1d(self.hidden_layer_sizes).tolist()], float(self.clip) * self.scale
        layers = initial_layers(sizes, outputs, self.input_head, self.init, clip, self._generator, self._kind.head_gain)
        standardizer = Standardizer(features, clip) if clip else None
        replay = Replay(int(self.replay), features) if clip and self.replay else None
        return self._kind(HedgeNetwork(*layers, self.loss_scaling), standardizer, replay)

    def _use(self, learner: Any, capacity: tuple[int, int]) -> None:
        self._learner, self.capacity_ = learner, capacity
        self._features = Features(self.features_, capacity[0], self.positional_)
        programs = map(gd.compile, (learner.step, learner.learn, learner.predict))
        self._runner = Runner(type(self).__name__, learner, self._features, *programs)

    def _state(self) -> dict[str, Any]:
        parts = vars(self._learner.network) | vars(self._learner)
        return {name: parts.get(name) for name in _SAVED}

    def _input_scale(self) -> tuple[Any, Any]:
        return self._learner.standardizer.scale() if self._learner.standardizer else (0, 1)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        """The answers in engine ops, for rows in the order of `features_`."""
        x = gd.astype(x, gd.float64)
        if spare := self.capacity_[0] - x.shape[1]:
            x = gd.concat([x, gd.full((x.shape[0], spare), np.nan, dtype=gd.float64)], axis=1)
        return self._learner.answer(self._learner(x))

    def _start(self, features: Sequence[Any], positional: bool, outputs: int = 1) -> None:
        self.features_, self.n_features_in_, self.positional_ = list(features), len(features), positional
        self.capacity_ = max(len(features), 1), outputs
        self._build()

    def _add_features(self, names: Sequence[Any]) -> None:
        if names:
            self._make_room(len(self.features_) + len(names), 0)
            self.features_, self.positional_ = [*self.features_, *in_fixed_order(names)], False
            self._features = Features(self.features_, self.capacity_[0], positional=False)
            self._learner.expects_gaps = True  # the events so far lacked these
            self._runner = self._runner._replace(features=self._features)
            self.n_features_in_ = len(self.features_)
            self.__dict__.pop("feature_names_in_", None)

    def _make_room(self, *needed: int) -> None:
        """Move to a larger network if need be. That takes new programs, so it at least doubles."""
        features, classes = (room if n <= room else room_for(n) for n, room in zip(needed, self.capacity_))
        if (features, classes) != self.capacity_:
            larger = self._new_learner(features, classes)
            larger.take_over(self._learner)  # before the swap, so that Ctrl-C loses nothing
            self._use(larger, (features, classes))

    def _read_table(self, X: Any, fresh: bool = False, learning: bool = False, by_name: bool = False) -> PlacedRows:
        """A model that began with a table wants the same columns again, unless they are to be matched `by_name`."""
        if not by_name and (fresh or self.positional_):
            rows = base.check_rows(self, X, reset=fresh, allow_nan=True)
            if fresh:
                self._start(getattr(X, "columns", range(rows.shape[1])), positional=True)
            return PlacedRows(rows, np.arange(rows.shape[1]))
        if not hasattr(X, "columns"):
            rows = read_rows(self, X, allow_nan=True)
            self._features.in_order([0] * rows.shape[1])  # it refuses columns that it cannot place
            return PlacedRows(rows, np.arange(rows.shape[1]))
        if fresh:
            self._start(in_fixed_order(X.columns), positional=False)
        new = self._features.read(dict.fromkeys(X.columns))[1]
        if learning:
            self._add_features(new)
        elif len(new) == len(X.columns):
            raise ValueError(f"X has the columns {new[:5]}, but none of the model's features {self.features_[:5]}")
        elif new:  # they are ignored, so they need not hold numbers
            X = X[[name for name in X.columns if name in self._features.places]]
        return PlacedRows(
            read_rows(self, X, allow_nan=True), np.array([self._features.places[name] for name in X.columns])
        )

    def _meet_target(self, y: Any) -> None:
        """Make sure that `_target_of` knows `y`."""

    def _add_labels(self, labels: Any, at_least: int) -> None:
        """A regressor has none."""

    def _learn_table(
        self, X: Any, y: Any, weights: Any, by_name: bool = False, keep: Callable[[Any], Any] = len, **options: Any
    ) -> list[Any]:
        """Learn from each row in turn. The result has what `keep` makes of the predictions for each chunk of rows."""
        with self._fitting(resume=True) as fresh:
            stream = self._read_stream(self._read_table(X, fresh, True, by_name), y, weights, **options)
            return [keep(answers) for _, answers in self._learn(stream, np.arange(len(stream.y)), self._settle())]

    def _learn(self, stream: Stream, order: np.ndarray, settings: Settings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Step through the rows `order`, yielding chunks of them with what was predicted for them."""
        start = self.n_samples_seen_
        while len(order):
            # The network grows at the very event at which `learn_one` would grow it, so both give the same bits.
            self._add_labels(stream.labels, int(stream.y[order[0]]) + 1)
            chunk, answers = self._runner.learn_rows(stream, order, settings)
            self._trained, self._last_table, order = True, range(start, self.n_samples_seen_), order[len(chunk) :]
            yield chunk, answers

    def _pass(self, stream: Stream, rows: np.ndarray, pace: float) -> Iterator[tuple[int, float]]:
        order = base.host_generator(self._generator).permutation(rows) if self.shuffle else rows
        settings = self._settle()._replace(learning_rate=self.learning_rate * pace)
        return ((len(chunk), stream.loss(chunk, answers)) for chunk, answers in self._learn(stream, order, settings))

    def _choose_paces(self, stream: Stream, rows: np.ndarray) -> list[float]:
        """Ten passes learn a clean concept well, but noise by heart. A trial on a sample shows which these rows are."""
        start = base.Snapshot(self._variables().values())
        sample = base.host_generator(self._generator).permutation(rows)[:_TRIAL_ROWS]
        held, kept = np.split(sample, [-(-len(sample) // 4)])

        def trial(paces: list[float]) -> float:
            try:
                for pace in paces:
                    list(self._pass(stream, np.sort(kept), pace))
                return stream.loss(held, self._runner.predict_rows(stream.table, held))
            finally:
                start.restore()
                self._trained = False

        return min(_falling(10), _BRIEF_PACES, key=trial)

    def _event_answers(self, x: Any) -> list[float]:
        """There are none before any learning."""
        if not (self._settings or self.__sklearn_is_fitted__()):
            return []
        return self._runner.call(self._runner.predict, self._features.read(x)[0]).tolist()

    def _frame_answers(self, X: Any) -> Any:
        """A DataFrame with the index of `X`, and no columns before any learning."""
        import pandas

        answers = self._table_answers(X, by_name=True) if self.__sklearn_is_fitted__() else np.empty((len(X), 0))
        return pandas.DataFrame(answers, X.index if isinstance(X, pandas.DataFrame) else None)

    def _table_answers(self, X: Any, by_name: bool = False) -> np.ndarray:
        check_is_fitted(self)
        table = self._read_table(X, by_name=by_name)
        return self._runner.predict_rows(table, np.arange(table.rows.shape[0]))


def _falling(epochs: int) -> list[float]:
    return [base.pace("linear", epoch, epochs) for epoch in range(epochs)]


def room_for(count: int) -> int:
    return 4 if count <= 4 else base.bucket(count, 16)
