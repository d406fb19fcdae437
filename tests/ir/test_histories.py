"""What a backward loop reads from its forward loop, and what it computes again."""

import numpy as np
import pytest

import graphdl as gd
from graphdl.backends.lowering import Launch, all_steps, lower
from support.agreement import outcome
from support.guard_pages import Sample


def gradient_of_loop(wrap=lambda cell: cell, order=1, **options):
    def loss(up, down, bias, xs):
        cell = wrap(lambda h, x, up, down, bias: gd.tanh(gd.tanh(h @ up + bias) @ down + x))
        return gd.sum(gd.scan(lambda h, x: (cell(h, x, up, down, bias),) * 2, xs[0], xs, **options)[1] ** 2)

    def slope(*arguments):
        return gd.sum(gd.grad(loss)(*arguments) ** 2)

    return gd.grad(loss if order == 1 else slope, (0, 1, 2, 3))


def sample(function, hidden):
    return Sample(function, (4, hidden), (hidden, 4), (hidden,), (5, 3, 4), dtype="float64", style="smooth")


def assert_as_without_compiling(program):
    with gd.no_compile():
        expected = outcome(program)
    for actual, value in zip(outcome(program, lambda f: gd.compile(f, backend="llvm")), expected, strict=True):
        np.testing.assert_allclose(actual, value, rtol=1e-9, atol=1e-11)


def products_in_loops(program):
    function, arguments, _ = program.instantiate()
    steps = lower(gd.compile(function).graph(*arguments), for_caches=False).steps
    inside = [step for step in all_steps(steps) if step not in steps and isinstance(step, Launch)]
    return sum(step.kernel.root == "matmul" for step in inside)


@pytest.mark.parametrize(
    ("function", "hidden", "repeated"),
    [(gradient_of_loop(), 8, 0), (gradient_of_loop(), 40, 1), (gradient_of_loop(gd.rematerialize), 8, 2)],
    ids=["both kept", "one too large to keep", "rematerialized"],
)
def test_products_are_kept_while_they_take_little_memory(function, hidden, repeated):
    assert products_in_loops(sample(function, hidden)) == 4 + repeated
    assert_as_without_compiling(sample(function, hidden))


@pytest.mark.parametrize("options", [{"reverse": True}, {"length": 3}, {"order": 2}], ids=str)
def test_kept_products_belong_to_the_right_steps(options):
    assert_as_without_compiling(sample(gradient_of_loop(**options), 8))


def arena_of_gradient(loss, *shapes):
    arguments = [np.zeros(shape, "float32") for shape in shapes]
    return lower(gd.compile(gd.value_and_grad(loss)).graph(*arguments)).arena_size


def wide_terms_in_a_loop(w, xs):
    return gd.scan(lambda h, x: (gd.tanh(h + (x[:, :, None] * w).sum(1)), None), xs[0], xs)[0].sum()


def wide_terms_in_a_total(w, xs):
    return gd.scan(lambda total, x: (total + gd.tanh(x[:, :, None] + w).sum(), None), 0.0, xs)[0]


def wide_terms_in_a_branch(w, xs):
    return gd.cond(xs.sum() > 0, lambda: gd.tanh(xs[0, :, :, None] + w).sum(), w.sum)


@pytest.mark.parametrize("loss", [wide_terms_in_a_loop, wide_terms_in_a_total, wide_terms_in_a_branch])
def test_the_terms_of_a_sum_over_rows_stay_out_of_memory(loss):
    assert arena_of_gradient(loss, (128, 128), (3, 128, 128)) < 4 * 128**3 / 4


def test_a_carry_that_is_not_stacked_earns_no_room_for_products():
    def loss(w, xs):
        def cell(carry, x):
            h, total = carry
            return (gd.tanh(h + x), total + gd.sin(h @ w)), None

        return gd.scan(cell, (xs[0], gd.zeros((64, 512), "float32")), xs)[0][1].sum()

    assert arena_of_gradient(loss, (4, 512), (100, 64, 4)) < 10 * 64 * 512 * 4
