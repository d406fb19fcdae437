"""Drift, as river's ADWIN finds it in a model's own errors.

A step only writes its error into a ring. The detector catches up when it is asked, so a stream that never asks pays
nothing for it, and a model file needs to hold only the ring.
"""

from typing import Any

import numpy as np


class DriftWatch:
    def __init__(self) -> None:
        self._detector: Any = None
        self._read = self._alarm = 0

    def last_alarm(self, errors: np.ndarray, events: int) -> int:
        """How many events had been learned when the error was last found to have risen; 0 if it never was."""
        if self._detector is None:
            from river.drift import ADWIN

            self._detector = ADWIN()
        for event in range(max(self._read, events - len(errors)), events):
            if (error := errors.item(event % len(errors))) >= 0:
                before = self._detector.estimation
                self._detector.update(error)
                if self._detector.drift_detected and self._detector.estimation > before:
                    self._alarm = event + 1
        self._read = events
        return self._alarm
