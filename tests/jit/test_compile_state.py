"""A compiled call reads and leaves the same state as the eager one, and no value changes behind the caller's back."""

import collections
import copy
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl import nn, optim

pytestmark = pytest.mark.cuda_host


def test_float_arguments_are_read_at_run_time(backend):
    f = gd.compile(lambda x, s, *, t=0.0: x * s + t, backend=backend)
    assert [f(np.ones(()), float(s), t=s / 2).item() for s in range(1, 6)] == [1.5, 3, 4.5, 6, 7.5]
    assert f.compilations == 1


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x * s,
        lambda x, s: x * (1 - s**2 / 3),
        lambda x, s: x * -abs(s),
        lambda x, s: x * gd.exp(s),
        lambda x, s: x * (s > 0),
        lambda x, s: x * ((s > 0) * s),
        lambda x, s: gd.where(x > 0, x, s),
        lambda x, s: gd.clip(x, -s, s),
        lambda x, s: gd.full_like(x, s),
        lambda x, s: gd.stack([s, s]),
        lambda x, s: gd.random.bernoulli(s, 2) * 0,
        lambda x, s: gd.random.normal(2, scale=s) * 0,
        lambda x, s: gd.grad(lambda y: (y * s).sum())(x * 1.0),
    ],
)
def test_float_arguments_promote_as_python_floats(f, dtype):
    x = gd.tensor([1, 0], dtype)
    assert_allclose(gd.compile(f, backend="numpy")(x, 0.3).numpy(), f(x, 0.3).numpy(), rtol=1e-6, strict=True)


@pytest.mark.filterwarnings("ignore::graphdl.RetraceWarning")
@pytest.mark.parametrize("static", ["s", 1, ["s"]])
def test_static_arguments_key_the_cache(static):
    f = gd.compile(lambda x, s: x if s > 0 else gd.divide(x, s), backend="numpy", static=static)
    values = [1.0, -2.0, 0.0, -0.0, np.float32(-4), np.array(-8.0), gd.tensor(-0.5)]
    for _ in range(2):
        assert [f(1.0, s).item() for s in values] == [1, -0.5, np.inf, -np.inf, -0.25, -0.125, -2]
    assert f.compilations == len(values)
    assert f(1.0, s=-2.0).item() == -0.5
    assert np.isnan(f(1.0, float("nan")).item() + f(1.0, float("nan")).item())
    assert f.compilations == len(values) + 2


def test_plain_arguments_are_told_apart_by_type():
    f = gd.compile(lambda x, k: x * k, backend="numpy")
    assert [f(np.ones(1, bool), k).dtype for k in (True, 1, 1.0)] == [bool, np.int64, np.float64]


def test_arguments_and_results_in_containers(run):
    Pair = collections.namedtuple("Pair", "a b")
    f = run(lambda d, *, p: {"sum": gd.add(d["x"], p.a[0]), "rest": [None, "text", 3, Pair(gd.asarray(p.b), ())]})
    for k in (1, 2):
        out = f({"x": np.full(2, k)}, p=Pair([gd.tensor([1, 2])], np.float32(k)))
        assert out["sum"].tolist() == [k + 1, k + 2]
        assert out["rest"][:3] == [None, "text", 3]
        assert out["rest"][3].a.item() == k


def test_keyword_order_does_not_mix_arguments_up(backend):
    f = gd.compile(lambda a, b: a - b, backend=backend)
    assert [f(a=3.0, b=1.0).item(), f(b=3.0, a=1.0).item(), f(3.0, b=1.0).item()] == [2, -2, 2]


def test_arrays_as_users_hold_them(backend):
    f = gd.compile(lambda x: x * 2, backend=backend)
    x = np.arange(12.0).reshape(3, 4)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(3, 4)
    for held in (np.asfortranarray(x), x.astype(">f8"), x.astype("f2"), np.repeat(x, 2, 1)[:, ::2], unaligned):
        assert_array_equal(f(held).numpy(), x * 2)


