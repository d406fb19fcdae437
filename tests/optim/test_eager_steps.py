"""Eager steps run native kernels: they agree with the ops, repeat to the bit, and leave earlier values alone."""

from functools import partial

import numpy as np
import pytest

import graphdl as gd
from graphdl import optim
from graphdl.optim import native

RULES = [
    optim.SGD,
    partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    partial(optim.Adagrad, lr_decay=0.1),
    optim.Adadelta,
    partial(optim.RMSprop, centered=True, momentum=0.5),
    partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    optim.AdamW,
]
SHAPES = [((), "f8"), ((1,), "f4"), ((0, 3), "f4"), ((5, 7), "f4"), ((3, 2, 4), "f8")]


def build(rule, shapes=SHAPES):
    rng = np.random.default_rng(0)
    return rule([gd.Variable(rng.normal(size=shape), dtype=dtype) for shape, dtype in shapes], lr=0.05)


def train(opt, steps):
    """Other parameters get a gradient at each step: one that is transposed, or one that is only broadcast."""
    for step in steps:
        for i, w in enumerate(opt.param_groups[0].params):
            if (i + step) % 3:
                (gd.sin(w.T) if step % 2 else w).sum().backward()
        opt.step()
    return [x.numpy() for x in gd.checkpoint.variables(opt).values()] + [w.numpy() for w in opt.param_groups[0].params]


@pytest.mark.parametrize("rule", RULES)
def test_the_kernel_agrees_with_the_ops(rule, monkeypatch):
    fast = train(build(rule), range(5))
    monkeypatch.setattr(native.NativeRule, "step", None)
    with gd.no_compile():
        reference = train(build(rule), range(5))
    for got, expected in zip(fast, reference, strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-7, strict=True)


@pytest.mark.parametrize("shape", [(40,), (40, 0), (40, 3), (40, 5, 7)])
def test_rows_get_the_bits_of_a_dense_step_that_uses_them_every_time(shape):
    rng = np.random.default_rng(0)
    start, rows = rng.normal(size=shape).astype("f4"), rng.permutation(40)[:25]
    table, whole = gd.Variable(start, sparse=True), gd.Variable(start)
    opt = optim.Adam([table, whole], lr=0.1)
    for _ in range(3):
        (gd.sin(table[rows]).sum() + gd.sin(whole[rows]).sum()).backward()
        opt.step()
    table[rows[:0]].sum().backward()
    opt.step()
    np.testing.assert_array_equal(table.numpy(), whole.numpy())


def test_a_parameter_that_threads_share_gets_the_same_bits_as_a_small_one():
    large, small = gd.Variable(np.ones(1_000_003, "f4")), gd.Variable(np.ones(3, "f4"))
    opt = optim.Adam([large, small])
    for _ in range(3):
        ((large**2).sum() + (small**2).sum()).backward()
        opt.step()
    assert np.unique(large.numpy()).tolist() == [small.numpy()[0]] != [1]


def test_a_restored_run_repeats_to_the_bit(tmp_path):
    first, second = build(optim.Adam), build(optim.Adam)
    train(first, range(3))
    gd.save([first, first.param_groups[0].params], tmp_path / "run")
    gd.restore([second, second.param_groups[0].params], tmp_path / "run")
    for got, expected in zip(train(second, range(3, 6)), train(first, range(3, 6))):
        np.testing.assert_array_equal(got, expected)


def test_new_rates_options_and_shapes_compile_nothing():
    train(build(optim.AdamW), [0, 1])
    kernels = native._kernel.cache_info().misses
    opt = build(optim.AdamW, [((11,), "f4"), ((2, 9), "f8")])
    for step in range(1, 9):
        opt.param_groups[0].update({"lr": 0.1 / step, "betas": (0.9 / step, 0.99), "weight_decay": step / 10})
        train(opt, [step])
    assert native._kernel.cache_info().misses == kernels


def test_an_option_takes_effect_at_the_next_step():
    w = gd.Variable([0.0])
    opt = optim.SGD([w], lr=1)
    for momentum, expected in (0, -1), (0.5, -2), (0.25, -3.25), (0, -4.25):
        opt.param_groups[0]["momentum"] = momentum
        w.sum().backward()
        opt.step()
        assert w.item() == expected


def test_values_read_earlier_keep_their_values():
    w = gd.Variable(np.ones(4))
    opt = optim.SGD([w], lr=0.25, momentum=0.5)
    old_loss, seen = (w**2).sum(), []
    for _ in range(3):
        seen.append((w.detach(), opt.param_groups[0].state[0].momentum_buffer[1:]))
        w.grad = gd.ones(4)
        opt.step()
    assert [(a[0].item(), b[0].item()) for a, b in seen] == [(1, 0), (0.75, 1), (0.375, 1.5)]
    assert gd.gradients(old_loss, [w])[0].tolist() == [2] * 4


def test_a_rule_of_ones_own_runs_its_python_at_every_step():
    class Counting(optim.SGD):
        calls = 0

        def update(self, w, g, state, lr, group):
            self.calls += 1
            return super().update(w, g * self.calls, state, lr, group)

    w = gd.Variable([0.0])
    opt = Counting([w], lr=1)
    for _ in range(3):
        w.sum().backward()
        opt.step()
    assert w.item() == -6


def test_state_of_the_wrong_shape_is_refused_and_nothing_changes():
    a, b = gd.Variable(np.ones(2)), gd.Variable(np.ones(40))
    opt = optim.Adam([a, b])
    opt.param_groups[0].state[1].exp_avg = gd.Variable(np.ones(3), trainable=False)
    (a.sum() + b.sum()).backward()
    with pytest.raises(ValueError, match="exp_avg has shape"):
        opt.step()
    assert a.tolist() == a.grad.tolist() == [1, 1]
