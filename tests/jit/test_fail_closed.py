"""What no guard can vouch for runs define-by-run, with one warning. Ordinary steps stay compiled."""

import contextvars
import cProfile
import dataclasses
import datetime
import functools
import importlib
import itertools
import logging
import math
import numbers
import random
import sys
import sysconfig
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim

X = np.array([1.0, 2.0])
pytestmark = pytest.mark.filterwarnings("error::graphdl.RetraceWarning")


def results_and_warning(f, *args, calls=5):
    compiled = gd.compile(f, backend="numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [compiled(*args).tolist() for _ in range(calls)]
    (warning,) = caught
    assert (warning.category, warning.filename) == (gd.RetraceWarning, __file__)
    return results, str(warning.message)


def counting():
    yield from itertools.count(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(1),
        lambda: iter(range(1, 9)),
        counting,
        lambda: map(abs, range(1, 9)),
    ],
)
@pytest.mark.parametrize("held", ["cell", "attribute", "module", "list", "method", "argument", "loop"])
def test_an_iterator_advances_once_a_call(make, held):
    it, net = make(), nn.Module()
    box, net.it, items, advance = types.SimpleNamespace(it=it), it, [it], it.__next__
    f = {
        "cell": lambda: gd.asarray(next(it)),
        "attribute": lambda: gd.asarray(next(box.it)),
        "module": lambda: gd.asarray(next(net.it)),
        "list": lambda: gd.asarray(next(items[0])),
        "method": lambda: gd.asarray(advance()),
        "argument": lambda given: gd.asarray(next(given)),
        "loop": lambda: gd.asarray(sum(x for _, x in zip([0], it))),
    }[held]
    results, message = results_and_warning(f, *[it] * (held == "argument"))
    assert results == [1, 2, 3, 4, 5]
    assert "gd.pure" in message and f"at {__file__}:" in message


NUMPY, LEGACY, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
CLOCK = functools.partial(time.perf_counter)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * time.perf_counter(),
        lambda x: x * CLOCK(),
        lambda x: x * (datetime.datetime.now() - datetime.datetime(2020, 1, 1)).total_seconds(),
        lambda x: x * random.random(),
        lambda x: x * PYTHON.gauss(0, 1),
        lambda x: x * np.random.rand(),
        lambda x: x * NUMPY.random(),
        lambda x: x * LEGACY.rand(),
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * np.random.default_rng(NUMPY.spawn(1)[0]).random(),
    ],
)
def test_clocks_and_other_generators_are_not_frozen(f):
    results, message = results_and_warning(f, 1.0)
    assert len(set(results)) == 5
    assert message.endswith(f"at {__file__}:{f.__code__.co_firstlineno}")


SETTING = contextvars.ContextVar("setting")
SCALE = 0


@pytest.mark.parametrize(
    "read",
    [
        lambda path: float(path.read_text()),
        lambda path: np.loadtxt(path),
        lambda path: np.fromfile(path, sep=" ")[0],
        lambda path: SETTING.get(),
        lambda path: globals()["SCA" + path.name],
        lambda path: eval("SCALE"),
        lambda path: importlib.import_module("scales").k,
    ],
)
def test_files_and_names_that_cannot_be_followed_are_read_at_every_call(read, tmp_path, monkeypatch):
    path, module = tmp_path / "LE", types.ModuleType("scales")
    monkeypatch.setitem(sys.modules, "scales", module)
    f = gd.compile(lambda x: x * read(path), backend="numpy")
    with pytest.warns(gd.RetraceWarning):
        for k in (1, 2, 3, 4):
            path.write_text(str(k))
            SETTING.set(k)
            monkeypatch.setitem(globals(), "SCALE", k)
            module.k = k
            assert f(1.0).item() == k


@pytest.mark.parametrize("word", ["now", "Today"])
def test_numpys_clock_is_read_at_every_call(word):
    _, message = results_and_warning(lambda x: x * (np.datetime64(word) > np.datetime64("2000")), X)
    assert "datetime64" in message
    fixed = gd.compile(lambda x: x * (np.datetime64("2020") > np.datetime64("2000")), backend="numpy")
    assert fixed(X).tolist() == fixed(X).tolist() == [1, 2] and fixed.compilations == 1


