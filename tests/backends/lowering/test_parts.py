"""Runs of kernels, and whole loops, that are cut into independent blocks of rows."""

import numpy as np
import pytest
from hypothesis import settings

import graphdl as gd
from graphdl import nn
from graphdl.backends.llvm import program
from graphdl.backends.lowering import Launch, Loop, Parts, all_steps, cuts, lower, parts, plan
from support import random_programs
from support.agreement import check, outcome
from support.guard_pages import Sample, recurrence, rows_apart

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def small_parts(monkeypatch):
    """Cuts whatever can be cut, however little work it is. Gives the steps that came of it."""
    for name, value in ("CYCLES_WORTH_SHARING", 0), ("_CYCLES_TO_START", 0), ("_CYCLES_A_PART", 20):
        monkeypatch.setattr(parts, name, value)
    for name in "_ROWS_OF_A_HALF", "_ROWS_OF_A_PART", "_FEWEST_TERMS":
        monkeypatch.setattr(cuts, name, 2)
    found = []

    def noted(graph):
        lowered = lower(graph)
        found.extend(step for step in all_steps(lowered.steps) if isinstance(step, Parts))
        return lowered

    monkeypatch.setattr(program, "lower", noted)
    return found


def steps_of(sample):
    function, arguments, _ = sample.instantiate()
    return lower(gd.compile(function).graph(*arguments)).steps


def test_random_programs_give_the_same_in_parts(small_parts, monkeypatch):
    monkeypatch.setattr(random_programs, "SMALL", [2, 4, 4, 6])
    monkeypatch.setattr(random_programs, "EDGES", [8, 12, 16, 34])
    monkeypatch.setattr(random_programs, "LONG", [40])
    for seed in range(settings().max_examples):
        check(random_programs.Program(seed, list(range(7)), seed % 3), ["llvm"])
    assert len(small_parts) >= settings().max_examples // 2


class SameRows(random_programs.Program):
    """Nearly every value has the same rows, so runs grow long. Loops and assignments are frequent."""

    def _size(self):
        return self.rng.choice([4, 8, 8])

    def _shape(self, rank=None):
        return tuple(self._size() for _ in range(self.rng.choice([2, 3, 3])))

    def _unary(self, x, shape):
        return self.rng.choice([self._loop, self._loop, self._assign, super()._unary])(x, shape)


def test_random_programs_with_loops_and_state_give_the_same_in_parts(small_parts):
    for seed in range(settings().max_examples // 2):
        check(SameRows(seed, list(range(8)), seed % 3), ["llvm"])
    assert any(isinstance(run.body[0], Loop) for run in small_parts)


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: h[::-1],
        lambda h: gd.roll(h, 1, 0),
        lambda h: h.T,
        lambda h: h - h.mean(0),
        lambda h: h[gd.arange(16) * 5 % 16],
        lambda h: h @ h,
        lambda h: gd.cumulative_sum(h, axis=0),
        lambda h: gd.concat([h[:8], h[:8]]),
        lambda h: h[:1] * h,
    ],
)
def test_rows_that_need_other_rows_wait_for_them(small_parts, middle):
    def mixed(x, w):
        return [middle(gd.tanh(x @ w) @ w) @ w @ w]

    check(Sample(mixed, (16, 16), (16, 16)), ["llvm"])
    assert small_parts


def test_a_training_step_is_one_run_that_keeps_its_activations_to_itself():
    sample = Sample(rows_apart, (64, 64), (64, 64), (1024, 64), variables=2)
    (run,) = [step for step in steps_of(sample) if isinstance(step, Parts)]
    assert sum(step.kernel.root == "matmul" for step in run.body) == 5
    assert sum(buffer.nbytes for buffer in run.writes) + run.arena_size <= 3 * 1024 * 64 * 4
    check(sample, ["llvm"])


