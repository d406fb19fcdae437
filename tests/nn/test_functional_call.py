"""functional_call against the same network written as a function."""

import copy
import pickle

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn
from support.transforms import assert_close, looped

pytestmark = pytest.mark.cuda_host

TASKS = np.random.default_rng(0).normal(size=(3, 4, 2))


def test_maml_over_a_batch_of_tasks(run):
    layer = nn.Linear(2, 2, dtype="float64")
    net = nn.Sequential(layer, nn.Tanh(), gd.compile(layer))  # its weights are tied, and one use is compiled

    def by_hand(weights, x):
        return gd.tanh(x @ weights["0.weight"] + weights["0.bias"]) @ weights["0.weight"] + weights["0.bias"]

    def meta_gradient(model, mapping, tasks):
        def adapted_loss(x):
            weights = dict(net.named_parameters())
            gs = gd.grad(lambda weights: gd.mean((model(weights, x) - x) ** 2))(weights)
            return gd.mean(model({name: w - 0.1 * gs[name] for name, w in weights.items()}, -x) ** 2)

        return gd.gradients(mapping(adapted_loss)(tasks).mean(), net.parameters())

    expected = meta_gradient(by_hand, looped, TASKS)
    for mapping in gd.vmap, looped:
        step = run(lambda tasks, how=mapping: meta_gradient(lambda *args: nn.functional_call(net, *args), how, tasks))
        assert_close(step(TASKS), expected)


def test_an_ensemble_with_some_weights_replaced(run):
    net = nn.Sequential(nn.Embedding(4, 2, sparse=True, dtype="float64"), nn.Linear(2, 2, dtype="float64"))
    before = net(np.array([3, 1]))
    ensemble = gd.vmap(lambda table: nn.functional_call(net, {"0.weight": table}, np.array([3, 1])))
    assert_close(run(ensemble)(TASKS), net[1](TASKS[:, [3, 1]]))
    assert_close(nn.functional_call(net, {"0.weight": TASKS[0]}, np.array([3])), net[1](TASKS[0, [3]]))
    assert_close(net(np.array([3, 1])), before)


def test_refusals():
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"no \['w'\].*weight"):
        nn.functional_call(layer, {"w": TASKS}, TASKS)
    with pytest.raises(ValueError, match=r"weight.*\(3, 2\).*\(2, 3\)"):
        nn.functional_call(layer, {"weight": np.ones((3, 2))}, TASKS)
    layer.forward = lambda: layer.bias.assign(0)
    with pytest.raises(ValueError, match="assigns"):
        nn.functional_call(layer, {"bias": np.ones(3)})


@pytest.mark.parametrize("transform", [gd.vmap, gd.rematerialize, gd.batched])
def test_a_transformed_layer_is_still_part_of_its_module(transform, run):
    net = nn.Sequential(transform(layer := nn.Linear(2, 2, dtype="float64")))
    assert [name for name, _ in net.named_parameters()] == ["0.weight", "0.bias"]
    assert_close(run(net)(TASKS[0]), layer(TASKS[0]))
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        twin.load_state_dict({"0.weight": np.eye(2), "0.bias": np.zeros(2)})
        assert_close(twin(TASKS[0]), TASKS[0])
    assert_close(nn.functional_call(net, twin.state_dict(), TASKS[0]), TASKS[0])
    assert_close(net(TASKS[0]), layer(TASKS[0]))


def test_weights_without_names_are_refused():
    net = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="named_parameters"):
        nn.functional_call(net, net.parameters(), np.ones(2))
