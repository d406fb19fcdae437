"""Errors that point at the user's line."""

import os
import sys
from types import FrameType
from typing import TypeVar

_ENGINE_FOLDER = os.path.dirname(__file__) + os.sep
E = TypeVar("E", bound=BaseException)


class TraceError(TypeError):
    """The code did something that a static graph cannot express."""


class GradientError(RuntimeError):
    """A gradient was refused because it could not be right."""


def user_line() -> str:
    """`file:line` of the innermost caller outside the engine."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_ENGINE_FOLDER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def located(kind: type[E], message: str, source: str | None = None) -> E:
    """An exception whose message ends with the user's line."""
    return kind(f"{message}\n  at {source or user_line()}")


def out_of_range(index: int, size: int, what: str) -> str:
    """The message of a failed range check, the same on every backend."""
    return f"{what} {index} is out of range for size {size}"
