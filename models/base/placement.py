"""`device=` for every estimator: its public methods run inside `gd.device`, so that a family need not think of it.

Those that take `X` also map themselves over a Dask collection, or refuse one.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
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
            setattr(kind, name, _conditional(member, kind))


def _conditional(member: Any, kind: type) -> Any:
    """For a method under scikit-learn's `available_if`, which still decides whether a model has it."""
    return available_if(lambda model: member.__get__(model, kind))(_wrapped(member.__get__(None, kind)))


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """With `device=None`, a fit takes the default device, and the model then stays there."""
    fits = method.__name__ in _STARTS_ANEW
    takes_rows = list(inspect.signature(method).parameters)[1:2] == ["X"]

    @functools.wraps(method)
    def on_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_rows and is_dask(X := args[0] if args else kwargs.get("X")):
            if not self._takes_dask:
                refuse_dask(self, X)
            if method.__name__ in _ROW_BY_ROW:
                kwargs.pop("X", None)
                return _lazily(self, method.__name__, X, *args[1:], **kwargs)
        default = gd.default_device()
        wanted, home = self.__dict__.get("device"), self.__dict__.get("_device", default)
        if home == default and wanted in (None, default):
            return method(self, *args, **kwargs)
        with gd.device(home if wanted is None and not fits else wanted):
            self._follow_device()
            result, next_on_device = method(self, *args, **kwargs), gd.device(gd.default_device())(next)
            return map(next_on_device, itertools.repeat(result)) if inspect.isgenerator(result) else result

    return on_device


def _lazily(model: Any, name: str, X: Any, /, *args: Any, **kwargs: Any) -> Any:
    from .cluster import map_lazily

    check_is_fitted(model)
    model = copy.deepcopy(model)  # it holds on to this fit, whatever happens before the result is computed
    return map_lazily(lambda rows: getattr(model, name)(rows, *args, **kwargs), X)


def _when_fitted(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`hasattr` must work on an unfitted model whose device is not there."""
    wrapped = _wrapped(getter)
    return functools.wraps(getter)(lambda self: (wrapped if "_device" in vars(self) else getter)(self))