def test_the_mode_is_not_frozen(backend):
    net, x = nn.Dropout(0.5), np.ones(100, np.float32)
    f = gd.compile(net, backend=backend)
    for _ in range(2):
        net.train()
        assert set(f(x).tolist()) == {0, 2}
        net.eval()
        assert set(f(x).tolist()) == {1}
    assert f.compilations == 2


def test_draws_are_those_of_eager_mode(backend):
    own = gd.random.Generator(1)

    def draws(f):
        gd.random.seed(0)
        own.seed(1)
        return np.array([x.numpy() for _ in range(5) for x in f()] + [gd.random.uniform(100).numpy()])

    def f():
        gd.random.uniform(3)  # an unused draw advances the stream too
        return gd.random.uniform(100), gd.random.uniform(100), own.uniform(100)

    compiled = gd.compile(f, backend=backend)
    assert len(np.unique(draws(compiled), axis=0)) == 16
    assert_array_equal(draws(compiled), draws(f))
    assert compiled.compilations == 1


def test_a_schedule_does_not_recompile(backend):
    w = gd.Variable(0.0)
    opt = optim.SGD([w], lr=1)
    step = gd.compile(lambda: ((-w).backward(), opt.step()), backend=backend)
    for i in range(100):
        opt.lr = i + 1.0
        step()
    assert (w.item(), step.compilations) == (5050, 1)


@pytest.mark.parametrize("size", [(), (1,), (3,)])
def test_results_keep_their_values(run, size):
    w = gd.Variable(np.zeros(size))

    @run
    def step(x):
        before = w.detach()
        w.assign(w + x)
        return before, gd.asarray(w), gd.asarray(x)

    x, kept = np.zeros(size), []
    for _ in range(4):
        x += 1
        kept.append(step(x))
    assert [[y.numpy().max() for y in row] for row in kept] == [[0, 1, 1], [1, 3, 2], [3, 6, 3], [6, 10, 4]]


@pytest.mark.parametrize("size", [1, 3])
def test_snapshots_keep_their_values(run, size):
    w = gd.Variable(np.zeros((size, size)))
    step = run(lambda: w.assign(w + 1))
    reads = [gd.Tensor.detach, lambda w: w.T, lambda w: w[0], gd.Tensor.numpy, copy.deepcopy, gd.asarray, copy.copy]
    kept = []
    for read in reads:
        step()
        kept.append(read(w))
    step()
    assert [gd.max(x).item() for x in kept] == list(range(1, len(reads) + 1))


def test_variables_share_no_storage_with_what_they_were_given(run):
    given = np.ones(3)
    a, b, t = gd.Variable(given), gd.Variable(given), gd.tensor(given)
    run(lambda x: (a.assign(x), b.assign(a)))(given)
    given += 10
    run(lambda: a.assign(a + 1))()
    assert (a.tolist(), b.tolist()) == ([2] * 3, [1] * 3)
    b.assign(t)
    run(lambda: b.assign(b + 1))()
    b.numpy()[:] = 9
    assert (b.tolist(), t.tolist()) == ([2] * 3, [1] * 3)


def test_updates_that_read_each_other(run):
    a, b = gd.Variable(np.zeros(40)), gd.Variable(np.ones(40))
    w = gd.Variable(start := np.arange(400.0).reshape(20, 20))

    @run
    def step():
        old = a.detach()
        a.assign(b)
        b.assign(old)
        w.assign(w.T)

    for i in range(1, 4):
        step()
        assert (set(a.tolist()), set(b.tolist())) == ({i % 2}, {1 - i % 2})
        assert_array_equal(w.numpy(), start.T if i % 2 else start)


def test_one_variable_in_two_programs_and_as_an_argument(backend):
    w, other = gd.Variable(np.ones(3)), gd.Variable(np.ones(3))
    add = gd.compile(lambda v, x: v.assign(v + x), backend=backend)
    get = gd.compile(lambda: w.detach(), backend=backend)
    for i in range(3):
        add(w, w)
        add(other, 1.0)
        assert (get().tolist(), other.tolist()) == ([2 ** (i + 1)] * 3, [i + 2] * 3)


