import llvmlite.binding as llvm
import numpy as np
import pytest

import graphdl as gd
from graphdl.backends.llvm import LLVMBackend, bfloat16
from graphdl.backends.llvm.target import Target, host_target
from support.bfloat16 import EDGES, assert_close, normal, rounded


def emulated(left, right, sums):
    """vdpbf16ps as Intel's manual gives it: the upper halves and then the lower, each by a fused multiply-add."""
    left, right = left.view("uint32"), right.view("uint32")
    for a, b in (left & 0xFFFF0000, right & 0xFFFF0000), (left << 16, right << 16):
        sums = a.view("float32").intrinsic("fmuladd", b.view("float32"), sums)  # the product is exact, fused or not
    return sums


@pytest.fixture
def on_pairs(monkeypatch):
    """Runs a function with the real instruction if there is one. Otherwise LLVM splits the same wide tiles."""
    target = host_target()
    if not bfloat16.has_instruction(target):
        monkeypatch.setattr(bfloat16, "has_instruction", lambda target: True)
        monkeypatch.setattr(bfloat16, "add_products_of_pairs", emulated)
        target = target._replace(vector_bits=512, registers=32)

    def run(function, *arrays, products=1):
        with gd.matmul_precision("bfloat16"):
            graph = gd.compile(function).graph(*arrays)
        program = LLVMBackend(target).compile(graph)
        nodes = [node for node in program.graph.nodes if node.op.name == "matmul"]
        assert [node.inputs[0].dtype for node in nodes] == [bfloat16.PAIRS] * products
        assert all(node.op.name != "round_to_bfloat16" for node in program.graph.nodes)  # pairing does that
        return program.run(list(arrays))

    return run


# The later ones run on code that serves many sizes. The last takes several passes, and is packed.
@pytest.mark.parametrize("rows, depth, columns", [(16, 16, 16), (19, 50, 37), (21, 18, 70), (50, 2100, 130)])
def test_ragged_and_long_products(on_pairs, rows, depth, columns):
    a, b = normal(rows, depth), normal(depth, columns)
    assert_close(*on_pairs(lambda a, b: a @ b + 1, a, b), rounded(a) @ rounded(b) + 1)


def test_gradients_read_transposed_operands_and_no_zeros_are_skipped(on_pairs):
    x, w, g = normal(64, 256) * (normal(64, 256) > 1), normal(256, 256), normal(64, 256)
    results = on_pairs(lambda x, w, g: (x @ w, *gd.vjp(gd.matmul, x, w)[1](g)), x, w, g, products=3)
    x, w, g = map(rounded, (x, w, g))
    for got, wanted in zip(results, [x @ w, g @ w.T, x.T @ g], strict=True):
        assert_close(got, wanted)


def test_batches_and_special_values(on_pairs):
    a, b = np.zeros((2, len(EDGES), 16), "float32"), np.ones((16, 16), "float32")
    a[0, :, 4] = a[1, :, 5] = EDGES
    (got,) = on_pairs(lambda a, b: a @ b[None], a, b)
    np.testing.assert_array_equal(got, np.broadcast_to(rounded(EDGES)[:, None], got.shape))


def test_the_real_instruction_is_in_the_assembly():
    features = "+avx512f,+avx512dq,+avx512bw,+avx512vl,+fma,+avx512bf16"
    target = Target("x86_64-unknown-linux-gnu", features, 512, 32)
    target.machine()
    zen4 = llvm.Target.from_triple(target.triple).create_target_machine(cpu="znver4", features=features, opt=2)

    def assembly(precision):
        with gd.matmul_precision(precision):
            graph = gd.compile(gd.matmul).graph(normal(48, 64), normal(64, 64))
        module = llvm.parse_assembly(LLVMBackend(target).code(graph))
        module.triple = target.triple
        module.verify()
        return zen4.emit_assembly(module)

    narrow = assembly("bfloat16")
    assert narrow.count("vdpbf16ps") == 24 and "vfmadd" not in narrow  # a tile of 6 rows by 4 vectors
    assert "vdpbf16ps" not in assembly("float32")
