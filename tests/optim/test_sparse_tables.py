"""A large sparse table costs only the rows that are used, and yet behaves as any Variable does."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim

ROWS = np.array([5, 399_999, 5, 0, 17])


def large_table():
    return gd.Variable(np.linspace(-1, 1, 3_200_000, dtype="f4").reshape(-1, 8), sparse=True)


@pytest.mark.parametrize("way", ["eager", "reference", "apart", "mixed"])
def test_steps_with_predictions_between_them_allocate_nothing_like_the_table(way):
    w = large_table()
    opt, kept = optim.Adam([w]), []

    def backward(rows):
        (nn.embedding(rows, w) ** 2).sum().backward()

    def clip():
        return optim.clip_grad_norm_([w], 1.0)

    stages = [backward, clip, opt.step]
    compiled = {"apart": [True] * 3, "mixed": [True, False, False]}.get(way, [False] * 3)
    backward, clip, update = [gd.compile(f) if wanted else f for f, wanted in zip(stages, compiled)]
    predict = gd.compile(lambda rows: w[rows].sum(1))

    def step():
        backward(ROWS), backward(ROWS[1:]), clip(), update()
        kept.extend([w[ROWS], w[5], w[ROWS, 1], w[:6], gd.take(w, ROWS, axis=0), predict(ROWS)])
        kept.append(nn.embedding_bag(ROWS[None], w))
        with gd.no_grad():
            kept.extend([w[ROWS], predict(ROWS)])

    with gd.no_compile() if way == "reference" else contextlib.nullcontext():
        step()
        first = [x.numpy() for x in kept]
        tracemalloc.start()
        try:
            step(), step()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < w.size / 4
    for x, before, later in zip(kept, first, kept[len(first) :]):
        np.testing.assert_array_equal(x.numpy(), before)
        assert later.tolist() != before.tolist()


INDICES = [3, -1, np.int64(2), np.array(4), [1, 1, -2], [], np.array([[0, 5], [5, 2]]), np.s_[4:1:-2], np.s_[2:2]]
INDICES += [np.s_[1, 2], np.s_[[1, 2], [0, 2]], np.s_[[1, 1], :, [0, 1]], np.s_[2, :, [0, 1]], np.s_[1:3, None, [2]]]
INDICES += [np.arange(6) > 3, True, (), ..., np.s_[[3], ..., 0]]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_any_index_of_a_sparse_table_is_numpys(index):
    start = np.arange(36.0).reshape(6, 3, 2)
    w, counts = gd.Variable(start, sparse=True), np.zeros_like(start)
    picked = w[index]
    picked.sum().backward()
    np.add.at(counts, index, 1)
    optim.SGD([w], lr=1).step()
    np.testing.assert_array_equal(picked.numpy(), start[index], strict=True)
    np.testing.assert_array_equal(w.numpy(), start - counts)


def test_a_graph_follows_the_table_through_an_eager_lookup():
    w, x = gd.Variable(np.ones((4, 2)), sparse=True), gd.placeholder((), "float64")
    f = gd.Graph([x], [w[np.array([1, 2])].sum() * x]).compile()
    w.assign(3.0)
    assert f(2.0)[0].item() == 24


@pytest.mark.cuda_host
@pytest.mark.parametrize("height", [50, 3000, 400_000])
def test_gradients_that_wait_between_calls_give_what_dense_ones_do(backend, height):
    start = np.random.default_rng(0).normal(size=(height, 2))

    def train(sparse, wrap):
        w, rng = gd.Variable(start, sparse=sparse), np.random.default_rng(1)
        opt = optim.SGD([w], lr=0.1)
        backward = wrap(lambda rows: (w[rows] ** 2).sum().backward())
        update = wrap(lambda: (optim.clip_grad_norm_([w], 5.0), opt.step())[0])
        norms = []
        for calls in 1, 2, 7, 3, 6:
            for _ in range(calls):
                backward(rng.integers(50, size=30))
            if calls == 3:
                w[7].sum().backward()
            norms.append(update().item())
        return [*norms, *w.numpy()[:60].flat], backward

    got, backward = train(True, gd.compile(backend=backend))
    np.testing.assert_allclose(got, train(False, lambda f: f)[0], rtol=1e-10)
    assert backward.compilations == 2  # with nothing pending, and with any number of rows


def test_a_compiled_loss_gives_its_gradient_in_rows_for_the_values_that_it_read():
    w = large_table()
    opt, start = optim.SGD([w], lr=0.25), w.numpy()
    loss = gd.compile(lambda rows: (w[rows] ** 2).sum())
    for old in [loss(ROWS[1:]), loss(ROWS[1:])]:
        old.backward()
        opt.step()
    start[ROWS] = 0
    np.testing.assert_array_equal(w.numpy(), start)
