"""Native programs whose every buffer touches a page that may not be read or written.

A stray access kills the process, so test_native.py runs this file as a script.
"""

import contextlib
import ctypes
import faulthandler
import hashlib
import itertools
import math
import mmap
import sys
from unittest import mock

import numpy as np

import graphdl as gd
from graphdl.backend import get_backend
from graphdl.backends.llvm.commands import SCRATCH
from graphdl.backends.llvm.flat import FlatFunction
from graphdl.backends.llvm.program import NativeProgram
from graphdl.backends.llvm.runtime import runtime
from graphdl.backends.llvm.target import host_target
from support.agreement import check, outcome
from support.random_programs import Program, data


def fenced(size, side):
    """`size` bytes of NaN, of which the "first" or the "last" borders on a forbidden page."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0)
    start = page if side == "first" else page + inner - size
    return memory[start : start + size]


class FencedProgram(NativeProgram):
    def __init__(self, graph, target, side, exact=True):
        super().__init__(graph, target, exact)
        self.side = side

    def _array(self, shape, dtype):
        return fenced(math.prod(shape) * dtype.itemsize, self.side).view(dtype).reshape(shape)

    def run(self, inputs):
        workspace = self.new_workspace()
        workspace.take_memory(borrows=False)
        self._bind(workspace)
        workspace.table[SCRATCH] = (scratch := fenced(workspace.scratch_bytes, self.side)).ctypes.data
        moved = {}
        # Slots that are still null are set during the call, to the arrays below or to rows of other buffers.
        for buffer, slot in self.slots.items():
            if address := int(workspace.table[slot]):
                moved[buffer] = address, fenced(buffer.nbytes, self.side)
                workspace.table[slot] = moved[buffer][1].ctypes.data
                if not buffer.temporary:
                    ctypes.memmove(moved[buffer][1].ctypes.data, address, buffer.nbytes)
        arrays = [self._array(x.shape, x.dtype) for x in (*inputs, *self.graph.outputs)]
        for array, x in zip(arrays, inputs):
            array[...] = x
        if runtime().run_once(workspace.address, tuple(arrays)):
            self._raise(workspace)
        assert all(array.tobytes() == x.tobytes() for array, x in zip(arrays, inputs)), "an input was written to"
        for buffer in map(self.plan.variables.get, self.graph.updates):
            if buffer.nbytes:
                ctypes.memmove(moved[buffer][0], moved[buffer][1].ctypes.data, buffer.nbytes)
        del scratch
        return arrays[len(inputs) :]


def compiling_with(build):
    """A block in which the llvm backend makes its programs with `build(graph)`."""
    return mock.patch.object(get_backend("llvm"), "compile", build)


class Sample:
    """A function with its data, in the role of a random program."""

    def __init__(self, function, *shapes, dtype="float32", style="coarse", variables=0):
        self.function, self.variables = function, variables
        self.arrays = [data(shape, dtype, style, seed) for seed, shape in enumerate(shapes)]

    def __repr__(self):
        return f"{self.function.__name__} of {[f'{x.dtype}{list(x.shape)}' for x in self.arrays]}"

    def instantiate(self):
        variables, function = [gd.Variable(x) for x in self.arrays[: self.variables]], self.function
        arguments = [x.copy() for x in self.arrays[self.variables :]]
        return lambda *xs: function(*variables, *map(gd.asarray, xs)), arguments, variables


def products(a, b, a_transposed, b_transposed):
    return [a @ b, gd.maximum(a_transposed.T @ b + b[0], 0), a @ b_transposed.T, a[0] @ b, a @ b_transposed[0]]


def products_with_zeros(a, b, a_transposed, b_transposed):
    return products(gd.where(a > 1, a, 0), b, gd.where(a_transposed > 1, a_transposed, 0), b_transposed)[:3]


def convolutions(x, w):
    """Products that read overlapping patches in place, by rows and by columns."""
    y, pullback = gd.vjp(lambda x, w: gd.nn.conv2d(x, w, None, (1, 2), 1, groups=x.shape[-1] // w.shape[-2]), x, w)
    return [y, *pullback(gd.sign(y))]


def streams(a, b):
    return [a @ b, gd.sum(gd.pad(b.reshape(-1, 16), ((1, 15), (2, 0))), 0)]


def scatters(x):
    rows = gd.arange(len(x)) % 9 * 7 % 9
    return [gd.zeros((9, x.shape[1]), x.dtype).at[rows].add(x * x), x[:9].at[rows].set(x), x.at[rows].add(x[::-1]).T]


def walks(x):
    rows = gd.tensor([-1, 0, -1])
    reductions = [f(x, axis) for f in (gd.sum, gd.max, gd.cumulative_sum) for axis in (0, 1)]
    copies = [x * x, x.T, x[::-1, ::-2], x > x[0], gd.concat([x, x], 1), gd.argmax(x, 1), gd.sin(x)]
    looped = gd.scan(lambda c, row: (gd.maximum(c, row), c), x[0], x, reverse=True)
    return [*reductions, *copies, x[rows], x[:, rows], x.at[rows].add(x[:3]), x.at[:, rows].set(x[:, :3]), *looped]


def training(w, v, x):
    def loss(w, v):
        return gd.sum(gd.maximum(x @ w, 0) @ v.T * (gd.random.uniform((len(x), len(v))) < 0.5))

    value, gradients = gd.value_and_grad(loss, (0, 1))(w, v)
    for variable, g in zip((w, v), gradients):
        variable.assign(variable - g / 1024)
    return [value]


def rows_apart(w, v, x):
    """With many rows, all but the update runs in parts."""

    def loss(w, v):
        return gd.sum(gd.square(gd.maximum(x @ w, 0) * (gd.random.uniform(x.shape) < 0.5) @ v))

    value, gradients = gd.value_and_grad(loss, (0, 1))(w, v)
    for variable, g in zip((w, v), gradients):
        variable.assign(variable - g / 2**30)
    return [value]


def recurrence(w, xs):
    def loss(w, xs):
        return gd.sum(gd.scan(lambda h, x: (gd.tanh(h @ w / 64 + x),) * 2, xs[0], xs)[1])

    return gd.grad(loss, (0, 1))(w, xs)


def samples():
    yield Sample(rows_apart, (35, 35), (35, 35), (600, 35), variables=2)
    yield Sample(recurrence, (131, 131), (9, 14, 131))
    for m, k, n, dtype in [(7, 17, 33, "float32"), (49, 1031, 67, "float32"), (9, 515, 3, "float64")]:
        yield Sample(products, (m, k), (k, n), (k, m), (n, k), dtype=dtype)
    for m, k, n, dtype in [(37, 131, 350, "float32"), (33, 583, 133, "float64")]:
        yield Sample(products_with_zeros, (m, k), (k, n), (k, m), (n, k), dtype=dtype)
    yield Sample(convolutions, (2, 7, 9, 6), (3, 3, 3, 38))
    yield Sample(streams, (17, 544), (544, 256))
    for shape, dtype in [((19, 37), "float32"), ((3, 1029), "float64"), ((17, 5), "uint8"), ((5, 3), "bool")]:
        yield Sample(walks, shape, dtype=dtype)
    for shape, dtype in [((45, 50), "float32"), ((45, 192), "float64"), ((11, 128), "uint8")]:
        yield Sample(scatters, shape, dtype=dtype)
    for batch, width in [(1, 35), (50, 256)]:
        yield Sample(training, (67, width), (10, width), (batch, 67), variables=2)


def run_fenced(bits, count):
    """Every result is checked too, so a read of memory that nothing wrote shows as NaN."""
    for program in [*samples(), *(Program(bits + seed, list(range(8)), seed % 3) for seed in range(count))]:
        print(repr(program), flush=True)
        for side in ("first", "last"):
            with compiling_with(lambda graph, side=side: FencedProgram(graph, host_target(bits), side)):
                check(program, ["llvm"])
    run_flat(bits)
    with compiling_with(lambda graph: FencedProgram(graph, host_target(bits), "last")):
        for f in (lambda x, i: x[i], lambda x, i: x.at[i].add(1), lambda x, i: x[:0][i]):
            with contextlib.suppress(IndexError):
                gd.compile(f, backend="llvm")(np.ones((3, 5)), np.array([0, 3]))
                raise AssertionError("the index was accepted")


def attention(q, k):
    weights = gd.softmax(q @ k.mT, -1)
    return [weights @ k, weights.mT @ q, q[:, :1] @ k.mT, weights[:, :1] @ weights, gd.mean(gd.sqrt(weights))]


def families():
    """Functions, each with shapes to call it on in turn. They cross the sizes at which kernels take other ways."""
    sizes = [(7, 17, 33), (9, 19, 35), (2, 40, 3), (3, 5, 50), (50, 70, 41), (49, 1031, 67), (13, 2100, 9)]
    yield products, [[(m, k), (k, n), (k, m), (n, k)] for m, k, n in sizes]
    sizes = [(37, 131, 350), (45, 150, 270), (70, 97, 131)]
    yield products_with_zeros, [[(m, k), (k, n), (k, m), (n, k)] for m, k, n in sizes]
    yield walks, [[shape] for shape in [(19, 37), (21, 40), (5, 3), (35, 7), (4, 2100)]]
    yield scatters, [[shape] for shape in [(45, 50), (47, 41), (45, 192), (50, 256)]]
    yield convolutions, [[(count, 5, 7, 5), (3, 2, 5, 11)] for count in (2, 3, 4)]
    yield attention, [[(2, length, 16)] * 2 for length in (11, 12, 3, 37)]


def run_general(bits, itemsize):
    """Code that takes its sizes at run time stays in bounds, and gives the very bits of code for one shape."""
    target, built = host_target(bits), []

    def fenced_outcome(sample, side, exact):
        def build(graph):
            built.append(FencedProgram(graph, target, side, exact))
            return built[-1]

        with compiling_with(build):
            return [x.tobytes() for x in outcome(sample, lambda f: gd.compile(f, backend="llvm"))]

    for function, shapes in families():
        samples = [Sample(function, *each, dtype=f"f{itemsize}", style="smooth") for each in shapes]
        general = [[fenced_outcome(sample, side, False) for side in ("first", "last")] for sample in samples]
        assert all(program.general_kernels for program in built[2:]), function
        for sample, (first, last) in zip(samples[1:], general[1:]):
            print(repr(sample), flush=True)
            assert first == last == fenced_outcome(sample, "last", True)
        built.clear()


def run_flat(bits):
    graph = gd.compile(lambda x, n: (gd.exp(x), n > x)).graph(np.ones(7, "float32"), np.ones(7, "int64"))
    flat = FlatFunction(graph, host_target(bits))
    for length, side in itertools.product(range(1, 35), ("first", "last")):
        x, n, *results = (fenced(length * np.dtype(t).itemsize, side).view(t) for t in ("f4", "i8", "f4", "?"))
        x[:], n[:] = 0, 1
        flat._run_alone((x, n, *results), length)
        assert np.all(np.array(results) == 1)


def overrun():
    """Proves the fence: the result is given one element too few."""

    class Cramped(FencedProgram):
        def _array(self, shape, dtype):
            return super()._array((shape[0] - 1,) if dtype.kind == "b" else shape, dtype)

    with compiling_with(lambda graph: Cramped(graph, host_target(), "last")):
        gd.compile(lambda x: x > 0, backend="llvm")(np.ones(37))


def print_digest():
    """Of kernels that are large enough to be shared out, on data whose sums depend on their order."""
    large = [
        Sample(products, (130, 1100), (1100, 150), (1100, 130), (150, 1100), style="smooth"),
        Sample(products_with_zeros, (130, 1100), (1100, 350), (1100, 130), (350, 1100), style="smooth"),
        Sample(rows_apart, (64, 64), (64, 64), (1024, 64), style="smooth", variables=2),
        Sample(recurrence, (131, 131), (9, 24, 131), style="smooth"),
        Sample(scatters, (2000, 320), style="smooth"),
        Sample(walks, (701, 1031), style="smooth"),
        Sample(lambda x: [gd.sum(gd.exp(x)), gd.softmax(x, 0)], (1031, 701), style="smooth"),
        Sample(training, (300, 512), (10, 512), (128, 300), style="smooth", variables=2),
    ]
    results = [x for program in large for x in outcome(program, lambda f: gd.compile(f, backend="llvm"))]
    assert runtime().threads == gd.get_num_threads()
    print(gd.get_num_threads(), hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest())


if __name__ == "__main__":
    faulthandler.enable()
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
