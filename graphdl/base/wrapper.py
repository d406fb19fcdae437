"""Wrapper: what a transform makes of a function or a module."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any


class Wrapper:
    """Unlike a closure it can be copied and pickled, and a module that holds it finds the weights of its `function`.

    `settings` are the other arguments of the subclass's constructor.
    """

    def __init__(self, function: Callable[..., Any], *settings: Any) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.function, self._settings = function, settings

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(getattr(self, "__module__", ""))
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return type(self), (self.function, *self._settings)
