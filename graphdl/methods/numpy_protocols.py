"""NumPy's functions on tensors: ours of the same name run instead, and the rest refuse to drop a gradient."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import linalg
from ..base import tree
from ..core import Tensor
from ..eager import functions

_BY_NUMPY_NAME: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module in (functions, linalg) for name in module.__all__},
    "absolute": functions.abs,
    "amax": functions.max,
    "amin": functions.min,
    "concatenate": functions.concat,
    "expit": functions.sigmoid,
    "invert": functions.bitwise_invert,
    "power": functions.pow,
    "transpose": functions.permute_dims,
}


def _array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        return _call_from_numpy(ufunc, args, kwargs)
    return getattr(ufunc, method)(*_arrays(args), **_arrays(kwargs))


def _array_function(x: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.shape, np.ndim, np.size):
        return function(np.broadcast_to(0, x.shape), *args[1:], **kwargs)
    return _call_from_numpy(function, args, kwargs)


def _call_from_numpy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    ours = _BY_NUMPY_NAME.get(function.__name__)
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