def test_editing_an_input_before_backward_changes_no_gradient(run):
    w, x = gd.Variable([1.0, 1.0]), np.array([1.0, 2.0])
    loss = run(lambda x: gd.sum(x * w * w))(x)
    x += 10
    gd.compile(lambda: w.assign(w * 5))()
    loss.backward()
    assert w.grad.tolist() == [2, 4]


def test_gradients_accumulate_across_eager_and_compiled_calls(run):
    w = gd.Variable([1.0, 2.0])
    opt = optim.SGD([w], lr=1)
    accumulate, update = run(lambda x: gd.sum(w * x).backward()), run(opt.step)
    for _ in range(2):
        w.assign([1.0, 2.0])
        accumulate(1.0)
        first = w.grad
        w[0].backward()
        accumulate(10.0)
        assert (first.tolist(), w.grad.tolist()) == ([1, 1], [12, 11])
        update()
        update()
        assert (w.tolist(), w.grad) == ([-11, -9], None)


def test_backward_inside_reaches_leaves_passed_in_or_captured(run):
    passed, captured = gd.tensor(2.0, requires_grad=True), gd.tensor(3.0, requires_grad=True)
    f = run(lambda x: (x * captured).backward())
    f(passed)
    f(passed)
    assert (passed.grad.item(), captured.grad.item()) == (6, 4)


def test_backward_inside_refuses_what_it_cannot_reach():
    w, leaf = gd.Variable(2.0), gd.tensor(2.0, requires_grad=True)
    f = gd.compile(lambda x: (x * w * leaf).backward())
    for x in (w * 2, gd.asarray(w), leaf):
        with pytest.raises(gd.GradientError):
            f(x)
    assert w.grad is leaf.grad is None


def lookup_step(backend):
    w, table = gd.Variable(np.zeros(2)), gd.tensor([1.0, 2.0, 4.0])

    def step(i):
        w.assign(w + 1 + 0 * gd.random.uniform(2))
        (w * w).sum().backward()
        return table[i]

    return w, gd.compile(step, backend=backend)


def test_a_failed_call_changes_no_state(backend):
    w, step = lookup_step(backend)
    step(np.array(0))
    counter = gd.random.default_generator.state.item()
    for bad, error in [(np.array(3), IndexError), (np.array(-4), IndexError), (3, IndexError), ("a", TypeError)]:
        with pytest.raises(error):
            step(bad)
        assert (w.tolist(), w.grad.tolist(), gd.random.default_generator.state.item()) == ([1, 1], [2, 2], counter)
    assert step(np.array(-1)).item() == 4
    assert w.tolist() == [2, 2]


def test_an_unused_bad_index_still_raises(run):
    with pytest.raises(IndexError):
        run(lambda x, i: (x[i], x)[1])(gd.ones(3), gd.tensor(3))


def test_a_failure_in_a_library_op_changes_no_state(backend):
    w = gd.Variable(0.0)
    step = gd.compile(lambda a: (w.assign(w + 1), gd.linalg.cholesky(a)), backend=backend)
    with pytest.raises(np.linalg.LinAlgError):
        step(-np.eye(2))
    assert w.item() == 0


