"""Whatever Python state a compiled function reads, a change to it shows in the next call."""

import array
import collections
import contextlib
import dataclasses
import enum
import functools
import sys
import types
import warnings

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim

X = np.array([1.0, 2.0])
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::graphdl.RetraceWarning")]

# Each case is (the source of a module that defines f(x), a statement that changes what f gives).
PLAIN = "class C: pass\nc = C()\nc.k = 2\n"
CASES = {
    "global": ("k = 2\ndef f(x): return x * k", "k = 5"),
    "global changes type only": ("k = 2\ndef f(x): return x.astype('int64') * k", "k = 2.0"),
    "sign of zero": ("k = 0.0\ndef f(x): return 1 / (x * k)", "k = -0.0"),
    "global shadows builtin": ("def f(x): return x * abs(-2)", "abs = lambda k: 5"),
    "global function": ("g = gd.sin\ndef f(x): return g(x)", "g = gd.cos"),
    "global tensor": ("t = gd.tensor(2.0)\ndef f(x): return x * t", "t = t + 1"),
    "global Variable": ("w = gd.Variable(2.0)\ndef f(x): return x * w", "w = gd.Variable(3.0)"),
    "cell": (
        "def make(k):\n def f(x): return x * k\n def put(v):\n  nonlocal k; k = v\n return f, put\nf, put = make(2)",
        "put(5)",
    ),
    "comprehension": ("k = 2\ndef f(x): return sum([x * k for _ in range(2)])", "k = 5"),
    "generator expression": ("k = 2\ndef f(x): return sum(x * k for _ in range(2))", "k = 5"),
    "inner class": ("k = 2\ndef f(x):\n class A: v = k\n return x * A.v", "k = 5"),
    "attribute": (PLAIN + "def f(x): return x * c.k", "c.k = 5"),
    "path": (PLAIN + "c.d = C(); c.d.k = 3\ndef f(x): return x * c.d.k", "c.d.k = 5"),
    "middle of a path": (PLAIN + "c.d = C(); c.d.k = 3\ndef f(x): return x * c.d.k", "c.d = c"),
    "path through a local": (PLAIN + "def f(x):\n d = c\n return x * d.k", "c.k = 5"),
    "attribute appears": (PLAIN + "def f(x): return x * getattr(c, 'j', 1)", "c.j = 5"),
    "attribute goes": (PLAIN + "def f(x): return x * hasattr(c, 'k')", "del c.k"),
    "getattr by a name held": (PLAIN + "name = 'k'\ndef f(x): return x * getattr(c, name)", "c.k = 5"),
    "getattr in a loop": (PLAIN + "def f(x): return sum(x * getattr(c, n) for n in ('k', 'k'))", "c.k = 5"),
    "vars": (PLAIN + "def f(x): return x * sum(vars(c).values())", "c.k = 5"),
    "vars grows": (PLAIN + "def f(x): return x * sum(c.__dict__.values())", "c.j = 5"),
    "match": (PLAIN + "def f(x):\n match c:\n  case C(k=v): return x * v", "c.k = 5"),
    "namespace": ("c = types.SimpleNamespace(k=2)\ndef f(x): return x * c.k", "c.k = 5"),
    "slots": ("class C: __slots__ = ('k',)\nc = C(); c.k = 2\ndef f(x): return x * c.k", "c.k = 5"),
    "dataclass": ("@dataclasses.dataclass\nclass C: k: int\nc = C(2)\ndef f(x): return x * c.k", "c.k = 5"),
    "slotted dataclass": (
        "@dataclasses.dataclass(slots=True)\nclass C: k: int\nc = C(2)\ndef f(x): return x * dataclasses.astuple(c)[0]",
        "c.k = 5",
    ),
    "named tuple": ("c = collections.namedtuple('C', 'k')([2])\ndef f(x): return x * c.k[0]", "c.k[0] = 5"),
    "enum": ("M = enum.Enum('M', 'A B')\nm = M.A\ndef f(x): return x if m is M.A else -x", "m = M.B"),
    "class attribute": ("class C: k = 2\ndef f(x): return x * C.k", "C.k = 5"),
    "class attribute by instance": ("class C: k = 2\nc = C()\ndef f(x): return x * c.k", "C.k = 5"),
    "instance shadows class": ("class C: k = 2\nc = C()\ndef f(x): return x * c.k", "c.k = 5"),
    "subclass shadows base": (
        "class A: k = 2\nclass B(A): pass\nclass C(B): pass\nc = C()\ndef f(x): return x * c.k",
        "B.k = 5",
    ),
    "property": (
        "class C:\n _k = 2\n @property\n def k(self): return self._k\nc = C()\ndef f(x): return x * c.k",
        "c._k = 5",
    ),
    "__getattr__": (
        "class C(dict):\n __getattr__ = dict.__getitem__\nc = C(k=2)\ndef f(x): return x * c.k",
        "c['k'] = 5",
    ),
    "operator": (
        "class C:\n k = 2\n def __float__(self): return float(self.k)\nc = C()\ndef f(x): return x * float(c)",
        "c.k = 5",
    ),
    "descriptor": (
        "k = 2\nclass D:\n def __get__(self, *a): return k\nclass C: d = D()\nc = C()\ndef f(x): return x * c.d",
        "k = 5",
    ),
    "dict": ("d = {'k': 2}\ndef f(x): return x * d['k']", "d['k'] = 5"),
    "dict gains a key": ("d = {}\ndef f(x): return x * d.get('k', 1)", "d['k'] = 5"),
    "bound dict method": ("d = {'k': 2}\nget = d.get\ndef f(x): return x * get('k')", "d['k'] = 5"),
    "nested containers": (PLAIN + "d = {'a': [(c,)]}\ndef f(x): return x * d['a'][0][0].k", "c.k = 5"),
    "dict view": ("d = {'k': 2}\nv = d.values()\ndef f(x): return x * sum(v)", "d['k'] = 5"),
    "object array": ("a = np.empty(1, object); a[0] = [2]\ndef f(x): return x * a[0][0]", "a[0][0] = 5"),
    "weak reference": (PLAIN + "import weakref\nr = weakref.ref(c)\ndef f(x): return x * r().k", "c.k = 5"),
    "attrgetter": (PLAIN + "import operator\ng = operator.attrgetter('k')\nf = lambda x: x * g(c)", "c.k = 5"),
    "code reloaded": ("def g(x): return x\ndef f(x): return g(x)", "g.__code__ = (lambda x: -x).__code__"),
    "UserDict": ("d = collections.UserDict(k=2)\ndef f(x): return x * d['k']", "d['k'] = 5"),
    "list grows": ("ks = [2]\ndef f(x): return x * sum(ks)", "ks.append(3)"),
    "long list": ("ks = list(range(100))\ndef f(x): return x * sum(ks)", "ks[-1] = 0"),
    "set": ("s = {2}\ndef f(x): return x * sum(s)", "s.add(3)"),
    "array.array": ("a = array.array('d', [2])\ndef f(x): return x * a[0]", "a[0] = 5"),
    "array edited": ("a = np.ones(2)\ndef f(x): return x * a", "a[1] = 5"),
    "array edited through a view": ("b = np.ones(9000); a = b[::2]\ndef f(x): return x * a.sum()", "b[8] = 5"),
    "array rebound": ("a = np.ones(2)\ndef f(x): return x * a", "a = a + 1"),
    "array in a module": ("m = nn.Module(); m.a = np.ones(2)\ndef f(x): return x * m.a", "m.a[0] = 5"),
    "list in a module": ("m = nn.Module(); m.ks = [2]\ndef f(x): return x * m.ks[0]", "m.ks[0] = 5"),
    "sparse matrix": (
        "import scipy.sparse\nm = scipy.sparse.csr_array(np.eye(2))\ndef f(x): return gd.matmul(m, x)",
        "m.data[0] = 5",
    ),
    "helper": ("k = 2\ndef g(x): return x * k\ndef f(x): return g(x)", "k = 5"),
    "helper in a dict": ("k = 2\nd = {'g': lambda x: x * k}\ndef f(x): return d['g'](x)", "k = 5"),
    "default argument": ("ks = [2]\ndef f(x, ks=ks): return x * ks[0]", "ks[0] = 5"),
    "function attribute": ("def f(x): return x * f.k\nf.k = 2", "f.k = 5"),
    "partial": (PLAIN + "f = functools.partial(lambda c, x: x * c.k, c)", "c.k = 5"),
    "decorated": ("k = 2\n@gd.no_grad()\ndef f(x): return x * k", "k = 5"),
    "wraps a library function": ("k = 2\n@functools.wraps(gd.sin)\ndef f(x): return gd.sin(x) * k", "k = 5"),
    "context manager": (
        "k = 2\n@contextlib.contextmanager\ndef m(): yield k\ndef f(x):\n with m() as v: return x * v",
        "k = 5",
    ),
    "bound method": ("class C:\n def g(self, x): return x * self.k\nc = C(); c.k = 2; f = c.g", "c.k = 5"),
    "callable object": ("class C:\n def __call__(self, x): return x * self.k\nf = C(); f.k = 2", "f.k = 5"),
    "static method": ("k = 2\nclass C:\n @staticmethod\n def g(x): return x * k\ndef f(x): return C.g(x)", "k = 5"),
    "constructor": ("k = 2\nclass C:\n def __init__(self): self.v = k\ndef f(x): return x * C().v", "k = 5"),
    "super": (
        "k = 2\nclass A(nn.Module):\n def forward(self, x): return x * k\n"
        "class B(A):\n def forward(self, x): return super().forward(x)\nf = B()",
        "k = 5",
    ),
    "method replaced": ("class A(nn.Module):\n def forward(self, x): return x\nf = A()", "A.forward = lambda s, x: -x"),
    "layer appended": ("f = nn.Sequential(gd.sin)", "f.append(gd.cos)"),
    "module gains an attribute": ("m = nn.Module()\ndef f(x): return x * getattr(m, 'k', 1)", "m.k = 5"),
    "inside grad": ("k = 2\nf = gd.grad(lambda x: gd.sum(x * x * k))", "k = 5"),
    "inside a compiled function": ("k = 2\ng = gd.compile(lambda x: x * k)\ndef f(x): return g(x)", "k = 5"),
    "inside a loop": ("k = 2\ndef f(x): return gd.scan(lambda c, v: (c, v * k), 0, x)[1]", "k = 5"),
    "custom gradient": (
        "k = 2\n@gd.custom_gradient(lambda g, out, x: g * k)\ndef g(x): return x\nf = gd.grad(lambda x: g(x).sum())",
        "k = 5",
    ),
    "added to a Variable": ("k = 2\ndef f(x):\n x = x + 0\n c = [x]\n c[0] += k\n return c[0]", "k = 5"),
    "cached getter": (PLAIN + "@functools.cache\ndef get(): return c\nget()\nf = lambda x: x * get().k", "c.k = 5"),
    "bounded cache": (
        PLAIN + "@functools.lru_cache(2)\ndef get(): return c\nget()\nf = lambda x: x * get().k",
        "c.k = 5",
    ),
    "cache cleared": (
        "k = 2\n@functools.cache\ndef get(): return k\nget()\ndef f(x): return x * get()",
        "k = 5; get.cache_clear(); get()",
    ),
    "singleton": (
        "class C:\n _it = None\n k = 2\n def __new__(cls):\n  cls._it = cls._it or super().__new__(cls)\n"
        "  return cls._it\n"
        "def f(x): return x * C().k",
        "C().k = 5",
    ),
    "descriptor with state": (
        "class D:\n v = 2\n def __get__(self, *a): return self.v\nd = D()\nclass C: k = d\nf = lambda x: x * C().k",
        "d.v = 5",
    ),
    "descriptor with a built name": (
        "class D:\n def __get__(self, c, _): return getattr(c, '_' + 'k'.lower())\nclass C: k = D()\n"
        "c = C(); c._k = 2\ndef f(x): return x * c.k",
        "c._k = 5",
    ),
    "built name": (PLAIN + "c.k0 = 2\ndef f(x, i=0): return x * getattr(c, f'k{i}')", "c.k0 = 5"),
    "built name in a module": (
        "import settings\nsettings.a_opts = {'k': 2}\ndef f(x, m='a'): return x * getattr(settings, f'{m}_opts')['k']",
        "settings.a_opts['k'] = 5",
    ),
    "built name in a class": (
        "class C: a_k = [2]\ndef f(x, m='a'): return x * getattr([C][0], m + '_k')[0]",
        "C.a_k[0] = 5",
    ),
    "subclass of Variable": ("class P(gd.Variable): pass\nw = P(1.0); w.k = 2\nf = lambda x: x * w * w.k", "w.k = 5"),
    "attribute of a compiled function": ("g = gd.compile(gd.sin); g.k = 2\nf = lambda x: g(x) * g.k", "g.k = 5"),
    "row of a record array": ("a = np.ones(1, [('k', 'f8')]); r = a[0]\nf = lambda x: x * r['k']", "a['k'] = 5"),
    "json": ("import json\ns = '[2]'\ndef f(x): return x * json.loads(s)[0]", "s = '[5]'"),
    "format field": (PLAIN + "def f(x): return x * float('{0.k}'.format(c))", "c.k = 5"),
    "copied": (PLAIN + "import copy\ndef f(x): return x * copy.copy(c).k", "c.k = 5"),
    "namespace replaced": (PLAIN + "def f(x): return x * c.k", "c.__dict__ = {'k': 5}"),
    "vars of a module": ("m = nn.Module(); m.k = 2\ndef f(x): return x * m.k", "vars(m)['k'] = 5"),
    "thread-local": ("import threading\nc = threading.local(); c.k = 2\ndef f(x): return x * c.k", "c.k = 5"),
    "environment": (
        "import os\nos.environ['GD_K'] = '2'\nf = lambda x: x * int(os.getenv('GD_K'))",
        "os.environ['GD_K'] = '5'",
    ),
    "argparse": ("import argparse\nc = argparse.Namespace(k=2)\ndef f(x): return x * c.k", "c.k = 5"),
    "configparser": (
        "import configparser\nc = configparser.ConfigParser(); c['a'] = {'k': 2}\nf = lambda x: x * c.getint('a', 'k')",
        "c['a']['k'] = '5'",
    ),
    "singledispatch": (
        "k = 2\ng = functools.singledispatch(abs)\ng.register(int, lambda n: n * k)\nf = lambda x: x * g(1)",
        "k = 5",
    ),
    "vectorize": ("k = 2\ng = np.vectorize(lambda v: v * k)\ndef f(x): return x * g([1, 2])", "k = 5"),
    "fitted pipeline": (
        "from sklearn import pipeline, preprocessing\n"
        "p = pipeline.make_pipeline(preprocessing.StandardScaler()).fit(np.eye(2))\nf = lambda x: x - p[0].mean_",
        "p.fit(5 * np.eye(2))",
    ),
    "argument of a pure function": (PLAIN + "g = gd.pure(lambda c: c.k)\ndef f(x): return x * g(c)", "c.k = 5"),
    "layer in a pure function": ("m = nn.LeakyReLU(2)\nf = gd.pure(lambda x: m(-x))", "m.negative_slope = 5.0"),
    "frozen weight": ("w = gd.Variable(1.0)\ndef f(x): return x * w.trainable", "w.requires_grad_(False)"),
    "by sys.modules": ("def f(x): return x * sys.modules['settings'].k", "sys.modules['settings'].k = 5"),
    "user's module": ("import settings\ndef f(x): return x * settings.k", "settings.k = 5"),
    "function of a user's module": ("from settings import g\nimport settings\nf = lambda x: g(x)", "settings.k = 5"),
    "imported in the function": ("def f(x):\n from settings import k\n return x * k", "sys.modules['settings'].k = 5"),
}


