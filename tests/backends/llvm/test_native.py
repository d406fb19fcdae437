"""Generated code: within its buffers, at every vector width, for AArch64, and at any number of threads."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import settings

import graphdl as gd
from graphdl.backends.llvm import commands, flat, jit
from graphdl.backends.llvm.ir import Module
from graphdl.backends.llvm.sizes import with_numbers
from graphdl.backends.llvm.target import Target, host_target
from graphdl.backends.lowering import Launch, all_steps, flat_kernel, lower
from support import TESTS
from support.guard_pages import attention, samples
from support.op_cases import ELEMENTWISE
from support.random_programs import Program


def in_subprocess(*arguments, **environment):
    command = [sys.executable, "-m", "support.guard_pages", *map(str, arguments)]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("bits", [512, 256, 128])
@pytest.mark.slow
def test_kernels_are_right_and_stay_within_their_buffers(bits):
    if host_target(bits).vector_bits != bits:
        pytest.skip(f"this processor has no {bits}-bit vectors")
    done = in_subprocess("run_fenced", bits, min(settings().max_examples // 2, 500))
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


@pytest.mark.parametrize(("bits", "itemsize"), [(512, 4), (256, 4), (128, 8)])
@pytest.mark.slow
def test_code_for_many_sizes_stays_within_its_buffers_and_changes_no_bit(bits, itemsize):
    if host_target(bits).vector_bits != bits:
        pytest.skip(f"this processor has no {bits}-bit vectors")
    done = in_subprocess("run_general", bits, itemsize)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


def test_the_guard_pages_catch_an_overrun_of_one_byte():
    done = in_subprocess("overrun")
    assert done.returncode < 0, done.stderr


def test_the_same_bits_at_one_and_two_threads():
    one, two = (in_subprocess("print_digest", OMP_NUM_THREADS=str(count)) for count in (1, 2))
    assert one.returncode == two.returncode == 0, one.stderr + two.stderr
    if two.stdout.split()[0] != "2":
        pytest.skip("this process may use only one core")
    assert one.stdout.split()[1] == two.stdout.split()[1]


@pytest.mark.parametrize(
    "target",
    [
        Target("aarch64-unknown-linux-gnu", "+neon", 128, 32),
        Target("x86_64-unknown-linux-gnu", "+avx512f,+avx512dq,+avx512bw,+avx512vl,+fma", 512, 32),
    ],
    ids=["aarch64", "avx512"],
)
def test_general_and_flat_kernels_compile_for_processors_that_may_not_be_at_hand(target):
    q = np.ones((2, 5, 16), "float32")
    module = Module()
    for step in lower(gd.compile(attention).graph(q, q + 1)).steps:
        numbers = []
        with_numbers(step.kernel, numbers.append)
        for pattern in (numbers, [None] * len(numbers)):
            jit.Code(module, step.kernel, tuple(numbers), tuple(pattern), target)
    for source in (str(module), flat.source(flat_kernel(gd.compile(gd.sqrt).graph(q[0, 0])), target)):
        parsed = llvm.parse_assembly(source)
        parsed.triple = target.triple
        parsed.verify()
        assert target.machine().emit_object(parsed)[:4] == b"\x7fELF"


def test_kernels_and_runtime_compile_for_aarch64():
    def every_function(*xs):
        usable = [(getattr(gd, name), arity) for name, (_, arity) in ELEMENTWISE.items() if "bitwise" not in name]
        return [f(*[x, x[::-1]][:arity]) for x in xs for f, arity in usable]

    target = Target("aarch64-unknown-linux-gnu", "+neon", 128, 32)
    programs = [*samples(), *(Program(seed, list(range(8)), 1) for seed in range(5))]
    calls = [program.instantiate()[:2] for program in programs] + [(every_function, [np.ones(9, t) for t in "fdi"])]
    plans = [lower(gd.compile(step).graph(*arguments)) for step, arguments in calls]
    kernels = {step.kernel: None for plan in plans for step in all_steps(plan.steps) if isinstance(step, Launch)}
    for source in (str(jit.generate(kernels, target)), commands.source(target)):
        module = llvm.parse_assembly(source)
        module.triple = target.triple
        module.verify()
        code = target.machine().emit_object(module)
        assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)  # EM_AARCH64
    assert "cntvct_el0" in target.machine().emit_assembly(module).lower()  # the clock of a profile
