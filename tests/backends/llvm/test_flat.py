"""Flat element-wise functions: one machine code for arrays of every shape."""

import numpy as np
import pytest

import graphdl as gd
from graphdl.backends.llvm import LLVMBackend
from graphdl.backends.llvm.target import host_target


def flat(f, *examples, bits=512):
    return LLVMBackend(host_target(bits)).elementwise(gd.compile(f).graph(*examples))


def several(x, rate, n):
    return gd.tanh(x) * gd.exp(rate) + x**3, n > 2, x, gd.zeros_like(n)


@pytest.mark.parametrize("bits", [512, 256, 128])
def test_an_element_has_the_same_bits_at_any_length_and_place(bits):
    rng = np.random.default_rng(0)
    x, rate, n = rng.normal(size=400_003).astype("float32"), np.float32(0.5), rng.integers(5, size=400_003)
    f = flat(several, x[:7], np.asarray(rate), n[:7], bits=bits)
    whole = f(x, rate, n)  # long enough for the threads
    for got, expected in zip(whole, (np.tanh(x) * np.exp(rate) + x**3, n > 2, x, np.zeros_like(n)), strict=True):
        assert got.dtype == expected.dtype
        assert not np.shares_memory(got, x)
        np.testing.assert_allclose(got.astype(float), expected, rtol=1e-5)
    for start, shape in [(0, (0,)), (3, ()), (5, (1,)), (1, (15,)), (2, (4, 4)), (9, (3, 1, 11))]:
        part = slice(start, start + int(np.prod(shape)))
        for got, expected in zip(f(x[part].reshape(shape), rate, n[part].reshape(shape)), whole):
            np.testing.assert_array_equal(got, expected[part].reshape(shape), strict=True)


def test_an_op_that_is_not_element_wise_is_refused():
    with pytest.raises(ValueError, match="sum"):
        flat(lambda x: x - x.sum(), np.ones(7))