def module_from(source):
    used = (array, collections, contextlib, dataclasses, enum, functools, sys, types)
    space = {"__name__": __name__, "gd": gd, "nn": nn, "np": np, **{module.__name__: module for module in used}}
    exec(source, space)
    return space


@pytest.mark.parametrize("case", CASES)
def test_a_change_shows_in_the_next_call_and_nothing_else_retraces(case, monkeypatch):
    settings = types.ModuleType("settings")
    exec("k = 2\ndef g(x): return x * k", vars(settings))
    monkeypatch.setenv("GD_K", "0")
    monkeypatch.setitem(sys.modules, "settings", settings)
    source, change = CASES[case]
    space = module_from(source)
    f, seen = space["f"], []
    compiled = gd.compile(f, backend="numpy")
    for compilations in (1, 2):
        seen.append(repr(f(gd.tensor(X)).numpy()))
        assert [repr(compiled(X).numpy()) for _ in range(2)] == [seen[-1]] * 2
        assert compiled.compilations == compilations
        if compilations == 1:
            exec(change, space)
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    ("setup", "statement", "count"),
    [
        ("n = 0", "global n; n += 1", "n"),
        ("n = [0]", "n[0] += 1", "n[0]"),
        ("n = {'calls': 0}", "n['calls'] += 1", "n['calls']"),
        ("log = []", "log.append(x)", "len(log)"),
        ("c = types.SimpleNamespace(n=0)", "c.n += 1", "c.n"),
    ],
)
def test_counting_traces_causes_none(setup, statement, count):
    space = module_from(f"{setup}\ndef f(x):\n {statement}\n return x")
    compiled = gd.compile(space["f"], backend="numpy")
    for size in (1, 2, 1, 2, 1):
        compiled(np.ones(size))
    assert eval(count, space) == compiled.compilations == 2


