"""A stand-in for CuPy that needs no GPU. `install` puts it in CuPy's place.

It has only what the backend uses, and check_cupy.py holds each of its names against the real package. Like
CuPy's, its arrays refuse to mix with NumPy's or to turn into them.
"""

import contextlib
import sys
import threading
import types

import numpy as np

from .host_launches import RawModule, Stream, clear_memo, counts

overruns = []
"""The sizes of the allocations whose margins a kernel has written to."""

UFUNCS = {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "minimum", "power", "isfinite"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "less", "less_equal", "greater"),
    *("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
}
FUNCTIONS = {np.where, np.broadcast_to, np.result_type, np.linalg.solve, np.linalg.cholesky, np.linalg.svd}
FUNCTIONS |= {np.linalg.eigh, np.linalg.eigvalsh, np.linalg.qr, np.linalg.slogdet}
"""What NumPy may hand over to a device array."""

_MARGIN, _POISON = 256, 0xFF  # as floats these bytes are NaN
_CUDA = 2  # in DLPack
_state = threading.local()


class _Allocation:
    def __init__(self, size):
        self.bytes, self.size = np.full(size + 2 * _MARGIN, _POISON, np.uint8), size
        self.start = self.bytes.ctypes.data + _MARGIN

    def __del__(self, margin=_MARGIN):  # at exit the module's names may be gone
        if self.bytes[:margin].tobytes() + self.bytes[-margin:].tobytes() != b"\xff" * (2 * margin):
            overruns.append(self.size)


class MemoryPointer:
    def __init__(self, allocation, offset):
        self.mem, self.ptr = allocation, allocation.start + offset

    def __add__(self, offset):
        assert type(offset) is int
        return MemoryPointer(self.mem, self.ptr - self.mem.start + offset)


def _host(x):
    """An operand of a CuPy function, for NumPy."""
    if isinstance(x, ndarray):
        return x._array
    if isinstance(x, np.ndarray | list):
        raise TypeError(f"Unsupported type {type(x)}")
    return x


def _new(result):
    result = np.asarray(result)
    # CuPy promises no layout for results, so take the one that raw kernels would trip over.
    new = ndarray(result.shape[::-1], result.dtype).T
    new._array[...] = result
    return new


