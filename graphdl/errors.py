"""Errors that point at the user's line."""

import contextlib
import os
import sys
import warnings
from types import FrameType
from typing import TypeVar

import numpy as np

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep, contextlib.__file__)
BACKWARD_MARK = " (backward pass)"
"""Ends the source of a node that a gradient rule made."""

E = TypeVar("E", bound=BaseException)


class TraceError(TypeError):
    """The code did something that a static graph cannot express."""


class GradientError(RuntimeError):
    """A gradient was refused because it could not be right."""


class DeviceError(RuntimeError):
    """A device cannot be had, or tensors on different devices met."""


def _user_frame() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS) and frame.f_back:
        frame = frame.f_back
    return frame


def user_line() -> str:
    """`file:line` of the innermost caller outside the engine."""
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning at the user's line."""
    frame = _user_frame()
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))


def located(kind: type[E], message: str, source: str | None = None) -> E:
    """An exception whose message ends with the user's line."""
    return kind(f"{message}\n  at {source or user_line()}")


def out_of_range(index: int, size: int, what: str) -> str:
    """The message of a failed range check, the same on every backend."""
    return f"{what} {index} is out of range for size {size}"