def test_a_variable_that_is_only_incremented_is_still_guarded():
    box = types.SimpleNamespace(count=gd.Variable(0, trainable=False))

    @gd.compile
    def tick():
        box.count += 1

    tick()
    first, box.count = box.count, gd.Variable(10, trainable=False)
    tick()
    assert (first.item(), box.count.item()) == (1, 11)


def test_unrelated_changes_and_equal_values_do_not_retrace():
    cfg = types.SimpleNamespace(k=2.5, table=np.ones(2), epoch=0, rng=np.random.default_rng(0))
    compiled = gd.compile(lambda x: x * cfg.k * cfg.table * (cfg.rng is not None))
    for i in range(3):
        compiled(X)
        cfg.epoch, cfg.k, cfg.table = cfg.rng.random(), float("2.5"), np.ones(2)
        setattr(cfg, f"new{i}", i)
    assert compiled.compilations == 1


def test_going_back_to_an_old_value_reuses_its_program():
    cfg = types.SimpleNamespace(k=0)
    compiled = gd.compile(lambda x: x * cfg.k)
    for cfg.k in [1, 2, 3] * 4:
        assert compiled(X).tolist() == (X * cfg.k).tolist()
    assert compiled.compilations == 3


def test_a_data_frame_is_compared_by_content():
    days = np.array(["2020-01-01", "NaT"], "datetime64[D]")
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0], "day": days})
    compiled = gd.compile(lambda x: x * frame["a"].to_numpy())
    assert compiled(X).tolist() == compiled(X).tolist() == [1, 4]
    frame.loc[0, "a"] = 7
    assert compiled(X).tolist() == [7, 4]
    frame.columns = ["b", "a", "day"]
    assert compiled(X).tolist() == [3, 8]
    assert compiled.compilations == 3


