"""The array API standard's namespace, and the edges that the drawn cases of test_ops.py do not reach."""

import functools
import math

import numpy as np
import pytest
import scipy.special

import graphdl as gd

pytestmark = pytest.mark.cuda_host

INF, NAN = math.inf, math.nan
MATRIX = np.random.default_rng(0).normal(size=(4, 6))


def slope(function):
    return gd.grad(lambda x: gd.sum(function(x)))


def test_the_namespace_describes_itself():
    x, info = gd.ones(2, "float32"), gd.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version=gd.__array_api_version__) is gd
    with pytest.raises(ValueError, match=r"2024\.12"):
        x.__array_namespace__(api_version="2099.12")
    assert x.to_device(info.default_device()).device in info.devices()
    assert list(info.dtypes(kind="signed integer")) == ["int32", "int64"]
    assert all(gd.empty(1, dtype).dtype == dtype for dtype in info.dtypes().values())
    assert info.default_dtypes()["real floating"] == gd.asarray(0.5).dtype
    assert (gd.finfo(x).eps, gd.iinfo(gd.uint8).max) == (2.0**-23, 255)
    assert [gd.can_cast(x, gd.float64), gd.can_cast(gd.float64, gd.float32)] == [True, False]
    assert gd.isdtype(x.dtype, ("integral", "real floating")) and not gd.isdtype(x.dtype, "integral")
    assert gd.asarray(x, copy=False).tolist() == [1, 1]
    with pytest.raises(ValueError, match="copy=False"):
        gd.asarray([1.0], copy=False)


def test_a_number_stays_weak_as_an_argument(run):
    result = run(lambda x, n: (gd.hypot(x, n), gd.zeros(1, gd.result_type(x, n))))(np.float32([3]), 4.0)
    assert [(x.dtype, x.item()) for x in result] == [(gd.float32, 5), (gd.float32, 0)]


def test_methods_and_numpys_functions_are_numpys():
    cube = MATRIX.reshape(2, 4, 3)
    uses = [
        *(lambda x: x.transpose(1, 0, 2), lambda x: x.transpose(), lambda x: x.swapaxes(0, 2), lambda x: x.flatten()),
        *(lambda x: x.cumsum(), lambda x: x.cumprod(1), lambda x: x.round(1), lambda x: x.repeat(2, 1)),
        *(lambda x: x.std(0, ddof=1), lambda x: x.dot(x[0, 0]), lambda x: x.trace(), lambda x: x.copy().real),
        *(lambda x: x.take([1], 2), lambda x: x.argsort(), lambda x: x.nonzero()[1], lambda x: 1 << x.argsort() >> 1),
        *(np.trace, np.linalg.trace, np.diagonal, np.linalg.diagonal, np.cumsum, np.arctan, np.linalg.norm),
        *(scipy.special.gammaln, scipy.special.digamma),
    ]
    for use in uses:
        np.testing.assert_allclose(use(gd.tensor(cube)).numpy(), use(cube), rtol=1e-12, strict=True)


