import numpy as np
import pytest

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.cuda_host


@pytest.mark.parametrize("bad", [0, 17, 99])
def test_one_false_element_raises_the_message_at_the_users_line(run, bad):
    def f(x):
        gd.check(x > 0, 'not {positive}: "100%"')
        return x * 2

    f, x = run(f), np.ones(100)
    assert f(x).tolist() == [2] * 100
    x[bad] = np.nan
    with pytest.raises(ValueError, match=r'^not \{positive\}: "100%"\n  at .*test_checks.py:\d+$'):
        f(x)


def test_numbers_are_true_unless_zero_and_nothing_is_true(run):
    check = run(lambda x: gd.check(x, "zero"))
    assert check(np.array([0.5, -2])) is None and check(np.zeros(0)) is None
    with pytest.raises(ValueError, match="zero"):
        check(np.array([1, 0]))


def test_a_check_after_an_assignment_still_comes_first(backend):
    w = gd.Variable(np.zeros(3))

    @gd.compile(backend=backend)
    def step(x):
        w.assign(w + x)
        gd.check(w < 2, "too large")

    step(np.ones(3))
    with pytest.raises(ValueError, match="too large"):
        step(np.ones(3))
    assert w.tolist() == [1, 1, 1]


def test_a_check_in_a_loop_sees_only_the_steps_taken(run):
    def cell(total, x):
        gd.check(x < 2, "too large")
        return total + x, None

    total = run(lambda xs, n: gd.scan(cell, 0.0, xs, n)[0])
    assert total(np.arange(4.0), np.int64(2)).item() == 1
    with pytest.raises(ValueError, match="too large"):
        total(np.arange(4.0), np.int64(3))


def test_a_graph_runs_the_checks_on_its_own_placeholders(backend):
    p, q = gd.placeholder(2), gd.placeholder(2)
    gd.check(p > 0, "p is positive")
    gd.check(p < q, "p is below q")
    double = gd.Graph([p], [p * 2]).compile(backend)
    assert double([1, 2])[0].tolist() == [2, 4]
    with pytest.raises(ValueError, match="p is positive"):
        double([1, -2])
    with pytest.raises(ValueError, match="p is below q"):
        gd.Graph([p, q], [p + q]).compile(backend)([1, 2], [2, 2])


@pytest.mark.parametrize("p", [1.5, -0.1, float("nan")])
def test_a_bad_probability_is_a_value_error_in_every_mode(run, p):
    with pytest.raises(ValueError, match=r"probability of dropping, and must lie in \[0, 1\]"):
        run(nn.dropout)(np.ones(3), p)
