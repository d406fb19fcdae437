"""gd.batched against the same recursion without it."""

import copy

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim
from graphdl.transforms import steps
from support.transforms import assert_close

pytestmark = pytest.mark.cuda_host

TREES = [((0, 1), (2, (3, 1))), 4, (1, 2), (((0, 0), 2), 3)]


def plain(cell):
    return cell


class TreeNet(nn.Module):
    def __init__(self, size=3):
        self.table = nn.Embedding(5, size, sparse=True, dtype="float64")
        self.cell = nn.TreeLSTMCell(size, size, dtype="float64")
        self.dropout, self.unused = nn.Dropout(0.3), gd.Variable(np.ones(size))

    def losses(self, wrap, trees=TREES):
        leaf = wrap(lambda word: self.cell.leaf(self.dropout(self.table(word))))
        join, score = wrap(self.cell), wrap(lambda h, scale: (gd.sum(h * h) * scale, h * self.unused))
        found = []

        def encode(tree):
            state = leaf(tree) if type(tree) is int else join(*map(encode, tree))
            found.append(score(state[0], scale=0.5)[0])
            return state

        for tree in trees:
            encode(tree)
        return found


@pytest.mark.parametrize("size, trees", [(3, TREES), (48, [0, (1, 2)] * 50)])
def test_values_draws_and_gradients(size, trees):
    net, outcomes = TreeNet(size), []
    for wrap in plain, gd.batched:
        gd.random.seed(1)
        net.zero_grad()
        losses = gd.stack(net.losses(wrap, trees))
        losses.sum().backward()
        outcomes.append((losses, [w.grad for w in net.parameters()], gd.random.uniform()))
    assert_close(*outcomes)
    assert net.unused.grad is None


def test_second_derivatives_and_compiling(run):
    net = TreeNet().eval()

    def second(wrap):
        weights = [net.table.weight, net.cell.weight_children]
        return gd.gradients(sum(gd.sum(g * g) for g in gd.gradients(sum(net.losses(wrap)), weights)), weights)

    assert_close(run(lambda: second(gd.batched))(), second(plain))


@pytest.mark.cpu_only
def test_independent_calls_share_a_step(monkeypatch):
    seen = []
    monkeypatch.setattr("graphdl.transforms.agenda.run_steps", lambda x: seen.extend(x.steps) or steps.run_steps(x))
    losses = TreeNet().losses(gd.batched)
    assert losses[0].shape == () and not seen
    losses[0].item()
    assert [step.reads.shape[1] for step in seen] == [12, 4, 2, 2, 20]


@pytest.mark.parametrize("differentiate", ["backward", "grad", "jacobian", "hessian"])
def test_weights_as_arguments_or_captured_and_a_graph_with_shared_nodes(differentiate):
    def cost(wrap, w, xs):
        doubled = 2 * w
        cell = wrap(lambda a, b, v: gd.tanh(a @ v + b @ doubled + a.detach() * b + a @ w))
        first = [cell(x, x, w) for x in xs]
        second = [cell(first[0], x, w) for x in first]
        third = [cell(x, second[1] * 2, w) for x in second]  # the product forces all that came before
        return gd.sum(gd.stack(third, 1) ** 2) + second[0][0]

    def gradients(wrap):
        w, xs = (gd.tensor(np.random.default_rng(0).normal(size=(n, 2)), requires_grad=True) for n in (2, 3))
        if differentiate != "backward":
            return getattr(gd, differentiate)(lambda w, xs: cost(wrap, w, xs), (0, 1))(w, xs)
        cost(wrap, w, xs).backward()
        return w.grad, xs.grad

    assert_close(gradients(gd.batched), gradients(plain))


def test_a_call_sees_everything_as_it_was_at_the_time():
    w, x, settings = gd.Variable(1.0), np.ones(2), {"shift": 0}
    cell = gd.batched(lambda x: x * w + settings["shift"])
    results = [cell(x)]
    w.assign(2.0)
    results.append(cell(x))
    settings["shift"] = 10
    results.append(cell(x))
    x[:] = 5
    with gd.no_grad():
        results.append(cell(x))
    w.assign(3.0)
    assert [y[0].item() for y in results] == [1, 2, 12, 20]
    assert [y.requires_grad for y in results] == [True, True, True, False]


@pytest.mark.cpu_only
def test_training_follows_the_plain_loop():
    nets = [first := TreeNet().eval(), copy.deepcopy(first)]
    for net, wrap in zip(nets, (plain, gd.batched)):
        opt = optim.Adam(net.parameters(), lr=0.1)
        for trees in TREES[:2], TREES[2:], TREES:
            sum(net.losses(wrap, trees)).backward()
            opt.step()
    assert_close(*(net.state_dict() for net in nets))


def test_a_method_of_any_class_waits_too():
    class Scaler:
        factor = 2

        @gd.batched
        def scaled(self, x):
            return x * self.factor

    scaler = Scaler()
    first = scaler.scaled(3)
    scaler.factor = 5
    assert type(first) is not gd.Tensor and (first.item(), scaler.scaled(3).item()) == (6, 15)


def test_a_cell_that_fills_a_cache_is_still_batched():
    cache = {}
    cell = gd.batched(lambda x: x * cache.setdefault("factor", 2))
    results = [cell(np.full(1, i)) for i in range(4)]
    assert type(results[-1]) is not gd.Tensor and gd.concat(results).tolist() == [0, 2, 4, 6]


