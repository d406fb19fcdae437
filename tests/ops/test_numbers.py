"""Overflow, long sums, dtypes, range checks and rewrites; and the accuracy of the native functions."""

import math

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import graphdl as gd
from graphdl import nn

pytestmark = pytest.mark.cuda_host

INF, NAN = math.inf, math.nan
FLOATS = ["float32", "float64"]


def slope(f):
    return gd.grad(lambda x: gd.sum(f(x)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_overflow_in_any_vector_lane_or_tail(run, dtype):
    x = np.resize(np.array([-5000, -500, 95, 500, 5000], dtype), 33)
    up, flat = (x > 0) * 1.0, np.zeros(33)
    table = [
        (gd.sigmoid, up, flat),
        (gd.tanh, np.sign(x), flat),
        (gd.erf, np.sign(x), flat),
        (gd.softplus, x * up, up),
        (gd.log_sigmoid, x * (1 - up), 1 - up),
        (lambda x: gd.logsumexp(gd.stack([x, 0 * x]), 0), x * up, up),
        (lambda x: gd.softmax(gd.stack([x, 0 * x], 1), 1)[:, 0], up, flat),
        (lambda x: gd.log_softmax(gd.stack([x, 0 * x], 1), 1)[:, 0], x * (1 - up), 1 - up),
    ]
    found = run(lambda x: [(f(x), slope(f)(x)) for f, _, _ in table])(x)
    for actual, (_, *expected) in zip(found, table):
        np.testing.assert_allclose([y.numpy() for y in actual], expected, atol=1e-30)


@pytest.mark.parametrize("size", [60, 6000])
def test_a_confidently_wrong_loss_keeps_its_slope(run, size):
    losses = [
        lambda x: nn.binary_cross_entropy_with_logits(x, gd.ones_like(x)),
        lambda x: nn.binary_cross_entropy_with_logits(-x, gd.zeros_like(x)),
        lambda x: nn.cross_entropy(gd.stack([x, 0 * x], 1), [0]),
    ]
    for loss, g in run(lambda x: [gd.value_and_grad(f)(x) for f in losses])(np.float32([-size])):
        assert (loss.item(), g.item()) == (size, -1)


def test_a_running_sum_does_not_stall(run):
    assert run(lambda: gd.mean(gd.ones((2**25, 2), "float32"), axis=0))().tolist() == [1, 1]


def test_long_sums_stay_accurate_in_every_layout(run):
    n, tenth = 2**20, float(np.float32(0.1))

    def sums(x):
        gradient = gd.grad(lambda b: gd.sum((x + b) * x))(gd.zeros(2, "float32"))
        by_layout = [gd.sum(x, 0), gd.sum(x.T, 1), gd.sum(x) / 2, gd.sum(x[::-1, 0]), gd.sum(x.reshape(2, n), 1)]
        return [*by_layout, gd.cumulative_sum(x, 0)[-1], gradient]

    for total in run(sums)(np.full((n, 2), tenth, "float32")):
        np.testing.assert_allclose(total.numpy(), n * tenth, rtol=2e-6)


def test_variance_does_not_cancel(run):
    assert run(gd.var)(np.float32([1e6 - 1, 1e6 + 1] * 4)).item() == 1


def test_float32_stays_float32(run):
    functions = [
        *(lambda x: gd.max(x, axis=1), lambda x: x**2, lambda x: 2.5**x, lambda x: x / 3 - 0.1, lambda x: x[[0, 0]]),
        *(lambda x: gd.where(x > 1, x, 0.5), lambda x: gd.clip(x, 0, 1.5), lambda x: gd.pad(x, 1, constant_values=0.1)),
        *(gd.mean, gd.std, gd.prod, gd.logsumexp, gd.erf, gd.softplus, gd.sort, gd.linalg.vector_norm),
        lambda x: gd.softmax(x, 1),
        *(lambda x: gd.cumulative_sum(x, 0), lambda x: x.at[0].set(0.1), lambda x: x * (x > 1), gd.linalg.cholesky),
    ]
    found = run(lambda x: [(f(x), slope(f)(x)) for f in functions])(gd.tensor([[2, 1], [1, 2]], "float32"))
    assert {y.dtype for pair in found for y in pair} == {gd.float32}


def test_a_gradient_has_the_dtype_of_its_source(run):
    found = run(gd.grad(lambda a, b: gd.sum(a @ b + a * b), argnums=(0, 1)))(np.eye(2, dtype="float32"), np.eye(2))
    assert [g.dtype for g in found] == [gd.float32, gd.float64]


def test_integers_beside_floats_are_not_truncated(run):
    def mixed(x):
        return [gd.clip(x, -0.5, 0.5), gd.where(x == 0, x, x / 4), gd.minimum(gd.maximum(x, -0.5), 0.5), x * 0.25]

    assert [y.tolist() for y in run(mixed)(np.array([-2, 0, 2]))] == [[-0.5, 0, 0.5]] * 4


OUT_OF_RANGE = {
    "index": lambda x, i: x[i],
    "negative index": lambda x, i: x[-1 - i],
    "second axis": lambda x, i: gd.stack([x, x])[0, i],
    "unused result": lambda x, i: (x[i], x)[1],
    "vector tail": lambda x, i: x[gd.zeros(33, "int64").at[-1].set(i)],
    "huge unsigned": lambda x, i: x[gd.astype(2 - i, "uint64")],
    "set": lambda x, i: x.at[i].set(0),
    "add": lambda x, i: x.at[i[None]].add(1),
    "take_along_axis": lambda x, i: gd.take_along_axis(x, i[None], 0),
    "label": lambda x, i: nn.cross_entropy(x[None], i[None]),
    "inside a loop": lambda x, i: gd.scan(lambda c, j: (c + x[j], None), x, gd.stack([0 * i, i]))[0],
}


@pytest.mark.parametrize("form", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_and_changes_nothing(run, form):
    w = gd.Variable([1.0, 2.0, 3.0])

    @run
    def step(i):
        w.assign(w + 1 + 0 * gd.sum(OUT_OF_RANGE[form](w, gd.asarray(i))))

    with pytest.raises(IndexError, match="out of range"):
        step(np.array(3))
    assert w.tolist() == [1, 2, 3]
    step(np.array(2))
    assert w.tolist() == [2, 3, 4]


IDENTITIES_THAT_FAIL = [
    *("sqrt(x**2)", "sqrt(x)**2", "exp(log(x))", "log(exp(x))", "(x**2)**0.5", "x**0.5", "x**0", "1**x", "x**-1"),
    *("x * 0", "0 / x", "x - x", "x / x", "x + 0", "0 - x", "x * 1e300 / 1e300", "(x + 1e30) - 1e30"),
    *("x == x", "~(x < 1)", "maximum(x, -inf)", "where(x > 0, x, 0)", "astype(astype(x, 'float32'), 'float64')"),
]


def test_rewrites_keep_nan_infinity_and_signed_zeros(run):
    @gd.pure
    def evaluate(module, x):
        return [eval(text, {**vars(module), "x": x, "inf": INF}) for text in IDENTITIES_THAT_FAIL]

    x = np.array([-3, INF, -INF, NAN, 2, 0, -0.0, 1e200, 0.1])
    with np.errstate(all="ignore"):
        expected = evaluate(np, x)
    for text, actual, wanted in zip(IDENTITIES_THAT_FAIL, run(lambda x: evaluate(gd, gd.asarray(x)))(x), expected):
        np.testing.assert_allclose(actual.numpy(), wanted, rtol=1e-15, err_msg=text, strict=True)
        assert (np.signbit(actual.numpy()) == np.signbit(wanted))[wanted == 0].all(), text


def test_zeros_of_a_sparse_operand_count_for_nothing(run):
    repeated = scipy.sparse.coo_array(([1.0, 2.0, 0.0], ([0, 0, 1], [1, 1, 0])), shape=(2, 2))
    assert run(gd.matmul)(repeated, np.array([INF, 5])).tolist() == [15, 0]


def test_least_squares_of_short_rank(run):
    a, b = np.array([[1.0, 2], [2, 4], [3, 6]]), np.array([1.0, 0, 2])
    (x, residuals, rank, singular), expected = run(gd.linalg.lstsq)(a, b), np.linalg.lstsq(a, b)
    np.testing.assert_allclose([x.numpy(), singular.numpy()], expected[::3], atol=1e-14)
    np.testing.assert_allclose(residuals.numpy(), [np.sum((a @ expected[0] - b) ** 2)])
    assert rank.item() == 1


def whole_range(dtype):
    """Normal numbers of every size, the stretches where the functions bend or overflow, and the special values."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.ldexp(rng.uniform(1, 1.99, 50_000), rng.integers(info.minexp, info.maxexp, 50_000))
    near_one = 1 + np.ldexp(rng.uniform(-1, 1, 5000), rng.integers(-info.nmant, 0, 5000))
    stretches = [rng.uniform(0, end, 20_000) for end in (1, 5, 110, 760, 2e6)]
    edges = [0, INF, NAN, 1, info.max, info.tiny, *np.log([info.max, info.tiny]) * (1 - info.eps)]
    x = np.concatenate([sizes, near_one, *stretches, np.arange(5000) * (np.pi / 2), edges]).astype(dtype)
    return np.concatenate([x, -x])


# The largest error, in units of the last place. The references are NumPy's and SciPy's, in the next wider float.
ACCURACY = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 3),
    "log": (np.log, 4),
    "log1p": (np.log1p, 5),
    "sqrt": (np.sqrt, 1),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tanh": (np.tanh, 4),
    "sigmoid": (scipy.special.expit, 4),
    "erf": (lambda x: scipy.special.erf(x.astype(float)), 5),
    "softplus": (lambda x: np.logaddexp(x, 0), 6),
    **{name: (getattr(np, name), 6) for name in ("tan", "asin", "acos", "atan", "log2", "log10")},
    **{name: (getattr(np, name), 6) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ACCURACY)
@pytest.mark.cpu_only  # of the CPU's own exp, log and so on
def test_native_functions_are_accurate_over_their_whole_range(name, dtype):
    x, (reference, ulps), tiny = whole_range(dtype), ACCURACY[name], np.finfo(dtype).tiny
    f = getattr(gd, name)
    vector, scalars = gd.compile(lambda x: (f(x), gd.scan(lambda _, y: (None, f(y)), None, x)[1]), backend="llvm")(x)
    with np.errstate(all="ignore"):
        exact = reference(x.astype(float if dtype == "float32" else np.longdouble))
        rounded = exact.astype(dtype)
        for actual in (vector.numpy(), scalars.numpy()):
            special = ~np.isfinite(rounded) | (x == 0)
            np.testing.assert_array_equal(actual[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])
            assert (np.signbit(actual) == np.signbit(rounded))[special & (rounded == 0)].all()
            flushed = (actual == 0) & (np.abs(exact) < 2 * tiny)
            error = np.abs(actual - exact) / np.spacing(np.abs(rounded))
            error = np.where(np.isfinite(rounded) & ~flushed, error, 0)
            assert error.max() <= ulps, f"{error.max():.1f} units at {x[error.argmax()]!r}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(70, 64, 400), (33, 331, 200), (1100, 65, 129)])
def test_a_product_of_mostly_zeros_still_meets_nan_and_infinity(backend, dtype, rows, depth, columns):
    rng = np.random.default_rng(0)
    product = gd.compile(lambda a, b, transposed: (a @ b, a @ transposed.T + 1), backend=backend)
    for density in (0, 0.1, 0.5, np.linspace(0, 1, rows)[:, None]):
        a = (rng.integers(1, 5, (rows, depth)) * (rng.random((rows, depth)) < density)).astype(dtype)
        b = rng.integers(-4, 5, (depth, columns)).astype(dtype)
        a[-2, 5], b[0, 3], b[-1, -1], b[depth // 2, 100] = NAN, NAN, INF, -INF
        with np.errstate(invalid="ignore"):
            expected = np.einsum("ik,kj->ij", a, b)
        np.testing.assert_array_equal(product(a, b, b.T.copy()), [expected, expected + 1])


@pytest.mark.parametrize("shape", [(1,), (1, 1), (3,)])
def test_the_root_of_minus_infinity_is_nan_at_any_size(run, shape):
    assert np.isnan(run(lambda x: gd.asarray(x) ** 0.5)(np.full(shape, -INF)).numpy()).all()
