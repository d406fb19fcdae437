"""What fusion and scheduling achieve. That their results are right is the business of test_random_graphs.py."""

import numpy as np

import graphdl as gd
from graphdl import nn, optim
from graphdl.backends.llvm import jit
from graphdl.backends.lowering import lower


def plan_of(function, *shapes):
    return lower(gd.compile(function).graph(*(np.ones(shape, "float32") for shape in shapes)))


def training_step(net, opt):
    def step(x):
        gd.sum(net(x) ** 2).backward()
        opt.step()

    return step


def test_an_update_is_the_epilogue_of_its_gradient_and_works_in_place():
    net = nn.Linear(256, 128, bias=False)
    plan = plan_of(training_step(net, optim.Adam(net.parameters())), (4, 256))
    (update,) = [step for step in plan.steps if step.kernel.shape == (256, 128)]
    assert update.kernel.root == "matmul"
    assert len(update.writes) == 3 and {buffer.storage for buffer in update.writes} <= set(plan.variables.values())
    assert plan.arena_size < 256 * 128


def test_at_batch_one_the_backward_product_and_the_update_share_a_pass():
    net = nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 32))
    plan = plan_of(training_step(net, optim.SGD(net.parameters())), (1, 8))
    weight = plan.variables[net[2].weight]
    forward, backward = [step for step in plan.steps if weight in step.reads]
    assert (forward.kernel.root, backward.kernel.root) == ("matmul", "sum")
    assert weight in [buffer.storage for buffer in backward.writes]


def test_a_layer_is_one_kernel_whatever_its_batch_axes():
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
    assert [len(plan_of(net, shape).steps) for shape in ((5, 16), (3, 5, 16))] == [1, 1]


def test_a_sparse_update_touches_only_its_rows():
    table = nn.Embedding(10_000, 64, sparse=True)
    step = gd.compile(training_step(table, optim.Adam(table.parameters())))
    plan = lower(step.graph(np.arange(5)))
    assert max(np.prod(step.kernel.shape) for step in plan.steps) <= 10_000


def test_temporaries_share_the_arena():
    def chain(x):
        for _ in range(50):
            x = gd.tanh(x @ x)
        return x

    assert plan_of(chain, (64, 64)).arena_size == 2 * 64 * 64 * 4


def test_equal_kernels_are_compiled_once():
    x = np.ones((3, 77), "float32")
    gd.compile(nn.Linear(77, 5))(x)
    before = jit.modules_built()
    gd.compile(nn.Linear(77, 5))(x)
    assert jit.modules_built() == before


def test_a_profile_names_kernels_and_lines_and_changes_nothing():
    net = nn.Linear(20, 30)
    step = gd.compile(training_step(net, optim.SGD(net.parameters(), lr=0.1)))
    before = net.weight.numpy()
    profile = step.profile(np.ones((4, 20), "float32"))
    products = [kernel for kernel in profile if "matmul" in kernel.description]
    assert len(products) == 2 and all(2 * 4 * 20 * 30 <= kernel.flops < 4 * 4 * 20 * 30 for kernel in products)
    assert all(kernel.bytes >= 4 * 20 * 30 and __file__ in kernel.sources[0] for kernel in products)
    assert "GFLOP/s" in str(profile)
    np.testing.assert_array_equal(net.weight.numpy(), before)


def test_a_convolution_and_its_gradients_hold_no_copy_of_the_patches():
    for stride, count, out in (1, 4, 8), (2, 4, 8), (1, 4, 1), (1, 257, 8):
        gradients = gd.grad(lambda x, w, stride=stride: gd.sum(nn.conv2d(x, w, None, stride, 3) ** 2), (0, 1))
        images = count * 32 * 32 * 8 * 4
        plan = plan_of(gradients, (count, 32, 32, 8), (7, 7, 8, out))
        assert plan.arena_size < 6 * images  # the patches would take 12 or 49 times as much


def test_a_concatenation_of_shifted_slices_is_read_in_place():
    def by_hand(x, w):
        return gd.concat([x[i : i + 9, j : j + 7] for i in range(3) for j in range(4)], -1) @ w

    (product,) = plan_of(by_hand, (11, 10, 5), (60, 3)).steps
    assert product.kernel.reduced == (3, 20)
