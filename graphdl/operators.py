"""Python's operators and NumPy's protocols on tensors. They find ops by name, so tensors need not import them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from . import tree
from .errors import located

if TYPE_CHECKING:
    from .tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The engine's array functions, by name."""

_OPAQUE = np.empty((), object)

_NUMPY_SPELLINGS = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "concatenate": "concat",
    "expit": "sigmoid",
    "invert": "bitwise_invert",
    "power": "pow",
    "transpose": "permute_dims",
}


def public(function: F) -> F:
    """Make an array function known to operators, to NumPy's dispatch and to the tests that cover every op."""
    FUNCTIONS[function.__name__] = function
    return function


def _binary(name: str, swapped: bool = False) -> Callable[[Any, Any], Tensor]:
    if swapped:
        return lambda self, other: self._arithmetic(name, other, self)
    return lambda self, other: self._arithmetic(name, self, other)


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__doc__ = f"`gd.{name}` of this tensor."
    return method


class Operators:
    """The part of `Tensor` that only forwards to functions."""

    __slots__ = ()
    shape: Any
    _arithmetic: Any

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", swapped=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swapped=True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", swapped=True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", swapped=True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", swapped=True)
    __invert__, __matmul__, __getitem__ = _method("bitwise_invert"), _method("matmul"), _method("getitem")
    __hash__ = object.__hash__
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    var, std, prod = _method("var"), _method("std"), _method("prod")
    argmax, argmin, any, all = _method("argmax"), _method("argmin"), _method("any"), _method("all")
    astype, squeeze, clip = _method("astype"), _method("squeeze"), _method("clip")

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else FUNCTIONS["equal"](self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else FUNCTIONS["not_equal"](self, other)

    def __neg__(self) -> Tensor:
        return self._arithmetic("negative", self)

    def __pos__(self) -> Tensor:
        return self._arithmetic("multiply", self, 1)

    def __abs__(self) -> Tensor:
        return self._arithmetic("abs", self)

    def __rmatmul__(self, other: Any) -> Tensor:
        return FUNCTIONS["matmul"](other, self)

    @property
    def T(self) -> Tensor:
        return FUNCTIONS["permute_dims"](self)

    @property
    def mT(self) -> Tensor:
        return FUNCTIONS["matrix_transpose"](self)

    @property
    def at(self) -> _At:
        """`x.at[index].set(v)` and `x.at[index].add(v)` give new tensors."""
        return _At(self)

    def reshape(self, *shape: Any) -> Tensor:
        """`gd.reshape`, with the sizes in a tuple or one by one."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise located(TypeError, "tensors are immutable; write x = x.at[i].set(v), or w.assign(w.at[i].set(v))")

    def __len__(self) -> int:
        if not self.shape:
            raise located(TypeError, "a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        current = FUNCTIONS["asarray"](self)
        return (current[i] for i in range(len(self)))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """SciPy hands `matrix @ tensor` to the tensor only if NumPy sees it as an opaque object, so there it is one."""
        caller = sys._getframe(1)
        if "matmul" in caller.f_code.co_name and caller.f_globals.get("__name__", "").startswith("scipy.sparse"):
            return _OPAQUE.__array_interface__
        raise AttributeError("__array_interface__")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return _call_from_numpy(ufunc, args, kwargs)
        return getattr(ufunc, method)(*_arrays(args), **_arrays(kwargs))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function(np.broadcast_to(0, self.shape), *args[1:], **kwargs)
        return _call_from_numpy(function, args, kwargs)


def _call_from_numpy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Our function of the same name if it takes these arguments; else NumPy's, which refuses to drop a gradient."""
    ours = FUNCTIONS.get(_NUMPY_SPELLINGS.get(function.__name__, function.__name__))
    if ours is not None and "out" not in kwargs:
        try:
            inspect.signature(ours).bind(*args, **kwargs)
        except TypeError:
            pass
        else:
            return ours(*args, **kwargs)
    return function(*_arrays(args), **_arrays(kwargs))


def _arrays(arguments: Any) -> Any:
    def frozen(x: Any) -> Any:
        if not isinstance(x, Operators):
            return x
        array = np.asarray(x)
        array.flags.writeable = False  # a write through `out=` would be lost
        return array

    return tree.map_leaves(frozen, arguments)


class _At:
    __slots__ = ("_index", "_tensor")

    def __init__(self, tensor: Operators, index: Any = ...) -> None:
        self._tensor, self._index = tensor, index

    def __getitem__(self, index: Any) -> _At:
        return _At(self._tensor, index)

    def set(self, values: Any) -> Tensor:
        """A copy with `values` at the index. Where an index repeats, the last write wins."""
        return FUNCTIONS["update_at"](self._tensor, self._index, values, add=False)

    def add(self, values: Any) -> Tensor:
        """A copy with `values` added at the index. Where an index repeats, every value is added."""
        return FUNCTIONS["update_at"](self._tensor, self._index, values, add=True)
