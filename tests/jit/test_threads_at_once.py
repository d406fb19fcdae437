"""Calls are held in the middle by a sort, which every CPU backend leaves to a NumPy kernel that these tests replace."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim, turns
from graphdl.backends.numpy.kernels import KERNELS
from graphdl.state import clock

PATIENCE = 60  # seconds, which only a failing test waits
X = np.array([2.0, 0.0, 1.0], "float32")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@pytest.fixture
def midway(monkeypatch):
    """Makes every sort call a function first."""
    sort = KERNELS["argsort"]
    return lambda action: monkeypatch.setitem(KERNELS, "argsort", lambda x, axis: (action(), sort(x, axis))[1])


@pytest.fixture
def hold(pool, midway):
    """Starts a call, and gives a function that lets it go on from its sort."""
    arrived, may_go = threading.Event(), threading.Event()

    def start(call, *args):
        midway(lambda: arrived.is_set() or (arrived.set(), may_go.wait(PATIENCE)))
        future = pool.submit(call, *args)
        assert arrived.wait(PATIENCE)
        return lambda: (may_go.set(), future.result(PATIENCE))[1]

    yield start
    may_go.set()


def until_waiting(count):
    deadline = time.monotonic() + PATIENCE
    while len(turns._waiting) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def training(backend, seed, updates=True):
    generator = gd.random.Generator(seed)
    net = nn.Sequential(nn.Linear(3, 3, generator=generator), nn.Dropout(0.2, generator=generator))
    opt = optim.Adam(net.parameters())

    def step(x):
        loss = gd.sort(net(x))[-1]
        loss.backward()
        if updates:
            opt.step()
        return loss.detach()

    return gd.compile(step, backend=backend)


def counter(backend):
    w = gd.Variable(np.zeros(3, "float32"), trainable=False)
    return w, gd.compile(lambda x: w.assign(w + gd.sort(x)) + 0, backend=backend)


@pytest.mark.parametrize("form", ["call", "scan", "leaving gradients"])
def test_different_models_are_under_way_together(pool, midway, backend, form):
    def train(seed):
        step = training(backend, seed, updates=form != "leaving gradients")
        return step.scan(np.stack([X, X])).tolist() if form == "scan" else [step(X).item(), step(X).item()]

    alone = [train(0), train(1)]
    midway(threading.Barrier(2, timeout=PATIENCE).wait)
    assert list(pool.map(train, [0, 1])) == alone


def test_calls_that_only_read_one_model_are_under_way_together(pool, midway, backend):
    w = gd.Variable(X, trainable=False)
    predict = gd.compile(lambda x: gd.sort(w * x), backend=backend)
    predict(X)
    midway(threading.Barrier(2, timeout=PATIENCE).wait)
    assert [y.tolist() for y in pool.map(predict, [X, -X])] == [[0, 1, 4], [-4, -1, 0]]


def test_users_of_a_variable_go_in_order_and_hold_nobody_else_up(pool, hold, backend):
    w, add = counter(backend)
    finish = hold(add, X)
    later = []
    for action in (lambda: (w + 0).tolist(), lambda: add(X).tolist(), w.tolist):
        later.append(pool.submit(action))
        until_waiting(len(later))
    assert np.isfinite(training(backend, 0)(X).item())  # built, traced and run meanwhile
    assert not any(future.done() for future in later)
    finish()
    assert [future.result(PATIENCE) for future in later] == [[0, 1, 2], [0, 2, 4], [0, 2, 4]]


@pytest.mark.parametrize("how", ["assign", "optimiser", "lock"])
def test_an_eager_write_waits_for_a_call_that_reads(pool, hold, backend, how):
    w = gd.Variable(np.float32(1))
    opt, w.grad = optim.SGD([w], lr=1.0), gd.tensor(np.float32(-4))

    def as_another_backend():
        with clock.lock:
            w.buffer(True)[...] = 5

    finish = hold(gd.no_grad()(gd.compile(lambda x: gd.sort(x) * w, backend=backend)), X)
    write = pool.submit({"assign": lambda: w.assign(5), "optimiser": opt.step, "lock": as_another_backend}[how])
    until_waiting(1)
    assert finish().tolist() == [0, 1, 2]
    write.result(PATIENCE)
    assert w.item() == 5


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_ctrl_c_ends_the_wait_and_changes_nothing(pool, hold, backend):
    w, add = counter(backend)
    finish = hold(add, X)
    pool.submit(lambda: (until_waiting(1), signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        add(X)
    finish()
    assert w.tolist() == [0, 1, 2] and not turns.running and not turns._waiting


def test_calls_that_each_reach_for_the_others_variable_do_not_deadlock(pool, midway, backend):
    """As a signal handler or a finaliser may do."""
    (first, add_first), (second, add_second) = counter(backend), counter(backend)
    both = threading.Barrier(2, timeout=PATIENCE)
    midway(lambda: (both.wait(), first.numpy(), second.numpy()))
    for future in [pool.submit(add_first, X), pool.submit(add_second, X)]:
        assert future.result(PATIENCE).tolist() == [0, 1, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_calls_and_its_child_inherits_no_turn(pool, hold):
    w, add = counter("numpy")
    finish = hold(add, X)
    # Not in the pool, whose own lock is held during a fork.
    threading.Thread(target=lambda: (until_waiting(1), finish())).start()
    if not (child := os.fork()):
        os._exit(0 if add(X).tolist() == [0, 2, 4] else 1)
    assert os.waitpid(child, 0)[1] == 0 and w.tolist() == [0, 1, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_that_waits_for_a_turn_holds_no_lock_that_the_turn_needs():
    from graphdl.backends.llvm.runtime import _lock

    started, got_it = threading.Event(), []

    def during_the_turn():
        started.set()
        until_waiting(1)
        got_it.append(_lock.acquire(timeout=PATIENCE))
        _lock.release()

    threading.Thread(target=turns.in_turn, args=(turns.EVERYTHING, during_the_turn)).start()
    started.wait(PATIENCE)
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and got_it == [True]


def test_overlapping_calls_lose_no_update_and_repeat_no_draw(pool, backend):
    ring = [gd.Variable(np.zeros(2000), trainable=False) for _ in range(4)]

    def work(i):
        @gd.compile(backend=backend)
        def move():
            ring[i].assign(ring[i] - i)
            ring[i - 1].assign(ring[i - 1] + i)
            return gd.random.uniform(dtype="float64")

        total, draws = gd.compile(lambda: sum(ring), backend=backend), []
        for _ in range(50):
            draws += [move().item(), gd.random.uniform(dtype="float64").item()]
            assert not total().any() and np.ptp(ring[i].detach().numpy()) == 0
        return draws

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        draws = [x for found in pool.map(work, range(4)) for x in found]
    finally:
        sys.setswitchinterval(interval)
    assert len(set(draws)) == 400
    assert [w.numpy()[0] for w in ring] == [50, 50, 50, -150]
