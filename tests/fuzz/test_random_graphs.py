"""Whole random programs give the same results, derivatives and state eagerly and on every backend."""

import numpy as np
import pytest
from hypothesis import given, note

from support.agreement import check, outcome
from support.random_programs import Program, programs
from support.rounding import Bounds


@pytest.mark.parametrize("order", [0, 1, 2])
def test_compiled_equals_eager(order):
    @given(programs([order]))
    def agrees(program):
        note(repr(program))
        check(program)

    agrees()


def test_the_rounding_bounds_leave_little_unchecked():
    shares = []
    for seed in range(30):
        with Bounds().tracking() as bounds:
            values = outcome(Program(seed, list(range(8)), seed % 3))
        for x in values:
            if x.size and x.dtype.kind == "f":
                shares.append(np.mean(bounds.radius(x) <= 1e-3 * np.nan_to_num(np.abs(x))))
    assert np.mean(shares) > 0.8
