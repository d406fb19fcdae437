"""Errors and warnings that point at the user's line."""

import warnings
from typing import TypeVar

from .display import is_being_shown
from .source import phase, user_frame, user_line

E = TypeVar("E", bound=BaseException)


class TraceError(TypeError):
    """Traced code did something that a static graph cannot express, such as an `if` on a tensor that has no data."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Code that catches this takes a path that it would not take with data, so the trace must hear of it.
        if phase.refusals is not None and not is_being_shown(user_frame()[0]):
            phase.refusals.append(self)


class GradientError(RuntimeError):
    """A gradient was refused because it could not be right."""


class DeviceError(RuntimeError):
    """A device is not available, or an operation got tensors that are on different devices."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the user's line."""
    _, depth = user_frame()
    warnings.warn(message, category, stacklevel=depth + 1)


def located(kind: type[E], message: str, source: str | None = None) -> E:
    """An exception whose message ends with the user's line."""
    return kind(f"{message}\n  at {source or user_line()}")


def out_of_range(index: int, size: int, what: str) -> str:
    """The message of a failed range check, the same on every backend."""
    return f"{what} {index} is out of range for size {size}"
