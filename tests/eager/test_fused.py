"""Fused functions and the walk on bare arrays, against the plain ops under `gd.no_compile()`."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl import nn
from graphdl.backends.llvm import jit
from graphdl.eager import native

FUNCTIONS = {
    "tanh": lambda x, y: gd.tanh(x),
    "gelu": lambda x, y: nn.gelu(x * y),
    "relu of a transpose": lambda x, y: nn.relu(x.T),
    "float setting": lambda x, y: nn.leaky_relu(x, 0.25) + gd.clip(y, -0.5, max=0.5),
    "checked setting": lambda x, y: nn.hardtanh(x, -0.5, 0.5) + nn.elu(y, 0.5) * nn.softplus(x, 2.0, 5),
    "learned setting": lambda x, y: nn.leaky_relu(x, y[0, 0]),
    "broadcast": lambda x, y: gd.logaddexp(x, y[0]),
    "one operand twice": lambda x, y: gd.logaddexp(x, x) * (x @ x.T)[:, :1],
    "softmax": lambda x, y: gd.softmax(x, -1) * y,
    "logsumexp": lambda x, y: gd.logsumexp(x + y, 0),
    "extremes": lambda x, y: x.max(1) * y.min(axis=(0, 1)),
    "spread": lambda x, y: x.var(0, correction=1) + y.std(),
    "labels": lambda x, y: nn.cross_entropy(x, np.arange(len(x)) % 3, label_smoothing=0.1),
    "targets": lambda x, y: nn.mse_loss(x, y),
    "einsum": lambda x, y: gd.einsum("ij,kj->ik", x, y),
    "joined": lambda x, y: gd.concat([x, y[:1], x]) * gd.stack([y[0], x[0]], 1).sum(1),
    "views": lambda x, y: x[1, ::-2][:, None] * x[-1, 0] + x[..., 1:3][0] * y[None, 2, 2],
    "thin products": lambda x, y: sum(gd.tanh(x[i] @ y.T) @ y for i in range(len(x))),
}


def derivatives(f, x, y):
    """The value, both gradients, and those of a function of the gradients, by `backward` and by `grad`."""

    def total(x, y):
        return gd.sin(f(x, y)).sum()

    def curvature(x, y):
        return sum((g * g).sum() for g in gd.grad(total, (0, 1))(x, y))

    leaves = [gd.tensor(x, requires_grad=True), gd.Variable(y)]
    (total(*leaves) + 0 * leaves[1].sum()).backward()
    found = [f(gd.tensor(x), gd.tensor(y)), *(leaf.grad for leaf in leaves), *gd.grad(curvature, (0, 1))(x, y)]
    return [value.numpy() for value in found]


@pytest.mark.parametrize("is_native", [False, True], ids=["transcribed", "native"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_equal_those_of_the_plain_ops(name, is_native, monkeypatch):
    if is_native:
        monkeypatch.setattr(native, "_FLAT_ELEMENTS", 2)
        monkeypatch.setattr(native, "_SHAPED_ELEMENTS", 2)
    for seed in range(2):  # the second time by the plans that the first has made
        x, y = np.random.default_rng(seed).normal(size=(2, 11 + 2 * is_native, 7))
        with gd.no_compile():
            expected = derivatives(FUNCTIONS[name], x, y)
        for actual, wanted in zip(derivatives(FUNCTIONS[name], x, y), expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("rows", [3, 3000])
def test_the_first_step_has_the_bits_of_later_ones_and_a_tape_can_be_walked_twice(rows):
    net, x = nn.Sequential(nn.Linear(5, 37), nn.GELU(), nn.Linear(37, 7)), gd.random.normal((rows, 5))
    found = []
    for _ in range(3):
        loss = nn.cross_entropy(net(x * 0.123) / 1.7, np.arange(rows) % 7)
        for _ in range(2):
            loss.backward()
            found.append(b"".join(w.grad.numpy().tobytes() for w in net.parameters()))
            net.zero_grad()
    assert len(set(found)) == 1


@pytest.mark.parametrize("rows", [3, 9000])
def test_an_error_names_the_line_of_this_call(rows):
    logits, labels = gd.zeros((rows, 3)), np.zeros(rows, int)
    nn.cross_entropy(logits, labels)
    with pytest.raises(IndexError, match=f"label 3 .*\n.*test_fused.py:{sys._getframe().f_lineno + 1}$"):
        nn.cross_entropy(logits, labels + 3)


def test_an_argument_whose_data_decides_the_shape_is_read_at_every_call():
    x = gd.tensor(np.arange(6.0).reshape(2, 3))
    assert [x.sum(gd.tensor(axis)).shape for axis in (0, 1, 0)] == [(3,), (2,), (3,)]
    assert [gd.clip(gd.arange(3), 1, high).dtype for high in (2, 2.0, True)] == [np.int64, np.float64, np.int64]
    assert [np.signbit(gd.clip(x - 9, low).numpy()).any() for low in (0.0, -0.0)] == [False, True]


def test_a_graph_follows_a_variable_through_fused_functions():
    w = gd.Variable(np.zeros((2, 2)))
    early = gd.softmax(w, 0)[0]
    p = gd.placeholder(2, "float64")
    run = gd.Graph([p], [p * early + gd.tanh(w).sum()]).compile("numpy")
    w.assign([[9.0, 0], [0, 0]])
    assert_allclose(run(np.ones(2))[0], [1 / (1 + np.exp(-9)) + np.tanh(9), 0.5 + np.tanh(9)])


def test_a_sparse_table_keeps_its_gradient_in_rows():
    w = gd.Variable(np.ones((1000, 2)), sparse=True)
    (w[3] * w[5]).sum().backward()
    assert w._grad.size == 4
    assert_array_equal(np.flatnonzero(w.grad.numpy().sum(1)), [3, 5])


def test_new_shapes_and_new_floats_need_no_new_machine_code_for_elementwise_functions():
    def step(size, slope):
        nn.leaky_relu(gd.tensor(np.ones(size), requires_grad=True), slope).sum().backward()

    step(5000, 0.5)
    before = jit.modules_built()
    for i in range(20):
        step((5001 + i, 2), 0.01 * i)
    assert jit.modules_built() == before


def test_programs_of_past_shapes_keep_no_working_memory():
    tracemalloc.start()
    try:
        for rows in range(500, 510):
            nn.cross_entropy(gd.tensor(np.zeros((rows, 1000)), requires_grad=True), np.zeros(rows, int)).backward()
        assert tracemalloc.get_traced_memory()[0] < 10e6
    finally:
        tracemalloc.stop()


def test_the_layout_of_an_assigned_value_changes_no_bit():
    data, x = np.random.default_rng(0).normal(size=(2, 300, 300)).astype("float32")
    a, b = gd.Variable(data.T), gd.Variable(data).assign(gd.tensor(data).T)
    assert_array_equal((x[:1] @ a).numpy(), (x[:1] @ b).numpy())


def test_nothing_native_runs_under_no_compile():
    program = """
import sys, numpy as np, graphdl as gd
net = gd.nn.Sequential(gd.nn.Linear(8, 512), gd.nn.Tanh())
opt = gd.optim.Adam(net.parameters())
with gd.no_compile():
    gd.nn.cross_entropy(net(np.ones((512, 8))), np.arange(512)).backward()
    opt.step()
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
