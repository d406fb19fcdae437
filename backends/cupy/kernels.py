"""Each primitive as a function of CuPy arrays.

Where CuPy agrees with NumPy, the NumPy backend's function serves, since NumPy hands calls on such arrays to CuPy.
Where it does not, the op runs as a compiled graph of one node.
"""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from graphdl.backend import INPUT, OPS, Graph, Type, broadcast, cast, constant, dtypes, leaf, make, optimized

from ..numpy.kernels import KERNELS as NUMPY
from .program import CudaProgram, on_device

Array = Any
Function = Callable[..., Any]

SHARED_UFUNCS = (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "maximum", "minimum", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "equal", "less", "less_equal"),
    *("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
)
_COMPILED = (
    # CuPy has none of these, or other answers for zeros, infinities, NaN and integers.
    *("floor_divide", "remainder", "logaddexp", "sign", "floor", "sigmoid", "erf", "chain", "uniform"),
    *("atan2", "copysign", "nextafter", "log2", "log10", "lgamma", "bitwise_left_shift", "bitwise_right_shift"),
    *("round_to_bfloat16", "check", "check_range"),
    # Its indices wrap, its repeated writes and its sums come in any order, and its sparse matrices hold no integers.
    *("gather", "scatter", "assemble", "sparse_matmul", "sum", "max", "min", "argmax", "argmin", "cumulative_sum"),
)