def test_a_layer_that_sets_attributes_in_its_own_way_is_compared_at_every_call():
    class Scale(nn.Module):
        def __setattr__(self, name, value):
            object.__setattr__(self, name, value)

        def forward(self, x):
            return x * self.factor

    layer = Scale()
    f = gd.compile(layer, backend="numpy")
    for layer.factor in (2, 2, 3):
        assert f(X).tolist() == f(X).tolist() == (layer.factor * X).tolist()
    assert f.compilations == 2


@pytest.mark.parametrize(
    "f", [lambda a: 1 / a, lambda a: 7 // a, lambda a: 7 % a, lambda a: a**-1, lambda a: 0 ** (a - 1)]
)
def test_a_float_argument_divides_by_zero_as_python_does(backend, f):
    w = gd.Variable(np.zeros(2))
    step = gd.compile(lambda a: w.assign(w + f(a)), backend=backend)
    assert step(2.0).tolist() == [f(2.0)] * 2
    with pytest.raises(ZeroDivisionError, match=__file__):
        step(0.0)
    assert w.tolist() == [f(2.0)] * 2


def test_a_division_by_zero_that_is_not_pythons_or_is_not_reached_raises_nothing(backend):
    def f(x, a):
        return x / a, gd.divide(1, a), gd.cond(a != 0, lambda: 1 / a + x, lambda: x), a**2 / 3

    assert [y.tolist() for y in gd.compile(f, backend=backend)(X, 0.0)] == [[np.inf] * 2, np.inf, [1, 2], 0]
    assert gd.compile(lambda a: 1 / a, backend=backend)(np.float32(0)).item() == np.inf
    assert not gd.compile(lambda a: a**2 / 3).graph(0.0).checks


def test_another_thread_sees_the_variables_and_keeps_the_gradient():
    w = gd.Variable(1.0)

    def step(x):
        w.assign(w + 1)
        with ThreadPoolExecutor(1) as pool:
            return gd.gradients(x * pool.submit(lambda: w * w).result(), [w])[0]

    assert results_and_warning(step, 1.0, calls=3)[0] == [4, 6, 8]


def test_effects_before_the_doubt_happen_once():
    state, log, w = types.SimpleNamespace(t=0), [], gd.Variable(0.0)

    def step():
        state.t += 1
        log.append(0)
        w.assign(w + state.t + 0 * time.time())
        return w

    assert results_and_warning(step, calls=3)[0] == [1, 3, 6]
    assert (state.t, len(log)) == (3, 3)


def test_a_function_that_changes_what_it_reads_runs_its_python_every_time():
    class Annealed(nn.LeakyReLU):
        def forward(self, x):
            self.negative_slope += 1
            return super().forward(x)

    results, message = results_and_warning(Annealed(0.0), -1.0)
    assert results == [-1, -2, -3, -4, -5] and "negative_slope" in message


def test_a_mode_set_inside_the_function_is_left_set():
    net = nn.Dropout(0.5)
    predict = gd.compile(lambda x: net.eval()(x), backend="numpy")
    for _ in range(4):
        net.train()
        assert predict(X).tolist() == predict(X).tolist() == X.tolist()
        assert not net.training


def test_scan_and_graph_of_a_function_that_runs_define_by_run():
    ticks = itertools.count(1)
    f = gd.compile(lambda x: x * next(ticks))
    with pytest.warns(gd.RetraceWarning):
        assert f.scan(np.ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(gd.TraceError, match=r"no graph.*`ticks`"):
        f.graph(1.0)


def test_only_the_kind_of_call_that_needs_it_runs_define_by_run():
    f = gd.compile(lambda x, timed: x * (time.time() if timed else 2), backend="numpy")
    with pytest.warns(gd.RetraceWarning):
        f(1.0, True)
    assert (f(1.0, False).item(), f(2.0, False).item(), f.compilations) == (2, 4, 1)


def test_a_pure_function_runs_only_while_tracing(tmp_path):
    (tmp_path / "k").write_text("3")
    read = gd.pure(lambda name: float((tmp_path / name).read_text()))
    f = gd.compile(lambda x: x * read("k"), backend="numpy")
    assert f(1.0).item() == 3
    (tmp_path / "k").unlink()
    assert (f(2.0).item(), f.compilations) == (6, 1)


@pytest.mark.parametrize("kind", ["iterator", "counter", "local counter", "draw"])
def test_a_loops_cell_that_would_differ_from_step_to_step_is_right_or_refused(kind):
    state = types.SimpleNamespace(t=0)

    def f(xs):
        local, n = iter([1, 2, 3]), 0

        def cell(carry, x):
            nonlocal n
            state.t += kind == "counter"
            n += kind == "local counter"
            return carry + state.t + n + (NUMPY.random() if kind == "draw" else 0), None

        return gd.scan((lambda c, x: (c + next(local), None)) if kind == "iterator" else cell, 0.0, xs)[0]

    with pytest.raises(gd.TraceError, match="traced only once"):
        gd.compile(f)(np.ones(3))


@dataclasses.dataclass
class Settings:
    width: int = 2

    @functools.cached_property
    def scale(self):
        return 1 / math.sqrt(self.width)


def test_ordinary_steps_stay_compiled(capsys, caplog):
    class Trainer:
        def __init__(self):
            self.net, self.settings, self.lock = nn.Linear(2, 1), Settings(), threading.Lock()
            self.net.loader = self.loader = iter([])  # the step does not touch these
            self.opt, self.log = optim.SGD(self.net.parameters(), lr=0.1), logging.getLogger("trainer")

        def step(self, x, rate):
            wide = dataclasses.replace(self.settings, width=8)
            noise = np.random.default_rng(0).normal(size=2) * np.linalg.norm(np.arange(wide.width))
            with self.lock:
                loss = sum((self.net(x + noise) * self.settings.scale * k).sum() for k in sorted({1, 2}))
            print(f"loss {loss:.3f} at {rate}", loss, wide, file=sys.stdout)
            self.log.warning("loss %s, rate %s", loss, str(rate))
            loss.backward()
            self.opt.step()
            return loss

    step = gd.compile(Trainer().step, backend="numpy")
    for i in range(6):
        step(X, 0.1 * i)
    assert step.compilations == capsys.readouterr().out.count("loss") == len(caplog.records) == 2  # one fills a cache


def test_counters_that_the_step_does_not_read_cost_no_trace(tmp_path):
    np.savez(tmp_path / "data", scale=2.0)

    class Trainer:
        def __init__(self):
            self.net, self.act, self.step, self.epoch, self.loader = nn.Linear(2, 1), "tanh", 0, 0, iter([])
            self.opt = optim.SGD(self.net.parameters())

        @gd.compile
        def train(self, x):
            getattr(gd, self.act)(self.net(x)).sum().backward()
            self.opt.step()

    trainer = Trainer()
    for trainer.step in range(3):
        trainer.epoch += 1
        trainer.train(X)
    assert trainer.train.compilations == 1
    with np.load(tmp_path / "data.npz") as stored:
        assert results_and_warning(lambda x: x * stored["scale"], 1.0, calls=2)[0] == [2, 2]


def test_a_function_that_reaches_too_much_runs_define_by_run():
    chain = None
    for i in range(30_000):
        chain = types.SimpleNamespace(k=i, rest=chain)
    assert "20,000" in results_and_warning(lambda x: x * chain.rest.k, 1.0, calls=1)[1]
    while chain:  # link by link, since freeing it at once would recurse
        chain = chain.rest


def test_a_counter_is_not_looked_up_by_identity_in_a_set_of_numbers():
    epoch = gd.Variable(3, trainable=False)
    with pytest.raises(TypeError, match="=="):
        assert epoch in {3, 5}
    assert {epoch: "kept"}[epoch] == "kept"


def test_a_step_that_differentiates_at_fixed_points_compiles_once():
    points, net = gd.tensor(np.ones((4, 2), "float32")), nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    opt = optim.SGD(net.parameters())
    step = gd.compile(lambda: ((gd.grad(lambda p: net(p).sum())(points) ** 2).mean().backward(), opt.step()))
    for _ in range(3):
        step()
    assert step.compilations == 1


def test_a_profiler_goes_on_after_a_trace():
    def later():
        pass

    with cProfile.Profile() as profile:
        assert gd.compile(lambda x: x * 2, backend="numpy")(1.0).item() == 2
        later()
    assert later.__code__ in [entry.code for entry in profile.getstats()]


def test_a_traced_number_is_what_isinstance_expects():
    def kinds(k):
        return [isinstance(k, kind) for kind in (float, int, np.integer, numbers.Real, numbers.Integral, str)]

    for k in (0.5, np.int64(3), np.float32(1)):
        assert gd.compile(kinds)(k) == kinds(k)
        with gd.no_compile():
            assert gd.compile(kinds)(k) == kinds(k)
    assert gd.compile(lambda k: kinds(2 * k + 1))(0.5) == kinds(2.0)


@pytest.mark.parametrize("f", [lambda i: i in {3, 5}, lambda i: {3: True}.get(i, False), lambda i: i + 1 in {4}])
def test_a_lookup_by_a_number_is_right_eagerly_and_refused_in_a_trace(f):
    with gd.no_compile():
        assert gd.compile(f)(np.int64(3)) is f(gd.tensor(3)) is True
    with pytest.raises(gd.TraceError, match="static="):
        gd.compile(f)(np.int64(3))


def with_fallback(x, k):
    try:
        return x * float(k)
    except TypeError:
        return x


@pytest.mark.parametrize(
    "f",
    [
        with_fallback,
        lambda x, k: x * {"layer3": 3}.get(f"layer{k}", 1),
        lambda x, k: x * (3 if str(k) == "3" else 1),
        lambda x, k: x * (3 if type(k) is not gd.Tensor and "%s" % k == "3" else 1),  # noqa: UP031
    ],
)
def test_a_wrong_answer_does_not_choose_the_branch(f):
    assert results_and_warning(f, 1.0, np.int64(3), calls=2)[0] == [3, 3]


def test_the_type_of_a_float_argument():
    assert results_and_warning(lambda x, k: x * (k if type(k) is float else 1), X, 3.0, calls=1)[0] == [[3, 6]]


def test_a_changed_container_is_refused_rather_than_lost():
    def step(state):
        state["h"] = state["h"] + 1

    with pytest.raises(gd.TraceError, match="cannot change a list or dict"):
        gd.compile(step)({"h": X})


def test_all_attributes_of_a_frozen_dataclass_count():
    @dataclasses.dataclass(frozen=True)
    class Share:
        percent: dataclasses.InitVar[int]

        def __post_init__(self, percent):
            object.__setattr__(self, "k", percent / 100)

    f = gd.compile(lambda x, share: x * share.k, backend="numpy")
    assert [f(1.0, Share(percent)).item() for percent in (50, 25, 50)] == [0.5, 0.25, 0.5]
    assert f.compilations == 2


def test_a_weight_made_sparse_after_compiling():
    w = gd.Variable(np.ones((2, 1)))
    opt = optim.SGD([w], lr=0.5, weight_decay=1.0)
    step = gd.compile(lambda: (w[np.array([0])].sum().backward(), opt.step()))
    step()
    w.sparse = True
    step()
    assert w[1].item() == 0.5


LIBRARY = """
import sys

def scaled(x, mode):
    if mode == "optional":
        import other_library
        return x * other_library.k
    if mode == "opaque":
        import other_library
        return x * next(other_library.exp)
    return x * (2 if "other_library" in sys.modules else 3)
"""


def test_what_a_library_could_import_counts_once_it_does(monkeypatch):
    folder, library, other = sysconfig.get_path("purelib"), types.ModuleType("library"), types.ModuleType("other")
    exec(compile(LIBRARY, f"{folder}/library.py", "exec"), vars(library))
    vars(other).update(__file__=f"{folder}/other_library.py", k=2, exp=iter(range(1, 9)))
    monkeypatch.setitem(sys.modules, "other_library", other)
    f = gd.compile(lambda x, mode: library.scaled(gd.exp(x), mode), backend="numpy")
    assert [f(0.0, mode).item() for mode in ("plain", "plain")] == [2, 2] and f.compilations == 1
    del other.exp
    assert f(0.0, "optional").item() == 2
    other.k = 5
    assert f(0.0, "optional").item() == 5
    other.exp = iter(range(1, 9))
    with pytest.warns(gd.RetraceWarning, match="iterator"):
        assert [f(0.0, "opaque").item() for _ in range(3)] == [1, 2, 3]
