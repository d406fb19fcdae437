"""Devices and DLPack as they are on a machine with no GPU. The tests in backends/cuda have two devices."""

import subprocess
import sys

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn

WAYS_TO_ASK = """
import sys
sys.modules["cupy"] = None
import graphdl as gd
from graphdl.models import MLPClassifier

for ask in (
    lambda: gd.tensor(1.0, device="cuda"),
    lambda: gd.ones(2).to("cuda"),
    lambda: gd.random.uniform(2, device="cuda"),
    lambda: gd.nn.Linear(2, 2).to("cuda"),
    lambda: gd.nn.LSTM(2, 2, device="cuda"),
    lambda: gd.device("cuda").__enter__(),
    lambda: gd.compile(gd.sin, backend="cupy"),
    lambda: MLPClassifier(device="cuda").fit([[0], [1]], [0, 1]),
):
    try:
        ask()
    except gd.DeviceError as error:
        print(str(error).splitlines()[0])
"""


def test_without_cupy_every_request_gets_the_same_advice():
    lines = subprocess.run([sys.executable, "-c", WAYS_TO_ASK], capture_output=True, text=True, check=True).stdout
    assert len(lines.splitlines()) == 8
    (message,) = set(lines.splitlines())
    assert 'pip install "graphdl[cuda12]"' in message


@pytest.mark.parametrize(("name", "words"), [("gpu", "'cpu' and 'cuda'"), ("cuda:1", "CUDA_VISIBLE_DEVICES"), (0, "0")])
def test_unknown_devices_are_refused(name, words):
    for ask in (gd.ones(2).to, nn.Linear(2, 2).to, lambda name: gd.Variable([1.0], device=name)):
        with pytest.raises(ValueError, match=words):
            ask(name)


def test_naming_the_cpu_keeps_gradients_and_programs():
    x, double = gd.tensor([1.0, 2.0], requires_grad=True), gd.compile(lambda x: 2 * x.to("cpu"))
    with gd.device("cpu"):
        double(x)
    gd.sum(double(x.to("cpu"))).backward()
    assert (x.grad.tolist(), x.device, double.compilations) == ([2, 2], "cpu", 1)


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint8", "int64", "float16", "float64"])
def test_dlpack_copies_in_both_directions(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype).T
    expected, x = array.copy(), gd.from_dlpack(array)
    array[...] = 0
    out = np.from_dlpack(x)
    np.testing.assert_array_equal(out, expected)
    assert not np.shares_memory(out, np.from_dlpack(x))
    assert np.from_dlpack(gd.sum(x)).item() == expected.sum()


def test_dlpack_refuses_to_share_or_to_drop_a_gradient():
    w = gd.Variable([1.0])
    with pytest.raises(gd.GradientError, match="detach"):
        np.from_dlpack(w)
    with pytest.raises(BufferError):
        np.from_dlpack(w.detach(), copy=False)
    with pytest.raises(BufferError):
        gd.from_dlpack(np.ones(1), copy=False)
    with pytest.raises(TypeError, match=r"gd\.tensor"):
        gd.from_dlpack([1.0])
    with pytest.raises(gd.TraceError):
        gd.compile(np.from_dlpack)(np.ones(1))