def _promoted(name: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[list[Any], list[np.dtype]]:
    """The operands with Python numbers as NumPy's scalars, and the dtypes that NumPy would compute in."""
    signature = OPS[name].signature
    if signature is None:
        return list(operands), [x.dtype for x in operands]
    kinds = [x.dtype if isinstance(x, cupy.ndarray) else dtypes.bool_ if type(x) is bool else type(x) for x in operands]
    wanted = list(signature(*kinds, **attrs))[:-1]
    return [x if isinstance(x, cupy.ndarray) else np.array(x, dtype)[()] for x, dtype in zip(operands, wanted)], wanted


@functools.lru_cache(1024)
def _program(name: str, operands: tuple[Any, ...], wanted: tuple[np.dtype, ...], attrs: tuple[Any, ...]) -> CudaProgram:
    """An operand is the type of an array, or the bytes of a number."""
    values = [
        leaf(INPUT, *x) if type(x) is Type else constant(np.frombuffer(x, dtype).reshape(()))
        for x, dtype in zip(operands, wanted)
    ]
    inputs = [value for value in values if value.node.op is INPUT]
    if OPS[name].signature:
        shape = np.broadcast_shapes(*(value.shape for value in values))
        values = [broadcast(cast(value, dtype), shape) for value, dtype in zip(values, wanted)]
    graph = Graph(inputs, [make(name, *values, **dict(attrs))])
    return CudaProgram(optimized(graph), KERNELS)


def _compiled(name: str, /, *operands: Any, **attrs: Any) -> Array:
    given, wanted = _promoted(name, operands, attrs)
    key = tuple([Type(x.shape, x.dtype) if isinstance(x, cupy.ndarray) else x.tobytes() for x in given])
    program = _program(name, key, tuple(wanted), tuple(attrs.items()))
    try:
        return program.run([x for x in given if isinstance(x, cupy.ndarray)])[0]
    except (IndexError, ValueError) as error:
        raise type(error)(str(error).rpartition("\n")[0]) from None  # without the line that first needed the program


def _astype(x: Array, dtype: np.dtype) -> Array:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _compiled("astype", x, dtype=dtype)  # CuPy would clamp what NumPy wraps
    return x.astype(dtype, copy=False)


def _ufunc(name: str, /, *operands: Any) -> Array:
    """CuPy is left no promotion to decide."""
    given, wanted = _promoted(name, operands, {})
    if wanted[0] != wanted[-1] and name != "where":
        return _compiled(name, *operands)  # int64 against uint64
    return NUMPY[name](*[x.astype(dtype, copy=False) for x, dtype in zip(given, wanted)])


def _pow(x: Any, p: Any) -> Array:
    (base, power), (dtype, _) = _promoted("pow", (x, p), {})
    if dtype.kind == "f":
        return _compiled("pow", x, p)
    base, power = base.astype(dtype), power.astype(dtype)
    if dtype.kind == "i" and base.size and (power < dtype.type(0)).any():
        raise ValueError("Integers to negative integer powers are not allowed.")
    return np.power(base, power)


def _broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    make("broadcast_to", leaf(INPUT, x.shape, x.dtype), shape=shape)  # CuPy lets some bad shapes pass
    return NUMPY["broadcast_to"](x, shape)


def _matmul(a: Array, b: Array, precision: str | None = None) -> Array:
    return NUMPY["matmul"](a, b) if a.dtype.kind == "f" and a.size and b.size else _compiled("matmul", a, b)


def _library(name: str, function: Function) -> Function:
    """An op that only a library can do. These differ over empty arrays, which need no arithmetic: NumPy decides."""

    def kernel(*operands: Array, **attrs: Any) -> Any:
        if all(x.size for x in operands):
            return function(*operands, **attrs)
        result = NUMPY[name](*[x.get() for x in operands], **attrs)
        return [on_device(x) for x in result] if type(result) is list else on_device(result)

    return kernel


def _argsort(x: Array, axis: int) -> Array:
    if x.dtype.kind == "f":  # a 1-d sort goes by the bits, which puts a NaN with a sign first
        x = _ufunc("where", _ufunc("equal", x, x), x, float("nan"))
    return cupy.argsort(x.astype(np.uint8) if x.dtype.kind == "b" else x, axis)  # it is always stable


def _topk(x: Array, k: int, largest: bool) -> Array:
    """CuPy has no selection that keeps ties in order, so this sorts."""
    if not largest:
        return _argsort(x, -1)[..., :k]
    from_the_end = _argsort(x[..., ::-1], -1)[..., ::-1][..., :k]
    return _ufunc("subtract", x.shape[-1] - 1, from_the_end)


def _solve_triangular(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    from cupyx.scipy.linalg import solve_triangular

    if not unit_diagonal and not a.diagonal(0, -2, -1).all():  # cuBLAS would divide by it
        raise np.linalg.LinAlgError("Singular matrix")
    return solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal)


def _searchsorted(table: Array, x: Array, side: str) -> Array:
    dtype = np.result_type(table.dtype, x.dtype)
    return cupy.searchsorted(table.astype(dtype).copy(), x.astype(dtype), side)


def _linear_algebra(name: str, failure: str) -> Function:
    """In float64, as NumPy does it. CuPy would return wrong numbers where NumPy raises."""

    def kernel(*operands: Array, **attrs: Any) -> Any:
        OPS[name].infer(*[Type(x.shape, x.dtype) for x in operands], **attrs)  # type: ignore[misc]
        try:
            with cupyx.errstate(linalg="raise"):
                result = NUMPY[name](*[x.astype(np.float64, order="C") for x in operands], **attrs)
        except np.linalg.LinAlgError:
            raise np.linalg.LinAlgError(failure) from None
        dtype = operands[0].dtype
        return [x.astype(dtype) for x in result] if type(result) is list else result.astype(dtype)

    return _library(name, kernel)


KERNELS: dict[str, Function] = {
    **{name: NUMPY[name] for name in ("reshape", "permute_dims", "slice")},
    **{name: functools.partial(_ufunc, name) for name in SHARED_UFUNCS},
    **{name: functools.partial(_compiled, name) for name in _COMPILED},
    "astype": _astype,
    "pow": _pow,
    "broadcast_to": _broadcast_to,
    "matmul": _matmul,
    "argsort": _library("argsort", _argsort),
    "searchsorted": _library("searchsorted", _searchsorted),
    "solve": _linear_algebra("solve", "Singular matrix"),
    "cholesky": _linear_algebra("cholesky", "Matrix is not positive definite"),
    "topk": _library("topk", _topk),
    "solve_triangular": _library("solve_triangular", _solve_triangular),
    "svd": _linear_algebra("svd", "SVD did not converge"),
    "eigh": _linear_algebra("eigh", "Eigenvalues did not converge"),
    "qr": _linear_algebra("qr", "QR factorisation failed"),
    "slogdet": _linear_algebra("slogdet", "LU factorisation failed"),
}
