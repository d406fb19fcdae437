"""Tensors, modules, optimisers, generators and files between the CPU and the GPU."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl import nn, optim

pytestmark = pytest.mark.cuda_host

X = np.random.default_rng(0).normal(size=(6, 8, 4)).astype(np.float32)
Y = np.random.default_rng(1).integers(3, size=(6, 8))


def training(wrap, device=None):
    gd.random.seed(0)
    net = nn.Sequential(nn.Linear(4, 5, device=device), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 3, device=device))
    opt = optim.Adam(net.parameters(), lr=0.05)

    def step(x, y):
        loss = nn.cross_entropy(net(x), y)
        loss.backward()
        opt.step()
        return loss

    return net, opt, wrap(step)


both_ways = pytest.mark.parametrize("wrap", [lambda f: f, gd.compile], ids=["eager", "compiled"])


def test_a_gradient_crosses_devices_and_lies_with_its_leaf():
    x, w = gd.tensor([1.0, 2.0], requires_grad=True), gd.Variable([3.0, 4.0], device="cuda")
    y = (x.to("cuda") ** 2 * w).to("cpu")
    gd.sum(y).backward()
    assert (y.device, x.grad.device, w.grad.device) == ("cpu", "cpu", "cuda")
    assert (x.grad.tolist(), w.grad.tolist()) == ([6, 16], [1, 4])
    assert gd.grad(gd.grad(lambda x: x.to("cuda") ** 3))(2.0).item() == 12


@both_ways
def test_arrays_and_numbers_follow_a_tensor(wrap):
    def mixed(x):
        return np.ones((2, 3)) @ (2 * x + np.arange(3) + gd.zeros(3)), x[np.array([2, 0])], gd.ones_like(x), x[:0].sum()

    results = wrap(mixed)(gd.tensor([1.0, 2.0, 3.0], device="cuda"))
    assert [x.tolist() for x in results] == [[15, 15], [3, 1], [1, 1, 1], 0]
    assert {x.device for x in results} == {"cuda"}


@both_ways
def test_tensors_on_different_devices_do_not_mix(wrap):
    here, there, w = gd.tensor([1.0]), gd.tensor([1.0], device="cuda"), gd.Variable([1.0])
    for function, arguments in (
        (gd.add, (here * 2, there)),
        (lambda x: x + here, (there,)),
        (lambda x: w.assign(x * w), (there,)),
        (lambda x: x + there, (here,)),
    ):
        with pytest.raises(gd.DeviceError, match=r"'cpu'.*\.to\(device\)"):
            wrap(function)(*arguments)
    assert w.item() == 1


def test_a_backend_refuses_data_of_another_device():
    w = gd.Variable([1.0], device="cuda")
    with pytest.raises(gd.DeviceError, match="backend 'llvm'"):
        gd.compile(lambda: w * 2, backend="llvm")()
    with pytest.raises(gd.DeviceError, match="one device"):
        gd.compile(lambda: (w * 2).to("cpu"))()
    assert gd.compile(gd.sin, backend="cupy")(np.zeros(2)).device == "cuda"


def test_the_default_device_takes_new_things_and_keys_the_cache():
    double, on_cpu = gd.compile(lambda x: 2 * x), gd.tensor([1.0, 2.0], requires_grad=True)
    with gd.device("cuda"):
        made = [gd.tensor(1), gd.zeros(2), gd.arange(2), gd.eye(2), gd.random.normal(2), gd.exp(X), double(X)]
        made += [nn.Embedding(2, 2).weight, *nn.GRU(2, 2).parameters()]
        gd.sum(on_cpu[np.array([1, 1])]).backward()
    assert {x.device for x in made} == {"cuda"}
    assert (on_cpu.grad.device, on_cpu.grad.tolist()) == ("cpu", [0, 2])
    assert (double(X).device, double.compilations, gd.default_device()) == ("cpu", 2, "cpu")


def test_every_layer_takes_a_device():
    kinds = nn.Linear, nn.Embedding, nn.LSTM, nn.GRUCell, nn.TreeLSTMCell, nn.PReLU
    assert {w.device for kind in kinds for w in kind(2, 3, device="cuda").parameters()} == {"cuda"}


@both_ways
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_generator_gives_the_same_bits_on_both_devices(wrap, dtype):
    generator, reference = gd.random.Generator(5), gd.random.Generator(5)
    draw = wrap(lambda device: generator.uniform((3, 100), dtype=dtype, device=device))
    for device in ("cuda", "cpu", "cuda", "cuda", "cpu"):
        drawn = draw(device)
        assert drawn.device == device
        assert_array_equal(drawn.numpy(), reference.uniform((3, 100), dtype=dtype).numpy())


@both_ways
def test_a_module_moves_in_mid_training_and_its_optimiser_follows(wrap):
    losses = []
    for devices in (["cpu"] * 6, ["cpu", "cuda", "cuda", "cpu", "cuda", "cuda"]):
        net, opt, step = training(wrap)
        schedule = optim.lr_scheduler.ExponentialLR(opt, 0.9)
        for x, y, device in zip(X, Y, devices):
            net.to(device)
            losses.append(step(x, y))
            schedule.step()
            assert losses[-1].device == opt.param_groups[0].state[0].exp_avg.device == device
    assert_allclose([x.item() for x in losses[6:]], [x.item() for x in losses[:6]], rtol=1e-4)
    assert getattr(step, "compilations", 0) <= 4  # a program for each move at most


def test_lbfgs_and_pending_gradients_follow():
    net = nn.Linear(4, 1)
    opt = optim.LBFGS(net.parameters(), max_iter=5)
    gd.sum(net(X[0])).backward()
    assert net.to("cuda").weight.grad.device == "cuda"

    def closure():
        loss = gd.mean((net(X[0]) - X[0, :, :1]) ** 2)
        loss.backward()
        return loss

    assert opt.step(closure).item() > 10 * closure().item()


def test_a_compiled_function_is_differentiable_on_the_gpu():
    w, x = gd.Variable([2.0, 3.0], device="cuda"), gd.tensor([1.0, 2.0], requires_grad=True, device="cuda")
    gd.sum(gd.compile(lambda x, k: k * w * x * x)(x, np.array([1.0, 10.0]))).backward()
    assert (x.grad.tolist(), w.grad.tolist(), x.grad.device) == ([4, 120], [1, 40], "cuda")


def test_a_graph_runs_where_its_variables_are():
    p, w = gd.placeholder(2), gd.Variable([1.0, 1.0], device="cuda")
    run = gd.Graph([p], [p * w], updates={w: w + 1}).compile()
    (first,), (second,) = run(np.ones(2)), run(gd.tensor([1, 2], device="cuda"))
    assert (first.device, second.tolist()) == ("cuda", [2, 4])
    with pytest.raises(gd.DeviceError, match="input 0"):
        run(gd.tensor([1.0, 2.0]))
    w.move_to("cpu")
    with pytest.raises(gd.DeviceError, match="compile it again"):
        run(np.ones(2))


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_opens_on_the_other_device(source, target, tmp_path):
    net, opt, step = training(gd.compile, source)
    step.scan(X[:3], Y[:3])
    gd.save({"net": net, "opt": opt}, tmp_path / "state")
    expected = step.scan(X[3:], Y[3:])
    net, opt, step = training(gd.compile, target)
    gd.restore({"net": net, "opt": opt}, tmp_path / "state")
    found = step.scan(X[3:], Y[3:])
    assert found.device == target
    assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4)


def test_copies_stay_on_their_device_and_state_dicts_cross():
    net, other = nn.Linear(2, 2, device="cuda"), nn.Linear(2, 2)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert (twin.weight.device, twin.weight.tolist()) == ("cuda", net.weight.tolist())
    other.load_state_dict(pickle.loads(pickle.dumps(net.state_dict())))
    assert (other.weight.device, other.weight.tolist()) == ("cpu", net.weight.tolist())


def test_the_tools_for_looking_inside_work_on_the_gpu():
    _, _, step = training(gd.compile, "cuda")
    assert "__global__" in step.code(X[0], Y[0]) and "cluster" in step.graph(X[0], Y[0]).to_dot()
    with gd.stop_at_non_finite(), pytest.raises(FloatingPointError, match=r"NaN.*between -1 and 1"):
        gd.sqrt(gd.tensor([-1.0, 1.0], device="cuda"))


def test_dlpack_copies_on_the_gpu():
    import cupy

    x = gd.tensor(X[0], device="cuda").T
    array = cupy.from_dlpack(x)
    assert_array_equal(array.get(), X[0].T)
    taken = [gd.from_dlpack(array), gd.asarray(array), gd.compile(gd.negative)(array) * -1]
    array.fill(0)
    for y in (x, *taken):
        assert (y.device, y.tolist()) == ("cuda", X[0].T.tolist())
    assert gd.from_dlpack(array, device="cpu").device == "cpu"
    with pytest.raises(gd.TraceError, match="argument"):
        gd.compile(lambda x: x + array)(x)
