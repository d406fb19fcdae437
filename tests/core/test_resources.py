"""Deep graphs, long runs, forks and busy machines cost no more than they must."""

import gc
import os
import subprocess
import sys
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim
from graphdl.backends.llvm.engine import Engine
from graphdl.backends.llvm.program import NativeProgram
from graphdl.jit import cache

pytestmark = pytest.mark.filterwarnings("ignore::graphdl.RetraceWarning")


def test_a_deep_tape_is_walked_and_freed_without_recursion():
    y = x = gd.tensor(1.0, requires_grad=True)
    for _ in range(100_000):
        y = y + x
    y.backward()
    del y
    assert x.grad.item() == 100_001


def test_a_deep_graph_compiles_without_recursion(backend):
    def chain(x):
        y = x
        for _ in range(sys.getrecursionlimit() + 100):
            y = y + x
        return y

    assert gd.compile(gd.grad(chain), backend=backend)(1.0).item() == sys.getrecursionlimit() + 101


def growth(step, steps=1000):
    """The objects that stay allocated for each step, once Python's free lists are full. Cycles count."""
    gc.disable()
    try:
        counts = []
        for _ in range(2):
            for _ in range(steps):
                step()
            counts.append(sys.getallocatedblocks())
    finally:
        gc.enable()
    return (counts[1] - counts[0]) / steps


def test_training_steps_leave_nothing_behind(run):
    net = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.1))
    opt, x = optim.SGD(net.parameters(), lr=0.01, momentum=0.9), np.ones((2, 3), np.float32)

    @run
    def step(x):
        loss = gd.mean(net(x) ** 2)
        loss.backward()
        opt.step()
        return loss

    step(x)
    assert growth(lambda: step(x)) < 0.5


def test_adding_up_the_results_of_steps_keeps_no_tape():
    w, total = gd.Variable(1.0), [0]
    step = gd.compile(lambda: (w * w, w.assign(w + 1))[0])
    step()
    assert growth(lambda: total.append(total.pop() + step())) < 0.5


def test_an_eager_recurrence_on_plain_state_keeps_no_history():
    decay = gd.Variable(0.5, trainable=False)
    state = [decay * 1]
    assert growth(lambda: state.append(state.pop() * decay)) < 0.5


def alive(kind):
    gc.collect()
    return sum(isinstance(x, kind) for x in gc.get_objects())


def test_programs_and_machine_code_level_off(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_SIZE", 8)
    f, counts = gd.compile(lambda x: gd.sum(x * x)), []
    for lengths in (range(1, 50), range(50, 100)):
        assert [f(np.ones(n)).item() for n in lengths] == list(lengths)
        counts.append((alive(gd.backend.Program), alive(gd.Graph), alive(Engine)))
    assert all(later <= earlier for earlier, later in zip(*counts))


def test_the_cache_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_SIZE", 4)
    f = gd.compile(lambda x: x + 1, backend="numpy")
    for n in range(2, 20):
        f(np.ones(1))
        f(np.ones(n))
    assert f.compilations == 19


def test_hundreds_of_small_programs_stay_and_bring_no_warning():
    f = gd.compile(lambda x: x + 1, backend="numpy")
    with warnings.catch_warnings(action="error"):
        for n in [*range(300), *range(300)]:
            f(np.ones(n))
    assert f.compilations == 300


def test_programs_with_large_buffers_share_them_rather_than_be_traced_again(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 20 * 2**20)
    f, before = gd.compile(lambda x: (x.T @ (x @ x.T)).sum()), alive(NativeProgram)
    sizes = range(491, 525, 2)  # x @ x.T takes 2 MB, since an odd number of rows is not cut into parts
    tracemalloc.start()
    for n in [*sizes, *sizes]:
        assert f(np.ones((n, 2))).item() == 4 * n * n
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert f.compilations == alive(NativeProgram) - before == len(sizes) and held < 20 * 2**20


def test_programs_with_large_constants_make_room_sooner(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 20 * 2**20)
    f, before = gd.compile(lambda x: (x * np.arange(x.size)).sum()), alive(NativeProgram)
    for n in range(2**18, 2**18 + 17):  # the constant takes 2 MB
        f(np.ones(n))
    assert 8 <= alive(NativeProgram) - before <= 10


def test_a_dropped_function_lets_go_of_its_model_and_its_arguments(backend):
    net, x = nn.Linear(2, 2), np.ones((1, 2), np.float32)
    f = gd.compile(net, backend=backend)
    f(x).sum().backward()
    weight, argument = weakref.ref(net.weight), weakref.ref(x)
    del x
    assert argument() is None
    del f, net
    gc.collect()
    assert weight() is None


TRAINING = """
import os, signal, numpy as np, graphdl as gd
signal.alarm(240)
x = np.random.default_rng(0).normal(size=(256, 256)).astype("float32")
w = gd.Variable(x / 16)
step = gd.compile(lambda x: w.assign(gd.tanh(x @ w)).sum())
"""


def start(code):
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    return subprocess.Popen([sys.executable, "-c", TRAINING + code], stdout=subprocess.PIPE, env=environment)


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_compiles_threaded_kernels():
    code = """
step(x)
child = os.fork()
signal.alarm(240)
status = os.waitpid(child, 0)[1] if child else 0
print(step(x).item(), gd.compile(lambda x: gd.exp(x @ x / 99).sum())(x).item(), flush=True)
os._exit(status != 0)
"""
    results = output_of(start(code))
    assert len(results) == 4
    assert results[:2] == results[2:]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs alarm")
def test_four_processes_at_once_finish_with_equal_results():
    processes = [start("print(*[step(x).item() for _ in range(30)])") for _ in range(4)]
    first, *others = map(output_of, processes)
    assert len(first) == 30
    assert others == [first] * 3


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_subnormals_are_flushed_inside_native_calls_only(size):
    tiny = np.full(size, np.finfo(np.float32).tiny)
    halve = gd.compile(lambda x, i: x * 0.5 * x.at[i].set(1)[i])
    assert not halve(tiny, np.array(0)).numpy().any()
    assert not halve.scan(tiny[None], np.array([0])).numpy().any()
    with pytest.raises(IndexError):
        halve(tiny, np.array(size))
    assert (tiny * 0.5).view(np.uint32).all()


def test_decaying_adam_moments_never_turn_subnormal():
    w = gd.Variable(np.ones(4, np.float32))
    opt = optim.Adam([w])
    step = gd.compile(lambda g: (gd.sum(w * g).backward(), opt.step()))
    step(1.0)
    step.scan(np.zeros(2000, np.float32))
    assert not opt.param_groups[0].state[0].exp_avg.numpy().any()
