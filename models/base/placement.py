"""`device=` for every estimator: its public methods run inside `gd.device`, so that a family need not think of it."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import graphdl as gd


def run_on_device(kind: type) -> None:
    """Wrap the public methods and properties that the class `kind` itself defines."""
    for name, member in list(vars(kind).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            setattr(kind, name, _wrapped(member))
        elif isinstance(member, property) and member.fget:
            setattr(kind, name, member.getter(_when_fitted(member.fget)))
        elif inspect.isfunction(getattr(member, "fn", None)):  # scikit-learn's available_if
            member = copy.copy(member)
            member.fn = _wrapped(member.fn)
            setattr(kind, name, member)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """With `device=None`, a fit takes the default device, and the model then stays there."""
    fits = method.__name__.startswith("fit")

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

    return on_device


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
