"""A small write to a large Variable or carry, and a branch that is skipped, touch nothing of that size."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphdl as gd
from graphdl import optim
from graphdl.backends.lowering import Launch, Repetition, all_steps, lower

pytestmark = pytest.mark.cuda_host

SHAPE = (2, 3, 64, 16)
NEW = np.arange(96.0).reshape(2, 3, 1, 16)

WRITES = {
    "dynamic_update_slice": lambda cache, i: gd.dynamic_update_slice(cache, NEW, (0, 0, i, 0)),
    "traced position": lambda cache, i: cache.at[:, :, i].set(NEW[:, :, 0]),
    "fixed position": lambda cache, i: cache.at[:, :, 5].set(NEW[:, :, 0] * i),
    "arange": lambda cache, i: cache.at[:, :, i + gd.arange(2)].set(NEW),
    "rows": lambda cache, i: cache.reshape(-1, 16).at[i + gd.arange(2)].set(1.0).reshape(SHAPE),
    "twice": lambda cache, i: (once := cache.at[0, :, i].set(2.0)).at[1, :, i].set(once[0, 0, i - 1] + 1),
    "either branch": lambda cache, i: gd.cond(i % 2, lambda: cache.at[0, :, i].set(1.0), lambda: cache),
}


def large_launches(steps, size):
    return [step for step in steps if isinstance(step, Launch) and math.prod(step.kernel.shape) >= size]


def stepping(cache, write):
    def step(i):
        cache.assign(write(cache, i))
        return gd.dynamic_slice(cache, (0, 0, i - 1, 0), (2, 3, 2, 16)).sum()

    return step


@pytest.mark.parametrize("name", WRITES)
def test_one_position_of_a_variable(backend, name):
    compiled, eager = (gd.Variable(np.zeros(SHAPE), trainable=False) for _ in range(2))
    step = gd.compile(stepping(compiled, WRITES[name]), backend=backend)
    for i in map(np.array, (3, 4, 5)):
        assert step(i).item() == stepping(eager, WRITES[name])(gd.asarray(i)).item()
    with pytest.raises(IndexError):
        step(np.array(64))
    assert_array_equal(compiled.numpy(), eager.numpy())
    assert not large_launches(all_steps(lower(step.graph(i)).steps), compiled.size)


@pytest.mark.parametrize("name", WRITES)
def test_one_position_of_a_carry(backend, name):
    def fill(cache, n):
        def body(carry):
            i, cache, total = carry
            cache = WRITES[name](cache, i)
            # This lookup can fail, and has to wait for the write.
            return i + 1, cache, total + gd.arange(16.0)[gd.argmax(cache[0, 0, i])]

        return gd.while_loop(lambda carry: carry[0] < n, body, (1, cache, 0.0))[1:]

    arguments, compiled = (np.zeros(SHAPE), np.array(6)), gd.compile(fill, backend=backend)
    for got, expected in zip(compiled(*arguments), fill(*arguments)):
        assert_array_equal(got, expected)
    (loop,) = [step for step in lower(compiled.graph(*arguments)).steps if isinstance(step, Repetition)]
    assert not large_launches(all_steps(loop.body), math.prod(SHAPE))


@pytest.mark.parametrize("shape", [(64, 64), (64, 60)])
@pytest.mark.parametrize("kind", ["optimiser", "checks", "both sides"])
def test_a_branch_works_on_the_variables_themselves(kind, shape):
    w = gd.Variable(np.ones(shape, "float32"))
    opt = optim.Adam([w])

    def train(x):
        gd.check(kind != "checks" or x > 0, "must be positive")
        (x @ w).sum().backward()
        opt.step()

    def decay(x):
        if kind == "both sides":
            w.assign(w * 0.5)

    graph = gd.compile(lambda x: gd.cond(x.sum() > 0, train, decay, x)).graph(np.ones((2, 64), "float32"))
    assert not large_launches(lower(graph).steps, w.size)


@pytest.mark.parametrize("starts", [(0, 0, 0), (2, 1, 3), (-3, 0, -2), (1, -3, 0)])
def test_blocks_with_traced_starts_are_numpys(run, starts):
    x, update = np.arange(80.0).reshape(4, 4, 5), -np.arange(12.0).reshape(2, 3, 2)
    block = tuple(slice(start % n, start % n + size) for start, n, size in zip(starts, x.shape, update.shape))
    expected = x.copy()
    expected[block] = update
    assert_array_equal(run(lambda x, at: gd.dynamic_slice(x, at, update.shape))(x, np.array(starts)), x[block])
    assert_array_equal(run(gd.dynamic_update_slice)(x, update, np.array(starts)), expected)
    mixed = [np.array(starts[0]), starts[1], np.array(starts[2])]
    assert_array_equal(run(gd.dynamic_update_slice)(x, update, mixed), expected)
    gradient = run(gd.grad(lambda u, at: gd.sum(gd.dynamic_update_slice(x, u, at) * x)))(update, np.array(starts))
    assert_array_equal(gradient, x[block])


@pytest.mark.parametrize("start", [3, -1, -6])
def test_a_block_that_does_not_fit_is_an_index_error(run, start):
    with pytest.raises(IndexError, match="dynamic_slice"):
        run(lambda i: gd.dynamic_slice(gd.arange(5), [i], [3]))(np.array(start))
    with pytest.raises(IndexError, match="dynamic_update_slice"):
        run(lambda i: gd.dynamic_update_slice(gd.zeros(5), gd.ones(3), [i]))(np.array(start))