def test_step_scan_equals_a_python_loop(backend):
    xs, results = np.random.default_rng(0).normal(size=(7, 5, 3)), []
    for scanned in (False, True):
        gd.random.seed(0)
        net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3))
        opt = optim.Adam(net.parameters())

        def step(batch, scale, power, net=net, opt=opt):
            loss = gd.mean(net(batch["x"]) ** power) * scale
            loss.backward()
            opt.step()
            return loss

        compiled = gd.compile(step, backend=backend)
        assert compiled.scan({"x": xs[:0]}, 0.5, 2).shape == (0,)
        losses = compiled.scan({"x": xs}, 0.5, 2) if scanned else gd.stack([step({"x": x}, 0.5, 2) for x in xs])
        results.append([losses.numpy(), *(w.numpy() for w in net.parameters())])
    for a, b in zip(*results):
        assert_allclose(a, b, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("leaves_gradients", [False, True])
def test_a_failed_scan_keeps_and_counts_its_completed_steps(backend, leaves_gradients):
    w, step = lookup_step(backend)
    if not leaves_gradients:
        step = gd.compile(lambda i, inner=step: (inner(i), setattr(w, "grad", None)), backend=backend)
    with pytest.raises(IndexError) as failure:
        step.scan(np.array([0, 1, 2, 3, 0]))
    assert failure.value.completed_steps == w.tolist()[0] == 3
    assert "3 of 5" in failure.value.__notes__[0]
    with pytest.raises(IndexError) as failure:
        step.scan(np.zeros(2))
    assert failure.value.completed_steps == 0


def test_an_interrupted_scan_counts_exactly(backend):
    counts = [gd.Variable(np.zeros(4096)) for _ in range(8)]
    step = gd.compile(lambda x: [None for w in counts if w.assign(w + x) is None], backend=backend)
    xs = np.ones(10_000_000, np.uint8)
    step(xs[0])

    def interrupt_once_running():
        while counts[0].numpy()[0] < 3:
            threading.Event().wait(0.001)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt_once_running)
    thread.start()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        step.scan(xs)
    thread.join()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert {x for w in counts for x in w.tolist()} == {1 + interrupt.value.completed_steps}
    assert interrupt.value.completed_steps < len(xs)


@pytest.fixture
def in_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield lambda work: list(pool.map(work, range(4)))
    sys.setswitchinterval(interval)


def test_threads_get_their_own_results(backend, in_threads):
    f = gd.compile(lambda x: gd.sum(x @ x), backend=backend)
    results = in_threads(lambda k: {f(np.full((20, 20), k + 0.0)).item() for _ in range(100)})
    assert results == [{8000 * k * k} for k in range(4)]


def test_threads_lose_no_update_draw_or_gradient(backend, in_threads):
    count, w = gd.Variable(np.zeros(50), trainable=False), gd.Variable(1.0)

    @gd.compile(backend=backend)
    def step():
        count.assign(count + 1)
        (w * 1).backward()
        return gd.random.uniform(dtype="float64")

    draws = in_threads(lambda k: [step().item() for _ in range(100)])
    assert len(set(np.ravel(draws))) == w.grad.item() == 400
    assert set(count.tolist()) == {400}


@pytest.mark.filterwarnings("ignore::graphdl.RetraceWarning")
def test_a_trace_and_no_grad_stay_in_their_thread():
    w, seen = gd.Variable(1.0), []

    @gd.compile
    def f(x):
        with gd.no_grad(), ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: w * 2).result())
        return x

    f(1.0)
    assert (seen[0].item(), seen[0].requires_grad) == (2, True)


class Counter(nn.Module):
    def __init__(self):
        self.total = gd.Variable(0.0, trainable=False)

    @gd.compile
    def add(self, x):
        self.total += x
        return self.total


def test_compiled_methods_keep_instances_apart():
    a, b = Counter(), Counter()
    assert [a.add(1.0).item(), b.add(10.0).item(), a.add(1.0).item()] == [1, 10, 2]
    assert b.add.scan(np.ones(2)).tolist() == [11, 12]
    assert set(a.add.graph(1.0).updates) == {a.total}
    for clone in (copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        assert (clone.add(5.0).item(), a.total.item()) == (7, 2)


def test_graph_runs_nothing_and_builds_no_program():
    w = gd.Variable(0.0)
    step = gd.compile(lambda x: w.assign(w + x))
    assert isinstance(step.graph(1.0), gd.Graph)
    assert (w.item(), step.compilations) == (0, 0)


def test_a_variable_made_inside_is_new_at_each_call(run):
    f = run(lambda x: gd.asarray((v := gd.Variable(1.0)).assign(v + x)))
    assert [f(1.0).item(), f(1.0).item()] == [2, 2]


def test_a_traced_value_cannot_outlive_its_call():
    state = {"h": gd.zeros(2)}

    @gd.compile
    def step(x):
        state["h"] = state["h"] + x
        return state["h"]

    step(np.ones(2))
    with pytest.raises(gd.TraceError, match="Variable"):
        step(np.ones(2))
