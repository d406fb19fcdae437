"""The generated kernels and their launches, at sizes that take each path, against NumPy."""

import os
import signal

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, note
from numpy.testing import assert_allclose, assert_array_equal

import graphdl as gd
from graphdl import conformance, nn, optim
from graphdl.backend import get_backend
from graphdl.node import OPS
from support import DEVICE
from support.random_programs import programs
from support.rounding import Bounds, assert_within

pytestmark = pytest.mark.cuda_host

rng = np.random.default_rng(0)
on_the_stand_in = pytest.mark.skipif(DEVICE != "cuda-host", reason="only the stand-in counts its traffic")


def on_gpu(function):
    return gd.compile(function, backend="cupy")


def test_every_primitive_has_an_eager_kernel():
    assert OPS.keys() - get_backend("cupy").kernels.keys() == {"scan", "while"}


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_conformance(check):
    with gd.device("cuda"):
        check("cupy")


@pytest.mark.parametrize("order", [0, 1, 2])
def test_random_programs_agree_with_the_cpu(order):
    def outcome(program, wrap):
        step, arguments, variables = program.instantiate()
        step = wrap(step)
        gd.random.seed(0)
        return [gd.asarray(x) for x in (*[x for _ in range(1 + bool(variables)) for x in step(*arguments)], *variables)]

    @given(programs([order]))
    def agrees(program):
        note(repr(program))
        gd.random.default_generator.state.buffer(writable=False)  # the bounds read arrays on the CPU
        with Bounds().tracking() as bounds, gd.no_compile():
            expected = [x._value for x in outcome(program, lambda f: f)]
        for name, wrap in (("eager", lambda f: f), ("compiled", on_gpu)):
            with gd.device("cuda"):
                found = outcome(program, wrap)
            for i, (actual, value) in enumerate(zip(found, expected, strict=True)):
                assert_within(actual.numpy(), np.asarray(value), bounds.radius(value), f"{name}, result {i}")

    agrees()


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (33, 257), (700, 2), (2, 70_001), (5_001, 33), (5, 300, 7)])
def test_reductions_of_every_layout(shape):
    x = rng.integers(-50, 50, shape).astype(np.float32)  # whole numbers add up exactly in any order
    axes = [*range(x.ndim), None]

    def reductions(xp, x):
        totals = [f(x, axis=axis) for f in (xp.sum, xp.max, xp.argmin) for axis in axes]
        return [*totals, *(xp.cumulative_sum(x, axis=axis) for axis in axes[:-1]), xp.sum(x * x[0], axis=(0, -1)) + 1]

    for found, expected in zip(on_gpu(lambda x: reductions(gd, x))(x), reductions(np, x.astype(float))):
        assert_allclose(found.numpy(), expected, rtol=1e-7)


def test_a_long_sum_does_not_stall_and_running_sums_never_fall():
    assert gd.sum(gd.tensor([2**24] + [1] * 1000, "float32", device="cuda")).item() == 2**24 + 1000
    weights = rng.random(50_000) * (rng.random(50_000) < 0.5)
    steps = np.diff(gd.cumulative_sum(gd.tensor(weights, device="cuda")).numpy())
    assert (steps >= 0).all() and not steps[weights[1:] == 0].any()


@pytest.mark.parametrize(
    ("entries", "row"), [(1, (3,)), (2, ()), (16, (2,)), (17, ()), (5000, ()), (700, (37,)), (100, (3, 5))]
)
def test_scatters_write_in_order(entries, row):
    x, rows = rng.integers(99, size=(50, *row)).astype(np.float32), np.minimum(rng.zipf(1.5, entries), 49)
    values = rng.integers(999, size=(entries, *row)).astype(np.float32)  # whole numbers add up exactly in any order
    written, added = on_gpu(lambda x, i, v: (x.at[i].set(v), x.at[i].add(-v)))(x, rows, values)
    last, total = x.copy(), x.copy()
    for i, value in zip(rows, values):
        last[i], total[i] = value, total[i] - value
    assert_array_equal(written.numpy(), last)
    assert_array_equal(added.numpy(), total)


def test_the_sums_of_a_scatter_repeat():
    rows, values = np.minimum(rng.zipf(1.3, 3000), 99), rng.lognormal(0, 5, (3000, 4)).astype(np.float32)
    add = on_gpu(lambda i, v: gd.zeros((100, 4)).at[i].add(v))
    expected = np.zeros((100, 4))
    np.add.at(expected, rows, values)
    assert_allclose(add(rows, values).numpy(), expected, rtol=1e-5)
    assert len({add(rows, values).numpy().tobytes() for _ in range(5)}) == 1


