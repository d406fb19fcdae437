"""Which line of the user's program is running."""

import sys
import threading
from types import FrameType
from typing import Any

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
