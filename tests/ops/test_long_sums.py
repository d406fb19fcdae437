"""Sums of very many float32 terms, against the same sums in float64."""

import numpy as np
import pytest
import scipy.sparse

import graphdl as gd

pytestmark = pytest.mark.gpu
ON_HOST = pytest.mark.cuda_host  # the others would take minutes with the GPU's threads run one after another

TENTH = np.float32(0.1)


@pytest.mark.parametrize("height, count", [pytest.param(2, 20_000, marks=ON_HOST), (300, 40_000), (100_000, 40_000)])
def test_a_scatter_of_many_terms_into_few_rows(run, height, count):
    rows = np.where(np.arange(count) % 100 == 3, height - 1, 0)
    start, values = np.arange(2 * height, dtype="f").reshape(-1, 2), np.full((count, 2), TENTH)
    expected = start.astype(float)
    np.add.at(expected, rows, values.astype(float))
    result = run(lambda x, rows, values: gd.asarray(x).at[rows].add(values))(start, rows, values)
    assert result.dtype == gd.float32
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-6)


@ON_HOST
def test_the_gradient_of_a_row_that_is_looked_up_often(run):
    slope = run(gd.grad(lambda w, rows: w[rows].mean()))(np.ones(500, "f"), np.zeros(50_000, int))
    np.testing.assert_allclose(slope.numpy(), np.eye(500)[0], rtol=1e-6)


def test_a_long_sparse_product_and_its_gradient(run):
    row = scipy.sparse.csr_array(np.full((1, 50_000), TENTH))
    product = run(lambda a, x: a @ gd.asarray(x))(row, np.ones(50_000, "f"))
    slope = run(gd.grad(lambda w, a: (a @ w).sum()))(np.ones(1, "f"), row.T)
    assert product.dtype == slope.dtype == gd.float32
    assert [product.item(), slope.item()] == pytest.approx([5000, 5000], rel=1e-6)


@ON_HOST
@pytest.mark.parametrize("left, right", [((), ()), ((), (2,)), ((3,), ()), ((2, 3), (2,))])
@pytest.mark.parametrize("depth", [2**17, 2**17 + 5])
def test_a_long_product(run, left, right, depth):
    a = np.ones((*left, depth), "f") * np.arange(1, np.prod(left) + 1, dtype="f").reshape(*left, 1)
    b = np.full((*left[:-1], depth, *right), TENTH)
    b.reshape(-1)[-3:] = 100
    result = run(gd.matmul)(a, b)
    assert result.dtype == gd.float32
    np.testing.assert_allclose(result.numpy(), a.astype(float) @ b, rtol=1e-4)
