"""Whole random programs give the same results, derivatives and state eagerly and on every backend."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, note

import graphdl as gd
from support.agreement import check, tracked_outcome
from support.random_programs import Program, programs
from support.rounding import Bounds, assert_within


@pytest.mark.parametrize("order", [0, 1, 2])
def test_compiled_equals_eager(order):
    @given(programs([order]))
    def agrees(program):
        note(repr(program))
        check(program)

    agrees()


def test_the_rounding_bounds_leave_little_of_any_op_unchecked():
    shares = defaultdict(list)
    for seed in range(40):
        _, bounds = tracked_outcome(Program(seed, list(range(8)), seed % 3))
        for name, x in bounds.results:
            if x.size:
                shares[name].append(np.mean(bounds.radius(x) <= 1e-3 * np.nan_to_num(np.abs(x.astype(float)))))
    means = {name: np.mean(found) for name, found in shares.items()}
    assert np.mean(list(means.values())) > 0.8
    assert not {name: mean for name, mean in means.items() if mean < 0.5}


def test_only_an_infinity_passes_at_a_pole():
    with Bounds().tracking() as bounds, gd.no_compile():
        expected = (gd.ones(2) / gd.zeros(2))[::-1]._value
    assert_within(np.array([np.inf, -np.inf], expected.dtype), expected, bounds.radius(expected), "1 / 0")
    for wrong in (7.0, np.nan):
        with pytest.raises(AssertionError, match="more than rounding"):
            assert_within(np.full_like(expected, wrong), expected, bounds.radius(expected), "1 / 0")


def test_the_bound_of_a_sum_covers_terms_that_cancelled_exactly():
    a, b, c = (gd.tensor([x]) for x in (1.0, -1.0, 0.01))
    with Bounds().tracking() as bounds, gd.no_compile():
        expected = (a + b + c)._value
    assert_within((a + c + b).numpy(), expected, bounds.radius(expected), "another order")
