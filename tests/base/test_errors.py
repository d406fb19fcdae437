"""Errors name their cause, the repair and the user's line."""

import subprocess
import sys

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from graphdl.core import trace

pytestmark = pytest.mark.cuda_host

W, NET = gd.Variable(np.ones(3)), nn.Sequential(nn.Linear(4, 2))


def message_of(error, call, culprit):
    """The text of the error from `call`, which must point at the one-line function `culprit`."""
    with pytest.raises(error) as caught:
        call()
    assert str(caught.value).endswith(f"at {__file__}:{culprit.__code__.co_firstlineno}")
    return str(caught.value)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x + gd.ones(4), ["add", "(2, 3)", "(4,)", "reshape"]),
        (lambda x: x @ x, ["matmul", "(2, 3)"]),
        (lambda x: x.reshape(4), ["reshape", "(2, 3)", "(4,)"]),
        (lambda x: gd.concat([x, x.T]), ["concat", "(2, 3)", "(3, 2)"]),
        (lambda x: np.add(x, np.ones(4)), ["add", "(2, 3)", "(4,)"]),
        (lambda x: W.assign(x), ["assign", "(2, 3)", "(3,)"]),
        (lambda x: NET(x), ["(2, 3)", "4"]),
    ],
)
def test_shape_mismatch(run, f, words):
    message = message_of(ValueError, lambda: run(f)(gd.ones((2, 3))), f)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("f", "use", "cure"),
    [
        (lambda x: x if x > 0 else -x, "branch", "gd.where"),
        (lambda x: max(x, 0), "branch", "static="),
        (lambda x: x.item(), ".item()", "return the tensor"),
        (lambda x: float(x), "float()", "gd functions"),
        (lambda x: round(x), "round()", "gd functions"),
        (lambda x: f"{x:.2f}", "formatting", "print it outside"),
        (lambda x: range(x.astype("int64")), "integer", "gd.scan"),
        (lambda x: np.median(x), "NumPy", "gd functions"),
        (lambda x: np.ones(3)[x.astype("int64")], "NumPy", "gd.asarray(data)[i]"),
        (lambda x: W.numpy(), ".numpy()", "return the tensor"),
    ],
)
def test_reading_a_traced_value(f, use, cure):
    message = message_of(gd.TraceError, lambda: gd.compile(f)(1.0), f)
    assert use in message and cure in message


def test_reading_a_value_that_has_no_data_outside_a_trace():
    kept = []
    gd.compile(lambda x: kept.append(x * 2))(1.0)
    with pytest.raises(gd.TraceError, match=r"from .*test_errors.py.* outlived its call.*return it"):
        kept[0].item()
    with pytest.raises(gd.TraceError, match=r"placeholder.*gd.Graph"):
        (gd.placeholder(()) + 1).item()


def test_an_index_out_of_range_names_the_line_that_was_traced(run):
    for f in [lambda x, i: x[i]]:
        message = message_of(IndexError, lambda f=f: run(f)(gd.ones(3), gd.tensor(7)), f)
        assert "7 is out of range for size 3" in message


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gd.compile(gd.sin, backend="tpu"), ValueError, ["'tpu'", "llvm", "numpy"]),
        # In CUDA runs conftest.py looks this name up, so the error would point there.
        pytest.param(
            lambda: gd.Graph([], []).compile("tpu"), ValueError, ["'tpu'", "llvm"], marks=pytest.mark.cpu_only
        ),
        (lambda: gd.tensor(1.0, device="tpu"), ValueError, ["'tpu'"]),
        (lambda: gd.compile("numpy"), TypeError, ["backend="]),
        (lambda: gd.compile(lambda x: x, static="y"), ValueError, ["'y'", "['x']"]),
        (lambda: gd.compile(lambda: object())(), gd.TraceError, ["cannot return"]),
        (lambda: gd.compile(gd.add).scan(np.ones(2), np.ones(3)), ValueError, ["(2,)", "(3,)"]),
        (lambda: gd.ones(3).__setitem__(0, 1), TypeError, ["x.at[i].set(v)"]),
        (lambda: bool(gd.ones(3) > 0), ValueError, ["(3,)", "any"]),
        (lambda: gd.ones(3).item(), ValueError, ["(3,)"]),
        (lambda: gd.ones(()).backward(), gd.GradientError, ["requires_grad"]),
        (lambda: gd.Variable([1.0, 2.0]).backward(), ValueError, ["scalar", "(2,)"]),
        (lambda: gd.grad(gd.sin)(1), TypeError, ["int64", "floats"]),
        (lambda: gd.grad(lambda x: (x, x))(1.0), TypeError, ["has_aux"]),
        (lambda: gd.grad(gd.sin, has_aux=True)(np.ones(2)), TypeError, ["has_aux"]),
        (lambda: gd.Variable([1, 2]), TypeError, ["trainable=False"]),
    ],
)
def test_misuse(call, error, words):
    message = message_of(error, call, call)
    assert all(word in message for word in words), message


def test_the_size_limit_points_to_scan(monkeypatch):
    monkeypatch.setattr(trace, "MAX_NODES", 200)
    for f in [lambda x: [x + i for i in range(10**9)]]:
        assert "gd.scan" in message_of(gd.TraceError, lambda f=f: gd.compile(f)(1.0), f)
    with pytest.raises(gd.TraceError, match="200"):
        gd.compile(lambda x: [gd.scan(lambda c, _: (sum([c] * 150), None), x, length=2) for _ in range(2)])(1.0)


def test_import_loads_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); import graphdl; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name for name in loaded.split() if name[0] != "_"} <= {"graphdl", "numpy", "cython_runtime"}
