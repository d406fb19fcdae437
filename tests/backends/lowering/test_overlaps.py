"""Concatenations of slices, which lowering may turn into views, and products that read those in place."""

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.layers import convolution, normal


def test_slices_in_any_arrangement_join_as_in_numpy():
    x, w = normal(12, 10), normal(400, 3)
    grids = [(0, 1, 2), (4, 2, 0), (1, 1), (0, 1, 3), (0, 1, 4, 5), (0, 1, 4, 6), (0, 2, 1, 3, 2, 4), (0, 1, 2, 4, 5)]

    def joined(library, x):
        results = []
        for i, starts in enumerate(grids):
            y = library.concat([x[start : start + 5, ::-2] for start in starts], i % 2)
            for z in y, y.T, y[1:], y.reshape(5, -1):
                results.append(z @ w[: z.shape[1]])
        return results

    for got, expected in zip(gd.compile(lambda x: joined(gd, x))(x), joined(np, x)):
        np.testing.assert_allclose(got.numpy(), expected)


def test_a_variable_may_be_assigned_its_own_slices():
    w = gd.Variable(np.arange(64.0))
    gd.compile(lambda: w.assign(gd.concat([w[32:], w[:32]])) is None)()
    np.testing.assert_array_equal(w.numpy(), np.roll(np.arange(64.0), 32))


@pytest.mark.parametrize(
    ("x", "w"), [((1, 5, 5, 96), (3, 3, 96, 128)), ((5, 11, 10, 64), (3, 3, 64, 65)), ((6, 31, 33, 1), (3, 3, 1, 5))]
)
def test_convolutions_of_several_passes_and_blocks(x, w):
    x, w = normal(*x), normal(*w)
    y, pullback = gd.vjp(lambda x, w: nn.conv2d(x, w, padding=1), x, w)
    np.testing.assert_allclose(y.numpy(), convolution(x, w, margins=((1, 1), (1, 1))), atol=1e-10)
    g = normal(*y.shape)
    for gradient, operand in zip(pullback(g), (x, w)):
        other = normal(*operand.shape, seed=1)
        moved = convolution(*((other, w) if operand is x else (x, other)), margins=((1, 1), (1, 1)))
        assert np.sum(gradient.numpy() * other) == pytest.approx(np.sum(moved * g))