def _operator(name, reflected=False):
    ufunc = getattr(np, name)
    return lambda a, b: ufunc(b, a) if reflected else ufunc(a, b)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        dtype = np.dtype(dtype)
        memptr = memptr or MemoryPointer(_Allocation(int(np.prod(shape, dtype=int)) * dtype.itemsize), 0)
        self._memory, offset = memptr.mem, memptr.ptr - memptr.mem.start
        # NumPy refuses a view that leaves the allocation.
        self._array = np.ndarray(shape, dtype, memptr.mem.bytes[_MARGIN:-_MARGIN], offset, strides)

    def _view(self, array):
        if not array.size or not np.may_share_memory(array, self._memory.bytes):
            return asarray(array)
        view = ndarray.__new__(ndarray)
        view._memory, view._array = self._memory, array
        return view

    shape = property(lambda self: self._array.shape)
    strides = property(lambda self: self._array.strides)
    dtype = property(lambda self: self._array.dtype)
    ndim = property(lambda self: self._array.ndim)
    size = property(lambda self: self._array.size)
    nbytes = property(lambda self: self._array.nbytes)
    flags = property(lambda self: types.SimpleNamespace(c_contiguous=self._array.flags.c_contiguous))
    device = types.SimpleNamespace(id=0)
    T = property(lambda self: self.transpose(None))

    @property
    def data(self):
        return MemoryPointer(self._memory, self._array.ctypes.data - self._memory.start if self.size else 0)

    def reshape(self, shape):
        return self._view(self._array.reshape(shape))

    def transpose(self, axes):
        return self._view(self._array.transpose(axes))

    def diagonal(self, offset=0, axis1=0, axis2=1):
        return self._view(self._array.diagonal(offset, axis1, axis2))

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        assert all(x is ... or isinstance(x, int | slice) for x in index), "CuPy's index arrays wrap silently"
        return self._view(self._array[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        if index is not ...:
            index = _host(index)
            assert ((index >= 0) & (index < len(self._array))).all(), "CuPy's index arrays wrap silently"
        self._array[index] = _host(value)

    def get(self):
        counts["waits"] += 1
        return np.array(self._array, order="C")

    def copy(self):
        new = ndarray(self.shape, self.dtype)
        new._array[...] = self._array
        return new

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and dtype == self.dtype:
            return self
        assert not (self.dtype.kind == "f" and np.dtype(dtype).kind in "iu"), "CuPy clamps where NumPy wraps"
        with np.errstate(all="ignore"):
            result = _new(self._array.astype(dtype))
        return result.copy() if order == "C" else result

    def fill(self, value):
        self._array.fill(value)

    def any(self):
        return _new(self._array.any())

    def all(self):
        return _new(self._array.all())

    def dot(self, b, out=None):
        assert self.ndim == b.ndim == 2
        return matmul(self, b, out=out)

    def __matmul__(self, other):
        return matmul(self, other)

    __lt__, __gt__, __mul__ = _operator("less"), _operator("greater"), _operator("multiply")
    __rmul__, __rtruediv__ = _operator("multiply", True), _operator("divide", True)
    __hash__ = None

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self._array)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if ufunc.__name__ not in UFUNCS or method != "__call__" or keywords:
            return NotImplemented
        assert len({x.dtype for x in inputs if hasattr(x, "dtype")}) == 1, "promotion must not be left to CuPy"
        with np.errstate(all="ignore"):
            return _new(ufunc(*map(_host, inputs)))

    def __array_function__(self, function, kinds, args, keywords):
        if function not in FUNCTIONS:
            return NotImplemented
        try:
            result = function(*map(_host, args), **keywords)
        except np.linalg.LinAlgError:
            if getattr(_state, "linalg", "ignore") == "raise":
                raise
            result = np.ones_like(args[-1]._array)
        if function is np.broadcast_to:
            return self._view(result)
        if function is np.result_type:
            return result
        return tuple(map(_new, result)) if isinstance(result, tuple) else _new(result)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert dl_device in (None, (_CUDA, 0))
        return self._array.__dlpack__(max_version=max_version, copy=copy)

    def __dlpack_device__(self):
        return _CUDA, 0


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    return asarray(np.zeros(shape, dtype))


def asarray(a):
    assert isinstance(a, np.ndarray)
    counts["uploads"] += 1
    new = ndarray(a.shape, a.dtype)
    new._array[...] = a if a.ndim or a != 0 else 0  # CuPy clears a 0-d array that equals zero
    return new


def zeros_pinned(shape, dtype=float):
    return np.zeros(shape, dtype)


def from_dlpack(array):
    assert array.__dlpack_device__() == (_CUDA, 0)
    return array if isinstance(array, ndarray) else asarray(np.from_dlpack(array))


def matmul(x1, x2, /, out=None):
    assert x1.dtype == x2.dtype and x1.dtype.kind == "f"
    counts["products"] += 1
    with np.errstate(all="ignore"):
        if out is None:
            return _new(_host(x1) @ _host(x2))
        assert out.flags.c_contiguous and out.dtype == x1.dtype
        assert not any(np.shares_memory(out._array, x._array) for x in (x1, x2))
        np.matmul(_host(x1), _host(x2), out=out._array)
    return out


def isfinite(x):
    return np.isfinite(x)


def argsort(a, axis=-1):
    keys = _host(a)
    order = np.argsort(keys, axis, stable=True)
    if keys.ndim == 1 and keys.dtype.kind == "f":  # it sorts by the bits, so a NaN with a sign comes first
        order = order[np.argsort(~(np.isnan(keys) & np.signbit(keys))[order], stable=True)]
    return _new(order)


def searchsorted(a, v, side="left"):
    assert a.dtype == v.dtype
    return _new(np.searchsorted(_host(a), _host(v), side))


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False):
    """Like cuBLAS, it does not look for zeros on the diagonal."""
    assert a.dtype == b.dtype and a.shape[:-1] == b.shape[:-1] and not trans
    triangle = (np.tril if lower else np.triu)(_host(a))
    triangle = np.where(np.eye(a.shape[-1], dtype=bool) & (unit_diagonal | (triangle == 0)), 1, triangle)
    return _new(np.linalg.solve(triangle, _host(b)))


@contextlib.contextmanager
def errstate(*, linalg=None):
    _state.linalg = linalg
    try:
        yield
    finally:
        _state.linalg = "ignore"


def modules():
    """The stand-ins for `cupy` and `cupyx`."""
    cupy, cupyx = types.ModuleType("cupy"), types.ModuleType("cupyx")
    for x in (ndarray, empty, zeros, asarray, from_dlpack, matmul, isfinite, argsort, searchsorted, RawModule):
        setattr(cupy, x.__name__, x)
    runtime = types.SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0, deviceSynchronize=lambda: None)
    cupy.cuda, cupy.clear_memo = types.SimpleNamespace(runtime=runtime, Stream=Stream), clear_memo
    cupyx.errstate, cupyx.zeros_pinned = errstate, zeros_pinned
    linalg = types.ModuleType("cupyx.scipy.linalg")
    linalg.solve_triangular = solve_triangular
    return {"cupy": cupy, "cupyx": cupyx, linalg.__name__: linalg}


def install():
    assert "cupy" not in sys.modules
    sys.modules.update(modules())
