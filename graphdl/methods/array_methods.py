"""The methods that NumPy's arrays have, and those that the array API standard asks for."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..core.placement import to
from ..eager import functions
from ..ops.inspection import API_VERSIONS

_SAME_NAME = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"),
    *("astype", "clip", "conj", "round", "diagonal", "dot", "trace"),
    *("argsort", "nonzero", "ravel", "repeat", "searchsorted", "squeeze", "swapaxes", "take"),
)


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    """`gd.reshape`, with the sizes in a tuple or one by one."""
    return functions.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """`gd.permute_dims`, with all the axes in a tuple or one by one. To exchange two, use `swapaxes`."""
    return functions.permute_dims(x, axes[0] if len(axes) == 1 else axes or None)


def _copy(x: Tensor) -> Tensor:
    """The present value, with its gradient. Only a Variable can change, so nothing needs to be copied."""
    return asarray(x)


def cumsum(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`gd.cumulative_sum`; of the flattened tensor if `axis` is None."""
    return functions.cumulative_sum(functions.ravel(x) if axis is None else x, axis, dtype=dtype)


def cumprod(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`gd.cumulative_prod`; of the flattened tensor if `axis` is None."""
    return functions.cumulative_prod(functions.ravel(x) if axis is None else x, axis, dtype=dtype)


def _with_ddof(spread: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: Any = None, **options: Any) -> Tensor:
        if "ddof" in options and "correction" not in options:
            options["correction"] = options.pop("ddof")
        return spread(x, axis, **options)

    method.__doc__ = f"`gd.{spread.__name__}`, which here also takes `ddof`, NumPy's word for `correction`."
    return method


def _to_device(x: Tensor, device: str, /, *, stream: Any = None) -> Tensor:
    """The array API's name for `to`. `stream` must be None."""
    if stream is not None:
        raise located(ValueError, "to_device: tensors move on the default stream; drop stream=")
    return to(x, device)


def _namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The module `graphdl`, which implements the array API standard."""
    if api_version not in (None, *API_VERSIONS):
        raise located(
            ValueError, f"graphdl has versions {', '.join(API_VERSIONS)} of the array API, not {api_version!r}"
        )
    return sys.modules["graphdl"]


MEMBERS: dict[str, Any] = {
    **{name: getattr(functions, name) for name in _SAME_NAME},
    "copy": _copy,
    "cumprod": cumprod,
    "cumsum": cumsum,
    "flatten": functions.ravel,
    "reshape": _reshape,
    "std": _with_ddof(functions.std),
    "transpose": _transpose,
    "var": _with_ddof(functions.var),
    "real": property(functions.real),
    "imag": property(functions.imag),
    "itemsize": property(lambda x: x.dtype.itemsize, doc="The bytes of one element."),
    "nbytes": property(lambda x: x.size * x.dtype.itemsize, doc="The bytes of all elements."),
    "to_device": _to_device,
    "__array_namespace__": _namespace,
}
