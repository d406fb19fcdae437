"""Which line of the user's program is running."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from .blocks import Changed

BACKWARD_MARK = " (backward pass)"
"""Ends the source of a node that a gradient rule made."""

# The product, and the libraries through which users call it: ufuncs, optimisers, pipelines and searches.
_NOT_THE_USERS = ("graphdl.", "numpy.", "scipy.", "sklearn.", "joblib.", "contextlib")


class _Phase(threading.local):
    def __init__(self) -> None:
        self.backward = False  # whether gradient rules are running

    refusals: Any = None  # while a trace is watched, the TraceErrors made so far, whether or not they were caught


phase = _Phase()


def backward_pass() -> Changed:
    return Changed(phase, {"backward": True})


_Function = TypeVar("_Function", bound=Callable[..., Any])


def unwatched(function: _Function) -> _Function:
    """Spare a function that never calls the user's code the hook that watches a trace, which slows it fourfold."""
    if sys.version_info >= (3, 12):  # there, each change of the hook has all running code instrumented again
        return function

    @functools.wraps(function)
    def without_hook(*args: Any, **kwargs: Any) -> Any:
        hook = sys.getprofile()
        if phase.refusals is None or not callable(hook):
            return function(*args, **kwargs)
        try:
            sys.setprofile(None)
            return function(*args, **kwargs)
        finally:
            sys.setprofile(hook)

    return cast(_Function, without_hook)


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's code, and how many frames it lies above the caller."""
    frame, depth = sys._getframe(1), 0
    while frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS) and frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    """`file:line` of the innermost frame of the user's code."""
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def node_source() -> str:
    """What a new node remembers of where it came from."""
    return user_line() + BACKWARD_MARK if phase.backward else user_line()
