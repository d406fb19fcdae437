"""Convolution and pooling against loops over the positions."""

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.layers import assert_matches, convolution, normal

pytestmark = pytest.mark.cuda_host


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "margins", "dilation", "groups"),
    [
        ((3, 3), (1, 1), 1, ((1, 1), (1, 1)), (1, 1), 1),
        ((3, 2), (2, 3), (1, 2), ((1, 1), (2, 2)), (2, 1), 2),
        ((4, 2), (1, 1), "same", ((1, 2), (1, 2)), (1, 3), 1),
        ((3, 4), (2, 2), "same", ((1, 1), (1, 2)), (1, 1), 1),
        ((3, 3), (2, 1), "valid", ((0, 0), (0, 0)), (2, 1), 4),
        ((2, 1), (2, 2), (0, 3), ((0, 0), (3, 3)), (1, 1), 1),
    ],
)
def test_conv2d(kernel, stride, padding, margins, dilation, groups):
    assert_matches(
        lambda x, w, b: nn.conv2d(x, w, b, stride, padding, dilation, groups),
        lambda x, w, b: convolution(x, w, stride, margins, dilation, groups) + b,
        normal(3, 11, 7, 4),
        normal(*kernel, 4 // groups, 12),
        normal(12),
    )


@pytest.mark.parametrize(("channels", "out", "groups"), [(3, 1, 1), (1, 5, 1), (6, 2, 2)])
def test_one_channel_a_group(channels, out, groups):
    assert_matches(
        lambda x, w: nn.conv2d(x, w, groups=groups),
        lambda x, w: convolution(x, w, groups=groups),
        normal(2, 5, 7, channels),
        normal(3, 2, channels // groups, out),
    )


def test_conv1d_of_one_signal():
    assert_matches(
        lambda x, w: nn.conv1d(x, w, None, 2, 3, 3),
        lambda x, w: convolution(x[None, None], w[None], (1, 2), ((0, 0), (3, 3)), (1, 3))[0, 0],
        normal(17, 3),
        normal(4, 3, 5),
    )


@pytest.mark.parametrize(("ours", "numpys"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")])
def test_padding_modes(ours, numpys):
    layer, x = nn.Conv2d(2, 3, 3, padding=(2, 1), bias=False, padding_mode=ours, dtype="float64"), normal(2, 5, 7, 2)
    expected = convolution(x, layer.weight.numpy(), margins=((2, 2), (1, 1)), mode=numpys)
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-12)


@pytest.mark.parametrize(("stride", "dilation", "groups"), [((2, 2), (1, 1), 1), ((3, 2), (2, 2), 2)])
def test_conv_transpose2d_adds_up_a_scaled_kernel_for_each_position(stride, dilation, groups):
    def reference(x, w):
        y = np.zeros((2, 4 * stride[0] + 2 * dilation[0] + 2, 2 * stride[1] + dilation[1] + 1, 3 * groups))
        for i, j, a, b in np.ndindex(*x.shape[1:3], *w.shape[:2]):
            pairs = zip(np.split(x[:, i, j], groups, -1), np.split(w[a, b], groups, -1))
            y[:, i * stride[0] + a * dilation[0], j * stride[1] + b * dilation[1]] += np.hstack(
                [u @ v.T for u, v in pairs]
            )
        return y[:, 1:-1]

    def transposed(x, w):
        return nn.conv_transpose2d(x, w, None, stride, (1, 0), (1, 0), groups, dilation)

    assert_matches(transposed, reference, normal(2, 5, 3, 4), normal(3, 2, 3, 4))


def test_second_derivatives_and_vmap_of_a_convolution():
    x, w, direction = normal(2, 5, 6, 2), normal(3, 3, 2, 3), normal(3, 3, 2, 3, seed=1)

    def penalty(w):
        return (gd.grad(lambda x: gd.tanh(nn.conv2d(x, w, stride=2, padding=1)).sum())(x) ** 2).sum()

    slope = (penalty(w + 1e-6 * direction) - penalty(w - 1e-6 * direction)).item() / 2e-6
    assert np.sum(gd.grad(penalty)(w).numpy() * direction) == pytest.approx(slope, rel=1e-5)
    one = gd.grad(lambda w, image: (nn.conv2d(image, w) ** 2).sum())
    np.testing.assert_allclose(gd.vmap(one, (None, 0))(w, x).numpy(), [one(w, image).numpy() for image in x])


def pooled(x, reduce, kernel, stride, padding, counts):
    def window(i):
        return slice(max(i * stride - padding, 0), i * stride - padding + kernel)

    rows = [[reduce(x[:, window(i), window(j)], (1, 2)) for j in range(counts[1])] for i in range(counts[0])]
    return np.moveaxis(np.array(rows), 2, 0)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "ceil_mode", "counts"),
    [(2, 2, 0, False, (4, 4)), (3, 2, 1, True, (5, 5)), (2, 2, 1, True, (5, 5)), (2, 3, 0, False, (3, 3))],
)
def test_pooling(kernel, stride, padding, ceil_mode, counts):
    largest = nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode)
    mean = nn.AvgPool2d(kernel, stride, padding, ceil_mode, count_include_pad=False)
    assert_matches(
        lambda x: gd.stack([largest(x), mean(x)]),
        lambda x: np.stack([pooled(x, reduce, kernel, stride, padding, counts) for reduce in (np.max, np.mean)]),
        normal(2, 9, 8, 3) - 2,
    )