def test_a_result_that_nobody_uses_cannot_spoil_a_gradient():
    w = gd.Variable(np.eye(2))
    cell = gd.batched(lambda x: x @ w)
    used, _ = cell(np.ones(2)), cell(np.full(2, np.inf))
    used.sum().backward()
    assert w.grad.tolist() == gd.gradients(used.sum(), [w])[0].tolist() == [[1, 1], [1, 1]]


USES = {
    "one of two calls": lambda cell, a, b, c: [cell(a, a), cell(b, c)][0][0],
    "a result that ignores an argument": lambda cell, a, b, c: cell(a, b)[1],
    "other results of each call": lambda cell, a, b, c: gd.stack([cell(a, b)[1], cell(c, a)[0]]),
    "through an ignored argument": lambda cell, a, b, c: cell(a, cell(b, c)[0])[1],
    "a cotangent of zeros": lambda cell, a, b, c: 0 * cell(cell(a, b)[0], a)[0],
    "a detached result": lambda cell, a, b, c: sum([cell(a, a)[0], cell(b, c)[0].detach()]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("order", [1, 2])
def test_exactly_the_tensors_that_plain_calls_reach_get_a_gradient(use, order):
    def gradients(wrap):
        w, a, b, c = leaves = [gd.Variable(np.full(2, 0.1 * i)) for i in range(1, 5)]
        loss = gd.sum(USES[use](wrap(lambda x, y: (gd.tanh(x * y * w), gd.sin(x))), a, b, c))
        (loss if order == 1 else gd.sum(gd.gradients(loss, [a])[0] ** 2)).backward()
        return [x.grad for x in leaves]

    found, expected = gradients(gd.batched), gradients(plain)
    assert [g is None for g in found] == [g is None for g in expected]
    assert_close(found, expected)


def test_a_function_that_branches_has_the_gradients_of_plain_calls():
    def gradients(wrap):
        w, xs = gd.Variable(np.full(2, 0.5)), [gd.Variable(np.full(2, x)) for x in (1.0, -2.0)]
        cell = wrap(lambda x: gd.cond(x[0] > 0, lambda: gd.sqrt(x) * w, lambda: x * x))
        gd.stack([cell(1 * x) for x in xs]).sum().backward()
        return [x.grad for x in (w, *xs)]

    assert_close(gradients(gd.batched), gradients(plain))


def test_an_unused_argument_passes_no_nan_on_to_its_sources():
    w = gd.Variable(np.eye(2))
    cell = gd.batched(gd.tanh)
    used, _ = cell(np.ones(2) @ w), cell(np.full(2, np.inf) @ w)
    used.sum().backward()
    assert_close(w.grad, np.full((2, 2), 1 - np.tanh(1) ** 2))


def test_calls_that_cannot_wait_are_made_at_once():
    count = gd.Variable(0, trainable=False)
    assert [gd.batched(lambda x: x if x > 0 else -x)(gd.tensor(v)).item() for v in (1.0, -2.0)] == [1, 2]
    counting = gd.batched(lambda x: count.assign(count + 1) * x)
    assert [counting(2).item(), counting(2).item()] == [2, 4]
    noisy = gd.batched(lambda x: x + np.random.rand())
    assert len({noisy(np.zeros(1)).item() for _ in range(3)}) == 3


def test_a_waiting_result_works_wherever_a_tensor_does(backend):
    cell = gd.batched(lambda x: x * 2)
    assert gd.compile(gd.negative, backend=backend)(cell(np.ones(1))).tolist() == [-2]
    waiting = cell(np.ones(1))
    assert gd.compile(lambda x: x + waiting, backend=backend)(np.ones(1)).tolist() == [3]
    assert gd.vmap(cell)(cell(np.ones(1))).tolist() == copy.deepcopy(cell(np.full(1, 2.0))).tolist() == [4]
    assert gd.Variable(cell(1.0)).item() == float(cell(1.0)) == np.asarray(cell(1.0)) == 2


def test_a_failed_call_raises_when_it_is_read_and_spoils_no_later_one():
    table = gd.arange(3)
    cell = gd.batched(lambda i: table[i])
    bad = cell(7)
    for _ in range(2):
        with pytest.raises(IndexError, match=__file__):
            bad.item()
    cell(8)
    assert cell(2).item() == 2


def test_numbers_that_a_cell_returns_stay_numbers():
    traces = []

    def cell(h, depth, cost):
        traces.append(1)
        return h * depth + cost, depth + 1, 0.5

    def unroll(cell):
        h, depth, cost = cell(*cell(*cell(gd.ones(2, "float32"), 1, 0.0)))
        return h * depth + cost

    found = unroll(gd.batched(cell))
    assert len(traces) == 1
    assert (found.dtype, found.tolist()) == (gd.float32, unroll(cell).tolist())


def test_a_cell_that_cannot_be_traced_is_called_at_once():
    w = gd.Variable(2.0)
    assert gd.batched(lambda x: (x * w, "label"))(gd.ones(()))[1] == "label"
    gd.batched(lambda x: (x * w).backward())(gd.ones(()))
    assert w.grad.item() == 1


@pytest.mark.parametrize("picks", [[2, 0, 1], [2, 0, 2]])
def test_long_results_are_stacked_in_any_order_and_any_number_of_times(picks):
    w, weights = gd.Variable(np.ones((3, 500))), np.arange(1500.0).reshape(3, 500)
    look_up = gd.batched(lambda i: 2 * w[i])
    rows = [look_up(i) for i in range(3)]
    gd.sum(gd.stack([rows[i] for i in picks]) * weights).backward()
    assert_close(w.grad, 2 * np.eye(3)[picks].T @ weights)
