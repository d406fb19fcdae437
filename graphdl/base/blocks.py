"""Context managers that always undo what they did, wherever Ctrl-C strikes.

Python runs signal handlers when a Python function starts, when a call of a C function ends, and when a loop jumps
back. So none of those may come between the change and the block, or between the block and the undoing.
"""

from __future__ import annotations

import _thread
import functools
import gc
import inspect
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Changed(io.IOBase):
    """A block, or a decorated function, in which some instance attributes of `target` have other values.

    It is no file. The base class is there for its `__exit__`, which is written in C and only calls `self.close()`.
    """

    closed = True  # or the base class would call `close` again when the object is freed

    def __init__(self, target: object, changes: dict[str, Any]) -> None:
        self._target, self._changes, self._entered = target, changes, False

    def __enter__(self) -> Any:
        if self._entered:
            raise RuntimeError("this block has been entered before; make a new one for each `with`")
        self._entered = True
        attributes, before = vars(self._target), {}
        for name in self._changes:
            before[name] = attributes[name]
        self.close = functools.partial(attributes.update, before)  # type: ignore[method-assign]
        attributes |= self._changes  # an operator, since a signal could follow a call of `update`

    def __call__(self, function: Function) -> Function:
        target, changes = self._target, self._changes
        pausing = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_one(function) for is_one in pausing):
            raise TypeError("as a decorator this would end before a generator or coroutine starts; use `with` inside")

        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with Changed(target, changes):
                return function(*args, **kwargs)

        return cast(Function, decorated)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Most objects of a compilation die with it. Collecting meanwhile only ages them, which brings full collections."""
    collects = gc.isenabled()
    try:
        if collects:  # else another thread may be about to enable it again
            gc.disable()
        yield
    finally:
        if collects:
            gc.enable()


if sys.version_info >= (3, 14):

    class _Lock(_thread.RLock):
        """Python 3.14 runs signal handlers after an `__enter__` that is written in C (CPython issue 148874)."""

        _acquired = property(_thread.RLock.acquire)  # none runs after the reading of an attribute

        def __enter__(self) -> bool:
            return self._acquired

else:
    _Lock = _thread.RLock


def new_lock() -> threading.RLock:
    """A re-entrant lock that a `with` statement never leaves held."""
    return _Lock()