def test_a_scatter_may_advance_the_variable_that_gives_its_rows():
    from graphdl.ops.windows import scatter

    place = gd.Variable(np.arange(500), trainable=False, device="cuda")

    def step(x):
        place.assign(place + 1)
        return scatter(gd.zeros(501), gd.asarray(place), x, add=True)

    assert_array_equal(on_gpu(step)(np.ones(500)).numpy(), np.arange(501) > 0)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_sparse_products(dtype):
    matrix = scipy.sparse.csr_array(rng.poisson(0.2, (40, 90)).astype(dtype))
    x = rng.integers(9, size=(90, 7)).astype(dtype)
    for product in (gd.matmul, gd.compile(gd.matmul)):
        assert_array_equal(product(matrix, gd.tensor(x, device="cuda")).numpy(), matrix @ x, strict=True)


@pytest.fixture(params=["own kernels", "cuBLAS"])
def either_kind_of_product(request, monkeypatch):
    if request.param == "cuBLAS":
        monkeypatch.setattr("graphdl.backends.cupy.commands._LARGE_PRODUCT", 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("batch", "rows", "terms", "columns"),
    [((), 1, 130, 45), ((), 17, 3001, 9), ((2, 3), 19, 21, 18), ((), 301, 70, 330), ((65,), 66, 35, 65)],
)
def test_products_in_tiles_of_every_size(batch, rows, terms, columns, dtype):
    a, b = (rng.integers(-9, 9, (*batch, *shape)).astype(dtype) for shape in ((rows, terms), (terms, columns)))
    a[..., 0, 0] = np.inf  # which must not meet the zeros at a tile's edge

    def products(a, b, a_turned, b_turned):
        return a @ b, a_turned.mT @ b_turned.mT - b[..., :1, :]

    operands = a, b, a.mT.copy(), b.mT.copy()
    with np.errstate(invalid="ignore"):
        for found, expected in zip(on_gpu(products)(*operands), products(*operands)):
            assert_array_equal(found.numpy(), expected, strict=True)


def test_products_of_views_and_in_full_precision(either_kind_of_product):
    a, b = 1 + 2.0**-12 * rng.integers(4, size=(2, 3, 64, 64)).astype(np.float32)  # TF32 would round these to 1

    def products(a, b):
        return a[0].T @ b[1], a[1, ::-1, ::2] @ b[2, :32, 3:] * 2, a @ b.mT, a[:, :1] @ b[::-1] - 1, a[0, 0] @ b[0]

    on_device = [gd.tensor(x, device="cuda") for x in (a, b)]
    for found in (products(*on_device), gd.compile(products)(*on_device)):
        for actual, expected in zip(found, products(a.astype(float), b.astype(float))):
            assert_allclose(actual.numpy(), expected, rtol=2e-5)


@pytest.mark.parametrize("bad", [5, -6, -(2**40), np.uint64(2**63 + 1)])
def test_the_first_bad_index_is_named_and_nothing_is_written(bad, either_kind_of_product):
    w = gd.Variable(np.eye(5), device="cuda")

    def step(i):
        picked = gd.sum(w[i])
        w.assign(w @ (w + 1))
        return picked

    rows = np.zeros(3000, np.asarray(bad).dtype)
    rows[[1234, 1500, 2999]] = bad, 7, 8
    for function in (step, compiled := on_gpu(step)):
        with pytest.raises(IndexError, match=f"^index {bad} is out of range for size 5\n.*$"):
            function(rows)
        assert_array_equal(w.numpy(), np.eye(5))
    assert compiled(rows * 0).item() == 3000


def test_a_failed_check_stops_a_loop_that_writes_straight_to_a_variable():
    w = gd.Variable(np.zeros((1, 3)), device="cuda")

    @gd.compile
    def step(i, x):
        picked = gd.arange(4)[i].sum()
        w.assign(gd.scan(lambda carry, row: (carry, row + 1), gd.zeros(()), x)[1])
        return picked

    with pytest.raises(IndexError):
        step(np.array([9]), np.ones((1, 3)))
    assert not w.numpy().any()


def test_a_product_can_give_indices():
    a, table = rng.integers(3, size=(32, 32)).astype(np.float32), np.arange(200) ** 2
    pick = on_gpu(lambda table, a: table[(a @ a).astype("int64")])
    assert_array_equal(pick(table, a).numpy(), table[(a @ a).astype(int)])
    with pytest.raises(IndexError, match=f"^index {100 * int(a[0] @ a[:, 0])} "):
        pick(table, 10 * a)


def test_a_loop_reads_parts_of_flipped_items():
    x = rng.normal(size=(4, 3))
    total = on_gpu(lambda x: gd.scan(lambda total, row: (total + row[1:], None), x[0, :2] * 0, x[::-1, ::-1])[0])
    assert_allclose(total(x).numpy(), x[:, ::-1][:, 1:].sum(0))


