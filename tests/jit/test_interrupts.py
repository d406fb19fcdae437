"""Signals are heard inside compiled loops, and leave no state changed, no mode switched and no lock held."""

import contextlib
import os
import signal

import numpy as np
import pytest

import graphdl as gd
from graphdl import turns
from graphdl.base.source import backward_pass, phase
from graphdl.core import modes
from graphdl.state import clock

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
ENDLESS = 2**61


@contextlib.contextmanager
def alarm(handler, seconds):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextlib.contextmanager
def ctrl_c_soon():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught, alarm(lambda *_: os.kill(os.getpid(), signal.SIGINT), 0.1):
            yield caught
    finally:
        signal.signal(signal.SIGINT, previous)


def repeat(action, n):
    return gd.scan(lambda c, _: (action(c), None), gd.ones(()), length=n)[0]


LOOPS = {
    "plain": lambda n: repeat(gd.cos, n),
    "inner": lambda n: repeat(lambda c: c + repeat(gd.cos, n), 2),
    "outer": lambda n: repeat(lambda c: c + repeat(gd.cos, gd.astype(c > 0, "int64")), n),
    "while": lambda n: gd.while_loop(lambda c: c < n, lambda c: gd.cond(c > 1, lambda: c + 0, lambda: c + 1), 0),
    "in a branch": lambda n: gd.cond(n > 0, lambda: repeat(gd.cos, n), lambda: gd.ones(())),
    "library": lambda n: repeat(lambda c: gd.sort(gd.stack([c, gd.cos(c)]))[0], n),
}


@pytest.mark.cuda_host
@pytest.mark.parametrize("name", LOOPS)
def test_ctrl_c_ends_an_endless_loop_and_changes_nothing(backend, name):
    before, inside, after = counts = [gd.Variable(np.zeros(3), trainable=False) for _ in range(3)]

    def step(n):
        before.assign(before + 1)
        repeat(lambda c: c + inside.assign(inside + 1)[0], 1)
        result = LOOPS[name](n)
        after.assign(after + 1)
        return result

    step = gd.compile(step, backend=backend)
    first = step(np.array(2)).item()
    with ctrl_c_soon():
        step(np.array(ENDLESS))
    assert [w.tolist() for w in counts] == [[1, 1, 1]] * 3
    with ctrl_c_soon() as caught:
        step.scan(np.array([1, 2, ENDLESS, 1]))
    assert caught.value.completed_steps == 2
    assert [w.tolist() for w in counts] == [[3, 3, 3]] * 3
    assert step(np.array(2)).item() == first


def test_a_handler_that_returns_lets_the_loop_finish_and_keeps_what_it_read():
    w, seen = gd.Variable(np.zeros(3), trainable=False), []
    step = gd.compile(lambda n: w.assign(w + repeat(lambda c: c + 1, n)), backend="llvm")
    step(np.array(0))
    with alarm(lambda *_: seen.append(w.detach()), 0.005):
        step(np.array(10**7))
    assert w.tolist() == [10**7 + 2] * 3
    assert seen[0].tolist() == [1, 1, 1]


def one_turn():
    """With a wider one inside it."""
    return turns.in_turn(turns.reading(np), turns.in_turn, turns.EVERYTHING, contextlib.nullcontext)


@pytest.mark.parametrize(
    "block",
    [gd.no_grad, gd.stop_at_non_finite, backward_pass, lambda: clock.lock, one_turn],
    ids=["no_grad", "watching", "backward", "lock", "turn"],
)
def test_an_interrupt_at_any_moment_undoes_a_block(block):
    def enter_and_leave():
        with block():
            pass

    def interrupt(*_):
        raise KeyboardInterrupt

    before = dict(vars(modes))
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for i in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + 1e-6 * (i % 20))
                for _ in range(10**5):
                    enter_and_leave()
            except KeyboardInterrupt:  # while it lives, it keeps the frames that it passed from being cleaned up
                assert vars(modes) == before
                assert not phase.backward
                assert not turns.running and not turns._waiting
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_block_decorates_functions_that_call_themselves_and_is_entered_once():
    @gd.no_grad()
    def recording_at_each_depth(n):
        return [*recording_at_each_depth(n - 1), modes.recording] if n else []

    assert recording_at_each_depth(2) == [False, False]
    block = gd.no_grad()
    with pytest.raises(RuntimeError, match="entered before"), block, block:
        pass
    assert modes.recording
