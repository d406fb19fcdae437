"""Machine code is shared between sizes, and nothing but the speed shows it."""

import collections

import numpy as np
import pytest

import graphdl as gd
from graphdl.backends.llvm import LLVMBackend, adaptive, jit
from graphdl.backends.llvm.sizes import Derivation, Size, derived
from support.guard_pages import attention

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    monkeypatch.setattr(jit, "_families", collections.OrderedDict())


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def test_a_derivation_serves_only_numbers_that_lead_to_the_same_decisions():
    derivation = Derivation([10])
    size = Size(derivation, 0)
    result = derived(min, 100 // (size - 4), 5) if size > 4 else None
    assert [derivation.replay([n])[result.position] for n in (5, 54)] == [5, 2]
    assert derivation.replay([4]) is None


def test_new_batch_sizes_seldom_need_new_code():
    w, v = normal(12, 20), normal(20, 3)

    def loss(w, x, y):
        return gd.nn.cross_entropy(gd.tanh(x @ w) @ v, y)

    compiled, before = gd.compile(gd.grad(loss)), jit.modules_built()
    for size in range(2, 70):
        x, y = normal(size, 12), rng.integers(3, size=size)
        np.testing.assert_allclose(compiled(w, x, y).numpy(), gd.grad(loss)(w, x, y).numpy(), atol=1e-5)
    assert jit.modules_built() - before <= 10


def test_a_growing_context_seldom_needs_new_code():
    compiled, before = gd.compile(lambda q: attention(q, q)[0]), jit.modules_built()
    for length in range(1, 31):
        q = gd.asarray(normal(2, length, 16))
        np.testing.assert_allclose(compiled(q).numpy(), attention(q, q)[0].numpy(), atol=1e-5)
    assert jit.modules_built() - before <= 10


def test_shared_code_checks_indices_against_the_size_at_hand():
    pick = gd.compile(lambda table, rows: table[rows])
    for size in (5, 9, 7):
        assert pick(np.arange(size), np.array([-1, 0])).tolist() == [size - 1, 0]
        with pytest.raises(IndexError, match=str(size)):
            pick(np.arange(size), np.array([0, size]))


def test_flat_kernels_of_one_program_share_their_code():
    arrays = [normal(100), normal(30, 7), normal(1000)]
    program = LLVMBackend().compile(gd.compile(lambda *xs: [gd.tanh(x) * 3 for x in xs]).graph(*arrays))
    assert len(program.code) == 1
    for result, x in zip(program.run(arrays), arrays):
        np.testing.assert_allclose(result, np.tanh(x) * 3, rtol=1e-5)


def test_a_program_in_long_use_gets_its_own_code_and_the_same_bits(monkeypatch):
    monkeypatch.setattr(adaptive, "_SECONDS", 0)
    monkeypatch.setattr(adaptive, "_SECONDS_A_KERNEL", 0)
    f, arrays = gd.compile(lambda x: gd.softmax(x @ x.T, 1)), [normal(21, 40), normal(27, 40)]
    _, program = (LLVMBackend().compile(f.graph(x)) for x in arrays)
    general = program.run(arrays[1:])
    assert program.native.general_kernels
    np.testing.assert_array_equal(program.run(arrays[1:]), general)
    assert not program.native.general_kernels
