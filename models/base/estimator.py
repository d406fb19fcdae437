"""Estimator: checked arguments, calls that change all or nothing, and model files."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from . import rules
from .placement import run_on_device
from .storage import Decoder, Encoder
from .training import Snapshot, are_finite, make_generator, train

FILE_KIND = "model"
_MOST_BLUR = 1e-3  # in standard deviations of a column

_moving = threading.RLock()

ESTIMATORS: dict[str, type[Estimator]] = {}
"""Every estimator by name: the only classes that a model file can hold. `graphdl.models` fills it."""


class Estimator(BaseEstimator):
    """The base of every model. A subclass defines `_build` and `_state`, and fits inside `with self._fitting():`.

    A file holds the arguments, the public fitted attributes (`name_`) and the Variables of `_state()`. Loading sets
    the first two, calls `_build`, and fills in the third. So private attributes are free to change.

    Attributes
    ----------
    history_
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {}
    """Rules for arguments, beyond or in place of `rules.COMMON` and those of base classes."""

    _structure: ClassVar[tuple[str, ...]] = ()
    """The arguments that `_build` reads. A change to one of them needs a new `fit`."""

    _accepts_sparse: ClassVar[bool] = False
    _accepts_nan: ClassVar[bool] = False

    _takes_dask: ClassVar[bool] = False
    """Whether `fit` reads Dask collections. Predictions for one are then lazy; otherwise every method refuses it."""

    _generator: gd.random.Generator
    """The source of all the model's draws: seeded from `random_state` when a fit starts afresh, and stored."""

    _device: str
    """Where `_build` put the Variables."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        run_on_device(cls)

    def _build(self) -> None:
        """Make the Modules, optimisers and compiled functions, from the arguments and fitted attributes."""

    def _state(self) -> dict[str, Any]:
        """All that `_build` made and that holds Variables, under the names that files will keep for good."""
        return {}

    def __sklearn_is_fitted__(self) -> bool:
        return "_built_with" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = self._accepts_sparse, self._accepts_nan
        return tags

    def _variables(self) -> dict[str, gd.Variable]:
        state = {name: part for name, part in self._state().items() if part is not None}
        return gd.checkpoint.variables(state | {"random": self._generator})

    def _build_from(self, state: Mapping[str, np.ndarray]) -> None:
        """Build on the default device, and fill in the Variables."""
        self._generator = gd.random.Generator(0)
        self._build()
        variables = self._variables()
        if differing := sorted(state.keys() ^ variables.keys()):
            raise ValueError(f"its state does not fit {type(self).__name__} at {differing[0]!r}")
        for name, w in variables.items():
            w.assign(state[name])
        self._device = gd.default_device()

    def _follow_device(self) -> None:
        """Bring a fitted model to the default device, as saving and loading it would."""
        with _moving:
            if vars(self).get("_device", gd.default_device()) != gd.default_device():
                moved = copy.copy(self)
                moved.__dict__.update(self._built_with)
                moved._build_from({name: w.numpy() for name, w in self._variables().items()})
                self.__dict__.update(vars(moved) | self._structure_now())

    def _check_arguments(self) -> None:
        table = dict(rules.COMMON)
        for base in reversed(type(self).__mro__):
            table |= vars(base).get("_rules", {})
        for name, value in self.get_params(deep=False).items():
            if name in table:
                rules.check(f"{type(self).__name__}: {name}", value, table[name])

    def _structure_now(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in self._structure}

    @contextmanager
    def _fitting(self, resume: bool = False) -> Iterator[bool]:
        """The block of `fit`, or with `resume` of `partial_fit`. It yields whether the model starts afresh.

        If the block fails, the estimator is put back as it was. Ctrl-C keeps what has been learned, if anything has.
        """
        self._check_arguments()
        fresh = not (resume and self.__sklearn_is_fitted__())
        if not fresh:
            for name, value in self._built_with.items():
                if not np.array_equal(value, getattr(self, name)):
                    change = f"{type(self).__name__}: {name} was {value!r} when training began"
                    raise ValueError(f"{change}; set it back, or start anew with fit")
        before, snapshot = dict(vars(self)), Snapshot(() if fresh else self._variables().values())
        records, self._trained = 0 if fresh else len(self.history_), False
        try:
            if fresh:
                for name in self._fitted_attributes():
                    delattr(self, name)
                self._built_with: dict[str, Any] = self._structure_now()
                self._generator = make_generator(getattr(self, "random_state", 0))
                self.history_: list[dict[str, Any]] = []
                self._device = gd.default_device()
            yield fresh
        except BaseException as error:
            learned = self._trained or vars(error).get("completed_steps")
            if isinstance(error, KeyboardInterrupt) and learned and are_finite(self._variables().values()):
                error.__notes__ = [f"{type(self).__name__} keeps what it has learned, and can be used or saved"]
                raise
            snapshot.restore()
            if not fresh:
                del self.history_[records:]
            self.__dict__ = before
            raise

    def _train(self, run_epoch: Callable[[int], Iterable[tuple[int, float]]], **options: Any) -> None:
        """`train` on this estimator's Variables and `history_`. Set every fitted attribute first, for Ctrl-C."""

        def watched(epoch: int) -> Iterator[tuple[int, float]]:
            for stretch in run_epoch(epoch):
                self._trained = True
                yield stretch

        name, verbose = type(self).__name__, getattr(self, "verbose", False)
        train(watched, self._variables().values(), self.history_, name=name, verbose=verbose, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model, with all it needs to go on training, for `graphdl.models.load`."""
        check_is_fitted(self)
        encoder = Encoder()
        header = self._describe(encoder, "")
        gd.checkpoint.write(path, FILE_KIND, header, encoder.arrays)

    @available_if(lambda self: hasattr(self, "_dense_output"))
    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file from raw rows to `predict_proba`; failing that `predict`, or `transform`.

        It takes float32, or float64 if float32 would blur a column that the model uses, such as one of Unix times.
        """
        check_is_fitted(self)
        mean, factor = self._input_scale()
        blur = np.max(np.abs(mean) * factor) * np.finfo(np.float32).eps
        dtype = np.float64 if blur > _MOST_BLUR else np.float32

        def output(x: gd.Tensor) -> gd.Tensor:
            y = self._dense_output(x)
            return y.astype(gd.float32) if y.dtype.kind == "f" else y

        gd.export_onnx(output, np.zeros((1, self.n_features_in_), dtype), path)

    def _input_scale(self) -> tuple[Any, Any]:
        """The mean and the factor with which the model scales its columns."""
        scaler = self._state().get("input_scaler")
        return (0, 1) if scaler is None else (scaler.mean.numpy(), scaler.factor.numpy())

    def _fitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_") and not name.startswith("_")}

    def _describe(self, encoder: Encoder, prefix: str) -> dict[str, Any]:
        kind = type(self)
        if ESTIMATORS.get(kind.__name__) is not kind:
            raise TypeError(
                f"model files hold the estimators of graphdl.models, not {kind.__name__}; use pickle instead"
            )
        parts = {"arguments": self.get_params(deep=False)}
        if self.__sklearn_is_fitted__():
            state = {name: w.numpy() for name, w in self._variables().items()}
            parts |= {"built_with": self._built_with, "attributes": self._fitted_attributes(), "state": state}
        return {"class": kind.__name__} | {
            part: {name: encoder.encode(value, f"{prefix}{part}/{name}") for name, value in values.items()}
            for part, values in parts.items()
        }


class FeatureNamesOut:
    """For a transformer that makes `_n_outputs()` new columns."""

    def get_feature_names_out(self: Any, input_features: Any = None) -> np.ndarray:
        """The names of the columns of `transform`: the class's name in lower case, and a number."""
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # it checks them
        return np.array([f"{type(self).__name__.lower()}{i}" for i in range(self._n_outputs())], object)


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """The estimator that `model.save(path)` wrote, with `device` in place of its own. No code from the file is run.

    Examples
    --------
    >>> from graphdl.models import LinearClassifier, load
    >>> LinearClassifier().fit([[0], [1]], ["no", "yes"]).save("model.safetensors")
    >>> load("model.safetensors").predict([[1]]).tolist()
    ['yes']
    """
    header, arrays = gd.checkpoint.read(path, FILE_KIND)
    rebuild = functools.partial(_rebuild, device=device)
    with gd.device(device):
        pass  # a bad argument is not the file's fault
    try:
        return rebuild(header, Decoder(arrays, rebuild))
    except gd.DeviceError as error:
        error.add_note(f"This model was saved with that device; load({os.fspath(path)!r}, device='cpu') opens it here")
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {os.fspath(path)}: {cause}; it is damaged, or from a newer graphdl") from error


def _rebuild(description: dict[str, Any], decoder: Decoder, device: str | None) -> Estimator:
    def part(key: str) -> dict[str, Any]:
        return {name: decoder.decode(value) for name, value in description[key].items()}

    if (kind := ESTIMATORS.get(description["class"])) is None:
        raise ValueError(f"there is no estimator called {description['class']!r}")
    arguments = part("arguments")
    if device is not None and "device" in arguments:
        arguments["device"] = device
    if "state" not in description:
        return kind(**arguments)
    model = kind(**arguments | part("built_with"))
    model.__dict__.update(part("attributes"))
    model._built_with = model._structure_now()
    with gd.device(arguments.get("device")):
        model._build_from(part("state"))
    return model.set_params(**arguments)
