"""An oracle for bfloat16 that works on values, where the backends work on bits."""

import numpy as np

_rng = np.random.default_rng(0)

_TIES = 1 + np.array([1, 3, 255]) * 2.0**-8
_NANS = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000], "uint32").view("float32")
_ENDS = [0, 1, 2.0**-126, 3.38e38, 3.4e38, np.inf]
_SIZES = np.concatenate([_TIES, _TIES + 2.0**-23, _TIES - 2.0**-23, _ENDS]).astype("float32")
EDGES = np.concatenate([_SIZES, -_SIZES, _NANS])


def rounded(x):
    """As float64."""
    with np.errstate(all="ignore"):
        fraction, exponent = np.frexp(x.astype("float64"))
        return np.ldexp(np.round(fraction * 256) / 256, exponent).astype("float32").astype("float64")


def normal(*shape):
    return _rng.normal(size=shape).astype("float32")


def assert_close(got, wanted):
    """Within the error of float32 sums, which is far below that of rounding an operand."""
    got = np.asarray(got.detach() if hasattr(got, "detach") else got)
    assert (got.dtype, got.shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=3e-6 * max(np.abs(wanted).max(), 1))
