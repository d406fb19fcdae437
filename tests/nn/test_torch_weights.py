"""`load_torch_state_dict`, against formulas in PyTorch's layouts."""

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.layers import convolution, normal


def test_a_classifier_with_square_weights_and_a_flattened_image():
    net = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 3, 3, bias=False), nn.ReLU()), nn.Flatten(), nn.BatchNorm1d(18), nn.Linear(18, 18)
    )
    p = {"0.0.weight": normal(3, 3, 3, 3), "3.weight": normal(18, 18), "3.bias": normal(18)}
    p |= {f"2.{name}": normal(18, seed=len(name)) ** 2 for name in ("weight", "bias", "running_mean", "running_var")}
    x = normal(2, 4, 5, 3)
    y = np.moveaxis(np.maximum(convolution(x, p["0.0.weight"].transpose(2, 3, 1, 0)), 0), -1, 1).reshape(2, 18)
    y = (y - p["2.running_mean"]) / np.sqrt(p["2.running_var"] + 1e-5) * p["2.weight"] + p["2.bias"]
    found = net.load_torch_state_dict(p).eval()(x).numpy()
    np.testing.assert_allclose(found, y @ p["3.weight"].T + p["3.bias"], rtol=1e-4, atol=1e-3)


def test_rows_stay_in_place_after_a_layer_of_the_users_own():
    net = nn.Sequential(nn.Conv1d(1, 2, 1, bias=False), lambda x: x.mT, nn.Flatten(), nn.Linear(6, 1, False))
    net.load_torch_state_dict({"0.weight": np.ones((2, 1, 1)), "3.weight": np.arange(6.0)[None]})
    assert net[3].weight.numpy().ravel().tolist() == [0, 1, 2, 3, 4, 5]


class FlattenDefinedFirst(nn.Module):
    def __init__(self, copies=1):
        self.flatten, self.conv, self.copies = nn.Flatten(), nn.Conv1d(1, 2, 1, bias=False), copies
        self.activation, self.dense = lambda x: x * x, nn.Linear(6 * copies, 1, False)

    def forward(self, x):
        return self.dense(self.flatten(gd.concat([self.activation(self.conv(x))] * self.copies, -1)))


def test_rows_are_reordered_wherever_flatten_is_defined_and_past_a_users_activation():
    arrays = {"conv.weight": np.array([1.0, 2]).reshape(2, 1, 1), "dense.weight": np.arange(6.0)[None]}
    net = FlattenDefinedFirst().load_torch_state_dict(arrays)
    assert net(np.array([[[1.0], [2], [3]]])).item() == np.dot([1, 4, 9, 4, 16, 36], range(6))


def test_flatten_refuses_other_channels_than_its_weights_were_ordered_for():
    arrays = {"conv.weight": np.ones((2, 1, 1)), "dense.weight": np.ones((1, 12))}
    with pytest.raises(ValueError, match=r"for 2 channels .* shape \(1, 3, 4\)"):
        FlattenDefinedFirst(copies=2).load_torch_state_dict(arrays)(np.ones((1, 3, 1)))


@pytest.mark.parametrize("layer", [nn.RNN(4, 4, 2, bidirectional=True), nn.GRU(4, 4), nn.LSTMCell(16, 4)])
def test_recurrent_weights_are_transposed(layer):
    p = {name: normal(*x.shape[::-1], seed=i).astype("f") for i, (name, x) in enumerate(layer.state_dict().items())}
    for name, x in layer.load_torch_state_dict(p).state_dict().items():
        np.testing.assert_array_equal(x.numpy(), p[name].T)


def test_a_shared_table_may_come_under_either_name_and_keeps_its_layout():
    table, values = nn.Embedding(3, 3), normal(3, 3).astype("float16")
    net = nn.ModuleList([table, table])
    np.testing.assert_array_equal(net.load_torch_state_dict({"1.weight": values})[0].weight.numpy(), values)
    with pytest.raises(ValueError, match="tied"):
        net.load_torch_state_dict({"0.weight": values, "1.weight": -values})


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"1.wieght": np.ones((4, 3))}, r"missing names \['1.weight'\], unexpected names \['1.wieght'\]"),
        ({"1.weight": np.ones((3, 4))}, r"1.weight has shape \(3, 4\)"),
        ({"1.weight": np.ones(())}, r"1.weight has shape \(\)"),
    ],
)
def test_a_bad_file_changes_nothing(last, message):
    net = nn.Sequential(nn.Linear(2, 3, False), nn.Linear(3, 4, False))
    before = net[0].weight.numpy()
    with pytest.raises(ValueError, match=message):
        net.load_torch_state_dict({"0.weight": np.ones((3, 2)), **last})
    np.testing.assert_array_equal(net[0].weight.numpy(), before)
