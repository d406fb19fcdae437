"""NumPy's functions on tensors: ours of the same name run instead, and the rest refuse to drop a gradient."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import linalg, ops
from ..base import tree
from ..core import Tensor
from ..eager import functions
from .array_methods import cumprod, cumsum

_BY_NUMPY_NAME: dict[str, Callable[..., Any]] = {
    **{name: getattr(functions, name) for name in ops.__all__ if name != "empty_like"},  # that is made to be filled
    **{f"arc{name}": getattr(functions, f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "around": functions.round,
    "conjugate": functions.conj,
    "cumprod": cumprod,
    "cumsum": cumsum,
    "gammaln": functions.lgamma,
    "left_shift": functions.bitwise_left_shift,
    "psi": functions.digamma,
    "right_shift": functions.bitwise_right_shift,
    "absolute": functions.abs,
    "amax": functions.max,
    "amin": functions.min,
    "concatenate": functions.concat,
    "expit": functions.sigmoid,
    "invert": functions.bitwise_invert,
    "power": functions.pow,
    "transpose": functions.permute_dims,
}
_LINALG = {name: getattr(linalg, name) for name in linalg.__all__}


def _array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        return _call_from_numpy(ufunc, args, kwargs)
    return getattr(ufunc, method)(*_arrays(args), **_arrays(kwargs))


def _array_function(x: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.shape, np.ndim, np.size):
        return function(np.broadcast_to(0, x.shape), *args[1:], **kwargs)
    return _call_from_numpy(function, args, kwargs)


def _call_from_numpy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    in_linalg = getattr(function, "__module__", None) == "numpy.linalg"  # whose `trace`, say, is not `np.trace`
    ours = (_LINALG if in_linalg else _BY_NUMPY_NAME).get(function.__name__)
    if ours is not None and "out" not in kwargs and _accepts(ours, args, kwargs):
        return ours(*args, **kwargs)
    return function(*_arrays(args), **_arrays(kwargs))


def _accepts(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _arrays(arguments: Any) -> Any:
    def read_only(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        array = np.asarray(x)
        array.flags.writeable = False  # a write through `out=` would be lost
        return array

    return tree.map_leaves(read_only, arguments)


MEMBERS = {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