def test_a_failed_recording_spoils_no_later_one():
    from graphdl.backends.cupy.graphs import Work, as_one_call

    get_backend("cupy")
    with pytest.raises(ZeroDivisionError):
        as_one_call([Work(lambda: 1 / 0, [], [place]) for place in "ab"])
    assert on_gpu(lambda x: x - x.sum())(np.ones(3)).tolist() == [-2] * 3


def test_a_failure_late_in_a_scan_keeps_exactly_the_steps_before_it():
    count, table = gd.Variable([0], trainable=False, device="cuda"), np.stack([np.eye(2), np.zeros((2, 2))])

    @gd.compile
    def step(i):
        count.assign(count + 1)
        looped = gd.scan(lambda total, k: (total + gd.arange(2)[k], None), 0, gd.stack([0 * i, i]))[0]
        return gd.linalg.solve(gd.asarray(table)[i], np.ones(2)) + looped

    for bad, error in ((2, IndexError), (1, np.linalg.LinAlgError)):
        with pytest.raises(error) as caught:
            count.assign([0])
            step.scan(np.array([0] * 70 + [bad, 0, 9]))
        assert caught.value.completed_steps == count.item() == 70


def test_failed_linear_algebra_raises():
    bad = gd.tensor([[1.0, 1.0], [1.0, 1.0]], device="cuda")
    for call in (
        lambda: gd.linalg.solve(bad, bad),
        lambda: gd.linalg.solve(gd.stack([bad, bad]), bad),
        lambda: gd.linalg.cholesky(-bad),
        lambda: gd.linalg.lstsq(bad * np.nan, bad),
    ):
        with pytest.raises(np.linalg.LinAlgError):
            call()


def test_ctrl_c_waits_for_whole_steps(monkeypatch):
    from graphdl.backends.cupy.table import Table

    a, b = (gd.Variable(np.zeros(n), device="cuda") for n in (2, 3))
    step = gd.compile(lambda x: (a.assign(a + x), b.assign(b + x)))
    step(np.array(0.0))
    point = Table.point
    monkeypatch.setattr(Table, "point", lambda *args: (os.kill(os.getpid(), signal.SIGINT), point(*args)))
    with pytest.raises(KeyboardInterrupt) as caught:
        step.scan(np.ones(1000))
    assert 0 < caught.value.completed_steps == a[0].item() == b[0].item() < 1000


@pytest.mark.parametrize("size", [4, 5000])
def test_a_nan_sorts_last_whatever_its_sign(size):
    x = np.resize(np.array([1, -np.nan, -2, np.nan, 0.0, -0.0], np.float32), size)
    assert_array_equal(gd.argsort(gd.tensor(x, device="cuda")).numpy(), np.argsort(x, stable=True))


def test_a_single_negative_zero_keeps_its_sign():
    zero = np.array(-0.0)
    assert (1 / gd.tensor(zero, device="cuda")).item() == on_gpu(lambda x: 1 / x)(zero).item() == -np.inf


def test_temporaries_that_share_a_place_take_turns(monkeypatch):
    monkeypatch.setattr("graphdl.backends.cupy.places._SPARE_BYTES", 0)
    x = rng.integers(9, size=(12, 40, 40)).astype(np.float32)

    def branches(x):
        return [((part @ part).T @ part).sum(0) - part.max() for part in x]

    assert_allclose(gd.stack(on_gpu(branches)(x)).numpy(), branches(x), rtol=1e-6)


def test_a_program_outlives_the_limit_on_compiled_kernels(monkeypatch):
    monkeypatch.setattr("graphdl.backends.cupy.modules._KEPT_FUNCTIONS", 0)
    functions = [on_gpu(lambda x, f=f: f(x).sum() * x) for f in (gd.sin, gd.cos, gd.exp)]
    for _ in range(2):
        assert_allclose([f(np.ones(2))[0].item() / 2 for f in functions], [np.sin(1), np.cos(1), np.e])
    if DEVICE == "cuda-host":
        from support.cuda.host_launches import remembered

        assert len(remembered) <= 1


@on_the_stand_in
def test_a_step_is_one_graph_and_a_scan_moves_its_data_once():
    from support.cuda.host_launches import counts

    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3)).to("cuda")
    opt = optim.Adam(net.parameters())

    @gd.compile
    def step(x, y):
        loss = nn.cross_entropy(net(x), y) if y.dtype.kind == "i" else gd.mean((net(x)[:, 0] - y) ** 2)
        loss.backward()
        opt.step()

    def traffic(call, *arguments):
        call(*arguments)
        counts.clear()
        call(*arguments)
        return counts["graphs"], counts["uploads"], counts["waits"]

    x, y = np.ones((20, 5, 4), np.float32), np.zeros((20, 5), int)
    assert traffic(step, gd.tensor(x[0], device="cuda"), gd.tensor(y[0], "float32", device="cuda")) == (1, 0, 0)
    assert (traffic(step, x[0], y[0]), traffic(step.scan, x, y)) == ((1, 2, 0), (20, 2, 0))
