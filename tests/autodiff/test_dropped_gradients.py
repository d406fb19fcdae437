"""A gradient is cut only on purpose."""

import copy
import logging
import math
import pickle

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim


def as_a_rate(t):
    optim.SGD([gd.Variable(0.0)], lr=t)


def write_into_an_array(t):
    np.zeros(1)[0] = t


@pytest.mark.parametrize(
    "use",
    [float, math.exp, complex, np.float32, write_into_an_array, as_a_rate, lambda t: print(end="") or math.log(t)],
)
@pytest.mark.parametrize("make", [lambda: gd.Variable(0.5), lambda: gd.tensor(0.5, requires_grad=True) * 1])
def test_a_plain_number_is_refused_while_a_gradient_may_come(use, make):
    t = make()
    with pytest.raises((gd.GradientError, ValueError)) as caught:
        use(t)
    assert "gradient" in str(caught.value.__cause__ or caught.value)
    with gd.no_grad():
        use(t)


def test_showing_a_loss_always_works(capsys, caplog):
    loss = gd.Variable(0.5) * 3
    print(f"{loss:.2f}", "%.2f" % loss, float(loss), round(loss, 1))  # noqa: UP031
    logging.getLogger("run").warning("%.2f", loss)
    assert (capsys.readouterr().out, caplog.messages) == ("1.50 1.50 1.5 1.5\n", ["1.50"])


def test_a_loss_and_its_parts_are_numbers_after_the_backward_pass():
    w = gd.Variable(2.0)
    part = w * w
    loss = part + w
    loss.backward()
    assert [float(loss), float(part), float(loss / 2), math.log2(part)] == [6, 4, 3, 2]
    with pytest.raises(gd.GradientError):
        float(loss + w)
    assert float(gd.value_and_grad(lambda x: x * w)(1.0)[0]) == 2


def test_a_second_loss_does_not_go_through_a_value_that_became_a_number():
    w = gd.Variable(2.0)
    shared = w * w
    first = shared * 2
    first.backward()
    assert float(first) == 8
    first.backward()
    with pytest.raises(gd.GradientError, match="shares a value"):
        (math.exp(shared) * shared).backward()
    assert w.grad.item() == 16


def test_the_loss_of_a_compiled_step_is_a_number():
    w = gd.Variable(2.0)
    opt = optim.SGD([w], lr=0.25)

    @gd.compile
    def step():
        (loss := w * w).backward()
        opt.step()
        return loss

    assert float(step() + step()) == 5


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda t: copy.deepcopy({"t": t})["t"]])
def test_a_copy_keeps_the_gradient(run, duplicate):
    assert run(gd.grad(lambda t: t + duplicate(t) + duplicate(t * 2)))(0.5).item() == 4


def test_a_deep_copy_of_a_leaf_is_a_new_leaf():
    leaf = gd.tensor(1.0, requires_grad=True)
    other = copy.deepcopy(leaf)
    (other * 3).backward()
    assert (leaf.grad, other.grad.item()) == (None, 3)


@pytest.mark.parametrize(
    "through",
    [
        lambda w, t: w.assign(t) * 2,
        lambda w, t: (gd.compile(lambda v: w.assign(v) is None)(t), w * 2)[1],
        lambda w, t: gd.Variable(t) * 2,
        lambda w, t: gd.tensor(t, requires_grad=True) * 2,
        lambda w, t: pickle.loads(pickle.dumps(t)) * 2,
    ],
)
@pytest.mark.parametrize("trainable", [True, False])
def test_grad_does_not_pass_silently_through_new_state(through, trainable):
    w = gd.Variable(0.0, trainable)
    with pytest.raises(gd.GradientError, match="detach"):
        gd.grad(lambda t: through(w, t))(1.0)
    assert gd.grad(lambda t: t * w)(1.0).item() == w.item()


def test_grad_through_load_state_dict_is_refused(run):
    net = nn.Linear(2, 1)

    def loss(state):
        net.load_state_dict(state)
        return net(np.ones(2)).sum()

    with pytest.raises(gd.GradientError, match="load_state_dict"):
        run(gd.grad(loss))(net.state_dict())


def test_statistics_may_be_kept_inside_grad(run):
    mean = gd.Variable(0.0, trainable=False)

    def loss(x):
        for _ in range(2):
            mean.assign(0.5 * mean + 0.5 * x)
        return x * x

    assert (run(gd.grad(loss))(4.0).item(), mean.item()) == (8, 3)
