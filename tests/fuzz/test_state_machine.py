"""Eager steps, compiled steps, assigns, snapshots and changes of settings in any order, against plain NumPy."""

import types

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl import nn, optim

SIZE, MOMENTUM = 5, 0.5
TARGETS = np.linspace(-1, 1, 3 * SIZE).reshape(3, SIZE)
WAYS = st.sampled_from(["eager", "numpy", "llvm"])
SEEDS = st.integers(0, 2**16)
ROWS = st.integers(-3, 2)
FLOATS = st.sampled_from([0.25, 0.5, 1.0])
gain = 1


def data(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


class Net(nn.Module):
    def __init__(self):
        self.w, self.b = gd.Variable(data(0, SIZE, SIZE)), gd.Variable(0.0)
        self.calls = gd.Variable(0, trainable=False)
        self.rng = gd.random.Generator(0)

    def forward(self, x):
        self.calls += 1
        y = gd.tanh(x @ self.w + self.b)
        return y * self.rng.uniform(SIZE, dtype="float64") if self.training else y


class Model:
    """The same network and optimiser, by hand. Only its uniform bits come from the engine."""

    def __init__(self):
        self.values = {"w": data(0, SIZE, SIZE), "b": np.zeros(())}
        self.grads, self.velocity = {}, {"w": 0, "b": 0}
        self.calls, self.lr, self.training = 0, 0.1, True
        self.rng, self.weights, self.shift = gd.random.Generator(0), np.ones(SIZE), 0

    def loss(self, x, row, scale, backward):
        self.calls += 1
        mask = self.rng.uniform(SIZE, dtype="float64").numpy() if self.training else 1
        y = np.tanh(x @ self.values["w"] + self.values["b"])
        error, factor = y * mask - TARGETS[row] - self.shift, self.weights * gain * scale
        if backward:
            g = 2 * factor * error * mask * (1 - y * y)
            self.grads = {"w": self.grads.get("w", 0) + np.outer(x, g), "b": self.grads.get("b", 0) + g.sum()}
        return np.sum(factor * error**2)

    def update(self):
        for name, g in self.grads.items():
            self.velocity[name] = MOMENTUM * self.velocity[name] + g
            self.values[name] = self.values[name] - self.lr * self.velocity[name]
        self.grads = {}

    def train(self, x, row, scale):
        loss = self.loss(x, row, scale, backward=True)
        self.update()
        return loss


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        global gain
        gain = 1
        self.model, self.kept = Model(), []
        self.net = net = Net()
        self.opt = opt = optim.SGD(net.parameters(), lr=0.1, momentum=MOMENTUM)
        self.cfg = cfg = types.SimpleNamespace(weights=np.ones(SIZE), options={"shift": 0})

        def loss(x, row, scale):
            error = net(x) - gd.asarray(TARGETS)[row] - cfg.options["shift"]
            return gd.sum(error**2 * cfg.weights) * gain * scale

        def accumulate(*args):
            (value := loss(*args)).backward()
            return value

        def train(*args):
            value = accumulate(*args)
            opt.step()
            return value

        functions = {"loss": loss, "accumulate": accumulate, "train": train, "update": opt.step}
        functions["transpose"] = lambda: net.w.assign(net.w.T)
        self.functions = {(name, "eager"): f for name, f in functions.items()}
        for backend in ("numpy", "llvm"):
            self.functions |= {(name, backend): gd.compile(f, backend=backend) for name, f in functions.items()}

    def keep(self, result, expected):
        read = result.numpy if isinstance(result, gd.Tensor) else result.copy
        assert_allclose(read(), expected, rtol=1e-7, atol=1e-9)
        self.kept.append((read, read()))

    def call(self, name, way, seed, row, scale):
        x = data(seed, SIZE)
        result = self.functions[name, way](x, np.array(row), scale)
        x += 1  # the caller's array is the caller's to edit
        return result

    @rule(way=WAYS, seed=SEEDS, row=ROWS, scale=FLOATS)
    def train(self, way, seed, row, scale):
        self.keep(self.call("train", way, seed, row, scale), self.model.train(data(seed, SIZE), row, scale))

    @rule(way=WAYS, seed=SEEDS, row=ROWS, scale=FLOATS)
    def accumulate(self, way, seed, row, scale):
        self.keep(self.call("accumulate", way, seed, row, scale), self.model.loss(data(seed, SIZE), row, scale, True))

    @rule(way=WAYS, seed=SEEDS, row=ROWS, recording=st.booleans(), between=st.sampled_from(["numpy", "llvm"]))
    def forward_then_backward_outside(self, way, seed, row, recording, between):
        result = (self.call if recording else gd.no_grad()(self.call))("loss", way, seed, row, 1.0)
        self.keep(result, self.model.loss(data(seed, SIZE), row, 1.0, recording))
        self.transpose(between)
        if recording:
            result.backward()

    @rule(way=WAYS)
    def update(self, way):
        self.functions["update", way]()
        self.model.update()

    @rule(way=WAYS)
    def transpose(self, way):
        result = self.functions["transpose", way]()
        self.model.values["w"] = self.model.values["w"].T
        self.keep(result.detach(), self.model.values["w"])

    @rule(way=st.sampled_from(["numpy", "llvm"]), seed=SEEDS, rows=st.lists(st.integers(-3, 3), max_size=4))
    def scan(self, way, seed, rows):
        xs, good = data(seed, len(rows), SIZE), [*rows, 3].index(3)
        expected = [self.model.train(x, row, 0.5) for x, row in zip(xs, rows[:good])]
        if good == len(rows):
            self.keep(self.functions["train", way].scan(xs, np.array(rows, int), 0.5), expected)
        else:
            with pytest.raises(IndexError) as failure:
                self.functions["train", way].scan(xs, np.array(rows), 0.5)
            assert failure.value.completed_steps == good

    @rule(way=st.sampled_from(["numpy", "llvm"]), name=st.sampled_from(["loss", "accumulate", "train"]))
    def fail(self, way, name):
        with pytest.raises(IndexError):
            self.call(name, way, 0, 3, 1.0)
        with pytest.raises(ValueError, match="matmul"):
            self.functions[name, way](np.ones(SIZE + 1), np.array(0), 1.0)

    @rule(name=st.sampled_from(["w", "b"]), seed=SEEDS)
    def assign(self, name, seed):
        value = data(seed, *self.model.values[name].shape)
        getattr(self.net, name).assign(value)
        self.model.values[name] = value.copy()
        value += 1

    @rule(name=st.sampled_from(["w", "b"]), how=st.sampled_from([gd.Tensor.detach, gd.Tensor.numpy, gd.asarray]))
    def snapshot(self, name, how):
        self.keep(how(getattr(self.net, name)), self.model.values[name])

    @rule()
    def snapshot_a_view_and_a_gradient(self):
        self.keep(self.net.w.T, self.model.values["w"].T)
        if self.model.grads:
            self.keep(self.net.w.grad, self.model.grads["w"])

    @rule(lr=FLOATS)
    def set_rate(self, lr):
        self.opt.lr = self.model.lr = lr / 10

    @rule(training=st.booleans())
    def set_mode(self, training):
        self.net.train(training)
        self.model.training = training

    @rule(value=st.integers(1, 2))
    def set_global(self, value):
        global gain
        gain = value

    @rule(value=FLOATS)
    def set_item(self, value):
        self.cfg.options["shift"] = self.model.shift = value

    @rule(i=st.integers(0, SIZE - 1), value=FLOATS)
    def edit_array(self, i, value):
        self.cfg.weights[i] = self.model.weights[i] = value

    @rule(seed=SEEDS)
    def reseed(self, seed):
        self.net.rng.seed(seed)
        self.model.rng.seed(seed)

    @rule()
    def zero_grad(self):
        self.opt.zero_grad()
        self.model.grads = {}

    @invariant()
    def state_agrees(self):
        # .numpy() and .item() copy, so that looking does not itself protect a buffer from being overwritten.
        assert self.net.calls.item() == self.model.calls
        assert self.net.rng.state.item() == self.model.rng.state.item()
        for name, expected in self.model.values.items():
            variable = getattr(self.net, name)
            assert_allclose(variable.numpy(), expected, rtol=1e-7, atol=1e-9)
            assert (variable.grad is None) == (name not in self.model.grads)
            if self.model.grads:
                assert_allclose(variable.grad.numpy(), self.model.grads[name], rtol=1e-7, atol=1e-9)

    @invariant()
    def kept_values_never_change(self):
        for read, first in self.kept:
            assert_array_equal(read(), first)


pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::graphdl.RetraceWarning")]
TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=40)
