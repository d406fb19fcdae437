"""`scipy_matrix @ tensor` rests on how SciPy names a private method. These tests fail if that changes."""

import numpy as np
import pytest
from scipy import sparse

import graphdl as gd

DENSE = np.array([[1.0, 0, 2], [0, 3, 0]])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("family", ["array", "matrix"])
def test_scipy_hands_the_product_to_the_tensor(layout, family):
    matrix = getattr(sparse, f"{layout}_{family}")(DENSE)
    assert gd.grad(lambda w: (matrix @ w).sum())(np.ones(3)).tolist() == DENSE.sum(0).tolist()


def test_other_callers_see_the_data():
    x = gd.tensor([1.0, 2.0])
    assert not hasattr(x, "__array_interface__")
    assert np.asarray(x).tolist() == [1, 2]
