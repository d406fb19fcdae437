"""`device=` for every estimator: its public methods run inside `gd.device`, so that a family need not think of it.

Those that take `X` also map themselves over a Dask collection, or refuse one.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

import graphdl as gd

from .shards import is_dask
from .validation import refuse_dask

_CONDITIONAL = type(available_if(bool)(print))
_STARTS_ANEW = "fit", "fit_transform"
_ROW_BY_ROW = {
    *("predict", "predict_proba", "predict_log_proba", "predict_click_rate", "decision_function"),
    *("transform", "reconstruct", "score_samples", "free_energy"),
}


def run_on_device(kind: type) -> None:
    """Wrap the public methods and properties that the class `kind` itself defines."""
    for name, member in list(vars(kind).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            setattr(kind, name, _wrapped(member))
        elif isinstance(member, property) and member.fget:
            setattr(kind, name, member.getter(_when_fitted(member.fget)))
        elif isinstance(member, _CONDITIONAL):
            setattr(kind, name, _Conditional(member, kind))


class _Conditional:
    """A method under scikit-learn's `available_if`, which still decides whether a model has it."""

    def __init__(self, member: Any, kind: type) -> None:
        self._member, self._method = member, _wrapped(member.__get__(None, kind))

    def __get__(self, model: Any, kind: type | None = None) -> Any:
        self._member.__get__(model, kind)
        return self._method if model is None else types.MethodType(self._method, model)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """With `device=None`, a fit takes the default device, and the model then stays there."""
    fits = method.__name__ in _STARTS_ANEW

    @functools.wraps(method)
    def on_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        default = gd.default_device()
        wanted, home = self.__dict__.get("device"), self.__dict__.get("_device", default)
        if home == default and wanted in (None, default):
            return method(self, *args, **kwargs)
        with gd.device(home if wanted is None and not fits else wanted):
            self._follow_device()
            result = method(self, *args, **kwargs)
            return _items_on(gd.default_device(), result) if inspect.isgenerator(result) else result

    return _with_dask(on_device) if list(inspect.signature(method).parameters)[1:2] == ["X"] else on_device


def _with_dask(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def with_dask(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dask(X := args[0] if args else kwargs.get("X")):
            if not self._takes_dask:
                refuse_dask(self, X)
            if method.__name__ in _ROW_BY_ROW:
                from .cluster import map_lazily

                check_is_fitted(self)
                kwargs.pop("X", None)
                # The copy holds on to this fit, whatever happens to the estimator before the result is computed.
                return map_lazily(functools.partial(_call, copy.deepcopy(self), method.__name__, args[1:], kwargs), X)
        return method(self, *args, **kwargs)

    return with_dask


def _call(model: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], X: Any) -> Any:
    return getattr(model, name)(X, *args, **kwargs)


def _when_fitted(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`hasattr` must work on an unfitted model whose device is not there."""
    wrapped = _wrapped(getter)
    return functools.wraps(getter)(lambda self: (wrapped if "_device" in vars(self) else getter)(self))


def _items_on(device: str, items: Iterator[Any]) -> Iterator[Any]:
    while True:
        with gd.device(device):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