def test_a_run_brings_forward_little_of_what_is_rematerialized(monkeypatch):
    @gd.rematerialize
    def block(x, weights):
        for w in weights:
            x = gd.tanh(x @ w)
        return x

    def loss(weights, x):
        for i in range(0, len(weights), 4):
            x = block(x, weights[i : i + 4])
        return x.sum()

    x = np.zeros((16384, 64), "float32")
    graph = gd.compile(gd.grad(loss)).graph([np.zeros((64, 64), "float32")] * 24, x)
    with_parts = lower(graph).arena_size
    monkeypatch.setattr(plan, "in_parts", lambda steps: steps)
    assert with_parts < lower(graph).arena_size + 4 * x.nbytes


def test_a_failed_check_after_a_run_leaves_the_variables_alone(small_parts):
    w, total = gd.Variable(np.eye(16, dtype="float32")), gd.Variable(np.zeros((16, 16), "float32"))

    @gd.compile
    def step(x):
        h = x @ w @ w
        total.assign(h @ w)
        gd.check(h.min() > 0, "not positive")

    with pytest.raises(ValueError, match="not positive"):
        step(-np.ones((16, 16), "float32"))
    assert small_parts and not total.numpy().any()


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_each_part_of_a_batch_runs_a_whole_loop_and_no_product_is_repeated(kind):
    layer = kind(8, 96, batch_first=True)
    rng = np.random.default_rng(0)
    x, lengths = rng.standard_normal((16, 20, 8), "float32"), rng.integers(0, 19, 16)

    def gradients(x, lengths):
        return gd.gradients((layer(x, lengths=lengths)[0] ** 2).sum(), list(layer.parameters()))

    compiled = gd.compile(gradients)
    runs = [step for step in lower(compiled.graph(x, lengths)).steps if isinstance(step, Parts)]
    loops = [step for run in runs for step in run.body if isinstance(step, Loop)]
    products = [[x for x in loop.body if isinstance(x, Launch) and x.kernel.root == "matmul"] for loop in loops]
    assert [len(found) for found in products] == [1, 1]
    with gd.no_compile():
        plain = gradients(x, lengths)
    for actual, expected in zip(compiled(x, lengths), plain):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5 * abs(expected).max().item())


def test_more_threads_than_parts_share_out_the_kernels_and_give_the_same_bits(monkeypatch):
    sample = Sample(recurrence, (384, 384), (5, 24, 384), style="smooth")
    apart = outcome(sample, gd.compile)
    monkeypatch.setattr(program, "get_num_threads", lambda: 64)
    assert [x.tobytes() for x in outcome(sample, gd.compile)] == [x.tobytes() for x in apart]


def test_a_profile_lists_the_kernels_of_all_parts():
    function, (w, xs), _ = Sample(recurrence, (128, 128), (10, 24, 128)).instantiate()
    products = [kernel for kernel in gd.compile(function).profile(w, xs) if "matmul" in kernel.description]
    assert all(kernel.seconds > 0 for kernel in products)
    assert sum(kernel.flops for kernel in products) == pytest.approx(3 * 2 * 240 * 128 * 128, rel=0.05)


@pytest.mark.parametrize(("width", "steps"), [(8, 10**5), (4096, 10**8)], ids=["tiny steps", "too long to wait for"])
def test_some_loops_stay_whole(width, steps):
    def repeated(x):
        return gd.scan(lambda x, _: (gd.tanh(x) + 1, None), x, length=steps)[0]

    assert Loop in map(type, steps_of(Sample(repeated, (width,))))


@pytest.mark.parametrize("function", [gd.sin, gd.cos, gd.erf])
def test_a_loop_of_slow_float64_functions_stays_whole_so_that_ctrl_c_is_heard(function):
    def repeated(x):
        return gd.scan(lambda x, _: (function(x) + 1, None), x, length=2000)[0]

    assert Parts in map(type, steps_of(Sample(repeated, (16384,))))
    assert Loop in map(type, steps_of(Sample(repeated, (16384,), dtype="float64")))
