"""Frozen weights, refused numbers, and what an interrupted call leaves behind."""

import inspect
import itertools
import sys

import numpy as np
import pytest

import graphdl as gd
from graphdl import checkpoint, nn, optim
from graphdl.core import using
from graphdl.optim import lr_scheduler

X = np.array([[1.0, -2.0], [0.5, 3.0]])


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))


def loss_of(net):
    loss = (net(X) ** 2).sum()
    loss.backward(inputs=net.parameters())
    return loss


@pytest.mark.parametrize("rule", [optim.AdamW, lambda params: optim.LBFGS(params, 0.1, max_iter=2, history_size=2)])
def test_a_weight_trains_only_while_it_is_thawed(run, rule):
    net = two_layers()
    net[0].requires_grad_(False)
    opt = rule(net.parameters())
    step = run(lambda: (opt.step(lambda: loss_of(net)), optim.proximal_l1_(net.parameters(), 1e-4)))
    for thawed in False, True, False:
        net[0].requires_grad_(thawed)
        before = [w.tolist() for w in net.parameters()]
        step()
        assert [w.tolist() != old for w, old in zip(net.parameters(), before)] == [thawed, thawed, True, True]


def test_a_frozen_weight_among_the_sources_gets_zeros():
    a, b = gd.Variable(2.0), gd.Variable(3.0).requires_grad_(False)
    assert [g.item() for g in gd.gradients(a * b, [a, b])] == [3, 0]


def test_load_state_dict_says_what_did_not_fit():
    layer = nn.Linear(2, 3)
    result = layer.load_state_dict({"bias": np.ones(3), "scale": 1}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight"], ["scale"])
    with pytest.raises(ValueError, match="transpose"):
        layer.load_state_dict({"weight": np.ones((3, 2))}, strict=False)


USES = {
    "lr": lambda w, opt, x: setattr(opt, "lr", x),
    "max_norm": lambda w, opt, x: optim.clip_grad_norm_([w], x),
    "clip_value": lambda w, opt, x: optim.clip_grad_value_([w], x),
    "threshold": lambda w, opt, x: optim.proximal_l1_([w], x),
}


@pytest.mark.parametrize("name", USES)
def test_a_number_passed_as_an_argument_is_checked(run, name):
    w = gd.Variable([1.0])
    opt = optim.SGD([w], lr=0.25)
    step = run(lambda x: (w.sum().backward(), USES[name](w, opt, x), opt.step()))
    for bad in -1.0, np.nan:
        with pytest.raises(ValueError, match=f"{name} must"):
            step(bad)
        opt.zero_grad()
    step(0.0)
    assert w.item() == (0.75 if name == "threshold" else 1)


def interrupt(action, moment):
    """Run `action` with Ctrl-C at the start of its function call number `moment`. Whether it came that far."""
    calls = itertools.count()

    def hook(frame, event, arg):
        # An exception in a generator that is being closed would be printed, not raised.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == moment:
            raise KeyboardInterrupt

    with using(recording=True):
        sys.setprofile(hook)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
    return False


ACTIONS = {
    "step": (1, lambda run, path: run["opt"].step()),
    "closure": (5, lambda run, path: run["opt"].step(lambda: loss_of(run["net"]))),
    "ops": (7, lambda run, path: gd.no_compile()(run["opt"].step)()),
    "lbfgs": (149, lambda run, path: run["lbfgs"].step(lambda: loss_of(run["net"]))),
    "norm": (11, lambda run, path: optim.clip_grad_norm_(run["net"], 0.01)),
    "value": (5, lambda run, path: optim.clip_grad_value_(run["net"], 0.01)),
    "l1": (5, lambda run, path: optim.proximal_l1_(run["net"], 0.01)),
    "schedule": (3, lambda run, path: run["schedule"].step()),
    "plateau": (3, lambda run, path: run["plateau"].step(1.0)),
    "load": (3, lambda run, path: run["net"].load_state_dict(dict.fromkeys(run["net"].state_dict(), 1.0))),
    "restore": (53, lambda run, path: gd.restore(run, path)),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_ctrl_c_at_any_moment_leaves_all_or_nothing(name, tmp_path):
    def build(seed):
        gd.random.seed(seed)
        net = two_layers().train(seed > 0)
        net[1].bias.requires_grad_(seed > 0)
        net[1].weight.sparse = name == "closure"
        opt = optim.SGD(net, lr=0.1 + seed, momentum=0.5 + seed / 4)
        loss_of(net)
        schedules = {"schedule": lr_scheduler.ExponentialLR(opt, 0.5), "plateau": lr_scheduler.ReduceLROnPlateau(opt)}
        return {"net": net, "opt": opt, "lbfgs": optim.LBFGS(net, max_iter=2, history_size=2), **schedules}

    def state(run):
        weights = [(w.trainable, None if w.grad is None else w.grad.tolist()) for w in run["net"].parameters()]
        values = [w.tolist() for w in checkpoint.variables(run).values()]
        return weights, values, run["net"].training, run["opt"].param_groups[0].options

    (stride, action), path = ACTIONS[name], tmp_path / "run"
    gd.save(build(0), path)
    action(finished := build(1), path)
    run = build(1)
    before, after = state(run), state(finished)
    for moment in itertools.count(0, stride):
        interrupted = interrupt(lambda: action(run, path), moment)
        if not interrupted or state(run) != before:
            break
    assert state(run) == after != before and moment > 5 * stride
