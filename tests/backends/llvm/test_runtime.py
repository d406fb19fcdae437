"""The native runtime's memory: the scratch of each thread, and what it reads out of Python's objects."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphdl as gd
from graphdl.backends.llvm import object_layout, program, runtime, workspace

# Tells the runtime how many threads to use, whatever the machine has. B is transposed, so kernels pack it in scratch.
PRODUCTS = """
import hashlib, os, sys
import numpy as np
import graphdl as gd
from graphdl.devices import threads

os.sched_getaffinity = lambda _: range(8)
threads._QUOTA_FILES = ()
gd.set_num_threads(int(sys.argv[1]))
rng = np.random.default_rng(0)
dense, b = rng.normal(size=(2, 256, 1500)).astype("float32")
sparse = dense * (rng.random(dense.shape) < 0.02)
product = gd.compile(lambda a, b: a @ b.T, backend="llvm")

def digest():
    results = np.stack([product(a, b).numpy() for a in (dense, sparse) * 3])
    np.testing.assert_allclose(results[:2], [dense @ b.T, sparse @ b.T], atol=1e-2)
    return hashlib.sha256(results).hexdigest()

print(digest(), flush=True)
if hasattr(os, "fork"):
    if os.fork() == 0:
        for count in (3, 100, 1, 2):
            gd.set_num_threads(count)
            print(digest(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def operands(seed):
    return np.random.default_rng(seed).normal(size=(2, 128, 1500)).astype("float32")


def compiled_product():
    return gd.compile(lambda a, b: a @ b.T, backend="llvm")


def test_products_agree_to_the_bit_at_any_thread_count_and_after_fork():
    digests = []
    for threads in ("1", "5"):
        done = subprocess.run([sys.executable, "-c", PRODUCTS, threads], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        digests += done.stdout.split()
    assert len(digests) == (10 if hasattr(os, "fork") else 2)
    assert len(set(digests)) == 1


def test_calls_that_run_at_once_do_not_share_scratch():
    product = compiled_product()
    pairs = [operands(seed) for seed in range(4)]
    expected = [product(a, b).numpy() for a, b in pairs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: product(*pair).numpy(), pairs * 20))
    np.testing.assert_array_equal(results, expected * 20)


def test_lack_of_scratch_is_a_memory_error_before_anything_runs(monkeypatch):
    calls = gd.Variable(0.0)

    @gd.compile(backend="llvm")
    def counted_product(a, b):
        calls.assign(calls + 1)
        return a @ b.T

    def ask_for_too_much(native):
        assert native.scratch_size > 0
        with monkeypatch.context() as patch:
            patch.setattr(native, "scratch_size", 2**55)
            return allocate(native)

    a, b = operands(0)
    allocate = program.NativeProgram.new_workspace
    monkeypatch.setattr(program.NativeProgram, "new_workspace", ask_for_too_much)
    with pytest.raises(MemoryError):
        counted_product(a, b)
    assert calls.item() == 0

    monkeypatch.undo()
    np.testing.assert_allclose(counted_product(a, b).numpy(), a @ b.T, atol=1e-2)
    assert calls.item() == 1


@pytest.mark.parametrize("offset", ["TUPLE_ITEMS", "ARRAY_DATA"])
@pytest.mark.parametrize("error", [-8, 8, 2**40])
def test_an_unknown_object_layout_is_refused_with_the_way_out(monkeypatch, offset, error):
    monkeypatch.setattr(object_layout, offset, getattr(object_layout, offset) + error)
    monkeypatch.setattr(runtime, "_runtime", None)  # as at start-up
    a, b = operands(0)
    with pytest.raises(RuntimeError, match="backend='numpy'"):
        compiled_product()(a, b)
    np.testing.assert_allclose(gd.compile(lambda x: x + 1, backend="numpy")(a).numpy(), a + 1)


@pytest.mark.parametrize("density", [1, 0.02])
def test_kernels_keep_within_their_scratch_and_ignore_what_it_held(monkeypatch, density):
    margins = []

    def with_margins(shape, dtype):
        size = math.prod(shape)
        memory = aligned_empty((size + 2 * 4096,), dtype)
        memory[:] = 0xFF  # NaN, as floats
        margins.extend([memory[:4096], memory[-4096:]])
        return memory[4096:-4096].reshape(shape)

    aligned_empty = workspace.aligned_empty
    monkeypatch.setattr(workspace, "aligned_empty", with_margins)
    a, b = operands(0)
    a *= np.random.default_rng(1).random(a.shape) < density
    b = b[:101]  # leaves a narrow last panel
    np.testing.assert_allclose(compiled_product()(a, b).numpy(), a @ b.T, atol=1e-2)
    assert np.all(np.concatenate(margins) == 0xFF)