def test_shapes_that_depend_on_data_work_eagerly_and_are_refused_under_a_trace():
    data = np.array([[3, NAN, 0], [3, -1, NAN]])
    for name in ("nonzero", "unique_all", "unique_counts", "unique_inverse"):
        for ours, theirs in zip(getattr(gd, name)(data), getattr(np, name)(data), strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    assert slope(gd.unique_values)(np.array([2.0, 1, 2])).tolist() == [1, 1, 0]
    for function in (gd.nonzero, gd.unique_values, lambda x: gd.repeat(x, x)):
        with pytest.raises(gd.TraceError, match="shape"):
            gd.compile(function)(np.arange(3))


def test_exact_results_are_exact(run):
    twos, tens = np.arange(-1000.0, 1000), np.arange(23.0)
    halves = np.array([-2.5, -0.5, -0.2, 0.49999999999999994, 0.5, 1.5, 2.0**52 + 1, INF])
    found = run(lambda *x: (gd.log2(x[0]), gd.log10(x[1]), gd.round(x[2]), gd.trunc(x[2])))(2**twos, 10**tens, halves)
    for ours, expected in zip(found, (twos, tens, np.round(halves), np.trunc(halves))):
        assert (ours.numpy() == expected).all() and (np.signbit(ours.numpy()) == np.signbit(expected)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_sided_and_gamma_functions_keep_their_digits(run, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    a = np.ldexp(rng.uniform(-1, 1, 3000), rng.integers(info.minexp + 40, info.maxexp - 1, 3000)).astype(dtype)
    b = (a * rng.uniform(-1.5, 1.5, 3000)).astype(dtype)
    x = np.concatenate([abs(a), rng.uniform(0, 30, 500), 1.4616 + rng.uniform(1e-3, 0.1, 500)]).astype(dtype)
    found = run(lambda a, b, x: (gd.hypot(a, b), gd.atan2(a, b), gd.digamma(x)))(a, b, x)
    for ours, expected in zip(found, (np.hypot(a, b), np.atan2(a, b), scipy.special.digamma(x.astype(float)))):
        np.testing.assert_allclose(ours.numpy(), expected, rtol=8 * info.eps)


def test_slopes_where_the_cases_of_a_formula_meet(run):
    table = [
        *((f, 0, 1) for f in (gd.sinh, gd.asinh, gd.asin, gd.atan, gd.atanh, gd.tan)),
        *(
            (gd.asin, 1, INF),
            (gd.acos, -1, -INF),
            (gd.acosh, 1, INF),
            (gd.atan, INF, 0),
            (gd.asinh, 2.0**600, 2.0**-600),
        ),
        *((slope(gd.cosh), 0, 1), (lambda x: gd.hypot(x, 0), 0, 0), (lambda x: gd.atan2(x, 2.0**600), 0, 2.0**-600)),
    ]
    found = run(lambda xs: [slope(f)(x) for (f, _, _), x in zip(table, xs)])(np.array([x for _, x, _ in table]))
    assert [g.item() for g in found] == [expected for _, _, expected in table]


def test_the_derivatives_of_lgamma_are_the_polygamma_functions():
    x, derivative = np.array([1e-3, 0.5, 1.4616321449683622, 7, 1e9, -0.5, -2.3]), slope(gd.lgamma)
    for order in (1, 2, 3):
        derivative = slope(derivative)
        np.testing.assert_allclose(derivative(x).numpy(), scipy.special.polygamma(order, x), rtol=1e-11)


def test_zeros_and_ties_in_running_products_and_extremes(run):
    def gradients(x, values):
        products = slope(gd.cumulative_prod)(x)
        return products, *gd.grad(lambda x, v: gd.sum(x.at[[0, 0, 0, 2, 3]].max(v)), (0, 1))(x, values)

    found = run(gradients)(np.array([2.0, 0, 3, 5]), np.array([4.0, 4, 1, 3, 0]))
    assert [g.tolist() for g in found] == [[1, 38, 0, 0], [0, 1, 0.5, 1], [0.5, 0.5, 0, 0.5, 0]]


def test_products_survive_pairs_that_leave_the_range(run):
    x = np.array([[1, 0, 1e200, 1e200], [1e-200, 1e-100, 1e200, -1e200], [3, 5, np.inf, 0], [2, NAN, 0, 1]])
    running, total = run(lambda x: (gd.cumulative_prod(x, axis=1), gd.prod(x[::2], axis=1)))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(running.numpy(), np.cumprod(x, 1), rtol=1e-15)
    np.testing.assert_array_equal(total.numpy(), [0, NAN])


def test_the_gradient_of_det_is_the_cofactors_at_any_rank(run):
    x = np.array([[[1.0, 2], [2, 4]], [[0, 3], [0, -1]], [[0, 0], [0, 0]], [[1, 2], [3, 4]], [[1, 0], [0, 1]]])
    signs, gradient = np.array([[1, -1], [-1, 1]]), slope(gd.linalg.det)
    first, second = run(lambda x: (gradient(x), slope(gradient)(x)))(x)
    np.testing.assert_allclose(first.numpy(), x[:, ::-1, ::-1] * signs, atol=1e-14)
    np.testing.assert_allclose(second.numpy(), [signs] * 5, atol=1e-14)


def test_a_slice_that_does_not_fit_reports_its_start_as_given(run):
    take = run(lambda start: gd.dynamic_slice(gd.arange(5), [start], [3]))
    assert take(np.array(-3)).tolist() == [2, 3, 4]
    with pytest.raises(IndexError, match="start -2"):
        take(np.array(-2))


def test_topk_of_long_rows_with_ties_and_nan(run):
    x = np.random.default_rng(0).integers(0, 40, (5, 1100)).astype("float32")
    x[0, [5, 9]], x[1], x[2, 3:] = NAN, 7, NAN
    largest, smallest = run(lambda x: (gd.topk(x, 30), gd.topk(x, 30, largest=False)))(x)
    assert largest.indices.tolist() == np.argsort(-np.nan_to_num(x, nan=99), stable=True)[:, :30].tolist()
    assert smallest.indices.tolist() == np.argsort(x, stable=True)[:, :30].tolist()


def test_equal_values_spoil_only_the_gradients_of_their_own_vectors(run):
    def gradients(a):
        uses = [gd.linalg.eigvalsh, gd.linalg.svdvals, gd.linalg.pinv, lambda a: gd.linalg.eigh(a)[1][:, 2] ** 4]
        return [slope(use)(a) for use in uses], slope(lambda a: gd.linalg.eigh(a)[1][:, 0])(a)

    defined, arbitrary = run(gradients)(np.diag([1.0, 1, 2]))
    expected = [np.eye(3), np.eye(3), -np.outer([1, 1, 0.5], [1, 1, 0.5]), np.zeros((3, 3))]
    np.testing.assert_allclose([g.numpy() for g in defined], expected, atol=1e-12)
    tangent = gd.jvp(lambda a: gd.linalg.eigh(a)[1], (np.eye(2),), (np.ones((2, 2)),))[1]
    assert not np.isfinite(arbitrary.numpy()).all() and not np.isfinite(tangent.numpy()).all()


def test_the_cases_that_a_formula_does_not_take_raise_no_alarm():
    with gd.stop_at_non_finite():
        assert gd.asinh(np.array([0, 1e300])).tolist() == pytest.approx([0, math.asinh(1e300)])
        assert gd.linalg.pinv(np.diag([2.0, 0])).tolist() == [[0.5, 0], [0, 0]]
        assert gd.random.gamma(1, size=2000).min() > 0 == gd.random.choice(2, replace=False, p=[1, 0])


def test_gradients_that_do_not_exist_are_refused(run):
    for use in (lambda a: gd.linalg.svd(a).U, lambda a: gd.linalg.qr(a, mode="complete").Q):
        with pytest.raises(ValueError, match="complete a basis"):
            run(slope(use))(MATRIX.T)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        run(slope(lambda a: gd.linalg.slogdet(a).logabsdet))(np.ones((2, 2)))


def _uses_of_other_libraries():
    einops, extra = pytest.importorskip("einops.array_api"), pytest.importorskip("array_api_extra")
    return [
        lambda x: einops.rearrange(x, "a (b c) -> c (a b)", c=2),
        lambda x: einops.reduce(einops.repeat(x, "a b -> a b c", c=2), "a (b d) c -> b c", "max", d=2),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "a *"), "a *")[1],
        lambda x: extra.kron(extra.cov(x), extra.sinc(x)),
        lambda x: extra.apply_where(extra.isclose(x, abs(x)), (x,), lambda y: y * y, fill_value=0.0),
    ]


@pytest.mark.cpu_only
def test_other_libraries_code_differentiates_and_stays_compiled():
    uses, runs = _uses_of_other_libraries(), []

    def cost(use, x):
        return (use(x) ** 2).sum()

    def step(use, x):
        runs.append(1)
        return gd.value_and_grad(lambda x: cost(use, x))(x)

    compiled = [gd.compile(functools.partial(step, use)) for use in uses]
    for _ in range(3):
        before, results = len(runs), [function(MATRIX) for function in compiled]
    assert len(runs) == before
    direction = np.random.default_rng(1).normal(size=MATRIX.shape)
    for use, (value, gradient) in zip(uses, results):
        ahead, behind = (cost(use, MATRIX + step * direction) for step in (1e-6, -1e-6))
        assert value.item() == pytest.approx(cost(use, MATRIX))
        assert gd.sum(gradient * direction).item() == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)
