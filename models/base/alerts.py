"""Warnings that point at the user's line, by whichever methods and pipelines it led here."""

import inspect
import warnings

_LIBRARIES = "graphdl.", "sklearn.", "joblib."


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
