"""Layers, loops and free lengths, run by ONNX Runtime at other sizes than the example's."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphdl as gd
from graphdl import ExportError, export_onnx, nn
from graphdl.base import tree

rng = np.random.default_rng(0)
LENGTH = {1: "length"}


def normal(*shape):
    return rng.normal(size=shape).astype("f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.onnx"


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {f"input{i}": x for i, x in enumerate(inputs)})


def assert_agrees(path, function, *inputs):
    expected = tree.flatten(function(*map(gd.tensor, inputs)))[0]
    for got, wanted in zip(run(path, *inputs), expected, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-4, atol=2e-5, strict=True)


def shaken(layer):
    """Norms start as the identity, which would hide a lost weight."""
    layer.load_state_dict(
        {k: x + abs(normal(*x.shape)) / 9 if x.dtype == "f4" else x for k, x in layer.state_dict().items()}
    )
    return layer.eval()


IMAGE_LAYERS = {
    "conv": (lambda: nn.Conv2d(6, 5, 3, padding=1), 1),
    "strided conv": (lambda: nn.Conv2d(6, 5, (3, 2), stride=(2, 3), padding=(2, 1), dilation=(1, 2)), 1),
    "patches side by side": (lambda: nn.Conv2d(6, 5, 2, stride=2), 1),
    "same, reflected": (lambda: nn.Conv2d(6, 5, 4, padding="same", padding_mode="reflect"), 1),
    "depthwise": (lambda: nn.Conv2d(6, 12, 3, stride=2, padding=1, groups=6), 1),
    "one result": (lambda: nn.Conv2d(6, 1, 3), 1),
    "groups": (lambda: nn.Conv2d(6, 4, 3, groups=2), 0),
    "transposed": (lambda: nn.ConvTranspose2d(6, 5, 4, stride=2, padding=1, output_padding=1), 4),
    "pools": (lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1)), 0),
    "adaptive": (lambda: nn.Sequential(nn.AdaptiveAvgPool2d((3, 2)), nn.Flatten()), 0),
    "norms": (
        lambda: nn.Sequential(nn.BatchNorm2d(6), nn.SiLU(), nn.GroupNorm(2, 6), nn.LayerNorm(6), nn.RMSNorm(6)),
        0,
    ),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_image_layers(name, path):
    make, convolutions = IMAGE_LAYERS[name]
    layer = shaken(make())
    export_onnx(layer, normal(2, 11, 7, 6), path)
    assert sum(node.op_type == "Conv" for node in onnx.load(path).graph.node) >= convolutions
    for batch in (1, 5):
        assert_agrees(path, layer, normal(batch, 11, 7, 6))


def test_a_stride_without_padding_takes_odd_and_even_lengths(path):
    layer = nn.Conv1d(6, 5, 3, stride=2)
    export_onnx(layer, normal(2, 9, 6), path, free_axes=LENGTH)
    for length in 3, 30, 31:
        assert_agrees(path, layer, normal(3, length, 6))


def test_an_image_may_have_a_free_height_and_width(path):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.AdaptiveAvgPool2d(1))
    export_onnx(net, normal(1, 8, 8, 3), path, free_axes={1: "height", 2: "width"})
    assert_agrees(path, net, normal(3, 5, 19, 3))


SEQUENCE_FUNCTIONS = {
    "conv": lambda: nn.Sequential(
        nn.Conv1d(6, 5, 3, padding="same", dilation=2), nn.MaxPool1d(3, 1, 1), nn.AvgPool1d(3, 1, 1)
    ),
    "rnn": lambda: nn.RNN(6, 5, batch_first=True),
    "lstm": lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
    "positions": lambda: lambda x: (x.mean(1), x[:, -1], x[:, -30:], x * gd.arange(x.shape[1], dtype="f4")[:, None]),
    "sinusoids": lambda: lambda x: x + gd.sin(gd.arange(x.shape[1])[:, None] / 9 ** gd.arange(6)).astype("f4"),
    "triangles": lambda: lambda x: (gd.tril(x @ x.mT, -1), gd.triu(x @ x.mT), gd.sort(x, 1)),
}


@pytest.mark.parametrize("name", SEQUENCE_FUNCTIONS)
def test_a_length_can_be_free(name, path):
    function = SEQUENCE_FUNCTIONS[name]()
    export_onnx(function, normal(2, 9, 6), path, free_axes=LENGTH)
    for batch, length in (1, 1), (5, 20), (3, 77):
        assert_agrees(path, function, normal(batch, length, 6))


def test_a_recurrent_layer_with_time_first_a_state_and_lengths(path):
    gru = nn.GRU(6, 5, bidirectional=True)
    axes = {0: "length", 1: "batch"}, {1: "batch"}, {}
    export_onnx(gru, (normal(9, 2, 6), normal(2, 2, 5), np.array([9, 4])), path, free_axes=axes)
    for lengths in [11, 0, 3], [2, 5, 1], [0, 0, 0]:
        assert_agrees(path, gru, normal(11, 3, 6), normal(2, 3, 5), np.array(lengths))
    with pytest.raises(Exception, match="sequence length is out of range"):
        run(path, normal(4, 1, 6), normal(2, 1, 5), np.array([5]))


def test_axes_of_one_name_must_have_one_size_in_the_runtime(path):
    export_onnx(gd.add, (normal(2, 3), normal(2, 3)), path, free_axes=LENGTH)
    with pytest.raises(Exception, match="must share length"):
        run(path, normal(4, 5), normal(4, 1))


def test_a_causal_transformer_takes_any_length_that_its_positions_allow(path):
    words, places = nn.Embedding(11, 6), nn.Embedding(40, 6)
    layer = shaken(nn.TransformerEncoderLayer(6, 2, 7, activation="gelu", batch_first=True))

    def model(tokens):
        return layer(words(tokens) + places(gd.arange(tokens.shape[1])), None, tokens == 0, is_causal=True)

    export_onnx(model, np.ones((2, 9), int), path, free_axes=LENGTH)
    for shape in (1, 1), (5, 17), (3, 40):
        assert_agrees(path, model, rng.integers(11, size=shape))
    with pytest.raises(Exception, match=r"length must be at most 40|out of"):
        run(path, np.ones((1, 41), int))


def test_a_table_of_positions_serves_up_to_its_last_row(path):
    table = gd.Variable(normal(70, 6))

    def placed(x):
        return x + table[: x.shape[1]]

    export_onnx(placed, normal(2, 70, 6), path, free_axes=LENGTH)
    for length in 1, 33, 70:
        assert_agrees(path, placed, normal(3, length, 6))


def test_attention_with_a_free_length_takes_long_sequences(path):
    def attend(x):
        distances = gd.arange(x.shape[1])[:, None] - gd.arange(x.shape[1])
        return nn.scaled_dot_product_attention(x, x, x, -gd.sqrt(abs(distances)), is_causal=True)

    export_onnx(attend, normal(2, 9, 2), path, free_axes=LENGTH)
    assert_agrees(path, attend, normal(1, 1100, 2))


def test_a_wide_convolution_is_one_node(path):
    layer = nn.Conv2d(64, 64, 3, padding=1)
    export_onnx(layer, normal(1, 2, 2, 64), path, free_axes={1: "height"})
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 1
    assert_agrees(path, layer, normal(2, 5, 2, 64))


def test_attention_between_two_free_lengths(path):
    attention = nn.MultiheadAttention(6, 3, batch_first=True)
    axes = {1: "queries"}, {1: "keys"}, {1: "keys"}
    export_onnx(attention, (normal(2, 4, 6), normal(2, 5, 6), normal(2, 5, 6)), path, free_axes=axes)
    assert_agrees(path, attention, normal(3, 7, 6), normal(3, 13, 6), normal(3, 13, 6))


def test_a_file_refuses_lengths_at_which_the_function_changes(path):
    def truncated(x):
        return x[:, :100].sum(1)

    with pytest.warns(UserWarning, match="'length' is above 100"):
        export_onnx(truncated, normal(2, 9), path, free_axes=LENGTH)
    assert_agrees(path, truncated, normal(3, 100))
    with pytest.raises(Exception, match="length must be at most 100"):
        run(path, normal(3, 101))


def halved_until_small(x):
    return gd.while_loop(lambda c: abs(c[0]).max() > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


LOOPS = {
    "while": halved_until_small,
    "bounded while": lambda x: gd.while_loop(lambda y: y.sum() < 99, lambda y: abs(y) * 2, x, max_steps=30),
    "cond": lambda x: gd.cond(x[0, 0] > 0, lambda y: y * 2, lambda y: y - y.mean(0), x),
    "over the batch": lambda x: gd.scan(lambda c, row: (c + row, (c, row > 0)), x[0], x, reverse=True),
    "nested": lambda x: gd.scan(lambda c, column: (c + halved_until_small(column)[0], c), x[:, 0], x.T),
    "traced start": lambda x: gd.dynamic_slice(x, [0, x[0, :3].argmax()], [len(x), 2]),
    "traced write": lambda x: gd.dynamic_update_slice(x[0], x[-1, :2], [x[0, :3].argmax()]),
    "gradient": gd.grad(lambda x: gd.scan(lambda c, column: (gd.tanh(c * column), None), x[:, 0], x.T)[0].sum()),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_and_branches(name, path):
    export_onnx(LOOPS[name], normal(2, 5), path)
    for x in normal(1, 5) / 9, 4 * normal(9, 5):
        assert_agrees(path, LOOPS[name], x)
        assert_agrees(path, LOOPS[name], -x)


def test_a_check_fails_in_the_runtime_only_where_its_branch_runs(path):
    def checked(x):
        gd.check(x < 5, "too large")
        return x

    export_onnx(lambda x: gd.cond(x[0] > 0, checked, lambda y: y, x), np.zeros(2, "f4"), path)
    np.testing.assert_array_equal(run(path, np.float32([-1, 9]))[0], [-1, 9])
    with pytest.raises(Exception, match="too large"):
        run(path, np.float32([1, 9]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.max_pool1d(x, 2), "pooling"),
        (lambda x: nn.avg_pool1d(x, 8), "pooling"),
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), "Python loop"),
        (lambda x: x * np.sin(np.arange(x.shape[1], dtype="f4"))[:, None], "a constant float32"),
        (lambda x: x.reshape(len(x), -1) @ gd.ones((54, 2), "f4"), "fails at other sizes of"),
        (lambda x: x if x.shape[1] > 2 else -x, "works differently on a batch of 2 and a length of 1"),
    ],
)
def test_a_length_that_cannot_be_free_is_refused(function, message, path):
    with pytest.raises(ExportError, match=f"{message}(.|\n)*leave 'length' out of free_axes"):
        export_onnx(function, normal(2, 9, 6), path, free_axes=LENGTH)
    assert not path.exists()


@pytest.mark.parametrize("axes", [{2: "length"}, {"length": 1}, 1, [LENGTH], LENGTH])
def test_free_axes_must_fit_the_examples(axes, path):
    with pytest.raises(ExportError, match=r"free_axes must|the sizes 3 and 4"):
        export_onnx(lambda x, y: x, (normal(2, 3), normal(2, 4)), path, free_axes=axes)
