"""Holds the backend and the stand-in against the real CuPy, as far as that works with no driver."""

import ast
import functools
import inspect
import re
from pathlib import Path

import cupy
import cupyx
import numpy as np
import pytest

import graphdl as gd
from graphdl.backends import cupy as backend
from graphdl.backends.cupy.kernels import KERNELS, SHARED_UFUNCS
from graphdl.base import dtypes
from graphdl.node import OPS
from support.cuda import host_cupy
from support.cuda.host_launches import Graph, RawModule, Stream

REAL = {"cupy": cupy, "cupyx": cupyx}


def parameters(function):
    """Compiled functions have their signature in the first line of their docstring."""
    try:
        found = inspect.signature(function).parameters.values()
        if not any(p.kind is p.VAR_POSITIONAL for p in found):
            return [p.name for p in found if p.name != "self"]
    except (TypeError, ValueError):
        pass
    listed = re.match(r"\s*[\w.]+\((.*)\)", function.__doc__)[1].split(", ")
    return [name for x in listed if (name := x.partition("=")[0].rpartition(" ")[2]) not in ("self", "*", "/", "")]


def assert_called_alike(stand_in, real):
    theirs = parameters(real)
    for position, p in enumerate(p for p in inspect.signature(stand_in).parameters.values() if p.name != "self"):
        if p.kind is p.KEYWORD_ONLY:
            assert p.name in theirs, real
        elif p.default is not p.empty:
            assert p.name == theirs[position], real


def test_every_name_in_the_backend_exists():
    trees = [ast.parse(path.read_text()) for path in Path(backend.__file__).parent.glob("*.py")]
    texts = {ast.unparse(x).removeprefix("self._") for t in trees for x in ast.walk(t) if isinstance(x, ast.Attribute)}
    paths = [text.split(".") for text in texts if re.fullmatch(r"cupyx?(\.\w+)+", text)]
    assert len(paths) > 10
    for first, *rest in paths:
        for package in (REAL, host_cupy.modules()):
            functools.reduce(getattr, rest, package[first])


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    for package in REAL:
        for name, x in vars(host_cupy.modules()[package]).items():
            if callable(x) and name not in host_cupy.UFUNCS:
                assert_called_alike(x, getattr(REAL[package], name))
    for kind in (host_cupy.ndarray, host_cupy.MemoryPointer, RawModule, Stream, Graph):
        real = getattr(cupy, kind.__name__, None) or getattr(cupy.cuda, kind.__name__)
        for name, x in vars(kind).items():
            if not re.match(r"_[a-z]|__(dict|weakref|firstlineno|static_attributes)__", name):
                theirs = getattr(real, name)
                if inspect.isfunction(x) and (name[0] != "_" or name == "__dlpack__"):
                    assert_called_alike(x, theirs)


def test_the_triangular_solve_is_called_as_its_source_says():
    """Importing it would load cuBLAS."""
    folder = Path(cupyx.__file__).parent / "scipy" / "linalg"
    assert "import solve_triangular" in (folder / "__init__.py").read_text()
    source = (folder / "_solve_triangular.py").read_text()
    (function,) = [x for x in ast.parse(source).body if getattr(x, "name", "") == "solve_triangular"]
    ours = parameters(host_cupy.solve_triangular)
    assert [x.arg for x in function.args.args][: len(ours)] == ours
    assert "trsmBatched" in source


def test_numpy_can_hand_these_calls_over():
    assert all(isinstance(getattr(cupy, name), cupy.ufunc) for name in host_cupy.UFUNCS)
    for function in host_cupy.FUNCTIONS:
        assert callable(functools.reduce(getattr, [*function.__module__.split(".")[1:], function.__name__], cupy))
    assert {"full_matrices", "compute_uv"} <= set(parameters(cupy.linalg.svd))
    assert parameters(cupy.linalg.qr) == ["a", "mode"]
    assert "UPLO='L'" in str(inspect.signature(cupy.linalg.eigh))


@pytest.mark.parametrize("name", [name for name in (*SHARED_UFUNCS, "pow") if name != "where"])
def test_a_shared_ufunc_gives_numpys_dtype(name):
    """CuPy takes the first loop to which the operands can be cast."""
    ufunc = getattr(cupy, getattr(np, name).__name__)
    for dtype in dtypes.SUPPORTED:
        try:
            *wanted, result = OPS[name].signature(*[dtype] * ufunc.nin)
        except TypeError:
            continue
        loops = [loop.split("->") for loop in ufunc.types if "E" not in loop]  # NumPy has no bfloat16
        assert np.dtype(next(out for taken, out in loops if all(map(np.can_cast, wanted, taken)))) == result


def test_views_agree():
    """Views need no driver, so real arrays can be laid over memory of the host."""
    memory = np.zeros(64, np.float32)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ctypes.data, memory.nbytes, memory, 0), 0)
    real, ours = cupy.ndarray((2, 3, 4), np.float32, pointer + 16, (48, 16, 4)), memory[4:28].reshape(2, 3, 4)
    for name, attrs in [
        ("reshape", {"shape": (6, 4)}),
        ("permute_dims", {"axes": (1, 0)}),
        ("slice", {"window": (range(3, -1, -2), range(1, 2))}),
        ("broadcast_to", {"shape": (5, 2, 3)}),
        ("slice", {"window": (range(1), range(1, 2), range(1))}),
        ("reshape", {"shape": ()}),
        ("permute_dims", {"axes": ()}),
        ("slice", {"window": ()}),
    ]:
        real, ours = KERNELS[name](real, **attrs), np.asarray(KERNELS[name](ours, **attrs))
        assert (type(real), real.shape, real.data.ptr) == (cupy.ndarray, ours.shape, ours.ctypes.data)
        assert all(a == b for a, b, size in zip(real.strides, ours.strides, ours.shape) if size > 1)
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(real)


@pytest.mark.skipif(cupy.cuda.is_available(), reason="there is a GPU")
def test_without_a_driver_the_message_says_so():
    with pytest.raises(gd.DeviceError, match=r"its driver.*pip install.*CuPy found none"):
        gd.zeros(1, device="cuda")