def test_a_module_that_keeps_its_last_activation_settles():
    class Net(nn.Module):
        def forward(self, x):
            self.last = gd.tanh(x)
            return self.last * 2

    compiled = gd.compile(Net(), backend="numpy")
    for i in range(10):
        np.testing.assert_allclose(compiled(X * i).numpy(), np.tanh(X * i) * 2)
    assert compiled.compilations == 2


def test_an_optimisers_options_are_guarded():
    w = gd.Variable(1.0)
    opt = optim.SGD([w], lr=0.5)
    step = gd.compile(lambda: ((w * 1).backward(), opt.step()))
    step()
    opt.param_groups[0]["weight_decay"] = 2.0
    step()
    assert w.item() == 0.5 - 0.5 * (1 + 2 * 0.5)


def test_objects_passed_as_arguments():
    @dataclasses.dataclass
    class Mutable:
        k: float

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        k: float = dataclasses.field(compare=False)

    class AllEqual(Mutable):
        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    compiled, cfg = gd.compile(lambda x, cfg: x * cfg.k, backend="numpy"), Mutable(2)
    assert compiled(1.0, cfg).item() == 2
    cfg.k = 3
    assert [compiled(1.0, x).item() for x in (cfg, Frozen(4), Frozen(5), AllEqual(6), AllEqual(7))] == [3, 4, 5, 6, 7]
    before = compiled.compilations
    assert compiled(1.0, Frozen(4)).item() == 4
    assert compiled.compilations == before


def warning_from(call, times=12):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(times):
            call(i)
    (warning,) = caught
    assert warning.category is gd.RetraceWarning
    assert warning.filename == __file__
    return str(warning.message)


def test_repeated_retracing_warns_once_and_names_the_cause(monkeypatch):
    cfg = types.SimpleNamespace(inner=types.SimpleNamespace(k=0))
    by_guard = gd.compile(lambda x: x * cfg.inner.k, backend="numpy")
    assert "`cfg.inner.k`" in warning_from(lambda i: (setattr(cfg.inner, "k", i), by_guard(X)))
    by_value = gd.compile(lambda x, n: x, backend="numpy")
    assert "value of argument 1" in warning_from(lambda i: by_value(X, i))
    by_item = gd.compile(lambda x, n: x, backend="numpy")
    assert "value of argument 1" in warning_from(lambda i: by_item(X, [X, gd.Variable(1.0)]))
    by_shape = gd.compile(lambda x: x, backend="numpy")
    monkeypatch.setattr("graphdl.jit.cache.CACHE_SIZE", 4)  # new shapes cost little until they no longer all stay
    assert "shape or dtype of argument 0" in warning_from(lambda i: by_shape(np.ones(i)), 40)
