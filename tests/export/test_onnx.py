import functools
import tracemalloc

import numpy as np
import onnxruntime
import pytest

import graphdl as gd
from graphdl import ExportError, export_onnx, nn
from graphdl.export.operators import CONVERTERS, REFUSALS
from graphdl.ir.loops import LOOPS
from graphdl.node import OPS
from support.bfloat16 import EDGES, assert_close, normal, rounded

rng = np.random.default_rng(0)
W = gd.Variable(rng.normal(size=(6, 4)).astype("f4"))

FUNCTIONS = {
    "check": lambda x: (gd.check(x != 1e9, "too large"), x)[1],
    "arithmetic": lambda x: (x * 2 + 1 - x / 3) ** 3 - abs(-x) * gd.sign(x) + gd.floor(x),
    "exponentials": lambda x: [f(x) for f in (gd.exp, gd.tanh, gd.sigmoid, gd.erf, gd.sin, gd.cos, gd.softplus)],
    "near zero": lambda x: (gd.expm1(x * 1e-6) * 1e6, gd.log1p(x * 1e-6) * 1e6, gd.log(gd.sqrt(abs(x)))),
    "selection": lambda x: (gd.maximum(x, 0.1), gd.minimum(x, x[:, :1]), gd.clip(x, -1, 1), nn.relu(x)),
    "logic": lambda x: (
        (x > 0) & (x <= 1) | ~(x == 2) ^ (x < 1),
        gd.where(x > 0, x > 1, x < -1),
        gd.any(x > 1, axis=1),
    ),
    "reductions": lambda x: (
        x.sum(1),
        x.mean(0),
        x.max(),
        x.min(1),
        x.argmax(1),
        x.argmin(0),
        x.std(1),
        (x > 0).sum(1),
    ),
    "softmax": lambda x: (gd.softmax(x @ W, -1), gd.log_softmax(x, 1), gd.cumulative_sum(x, 1)),
    "bfloat16": gd.matmul_precision("bfloat16")(lambda x: (x @ W, gd.grad(lambda y: gd.sum(y @ W * x[:, :4]))(x))),
    "shapes": lambda x: (x.T, x.reshape(-1), x.reshape(-1, 2, 3)[:, ::-1, 1:], x[::-1], x[:, None] * x[..., None]),
    "joins": lambda x: (
        gd.concat([x, x], 1),
        gd.concat([x, -x]),
        gd.stack([x, x], -1),
        gd.pad(x, 1),
        gd.pad(x, [(0, 0), (1, 2)], constant_values=2),
    ),
    "gathers": lambda x: (W[x.argmax(1)], x[:, [0, -1, 0]], gd.take_along_axis(x, x.argmax(1, keepdims=True), 1)),
    "bits": lambda x: ((x > 0).argmax(1), (x > 0) < (x > 1), abs(9 * x).astype("uint32").sum(1)),
    "gradient": gd.grad(lambda x: gd.sum(gd.tanh(x @ W) ** 2) + gd.sum(x[:, :2])),
    "angles": lambda x: (gd.atan2(x, x[:, ::-1]), gd.atan(x), gd.round(x), gd.sinh(x), gd.copysign(2, x)),
    "logarithms": lambda x: (gd.log2(abs(x)), gd.log10(abs(x)), gd.lgamma(3 * x)),
    "division": lambda x: (x // 0.3, x % -0.7, (9 * x).astype("int32") << 2, (9 * x).astype("int64") >> 1),
    "order": lambda x: (gd.sort(x), gd.argsort(x, 0, descending=True), *gd.topk(x, 2), gd.searchsorted(x[0] * 0, x)),
    "writes": lambda x: (x.at[:, ::-2].set(1.0), x.at[1:].add(x[:-1]), W[:, 0].at[x.argmax(1)].set(x[:, 0])),
    "sums at rows": lambda x: gd.zeros((6, 6), "f4").at[x.argmax(1)].add(x),
    "products": lambda x: (gd.cumulative_prod(x, axis=1), gd.prod(x, axis=1), gd.digamma(abs(x) + 2)),
    "from the end": lambda x: (x[-30:], x[:-30], x[:-30:-1], x[::2].reshape(-1, 2)),
}


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {f"input{i}": x for i, x in enumerate(inputs)})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_runtime_agrees_at_any_batch_size(name, tmp_path):
    export_onnx(FUNCTIONS[name], np.zeros((3, 6), "f4"), tmp_path / "f.onnx")
    for rows in (1, 5, 20, 40):
        x = rng.normal(size=(rows, 6)).astype("f4")
        expected = FUNCTIONS[name](gd.tensor(x))
        expected = expected if isinstance(expected, tuple | list) else [expected]
        for got, wanted in zip(run(tmp_path / "f.onnx", x), expected, strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_a_file_written_under_bfloat16_rounds_as_the_engine_does(tmp_path):
    conv, images = nn.Conv2d(64, 64, 3, padding=1), normal(3, 16, 16, 64)
    with gd.matmul_precision("bfloat16"):
        export_onnx(lambda x: x @ gd.ones((1, 1), "f4"), normal(3, 1), tmp_path / "edges.onnx")
        export_onnx(conv, images[:2], tmp_path / "conv.onnx")
        expected = conv(images).numpy()
    np.testing.assert_array_equal(run(tmp_path / "edges.onnx", EDGES[:, None])[0][:, 0], rounded(EDGES))
    assert_close(run(tmp_path / "conv.onnx", images)[0], expected)


def test_the_cases_reach_every_converter():
    graphs = [gd.compile(f).graph(np.zeros((1031, 6), "f4")) for f in FUNCTIONS.values()]
    assert set(CONVERTERS) & set(OPS) <= {node.op.name for graph in graphs for node in graph.nodes}


def test_every_primitive_has_a_rule_or_a_stated_refusal():
    assert sorted([*CONVERTERS.keys() - {"conv", "unfolded"}, *LOOPS, *REFUSALS]) == sorted(OPS)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8"])
def test_division_shifts_and_order_keep_numpys_edges(dtype, tmp_path):
    is_float = np.dtype(dtype).kind == "f"
    ends = [np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5, 1000] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.concatenate([np.array([0, 1, -1, 2, 7, -7, 8, 64, 7]).astype(dtype), np.array(ends, dtype)])
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(values, values))

    def f(x, y):
        results = [x // y, x % y, gd.argsort(x), gd.argsort(y, 0, descending=True), gd.topk(x, 3).indices]
        results += [gd.searchsorted(gd.sort(x[0]), y, side) for side in ("left", "right")]
        results += [gd.atan2(x, y)] if dtype == "float32" else []
        if is_float:
            return [
                *results,
                gd.floor(gd.log10(x)),
                gd.floor(gd.log2(x)),
                gd.lgamma(x),
                gd.round(x),
                nn.relu(x),
                gd.cos(x),
            ]
        return [*results, x << y, x >> y]

    export_onnx(f, (x, y), tmp_path / "f.onnx", free_batch=False)
    for i, (got, wanted) in enumerate(zip(run(tmp_path / "f.onnx", x, y), f(gd.tensor(x), gd.tensor(y)), strict=True)):
        tolerance = {"f4": 1e-6, "f8": 1e-12}.get(got.dtype.str[1:], 0)
        np.testing.assert_allclose(got, wanted.numpy(), tolerance, err_msg=f"result {i}", strict=True)


def test_a_module_is_exported_in_evaluation_mode_and_left_as_it_was(tmp_path):
    net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Dropout(0.5), nn.Linear(8, 3))
    x = rng.normal(size=(9, 6)).astype("f4")
    export_onnx(net, x, tmp_path / "net.onnx")
    assert net.training and net[2].training
    np.testing.assert_allclose(run(tmp_path / "net.onnx", x)[0], net.eval()(x).numpy(), atol=1e-6)