def test_average_pooling_counts_the_padding_but_not_an_overhang():
    means = nn.avg_pool1d(np.ones((4, 1)), 3, 2, 1, ceil_mode=True)
    np.testing.assert_allclose(means.numpy().ravel(), [2 / 3, 1, 1 / 2])


def test_adaptive_average_pooling():
    def reference(x):
        return np.stack([x[:, a:b].mean(1) for a, b in [(0, 3), (2, 5), (4, 7)]], 1).reshape(2, 3, 2, 3, 5).mean(3)

    assert_matches(nn.AdaptiveAvgPool2d((3, 2)), reference, normal(2, 7, 6, 5), compiled=False)
    assert nn.adaptive_avg_pool2d(normal(7, 6, 5), (None, 1)).shape == (7, 1, 5)


def test_an_empty_batch():
    net = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2), nn.Flatten())
    y = net(np.zeros((0, 5, 5, 2)))
    y.sum().backward()
    assert y.shape == (0, 12) and not net[0].weight.grad.numpy().any()


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(3, 4, 3), nn.BatchNorm2d(3), nn.GroupNorm(1, 3)]
)
def test_channels_first_is_named(layer):
    with pytest.raises(ValueError, match=r"channels first.*moveaxis\(x, 1, -1\)"):
        layer(np.zeros((2, 3, 32, 32)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv2d(2, 4, 7)(x), "window of 7 does not fit"),
        (lambda x: nn.Conv2d(2, 3, 3, groups=2), "divide into groups"),
        (lambda x: nn.Conv2d(2, 4, 3, stride=0), "stride must be"),
        (lambda x: nn.Conv2d(2, 4, 3, padding="full"), "'same', 'valid'"),
        (lambda x: nn.conv2d(x, np.zeros((3, 3, 2, 4)), np.zeros(1)), "bias must have shape"),
        (lambda x: nn.max_pool2d(x, 2, padding=2), "at most half"),
        (lambda x: nn.max_pool2d(x[0, 0], 2), "height, width, channels"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros((1, 5, 5, 2)))


def test_a_transposed_convolution_takes_the_size_of_its_result():
    layer, x = nn.ConvTranspose2d(1, 2, 3, stride=2, padding=1), np.ones((1, 3, 4, 1))
    expected = nn.conv_transpose2d(x, layer.weight, layer.bias, 2, 1, (1, 0)).numpy()
    for size in (6, 7), expected.shape:
        np.testing.assert_array_equal(layer(x, output_size=size).numpy(), expected)
    with pytest.raises(ValueError, match=r"from \[5, 7\] to \[6, 8\]"):
        layer(x, output_size=(7, 7))


def test_pooling_of_integers_and_with_a_divisor():
    x = -np.arange(1, 5, dtype="int32").reshape(2, 2, 1)
    np.testing.assert_array_equal(nn.max_pool2d(x, 2, padding=1).numpy(), x, strict=True)
    assert nn.AvgPool2d(2, divisor_override=5)(x).item() == -2


def test_errors_name_the_layout_that_was_given():
    with pytest.raises(ValueError, match="PyTorch's becomes that"):
        nn.conv2d(np.ones((1, 8, 8, 3)), np.ones((4, 3, 5, 5)))
    with pytest.raises(ValueError, match=r"x\[..., None\]"):
        nn.Conv2d(1, 2, 3)(np.ones((2, 8, 8)))
    with pytest.raises(ValueError, match="channels first"):
        nn.LayerNorm(3)(np.ones((2, 3, 8, 8)))
