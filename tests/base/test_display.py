"""These rest on Python's bytecode, and fail if a new version changes it."""

import logging
import math
import sys

from graphdl.base.display import is_being_shown, is_percent_formatting


class Probe:
    def __init__(self):
        self.answers = []

    def __float__(self):
        self.answers.append((is_being_shown(sys._getframe(1)), is_percent_formatting(sys._getframe(1))))
        return 1.0


def test_showing_is_told_from_computing():
    x, log = Probe(), logging.getLogger("display")
    for _ in range(20):  # Python specialises the instructions of a loop
        x.answers.clear()
        print(1, float(x))
        log.debug(f"{float(x)}")
        text = "%f" % x  # noqa: UP031
        print(text), math.log(float(x))
        assert x.answers == [(True, False), (True, False), (False, True), (False, False)]