def test_a_bad_index_is_refused_by_the_runtime_too(tmp_path):
    table = nn.Embedding(5, 3)
    export_onnx(table, np.array([0]), tmp_path / "table.onnx")
    np.testing.assert_array_equal(run(tmp_path / "table.onnx", np.array([4, 0]))[0], table.weight.numpy()[[4, 0]])
    for bad in (5, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            run(tmp_path / "table.onnx", np.array([bad]))


def test_a_fixed_batch_allows_what_a_free_one_cannot(tmp_path):
    def f(x, y):
        return x * np.sqrt(len(x)).item() + y[0]

    x, y = np.ones((4, 2), "f4"), np.ones((3, 2), "f4")
    with pytest.raises(ExportError, match="free_batch=False"):
        export_onnx(f, (x, y), tmp_path / "f.onnx")
    export_onnx(f, (x, y), tmp_path / "f.onnx", free_batch=False)
    np.testing.assert_array_equal(run(tmp_path / "f.onnx", x, y)[0], np.full((4, 2), 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gd.linalg.qr(x), r"`qr`.*no matrix factorisations(.|\n)*test_onnx.py"),
        (lambda x: nn.dropout(x), "`uniform`"),
        (lambda x: gd.scan(lambda c, row: (gd.nextafter(c, row), None), x[0], x)[0], "`nextafter`"),
        (lambda x: x - x[:100].mean(0), "free_batch=False"),
        (lambda x: x[:2000] * 2, "free_batch=False"),
        (lambda x: x / max(len(x) - 1, 1), "free_batch=False"),
        (lambda x: W.assign(W + x.sum()) + 0, "assigns to a Variable"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(function, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export_onnx(function, np.zeros((2, 6), "f4"), tmp_path / "f.onnx")
    assert not (tmp_path / "f.onnx").exists()


WHOLE_NUMBER_FUNCTIONS = [
    *(gd.add, gd.subtract, gd.multiply, gd.maximum, gd.minimum, gd.less, gd.less_equal, gd.equal, gd.bitwise_xor),
    lambda x, y: (-x, gd.sign(x), x**3, x**11),
    lambda x, y: (abs(x), ~x, gd.where(x > y, x, y), x @ y.T, gd.pad(x, 1), gd.concat([x, y], 1)),
    lambda x, y: (x.max(1), x.min(1), x.argmax(1), x.argmin(1), x[:, [1, 0]], x.T[::-1]),
    lambda x, y: (gd.cumulative_sum(x, 1), (x & 255).sum(1), gd.clip(x, 1, 9)),
]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "uint64"])
def test_unsigned_and_boolean_ops_run_with_numpys_results(dtype, tmp_path):
    x, y = np.random.default_rng(1).choice([0, 1, 2, 77, -1, -100], (2, 9, 4)).astype(dtype)
    functions = [f for i, f in enumerate(WHOLE_NUMBER_FUNCTIONS) if dtype != "bool" or i not in (1, 9)]

    def results(x, y):
        found = [f(x, y) for f in functions]
        return [part for result in found for part in (result if isinstance(result, tuple) else [result])]

    export_onnx(results, (x, y), tmp_path / "f.onnx")
    for i, (got, wanted) in enumerate(zip(run(tmp_path / "f.onnx", x, y), results(gd.tensor(x), gd.tensor(y)))):
        np.testing.assert_array_equal(got, wanted.numpy(), f"result {i}", strict=True)


@pytest.mark.parametrize("wrap", [gd.compile, lambda net: gd.compile(net.forward), functools.partial, gd.no_grad()])
def test_a_wrapped_module_is_exported_in_evaluation_mode(wrap, tmp_path):
    net, x = nn.Sequential(nn.Dropout(0.5)), np.ones((2, 3), "f4")
    export_onnx(wrap(net), x, tmp_path / "f.onnx")
    assert net[0].training and np.array_equal(run(tmp_path / "f.onnx", x)[0], x)


def test_export_makes_no_large_batch(tmp_path):
    tracemalloc.start()
    try:
        export_onnx(lambda x: x * 2, np.zeros((1, 5000), "f4"), tmp_path / "f.onnx")
        export_onnx(lambda x: x + np.ones(x.shape, "f4"), np.zeros((1, 500), "f4"), tmp_path / "f.onnx")
        export_onnx(nn.MaxPool2d(3, 2, 1), np.zeros((1, 64, 64, 32), "f4"), tmp_path / "f.onnx")
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


def test_an_axis_that_stops_growing_has_no_declared_size(tmp_path):
    export_onnx(lambda x: (x[:4], x[:1], x), np.ones((9, 3), "f4"), tmp_path / "f.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "f.onnx").get_outputs()
    assert [x.shape for x in outputs] == [[None, 3], [1, 3], ["batch", 3]]
